"""The Follower's run time and memory use on generated rows."""

import time
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from random import Random
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from groundling import Follower, worlds, write
from groundling.bench.process_timing import measure_command
from groundling.data.schema import Row
from groundling.reporting.report import Report

TIMED_CALL_COUNT = 200


def _measure_mean_milliseconds(call: Callable[[list[Row]], object], rows: Iterable[Row]) -> float:
    durations = []
    for row in rows:
        start_time = time.perf_counter()
        call([row])
        durations.append(time.perf_counter() - start_time)
    return 1000 * fmean(durations)


def _measure_latencies(key: str, follower: Follower, world: str, **options: Any) -> dict[str, float]:
    training_rows, test_rows = (worlds.commands(world, TIMED_CALL_COUNT, seed, **options) for seed in (1, 2))
    return {
        f"{key}_teach_ms": _measure_mean_milliseconds(follower.teach, training_rows),
        f"{key}_predict_ms": _measure_mean_milliseconds(
            follower.predict, (row | {"after": None} for row in test_rows)
        ),
    }


def _generate_noisy_commands(count: int) -> Iterable[Row]:
    """Yield commands prefixed with a random word, so that almost every sentence is unique."""
    rng = Random(0)
    for row in worlds.commands("blocks", count):
        yield row | {"text": f"{worlds.to_invented_language(str(rng.randrange(2000)), 0)} {row['text']}"}


def run(quick: bool, workers: int | None) -> Report:
    size_divisor = 10 if quick else 1
    metrics = {
        "help_seconds": median(measure_command("--help")[0] for _ in range(5)),
        "demo_seconds": measure_command("demo")[0],
    }
    with TemporaryDirectory() as directory:
        path = Path(directory, "rows.jsonl")
        write(
            chain(worlds.experience("blocks", 1_000_000 // size_divisor), worlds.commands("blocks", 100)),
            path,
        )
        metrics["big_file_seconds"], metrics["big_file_gb"] = measure_command("follow", path)

    cases: list[tuple[str, str, dict[str, int]]] = [(world, world, {}) for world in worlds.WORLDS]
    for key, world, options in [*cases, ("thousand_cells", "tiles", {"size": 32})]:
        experience = list(worlds.experience(world, 5000 // size_divisor // (10 if options else 1), **options))
        start_time = time.perf_counter()
        follower = Follower().fit(experience)
        metrics[f"{key}_pre_learning_seconds"] = time.perf_counter() - start_time
        metrics |= _measure_latencies(key, follower, world, **options)
    long_history_follower = Follower().fit(
        chain(
            worlds.experience("blocks", 5000 // size_divisor),
            _generate_noisy_commands(10_000 // size_divisor),
        )
    )
    metrics |= _measure_latencies("long_history", long_history_follower, "blocks")
    notes = [
        f"big_file has {1_000_000 // size_divisor:,} transitions.",
        f"long_history has {10_000 // size_divisor:,} commands by one speaker.",
        f"Milliseconds are means over {TIMED_CALL_COUNT} calls of one row each.",
    ]
    return Report("follow-speed", metrics, notes)
