"""The Synthesizer's predictions, in Python and from the command line."""

import json
import subprocess
import sys

import pytest

import groundling
from groundling import Synthesizer


def test_unnamed_query_is_not_filled_if_model_has_several_tasks():
    synthesizer = Synthesizer().fit([{"examples": [["ab", "AB"]]}, {"examples": [["a b", "b"]]}])
    assert synthesizer.predict([{"input": "c d"}])[0]["filled"] is False


def test_several_input_columns_do_not_lower_confidence():
    names = [("Ada", "Lovelace"), ("Alan", "Turing"), ("Grace", "Hopper"), ("Emmy", "Noether")]
    rows = [{"first": first, "last": last, "output": f"{last}, {first[0]}."} for first, last in names]
    rows[-1]["output"] = None
    prediction = Synthesizer().fit(rows).predict(rows)[-1]
    assert prediction["output"] == "Noether, E."
    assert prediction["confidence"] > 0.7


STAFF_CSV = "Staff list\n\nFirst;Last;Output\n"
STAFF_CSV += "Ada;Lovelace;ada.lovelace@x.org\nAlan;Turing;alan.turing@x.org\nGrace;Hopper;\n"


@pytest.mark.parametrize(
    "options", [(), ("--input-columns", "first,last"), ("--column", "input=First", "--column", "input=Last")]
)
def test_command_fills_spreadsheet_and_exports_program(cli, working_directory, options):
    (working_directory / "staff.csv").write_text(STAFF_CSV)
    result = cli(
        "synthesize", "staff.csv", "-o", "out.xlsx", "--export", "mail.py", "--save", "model", *options
    )
    assert result.status == 0
    assert "3 rows read, 2 learned from, 1 filled, 0 left unanswered" in result.err
    rows = groundling.read("out.xlsx")
    assert [(row["output"], row["filled"], row["doubtful"]) for row in rows[1:]] == [
        ("alan.turing@x.org", False, None),
        ("grace.hopper@x.org", True, False),
    ]
    code = "import sys; sys.path[:0] = '.'; import mail; print(mail.transform({'First': 'Al', 'Last': 'Bo'}))"
    assert (
        subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, text=True).stdout
        == "al.bo@x.org\n"
    )
    (working_directory / "more.csv").write_text("First,Last\nEmmy,Noether\n")
    assert json.loads(cli("synthesize", "more.csv", "--model", "model").out)["output"] == "emmy.noether@x.org"
    assert json.loads(cli("synthesize", "out.xlsx", "--only-filled").out)["output"] == "grace.hopper@x.org"


def test_command_does_not_overwrite_files_and_escapes_report(cli, working_directory):
    groundling.write(
        [{"task": "<i>", "examples": [["a b", "<script>b"], ["c d", "<script>d"]]}], "tasks.jsonl"
    )
    (working_directory / "mine.py").write_text("precious")
    assert cli("synthesize", "tasks.jsonl", "--export", "mine.py").status == 2
    assert cli("synthesize", "tasks.jsonl", "--export", "tasks.jsonl", "--force").status == 2
    assert (working_directory / "mine.py").read_text() == "precious"
    assert "did you mean 'logo'" in cli("synthesize", "tasks.jsonl", "--domain", "loggo").err
    assert cli("synthesize", "tasks.jsonl", "--report", "page.html").status == 0
    page = (working_directory / "page.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "synthesize: 1 tasks, with 2 examples" in cli("inspect", "tasks.jsonl").out
