"""Encode situations by their attributes: vector elements, record fields or one-hot groups."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import BoolArray, Float32Array, IntArray
from groundling.data.column_table import format_normalized_cell
from groundling.data.serialization import serializable
from groundling.errors import InputError, create_unknown_name_error
from groundling.translate.column_types import (
    MAX_FEW_LEVELS,
    MIN_WIDE_ARRAY_SIZE,
    SituationType,
    detect_numeric_attributes,
    group_attributes,
)
from groundling.translate.logs import Cells, to_numeric_array

MAX_LEVELS = 256
MAX_ATTRIBUTES = 20_000
MAX_DEPTH = 32
MAX_Z_SCORE = 8  # standard deviations


@serializable("translate.field", {"name": "name", "levels": "levels", "statistics": "spread"})
class AttributeSpec(NamedTuple):
    name: str
    levels: list[Any]  # the most frequent values; empty for a continuous attribute
    statistics: list[float]  # mean, standard deviation and the two terciles; empty for strings

    @property
    def is_numeric(self) -> bool:
        return bool(self.statistics and not self.levels)


def _iterate_leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the (path, scalar) pairs of `value`. A list of strings in a record becomes a set of flags."""
    if depth > MAX_DEPTH:
        raise InputError(f"a situation is nested over {MAX_DEPTH} deep; flatten it")
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iterate_leaves(item, f"{path}.{key}" if path else key, depth + 1)
    elif isinstance(value, list) and path and all(isinstance(item, str) for item in value):
        yield from ((f"{path}: {item}", True) for item in value)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iterate_leaves(item, f"{path or 'x'}[{index}]", depth + 1)
    elif value is not None:
        yield path or "x", value


def _to_column(values: list[Any]) -> NDArray[Any]:
    """Convert `values` to an array. In a column of Booleans, a missing value is false."""
    if all(value is None or isinstance(value, bool) for value in values):
        return np.array([bool(value) for value in values], float)
    return np.array(values, object)


def _to_numbers(column: NDArray[Any]) -> NDArray[np.float64] | None:
    try:
        numbers = column.astype(float)
    except ValueError, OverflowError:
        return None
    return None if column.dtype == object and not np.isfinite(numbers[column != None]).all() else numbers  # noqa: E711


def _to_strings(column: NDArray[Any]) -> NDArray[Any]:
    return np.array([*map(format_normalized_cell, column.tolist())], object)


def detect_one_hot_widths(matrix: NDArray[Any]) -> list[int]:
    """Return the group widths if `matrix` is a concatenation of one-hot groups, or else an empty list.

    Groups of equal width are preferred.
    """
    row_sums = matrix.sum(1)
    if not (
        np.isin(matrix, (0, 1)).all()
        and 0 < row_sums[0] == row_sums.min() == row_sums.max() < matrix.shape[1]
    ):
        return []
    group_count = int(row_sums[0])
    active_columns = np.nonzero(matrix)[1].reshape(len(matrix), -1)
    width = matrix.shape[1] // group_count
    if width * group_count == matrix.shape[1] and (active_columns // width == np.arange(group_count)).all():
        return [width] * group_count
    starts = active_columns.min(0)[1:]
    return (
        np.diff([0, *starts, matrix.shape[1]]).tolist() if (active_columns.max(0)[:-1] < starts).all() else []
    )


@serializable("translate.situation_encoder", {"one_hot_widths": "widths", "fields": "fields"})
@dataclass
class SituationEncoder:
    one_hot_widths: list[int]  # the width of each one-hot group; empty if situations are not one-hot
    fields: list[AttributeSpec]

    @staticmethod
    def fit(
        cells: Cells,
        situation_type: SituationType = "auto",
        message_features: Float32Array | None = None,
        *,
        is_for_learning: bool = True,
    ) -> SituationEncoder:
        """Detect the attributes of `cells`, and the type and levels of each.

        `message_features`, which encode the first rows, test whether integers with many levels are
        ordered. With `is_for_learning`, integers are categories only if there are enough rows to learn
        each level.
        """
        array = (
            None if isinstance(cells, list) or situation_type == "numbers" else cells.reshape(len(cells), -1)
        )
        encoder = SituationEncoder([] if array is None else detect_one_hot_widths(array), [])
        columns = encoder.extract_columns(cells)
        numbers = {
            name: values for name, column in columns.items() if (values := _to_numbers(column)) is not None
        }
        requested_types = _expand_types(situation_type, columns, numbers)
        numeric_names = (
            set()
            if encoder.one_hot_widths
            else detect_numeric_attributes(numbers, message_features, is_for_learning)
        )
        for name, column in columns.items():
            if name not in numbers:
                frequent_values = Counter(filter(None, _to_strings(column))).most_common(MAX_LEVELS)
                encoder.fields.append(AttributeSpec(name, sorted(word for word, _ in frequent_values), []))
                continue
            values = numbers[name][~np.isnan(numbers[name])]
            levels, counts = np.unique(values, return_counts=True)
            max_level_count = max(MAX_FEW_LEVELS, min(len(values) // 10, MAX_LEVELS // 2))
            is_unlearnable = is_for_learning and not encoder.one_hot_widths and len(levels) > max_level_count
            detected_type = "numbers" if name in numeric_names or is_unlearnable else "categories"
            if len(levels) > 2 and requested_types.get(name, detected_type) == "numbers":
                levels = levels[:0]
            elif is_for_learning:
                levels = np.sort(levels[np.argsort(-counts, kind="stable")[:MAX_LEVELS]])
            statistics = [values.mean(), values.std() or 1, *np.quantile(values, [1 / 3, 2 / 3])]
            encoder.fields.append(AttributeSpec(name, levels.tolist(), [*map(float, statistics)]))
        return encoder

    @property
    def is_discrete(self) -> bool:
        return not any(field.is_numeric for field in self.fields)

    @property
    def has_categories(self) -> bool:
        """Whether an attribute has over two unordered values, so that its raw value is no coordinate."""
        return any(len(field.levels) > 2 for field in self.fields)

    @property
    def types(self) -> dict[str, str]:
        """Each attribute's `situation_type`. A wide array has one entry, unless its elements differ."""
        fields = {field.name: field for field in self.fields}
        types = dict[str, str]()
        for group, names in group_attributes(fields).items():
            members = {name: "numbers" if fields[name].is_numeric else "categories" for name in names}
            # An element with two values is both a category and a number.
            member_types = {value for name, value in members.items() if not 0 < len(fields[name].levels) <= 2}
            is_uniform = len(names) >= MIN_WIDE_ARRAY_SIZE and len(member_types) < 2
            types |= {group: min(member_types, default="categories")} if is_uniform else members
        return types

    def extract_columns(self, cells: Cells) -> dict[str, NDArray[Any]]:
        if (array := to_numeric_array(cells)) is not None:
            flat = array.reshape(len(array), -1)
            if self.one_hot_widths:
                groups = np.split(flat, np.cumsum(self.one_hot_widths)[:-1], axis=1)
                return {f"attribute {index}": group.argmax(1) for index, group in enumerate(groups)}
            names = [name for name, _ in _iterate_leaves(array[0].tolist(), "")]
            return dict(zip(names, np.ascontiguousarray(flat.T), strict=True))
        rows = [dict(_iterate_leaves(cell, "")) for cell in cells]
        if len(names := sorted({name for row in rows for name in row})) > MAX_ATTRIBUTES:
            raise InputError(f"the situations have over {MAX_ATTRIBUTES:,} distinct fields; remove some")
        return {name: _to_column([row.get(name) for row in rows]) for name in names}

    def _iterate_field_values(self, cells: Cells) -> Iterator[tuple[AttributeSpec, NDArray[Any]]]:
        columns = self.extract_columns(cells)
        for field in self.fields:
            column = columns.get(field.name, np.full(len(cells), 0 if _is_flag(field) else None, object))
            values = _to_numbers(column) if field.statistics else _to_strings(column)
            if values is None:
                raise InputError(f"attribute {field.name!r} was numeric in training; give it numeric values")
            yield field, values

    def compute_features(self, cells: Cells, orders_categories: bool = True) -> Float32Array:
        """Return a (situations, features) matrix of standardized numbers and one-hot categories.

        With `orders_categories`, a numeric category also contributes its standardized value.
        """
        parts = []
        for field, values in self._iterate_field_values(cells):
            if field.is_numeric or (orders_categories and field.statistics and len(field.levels) != 2):
                parts.append(
                    np.nan_to_num((values - field.statistics[0]) / field.statistics[1]).clip(
                        -MAX_Z_SCORE, MAX_Z_SCORE
                    )
                )
            levels = field.levels[1:] if _is_flag(field) else field.levels
            parts += [values == level for level in levels]
        return np.ascontiguousarray(np.array(parts or [np.zeros(len(cells))], np.float32).T)

    def compute_codes(self, cells: Cells, binned: bool = True) -> IntArray:
        """Return (situations, attributes) integer codes. With `binned`, numbers are coded by tercile."""
        columns = [
            np.searchsorted(field.statistics[2:], values) if binned and field.is_numeric else values
            for field, values in self._iterate_field_values(cells)
        ]
        codes = [np.unique(column, return_inverse=True)[1] for column in columns]
        return np.array(codes, np.int64).reshape(-1, len(cells)).T

    def evaluate_predicates(
        self, cells: Cells, includes_negations: bool = True
    ) -> tuple[list[str], BoolArray]:
        """Return predicate names, such as `x[2] is high`, and their (situations, predicates) truth table."""
        predicates: dict[str, Any] = {}
        for field, values in self._iterate_field_values(cells):
            if _is_flag(field) and not self.one_hot_widths:
                predicates[field.name] = values == 1
                if includes_negations:
                    predicates[f"not {field.name}"] = values != 1
            elif field.is_numeric:
                is_low = values <= field.statistics[2]
                is_high = values > field.statistics[3]
                terciles = {"low": is_low, "middle": ~(is_low | is_high | np.isnan(values)), "high": is_high}
                predicates |= {f"{field.name} is {tercile}": mask for tercile, mask in terciles.items()}
            else:
                predicates |= {
                    f"{field.name} = {format_normalized_cell(level)}": values == level
                    for level in field.levels
                }
        return [*predicates], np.array([*predicates.values()], bool).reshape(-1, len(cells)).T


def _is_flag(field: AttributeSpec) -> bool:
    return bool(field.statistics and field.levels in ([0, 1], [1]))


def _expand_types(
    situation_type: SituationType, columns: Mapping[str, Any], numbers: Mapping[str, Any]
) -> dict[str, str]:
    """Return the type that the user set for each of `columns`. `numbers` are the numeric columns."""
    if isinstance(situation_type, str):
        types = dict.fromkeys(numbers, situation_type)
    else:
        members = {name: [name] for name in columns} | group_attributes(columns)
        types = {}
        for name, value in situation_type.items():
            if name not in members:
                raise create_unknown_name_error("attribute in situation_type", name, [*members])
            if value == "numbers" and not numbers.keys() >= {*members[name]}:
                raise InputError(
                    f"the attribute {name!r} holds words, so its situation_type cannot be numbers"
                )
            types |= dict.fromkeys(members[name], value)
    return {name: value for name, value in types.items() if value != "auto"}
