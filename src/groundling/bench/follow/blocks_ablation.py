"""An ablation of the neural method's components, as in the talk of Gaddy and Klein (2019)."""

import time
from functools import partial
from statistics import fmean

from groundling.bench.datasets.command_corpora import load_player_logs
from groundling.bench.follow.blocks import FOLD_COUNT
from groundling.bench.follow.blocks_neural import SCHEDULE_NOTE, pretrain_follower
from groundling.bench.follow.online_protocol import evaluate_online
from groundling.core.metrics import summarize_mean
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map

ABLATIONS = {  # name: (disabled components, published accuracy)
    "matching": (["voting"], 0.285),
    "discrete": (["matching", "voting"], 0.276),
    "continuous": (["discrete", "matching"], 0.259),
    "no_pre_learning": (["pre-learning", "discrete"], 0.179),
}


def _evaluate_ablation(logs: list[list[Row]], quick: bool, without: list[str]) -> list[float]:
    return [fmean(result.is_correct) for result in evaluate_online(pretrain_follower(without, quick), logs)]


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    logs = load_player_logs()[2 :: 10 * FOLD_COUNT if quick else FOLD_COUNT]
    metrics: dict[str, float] = {}
    tasks = {name: without for name, (without, _) in ABLATIONS.items()}
    for name, accuracies in zip(
        ABLATIONS,
        parallel_map(partial(_evaluate_ablation, logs, quick), tasks, workers, "Ablations"),
        strict=True,
    ):
        metrics |= summarize_mean(name, accuracies) | {f"published_{name}": ABLATIONS[name][1]}
    notes = [
        SCHEDULE_NOTE,
        f"Means over {len(logs)} players, none used for development. Each ablation decodes one code.",
    ]
    return Report("blocks-ladder", metrics | {"seconds": time.perf_counter() - start_time}, notes)
