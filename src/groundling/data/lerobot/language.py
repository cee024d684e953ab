"""The columns `language_persistent` and `language_events` of a labelled copy."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from groundling.data.episodes.episode import Span
from groundling.data.lerobot.subtasks import get_start_frame, is_subtask
from groundling.data.schema import Row


def _get_row_fields(has_timestamp: bool, json_type: Any) -> list[Any]:
    """Return the fields of `lerobot.datasets.language`'s row types, with `json_type` for a tool call."""
    return [
        pa.field("role", pa.string(), nullable=False),
        pa.field("content", pa.string()),
        pa.field("style", pa.string()),
        *([pa.field("timestamp", pa.float32(), nullable=False)] if has_timestamp else []),
        pa.field("camera", pa.string()),
        pa.field("tool_calls", pa.list_(json_type)),
    ]


def _encode_row(row: Row) -> Row:
    """Return `row` with a role, and tool calls as JSON text: LeRobot's annotator may store structs."""
    calls = row.get("tool_calls")
    encoded = calls and [call if isinstance(call, str) else json.dumps(call) for call in calls]
    return row | {"role": row.get("role") or "assistant", "tool_calls": encoded}


def build_persistent_array(row_lists: Sequence[Sequence[Row]], source_type: Any = None) -> Any:
    """Return `row_lists` in LeRobot's type, followed by any other fields of the list type `source_type`."""
    text_fields, json_fields = (_get_row_fields(True, json_type) for json_type in (pa.string(), pa.json_()))
    source_fields = getattr(getattr(source_type, "value_type", None), "fields", ())
    extra_fields = [
        field.with_nullable(True) for field in source_fields if field.name not in pa.struct(text_fields).names
    ]
    encoded = [[*map(_encode_row, rows)] for rows in row_lists]
    array = pa.array(encoded, pa.list_(pa.struct(text_fields + extra_fields)))
    return array.cast(pa.list_(pa.struct(json_fields + extra_fields)))  # Arrow builds JSON only by casting


def build_empty_events(frame_count: int) -> Any:
    text_type, json_type = (
        pa.list_(pa.struct(_get_row_fields(False, call_type))) for call_type in (pa.string(), pa.json_())
    )
    return pa.array([[]], text_type).cast(json_type).take(np.zeros(frame_count, np.int64))


def merge_subtasks(
    source_rows: Sequence[Row], spans: Sequence[Span], timestamps: NDArray[np.float64], fps: float | None
) -> list[Row]:
    """Return an episode's persistent rows, such that `spans` are its active sub-tasks.

    A source row is kept unchanged unless it is a sub-task that would contradict `spans`. A new row has
    its first frame's stored timestamp: `frame / fps` may exceed that, and would start it a frame late.
    """
    merged = [row for row in source_rows if not is_subtask(row)]
    rows_by_frame: dict[int, list[Row]] = {}
    for row in sorted(filter(is_subtask, source_rows), key=lambda row: row["timestamp"]):
        rows_by_frame.setdefault(get_start_frame(row["timestamp"], timestamps, fps), []).append(row)
    for start, _, text in spans:
        rows = rows_by_frame.pop(start, [])
        if rows and rows[-1].get("content") == text:
            active = rows.pop()
        else:
            active = {
                "role": "assistant",
                "content": text,
                "style": "subtask",
                "timestamp": timestamps[start],
            }
            rows = rows[:-1]
        merged += [row for row in rows if np.float32(row["timestamp"]) < np.float32(active["timestamp"])]
        merged.append(active)
    for frame, rows in rows_by_frame.items():
        is_gap = not any(span.start <= frame < span.end for span in spans)
        if frame >= len(timestamps) or (is_gap and not (rows[-1].get("content") or "").strip()):
            merged += rows
    return sorted(merged, key=lambda row: row["timestamp"])
