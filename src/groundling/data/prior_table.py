"""A prior as rows of `context`, `label` and `probability`."""

import math
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.data.cell_values import is_blank, is_missing
from groundling.data.column_table import format_normalized_cell
from groundling.data.reading import Data, read, to_rows
from groundling.data.rows import RowSource, iterate_values
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError

type ProbabilityTable = NDArray[np.float64]  # (contexts, labels)

MAX_CELLS = 20_000_000
# The weight of the uniform distribution in each context's probabilities, which keeps logarithms finite.
SMOOTHING_WEIGHT = 0.01


def normalize_name(name: object) -> str:
    """Return a key that ignores letter case, character width, underscores for spaces, and a final period."""
    text = unicodedata.normalize("NFKC", format_normalized_cell(name)).replace("_", " ").casefold()
    return " ".join(text.split()).removesuffix(".")


def _parse_probabilities(source: RowSource) -> list[Any]:
    cells = [*iterate_values(source.get_columns(["probability"])["probability"])]
    if str not in map(type, cells):
        return cells
    from groundling.data.number_parsing import parse_number_cells

    return parse_number_cells(cells, "probability", source.decimal_hints, source.get_location)


def load_prior_rows(data: Data | str | PathLike[str]) -> list[Row]:
    """Validate and return the prior in `data`, which is rows or a file path."""
    rows: dict[tuple[str, str], Row] = {}
    table = read(data, job="prior") if isinstance(data, str | PathLike) else data
    for source in filter(len, to_rows(table, "prior").sources):
        for (row, location), cell in zip(source.stream_rows(), _parse_probabilities(source), strict=True):
            context, label = row.get("context"), row.get("label")
            if any(is_missing(name) or is_blank(name) for name in (context, label)):
                raise InputError(f"{location}: 'context' or 'label' is missing; set both, or remove the row")
            if not (isinstance(cell, Real | Decimal) and 0 <= (probability := float(cell)) < math.inf):
                raise InputError(
                    f"{location}: 'probability' is {truncate_repr(cell, 40)}; "
                    "it must be a finite number of at least 0"
                )
            if (key := (normalize_name(context), normalize_name(label))) in rows:
                raise InputError(f"{location}: {truncate_repr(key)} is in the table twice; keep one")
            rows[key] = {
                "context": format_normalized_cell(context),
                "label": format_normalized_cell(label),
                "probability": probability,
            }
    if not rows:
        raise InputError("the prior has no rows; add rows with context, label and probability")
    return [*rows.values()]


def check_table_size(context_count: int, label_count: int) -> None:
    if context_count * label_count > MAX_CELLS:
        raise InputError(
            f"{context_count:,} contexts by {label_count:,} labels is too large a table; merge contexts"
        )


def smooth_probabilities(probabilities: ProbabilityTable) -> ProbabilityTable:
    """Mix each row of `probabilities` with the uniform distribution, by `SMOOTHING_WEIGHT`."""
    return np.asarray((1 - SMOOTHING_WEIGHT) * probabilities + SMOOTHING_WEIGHT / probabilities.shape[1])


def build_probability_table(
    rows: Sequence[Row], contexts: Sequence[str], labels: Sequence[str]
) -> ProbabilityTable:
    """Return the smoothed P(label | context) that `rows` specify, with shape (contexts, labels).

    A label that `rows` never list gets the uniform probability. A context that they never list gets the
    mean of the others, if there are at least two. The labels that they list only in other contexts divide
    equally what remains of a context's probability mass.
    """
    check_table_size(len(contexts), len(labels))
    context_indices = {normalize_name(context): index for index, context in enumerate(contexts)}
    label_indices = {normalize_name(label): index for index, label in enumerate(labels)}
    specified = np.full((len(contexts), len(labels)), np.nan)
    totals = np.zeros(len(contexts))
    for row in rows:
        if (context_index := context_indices.get(normalize_name(row["context"]))) is None:
            continue
        totals[context_index] += row["probability"]
        if (label_index := label_indices.get(normalize_name(row["label"]))) is not None:
            specified[context_index, label_index] = row["probability"]
    specified = specified[:, [label_indices[normalize_name(label)] for label in labels]]
    is_listed_label = ~np.isnan(specified).all(0)
    remainders = (1 - totals).clip(0) / (np.isnan(specified) & is_listed_label).sum(1).clip(1)
    weights = np.where(np.isnan(specified), remainders[:, None], specified) * is_listed_label + 1e-300
    weight_sums = (weights * is_listed_label).sum(1, keepdims=True).clip(1e-300)
    probabilities = np.where(is_listed_label, weights / weight_sums * is_listed_label.mean(), 1 / len(labels))
    if (totals > 0).sum() > 1:
        probabilities[totals == 0] = probabilities[totals > 0].mean(0)
    return smooth_probabilities(probabilities)


def find_exclusions(rows: Sequence[Row], contexts: Sequence[str], labels: Sequence[str]) -> NDArray[np.bool_]:
    """Return a (contexts, labels) mask of the pairs with a stated probability of 0, not omitted ones."""
    context_indices = {normalize_name(context): index for index, context in enumerate(contexts)}
    label_keys = [*map(normalize_name, labels)]
    label_indices = {key: index for index, key in enumerate(label_keys)}
    exclusions = np.zeros((len(contexts), len(labels)), bool)
    for row in rows:
        if row["probability"] == 0:
            context_key, label_key = normalize_name(row["context"]), normalize_name(row["label"])
            if context_key in context_indices and label_key in label_indices:
                exclusions[context_indices[context_key], label_indices[label_key]] = True
    return exclusions[:, [label_indices[key] for key in label_keys]]


def build_prior_rows(
    contexts: Sequence[str], labels: Sequence[str], probabilities: ProbabilityTable
) -> list[Row]:
    return [
        {"context": context, "label": label, "probability": float(f"{probability:.4g}")}
        for context, row in zip(contexts, probabilities.tolist(), strict=True)
        for label, probability in zip(labels, row, strict=True)
    ]
