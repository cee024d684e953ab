"""The protocol for numeric signals: annotate a few episodes, and score the predictions for the others."""

from collections.abc import Callable, Collection, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from groundling import Segmenter
from groundling.core.metrics import summarize_mean
from groundling.data.schema import Row
from groundling.segment.metrics import LabeledSpans, compute_span_metrics, split_evenly

# Maps annotated and unannotated rows to the spans of the unannotated ones.
SegmentationMethod = Callable[[list[Row], list[Row]], Sequence[LabeledSpans]]


def build_segmenter_method(**settings: Any) -> SegmentationMethod:
    return lambda annotated, unannotated: [
        row["spans"] for row in Segmenter(**settings).fit(annotated + unannotated).predict(unannotated)
    ]


def segment_uniformly(annotated: list[Row], unannotated: list[Row]) -> list[LabeledSpans]:
    """Split each episode into equal lengths, with the labels of the first annotated episode."""
    plan = annotated[0].get("plan") or [text for _, _, text in annotated[0]["spans"]]
    return [split_evenly(plan, len(row["steps"])) for row in unannotated]


def drop_spans(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "spans"}


def sample_indices(population_size: int, count: int, seed: int) -> list[int]:
    return [*map(int, np.random.default_rng(seed).permutation(population_size)[:count])]


def run_trial(
    method: SegmentationMethod, rows: Sequence[Row], annotated_indices: Collection[int], timed: bool
) -> dict[str, float]:
    """Score `method` on the rows outside `annotated_indices`. Those inside have spans if `timed`, or else
    plans.
    """
    annotated = [
        rows[index]
        if timed
        else drop_spans(rows[index]) | {"plan": [span[2] for span in rows[index]["spans"]]}
        for index in annotated_indices
    ]
    tests = [row for index, row in enumerate(rows) if index not in annotated_indices]
    return compute_span_metrics(
        [*zip([row["spans"] for row in tests], method(annotated, [*map(drop_spans, tests)]), strict=True)]
    )


def summarize_trials(key: str, trials: Sequence[dict[str, float]]) -> dict[str, float]:
    accuracy = summarize_mean(f"{key}_accuracy", [trial["accuracy"] for trial in trials])
    return accuracy | {f"{key}_f1": fmean(trial["f1"] for trial in trials)}
