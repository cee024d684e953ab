"""Each row job fills a workbook, a European CSV and a typed Parquet file, and keeps a correction."""

import csv
import json
import re
import shlex
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import drop_columns, make_episodes, to_step_rows

import groundling
from groundling.data.corrections import is_corrected
from groundling.worlds import signals


@dataclass
class Case:
    job: str
    rows: list  # the last one lacks its target
    target_column: str
    expected: object
    correction: object
    options: tuple = ()


def create_cases():
    states = [["red", "blue", "red"], ["green", "red"], ["red", "green", "blue"]]
    transitions = [
        {"before": state, "text": "remove red", "after": [color for color in state if color != "red"]}
        for state in states
    ]
    names = [
        {"input": f"{first} {last}", "output": last}
        for first, last in (("Ada", "Lovelace"), ("Emile", "Borel"), ("Alan", "Turing"))
    ]
    intents = [{"text": f"{verb} the door", "label": verb} for verb in ("open", "shut", "open")]
    scores = [
        {
            "context": "hall",
            "p_cat": probability,
            "p_dog": round(1 - probability, 2),
            "label": "cat" if probability > 0.5 else "dog",
        }
        for probability in (0.9, 0.2, 0.95)
    ]
    message_rows = [
        {"situation": row["situation"], "message": row["message"], "text": row["situation"]["colour"]}
        for row in signals.messages(60, 0, babble=0)
    ]
    steps = to_step_rows(make_episodes(4))
    steps[-30:-1] = [row | {"subtask": None} for row in steps[-30:-1]]
    cases = [
        Case("follow", transitions, "after", None, ["blue"]),
        Case("synthesize", names, "output", None, "Turin"),
        Case("match", intents, "label", None, "shut", ("--encoder", "words")),
        Case("rescore", scores, "label", None, "dog", ("--method", "counts", "--scores", "p_*")),
        Case("translate", [*message_rows, message_rows[0]], "text", None, "a new wording"),
        Case("segment", steps, "subtask", None, "wave", ("--features", "x,y,z")),
    ]
    for case in cases:
        case.expected = case.rows[-1][case.target_column]
        case.rows[-1] = case.rows[-1] | {case.target_column: None}
    return cases


CASES = create_cases()
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.job)


def encode_cell(value):
    return json.dumps(value, separators=(",", ":")) if isinstance(value, list | dict) else value


def run_job(cli, case, path, output_path):
    outcome = cli(case.job, path, "-o", output_path, "--workers", 1, *case.options)
    assert outcome.status == 0, outcome.err
    return outcome.err


def assert_only_predictions_changed(case, before, after):
    """`before` and `after` are lists of rows of cells, with the header first."""
    index = [*case.rows[0]].index(case.target_column)
    for row, old_cells, new_cells in zip([{case.target_column: ""}, *case.rows], before, after, strict=True):
        if row[case.target_column] is None:
            old_cells[index] = new_cells[index]
        assert new_cells[: len(old_cells)] == old_cells


def write_workbook(case):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append([*map(str.capitalize, case.rows[0]), "zip", "born", "double"])
    for row in case.rows:
        sheet.append([*map(encode_cell, row.values()), 503, datetime(1990, 1, 2), "=2*ROW()"])
        sheet.cell(sheet.max_row, len(row) + 1).number_format = "00000"
    workbook.create_sheet("Budget").append(["sum", "=1+1"])
    workbook.save("in.xlsx")


def write_european_csv(case):
    with Path("in.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow([*map(str.capitalize, case.rows[0]), "Betrag", "Telefon"])
        for row in case.rows:
            cells = [
                str(value).replace(".", ",") if isinstance(value, float) else encode_cell(value)
                for value in row.values()
            ]
            writer.writerow([*cells, "-1.234,56", "+44 20 7946 0958"])


def write_typed_parquet(case):
    table, row_count = pa.Table.from_pylist(case.rows), len(case.rows)
    table = table.append_column("at", pa.array([1_700_000_000_123_456_789] * row_count, pa.timestamp("ns")))
    table = table.append_column("serial", pa.array([2**64 - 1] * row_count, pa.uint64()))
    table = table.append_column("price", pa.array([Decimal("1.10")] * row_count))
    pq.write_table(table.replace_schema_metadata({"source": "lab"}), "in.parquet")


@parametrize_cases
def test_workbook_changes_only_in_predicted_cells(cli, case):
    def read_cells(path, title):
        return [
            [(cell.value, cell.number_format) for cell in row] for row in openpyxl.load_workbook(path)[title]
        ]

    write_workbook(case)
    run_job(cli, case, "in.xlsx", "out.xlsx")
    assert_only_predictions_changed(case, read_cells("in.xlsx", "Sheet"), read_cells("out.xlsx", "Sheet"))
    assert read_cells("out.xlsx", "Budget") == read_cells("in.xlsx", "Budget")
    assert groundling.read("out.xlsx", job=case.job)[-1][case.target_column] == case.expected


@parametrize_cases
def test_european_csv_changes_only_in_predicted_cells(cli, case):
    def read_fields(path):
        return [line.split(";") for line in Path(path).read_bytes().decode().split("\r\n")[:-1]]

    write_european_csv(case)
    run_job(cli, case, "in.csv", "out.csv")
    fields = read_fields("out.csv")
    assert_only_predictions_changed(case, read_fields("in.csv"), fields)
    assert re.fullmatch(r"[01],\d+", fields[-1][fields[0].index("confidence")])
    assert groundling.read("out.csv", job=case.job)[-1][case.target_column] == case.expected


@parametrize_cases
def test_typed_parquet_changes_only_in_predicted_cells(cli, case):
    write_typed_parquet(case)
    run_job(cli, case, "in.parquet", "out.parquet")
    before = pq.read_table("in.parquet")
    after = pq.read_table("out.parquet").select(before.column_names)
    assert after.schema.equals(before.schema, check_metadata=True)
    assert_only_predictions_changed(
        case, *([[], *([*row.values()] for row in table.to_pylist())] for table in (before, after))
    )
    assert after[case.target_column][-1].as_py() == case.expected


@parametrize_cases
@pytest.mark.parametrize(
    ("suffix", "write_input"),
    [("xlsx", write_workbook), ("csv", write_european_csv), ("parquet", write_typed_parquet)],
)
def test_correction_is_preserved_and_unedited_prediction_is_not_a_correction(cli, case, suffix, write_input):
    write_input(case)
    run_job(cli, case, f"in.{suffix}", f"filled.{suffix}")
    assert "corrected" not in run_job(cli, case, f"filled.{suffix}", f"again.{suffix}")
    rows = groundling.read(f"again.{suffix}", job=case.job)
    assert rows[-1]["filled"] is True
    rows[-1][case.target_column] = case.correction
    groundling.write(rows, f"edited.{suffix}")
    assert "corrected rows, which now count as given: 1" in run_job(
        cli, case, f"edited.{suffix}", f"out.{suffix}"
    )
    last_row = groundling.read(f"out.{suffix}", job=case.job)[-1]
    assert (last_row[case.target_column], last_row["filled"]) == (case.correction, False)


@parametrize_cases
def test_filled_row_without_written_column_is_not_overwritten(cli, case):
    rows = [*case.rows[:-1], case.rows[-1] | {case.target_column: case.correction, "filled": True}]
    rows[-1] |= {"translated": "text"} if case.job == "translate" else {}
    groundling.write(rows, "in.jsonl")
    assert "kept but not learned from" in run_job(cli, case, "in.jsonl", "out.jsonl")
    last_row = groundling.read("out.jsonl")[-1]
    assert (last_row[case.target_column], last_row["filled"], last_row["written"]) == (
        case.correction,
        True,
        None,
    )


def test_correction_changes_other_predictions():
    names = ["Ada Lovelace", "Emile Borel", "John von Neumann", "Ludwig van Beethoven"]
    rows = [
        {"input": name, "output": name.split()[1] if index < 2 else None} for index, name in enumerate(names)
    ]
    rows = groundling.Synthesizer().fit(rows).predict(rows)
    assert rows[3]["output"] == "Beethoven"
    rows[2]["output"] = "von Neumann"
    assert groundling.Synthesizer().fit(rows).predict(rows)[3]["output"] == "van Beethoven"


def test_matcher_learns_a_label_added_where_it_abstained():
    matcher = groundling.Matcher(encoder="words").fit(CASES[2].rows)
    [row] = matcher.predict([{"text": "sing a song"}])
    assert (row["label"], row["filled"]) == (None, True)
    assert "sing" in matcher.teach([row | {"label": "sing"}]).labels


def test_edited_spans_are_preserved_and_learned():
    segmenter = groundling.Segmenter().fit(make_episodes(6))
    [row] = segmenter.predict(drop_columns(make_episodes(1, seed=1), "spans"))
    frame = pd.DataFrame([row | {"spans": np.array(row["spans"], object)}])
    assert segmenter.predict(frame)[0]["filled"] is True
    row["spans"][0][2] = "wave"
    assert segmenter.teach([row]).predict([row])[0]["spans"] == row["spans"]
    assert "wave" in str(segmenter.library)


@pytest.mark.parametrize(
    "header", ["episode,action_text,start_frame,end_frame", "episode,action_text,first at start,stop"]
)
def test_column_remedies_in_errors_apply_to_annotations(cli, header):
    groundling.write(drop_columns(to_step_rows(make_episodes(3)), "subtask"), "steps.csv")
    Path("labels.csv").write_text(f"{header}\n0-0,reach,0,20\n0-0,carry,20,40\n")
    options = []
    while (outcome := cli("segment", "steps.csv", "--annotations", "labels.csv", *options)).status:
        remedy = shlex.split(
            re.search(r"--column ('.*?'|\S+)", outcome.err)[0].replace("NAME", "action_text")
        )
        assert remedy[1] not in options
        options += remedy
    assert [json.loads(line)["subtask"] for line in outcome.out.splitlines()[19:21]] == ["reach", "carry"]
    assert (len(options) == 2) == ("start_frame" in header)


def test_column_option_applies_to_each_table_that_has_the_column(cli):
    Path("rows.csv").write_text("context,p_cat,p_dog,class\nhall,0.5,0.5,\n")
    Path("prior.csv").write_text("context,thing,chance\nhall,cat,10%\nhall,dog,90%\n")
    arguments = [
        "rescore",
        "rows.csv",
        "--scores",
        "p_*",
        "--prior",
        "prior.csv",
        "--column",
        "probability=chance",
    ]
    outcome = cli(*arguments, "--column", "label=class", "--column", "label=thing")
    assert json.loads(outcome.out)["class"] == "dog"
    assert (
        "no column 'clas' to use as label"
        in cli(*arguments, "--column", "label=thing", "--column", "label=clas").err
    )


def test_whitespace_cell_is_missing_and_error_suggests_utf_16(cli):
    Path("in.txt").write_text(
        "input\toutput\nAda Lovelace\tLovelace\nEmile Borel\tBorel\nKurt Gödel\t \n", "utf-16"
    )
    remedy = cli("synthesize", "in.txt").err.split()[-2:]
    assert json.loads(cli("synthesize", "in.txt", *remedy).out.splitlines()[-1])["output"] == "Gödel"


@pytest.mark.parametrize(
    ("job", "cells", "expected"),
    [
        ("match", "text;label;filled;written\nx;2.0;WAHR;2", False),
        ("match", "text;label;filled;written\nx;3;WAHR;2", True),
        ("synthesize", "input;output;filled;written\nx;7;true;7.0", True),
        ("synthesize", "input;output;filled;written\nx;g h;true; g h", True),
        ("translate", "text;message;translated;filled;written\nx;0.5 1.0;message;true;[0.5, 1.0]", False),
    ],
)
def test_is_corrected_requires_a_change_of_value(working_directory, job, cells, expected):
    Path("rows.csv").write_text(cells)
    [row] = groundling.read("rows.csv", job=job)
    assert row["filled"] is True
    assert is_corrected(row, job) == expected


def test_filled_vector_uses_the_format_of_its_column(working_directory):
    Path("in.csv").write_text("situation,message,text\nblue,0.25 1.5,\n,,blue\n")
    rows = groundling.read("in.csv")
    rows[1]["message"] = [0.5, 1.0]
    groundling.write(rows, "out.csv")
    assert Path("out.csv").read_text() == "situation,message,text\nblue,0.25 1.5,\n,0.5 1.0,blue\n"
