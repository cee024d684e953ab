"""Accuracy after annotating the episodes that `suggest` selects, compared with random selection."""

import time
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from groundling import Segmenter
from groundling.bench.segment import hapt
from groundling.bench.segment.signal_protocol import (
    build_segmenter_method,
    drop_spans,
    run_trial,
    sample_indices,
)
from groundling.core.metrics import summarize_mean
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map
from groundling.worlds import arms

STAGES = {"first": (0, 3), "next": (2, 2)}  # the numbers of episodes already annotated, and to select
RANDOM_SAMPLE_COUNT = 3
SPLIT_COUNT = 24


def compare_selections(
    recordings: Sequence[Row], annotated_count: int, count: int, seed: int
) -> tuple[float, float]:
    """Return the accuracy with `count` suggested episodes, and the mean accuracy with `count` random ones.

    Both select from one half of `recordings` (simulated arms if it is empty) and are scored on the other
    half.
    """
    rows = recordings or list(arms.episodes(60, seed, task=seed, skills=10))
    rows = [rows[index] for index in sample_indices(len(rows), len(rows), seed)]
    annotated = rows[:annotated_count]
    pool = rows[annotated_count : len(rows) // 2]
    tests = rows[len(rows) // 2 :]
    suggested_names = {
        row["episode"]
        for row in Segmenter(seed=seed, workers=1).suggest([*annotated, *map(drop_spans, pool)], count)
    }
    selections = [[row for row in pool if str(row["episode"]) in suggested_names]]
    selections += [pool[count * sample_index :][:count] for sample_index in range(RANDOM_SAMPLE_COUNT)]
    suggested_accuracy, *random_accuracies = (
        run_trial(
            build_segmenter_method(seed=seed, workers=1),
            [*annotated, *selection, *tests],
            range(annotated_count + count),
            True,
        )["accuracy"]
        for selection in selections
    )
    return suggested_accuracy, fmean(random_accuracies)


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    metrics: dict[str, float] = {}
    splits = {f"split {seed}": seed for seed in range(2 if quick else SPLIT_COUNT)}
    gains: list[float] = []
    for name, recordings in (("arms", []), ("hapt", hapt.load_recordings())):
        for stage, counts in STAGES.items():
            pairs = parallel_map(
                partial(compare_selections, recordings, *counts), splits, workers, f"{name}, {stage}"
            )
            metrics[f"{name}_{stage}_suggested"], metrics[f"{name}_{stage}_random"] = map(
                fmean, zip(*pairs, strict=True)
            )
            gains += [suggested - baseline for suggested, baseline in pairs]
            metrics |= summarize_mean(f"{name}_{stage}_gain", gains[-len(pairs) :])
    notes = [
        "Frames right after annotating the first three episodes, or the next two after a random two.",
        "Intervals are 95%, over splits of the episodes.",
    ]
    return Report(
        "suggest",
        metrics | summarize_mean("gain", gains) | {"seconds": time.perf_counter() - start_time},
        notes,
    )
