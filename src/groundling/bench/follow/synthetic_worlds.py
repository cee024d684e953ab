"""The Follower on the tiles and records worlds, with simulated speakers of artificial languages."""

import time

from groundling import Follower, worlds
from groundling.bench.follow.online_protocol import evaluate_online_in_parallel
from groundling.core.metrics import summarize_mean
from groundling.reporting.report import Report

TRANSITION_COUNT = 5_000
COMMAND_COUNT = 100


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    metrics: dict[str, float] = {}
    for world in ("tiles", "records"):
        logs = [
            list(worlds.commands(world, COMMAND_COUNT, seed, language=seed))
            for seed in range(4 if quick else 20)
        ]
        followers = {
            world: Follower().fit(worlds.experience(world, TRANSITION_COUNT)),
            f"{world}_without_pre_learning": Follower(),
        }
        for key, follower in followers.items():
            metrics |= summarize_mean(
                key, [result.accuracy for result in evaluate_online_in_parallel(follower, logs, workers)]
            )
    notes = [
        f"Online accuracy over each speaker's first {COMMAND_COUNT} commands; "
        "intervals are 95%, over speakers."
    ]
    return Report("follow-worlds", metrics | {"seconds": time.perf_counter() - start_time}, notes)
