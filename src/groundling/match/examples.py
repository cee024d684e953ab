"""Parsing and validation of rows of `text` and `label`."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from groundling.data.cell_values import is_blank, is_missing, to_json
from groundling.data.reading import Data, stream_rows
from groundling.data.rows import RowLocation
from groundling.data.schema import Row, truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError

MAX_CHARACTERS = 5_000


@serializable("match.example", {"text": "text", "label_key": "key", "label": "label"})
class Example(NamedTuple):
    text: str
    label_key: str  # the label as text, so that 3 in one file equals "3" in another
    label: Any


def parse_text(row: Row, location: RowLocation) -> str:
    value = row.get("text")
    if isinstance(value, list | tuple | dict | bytes):
        raise InputError(f"{location}: 'text' is {truncate_repr(value, 40)}; give it as one string")
    text = "" if is_missing(value) else " ".join(str(value).split())
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{location}: 'text' has more than {MAX_CHARACTERS:,} characters; shorten it")
    return text


def is_labeled(row: Row) -> bool:
    return not (is_missing(row.get("label")) or is_blank(row["label"]) or row.get("filled") is True)


def iter_examples(data: Data) -> Iterator[Example]:
    for row, location in stream_rows(data, "match"):
        text = parse_text(row, location)
        if not is_labeled(row):
            continue
        if not text:
            raise InputError(f"{location}: 'text' is blank in a labeled row; add the text, or remove the row")
        label = row["label"]
        if isinstance(label, float) and label.is_integer():  # a data frame may store integers as floats
            label = int(label)
        try:
            yield (
                Example(text, label.strip(), label)
                if isinstance(label, str)
                else _create_json_example(text, label)
            )
        except TypeError, ValueError, RecursionError:
            raise InputError(
                f"{location}: the label {truncate_repr(label, 40)} is not a JSON value; use a string"
            ) from None


def _create_json_example(text: str, label: Any) -> Example:
    label_key = to_json(label)
    return Example(text, label_key, json.loads(label_key))
