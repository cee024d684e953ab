"""JSON Lines, and JSON files that hold a list of objects."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from groundling.data.cell_values import format_json_error
from groundling.data.formats import decode_text, get_suffix
from groundling.data.json_encoding import encode_json_lines
from groundling.data.output import Output
from groundling.data.read_options import DecimalHints, ReadOptions
from groundling.data.rows import RowLocation, RowSource, iterate_uncached
from groundling.data.schema import ColumnMapper, Row, truncate_repr
from groundling.errors import InputError

_LIST_START = re.compile(r"\s*(\[(?=\s*[{\]]))?")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 16  # a float holds any number with fewer digits
_BATCH_SIZE = 32  # small, because one row may be an entire episode
_SEPARATOR = re.compile(r"[\s,]*")


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key is repeated")
    return row


def _iterate_objects(text: str, name: str) -> Iterator[tuple[int, str, Row]]:
    """Yield each object's line number, text and value. Objects are parsed one at a time, even in a list."""
    parse = json.JSONDecoder(object_pairs_hook=_build_unique_dict).raw_decode
    opening = _LIST_START.match(text)
    assert opening
    in_list = bool(opening[1])
    start, end = 0, opening.end()
    line = 1
    while gap := _SEPARATOR.match(text, end):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        if start == len(text):
            break
        if in_list and text[start] == "]":
            in_list = False
            end = start + 1
            continue
        try:
            row, end = parse(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, line {line}: this row is not valid JSON ({format_json_error(error)}); "
                "correct or remove it"
            ) from None
        if not isinstance(row, dict):
            raise InputError(
                f"{name}, line {line}: {truncate_repr(row, 40)} is not a row; write each row as a JSON object"
            )
        yield line, text[start:end], row
    if in_list:
        raise InputError(
            f"{name}, line {line}: the list is not closed, so the file is truncated; copy it again"
        )


def _parse_json(text: str) -> Any:
    """Parse with msgspec, which is four times as fast, or with `json` for NaN and invalid Unicode."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, UnicodeError:
        return json.loads(text)


def _parse_exact(text: str) -> float | Decimal:
    """Return a JSON number as a float, or as a Decimal if the float would print as another number."""
    number = float(text)
    return number if len(text) < 16 or Decimal(repr(number)) == Decimal(text) else Decimal(text)


def _restore_long_numbers(rows: Iterable[Row], texts: list[str], names: dict[str, str]) -> Iterator[Row]:
    """Parse again, exactly, the unchanged values in `rows` that have more digits than a float holds.

    `texts` has the JSON text of each row, and `names` maps the keys to look at to their names in `rows`.
    """
    split_row = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    parse_exact = msgspec.json.Decoder(float_hook=_parse_exact).decode
    for row, text in zip(rows, texts, strict=True):
        with suppress(msgspec.DecodeError, UnicodeError):
            for key, value in split_row(text).items():
                if key in names and len(value) >= 16 and isinstance(row.get(names[key]), float | list | dict):
                    exact = parse_exact(value)
                    if exact != row[names[key]] == msgspec.json.decode(value):
                        row = row | {names[key]: exact}
        yield row


def _decode_json(data: bytes, name: str, encoding: str) -> str:
    """Decode as UTF-8, JSON's standard encoding, if valid: `encoding` may be meant for another file."""
    if b"\0" not in data and b"\x1b" not in data:  # UTF-16 and ISO-2022 can be valid UTF-8
        with suppress(InputError):
            return decode_text(data, name, "utf-8")
    return decode_text(data, name, encoding)


def read(data: bytes, name: str, column_mapper: ColumnMapper, options: ReadOptions) -> RowSource:
    line_numbers = array("q")
    row_texts = []
    first_line_by_keys: dict[tuple[str, ...], int] = {}
    for line, text, row in _iterate_objects(_decode_json(data, name, options.encoding), name):
        if row:
            first_line_by_keys.setdefault(tuple(row), line)
            line_numbers.append(line)
            row_texts.append(text)
    aliases = column_mapper.resolve_aliases(key for keys in first_line_by_keys for key in keys)
    mapped_names = {keys: tuple(column_mapper.map_names(keys, aliases)) for keys in first_line_by_keys}
    for keys, line in first_line_by_keys.items():
        column_mapper.check_names(mapped_names[keys], RowLocation(name, "line", line))

    def parse_renamed_row(text: str) -> Row:
        row = _parse_json(text)
        return dict(zip(mapped_names[tuple(row)], row.values(), strict=True))

    parse_row = (
        _parse_json if all(keys == mapped_names[keys] for keys in first_line_by_keys) else parse_renamed_row
    )
    columns = list(dict.fromkeys(column for keys in mapped_names.values() for column in keys))
    source = RowSource(
        name,
        "line",
        line_numbers,
        lambda row_range: (parse_row(row_texts[index]) for index in row_range),
        columns,
        aliases,
    )
    source.decimal_hints = DecimalHints(options.decimal, None, lambda: source.get_columns().values())
    column_types = column_mapper.get_column_types(columns)
    extra_names = {
        key: mapped_name
        for keys in first_line_by_keys
        for key, mapped_name in zip(keys, mapped_names[keys], strict=True)
        if mapped_name not in column_types
    }
    if extra_names and _LONG_NUMBER in data.translate(_DIGITS_TO_ZERO, b".\0"):
        source.restore_values = lambda rows: _restore_long_numbers(rows, row_texts, extra_names)
    return source


def write(output: Output, file: BinaryIO, path: Path) -> None:
    rows = iterate_uncached(output.get_rows(path))
    blocks = map(encode_json_lines, batched(rows, _BATCH_SIZE, strict=False))
    if get_suffix(path) == ".json":
        file.write(b"[")
        for index, block in enumerate(blocks):
            file.write((b",\n" if index else b"\n") + block[:-1].replace(b"\n", b",\n"))
        file.write(b"\n]\n")
    else:
        file.writelines(blocks)
