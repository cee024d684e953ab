"""Add a Rescorer's predictions to a source as columns."""

import numpy as np
import pyarrow as pa

from groundling.data.array_types import Float32Array
from groundling.data.corrections import format_record, record_predictions
from groundling.data.rows import RowSource, iterate_values
from groundling.errors import InputError
from groundling.rescore.score_table import POSTERIOR_PREFIX, ScoreTable, build_posterior_columns


def build_output_source(score_table: ScoreTable, posteriors: Float32Array, top: int) -> RowSource:
    source = score_table.source
    is_requested = score_table.has_scores & (score_table.true_labels.codes < 0)
    is_filled = is_requested & posteriors.any(1)
    clashes = {POSTERIOR_PREFIX + label for label in score_table.labels if score_table.is_wide} & {
        *source.all_columns
    }
    if clashes and "filled" not in source.all_columns:
        raise InputError(
            f"{source.name}: your column {min(clashes)!r} clashes with one that rescore adds; rename it"
        )
    probabilities = posteriors if score_table.labels else np.zeros((len(source), 1))
    label_cells = source.get_columns(["label"]).get("label", [None] * len(source))
    # If the input labels are numbers, the predicted labels are numbers too.
    are_numbers = all(label.isdecimal() for label in score_table.labels) and any(
        type(item) in (int, float)
        for cell in iterate_values(label_cells)
        for item in (cell if isinstance(cell, list) else [cell])
    )
    names = [int(label) if are_numbers else label for label in score_table.labels]
    output_cells = [[name] for name in names] if score_table.true_labels.are_lists else names
    retained_cells = (
        None if requested else cell
        for cell, requested in zip(iterate_values(label_cells), is_requested.tolist(), strict=True)
    )
    rows = zip(retained_cells, probabilities.argmax(1).tolist(), is_filled.tolist(), strict=True)
    added = {
        "label": [output_cells[index] if filled else cell for cell, index, filled in rows],
        **build_posterior_columns(score_table, posteriors, is_filled),
        "confidence": pa.array(probabilities.max(1).astype(float).round(4), mask=~is_filled),
    }
    if top or ("alternatives" in source.all_columns and "filled" in source.all_columns):
        rankings = np.argsort(-probabilities, axis=1, kind="stable")[:, :top].tolist()
        added["alternatives"] = [
            [
                {"label": names[label_index], "confidence": round(float(row[label_index]), 4)}
                for label_index in ranking
                if row[label_index]
            ]
            if filled and top
            else None
            for row, ranking, filled in zip(probabilities, rankings, is_filled, strict=True)
        ]
    best_indices = pa.array(probabilities.argmax(1), mask=~is_filled)
    records = pa.array([*map(format_record, output_cells or [""])], pa.string()).take(best_indices)
    return record_predictions(source, added | {"filled": pa.array(is_filled)}, records, "rescore")
