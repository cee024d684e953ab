import inspect
import io
import re
import sys
from operator import attrgetter
from pathlib import Path

import pytest
from cli_output import parse_output_rows
from helpers import run_python

import groundling
from groundling import load, read, write
from groundling.core import model_store

TRANSITIONS = [
    {"before": "abc", "text": "flip", "after": "cba", "id": "007"},
    {"before": "wxyz", "text": "flip", "after": "zyxw", "id": "008"},
    {"before": "stop", "text": "flip", "after": None, "id": "=1"},
    {"before": "idle", "text": None, "after": None, "id": "x"},
]


@pytest.fixture(autouse=True)
def transitions_file(working_directory):
    write(TRANSITIONS, "moves.csv")


def test_pipe_receives_all_rows_and_stderr_receives_the_counts(cli):
    outcome = cli("follow", "moves.csv")
    assert [(row["after"], row["filled"], row["id"]) for row in parse_output_rows(outcome)] == [
        ("cba", False, "007"),
        ("zyxw", False, "008"),
        ("pots", True, "=1"),
        (None, False, "x"),
    ]
    assert "4 rows read, 2 learned from, 1 filled, 1 left unanswered" in outcome.err


def test_terminal_table_escapes_markup_and_control_characters(cli, monkeypatch):
    write([{"before": "ab", "text": "flip [/red]\x1b[2J"}], "more.jsonl")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "150")
    out = cli("follow", "moves.csv", "more.jsonl").out
    assert "pots" in out
    assert r"[/red]\x1b[2J" in out


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "tsv", "parquet", "xlsx"])
def test_output_round_trips_as_input(cli, extension):
    expected = parse_output_rows(cli("follow", "moves.csv", "--top", 2))
    assert cli("follow", "moves.csv", "--top", 2, "-o", f"out.{extension}").status == 0
    assert parse_output_rows(cli("follow", f"out.{extension}", "--top", 2)) == expected


@pytest.mark.parametrize("name", ["moves.csv", "moves.jsonl"])
def test_dash_reads_standard_input(cli, monkeypatch, name):
    write(TRANSITIONS, name, force=True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))
    assert [row["after"] for row in parse_output_rows(cli("follow", "-", "--only-filled"))] == ["pots"]


def test_aliased_columns_are_written_under_their_original_names(cli):
    Path("own.csv").write_text("was;Order;now\n[1,2];flip;[2,1]\n[3,4,5];flip;[5,4,3]\n[6,7,8];flip;\n")
    mapping = ["--column", "before=was", "--column", "text=order", "--column", "after=now"]
    cli("follow", "own.csv", *mapping, "-o", "out.tsv")
    lines = Path("out.tsv").read_text().splitlines()
    assert lines[0].split("\t")[:3] == ["was", "Order", "now"]
    assert lines[3].split("\t")[:3] == ["[6, 7, 8]", "flip", "[8, 7, 6]"]


def test_loaded_model_trains_only_with_learn(cli):
    cli("follow", "moves.csv", "--save", "model")
    write([{"before": "ab", "text": "wipe", "after": ""}], "more.csv")
    manifest = model_store.read_manifest(Path("model"))
    assert "0 learned from" in cli("follow", "more.csv", "--model", "model").err
    assert model_store.read_manifest(Path("model")) == manifest
    assert "1 learned from" in cli("follow", "more.csv", "--model", "model", "--learn", "--save", "model").err
    assert list(load("model").vocabulary()) == ["flip", "wipe"]
    assert "a model for follow" in cli("inspect", "model").out


def test_test_and_folds_print_metrics_and_report_writes_html(cli):
    write([{"before": "live", "text": "flip", "after": "evil"}, TRANSITIONS[0]], "test.csv")
    err = cli("follow", "moves.csv", "--test", "test.csv", "--report", "page.html").err
    assert "1 of the 2 test rows were also in the training data" in err
    assert err.split("accuracy")[1].split()[0] == "1.000"
    assert all(title in Path("page.html").read_text() for title in ("Learning curve", "Rules found", "Words"))
    assert "2-fold cross-validation" in cli("follow", "moves.csv", "--folds", 2).err


def test_inspect_counts_commands_and_queries(cli):
    assert "2 commands by 1 speakers, 1 to fill in" in cli("inspect", "moves.csv").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("follow absent.csv", "absent.csv: no such file"),
        ("follow", "no data was given"),
        ("follow moves.csv --mehtod rules", "--mehtod"),
        ("follow moves.csv --method rule", "did you mean 'rules'"),
        ("follow moves.csv --seed x", "--seed"),
        ("follow moves.csv --workers 0", "above zero"),
        ("follow moves.csv --folds 9", "folds"),
        ("follow moves.csv --learn", "pass --model too"),
        ("follow moves.csv --model nowhere", "no model here"),
        ("follow moves.csv --column text=order", "no column 'order'"),
        ("follow moves.csv --column txt=id", "did you mean 'text'"),
        ("follow moves.csv -o moves.csv --force", "which this run uses"),
        ("follow moves.csv -o out.csv --report out.csv", "which this run uses"),
        ("follow moves.csv -o out.docx", "no known format"),
        ("follow moves.csv -o moves.csv/out.csv", "which this run uses"),
        ("follow moves.csv --save .", "no part of a model"),
        ("inspect absent.csv", "no such file"),
        ("bench block", "did you mean 'blocks'"),
        ("demo nothing", "choose from"),
    ],
)
def test_invalid_arguments_print_one_line_and_exit_with_status_2(cli, arguments, message):
    status, out, err = cli(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert read("moves.csv") == TRANSITIONS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("before,order,after\nab,flip,ba\n", "--column text=NAME"),
        ("before,text,result\nab,flip,ba\n", "--column after=NAME"),
        ("before,text,after,rule\nab,flip,ba,mine\n", "line 2: your column 'rule' clashes"),
        ("before,text,after\nab,flip,ba\n,flip,\n", "line 3: 'before' is blank"),
    ],
)
def test_failed_run_does_not_overwrite_the_output(cli, text, message):
    Path("bad.csv").write_text(text)
    Path("out.csv").write_text("precious")
    status, _, err = cli("follow", "bad.csv", "-o", "out.csv", "--force")
    assert status == 2
    assert message in err
    assert Path("out.csv").read_text() == "precious"


def test_follow_demo_reaches_its_accuracy_offline(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)  # so that any download would fail
    assert int(cli("demo").out.rsplit(": ")[-1].strip("%.\n")) >= 75


def test_help_imports_no_heavy_library():
    code = "import sys, groundling.cli.main; print({'numpy', 'numba', 'pyarrow'} & set(sys.modules))"
    assert run_python(code) == "set()\n"


@pytest.mark.parametrize(
    ("command", "option", "target"),
    [
        ("follow", "effort", "Follower"),
        ("follow", "width", "Follower"),
        ("follow", "seed", "Follower"),
        ("match", "threshold", "Matcher"),
        ("suggest", "count", "Segmenter.suggest"),
        ("synthesize", "effort", "Synthesizer"),
        ("libraries", "folds", "rank_libraries"),
        ("libraries", "seed", "rank_libraries"),
        ("structure", "seed", "structure"),
        ("explain", "beam", "Explainer"),
        ("describe", "length", "Describer"),
        ("act", "episodes", "Agent.evaluate"),
        ("units", "similarity", "Describer.find"),
    ],
)
def test_help_states_the_default_of_the_python_parameter(cli, monkeypatch, command, option, target):
    monkeypatch.setenv("COLUMNS", "300")
    stated = re.search(rf" --{option} .*The default is ([\d.]*\d)", cli(command, "--help").out)
    assert float(stated[1]) == inspect.signature(attrgetter(target)(groundling)).parameters[option].default
