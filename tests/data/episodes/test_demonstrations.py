"""Step tables, annotations and Minari."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import drop_columns, make_episodes, to_step_rows

import groundling
from groundling import InputError, Segmenter
from groundling.data.episodes.auxiliary_signals import is_auxiliary
from groundling.data.episodes.demonstrations import Demonstrations

ROWS = make_episodes(3)
UNLABELED_ROWS = drop_columns(ROWS, "spans")


def parse_spans(rows):
    return [[list(span) for span in episode.spans] for episode in Demonstrations.from_data(rows, ()).episodes]


def annotate_from_text(path, text):
    path.write_text(text)
    return parse_spans(groundling.annotate(UNLABELED_ROWS, path))[0]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
def test_step_table_parses_to_the_same_episodes_as_episode_rows(tmp_path, suffix):
    steps = [row | {"frame_index": 7, "note": "good"} for row in to_step_rows(ROWS)]
    groundling.write(steps, tmp_path / f"steps{suffix}")
    episodes = Demonstrations(groundling.read(tmp_path / f"steps{suffix}")).episodes
    for episode, row in zip(episodes, ROWS, strict=True):
        assert (episode.name, episode.steps.channels) == (row["episode"], ["x", "y", "z"])
        assert episode.fps == pytest.approx(10)
        assert [list(span) for span in episode.spans] == row["spans"]
        np.testing.assert_allclose(episode.steps, row["steps"], atol=1e-6)


def test_predict_preserves_the_order_of_shuffled_steps():
    steps = to_step_rows(ROWS + drop_columns(make_episodes(1, seed=1), "spans"))
    order = np.random.default_rng(0).permutation(len(steps))
    segmenter = Segmenter().fit(steps)
    filled = segmenter.predict(steps)
    assert segmenter.predict([steps[index] for index in order]) == [filled[index] for index in order]
    assert [row["filled"] for row in filled] == [row["subtask"] is None for row in steps]
    assert parse_spans(filled) == [*parse_spans(ROWS), []]


def test_step_table_accepts_semicolons_decimal_commas_and_a_title(tmp_path):
    (tmp_path / "steps.csv").write_text("Trial log\n\nEpisode;X;Subtask\n1;0,5;a\n1;NA;a\n\n1;-1,5;b\n")
    [episode] = Demonstrations(groundling.read(tmp_path / "steps.csv")).episodes
    np.testing.assert_equal(episode.steps.numbers[:, 0], [0.5, np.nan, -1.5])
    assert episode.spans == [(0, 2, "a"), (2, 3, "b")]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_decimal_commas_round_trip_and_remain_signals(tmp_path, suffix):
    (tmp_path / "steps.csv").write_text("episode;x;subtask\n1;-0,5;a\n1;1,250;a\n1;-1,5;b\n")
    rows = groundling.read(tmp_path / "steps.csv")
    path = tmp_path / f"out{suffix}"
    groundling.write(Segmenter().fit(rows).predict(rows), path)
    assert suffix != ".csv" or "'" not in path.read_text()
    assert Demonstrations(groundling.read(path)).episodes[0].steps.tolist() == [[-0.5], [1.25], [-1.5]]


def test_ambiguous_comma_raises_with_its_column():
    with pytest.raises(InputError, match=r"column 'x' has '1,250', whose mark .* --decimal"):
        Demonstrations([{"episode": 1, "x": x, "y": y} for y, x in enumerate(["1,250", "2,500"])])


def test_label_spellings_merge_into_one_span_and_round_trip():
    steps = to_step_rows(ROWS)
    steps[1]["subtask"] = " Drop"
    steps[2]["subtask"] = "drop."
    steps[0]["time"] = None
    steps[5]["time"] = np.inf
    [episode, *_] = Demonstrations(steps).episodes
    assert parse_spans(steps) == parse_spans(ROWS)
    np.testing.assert_allclose(episode.times[:7], np.arange(7) / 10, atol=1e-9)
    assert [row["subtask"] for row in Segmenter().fit(steps).predict(steps)] == [
        row["subtask"] for row in steps
    ]


def test_row_of_missing_markers_raises(tmp_path):
    (tmp_path / "steps.csv").write_text("episode,x\n-,-\n1,0.5\n1,2\n")
    with pytest.raises(InputError, match="line 2, episode -: all its values are missing"):
        Demonstrations(groundling.read(tmp_path / "steps.csv"))


def test_misnamed_time_columns_raise_instead_of_parsing_as_a_plan(tmp_path):
    with pytest.raises(InputError, match="no `start`, but there is 'start_time'"):
        annotate_from_text(tmp_path / "labels.csv", "episode,text,start_time,end_time\n0-0,a,0,1\n")


def test_text_in_a_numeric_column_raises_with_its_line(tmp_path):
    (tmp_path / "steps.csv").write_text("episode,x\n1,0.5\n1,oops\n1,2\n")
    with pytest.raises(InputError, match=r"3: column 'x' holds numbers, but has .oops"):
        Demonstrations(groundling.read(tmp_path / "steps.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "episode,text,start,end\n0-0,a,0,15\n0-0,b,15,65\n",
        "episode,text,start_s,end_s\n0-0,b,1.5,6.5\n0-0,a,0,1.5\n",
        "My labels\nEpisode;Text;Start_s;End_s\n\n0-0;a;0:00;0:01,5\n0-0;b;0:01,5;0:06,5\n",
        "episode,text,Start (s),End S\n0-0,a,0E-01,1.5\n0-0,b,1.5,6.5e0\n",
        "episode,text,end\n0-0,a,15\n0-0,b,65\n",
    ],
)
def test_annotations_accept_steps_seconds_and_clock_times(tmp_path, text):
    assert annotate_from_text(tmp_path / "labels.csv", text) == [[0, 15, "a"], [15, 65, "b"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("9,a,0,1", "no episode is called '9'"),
        ("0-0,,0,1", "episode 0-0: `text` is blank"),
        ("0-0,a,0,1:30", "episode 0-0: 1:30 is past the episode's end"),
        ("0-0,a,soon,1", "line 2: column 'start_s' holds numbers, but has 'soon'"),
        ("0-0,a,0:xx,1", "is not a time"),
        ("0-0,a,0,2\n0-0,b,1,3", "episode 0-0: .*overlap"),
    ],
)
def test_invalid_annotation_raises_with_its_location(tmp_path, line, message):
    with pytest.raises(InputError, match=f"labels.csv.*{message}"):
        annotate_from_text(tmp_path / "labels.csv", f"episode,text,start_s,end_s\n{line}\n")


def test_only_the_corrected_rows_of_a_span_table_are_learned(tmp_path):
    table = Segmenter().fit(make_episodes(4, seed=1)).span_table(UNLABELED_ROWS)
    table[0]["text"] = "wave"
    table[2]["end_s"] -= 0.5
    table[1]["filled"] = False
    groundling.write(table, tmp_path / "spans.csv")
    expected = [
        [row["start"], row["end"] - removed_steps, row["text"]]
        for row, removed_steps in zip(table[:3], (0, 0, 5), strict=True)
    ]
    assert parse_spans(groundling.annotate(UNLABELED_ROWS, tmp_path / "spans.csv")) == [expected, [], []]


def write_minari_dataset(directory, declared_count=3):
    (directory / "data").mkdir()
    (directory / "data/metadata.json").write_text(
        json.dumps({"data_format": "hdf5", "total_episodes": declared_count})
    )
    with h5py.File(directory / "data/main_data.hdf5", "w") as file:
        for episode_index, row in enumerate(ROWS):
            group = file.create_group(f"episode_{episode_index}")
            group["observations/pose"] = [*row["steps"], [0, 0, 0]]
            group["observations/mission"] = ["tidy up"] * (len(row["steps"]) + 1)
            group["actions"] = np.arange(len(row["steps"])) % 3
            group["rewards"] = np.square(row["steps"])[:, 0]
            group["terminations"] = np.arange(len(row["steps"])) == len(row["steps"]) - 1
            group["observations/is_success"] = np.arange(len(row["steps"]) + 1) > 30
            group.attrs["total_steps"] = len(row["steps"])
    return directory


def test_minari_dataset_gives_goals_actions_and_steps(tmp_path):
    for row, expected in zip(groundling.read(write_minari_dataset(tmp_path)), ROWS, strict=True):
        assert (row["goal"], list(row["actions"][:4])) == ("tidy up", [0, 1, 2, 0])
        np.testing.assert_allclose(np.asarray(row["steps"])[:, -3:], expected["steps"], atol=1e-6)


def test_missing_minari_episode_raises_with_its_index(tmp_path):
    with pytest.raises(InputError, match="episode 3: it is missing"):
        groundling.read(write_minari_dataset(tmp_path, 4))


def get_channels(segmenter):
    return segmenter._skill_model.featurizer.channels


@pytest.mark.parametrize(
    "name",
    "reward rewards Reward next.reward next.done done success is_success info.isSuccess terminated "
    "truncations is_terminal is_last discount reward_dist "
    "annotation.human.validity subtask_annotation.3 task_done".split(),
)
def test_outcomes_and_annotations_are_auxiliary(name):
    assert is_auxiliary(name)


@pytest.mark.parametrize(
    "name",
    "observation.state.0 gripper terminal_velocity battery_terminal successor.x donehill next 0".split(),
)
def test_measurements_are_not_auxiliary(name):
    assert not is_auxiliary(name)


def test_step_table_ignores_auxiliary_columns_unless_named():
    steps = to_step_rows(ROWS + drop_columns(make_episodes(1, seed=1), "spans"))
    extended = [
        row | {"reward": row["x"] ** 2, "done": row["y"] > 0, "annotation.phase": row["z"]} for row in steps
    ]
    segmenter = Segmenter().fit(extended)
    assert segmenter.predict(steps) == Segmenter().fit(steps).predict(steps)
    assert "Left out ['reward', 'done', 'annotation.phase']" in segmenter.notes[0].replace('"', "'")
    assert get_channels(Segmenter(features=["x", "reward"]).fit(extended)) == ["x", "reward"]


def test_policy_observes_no_reward():
    steps = [row | {"reward": row["x"] ** 2, "action": row["y"]} for row in to_step_rows(ROWS)]
    policy = Segmenter().fit(steps).policy()
    assert np.isfinite(policy([1.0, 0.0, 0.0]))


def test_minari_outcomes_are_signals_only_when_named(tmp_path):
    rows = groundling.read(write_minari_dataset(tmp_path))
    assert get_channels(Segmenter(skills=2).fit(rows)) == ["pose.0", "pose.1", "pose.2"]
    segmenter = Segmenter(skills=2, features=["is_success", "rewards"]).fit(rows)
    assert get_channels(segmenter) == ["is_success", "rewards"]


def test_minari_parquet_padding_row_is_removed(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "metadata.json").write_text(json.dumps({"data_format": "parquet"}))
    table = pa.table(
        {"observations": [[1.0], [2.0], [3.0]], "actions": [0.5, 0.5, 0], "rewards": [4.0, 5.0, 0]}
    )
    pq.write_table(table, tmp_path / "0/part-0.parquet")
    [row] = groundling.read(tmp_path)
    assert (row["steps"].tolist(), row["auxiliary"].tolist()) == ([[1], [2]], [[4], [5]])
