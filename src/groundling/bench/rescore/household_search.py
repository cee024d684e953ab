"""Search unseen rooms for objects in closed containers, in order of probability or of distance."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from groundling import ask_prior
from groundling.bench.datasets.alfred import build_tasks, load_trajectories
from groundling.data.prior_table import ProbabilityTable, build_probability_table
from groundling.reporting.report import Report
from groundling.runtime.progress import track_progress
from groundling.worlds.household.env import HouseholdEnv
from groundling.worlds.household.house import OPENABLE, House, Task
from groundling.worlds.household.navigator import Navigator

CONTAINERS = sorted(OPENABLE - {"Laptop", "Box"})


class _StepCountingEnv(HouseholdEnv):
    action_count = 0

    def step(self, action: str) -> Any:
        self.action_count += 1
        return super().step(action)


def _find_hidden_objects(task: Task) -> list[tuple[str, str]]:
    """Return each object type with no visible instance, paired with a container type that holds one."""
    house = House(task)
    exposed_types = {
        object_type for index, object_type in enumerate(house.object_types) if house.is_exposed(index)
    }
    return sorted(
        {
            object_type: house.object_types[house.list_ancestors(index)[-1]]
            for index, object_type in enumerate(house.object_types)
            if object_type not in exposed_types
        }.items()
    )


def _count_search_steps(
    searches: Sequence[tuple[Task, str]], get_probability: Callable[[str, str], float] | None
) -> Any:
    """Count the actions of each search, from the end of the initial scan until the object is reached."""
    counts = []
    for task, object_type in track_progress(searches, "Searches"):
        navigator = Navigator(env := _StepCountingEnv([task]), get_probability)
        navigator.reset(seed=0)
        env.action_count = 0
        navigator.step(f"GoTo {object_type}")
        counts.append(env.action_count)
    return np.array(counts)


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    train_tasks, test_tasks = (
        build_tasks(load_trajectories(split, workers)) for split in ("valid_seen", "valid_unseen")
    )
    searches = [(task, object_type) for task in test_tasks for object_type, _ in _find_hidden_objects(task)]
    searches = searches[:: 10 if quick else 2]
    object_types = sorted({object_type for _, object_type in searches})
    container_names, object_names = (
        [re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type_name).lower() for type_name in type_names]
        for type_names in (CONTAINERS, object_types)
    )
    table = build_probability_table(ask_prior(container_names, object_names), container_names, object_names)
    counts = np.ones((len(container_names), len(object_types)))
    for object_type, container in (pair for task in train_tasks for pair in _find_hidden_objects(task)):
        if object_type in object_types and container in CONTAINERS:
            counts[CONTAINERS.index(container), object_types.index(object_type)] += 1

    def count_steps(probabilities: ProbabilityTable) -> Any:
        probability_by_pair = {
            (object_type, container): probabilities[row, column]
            for row, container in enumerate(CONTAINERS)
            for column, object_type in enumerate(object_types)
        }
        return _count_search_steps(
            searches,
            lambda object_type, container: probability_by_pair.get(
                (object_type, container), probabilities.min()
            ),
        )

    baseline_steps = _count_search_steps(searches, None)
    prior_steps = count_steps(table)
    samples = np.random.default_rng(0).integers(len(prior_steps), size=(2000, len(prior_steps)))
    low, high = np.quantile(1 - prior_steps[samples].sum(1) / baseline_steps[samples].sum(1), [0.025, 0.975])
    metrics = {
        "steps_saved": 1 - prior_steps.sum() / baseline_steps.sum(),
        "steps_saved_low": low,
        "steps_saved_high": high,
        "steps_saved_uniform": 1 - count_steps(np.ones_like(table)).sum() / baseline_steps.sum(),
        "steps_saved_counts": 1 - count_steps(counts).sum() / baseline_steps.sum(),
        "steps_saved_chaining": 1 - count_steps((table == table.max(0)) + 1e-3).sum() / baseline_steps.sum(),
        "steps": prior_steps.mean(),
        "steps_nearest_first": baseline_steps.mean(),
        "seconds": time.perf_counter() - start_time,
    }
    notes = [
        "Each search is for a kind of thing that is shut in a container, in a room of ALFRED's valid_unseen."
    ]
    return Report(
        "household-search",
        {key: float(value) for key, value in metrics.items()} | {"searches": len(prior_steps)},
        notes,
    )
