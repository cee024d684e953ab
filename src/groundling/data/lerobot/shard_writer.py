"""One data file of a labelled copy: the source's frames, with the label columns added or replaced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from groundling.data.array_types import IntArray
from groundling.data.episodes.episode import Span
from groundling.data.lerobot import language
from groundling.data.lerobot.episode_reader import get_scalar_column, group_rows_by_episode
from groundling.data.lerobot.metadata import open_parquet
from groundling.data.lerobot.subtasks import EVENTS_COLUMN, INDEX_COLUMN, PERSISTENT_COLUMN
from groundling.data.schema import Row


@dataclass(frozen=True)
class SubtaskLabels:
    spans: Mapping[int, Sequence[Span]]  # by episode index
    texts: Sequence[str]  # by sub-task index
    # The columns to write. Any but INDEX_COLUMN, PERSISTENT_COLUMN and EVENTS_COLUMN holds each frame's text.
    columns: Sequence[str]
    fps: float | None


def _build_subtask_indices(
    episodes: Mapping[int, IntArray], frame_count: int, labels: SubtaskLabels
) -> IntArray:
    """Return each frame's index into `labels.texts`, or -1 for a frame outside every span."""
    index_by_text = {text: index for index, text in enumerate(labels.texts)}
    indices = np.full(frame_count, -1)
    for episode, rows in episodes.items():
        for start, end, text in labels.spans[episode]:
            indices[rows[start:end]] = index_by_text[text]
    return indices


def _build_persistent_lists(
    table: Any, episodes: Mapping[int, IntArray], labels: SubtaskLabels
) -> tuple[Any, IntArray]:
    """Return the distinct cells of `language_persistent`, and each frame's index into them."""
    source = table[PERSISTENT_COLUMN] if PERSISTENT_COLUMN in table.column_names else pa.nulls(len(table))
    shard_timestamps = get_scalar_column(table, "timestamp")
    row_lists: list[list[Row]] = []
    list_indices = np.zeros(len(table), np.int64)
    for episode, rows in episodes.items():
        timestamps = (
            np.arange(len(rows)) / (labels.fps or 1) if shard_timestamps is None else shard_timestamps[rows]
        )
        cells = source[int(rows.min()) : int(rows.max()) + 1].take(rows - rows.min())
        is_uniform = cells[1:].equals(cells[:-1])  # LeRobot repeats one list; other writers may not
        list_indices[rows] = len(row_lists) + (0 if is_uniform else np.arange(len(rows)))
        for source_rows in (cells[:1] if is_uniform else cells).to_pylist():
            row_lists.append(
                language.merge_subtasks(source_rows or (), labels.spans[episode], timestamps, labels.fps)
            )
    return language.build_persistent_array(row_lists, source.type), list_indices


def _set_column(table: Any, name: str, cells: Any) -> Any:
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, cells)
    return table.append_column(name, cells)


def write_shard(source_path: Path, target_path: Path, labels: SubtaskLabels) -> None:
    """Write one row group at a time, keeping row order, row groups and all other columns."""
    with open_parquet(source_path) as file:
        schema = file.schema_arrow
        table = file.read(
            [
                name
                for name in ("episode_index", "frame_index", "timestamp", PERSISTENT_COLUMN)
                if name in schema.names
            ]
        )
        episodes = dict(group_rows_by_episode(table, source_path))
        subtask_indices = _build_subtask_indices(episodes, len(table), labels)
        frame_texts = pa.array(["", *labels.texts], pa.string())
        if PERSISTENT_COLUMN in labels.columns:
            persistent_lists, list_indices = _build_persistent_lists(table, episodes, labels)
        # The `huggingface` entry lists the source's features, and `datasets` would cast the copy to them.
        metadata = {key: value for key, value in (schema.metadata or {}).items() if key != b"huggingface"}

        def add_labels(group: Any, offset: int) -> Any:
            row_slice = slice(offset, offset + len(group))
            for name in labels.columns:
                if name == PERSISTENT_COLUMN:
                    cells = persistent_lists.take(list_indices[row_slice])
                elif name == EVENTS_COLUMN:
                    cells = group[name] if name in schema.names else language.build_empty_events(len(group))
                elif name == INDEX_COLUMN:
                    cells = pa.array(subtask_indices[row_slice])
                else:
                    cells = frame_texts.take(subtask_indices[row_slice] + 1)
                group = _set_column(group, name, cells)
            return group.replace_schema_metadata(metadata)

        # `schema.empty_table()` fails on extension types, such as the JSON of tool calls.
        with pq.ParquetWriter(target_path, add_labels(pa.Table.from_batches([], schema), 0).schema) as writer:
            offset = 0
            for group in map(file.read_row_group, range(file.num_row_groups)):
                writer.write_table(add_labels(group, offset), row_group_size=max(len(group), 1))
                offset += len(group)
