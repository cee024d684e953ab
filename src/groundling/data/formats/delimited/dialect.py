"""The dialect of a CSV or TSV file: its delimiter, encoding, line ends, quoting and formula escapes."""

import codecs
import io
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from groundling.data.arrow_columns import is_text_type
from groundling.data.column_table import format_cell
from groundling.data.rows import Column, iterate_values

BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet would run such a cell as a formula, unless an apostrophe comes first.
_FORMULA_PREFIX = r"'*[=+\-@\t\r]"
# These start with a sign, but can call nothing: amounts, telephone numbers, and numbers with a unit.
_SIGNED_LITERAL = r"^[+-]([\d+\-\p{Zs}().,'’]*|[\d.,' ]*\d\.?([eE][+-]?\d+)?\p{Zs}?[\pL\p{Sc}%°/²³]{0,8})$"


@dataclass(frozen=True)
class Dialect:
    separator: str
    has_spaces: bool = False  # after each separator
    codec: str = "utf-8"  # one that neither adds nor removes a byte order mark
    has_byte_order_mark: bool = False
    line_end: str = "\r\n"

    @property
    def delimiter(self) -> str:
        return f"{self.separator} " if self.has_spaces else self.separator

    def open_lines(self, data: bytes) -> io.TextIOWrapper:
        """Return the lines of `data`, with their line ends and without the byte order mark."""
        stream = io.BytesIO(data)
        stream.seek(len(BYTE_ORDER_MARK.encode(self.codec)) if self.has_byte_order_mark else 0)
        return io.TextIOWrapper(stream, self.codec, newline="")

    def encode_fields(self, column: Column, decimal_mark: str = ".") -> Any:
        """Return the cells of `column` as an Arrow array of fields, escaped and quoted where necessary."""
        if not isinstance(column, list) and pa.types.is_floating(column.type):
            texts = pc.if_else(pc.is_nan(column), None, column).cast(pa.string())
            texts = pc.if_else(
                pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-")), _concatenate_texts(texts, ".0"), texts
            )
            texts = pc.fill_null(pc.replace_substring(texts, ".", decimal_mark), "")
            if self.separator != decimal_mark:
                return texts
        else:
            texts = _convert_to_text(column, decimal_mark)
            texts = pc.if_else(needs_formula_escape(texts), _concatenate_texts("'", texts), texts)
        special_pattern = rf'["\r\n\x{{{ord(self.separator):x}}}]'
        if self.has_spaces:
            special_pattern += "|^ "
        if not pc.any(needs_quotes := pc.match_substring_regex(texts, special_pattern)).as_py():
            return texts
        return pc.if_else(
            needs_quotes, _concatenate_texts('"', pc.replace_substring(texts, '"', '""'), '"'), texts
        )


def _concatenate_texts(*texts: Any) -> Any:
    return pc.binary_join_element_wise(*texts, "")


def _convert_to_text(column: Column, decimal_mark: str) -> Any:
    if not isinstance(column, list):
        data_type = column.type
        if is_text_type(data_type) or pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
            return pc.fill_null(column.cast(pa.string()), "")
    texts = [
        cell
        if type(cell) is str
        else format_cell(cell).replace(".", decimal_mark)
        if isinstance(cell, float)
        else format_cell(cell)
        for cell in (column if isinstance(column, list) else iterate_values(column))
    ]
    try:
        return pa.array(texts, pa.string())
    except UnicodeError:
        return pa.array([text.encode(errors="backslashreplace") for text in texts], pa.string())


def needs_formula_escape(texts: Any) -> Any:
    starts_formula = pc.match_substring_regex(texts, f"^{_FORMULA_PREFIX}")
    if not pc.any(starts_formula).as_py():
        return starts_formula
    return pc.and_not(starts_formula, pc.match_substring_regex(texts, _SIGNED_LITERAL))


def remove_formula_escapes(texts: Any) -> Any:
    if not pc.any(pc.starts_with(texts, "'")).as_py():
        return texts
    return pc.replace_substring_regex(texts, f"^'({_FORMULA_PREFIX})", r"\1")


def resolve_codec(data: bytes, encoding: str) -> tuple[str, bool]:
    """Return the codec that `encoding` implies for `data`, and whether `data` has a byte order mark."""
    name = codecs.lookup(encoding).name.removesuffix("-sig")
    if not name.startswith("utf-"):
        return name, False
    candidates = [f"{name}-le", f"{name}-be"] if name in ("utf-16", "utf-32") else [name]
    codecs_with_mark = [codec for codec in candidates if data.startswith(BYTE_ORDER_MARK.encode(codec))]
    return (codecs_with_mark or candidates)[0], bool(codecs_with_mark)
