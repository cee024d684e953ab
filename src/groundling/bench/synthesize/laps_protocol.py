"""The protocol of LAPS: learn from the training tasks, and then solve the test tasks."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from groundling import Synthesizer
from groundling.core.metrics import compute_wilson_interval
from groundling.data.schema import Row
from groundling.reporting.report import Report

QUICK_MINUTES = 0.2
QUICK_STRIDE = 10


class LapsProtocol(NamedTuple):
    domain: str
    load_rows: Callable[[str, str], list[Row]]  # by split and language
    published_results: Mapping[str, Mapping[str, float]]  # by language and system
    train_minutes: float
    test_minutes: float
    notes: list[str]


def _evaluate_configuration(
    protocol: LapsProtocol, key: str, language: str, quick: bool, **settings: Any
) -> dict[str, float]:
    train, test = (
        protocol.load_rows(split, language)[:: QUICK_STRIDE if quick else 1] for split in ("train", "test")
    )
    start_time = time.perf_counter()
    synthesizer = Synthesizer(
        domain=protocol.domain, minutes=QUICK_MINUTES if quick else protocol.train_minutes, **settings
    )
    synthesizer.fit(train)
    synthesizer.minutes = QUICK_MINUTES if quick else protocol.test_minutes
    report = synthesizer.evaluate(test)
    metrics = {key: report["solved"]}
    if key == language:
        metrics[f"{key}_low"], metrics[f"{key}_high"] = compute_wilson_interval(
            round(report["solved"] * len(test)), len(test)
        )
    if "accuracy" in report.metrics:
        metrics |= {f"{key}_held_out": report["accuracy"], "baseline_held_out": report["baseline"]}
    return metrics | {
        "seen_in_training": report["seen_in_training"],
        f"{key}_seconds": time.perf_counter() - start_time,
    }


def run_protocol(protocol: LapsProtocol, quick: bool, workers: int | None) -> Report:
    runs: dict[str, tuple[str, dict[str, Any]]] = {
        language: (language, {}) for language in protocol.published_results
    }
    if not quick:
        runs |= {
            f"{language}_without_library": (language, {"without": ["library"]})
            for language in protocol.published_results
        }
        runs |= {
            "without_language": ("synthetic", {"without": ["language"]}),
            "laps": ("synthetic", {"method": "laps"}),
        }
    # Compile the kernels first. That happens once per installation, so it is not timed.
    Synthesizer(domain=protocol.domain, effort=0.01).fit(protocol.load_rows("train", "synthetic")[:1])
    metrics: dict[str, float] = {}
    for key, (language, settings) in runs.items():
        metrics |= _evaluate_configuration(protocol, key, language, quick, workers=workers, **settings)
    for language, systems in protocol.published_results.items():
        metrics |= {
            f"published_{language}_{system}": solved_fraction for system, solved_fraction in systems.items()
        }
    notes = [
        f"Each run has at most {protocol.train_minutes:g} minutes to learn, "
        f"and {protocol.test_minutes:g} to solve the test tasks.",
        "Figures are shares of the test tasks, from one seed. Intervals are 95%, over tasks.",
        "A held_out figure is for a last example that the search never saw.",
        "The run called laps is our version of the published search, in the same time.",
        *protocol.notes,
    ]
    if quick:
        notes.append(f"A quick run takes one task in {QUICK_STRIDE}, and little time.")
    return Report(protocol.domain, metrics, notes)
