"""Parse numbers that a log stores as text: scalars, space-separated vectors and record fields."""

import re
from itertools import chain, islice
from typing import Any

from groundling.data.cell_values import is_missing
from groundling.data.nested_numbers import parse_nested_numbers
from groundling.data.number_parsing import Locator, classify_cells, is_mostly_numeric, parse_number_cells
from groundling.data.read_options import DecimalHints

MAX_SYMBOL_LEVELS = 32
# A flag, or a sequence of symbols such as 120 230 130, which is not one number in groups of three digits.
_NOT_A_QUANTITY = re.compile(r"true|false|\d+( \d+)+", re.IGNORECASE)


def _is_number_field(cells: list[Any]) -> bool:
    """Return whether `cells` are mostly numbers, and not a few symbols such as 2 to 10, J, Q and K."""
    if not is_mostly_numeric(cells):
        return False
    texts = [*{str(cell).strip() for cell in cells if not is_missing(cell)}]
    if any(_NOT_A_QUANTITY.fullmatch(text) for text in texts):
        return False
    is_number, is_marker = classify_cells(texts)
    levels = [text for text, flag in zip(texts, is_number, strict=True) if flag]
    has_few_levels = len(levels) <= MAX_SYMBOL_LEVELS and all(map(str.isdecimal, levels))
    return not has_few_levels or bool(is_marker.any() and (is_number | is_marker).all())


def parse_vectors(
    cells: list[Any], name: str, hints: DecimalHints, get_location: Locator
) -> list[Any] | None:
    """Parse cells such as `0.5 1.25`. Return None unless all are vectors and one has a decimal mark."""
    if not all(isinstance(cell, str) for cell in cells) or not any(
        "." in cell or "," in cell for cell in cells
    ):
        return None
    vectors = [cell.split() for cell in cells]
    width = len(vectors[0])
    tokens = [*chain.from_iterable(vectors)]
    columns = (tokens[index::width] for index in range(width))
    if (
        not width
        or any(len(vector) != width for vector in vectors)
        or not all(map(is_mostly_numeric, columns))
    ):
        return None
    numbers = iter(parse_number_cells(tokens, name, hints, lambda index: get_location(index // width)))
    return [next(numbers) if width == 1 else [*islice(numbers, width)] for _ in cells]


def parse_situations(cells: list[Any], name: str, hints: DecimalHints, get_location: Locator) -> list[Any]:
    """Return `cells`, with the numbers among their text parsed. A missing marker becomes None."""
    vectors = parse_vectors(cells, name, hints, get_location)
    return (
        parse_nested_numbers(cells, name, hints, get_location, _is_number_field)
        if vectors is None
        else vectors
    )
