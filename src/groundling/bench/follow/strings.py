"""String manipulation from crowd workers' instructions (Andreas, Klein and Levine, 2018)."""

import time
from copy import deepcopy
from functools import partial
from statistics import fmean

from groundling import Follower, worlds
from groundling.bench.datasets.command_corpora import load_english_words, load_string_groups
from groundling.core.metrics import summarize_mean
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map

TRANSITION_COUNT = 5_000
SEED_COUNT = 3
TEST_SIZE = 500
PUBLISHED_RESULTS = {
    5: 0.07,
    10: 0.15,
    21: 0.18,
    46: 0.23,
    100: 0.29,
    215: 0.37,
    464: 0.465,
    1000: 0.57,
    2154: 0.68,
}
HEADLINE_SIZES = (10, 46, 464)


def compute_learning_curve(
    pretrained: Follower, sizes: list[int], group: list[Row], test_size: int = TEST_SIZE
) -> list[dict[str, float]]:
    """Return metrics on the last `test_size` rows of `group`, after training on each prefix in `sizes`."""
    follower = deepcopy(pretrained)
    scores = []
    for previous_size, size in zip([0, *sizes], sizes, strict=False):
        scores.append(follower.teach(group[previous_size:size]).evaluate(group[-test_size:]).metrics)
    return scores


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    words = load_english_words()
    groups = {f"group {number}": group for number, group in enumerate(load_string_groups(), 1)}
    sizes = list(HEADLINE_SIZES if quick else PUBLISHED_RESULTS)
    curves = []
    for seed in range(1 if quick else SEED_COUNT):
        pretrained = Follower(seed=seed).fit(
            worlds.experience("strings", TRANSITION_COUNT, seed, words=words)
        )
        curves.append(
            parallel_map(partial(compute_learning_curve, pretrained, sizes), groups, workers, "Groups")
        )
    untrained_curves = parallel_map(
        partial(compute_learning_curve, Follower(), list(HEADLINE_SIZES)),
        groups,
        workers,
        "Without pre-learning",
    )

    metrics: dict[str, float] = {}
    for index, size in enumerate(sizes):
        group_accuracies = [
            fmean(curve[index]["accuracy"] for curve in seed_curves)
            for seed_curves in zip(*curves, strict=True)
        ]
        metrics |= summarize_mean(f"n{size}", group_accuracies) | {
            f"published_n{size}": PUBLISHED_RESULTS[size]
        }
    for index, size in enumerate(HEADLINE_SIZES):
        metrics[f"without_pre_learning_n{size}"] = fmean(
            curve[index]["accuracy"] for curve in untrained_curves
        )
        metrics[f"baseline_n{size}"] = fmean(curve[index]["baseline"] for curve in untrained_curves)
    notes = [
        f"Five groups each teach their first n rows and test their last {TEST_SIZE}.",
        "Intervals are 95%, over groups.",
        f"Unlike the paper, we pre-learn from {TRANSITION_COUNT:,} transitions, not ten million.",
        "Published figures other than n464 are read off the chart in the authors' talk.",
    ]
    return Report("strings", metrics | {"seconds": time.perf_counter() - start_time}, notes)
