"""The paper's results table on a small budget: every combination of fusion, method and difficulty."""

import time
from itertools import product

from groundling import Agent
from groundling.bench.act.doom import ENV_ID
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map

STEP_COUNT = 300_000
EPISODE_COUNT = 300
DIFFICULTIES = ("easy", "medium", "hard")
METHODS = ("clone", "dagger", "ppo")
FUSIONS = ("concat", "gated", "spatial")
# Multitask and zero-shot success, for each difficulty. The paper's reinforcement learning is A3C.
PUBLISHED_RESULTS = {
    ("clone", "concat"): (0.86, 0.71, 0.23, 0.15, 0.20, 0.15),
    ("clone", "gated"): (0.97, 0.81, 0.30, 0.23, 0.36, 0.29),
    ("dagger", "concat"): (0.92, 0.73, 0.45, 0.23, 0.19, 0.13),
    ("dagger", "gated"): (0.94, 0.85, 0.55, 0.40, 0.29, 0.30),
    ("ppo", "concat"): (1.00, 0.80, 0.80, 0.54, 0.24, 0.12),
    ("ppo", "gated"): (1.00, 0.81, 0.89, 0.75, 0.83, 0.73),
}
SPLITS = {"multitask": "train", "zero_shot": "test"}


def _evaluate_configuration(task: tuple[str, str, str, int, int]) -> list[float]:
    method, fusion, difficulty, steps, episodes = task
    agent = Agent(method=method, fusion=fusion, steps=steps, workers=1)
    agent.fit(
        ENV_ID,
        {"difficulty": difficulty},
        teacher=None if method == "ppo" else "groundling.worlds.doom:teacher",
    )
    split_arguments = ({"difficulty": difficulty, "split": split} for split in SPLITS.values())
    return [
        agent.evaluate(ENV_ID, arguments, episodes=episodes, control=False)["success"]
        for arguments in split_arguments
    ]


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    budget = (5000, 10) if quick else (STEP_COUNT, EPISODE_COUNT)
    configurations = product(METHODS, FUSIONS, DIFFICULTIES[: 1 if quick else None])
    tasks = {"_".join(configuration): (*configuration, *budget) for configuration in configurations}
    metrics = {
        f"{name}_{split}": success
        for name, success_rates in zip(
            tasks, parallel_map(_evaluate_configuration, tasks, workers, "Agents"), strict=True
        )
        for split, success in zip(SPLITS, success_rates, strict=True)
    }
    for row, rates in PUBLISHED_RESULTS.items():
        for column, rate in zip(product(DIFFICULTIES, SPLITS), rates, strict=True):
            metrics["_".join(["published", *row, *column])] = rate
    notes = [
        f"Each agent has one seed, {budget[0]:,} steps in the twin and {budget[1]} episodes a split in the "
        "real engine.",
        "All use the compact network. PPO has the curriculum, and stands where the paper has A3C.",
    ]
    return Report("doom-table", metrics | {"seconds": time.perf_counter() - start_time}, notes)
