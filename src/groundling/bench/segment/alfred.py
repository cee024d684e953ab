"""Segmentation of ALFRED's demonstrations into subgoals, from untimed instructions for a tenth of them."""

import time
from itertools import pairwise
from statistics import fmean

from groundling import Segmenter
from groundling.bench.datasets.alfred import (
    Trajectory,
    load_trajectories,
    parse_object_id,
    sample_annotated_indices,
)
from groundling.core.metrics import summarize_mean
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.segment.metrics import split_evenly

ANNOTATED_FRACTION = 0.1
SEED_COUNT = 3


def build_episode_row(index: int, trajectory: Trajectory, with_plan: bool) -> Row:
    """Return a row with the goal and the low-level actions, whose targets are object types."""
    goal, plan = (trajectory.plans or [(trajectory.annotations[0][0], [])])[0]
    actions = [
        f"{verb} {parse_object_id(target)[0]}" if target else verb for verb, target in trajectory.actions
    ]
    return {"episode": index, "goal": goal, "actions": actions, "plan": plan if with_plan else None}


def find_rule_based_boundaries(trajectory: Trajectory) -> list[int]:
    """Return the steps at which navigation changes to interaction or back, with the start and the end."""
    is_interaction = [None, *(bool(target) for _, target in trajectory.actions), None]
    return [step for step, (before, after) in enumerate(pairwise(is_interaction)) if before != after]


def run(quick: bool, workers: int | None) -> Report:
    train_trajectories = load_trajectories("train", workers, 4 if quick else 1)
    tests = load_trajectories("valid_unseen", workers)
    test_rows = [build_episode_row(index, test, False) for index, test in enumerate(tests)]
    start_time = time.perf_counter()
    exact_matches = []
    for seed in range(1 if quick else SEED_COUNT):
        annotated_indices = sample_annotated_indices(len(train_trajectories), ANNOTATED_FRACTION, seed)
        rows = [
            build_episode_row(index, trajectory, index in annotated_indices)
            for index, trajectory in enumerate(train_trajectories)
        ]
        predictions = Segmenter(seed=seed, workers=workers).fit(rows).predict(test_rows)
        exact_matches.append(
            [
                [0, *(end for _, end, _ in r["spans"])] == t.boundaries
                for r, t in zip(predictions, tests, strict=True)
            ]
        )
    seconds = (time.perf_counter() - start_time) / len(exact_matches)
    baseline_spans = (split_evenly(range(len(test.boundaries) - 1), len(test.actions)) for test in tests)
    metrics = summarize_mean("exact_parses", [*map(fmean, zip(*exact_matches, strict=True))]) | {
        "hand_rule_exact_parses": fmean(
            find_rule_based_boundaries(test) == test.boundaries for test in tests
        ),
        "baseline_exact_parses": fmean(
            [0, *(end for _, end, _ in spans)] == test.boundaries
            for spans, test in zip(baseline_spans, tests, strict=True)
        ),
        "seconds": seconds,
    }
    notes = [
        f"{ANNOTATED_FRACTION:.0%} of the training episodes have one annotator's instructions, "
        "with no times.",
        f"The {len(tests)} valid_unseen episodes have none, and are not learned from.",
        "The interval is 95%, over those episodes.",
        "The baseline cuts equal lengths, and is told how many. The paper reports no such figure.",
        "The time is for one seed, without reading the files.",
    ]
    return Report("alfred", metrics, notes)
