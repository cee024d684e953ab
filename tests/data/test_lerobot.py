"""Reading LeRobot data sets, their three conventions for sub-tasks, and labelled copies."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import POSES, compute_step_accuracy, drop_columns, expand_spans, make_episodes
from hypothesis import given
from hypothesis import strategies as st

import groundling
from groundling import InputError, Segmenter
from groundling.data.downloads import require_local_directory
from groundling.data.episodes.episode import Span
from groundling.data.lerobot.language import build_persistent_array, merge_subtasks

ROWS = make_episodes(6)
LENGTHS = [len(row["steps"]) for row in ROWS]
STARTS = np.cumsum([0, *LENGTHS]).tolist()
TASKS = ["stack the cups", "clear the table"]
ANNOTATED = [row["spans"] for row in ROWS[:3]] + [None] * 3
# Written by version 0.1.0: each kind of copy of `write_dataset`, and the Segmenter that labelled v3-language.
RELEASED = Path(__file__).parent / "released"
TOOL_CALL = {"type": "function", "function": {"name": "say", "arguments": {"text": "on it"}}}


def build_frame_table(episode_index, convention):
    frame_count = LENGTHS[episode_index]
    spans = ANNOTATED[episode_index] or []
    columns = {
        "observation.state": ROWS[episode_index]["steps"],
        "action": np.negative(ROWS[episode_index]["steps"]).tolist(),
        "timestamp": np.arange(frame_count, dtype=np.float32) / 10,
        "frame_index": range(frame_count),
        "episode_index": [episode_index] * frame_count,
        "index": range(STARTS[episode_index], STARTS[episode_index + 1]),
        "task_index": [episode_index % 2] * frame_count,
    }
    if convention == "index":
        columns["subtask_index"] = [*map(list(POSES).index, expand_spans(spans))] or [-1] * frame_count
    if convention == "language":
        subtask_rows = [
            {"role": "assistant", "content": text, "style": "subtask", "timestamp": start / 10}
            for start, _, text in spans
        ]
        columns["language_persistent"] = [
            [{"role": "user", "content": "hurry", "style": "plan", "timestamp": 0.0}, *subtask_rows]
        ] * frame_count
    return pa.table(columns)


def write_parquet(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_dataset(directory, version="v3.0", convention=None, edit=lambda episode_rows: None):
    """Write a data set. v3 has two shards, and stores its tasks' text in an unnamed pandas index."""
    (directory / "meta").mkdir(parents=True)
    episode_rows = [
        {"episode_index": index, "tasks": [TASKS[index % 2]], "length": length}
        for index, length in enumerate(LENGTHS)
    ]
    for row, spans in zip(episode_rows, ANNOTATED, strict=True):
        if convention == "sarm":
            parts = (
                zip(*[(text, start, end - 1) for start, end, text in spans], strict=True)
                if spans
                else [None] * 3
            )
            row |= dict(
                zip(
                    ("dense_subtask_names", "dense_subtask_start_frames", "dense_subtask_end_frames"),
                    parts,
                    strict=True,
                )
            )
    if convention == "index":
        pd.DataFrame({"subtask_index": range(4)}, list(POSES)).to_parquet(directory / "meta/subtasks.parquet")
    if version == "v3.0":
        path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        for index, row in enumerate(episode_rows):
            row |= {"data/chunk_index": 0, "data/file_index": index // 4}
            row |= {"dataset_from_index": STARTS[index], "dataset_to_index": STARTS[index + 1]}
        edit(episode_rows)
        write_parquet(
            pa.Table.from_pylist(episode_rows), directory / "meta/episodes/chunk-000/file-000.parquet"
        )
        pd.DataFrame({"task_index": [0, 1]}, TASKS).to_parquet(directory / "meta/tasks.parquet")
        for shard, episode_indices in enumerate([range(4), range(4, 6)]):
            table = pa.concat_tables(
                build_frame_table(episode_index, convention) for episode_index in episode_indices
            )
            write_parquet(table, directory / path.format(chunk_index=0, file_index=shard))
    else:
        path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        groundling.write(episode_rows, directory / "meta/episodes.jsonl")
        groundling.write(
            [{"task_index": index, "task": task} for index, task in enumerate(TASKS)],
            directory / "meta/tasks.jsonl",
        )
        for episode_index in range(6):
            write_parquet(
                build_frame_table(episode_index, convention),
                directory / path.format(episode_chunk=0, episode_index=episode_index),
            )
    features = {name: {"dtype": "float32"} for name in build_frame_table(0, convention).column_names}
    info = {"codebase_version": version, "fps": 10, "data_path": path, "features": features}
    (directory / "meta/info.json").write_text(
        json.dumps(info | {"total_episodes": 6, "total_frames": STARTS[-1]})
    )
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_both_versions_read_as_equal_episodes(tmp_path):
    v2_rows, v3_rows = (
        list(groundling.read(write_dataset(tmp_path / version, version))) for version in ("v2.1", "v3.0")
    )
    assert v2_rows == v3_rows
    assert [(row["episode"], row["goal"], row["fps"]) for row in v3_rows] == [
        (episode_index, TASKS[episode_index % 2], 10) for episode_index in range(6)
    ]
    np.testing.assert_allclose(v3_rows[5]["steps"], ROWS[5]["steps"], atol=1e-6)
    assert v3_rows[5]["steps"].channels == [f"observation.state.{channel}" for channel in range(3)]


@pytest.mark.parametrize("name", ["lerobot-v2", "lerobot-v3"])
def test_public_datasets_are_read_completely(public_data, name):
    public_data(name)
    directory = require_local_directory(name, "", ())
    rows = groundling.read(directory)
    info = json.loads((directory / "meta/info.json").read_text())
    assert sum(len(row["actions"]) for row in rows) == info["total_frames"]
    assert all(row["goal"] for row in rows)


@pytest.mark.parametrize("convention", ["language", "index", "sarm"])
def test_each_convention_gives_the_same_spans(tmp_path, convention):
    assert [
        row["spans"] for row in groundling.read(write_dataset(tmp_path, convention=convention))
    ] == ANNOTATED


@pytest.mark.parametrize(
    ("overrides", "note"),
    [({"dataset_from_index": 0}, "wrong range of frames"), ({"data/file_index": 0}, "wrong file")],
)
def test_inconsistent_metadata_is_ignored_with_a_note(tmp_path, overrides, note):
    rows = groundling.read(
        write_dataset(tmp_path / "faulty", edit=lambda episode_rows: episode_rows[4].update(overrides))
    )
    assert list(rows) == list(groundling.read(write_dataset(tmp_path / "clean")))
    assert f"{note} for episodes [4]" in " ".join(rows.notes)


def test_length_mismatch_names_the_file_and_episode(tmp_path):
    with pytest.raises(InputError, match=r"file-001.parquet, episode 4: it has \d+ frames here, and 9 in"):
        groundling.read(write_dataset(tmp_path, edit=lambda episode_rows: episode_rows[4].update(length=9)))


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (Path.unlink, ", episode 4: meta/episodes lists it"),
        (lambda path: path.write_text("PAR1"), ": this is not a complete"),
    ],
)
def test_missing_or_corrupt_shard_raises(tmp_path, corrupt_file, message):
    corrupt_file(write_dataset(tmp_path) / "data/chunk-000/file-001.parquet")
    with pytest.raises(InputError, match=f"file-001.parquet{message}"):
        groundling.read(tmp_path)


@pytest.mark.parametrize(
    ("version", "convention"), [("v2.1", "index"), ("v3.0", "index"), ("v3.0", "language"), ("v3.0", "sarm")]
)
def test_copy_labels_every_frame_and_leaves_the_source_unchanged(cli, working_directory, version, convention):
    source = write_dataset(working_directory / "source", version, convention)
    before = read_files(source)
    assert cli("segment", source, "-o", "copy/").status == 0
    assert read_files(source) == before
    assert list(groundling.read("copy")) == list(groundling.read(source))  # predicted spans are not labels
    (working_directory / "copy/meta/groundling_spans.jsonl").unlink()
    copied = list(groundling.read("copy"))
    assert [row["spans"] for row in copied[:3]] == ANNOTATED[:3]
    assert compute_step_accuracy(copied, ROWS) > 0.95
    if convention == "language":
        assert "hurry" in str(pq.read_table("copy/data/chunk-000/file-001.parquet")["language_persistent"][0])


@pytest.mark.parametrize("target", ["source", "source/inner", ".", "mine"])
def test_force_replaces_only_a_labeled_copy(cli, working_directory, target):
    write_dataset(working_directory / "source", convention="index")
    (working_directory / "mine").mkdir()
    (working_directory / "mine/notes.txt").write_text("keep")
    before = read_files(working_directory)
    assert cli("segment", "source", "-o", target, "--force").status == 2
    assert read_files(working_directory) == before


def test_span_table_round_trips_as_annotations(cli, working_directory):
    write_dataset(working_directory / "source")
    table = [
        {"episode": index, "start": start, "end": end, "text": text}
        for index in range(3)
        for start, end, text in ANNOTATED[index]
    ]
    groundling.write(table, "labels.csv")
    assert cli("segment", "source", "--annotations", "labels.csv", "-o", "first.csv").status == 0
    assert cli("segment", "source", "--annotations", "first.csv", "-o", "second.csv").status == 0
    assert (working_directory / "first.csv").read_text() == (working_directory / "second.csv").read_text()
    table = pd.read_csv("first.csv")
    assert (table.end - table.start).groupby(table.episode).sum().tolist() == LENGTHS
    assert table.filled.tolist() == (table.episode >= 3).tolist() == (table.confidence < 1).tolist()


def read_frames(root):
    return pa.concat_tables(
        pq.ParquetFile(path).read() for path in sorted(Path(root).glob("data/*/*.parquet"))
    )


def read_spans(root):
    return [row["spans"] for row in groundling.read(root)]


def set_columns(root, build_columns):
    """Add or replace columns in every shard. `build_columns` maps a shard's table to a dict of them."""
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        pq.write_table(
            pa.table(dict(zip(table.column_names, table.columns, strict=True)) | build_columns(table)), path
        )
    return root


def update_info(root, **values):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def make_language_row(content, timestamp, style="subtask", **fields):
    row = {"role": "user", "content": content, "style": style, "timestamp": float(np.float32(timestamp))}
    return row | {"camera": None, "tool_calls": None} | fields


def set_language_rows(root, rows):
    """Give every episode the persistent `rows`."""
    return set_columns(root, lambda table: {"language_persistent": [rows] * len(table)})


@pytest.mark.parametrize(
    ("version", "convention"), [("v2.1", "index"), ("v3.0", "index"), ("v3.0", "language"), ("v3.0", "sarm")]
)
def test_copying_is_idempotent(cli, working_directory, version, convention):
    assert (
        cli(
            "segment", write_dataset(working_directory / "source", version, convention), "-o", "first/"
        ).status
        == 0
    )
    assert cli("segment", "first", "-o", "second/").status == 0
    assert read_frames("second").equals(read_frames("first"))
    assert [*read_files("second/meta").values()] == [*read_files("first/meta").values()]


@pytest.mark.parametrize("has_json_type", [False, True])
def test_copy_keeps_every_language_row_of_its_source(cli, working_directory, has_json_type):
    """LeRobot's annotator stores tool calls as structs, and its canonical schema as JSON."""
    encoded_calls = [json.dumps(TOOL_CALL)]
    source_rows = [
        make_language_row("hurry", 0, "memory", tool_calls=encoded_calls if has_json_type else [TOOL_CALL]),
        make_language_row("reach", 0),
        make_language_row("hesitate", 2.02),
        make_language_row("lift", 2.05),
        make_language_row("too late", 0, "plan"),
    ]

    def build_columns(table):
        frame_indices = table["frame_index"].to_pylist()
        cells = [source_rows if index == 7 else source_rows[:-1] for index in frame_indices]
        events = [
            [{"role": "assistant", "tool_calls": [TOOL_CALL]}] if index == 3 else []
            for index in frame_indices
        ]
        return {"language_persistent": build_persistent_array(cells) if has_json_type else cells} | {
            "language_events": events
        }

    source = set_columns(write_dataset(working_directory / "source"), build_columns)
    assert (
        cli("segment", source, "-o", "first/").status == cli("segment", "first", "-o", "second/").status == 0
    )
    copy = read_frames("second")
    expected = [source_rows[0] | {"tool_calls": encoded_calls}, *source_rows[1:]]
    assert copy["language_persistent"][0].as_py() == expected[:-1]
    assert sorted(copy["language_persistent"][7].as_py(), key=expected.index) == expected
    assert copy["language_events"].equals(read_frames(source)["language_events"])


def test_copy_keeps_extra_language_fields_and_parquet_metadata(tmp_path):
    source = set_language_rows(
        write_dataset(tmp_path / "source"), [make_language_row("reach", 0, author="Ada")]
    )
    for path in source.glob("data/*/*.parquet"):
        pq.write_table(pq.read_table(path).replace_schema_metadata({"rig": "7", "huggingface": "{}"}), path)
    groundling.write_lerobot(groundling.read(source), source, tmp_path / "copy")
    copy = read_frames(tmp_path / "copy")
    assert copy["language_persistent"][0].as_py() == [make_language_row("reach", 0, author="Ada")]
    assert copy.schema.metadata == {b"rig": b"7"}


@given(
    st.dictionaries(st.integers(-2, 45), st.sampled_from(["a", "b", ""]), max_size=8),
    st.dictionaries(st.integers(1, 9), st.sampled_from("ab"), max_size=4),
)
def test_merged_rows_activate_exactly_the_spans(source_texts, span_texts):
    timestamps = np.arange(10) / 4
    source_rows = [make_language_row(text, time / 16) for time, text in source_texts.items()]
    starts = [0, *sorted(span_texts), 10]
    spans = [Span(start, end, span_texts.get(start, "a")) for start, end in pairwise(starts)]
    merged = merge_subtasks(source_rows, spans, timestamps, 4)
    active = [
        [row for row in merged if row["timestamp"] <= timestamp][-1]["content"] for timestamp in timestamps
    ]
    assert active == expand_spans(spans)
    assert len({row["timestamp"] for row in merged}) == len(merged)


def test_corrected_span_is_written_to_the_copy(cli, working_directory):
    source = write_dataset(working_directory / "source", convention="language")
    assert cli("segment", source, "-o", "spans.csv").status == 0
    table = list(groundling.read("spans.csv"))
    table[0]["text"] = "wave"
    groundling.write(table, "corrected.csv")
    assert cli("segment", source, "--annotations", "corrected.csv", "-o", "copy/").status == 0
    assert read_spans("copy")[0] == [[*ANNOTATED[0][0][:2], "wave"], *ANNOTATED[0][1:]]


def test_trimmed_annotations_reapply_to_the_copy(cli, working_directory):
    Path("labels.csv").write_text(f"episode,text,start,end\n0,a,0,43\n0,b,40,{LENGTHS[0] + 1}\n")
    for source, copy in pairwise([write_dataset(working_directory / "source"), "first", "second"]):
        result = cli("segment", source, "--annotations", "labels.csv", "-o", f"{copy}/")
        assert "2 spans trimmed: 1 overlapped the next span, 1 ended past the episode\n" in result.err
        assert read_spans(copy)[0] == [[0, 40, "a"], [40, LENGTHS[0], "b"]]


def write_sarm_dataset(root, bounds):
    starts, ends = zip(*bounds, strict=True)
    lists = {"names": list("abcd"[: len(bounds)]), "start_frames": starts, "end_frames": ends}
    return write_dataset(
        root,
        convention="sarm",
        edit=lambda rows: rows[0].update(
            {f"dense_subtask_{suffix}": values for suffix, values in lists.items()}
        ),
    )


def test_sarm_spans_in_whole_seconds_are_trimmed_and_counted(cli, working_directory):
    last_end = LENGTHS[0] // 10 * 10 + 10
    source = write_sarm_dataset(working_directory / "source", [(0, 40), (30, 70), (70, 70), (80, last_end)])
    assert read_spans(source)[0] == [[0, 30, "a"], [30, 70, "b"], [80, LENGTHS[0], "d"]]
    note = "3 spans trimmed: 1 overlapped the next span, 1 ended past the episode, 1 had no step (removed)"
    result = cli("segment", source, "-o", "copy/")
    assert (result.status, result.err.count(note)) == (0, 1)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [([(0, 60), (30, 90)], "overlap in 30 of"), ([(0, 30), (30, 900)], "is outside its")],
)
def test_conflicting_sarm_spans_raise(tmp_path, bounds, message):
    with pytest.raises(InputError, match=f"episode 0: .*{message}"):
        groundling.read(write_sarm_dataset(tmp_path, bounds))


def test_language_rows_without_a_frame_are_counted(tmp_path):
    rows = [make_language_row(*row) for row in [("a", 0), ("b", 2.02), ("c", 2.05)]]
    late_row = make_language_row("d", LENGTHS[0] / 10 + 0.3)
    set_columns(
        write_dataset(tmp_path),
        lambda table: {
            "language_persistent": [
                [*rows, late_row] if index == 0 else [] for index in table["episode_index"].to_pylist()
            ]
        },
    )
    assert read_spans(tmp_path)[0] == [[0, 21, "a"], [21, LENGTHS[0], "c"]]
    assert groundling.read(tmp_path).notes == [f"{tmp_path}: 2 spans trimmed: 2 had no step (removed)"]


@pytest.mark.parametrize(
    ("timestamp", "message"),
    [(0, "'a' and 'b' both start at 0 s"), (90, "is outside its"), (np.nan, "no finite")],
)
def test_conflicting_language_rows_raise(tmp_path, timestamp, message):
    set_language_rows(write_dataset(tmp_path), [make_language_row("a", 0), make_language_row("b", timestamp)])
    with pytest.raises(InputError, match=f"episode 0: .*{message}"):
        groundling.read(tmp_path)


def test_write_lerobot_trims_and_validates_its_spans(tmp_path):
    source = write_dataset(tmp_path / "source")
    rows = [
        {"episode": index, "spans": [[0, 22, "a"], [20, length + 1, "b"]]}
        for index, length in enumerate(LENGTHS)
    ]
    groundling.write_lerobot(rows, source, tmp_path / "copy")
    assert read_spans(tmp_path / "copy") == [[[0, 20, "a"], [20, length, "b"]] for length in LENGTHS]
    with pytest.raises(InputError, match="episode 5: it has no spans"):
        groundling.write_lerobot(rows[:5], source, tmp_path / "incomplete")


def convert_to_v3(root):
    """Keep only what LeRobot's conversion keeps. tests/lerobot_integration runs the real one."""
    write_parquet(
        pa.Table.from_pylist(list(groundling.read(root / "meta/episodes.jsonl"))),
        root / "meta/episodes/c/f.parquet",
    )
    for name in ("episodes.jsonl", "subtasks.parquet", "groundling_spans.jsonl"):
        (root / "meta" / name).unlink()
    update_info(root, codebase_version="v3.0")


@pytest.mark.parametrize("has_subtask_column", [False, True])
def test_v2_copy_keeps_texts_and_provenance_through_conversion(cli, working_directory, has_subtask_column):
    source = write_dataset(working_directory / "source", "v2.1", "index")
    if has_subtask_column:
        set_columns(source, lambda table: {"subtask": ["mine"] * len(table)})
    assert cli("segment", source, "-o", "copy/").status == 0
    convert_to_v3(working_directory / "copy")
    assert read_spans("copy") == ANNOTATED
    assert cli("segment", "copy", "-o", "second/").status == 0
    expected = [list(POSES)[index] for index in read_frames("copy")["subtask_index"].to_pylist()]
    for table in map(read_frames, ["copy", "second"]):
        assert table["groundling_subtask" if has_subtask_column else "subtask"].to_pylist() == expected
        assert not has_subtask_column or table["subtask"].unique().to_pylist() == ["mine"]
    assert "groundling_spans" not in pq.read_schema("second/meta/episodes/c/f.parquet").names


@pytest.mark.parametrize(
    ("storage_format", "message"), [("lance", "Lance storage"), (None, "Lance storage"), ("zarr", "'zarr'")]
)
def test_unsupported_storage_format_is_reported(cli, working_directory, storage_format, message):
    source = write_dataset(working_directory / "source")
    shutil.rmtree(source / "data")
    (source / "frames.lance").mkdir()
    update_info(source, storage_format=storage_format)
    for output in ("spans.csv", "copy/"):
        result = cli("segment", source, "-o", output)
        assert result.status == 2 and f"{message}, and only Parquet" in result.err
    assert [row["text"] for row in groundling.read(source, job="match")] == TASKS


def build_auxiliary_columns(table):
    """Return columns that reveal the skill, as a shaped reward or a per-frame annotation does."""
    states = np.array(table["observation.state"].to_pylist())
    skills = np.argmin(np.linalg.norm(states[:, None] - np.array([*POSES.values()]), axis=2), axis=1)
    return {
        "reward": states[:, 0] ** 2,
        "done": skills == 3,
        "annotation.human.action": skills,
        "next.success": skills == 2,
        "gripper": states[:, 1] * 2,
    }


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ((), ["gripper"]),
        (("*",), ["gripper"]),
        (("steps",), ["gripper"]),
        (("steps", "reward"), ["gripper", "reward"]),
        (("next.*", "annotation.*"), ["annotation.human.action", "next.success"]),
    ],
)
def test_auxiliary_columns_are_signals_only_when_named(tmp_path, features, expected):
    rows = groundling.read(set_columns(write_dataset(tmp_path, convention="index"), build_auxiliary_columns))
    segmenter = Segmenter(features=features).fit(list(rows))
    channels = segmenter._skill_model.featurizer.channels
    assert [name for name in channels if not name.startswith(("observation.", "actions."))] == expected
    assert np.shape(rows[0]["steps"]) == (LENGTHS[0], 4)


@pytest.mark.parametrize("name", ["v2-index", "v3-index", "v3-language"])
def test_released_copy_is_read_completely_and_copied_again(cli, working_directory, name):
    assert read_spans(RELEASED / name) == ANNOTATED
    assert cli("segment", RELEASED / name, "-o", "copy/").status == 0
    (working_directory / "copy/meta/groundling_spans.jsonl").unlink()
    assert read_spans("copy")[:3] == ANNOTATED[:3]
    assert compute_step_accuracy(groundling.read("copy"), ROWS) > 0.95


def test_released_segmenter_still_reads_its_auxiliary_columns():
    segmenter = groundling.load(RELEASED / "segmenter")
    rows = drop_columns(groundling.read(RELEASED / "v3-language"), "actions", "goal")
    assert {"reward", "done", "annotation.human.action"} < set(segmenter._skill_model.featurizer.channels)
    expected = list(groundling.read(RELEASED / "v3-language/meta/groundling_spans.jsonl"))
    for row, stored in zip(segmenter.span_table(rows), expected, strict=True):
        assert [row[key] for key in Span._fields] == [stored[key] for key in Span._fields]
        assert row["confidence"] == pytest.approx(stored["confidence"], abs=2e-3)
    assert segmenter.evaluate(rows)["seen_in_training"] == 3
    assert {row["episode"] for row in segmenter.suggest(rows)} == {"3", "4", "5"}
    assert segmenter.teach(rows).learned == 6
    assert "reward" not in segmenter._skill_model.featurizer.channels
