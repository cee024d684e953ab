"""The speed of translating, and of topographic similarity beside EGG's own, where that is installed."""

import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from groundling import Translator, topographic_similarity
from groundling.bench import process_timing
from groundling.reporting.report import Report

_COLOR_WORDS = ("red", "orange", "yellow", "green", "cyan", "blue", "purple", "pink")
_LARGE_TOPSIM_SCRIPT = """
import sys, groundling, numpy
with numpy.load(sys.argv[1]) as log:
    groundling.topographic_similarity(log["situation"], log["message"])
"""


def _time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def _generate_language(row_count: int) -> tuple[Any, Any]:
    """Generate five attributes, each encoded by two symbols, with a third of all symbols random."""
    rng = np.random.default_rng(0)
    meanings = rng.integers(10, size=(row_count, 5))
    noise = rng.integers(1, 21, (row_count, 10))
    return meanings, np.where(
        rng.random((row_count, 10)) < 1 / 3, noise, np.hstack([meanings + 1, meanings + 11])
    )


def _measure_large_topsim(row_count: int, directory: Path) -> dict[str, float]:
    meanings, messages = _generate_language(row_count)
    np.savez(directory / "large.npz", situation=meanings, message=messages)
    seconds, memory = process_timing.measure_python("-c", _LARGE_TOPSIM_SCRIPT, directory / "large.npz")
    return {"large_topsim_seconds": seconds, "large_topsim_gb": memory}


def _measure_topsim(row_count: int) -> dict[str, float]:
    meanings, messages = _generate_language(row_count)
    value, seconds = _time_call(lambda: topographic_similarity(meanings, messages))
    metrics = {"topsim": value, "topsim_seconds": seconds}
    if find_spec("egg"):
        compute_egg_topsim = import_module("egg.core.language_analysis").TopographicSimilarity.compute_topsim
        egg_value, egg_seconds = _time_call(lambda: compute_egg_topsim(meanings, messages.tolist()))
        metrics |= {
            "egg_topsim": egg_value,
            "egg_seconds": egg_seconds,
            "topsim_speedup": egg_seconds / seconds,
        }
    return metrics


def _measure_translation(row_count: int, directory: Path) -> dict[str, float]:
    rng = np.random.default_rng(0)
    hues = rng.random(row_count)
    projection = rng.normal(size=(2, 64))
    situations = np.column_stack([np.cos(2 * np.pi * hues), np.sin(2 * np.pi * hues)])
    messages = (np.tanh(situations @ projection) + rng.normal(0, 0.3, (row_count, 64))).astype("f")
    train_rows = [
        {"situation": situations[index], "message": messages[index]} for index in range(row_count // 10)
    ]
    train_rows += [
        {"situation": situations[-index], "text": _COLOR_WORDS[int(8 * hues[-index])]}
        for index in range(1, row_count // 50)
    ]
    translator, fit_seconds = _time_call(lambda: Translator().fit(train_rows))
    translator.save(directory / "model")
    np.savez(directory / "messages.npz", message=messages)
    rows, seconds = _time_call(lambda: translator.predict({"message": message} for message in messages))
    command_seconds, command_gb = process_timing.measure_command(
        "translate", directory / "messages.npz", "--model", directory / "model", "-o", directory / "out.jsonl"
    )
    return {
        "fit_seconds": fit_seconds,
        "translate_seconds": seconds,
        "translate_accuracy": float(
            np.mean([row["text"] == _COLOR_WORDS[int(8 * hue)] for row, hue in zip(rows, hues, strict=True)])
        ),
        "command_seconds": command_seconds,
        "command_gb": command_gb,
    }


def run(quick: bool, workers: int | None) -> Report:
    row_count = 500 if quick else 5000
    with TemporaryDirectory() as directory:
        metrics = _measure_large_topsim(20 * row_count, Path(directory)) | _measure_translation(
            20 * row_count, Path(directory)
        )
    metrics |= _measure_topsim(row_count)  # last, since a child process inherits this one's peak memory
    notes = [
        f"Topographic similarity is of {row_count:,} messages of ten symbols, and the large one of "
        f"{20 * row_count:,}.",
        f"{20 * row_count:,} vectors of 64 numbers are translated. The command also reads .npz and writes "
        "JSON Lines.",
    ]
    if "egg_seconds" not in metrics:
        notes.append("EGG is not installed, so it was not timed.")
    return Report("translate-speed", metrics, notes)
