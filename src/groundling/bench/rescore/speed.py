"""Time a million rows of 100 labels from Parquet, and simulate gains from correct and wrong priors."""

from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from groundling import Rescorer, write
from groundling.bench import process_timing
from groundling.data.prior_table import build_prior_rows
from groundling.reporting.report import Report
from groundling.worlds import rooms

LABEL_COUNT = 100
CONTEXT_COUNT = 20
LABELED_ROW_COUNT = 50
TRIAL_COUNT = 100
# A metric's suffix, and the arguments of `_measure_accuracy_gain`.
CONDITIONS: dict[str, dict[str, Any]] = {
    "": {"labeled_count": LABELED_ROW_COUNT},
    "_unlabelled": {"labeled_count": 0},
    "_unlabelled_half_aware": {"labeled_count": 0, "prior_weight": 0.5},
    "_unlabelled_aware": {"labeled_count": 0, "prior_weight": 1},
    "_unlabelled_aware_underconfident": {"labeled_count": 0, "prior_weight": 1, "temperature": 2},
    "_unlabelled_few_rows": {"labeled_count": 0, "row_count": 10},
    "_unlabelled_few_rows_aware": {"labeled_count": 0, "row_count": 10, "prior_weight": 1},
}


def _measure_speed(row_count: int, directory: Path) -> dict[str, float]:
    rng = np.random.default_rng(0)
    labels, contexts = (
        [f"{prefix}{index}" for index in range(count)]
        for prefix, count in (("l", LABEL_COUNT), ("c", CONTEXT_COUNT))
    )
    table = rng.dirichlet(np.ones(LABEL_COUNT), CONTEXT_COUNT)
    context_ids = rng.integers(CONTEXT_COUNT, size=row_count)
    scores = rng.random((LABEL_COUNT, row_count), np.float32) ** 8 * table.astype("f").T[:, context_ids]
    scores /= scores.sum(0)
    columns = {f"p_{label}": column for label, column in zip(labels, scores, strict=True)}
    pq.write_table(
        pa.table({"context": np.array(contexts)[context_ids], **columns}), directory / "rows.parquet"
    )
    write(build_prior_rows(contexts, labels, table), directory / "prior.csv")
    paths = (directory / "rows.parquet", "--prior", directory / "prior.csv", "-o", directory / "out.parquet")
    seconds, memory = process_timing.measure_command("rescore", *paths, "--scores", "p_*")
    return {"rows": row_count, "command_seconds": seconds, "command_gb": memory}


def _measure_accuracy_gain(
    seed: int, is_wrong: bool, labeled_count: int, row_count: int = 300, **classifier_settings: Any
) -> float:
    prior = rooms.prior()
    if is_wrong:
        renamed = dict(zip(rooms.LABELS, Random(seed).sample(rooms.LABELS, len(rooms.LABELS)), strict=True))
        prior = [row | {"label": renamed[row["label"]]} for row in prior]
    rows = [
        row if index < labeled_count else row | {"label": None}
        for index, row in enumerate(rooms.detections(row_count, 2 * seed, **classifier_settings))
    ]
    return (
        Rescorer(prior=prior)
        .fit(rows)
        .evaluate(rooms.detections(500, 2 * seed + 1, **classifier_settings))["gain"]
    )


def run(quick: bool, workers: int | None) -> Report:
    with TemporaryDirectory() as directory:
        metrics = _measure_speed(100_000 if quick else 1_000_000, Path(directory))
    for name, is_wrong in (("right", False), ("wrong", True)):
        for suffix, condition in CONDITIONS.items():
            gains = [
                _measure_accuracy_gain(seed, is_wrong, **condition)
                for seed in range(10 if quick else TRIAL_COUNT)
            ]
            metrics |= {
                f"{name}_prior_gain{suffix}": float(np.mean(gains)),
                f"{name}_prior_worst{suffix}": min(gains),
            }
    return Report(
        "rescore-speed",
        metrics,
        [
            f"Gains are in accuracy, for a simulated classifier, "
            f"with {LABELED_ROW_COUNT} labelled rows or none.",
            "An aware classifier already applies the true prior.",
        ],
    )
