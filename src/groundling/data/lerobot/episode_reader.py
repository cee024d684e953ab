"""A LeRobot data set as a row for each episode. The frames are authoritative, and validate the metadata."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import IntArray
from groundling.data.arrow_columns import factorize_column, group_row_indices, to_numeric_array
from groundling.data.episodes.auxiliary_signals import AUXILIARY_COLUMN, is_auxiliary
from groundling.data.episodes.episode import Episode, Span, TimeSeries, find_label_spans
from groundling.data.episodes.signal_columns import TimeSeriesBuilder, select_steps
from groundling.data.episodes.span_trimming import format_trim_notes
from groundling.data.episodes.step_tables import attach_timestamps
from groundling.data.lerobot import subtasks
from groundling.data.lerobot.metadata import INFO_PATH, DatasetMetadata, read_parquet_table
from groundling.data.rows import RowSource
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError

_INDEX_COLUMNS = ("frame_index", "index", "task_index", subtasks.INDEX_COLUMN)


@dataclass
class _EpisodeFrames:
    """The frames of one episode, in order."""

    shard: Path
    steps: TimeSeries | None
    actions: TimeSeries | None
    auxiliary: TimeSeries | None
    timestamps: NDArray[np.float64] | None
    index_columns: dict[str, IntArray]
    language_rows: list[Row] | None
    text_spans: list[Span] | None  # from a labelled copy's text column, if it has one


def get_scalar_column(table: Any, name: str) -> NDArray[np.float64] | None:
    values = to_numeric_array(table[name], np.float64) if name in table.column_names else None
    return None if values is None else values.reshape(len(table))


def group_rows_by_episode(table: Any, shard: Path) -> Iterator[tuple[int, IntArray]]:
    """Yield each episode's index, and its row indices in `table`, sorted by frame index."""
    if not len(table):
        return
    episode_indices = get_scalar_column(table, "episode_index")
    frame_indices = get_scalar_column(table, "frame_index")
    if episode_indices is None or np.isnan(episode_indices).any():
        raise InputError(f"{shard}: some frames have no episode_index; export the data set again")
    distinct, codes = np.unique(episode_indices, return_inverse=True)
    for episode_index, rows in zip(distinct.tolist(), group_row_indices(codes), strict=True):
        yield (
            int(episode_index),
            rows if frame_indices is None else rows[np.argsort(frame_indices[rows], kind="stable")],
        )


def _build_series(table: Any, shard: Path) -> tuple[TimeSeries | None, TimeSeries | None, TimeSeries | None]:
    """Return the shard's steps, actions and auxiliary channels."""
    steps, actions, auxiliary = (
        TimeSeriesBuilder(lambda index: f"{shard}, row {index + 1}") for _ in range(3)
    )
    for name in table.column_names:
        if name.partition(".")[0] in ("action", "actions"):
            actions.add_column(name, table[name], is_discrete="int" in str(table[name].type))
        elif is_auxiliary(name):
            with suppress(InputError):  # lists of different lengths cannot be channels
                auxiliary.add_column(name, table[name])
        elif name != subtasks.PERSISTENT_COLUMN:
            steps.add_column(name, table[name])
    return steps.build_series(), actions.build_series(), auxiliary.build_series()


def _read_episode_frames(shard: Path, metadata: DatasetMetadata) -> Iterator[tuple[int, _EpisodeFrames]]:
    dtypes = {name: feature.get("dtype") for name, feature in metadata.info.get("features", {}).items()}
    table = read_parquet_table(
        shard, [subtasks.EVENTS_COLUMN, *(name for name in dtypes if dtypes[name] in ("image", "video"))]
    )
    shard_series = _build_series(table, shard)
    timestamps = get_scalar_column(table, "timestamp")
    index_columns = {
        name: values for name in _INDEX_COLUMNS if (values := get_scalar_column(table, name)) is not None
    }
    language = table[subtasks.PERSISTENT_COLUMN] if subtasks.PERSISTENT_COLUMN in table.column_names else None
    frame_texts = (
        factorize_column(table[metadata.text_column]) if metadata.text_column in table.column_names else None
    )
    for episode_index, rows in group_rows_by_episode(table, shard):
        episode_index_columns = {
            name: np.nan_to_num(values[rows], nan=-1).astype(np.int64)
            for name, values in index_columns.items()
        }
        language_rows = None if language is None else language[int(rows[0])].as_py()
        times = None if timestamps is None else timestamps[rows]
        steps, actions, auxiliary = (select_steps(series, rows) for series in shard_series)
        text_spans = find_label_spans(frame_texts[0][rows], frame_texts[1]) if frame_texts else None
        yield (
            episode_index,
            _EpisodeFrames(
                shard, steps, actions, auxiliary, times, episode_index_columns, language_rows, text_spans
            ),
        )


def _check_frames(frames: _EpisodeFrames, length: int, episode_row: Row) -> None:
    if episode_row.get("length", length) != length:
        raise InputError(
            f"it has {length:,} frames here, and {episode_row['length']:,} in meta/episodes; "
            "restore the incorrect file"
        )
    frame_indices = frames.index_columns.get("frame_index", np.arange(length))
    if (is_gap := np.diff(frame_indices) != 1).any():
        gap_index = int(is_gap.argmax())
        raise InputError(
            f"its frame_index goes from {frame_indices[gap_index]} to {frame_indices[gap_index + 1]}; "
            "restore or renumber its frames"
        )


def _read_indexed_spans(frames: _EpisodeFrames, metadata: DatasetMetadata) -> list[Span]:
    """Read sub-task indices, or else the text column: conversion to v3 drops meta/subtasks.parquet."""
    if frames.text_spans is not None and not metadata.subtasks:
        return frames.text_spans
    indices = frames.index_columns.get(subtasks.INDEX_COLUMN)
    return [] if indices is None else subtasks.parse_index_spans(indices, metadata.subtasks, "subtask")


def _read_goal_and_spans(
    episode: Episode, frames: _EpisodeFrames, metadata: DatasetMetadata
) -> tuple[str, list[Span]]:
    """Return the episode's goal and its spans. Tasks that change within an episode are read as sub-tasks."""
    episode_row = metadata.episodes.get(int(episode.name), {})
    task_names = [task for task in episode_row.get("tasks") or () if isinstance(task, str)]
    task_spans = [Span(0, len(episode), task) for task in task_names[:1]]
    if "task_index" in frames.index_columns and (metadata.tasks or len(task_names) != 1):
        task_spans = subtasks.parse_index_spans(frames.index_columns["task_index"], metadata.tasks, "task")
        if task_names and not {task.text for task in task_spans} <= set(task_names):
            raise InputError(
                f"its frames' task is {truncate_repr(task_spans[0].text, 50)}, "
                f"and meta/episodes gives {truncate_repr(task_names, 50)}; correct one of them"
            )
    timestamps = (
        frames.timestamps if frames.timestamps is not None else np.arange(len(episode)) / (episode.fps or 1)
    )
    spans = (
        subtasks.parse_language_spans(frames.language_rows, timestamps, episode.fps)
        or _read_indexed_spans(frames, metadata)
        or subtasks.parse_sarm_spans(episode_row, len(episode))
        or (task_spans if len(task_spans) > 1 else [])
    )
    return task_spans[0].text if len(task_spans) == 1 else "", spans


def _build_episode(episode_index: int, frames: _EpisodeFrames, metadata: DatasetMetadata) -> Episode:
    episode = Episode(
        str(episode_index),
        frames.steps,
        frames.actions,
        fps=metadata.info.get("fps"),
        location=str(frames.shard),
    )
    try:
        if not len(episode):
            raise InputError("it has no column of numbers, such as observation.state or action; add one")
        _check_frames(frames, len(episode), metadata.episodes.get(episode_index, {}))
        goal, spans = _read_goal_and_spans(episode, frames, metadata)
    except InputError as error:
        raise episode.build_error(str(error)) from None
    episode = attach_timestamps(
        replace(episode, goal=goal, spans=spans), frames.timestamps
    ).validate_and_trim()
    return replace(
        episode,
        spans=subtasks.drop_predicted_spans([*episode.spans], metadata.recorded_spans.get(episode_index, [])),
    )


def _build_row(episode: Episode, auxiliary: TimeSeries | None) -> Row:
    row: Row = {"episode": int(episode.name), "goal": episode.goal or None, "fps": episode.fps}
    row |= {name: replace(series, times=episode.times) for name, series in episode.series.items()}
    if auxiliary:
        row[AUXILIARY_COLUMN] = auxiliary
    return row | {"spans": [list(span) for span in episode.spans] or None}


def _build_metadata_notes(
    frames_by_episode: dict[int, _EpisodeFrames], metadata: DatasetMetadata
) -> list[str]:
    """Return notes on the metadata inconsistencies that lose no frame."""
    episodes_by_problem: dict[str, list[int]] = {}
    start = 0
    for episode_index, frames in sorted(frames_by_episode.items()):
        episode_row = metadata.episodes.get(episode_index)
        length = len(frames.actions or frames.steps or ())
        start = int(frames.index_columns.get("index", [start])[0])
        if episode_row is None:
            episodes_by_problem.setdefault("lacks", []).append(episode_index)
        elif metadata.get_shard_path(episode_index) not in (None, frames.shard):
            episodes_by_problem.setdefault("names the wrong file for", []).append(episode_index)
        elif (
            episode_row.get("dataset_from_index", start) != start
            or episode_row.get("dataset_to_index", start + length) != start + length
        ):
            episodes_by_problem.setdefault("gives the wrong range of frames for", []).append(episode_index)
        start += length
    return [
        f"meta/episodes {problem} episodes {truncate_repr(episode_indices)}; "
        "they were read from the files that hold them"
        for problem, episode_indices in episodes_by_problem.items()
    ]


def read(directory: Path) -> RowSource:
    metadata = DatasetMetadata.from_directory(directory)
    frames_by_episode: dict[int, _EpisodeFrames] = {}
    metadata.check_storage()
    for shard in metadata.shards:
        for episode_index, frames in _read_episode_frames(shard, metadata):
            if episode_index in frames_by_episode:
                raise InputError(
                    f"{shard}, episode {episode_index}: it is also in "
                    f"{frames_by_episode[episode_index].shard}; keep it in one file"
                )
            frames_by_episode[episode_index] = frames
    if missing_indices := sorted(metadata.episodes.keys() - frames_by_episode.keys()):
        raise InputError(
            f"{metadata.get_shard_path(missing_indices[0]) or directory}, "
            f"episode {missing_indices[0]}: meta/episodes lists it, "
            f"and no file holds it ({len(missing_indices):,} are missing); download the complete data set"
        )
    episodes = [
        _build_episode(episode_index, frames, metadata)
        for episode_index, frames in sorted(frames_by_episode.items())
    ]
    rows = [_build_row(episode, frames_by_episode[int(episode.name)].auxiliary) for episode in episodes]
    counts = {"episodes": len(rows), "frames": sum(map(len, episodes))}
    notes = _build_metadata_notes(frames_by_episode, metadata)
    notes += format_trim_notes([reason for episode in episodes for reason in episode.trim_reasons])
    for name, count in counts.items():
        if (declared_count := metadata.info.get(f"total_{name}", count)) > count or not count:
            raise InputError(
                f"{directory / INFO_PATH}: it counts {declared_count:,} {name}, "
                f"and the files hold {count:,}, "
                f"in episodes {truncate_repr(sorted(frames_by_episode), 40)}; "
                "download the complete data set, or correct the count"
            )
        if declared_count < count:
            notes.append(f"{INFO_PATH} counts {declared_count:,} {name}; all {count:,} were read")
    return replace(RowSource.from_rows(rows, str(directory), "row"), notes=notes, directory=directory)
