"""The neural method's learning curve on string manipulation, on a short schedule."""

import time
from functools import partial

from groundling import Follower, worlds
from groundling.bench.datasets.command_corpora import load_english_words, load_string_groups
from groundling.bench.follow.strings import PUBLISHED_RESULTS, compute_learning_curve
from groundling.core.metrics import summarize_mean
from groundling.reporting.report import Report
from groundling.reporting.sections import LineChart
from groundling.runtime.parallel import parallel_map

TRANSITION_COUNT = 60_000
TRAIN_SIZES = [5, 10, 21, 46, 100, 215, 464]
TEST_SIZE = 100


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    sizes = TRAIN_SIZES[:2] if quick else TRAIN_SIZES
    groups = {f"group {number}": group for number, group in enumerate(load_string_groups(), 1)}
    experience = worlds.experience(
        "strings", TRANSITION_COUNT // (50 if quick else 1), words=load_english_words()
    )
    pretrained = Follower(method="neural").fit(experience)
    metrics = {
        "pre_learning_seconds": time.perf_counter() - start_time,
        "explained": pretrained.report()["explained_by_codes"],
    }
    curves = parallel_map(
        partial(compute_learning_curve, pretrained, sizes, test_size=TEST_SIZE), groups, workers, "Groups"
    )
    for size, scores in zip(sizes, zip(*curves, strict=True), strict=True):
        metrics |= summarize_mean(f"n{size}", [group_scores["accuracy"] for group_scores in scores])
        metrics[f"published_n{size}"] = PUBLISHED_RESULTS[size]
    metrics["baseline"] = sum(curve[-1]["baseline"] for curve in curves) / len(curves)
    notes = [
        f"Five groups each teach their first n rows and test their last {TEST_SIZE}; the paper tests 500.",
        "We pre-learn for about 3,600 batches of 64, where the paper has 500,000 of 20, with a smaller "
        "network whose decoder can copy. Published figures other than n464 are read off a chart.",
    ]
    lines = {
        name: [metrics[f"{key}n{size}"] for size in sizes]
        for name, key in (("neural", ""), ("published", "published_"))
    }
    chart = LineChart("Strings", "Exact matches.", "examples", sizes, {**lines})
    return Report("strings-neural", metrics | {"seconds": time.perf_counter() - start_time}, notes, [chart])
