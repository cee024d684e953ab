"""The columns of an annotation table that bound its spans, in steps or in seconds."""

import re
from typing import Any

from groundling.data.number_parsing import parse_numbers
from groundling.data.rows import RowSource, iterate_values
from groundling.data.schema import normalize_column_name
from groundling.errors import InputError

_FRAME_COLUMN = re.compile(r"(start|end)[ _-]?(frame|step)")
_SECONDS_SUFFIX = re.compile(r"(?<=\d)\s*s\s*$")
_STEP_UNITS = dict.fromkeys(["", "step", "steps", "frame", "frames"], 1.0)
_SECOND_UNITS = dict.fromkeys(["", "s", "sec", "secs", "seconds"], 1.0) | {"ms": 1e-3, "min": 60.0}
_UNITS_BY_COLUMN = {
    "start": _STEP_UNITS,
    "end": _STEP_UNITS,
    "start_s": _SECOND_UNITS,
    "end_s": _SECOND_UNITS,
}


def _parse_bounds(cells: list[Any], name: str, source: RowSource) -> list[Any]:
    texts = [cell if isinstance(cell, str) and ":" not in cell else None for cell in cells]
    if _UNITS_BY_COLUMN[name] is _SECOND_UNITS:  # any cell may carry the suffix "s"
        texts = [text and _SECONDS_SUFFIX.sub("", text) for text in texts]
    values, unit = parse_numbers(texts, name, source.decimal_hints, source.get_location)
    if (factor := _UNITS_BY_COLUMN[name].get(unit.casefold())) is None:
        remedy = (
            f"use integer steps, or rename it {name}_s"
            if _UNITS_BY_COLUMN[name] is _STEP_UNITS
            else "use seconds"
        )
        raise InputError(f"{source.name or 'the annotations'}: column {name!r} is in {unit!r}; {remedy}")
    numbers = (None if value != value else value * factor for value in values.tolist())
    return [
        cell if text is None else number for cell, text, number in zip(cells, texts, numbers, strict=True)
    ]


def parse_time_columns(source: RowSource) -> RowSource:
    """Return `source`, with the text in its bound columns parsed as numbers. A clock time stays text.

    A column such as `start_frame` is read as `start`, if the table has neither that nor `start_s`.
    """
    for name in source.all_columns:
        match = _FRAME_COLUMN.fullmatch(normalize_column_name(name))
        if match and not {match[1], f"{match[1]}_s"} & {*source.all_columns}:
            source = source.with_columns({match[1]: source.get_columns([name])[name]})
    columns = {
        name: [*iterate_values(column)] for name, column in source.get_columns(_UNITS_BY_COLUMN).items()
    }
    parsed = {
        name: _parse_bounds(cells, name, source) for name, cells in columns.items() if str in map(type, cells)
    }
    return source.with_columns(parsed) if parsed else source
