"""Lossless JSON encoding of cell values, including types that JSON lacks."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from itertools import chain
from operator import countOf
from typing import Any

import msgspec


def _convert_unsupported(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, date | time | timedelta) and hasattr(value, "isoformat"):  # pandas' subclasses
        return value.isoformat()
    return float(value) if isinstance(value, float) else str(value)


_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=_convert_unsupported)


def _sanitize_value(value: Any) -> Any:
    """Replace what msgspec rejects or writes as null: non-string keys, lone surrogates and infinities."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {
            str(key).encode(errors="backslashreplace").decode(): _sanitize_value(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_sanitize_value(item) for item in value]
    if isinstance(value, str):
        return msgspec.Raw(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace"))
    if isinstance(value, float) and math.isinf(value):
        return msgspec.Raw(b"1e999" if value > 0 else b"-1e999")
    return value


def encode_json(value: Any) -> bytes:
    """Encode `value` compactly. NaN is null, bytes are Base64, and times and durations are ISO 8601."""
    with suppress(TypeError, UnicodeError):
        data = _encoder.encode(value)
        none_count = sum(item is None for item in value.values()) if isinstance(value, dict) else 0
        if data.count(b"null") == none_count:  # so no infinity was written as null
            return data
    return _encoder.encode(_sanitize_value(value))


def encode_json_lines(rows: Sequence[dict[str, Any]]) -> bytes:
    """As `encode_json` for each of `rows`, with a line feed after each."""
    with suppress(TypeError, ValueError):
        data = _encoder.encode_lines(rows)
        cells = chain.from_iterable(map(dict.values, rows))
        if b"null" not in data or data.count(b"null") == countOf(cells, None):
            return data
    return b"".join([encode_json(row) + b"\n" for row in rows])


def format_json(value: Any) -> str:
    """As `encode_json`, with a space after each comma and colon."""
    data = encode_json(value)
    try:
        return msgspec.json.format(data, indent=0).decode()
    except msgspec.DecodeError:  # an escaped lone surrogate
        return data.decode()
