"""Rounding errors in spans are trimmed and counted, and conflicts raise. LeRobot's are in test_lerobot.py."""

from itertools import pairwise

import pytest
from helpers import drop_columns, make_episodes
from hypothesis import given
from hypothesis import strategies as st

import groundling
from groundling import InputError, Segmenter
from groundling.data.episodes.episode import Span
from groundling.data.episodes.span_trimming import TrimReason, trim_spans

ROWS = make_episodes(3)
LENGTH = len(ROWS[0]["steps"])
OVERLAP, PAST_END, EMPTY = TrimReason


def make_spans(bounds):
    return [Span(start, end, f"from {start}") for start, end in bounds]


@pytest.mark.parametrize(
    ("bounds", "fps", "expected", "reasons"),
    [
        ([(50, 100), (0, 50)], None, [(0, 50), (50, 100)], []),
        ([(0, 55), (50, 105)], None, [(0, 50), (50, 100)], [OVERLAP, PAST_END]),
        ([(0, 2), (1, 3)], None, [(0, 1), (1, 3)], [OVERLAP]),
        ([(0, 90), (60, 130)], 30, [(0, 60), (60, 100)], [OVERLAP, PAST_END]),
        ([(0, 100), (30, 30), (100, 120)], 30, [(0, 100)], [EMPTY, EMPTY]),
    ],
)
def test_rounding_errors_are_trimmed(bounds, fps, expected, reasons):
    assert trim_spans(make_spans(bounds), 100, fps) == (make_spans(expected), reasons)


@pytest.mark.parametrize(
    ("bounds", "fps", "message"),
    [
        ([(0, 56), (50, 100)], None, "overlap in 6 of"),
        ([(0, 100), (50, 51)], 30, "overlap in 1 of"),
        ([(0, 4), (0, 5)], 30, "overlap in 4 of"),
        ([(0, 106)], None, "outside its 100 steps"),
        ([(0, 131)], 30, "outside its 100 steps"),
        ([(200, 200)], 30, "outside its 100 steps"),
        ([(-1, 5)], 30, "outside its 100 steps"),
        ([(5, 4)], 30, "ends before it starts"),
    ],
)
def test_conflicts_raise(bounds, fps, message):
    with pytest.raises(InputError, match=message):
        trim_spans(make_spans(bounds), 100, fps)


@given(st.lists(st.tuples(st.integers(11, 40), st.integers(0, 5)), min_size=1, max_size=6), st.randoms())
def test_trimming_restores_spans_whose_ends_overshoot(lengths_and_errors, rng):
    boundaries = [0]
    for length, _ in lengths_and_errors:
        boundaries.append(boundaries[-1] + length)
    expected = make_spans(pairwise(boundaries))
    errors = [error for _, error in lengths_and_errors]
    spans = [span._replace(end=span.end + error) for span, error in zip(expected, errors, strict=True)]
    rng.shuffle(spans)
    trimmed, reasons = trim_spans(spans, boundaries[-1], None)
    assert (trimmed, len(reasons)) == (expected, sum(map(bool, errors)))


def test_annotation_table_in_seconds_is_trimmed_and_counted(cli, working_directory):
    groundling.write(drop_columns(ROWS, "spans"), "rows.jsonl")
    (working_directory / "labels.csv").write_text(
        f"episode,text,start_s,end_s\n0-0,a,0,3.2\n0-0,b,3.01,3.02\n0-0,c,3,{LENGTH // 10 + 1}\n"
    )
    result = cli("segment", "rows.jsonl", "--annotations", "labels.csv", "-o", "out.jsonl")
    note = "3 spans trimmed: 1 overlapped the next span, 1 ended past the episode, 1 had no step (removed)\n"
    assert result.err.count(note) == 1
    assert groundling.read("out.jsonl")[0]["spans"] == [[0, 30, "a"], [30, LENGTH, "c"]]


def test_trimmed_episode_rows_are_counted_and_written_unchanged(cli, working_directory):
    rows = [row | {"spans": [[start, end + 1, text] for start, end, text in row["spans"]]} for row in ROWS]
    groundling.write(rows, "rows.jsonl")
    result = cli("segment", "rows.jsonl", "--test", "rows.jsonl", "-o", "out.jsonl")
    note = "15 spans trimmed: 12 overlapped the next span, 3 ended past the episode"
    assert result.err.count(note) == 2  # for the training rows and for the test rows
    assert note in cli("inspect", "rows.jsonl").out
    assert [row["spans"] for row in groundling.read("out.jsonl")] == [row["spans"] for row in rows]


def test_predicted_span_replaces_a_removed_empty_span():
    *head, last = ROWS[0]["spans"]
    [row] = Segmenter().fit(ROWS).predict([ROWS[0] | {"spans": [*head, [last[0], last[0], "wave"]]}])
    assert row["spans"] == ROWS[0]["spans"]
