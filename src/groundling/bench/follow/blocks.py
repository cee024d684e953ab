"""SHRDLURN: 99 people teach a blocks world their own languages (Wang, Liang and Manning, 2016)."""

import time
from itertools import chain
from statistics import fmean

from groundling import Follower, worlds
from groundling.bench.datasets.command_corpora import load_player_logs
from groundling.bench.follow.online_protocol import (
    OnlineResult,
    evaluate_online,
    evaluate_online_in_parallel,
)
from groundling.core.metrics import compute_calibration_error, summarize_mean
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map

TRANSITION_COUNT = 5_000
SEED_COUNT = 3
FOLD_COUNT = 5  # by list position; the first is the 20 development players

PlayerLog = list[Row]


def _pretrain_follower(seed: int, training_logs: list[PlayerLog]) -> Follower:
    return Follower(seed=seed).fit(chain(worlds.experience("blocks", TRANSITION_COUNT, seed), *training_logs))


def _evaluate_fold(task: tuple[list[PlayerLog], list[PlayerLog]]) -> list[OnlineResult]:
    training_logs, test_logs = task
    return evaluate_online(_pretrain_follower(0, training_logs), test_logs)


def score_memorization_baseline(log: PlayerLog) -> float:
    """Return the online accuracy of predicting the last outcome of the same state and text, or no change."""
    outcomes: dict[str, object] = {}
    correct_count = 0
    for row in log:
        key = f"{row['before']} {row['text']}"
        correct_count += outcomes.get(key, row["before"]) == row["after"]
        outcomes[key] = row["after"]
    return correct_count / len(log)


def _compute_metrics(key: str, runs: list[list[OnlineResult]], quick: bool) -> dict[str, float]:
    player_accuracies = [fmean(result.accuracy for result in results) for results in zip(*runs, strict=True)]
    correct_flags = [is_correct for result in chain(*runs) for is_correct in result.is_correct]
    confidences = [confidence for result in chain(*runs) for confidence in result.confidences]
    metrics = summarize_mean(key, player_accuracies)
    metrics |= {
        f"{key}_pooled": fmean(correct_flags),
        f"{key}_calibration_error": compute_calibration_error(confidences, correct_flags),
    }
    if not quick:
        metrics[f"{key}_dev"] = fmean(player_accuracies[::FOLD_COUNT])
        metrics[f"{key}_other_79"] = fmean(
            accuracy for position, accuracy in enumerate(player_accuracies) if position % FOLD_COUNT
        )
    return metrics


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    all_logs = load_player_logs()
    logs = all_logs[::FOLD_COUNT] if quick else all_logs
    runs, seconds = [], []
    for seed in range(1 if quick else SEED_COUNT):
        seed_start_time = time.perf_counter()
        runs.append(evaluate_online_in_parallel(_pretrain_follower(seed, []), logs, workers))
        seconds.append(time.perf_counter() - seed_start_time)

    tasks = {
        f"fold {fold + 1}": (
            [log for index, log in enumerate(all_logs) if index % FOLD_COUNT != fold],
            all_logs[fold::FOLD_COUNT],
        )
        for fold in range(1 if quick else FOLD_COUNT)
    }
    fold_results = parallel_map(_evaluate_fold, tasks, workers, "Folds")
    multi_speaker_results = [
        fold_results[index % len(fold_results)][index // len(fold_results)] for index in range(len(logs))
    ]
    seed_accuracies = [fmean(result.accuracy for result in results) for results in runs]
    metrics = {
        **_compute_metrics("online", runs, quick),
        "online_seed_range": max(seed_accuracies) - min(seed_accuracies),
        "online_seconds": seconds[0],
        **_compute_metrics("with_other_speakers", [multi_speaker_results], quick),
        "without_pre_learning": fmean(
            result.accuracy for result in evaluate_online_in_parallel(Follower(), logs, workers)
        ),
        "baseline": fmean(map(score_memorization_baseline, logs)),
        "published_pooled": 0.285,
        "published_with_a_grammar": 0.338,
        "players": len(logs),
        "seconds": time.perf_counter() - start_time,
    }
    notes = [
        "Rates are means over players unless pooled; intervals are 95%, over players.",
        "online_seconds is the first seed's: making experience, pre-learning, starting workers, all players.",
        f"Unlike the paper, we pre-learn from {TRANSITION_COUNT:,} transitions, not ten million, and set "
        "aside every fifth player for development. with_other_speakers has no published counterpart.",
    ]
    if quick:
        notes.append("A quick run has one seed, and scores only the development players.")
    return Report("blocks", metrics, notes)
