"""The parser of every number column: thousands and decimal marks, percentages, units, missing markers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from groundling.data.array_types import BoolArray
from groundling.data.arrow_columns import is_text_type, to_numeric_array
from groundling.data.read_options import DecimalHints
from groundling.data.rows import Column, iterate_values
from groundling.data.schema import truncate_repr
from groundling.errors import InputError

type Locator = Callable[[int], object]  # from a row index to its location in a file

MISSING_MARKERS = ("", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "-", "--", "–", "—", "?")
SAMPLE_SIZE = 2000
MAX_SYMBOL_LENGTH = 3  # a suffix up to this long counts as a unit even in a column with mixed suffixes

_OTHER_MARK = {".": ",", ",": "."}
_CELL_PATTERN = (
    r"^(?P<bracket>\(?)(?P<sign>[+-]?) ?(?P<prefix>\p{Sc}?) ?(?P<inner_sign>[+-]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?)(?P<exponent>(?:[eE][+-]?\d+)?)"
    r"(?P<gap> ?)(?P<suffix>(?:[\pL\p{Sc}%°][\pL°/·]{0,11}(?:\^?[23²³])?)?)(?P<closing>[)-]?)$"
)
_NORMALIZATIONS = (
    (r"\p{Zs}+", " "),
    ("\N{MINUS SIGN}", "-"),
    ("’", "'"),
    (r"(?i)^([+-]?)inf(inity)?$", r"\11e999"),
    (r"(?i)^true$", "1"),
    (r"(?i)^false$", "0"),
)
# One mark and three digits: 1.373 is either a fraction or a whole number with a thousands mark.
_AMBIGUOUS_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


class NumberColumn(NamedTuple):
    values: NDArray[np.float64]  # NaN is missing
    unit: str = ""


def _match_pattern(texts: Any, pattern: str) -> BoolArray:
    return np.asarray(pc.fill_null(pc.match_substring_regex(texts, pattern), False))


def _build_digits_pattern(decimal_mark: str) -> str:
    """Build the pattern of digits with `decimal_mark`, ungrouped or in Western or Indian groups."""
    group_marks = (f"[{_OTHER_MARK[decimal_mark]}]", " ", "'")
    grouped = "|".join(
        rf"[1-9]\d{{0,2}}({mark}\d{{3}})+|[1-9]\d?({mark}\d\d)+{mark}\d{{3}}" for mark in group_marks
    )
    return rf"^(\d*|{grouped})([{decimal_mark}]\d*)?$"


@dataclass
class _NumberTokens:
    """A text column, with each cell split into the parts of a number."""

    parts: dict[str, Any]  # by the group names of `_CELL_PATTERN`
    units: Any
    is_missing: BoolArray
    fits_mark: dict[str, BoolArray]  # whether a cell is a number under each decimal mark

    @staticmethod
    def from_texts(texts: Any) -> _NumberTokens:
        texts = pc.utf8_trim_whitespace(texts)
        for pattern, replacement in _NORMALIZATIONS:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        is_missing = np.asarray(pc.is_in(pc.utf8_lower(pc.fill_null(texts, "")), pa.array(MISSING_MARKERS)))
        groups = pc.extract_regex(texts, _CELL_PATTERN)
        parts = dict(zip((field.name for field in groups.type), groups.flatten(), strict=True))
        is_balanced = _match_pattern(parts["bracket"], r"\(") == _match_pattern(parts["closing"], r"\)")
        fits_mark = {
            mark: _match_pattern(parts["digits"], _build_digits_pattern(mark)) & is_balanced
            for mark in _OTHER_MARK
        }
        units = pc.binary_join_element_wise(parts["prefix"], parts["suffix"], "")
        return _NumberTokens(parts, pc.fill_null(units, ""), is_missing, fits_mark)

    @property
    def is_number(self) -> BoolArray:
        return self.fits_mark["."] | self.fits_mark[","]

    def count_units(self) -> Counter[str]:
        counts = pc.value_counts(self.units.filter(self.is_number)).to_pylist()
        return Counter({entry["values"]: entry["counts"] for entry in counts if entry["values"]})

    def count_quantities(self) -> int:
        """Count the numbers, other than labels such as `1 reach` and `2 grasp`, or `3a` and `4b`."""
        if len(self.count_units()) <= 1:
            return int(self.is_number.sum())
        is_symbol = _match_pattern(self.parts["gap"], " ") & _match_pattern(
            self.units, f"^.{{1,{MAX_SYMBOL_LENGTH}}}$"
        )
        return int((self.is_number & (is_symbol | _match_pattern(self.units, r"^[\p{Sc}%]?$"))).sum())

    def count_unambiguous_cells(self) -> dict[str, int]:
        """For each decimal mark, count the cells that fit it alone."""
        return {
            mark: int((self.fits_mark[mark] & ~self.fits_mark[other]).sum())
            for mark, other in _OTHER_MARK.items()
        }


def _separate_texts(column: Column) -> tuple[Any, NDArray[np.float64] | None]:
    """Return the text cells as an Arrow array, and the cells that are already numbers, with NaN elsewhere."""
    if not isinstance(column, list):
        if (numbers := None if column.type.num_fields else to_numeric_array(column, np.float64)) is not None:
            return pa.nulls(len(column), pa.string()), numbers
        if is_text_type(column.type):
            texts = column.cast(pa.string())
            return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts, None
        column = list(iterate_values(column))
    if set(map(type, column)) <= {float, type(None)}:
        return pa.nulls(len(column), pa.string()), np.array(column, np.float64)
    numbers = np.full(len(column), np.nan)
    cells: list[bytes | None] = [None] * len(column)
    for index, cell in enumerate(column):
        if isinstance(cell, int) and abs(cell) >> 1023:  # too large for a float
            numbers[index] = np.inf if cell > 0 else -np.inf
        elif isinstance(cell, Number | np.bool_) and not isinstance(cell, complex):
            numbers[index] = cell
        elif cell is not None:
            cells[index] = str(cell).encode(errors="replace")
    return pa.array(cells, pa.string()), numbers


def sample_cells(column: Column) -> Column:
    """Return up to `SAMPLE_SIZE` cells that are not null, spread evenly over `column`."""
    if isinstance(column, list):
        cells = [cell for cell in column if cell is not None]
        return cells[:: len(cells) // SAMPLE_SIZE + 1]
    column = column.drop_null()
    return column.take(np.arange(0, len(column), len(column) // SAMPLE_SIZE + 1))


def is_mostly_numeric(column: Column) -> bool:
    """Whether over half of the cells that are not missing are numbers."""
    texts, numbers = _separate_texts(sample_cells(column))
    tokens = _NumberTokens.from_texts(texts)
    if tokens.is_missing.all() and len(column) > SAMPLE_SIZE:
        texts, numbers = _separate_texts(column)
        tokens = _NumberTokens.from_texts(texts)
    typed_count = 0 if numbers is None else int((~np.isnan(numbers)).sum())
    return 2 * (typed_count + tokens.count_quantities()) > typed_count + int((~tokens.is_missing).sum())


def classify_cells(column: Column) -> tuple[BoolArray, BoolArray]:
    """Return, for each cell of a text column, whether it is a number and whether it is missing."""
    tokens = _NumberTokens.from_texts(_separate_texts(column)[0])
    return tokens.is_number, tokens.is_missing


def detect_decimal_mark(columns: Any) -> str | None:
    """Return the decimal mark on which the unambiguous number columns among `columns` agree, if any."""
    marks = set()
    for sample in map(sample_cells, columns):
        tokens = _NumberTokens.from_texts(_separate_texts(sample)[0])
        if 2 * tokens.count_quantities() > (~tokens.is_missing).sum():
            marks |= {mark for mark, count in tokens.count_unambiguous_cells().items() if count}
    return marks.pop() if len(marks) == 1 else None


def _resolve_ambiguity(digits: Any, hints: DecimalHints) -> str | None:
    """Choose the decimal mark of a column whose every mark is followed by exactly three digits."""
    if hints.explicit_mark:
        return hints.explicit_mark
    marks = [mark for mark in _OTHER_MARK if _match_pattern(digits, f"[{mark}]").any()]
    if len(marks) > 1:
        return None
    [mark] = marks
    table_mark = detect_decimal_mark(hints.get_table_columns())
    if table_mark == _OTHER_MARK[mark]:
        return None if hints.default_mark == mark else table_mark
    has_hundreds = _match_pattern(digits, r"^[1-9]\d\d$").any()  # 697 beside 1.373 suggests 1373
    return mark if mark in (table_mark, hints.default_mark) and not has_hundreds else None


def _parse_ungrouped(texts: Any) -> NDArray[np.float64] | None:
    """Parse a column of ungrouped numbers in one pass, if a sample proves its decimal mark."""
    sample = sample_cells(texts)
    mark = "," if _match_pattern(sample, ",").any() else "."
    is_proven = (_match_pattern(sample, f"[{mark}]") & ~_match_pattern(sample, _AMBIGUOUS_PATTERN)).any()
    absent_mark = _OTHER_MARK[mark] if is_proven else "."
    if absent_mark == "." and pc.any(pc.match_substring(texts, ".")).as_py():
        return None
    try:
        texts = pc.replace_substring(texts, ",", ".") if is_proven and mark == "," else texts
        return np.asarray(texts.cast(pa.float64()).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None


def _parse_formatted(
    texts: Any, numbers: NDArray[np.float64] | None, name: str, hints: DecimalHints, locate: Locator
) -> NumberColumn:
    tokens = _NumberTokens.from_texts(texts)
    parts = tokens.parts
    is_present = ~tokens.is_missing

    def check_cells(is_invalid: BoolArray, problem: str) -> None:
        if is_invalid.any():
            index = int(is_invalid.argmax())
            cell = truncate_repr(texts[index].as_py() or (numbers is not None and float(numbers[index])), 40)
            raise InputError(f"{locate(index)}: column {name!r} {problem.replace('{cell}', cell)}")

    check_cells(
        is_present & ~tokens.is_number, "holds numbers, but has {cell}; correct the cell, or leave it blank"
    )
    unit = next((unit for unit, _ in tokens.count_units().most_common(1)), "")
    check_cells(
        ~np.asarray(pc.is_in(tokens.units, pa.array(["", unit]))),
        f"holds numbers in {unit!r}, but has {{cell}}; use one unit throughout",
    )
    counts = tokens.count_unambiguous_cells()
    mark: str | None = max(counts, key=counts.__getitem__)
    if (
        not any(counts.values())
        and (is_ambiguous := _match_pattern(parts["digits"], _AMBIGUOUS_PATTERN)).any()
    ):
        mark = _resolve_ambiguity(parts["digits"], hints)
        check_cells(
            is_ambiguous & (mark is None),
            "has {cell}, whose mark may separate decimals or thousands; "
            "store the column as numbers, or set the file's decimal mark (. or ,) with decimal= or --decimal",
        )
    assert mark
    check_cells(
        is_present & ~tokens.fits_mark[mark],
        f"has {mark!r} as its decimal mark, but also has {{cell}}; use one mark throughout",
    )
    digits = pc.replace_substring(pc.replace_substring_regex(parts["digits"], rf"[^\d{mark}]", ""), ",", ".")
    magnitudes = pc.binary_join_element_wise(digits, parts["exponent"], "").cast(pa.float64())
    signs = pc.binary_join_element_wise(
        parts["bracket"], parts["sign"], parts["inner_sign"], parts["closing"], ""
    )
    values = magnitudes.to_numpy(zero_copy_only=False) * np.where(_match_pattern(signs, "[(-]"), -1, 1)
    values = values if numbers is None else np.where(np.isnan(numbers), values, numbers)
    has_unit = _match_pattern(tokens.units, ".")
    # A zero needs no unit, and a fraction may occur among percentages.
    lacks_unit = ~has_unit & (np.abs(values) > (1 if unit == "%" else 0))
    if lacks_unit.sum() >= has_unit.sum():
        check_cells(has_unit, "holds numbers with no unit, but has {cell}; use one unit throughout, or none")
    else:
        check_cells(lacks_unit, f"holds numbers in {unit!r}, but has {{cell}}; add the unit")
    return NumberColumn(np.where(has_unit, values / 100, values) if unit == "%" else values, unit)


def parse_numbers(column: Column, name: str, hints: DecimalHints, locate: Locator) -> NumberColumn:
    """Parse every cell of `column` as a number, with one decimal mark and at most one unit.

    Raises `InputError`, with `name` and the location that `locate` gives, for a cell that is not a number,
    and where both decimal marks fit the whole column and `hints` do not choose one.
    """
    texts, numbers = _separate_texts(column)
    if numbers is not None and texts.null_count == len(texts):
        return NumberColumn(numbers)
    if (values := _parse_ungrouped(texts)) is None:
        return _parse_formatted(texts, numbers, name, hints, locate)
    return NumberColumn(values if numbers is None else np.where(np.isnan(numbers), values, numbers))


def parse_number_cells(column: Column, name: str, hints: DecimalHints, locate: Locator) -> list[Any]:
    """As `parse_numbers`, but return a list of floats, with None for a missing cell."""
    values = parse_numbers(column, name, hints, locate).values
    return [None if value != value else value for value in values.tolist()]
