"""Five methods in the household world, with 5%, 10% and all of the episodes annotated."""

import time
from functools import partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

from groundling import Segmenter
from groundling.bench.segment.household import ANNOTATED_FRACTION, NOTES, HouseholdExperiment, summarize_rate
from groundling.errors import import_optional
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map
from groundling.segment.policy.sl3 import DEFAULT_PRETRAINED

ANNOTATED_FRACTIONS = (0.05, ANNOTATED_FRACTION, 1.0)
QUICK_MINUTES = 1.0
# Undemonstrated goal types: ALFRED slices before it heats, and never combines two state changes.
NOVEL_GOALS = (
    "slice a heated apple",
    "put a clean, cold tomato on the counter",
    "put two heated mugs in the sink",
    "look at a washed plate under the lamp",
)


def _save_untrained_model(directory: str) -> str:
    """Save the default T5 and its tokenizer, with random weights, and return `directory`."""
    transformers = import_optional("transformers", "language")
    transformers.utils.logging.disable_progress_bar()
    transformers.set_seed(0)
    transformers.T5Model(transformers.T5Config.from_pretrained(DEFAULT_PRETRAINED)).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(DEFAULT_PRETRAINED).save_pretrained(directory)
    return directory


class TrialConfig(NamedTuple):
    method: str  # "lattice", "sl3", "flat", or "untrained" for sl3 without pretraining
    annotated_fraction: float
    only_annotated: bool = False


def _run_trial(
    experiment: HouseholdExperiment, minutes: float | None, trial: TrialConfig
) -> tuple[list[bool], float, list[str]]:
    """Return each task's success, the elapsed seconds, and the plans for `NOVEL_GOALS`."""
    start_time = time.perf_counter()
    plans = []
    if trial.method == "flat":
        create_policy = experiment.train_flat_policy()
    else:
        with TemporaryDirectory() as directory:
            segmenter = Segmenter(
                method="lattice" if trial.method == "lattice" else "sl3",
                pretrained=_save_untrained_model(directory)
                if trial.method == "untrained"
                else DEFAULT_PRETRAINED,
                minutes=minutes,
                workers=1,
            ).fit(
                row
                for row in experiment.build_rows(trial.annotated_fraction)
                if row["plan"] or not trial.only_annotated
            )
        create_policy = segmenter.policy
        for row in segmenter.predict([{"goal": goal} for goal in NOVEL_GOALS]):
            plans.append(f"{row['goal']!r}: {' | '.join(row['plan'] or ())}")
    return experiment.evaluate_policy(create_policy), time.perf_counter() - start_time, plans


def run(quick: bool, workers: int | None) -> Report:
    fractions = {
        f"{100 * fraction:.0f}": fraction
        for fraction in ([ANNOTATED_FRACTION] if quick else ANNOTATED_FRACTIONS)
    }
    trials = {f"sl3_{percent}": TrialConfig("sl3", fraction) for percent, fraction in fractions.items()}
    trials["sl3_not_pretrained_10"] = TrialConfig("untrained", ANNOTATED_FRACTION)
    trials |= {f"ours_{percent}": TrialConfig("lattice", fraction) for percent, fraction in fractions.items()}
    trials |= {"flat": TrialConfig("flat", 0), "without_language": TrialConfig("lattice", 0)}
    trials |= {
        f"annotated_only_{p}": TrialConfig("lattice", fraction, True)
        for p, fraction in fractions.items()
        if fraction < 1
    }
    run_trial = partial(
        _run_trial, HouseholdExperiment.load_default(quick, workers), QUICK_MINUTES if quick else None
    )
    metrics: dict[str, float] = {}
    notes = [*NOTES, "Each worker runs one method at a time."]
    for key, (outcomes, seconds, plans) in zip(
        trials, parallel_map(run_trial, trials, workers, "Methods"), strict=True
    ):
        metrics |= summarize_rate(key, outcomes) | {f"{key}_seconds": seconds}
        notes += [f"{key}, {plan}" for plan in plans if trials[key][1:] == (ANNOTATED_FRACTION, False)]
    return Report("household-methods", metrics, notes)
