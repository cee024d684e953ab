"""A copy of a LeRobot data set with sub-task labels. The source is only read."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from groundling.data.episodes.episode import Episode, Span
from groundling.data.episodes.span_trimming import trim_spans
from groundling.data.json_encoding import format_json
from groundling.data.lerobot.episode_reader import group_rows_by_episode
from groundling.data.lerobot.metadata import (
    INFO_PATH,
    RECORD_FIELD,
    RECORD_PATH,
    SUBTASKS_PATH,
    TEXT_DESCRIPTION,
    DatasetMetadata,
    is_dataset,
    open_parquet,
    read_parquet_table,
)
from groundling.data.lerobot.shard_writer import SubtaskLabels, write_shard
from groundling.data.lerobot.subtasks import EVENTS_COLUMN, INDEX_COLUMN, PERSISTENT_COLUMN
from groundling.data.safe_writes import check_no_overlap, check_writable, replace_directory
from groundling.data.schema import Row
from groundling.errors import InputError, create_unknown_name_error

CONVENTIONS = ("language", "index")
_HARDLINKED_DIRECTORIES = ("videos", "images")  # large, so copied only if linking fails


def check_copy(source: Path, output_directory: Path, force: bool, convention: str | None) -> None:
    """Raise `InputError` unless `write_lerobot` can copy `source` to `output_directory`."""
    if not is_dataset(source):
        raise InputError(
            f"{output_directory}: only a LeRobot data set is copied to a directory; "
            "pass a file name, such as spans.csv"
        )
    if convention not in (None, *CONVENTIONS):
        raise create_unknown_name_error("convention", str(convention), CONVENTIONS)
    metadata = DatasetMetadata.from_directory(source)
    metadata.check_storage()
    if convention == "language" and metadata.info["codebase_version"] != "v3.0":
        raise InputError(f"{source}: LeRobot v2 has no language columns; use the convention 'index'")
    check_no_overlap(output_directory, [source])
    check_no_overlap(source, [output_directory])
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        if not (output_directory / RECORD_PATH).is_file():
            raise InputError(
                f"{output_directory}: this holds something other than a labelled copy; choose a new directory"
            )
        if not force:
            raise InputError(
                f"{output_directory}: the copy exists; "
                "choose another path, or set force (--force) to replace it"
            )
    check_writable(output_directory.resolve().parent)


def _copy_files(metadata: DatasetMetadata, target: Path) -> None:
    """Copy everything except the data shards and hidden directories to `target`."""
    shards = set(metadata.shards)
    for directory, subdirectories, names in os.walk(metadata.directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        relative_directory = Path(directory).relative_to(metadata.directory)
        (target / relative_directory).mkdir(exist_ok=True)
        for path in (Path(directory, name) for name in names if Path(directory, name) not in shards):
            if relative_directory.parts[:1] and relative_directory.parts[0] in _HARDLINKED_DIRECTORIES:
                try:
                    (target / relative_directory / path.name).hardlink_to(path.resolve())
                    continue
                except OSError:
                    pass
            shutil.copyfile(path, target / relative_directory / path.name)


def _count_frames(metadata: DatasetMetadata) -> dict[int, int]:
    frame_counts: dict[int, int] = {}
    for shard in metadata.shards:
        with open_parquet(shard) as file:
            table = file.read(["episode_index"])
        frame_counts |= {episode: len(rows) for episode, rows in group_rows_by_episode(table, shard)}
    return frame_counts


def _build_record(rows: Sequence[Row], metadata: DatasetMetadata) -> dict[int, list[Row]]:
    """Return each episode's trimmed spans, as the rows of `RECORD_PATH`."""
    rows_by_episode = {int(row["episode"]): row for row in rows}
    record: dict[int, list[Row]] = {}
    for episode, frame_count in sorted(_count_frames(metadata).items()):
        row = rows_by_episode.get(episode, {})
        spans = [Span(*span) for span in row.get("spans") or ()]
        confidences = row.get("span_confidence") or [1.0] * len(spans)
        confidence_by_start = {
            (span.start, span.text): confidence for span, confidence in zip(spans, confidences, strict=True)
        }
        try:
            spans, _ = trim_spans(spans, frame_count, metadata.info.get("fps"))
            if not spans:
                raise InputError("it has no spans; pass every row that predict returned")
        except InputError as error:
            raise Episode(str(episode), location=str(metadata.directory)).build_error(str(error)) from None
        record[episode] = []
        for span in spans:
            confidence = confidence_by_start[span.start, span.text]
            record[episode].append(
                {"episode": episode, **span._asdict(), "confidence": confidence, "filled": confidence < 1}
            )
    return record


def _choose_features(metadata: DatasetMetadata, convention: str | None) -> dict[str, Row]:
    """Return the label columns to write, as features. Those of the source are included, so none is stale."""
    names = set(metadata.info.get("features", {}))
    for shard in metadata.shards:
        with open_parquet(shard) as file:
            names.update(file.schema_arrow.names)
    is_v3 = metadata.info["codebase_version"] == "v3.0"
    convention = convention or ("language" if is_v3 else "index")
    features: dict[str, Row] = {}
    if convention == "index" or INDEX_COLUMN in names:
        features[INDEX_COLUMN] = {"dtype": "int64"}
    if convention == "language" or PERSISTENT_COLUMN in names:
        features |= {name: {"dtype": "language"} for name in (PERSISTENT_COLUMN, EVENTS_COLUMN)}
    if metadata.text_column or not is_v3:
        name = metadata.text_column or ("groundling_subtask" if "subtask" in names else "subtask")
        features[name] = {"dtype": "string", "description": TEXT_DESCRIPTION}
    return {name: feature | {"shape": [1], "names": None} for name, feature in features.items()}


def _write_json_lines(rows: Iterable[Row], path: Path) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")


def _write_record(record: Mapping[int, list[Row]], metadata: DatasetMetadata, target: Path) -> None:
    """A v2 copy repeats the record in meta/episodes.jsonl, because conversion to v3 drops `RECORD_PATH`."""
    lines = (f"{format_json(row)}\n" for rows in record.values() for row in rows)
    (target / RECORD_PATH).write_text("".join(lines), "utf-8")
    if metadata.info["codebase_version"] != "v3.0" and (path := target / "meta/episodes.jsonl").is_file():
        _write_json_lines(
            (
                row | {RECORD_FIELD: format_json(record.get(index, []))}
                for index, row in metadata.episodes.items()
            ),
            path,
        )
    if any(RECORD_FIELD in row for row in metadata.episodes.values()):
        for path in target.glob("meta/episodes/*/*.parquet"):
            pq.write_table(read_parquet_table(path, [RECORD_FIELD]).replace_schema_metadata(None), path)


def _write_subtasks(texts: Sequence[str], path: Path) -> None:
    """Write the sub-task table, with `texts` as its pandas index, which is where LeRobot looks them up."""
    column_types = {INDEX_COLUMN: ("int64", "int64"), "subtask": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": dtype, "metadata": None}
        for name, (pandas_type, dtype) in column_types.items()
    ]
    pandas_metadata = {"index_columns": ["subtask"], "column_indexes": [], "columns": columns}
    table = pa.table({INDEX_COLUMN: np.arange(len(texts)), "subtask": pa.array(texts, pa.string())})
    pq.write_table(table.replace_schema_metadata({"pandas": json.dumps(pandas_metadata)}), path)


def write_lerobot(
    rows: Sequence[Row],
    source: str | PathLike[str],
    folder: str | PathLike[str],
    *,
    convention: str | None = None,
    force: bool = False,
) -> None:
    """Copy a LeRobot data set, adding the sub-task labels that a `Segmenter` predicted.

    Args:
        rows: A row for every episode, with `episode`, `spans` and optionally `span_confidence`, as
            `Segmenter.predict` returns them.
        source: The data set's directory, which is only read.
        folder: The output directory.
        convention: `"language"` writes `language_persistent`, which LeRobot reads from 0.6, and is the
            default for v3. `"index"` writes `subtask_index`, and is the default for v2. A v2 copy also has
            each frame's text in `subtask`, which survives LeRobot's conversion to v3.
        force: Whether to replace an earlier labelled copy in `folder`. Nothing else is ever replaced.

    Raises:
        InputError: If `source` is not a supported data set, `folder` overlaps it or cannot be replaced, or
            an episode's spans are missing or invalid.
    """
    check_copy(Path(source), Path(folder), force, convention)
    metadata = DatasetMetadata.from_directory(Path(source))
    record = _build_record(rows, metadata)
    label_features = _choose_features(metadata, convention)
    spans = {
        index: [Span(row["start"], row["end"], row["text"]) for row in record[index]] for index in record
    }
    source_texts = [text for _, text in sorted(metadata.subtasks.items())]  # these keep their indices
    texts = list(
        dict.fromkeys(
            [*source_texts, *(span.text for episode_spans in spans.values() for span in episode_spans)]
        )
    )
    labels = SubtaskLabels(spans, texts, list(label_features), metadata.info.get("fps"))
    features = dict(metadata.info.get("features", {}))
    features |= {name: features.get(name, {}) | feature for name, feature in label_features.items()}
    with replace_directory(Path(folder)) as target:
        _copy_files(metadata, target)
        for shard in metadata.shards:
            write_shard(shard, target / shard.relative_to(metadata.directory), labels)
        if INDEX_COLUMN in label_features:
            _write_subtasks(texts, target / SUBTASKS_PATH)
        (target / INFO_PATH).write_text(json.dumps(metadata.info | {"features": features}, indent=4), "utf-8")
        _write_record(record, metadata, target)
