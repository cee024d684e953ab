"""Edits of a part's XML as text.

An XML library would rename namespace prefixes, to which `mc:Ignorable` refers, and Excel would then reject
the file. Editing the text also leaves everything that is not edited as it was.
"""

import re
from collections.abc import Callable
from functools import cache

from openpyxl.utils.cell import get_column_letter, range_boundaries

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384

_ATTRIBUTES = r"""(?:\s+[\w:.-]+\s*=\s*(?:"[^"]*"|'[^']*'))*+\s*"""
_START_TAG = re.compile(rf"<[\w:.-]+{_ATTRIBUTES}")
# What XML cannot carry is written as _xHHHH_, and so is the underscore of text that looks like that.
_NEEDS_ESCAPE = re.compile(r"[&<>\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


@cache
def compile_element(name: str) -> re.Pattern[str]:
    """Match an element that never nests in itself. The groups are `prefix`, `attributes` and `content`."""
    return re.compile(
        rf"<(?P<prefix>\w+:|){name}(?P<attributes>{_ATTRIBUTES})(?:/>|>(?P<content>.*?)</(?P=prefix){name}\s*>)",
        re.DOTALL,
    )


@cache
def _compile_attribute(name: str) -> re.Pattern[str]:
    return re.compile(rf"""\s{name}\s*=\s*(["'])(.*?)\1""", re.DOTALL)


def get_attribute(attributes: str, name: str) -> str | None:
    match = _compile_attribute(name).search(attributes)
    return match[2] if match else None


def remove_attribute(attributes: str, name: str) -> str:
    return _compile_attribute(name).sub("", attributes, count=1)


def set_attribute(element: str, name: str, value: str) -> str:
    """Set an attribute of the first tag in `element`. `value` must need no escaping."""
    start_tag = _START_TAG.match(element)
    assert start_tag
    return f'{remove_attribute(start_tag[0], name).rstrip()} {name}="{value}"{element[start_tag.end() :]}'


def append_children(xml: str, name: str, child_name: str, build_children: Callable[[str], str]) -> str:
    """Append `build_children(namespace_prefix)` to the first element `name`, and update its `count`."""

    def extend_element(match: re.Match[str]) -> str:
        prefix = match["prefix"]
        content = (match["content"] or "") + build_children(prefix)
        element = f"<{prefix}{name}{match['attributes']}>{content}</{prefix}{name}>"
        return set_attribute(element, "count", str(len(compile_element(child_name).findall(content))))

    return compile_element(name).sub(extend_element, xml, count=1)


def escape_text(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: _ENTITIES.get(match[0]) or f"_x{ord(match[0]):04X}_", text)


def parse_range(reference: str) -> tuple[range, range]:
    """Return the row numbers and the column numbers of a reference such as `B2:C4`. Both count from 1."""
    reference = reference.replace("$", "")
    first_column, first_row, last_column, last_row = range_boundaries(reference)
    rows = range(first_row or 1, (last_row or MAX_ROWS) + 1)
    columns = range(first_column or 1, (last_column or MAX_COLUMNS) + 1)
    return rows, columns


def format_range(rows: range, columns: range) -> str:
    return f"{get_column_letter(columns[0])}{rows[0]}:{get_column_letter(columns[-1])}{rows[-1]}"
