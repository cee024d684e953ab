"""Gaddy and Klein's neural method on SHRDLURN, on a short schedule, and the transfer of its codes."""

import time
from collections.abc import Sequence
from itertools import product
from statistics import fmean

from groundling import Follower, worlds
from groundling.bench.datasets.command_corpora import load_player_logs
from groundling.bench.follow.blocks import FOLD_COUNT, score_memorization_baseline
from groundling.bench.follow.online_protocol import evaluate_online_in_parallel
from groundling.core.metrics import summarize_mean
from groundling.reporting.report import Report
from groundling.worlds import blocks

TRANSITION_COUNT = 10_000
PAIR_COUNT = 2_000
SCHEDULE_NOTE = (
    "The schedule is about 4,000 batches of 64 transitions, where the paper has 500,000 of 20; and 6 batches "
    "of 12 after each command, where it has 50 epochs. To suit that, matching has the weight 1, not 0.01."
)


def pretrain_follower(without: Sequence[str] = (), quick: bool = False) -> Follower:
    follower = Follower(method="neural", without=without)
    return follower.fit(worlds.experience("blocks", TRANSITION_COUNT // (10 if quick else 1)))


def _evaluate_logical_forms(follower: Follower) -> dict[str, float]:
    """Apply the code of one transition to another state, and compare it with the true action's outcome."""
    targets: list[int | str] = [*range(len(blocks.COLORS)), "first", "last"]
    actions = [
        blocks.Action(*fields)
        for fields in product(targets, (False, True), (None, *range(len(blocks.COLORS))))
    ]
    rows = list(worlds.commands("blocks", PAIR_COUNT, seed=1))
    last_code_by_text: dict[str, tuple[list[int], bool]] = {}
    results = []
    for row, code in zip(rows, follower.encode(rows), strict=True):
        if row["text"] in last_code_by_text:
            previous_code, is_unambiguous = last_code_by_text[row["text"]]
            results.append((follower.decode(row["before"], previous_code) == row["after"], is_unambiguous))
        last_code_by_text[row["text"]] = (
            code,
            sum(blocks.apply_action(row["before"], action) == row["after"] for action in actions) == 1,
        )
    return {
        "logical_forms": fmean(is_correct for is_correct, is_unambiguous in results if is_unambiguous),
        "logical_forms_with_ambiguous": fmean(is_correct for is_correct, _ in results),
        "published_logical_forms": 0.84,
    }


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    logs = load_player_logs()[:: 4 * FOLD_COUNT if quick else 1]
    follower = pretrain_follower(quick=quick)
    results = evaluate_online_in_parallel(follower, logs, workers)
    player_accuracies = [result.accuracy for result in results]
    metrics = summarize_mean("matching", player_accuracies) | {
        "matching_pooled": fmean(is_correct for result in results for is_correct in result.is_correct),
        "matching_dev": fmean(player_accuracies[::FOLD_COUNT]),
        "matching_others": fmean(
            accuracy for position, accuracy in enumerate(player_accuracies) if position % FOLD_COUNT
        ),
        "baseline": fmean(map(score_memorization_baseline, logs)),
        "published_pooled": 0.285,
        "published_rerun": 0.274,
        **_evaluate_logical_forms(follower),
        "seconds": time.perf_counter() - start_time,
    }
    notes = [
        SCHEDULE_NOTE,
        "An answer is a vote among the codes of pre-learning, where the paper decodes one drawn code.",
        "logical_forms counts transitions that just one of the 60 actions explains. There is one seed.",
    ]
    return Report("blocks-neural", metrics, notes)
