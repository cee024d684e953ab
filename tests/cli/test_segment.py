import pytest
from cli_output import parse_output_rows
from helpers import POSES, compute_step_accuracy, drop_columns, expand_spans, make_episodes, to_step_rows

import groundling

TEST_EPISODES = make_episodes(8, seed=1)
ROWS = make_episodes(4) + drop_columns(TEST_EPISODES, "spans")


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_episodes_are_filled_saved_and_reported(cli, working_directory, suffix):
    groundling.write(ROWS, f"rows{suffix}")
    outcome = cli(
        "segment", f"rows{suffix}", "-o", f"out{suffix}", "--save", "model", "--report", "page.html"
    )
    assert "12 rows read, 12 learned from, 8 filled, 0 left unanswered" in outcome.err
    assert compute_step_accuracy(list(groundling.read(f"out{suffix}"))[4:], TEST_EPISODES) > 0.95
    reloaded_rows = parse_output_rows(cli("segment", f"rows{suffix}", "--model", "model", "--only-filled"))
    assert [row["spans"] for row in reloaded_rows] == [
        row["spans"] for row in groundling.read(f"out{suffix}")
    ][4:]
    assert "a model for segment" in cli("inspect", "model").out
    assert "12 episodes" in cli("inspect", f"rows{suffix}").out


def test_step_table_keeps_its_rows_and_extra_columns(cli):
    steps = [
        {"run" if name == "episode" else name: value for name, value in row.items()} | {"id": "007"}
        for row in to_step_rows(ROWS)
    ]
    groundling.write(steps, "steps.csv")
    filled_rows = parse_output_rows(
        cli("segment", "steps.csv", "--column", "episode=run", "--features", "x,y,z")
    )
    assert [(row["run"], row["id"]) for row in filled_rows] == [(row["run"], "007") for row in steps]
    expected = [text for row in make_episodes(4) + TEST_EPISODES for text in expand_spans(row["spans"])]
    assert sum(row["subtask"] == text for row, text in zip(filled_rows, expected, strict=True)) > 0.95 * len(
        expected
    )


def test_evaluation_reports_a_baseline(cli):
    groundling.write(ROWS, "rows.jsonl")
    groundling.write(TEST_EPISODES, "test.jsonl")
    for options in (["--test", "test.jsonl"], ["--folds", 2]):
        outcome = cli("segment", "rows.jsonl", *options)
        assert outcome.status == 0
        assert "baseline" in outcome.err


def test_name_option_renames_a_discovered_skill(cli):
    groundling.write(ROWS[4:], "rows.jsonl")
    assert "unnamed" in cli("segment", "rows.jsonl", "--skills", len(POSES), "--save", "model").err
    rows = parse_output_rows(cli("segment", "rows.jsonl", "--model", "model", "--name", "skill 2=wave"))
    assert {text for row in rows for *_, text in row["spans"]} == {"skill 1", "wave", "skill 3", "skill 4"}


def test_suggest_lists_unannotated_episodes(cli):
    groundling.write(ROWS, "rows.jsonl")
    suggested = {row["episode"] for row in parse_output_rows(cli("suggest", "rows.jsonl", "--count", 3))}
    assert len(suggested) == 3
    assert suggested < {row["episode"] for row in TEST_EPISODES}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "copy/"], "only a LeRobot data set"),
        (["--convention", "index"], "-o FOLDER/"),
        (["--annotations", "absent.csv"], "absent.csv"),
        (["--method", "sl3"], "requires `actions`"),
        (["--name", "wave"], "no '='"),
    ],
)
def test_invalid_option_prints_one_line(cli, options, message):
    groundling.write(ROWS, "rows.jsonl")
    outcome = cli("segment", "rows.jsonl", *options)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err


def test_segment_demo_prints_frame_accuracy(cli):
    outcome = cli("demo", "segment", "--report", "page.html")
    assert outcome.status == 0
    assert "Frames right" in outcome.out
