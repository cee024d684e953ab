"""Parsing and validating rows as tasks."""

import json

import pandas as pd
import pytest

from groundling import InputError, Synthesizer


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"input": "a", "output": "b"}, {"input": "c"}, {"input": "a", "output": "x"}],
            "row 3: 'a' gives 'x' here, but 'b' in row 1",
        ),
        (
            [{"examples": [["a", "b"], ["a", "c"]]}],
            "row 1, example 2: 'a' gives 'c' here, but 'b' in row 1, example 1",
        ),
        ([{"examples": [["a", "b", "c"]]}], "row 1, example 1: .* is not a pair"),
        ([{"examples": "a"}], "examples is 'a'; give a list"),
        ([{"examples": [["a", ["b"]]]}], "is not text"),
        ([{"examples": [["a", "b"]], "inputs": ["c"], "outputs": ["d", "e"]}], "1 inputs and 2 outputs"),
        ([{"input": "a" * 10_001, "output": "b"}], "over 10,000 characters"),
        ([{"input": json.loads("[" * 40 + "]" * 40), "output": "b"}], "levels of JSON"),
        ([{"text": "a", "output": "b"}], "no column 'input'"),
    ],
)
def test_invalid_rows_raise_with_location(rows, message):
    with pytest.raises(InputError, match=message):
        Synthesizer().fit(rows)


def test_provided_program_is_neither_run_nor_changed():
    row = {"examples": [["ab", "AB"]], "program": "__import__('os').abort()"}
    assert Synthesizer().fit([row]).predict([row])[0] | row == Synthesizer().predict([row])[0]
    with pytest.raises(InputError, match="'program' clashes"):
        Synthesizer().predict([row | {"inputs": ["c"]}])


def test_provided_outputs_are_preserved_by_second_predict():
    row = {"examples": [["a b", "b"]], "inputs": ["c d e"], "outputs": ["d"]}
    [first_result] = Synthesizer().predict([row])
    [second_result] = Synthesizer().predict([first_result])
    assert first_result["outputs"] == second_result["outputs"] == ["d"]
    assert first_result["program"] == second_result["program"] is not None


def test_numbers_in_data_frame_are_parsed_as_text():
    frame = pd.DataFrame({"input": [7, 123, None, 45], "output": ["#0007", "#0123", None, None]})
    assert [row["output"] for row in Synthesizer().fit(frame).predict(frame)] == [
        "#0007",
        "#0123",
        None,
        "#0045",
    ]


def test_input_columns_prefer_exact_match_to_case_insensitive_match():
    rows = [{"X": "ab cd", "x": "ef gh", "output": "ab"}, {"X": "ij kl", "x": "mn op", "output": "ij"}]
    rows.append({"X": "qr st", "x": "uv wx"})
    assert Synthesizer(input_columns=["X"]).fit(rows).predict(rows)[-1]["output"] == "qr"
