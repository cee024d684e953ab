"""Body-worn sensors (Reyes-Ortiz, Oneto, Samà, Parra and Anguita, 2015): 61 recordings of 12 activities."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from groundling.bench.baselines.segmenters import segment_with_extra_trees
from groundling.bench.segment.signal_protocol import (
    SegmentationMethod,
    build_segmenter_method,
    run_trial,
    sample_indices,
    segment_uniformly,
    summarize_trials,
)
from groundling.data.downloads import require_local_directory
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.runtime.progress import track_progress

DATA_SOURCE = "data set 341 of the UCI Machine Learning Repository"
ANNOTATED_COUNT = 6
SEED_COUNT = 3


def _concatenate_segments(recording_id: int, segments: Sequence[tuple[np.ndarray, str]]) -> Row:
    boundaries = np.cumsum([0, *(len(steps) for steps, _ in segments)]).tolist()
    spans = [
        [start, end, text] for (start, end), (_, text) in zip(pairwise(boundaries), segments, strict=True)
    ]
    return {
        "episode": recording_id,
        "fps": 50,
        "steps": np.vstack([steps for steps, _ in segments]),
        "spans": spans,
    }


def load_recordings() -> list[Row]:
    """Return a row for each recording, without its unlabeled frames."""
    directory = require_local_directory("hapt", DATA_SOURCE, ("RawData/labels.txt", "activity_labels.txt"))
    names = dict(
        line.split() for line in (directory / "activity_labels.txt").read_text().splitlines() if line.strip()
    )
    labels = np.loadtxt(directory / "RawData/labels.txt", int)
    rows = []
    for recording_id, user in np.unique(labels[:, :2], axis=0).tolist():
        paths = (
            directory / f"RawData/{sensor}_exp{recording_id:02d}_user{user:02d}.txt"
            for sensor in ("acc", "gyro")
        )
        steps = np.hstack([np.loadtxt(path, np.float32) for path in paths])
        intervals = labels[labels[:, 0] == recording_id, 2:].tolist()
        rows.append(
            _concatenate_segments(
                recording_id,
                [(steps[first - 1 : last], names[str(label)]) for label, first, last in intervals],
            )
        )
    return rows


def shuffle_segments(row: Row, seed: int) -> Row:
    order = np.random.default_rng([seed, row["episode"]]).permutation(len(row["spans"]))
    return _concatenate_segments(
        row["episode"], [(row["steps"][a:b], text) for a, b, text in (row["spans"][index] for index in order)]
    )


def run(quick: bool, workers: int | None) -> Report:
    rows = load_recordings()
    trials: dict[str, list[dict[str, float]]] = {}
    seconds = []
    for seed in track_progress(range(1 if quick else SEED_COUNT), "Seeds"):
        annotated_indices = sample_indices(len(rows), ANNOTATED_COUNT, seed)
        shuffled = [shuffle_segments(row, seed) for row in rows]
        method = build_segmenter_method(seed=seed, workers=workers)
        extra_trees = partial(segment_with_extra_trees, seed=seed)
        settings: dict[str, tuple[SegmentationMethod, list[Row], list[int], bool]] = {
            "spans": (method, rows, annotated_indices, True),
            "plans": (method, rows, annotated_indices, False),
            "shuffled_spans": (method, shuffled, annotated_indices, True),
            "shuffled_plans": (method, shuffled, annotated_indices, False),
            "trees": (extra_trees, rows, annotated_indices, True),
            "shuffled_trees": (extra_trees, shuffled, annotated_indices, True),
            "baseline": (segment_uniformly, rows, annotated_indices, True),
        }
        for key, arguments in settings.items():
            start_time = time.perf_counter()
            trials.setdefault(key, []).append(run_trial(*arguments))
            seconds.append(time.perf_counter() - start_time)
    metrics = {name: value for key in trials for name, value in summarize_trials(key, trials[key]).items()}
    notes = [
        f"{ANNOTATED_COUNT} of {len(rows)} recordings have spans, or plans without times.",
        "Unlabelled frames are dropped.",
        "Intervals are 95%, over seeds. The time is that of the slowest fit and prediction.",
        "Published figures for this set use most recordings for training, and are not comparable.",
    ]
    return Report("hapt", metrics | {"seconds": max(seconds)}, notes)
