"""Simulated arms whose skills repeat and vary in order, against a model for robot kinematics."""

import time

from groundling.bench.baselines.segmenters import segment_with_gaussian_hsmm
from groundling.bench.segment.signal_protocol import (
    build_segmenter_method,
    run_trial,
    sample_indices,
    segment_uniformly,
    summarize_trials,
)
from groundling.reporting.report import Report
from groundling.runtime.progress import track_progress
from groundling.worlds import arms

EPISODE_COUNT = 40
ANNOTATED_COUNT = 4
TASK_COUNT = 8


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    trials: dict[str, list[dict[str, float]]] = {}
    for task in track_progress(range(1 if quick else TASK_COUNT), "Tasks"):
        rows = list(arms.episodes(EPISODE_COUNT, task, task=task))
        annotated_indices = sample_indices(EPISODE_COUNT, ANNOTATED_COUNT, task)
        for prefix, method in (
            ("", build_segmenter_method(seed=task, workers=workers)),
            ("robot_model_", segment_with_gaussian_hsmm),
        ):
            for annotation_type in ("spans", "plans"):
                trials.setdefault(prefix + annotation_type, []).append(
                    run_trial(method, rows, annotated_indices, annotation_type == "spans")
                )
        trials.setdefault("baseline", []).append(run_trial(segment_uniformly, rows, annotated_indices, True))
    metrics = {name: value for key in trials for name, value in summarize_trials(key, trials[key]).items()}
    notes = [
        f"In each task, {ANNOTATED_COUNT} of {EPISODE_COUNT} episodes are annotated. "
        "Intervals are 95%, over tasks."
    ]
    return Report("arms", metrics | {"seconds": time.perf_counter() - start_time}, notes)
