"""TALAR on the five-ball tabletop, end to end. The policy learns from reward."""

import time

import numpy as np

from groundling import Agent
from groundling.bench.act import talar_protocol
from groundling.reporting.report import Report

STEP_COUNT = 78_000  # with the steps that collect triples, the total is under 100,000
EPISODE_COUNT = 500
MANAGER_STEP_COUNT = 8_000


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    world = talar_protocol.load_tabletop_config()
    runs = []
    for seed in range(1 if quick else 2):
        agent = Agent(method="talar", steps=STEP_COUNT // (4 if quick else 1), seed=seed, workers=workers)
        agent.fit(world.env_id, world.train_arguments, triples=world.teacher)
        episodes = EPISODE_COUNT // (5 if quick else 1)
        test_report = agent.evaluate(world.env_id, world.test_arguments, episodes=episodes, control=seed == 0)
        train_report = agent.evaluate(world.env_id, world.train_arguments, episodes=episodes, control=False)
        runs.append(
            talar_protocol.extract_success_metrics("test_success", test_report)
            | {"train_success": train_report["success"]}
            | talar_protocol.extract_language_metrics(agent)
        )
    metrics = runs[0] | {key: float(np.mean([run_metrics[key] for run_metrics in runs])) for key in runs[-1]}
    metrics["test_success_worst_seed"] = min(run_metrics["test_success"] for run_metrics in runs)
    manager_steps = MANAGER_STEP_COUNT // (10 if quick else 1)
    metrics |= talar_protocol.evaluate_managers(
        agent, "groundling/TabletopChain-v0", 5, 100, steps=manager_steps
    )
    notes = [
        "The triples come from a scripted expert, whose steps are in total_steps. The paper's are not "
        "counted.",
        "Figures are means over seeds. test_success_shuffled, the trivial baseline, has the missions "
        "shuffled.",
        "chained_goals is the relations that hold, of six, after 100 pushes. An order stands for up to 5.",
    ]
    published = {"published_test_success": 0.79, "published_steps": 2_000_000}
    return Report(
        "tabletop",
        metrics | published | {"seconds": time.perf_counter() - start_time},
        notes,
        agent.report(test_report).sections,
    )
