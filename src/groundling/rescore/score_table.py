"""Read a source's scores as one matrix, and write posteriors in the same column layout."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from groundling.data.array_types import BoolArray, Float32Array, IntArray
from groundling.data.arrow_columns import factorize_column, to_numeric_array
from groundling.data.cell_values import is_missing
from groundling.data.column_table import format_normalized_cell
from groundling.data.number_parsing import parse_numbers
from groundling.data.prior_table import normalize_name
from groundling.data.rows import Column, RowSource, iterate_values
from groundling.data.schema import truncate_repr
from groundling.errors import InputError

MAX_SCORES = 1_000_000_000
MIN_LOG_SCORE = -30.0  # represents the logarithm of a score of zero
BLOCK_SIZE = 4096  # rows that are transposed at once
POSTERIOR_PREFIX = "posterior_"


class CategoricalColumn(NamedTuple):
    codes: IntArray  # -1 for a blank
    categories: list[str]

    def map_to_indices(self, names: list[str]) -> IntArray:
        """Return each row's index in `names`, or -1. An exact match overrides a normalized one."""
        index_by_name = {normalize_name(name): index for index, name in enumerate(names)} | {
            name: index for index, name in enumerate(names)
        }
        return np.array(
            [
                *(
                    index_by_name.get(name, index_by_name.get(normalize_name(name), -1))
                    for name in self.categories
                ),
                -1,
            ]
        )[self.codes]


class LabelColumn(NamedTuple):
    """The true labels. A cell is one label, or a list of all true labels."""

    codes: IntArray  # each row's index in `label_sets`; -1 for a blank
    label_sets: list[tuple[str, ...]]
    are_lists: bool


def _parse_label_list(text: str) -> tuple[str, ...] | None:
    """Return the labels in `text` if it is a JSON list, which is how list cells are factorized."""
    try:
        return tuple(map(format_normalized_cell, json.loads(text))) if text.startswith("[") else None
    except ValueError, RecursionError:
        return None


def _parse_label_column(cells: CategoricalColumn, labels: Container[str]) -> LabelColumn:
    codes, names = cells
    lists = {
        name: parsed
        for name in names
        if name not in labels and (parsed := _parse_label_list(name)) is not None
    }
    return LabelColumn(codes, [lists.get(name, (name,)) for name in names], bool(lists))


@dataclass
class ScoreTable:
    """The parsed columns of `source`. With `is_wide`, each label has its own score column."""

    source: RowSource
    labels: list[str]
    scores: Float32Array  # logits, or logarithms of probabilities; -inf where a row has none for a label
    contexts: CategoricalColumn
    groups: CategoricalColumn
    true_labels: LabelColumn
    is_wide: bool

    @cached_property
    def has_scores(self) -> Any:
        return self.scores.max(1, initial=-np.inf) > -np.inf


def _parse_scores(column: Column, name: str, source: RowSource) -> Any:
    """Return a column of scores, with NaN for a missing one, and infinity for one that is stored as NaN."""
    values = None if isinstance(column, list) or pa.types.is_nested(column.type) else to_numeric_array(column)
    if values is not None:
        return np.where(np.isnan(values) & column.is_valid().to_numpy(zero_copy_only=False), np.inf, values)
    scores = parse_numbers(column, name, source.decimal_hints, source.get_location).values.clip(-1e30, 1e31)
    for index in np.flatnonzero(np.isnan(scores)).tolist() if isinstance(column, list) else ():
        scores[index] = np.inf if isinstance(column[index], float) else np.nan
    return scores.astype(np.float32)


def _read_score_columns(source: RowSource, pattern: str | None) -> dict[str, Column]:
    if not len(source):
        return {}
    if pattern:
        name_pattern = re.compile(re.escape(pattern).replace(r"\*", "(.+)"), re.IGNORECASE | re.DOTALL)
        reserved_names = {"context", "group", "label", "confidence", "alternatives", "filled", "written"}
        names = [
            column_name
            for column_name in source.all_columns
            if column_name not in reserved_names
            and not (str(column_name).startswith(POSTERIOR_PREFIX) and "filled" in source.all_columns)
        ]
        columns = {match[1]: name for name in names if (match := name_pattern.fullmatch(str(name).strip()))}
        if len(columns) < 2:
            raise InputError(
                f"{source.name}: fewer than two columns match {pattern!r}, among {truncate_repr(names)}; "
                "correct scores (--scores)"
            )
        source.check_computed(columns.values())
        table = source.get_columns(columns.values())
        return {label: table[name] for label, name in columns.items()}
    if (column := source.get_columns(["scores"]).get("scores")) is None:
        source_name = source.name or "the rows"
        raise InputError(
            f"{source_name}: there is no column 'scores'; "
            "add it, or set scores (--scores) to a pattern such as 'p_*'"
        )
    if not isinstance(column, list) and pa.types.is_struct(column.type):
        return dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    cells_by_label: dict[str, list[Any]] = {}
    for row_index, cell in enumerate(iterate_values(column)):
        if not (isinstance(cell, dict) or is_missing(cell)):
            raise InputError(
                f"{source.get_location(row_index)}: 'scores' is {truncate_repr(cell, 40)}; "
                "map each label to its probability"
            )
        for label, score in cell.items() if isinstance(cell, dict) else ():
            if (name := label if type(label) is str else format_normalized_cell(label)) not in cells_by_label:
                _check_size(source, len(cells_by_label) + 1)
                cells_by_label[name] = [None] * len(source)
            cells_by_label[name][row_index] = score
    return dict(sorted(cells_by_label.items()))


def _check_size(source: RowSource, label_count: int) -> None:
    if len(source) * label_count > MAX_SCORES:
        raise InputError(
            f"{source.name}: the number of rows times labels is over {MAX_SCORES:,}; split the file"
        )


def _convert_to_log_scores(
    scores: Float32Array, are_logits: bool, is_wide: bool, source: RowSource, start: int
) -> None:
    """Validate `scores` and, unless they are logits, take their logarithms in place."""
    is_absent = np.isnan(scores)
    is_empty = is_absent.all(1)

    def check_rows(is_invalid: BoolArray, message: str) -> None:
        if is_invalid.any():
            raise InputError(f"{source.get_location(start + int(is_invalid.argmax()))}: {message}")

    check_rows((scores > 1e30).any(1), "a score is NaN, infinite or not a number; correct it")
    if is_wide:
        check_rows(is_absent.any(1) & ~is_empty, "a score is NaN or blank, and others are not; fill it in")
    if not are_logits:
        check_rows(
            ((scores < 0) | (scores > 1.001)).any(1),
            "a score is below 0 or above 1; divide percentages by 100, "
            "and for logits or log-probabilities set logits=True, or pass --logits",
        )
        with np.errstate(divide="ignore"):
            np.maximum(np.log(scores), MIN_LOG_SCORE, out=scores)
    np.maximum(scores, -1e30, out=scores)
    scores[is_absent] = -np.inf


def read_score_table(source: RowSource, pattern: str | None, are_logits: bool) -> ScoreTable:
    columns = _read_score_columns(source, pattern)
    _check_size(source, len(columns))
    score_columns = [
        _parse_scores(column, (pattern or "scores.*").replace("*", label), source)
        for label, column in columns.items()
    ]
    scores = np.empty((len(source), len(columns)), "f")
    for start in range(0, len(source) if columns else 0, BLOCK_SIZE):
        block = scores[start : start + BLOCK_SIZE]
        block[:] = np.array([column[start : start + BLOCK_SIZE] for column in score_columns]).T
        _convert_to_log_scores(block, are_logits, bool(pattern), source, start)
    table = source.get_columns(["context", "group", "label", "filled"])
    contexts, groups, label_cells = (
        CategoricalColumn(*factorize_column(table[name]))
        if name in table
        else CategoricalColumn(np.full(len(source), -1), [])
        for name in ("context", "group", "label")
    )
    true_labels = _parse_label_column(label_cells, columns)
    if "filled" in table:
        true_labels.codes[[cell is True for cell in iterate_values(table["filled"])]] = -1
    score_table = ScoreTable(source, [*columns], scores, contexts, groups, true_labels, bool(pattern))
    if (
        is_empty := ~score_table.has_scores
        & (contexts.codes < 0)
        & (groups.codes < 0)
        & (true_labels.codes < 0)
    ).any():
        raise InputError(
            f"{source.get_location(int(is_empty.argmax()))}: it has no scores; give them, or remove the row"
        )
    return score_table


def build_posterior_columns(
    score_table: ScoreTable, posteriors: Float32Array, is_filled: Any
) -> dict[str, Column]:
    """Return a posterior column per label, or one column that maps each row's labels to probabilities."""
    if score_table.is_wide:
        transposed = np.empty(posteriors.shape[::-1], "f")
        for start in range(0, len(posteriors), BLOCK_SIZE):
            transposed[:, start : start + BLOCK_SIZE] = posteriors[start : start + BLOCK_SIZE].T
        return {
            POSTERIOR_PREFIX + label: pa.array(column, mask=~is_filled)
            for label, column in zip(score_table.labels, transposed, strict=True)
        }
    rounded = posteriors.astype(float).round(6)
    if len(score_table.labels) and (score_table.scores[is_filled] > -np.inf).all():
        return {
            "posterior": pa.StructArray.from_arrays(
                [*map(pa.array, rounded.T)], score_table.labels, mask=pa.array(~is_filled)
            )
        }
    listed_indices = (np.flatnonzero(row > -np.inf) for row in score_table.scores)
    return {
        "posterior": [
            {score_table.labels[index]: float(row[index]) for index in indices} if filled else None
            for row, indices, filled in zip(rounded, listed_indices, is_filled, strict=True)
        ]
    }
