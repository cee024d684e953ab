"""Every `python` and `console` example in the docs runs, a page at a time, in an empty directory."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import groundling
from groundling.cli.main import app

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())
]


def test_commands_on_a_users_own_files_have_real_options():
    text = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", text.replace("\\\n", " "), re.DOTALL | re.MULTILINE))
    commands = [
        shlex.split(line, comments=True) for line in re.findall(r"^groundling (.*)", blocks, re.MULTILINE)
    ]
    assert len(commands) > 30
    for words in commands:
        command, bound_arguments, _ = app.parse_args(words, exit_on_error=False)
        assert command.__name__ == words[0]
        assert not [argument for argument in bound_arguments.args if str(argument).startswith("--")]


def test_the_api_page_lists_every_public_name():
    assert sorted(
        re.findall(r"^::: groundling\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    ) == sorted(groundling.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_they_say(page, working_directory, capsys):
    names = {}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(code, names)
            assert capsys.readouterr().out.splitlines() == re.findall(r"# prints: (.*)", code)
            continue
        for command in re.findall(r"^\$ (.*)", code, re.MULTILINE):
            process = subprocess.run(
                command, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True
            )
            assert process.returncode == 0, process.stderr
