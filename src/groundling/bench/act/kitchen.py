"""TALAR in FrankaKitchen, end to end. The policy imitates a scripted expert, by DAgger."""

import time

from groundling import Agent
from groundling.bench.act import talar_protocol
from groundling.reporting.report import Report

STEP_COUNT = 32_000
EPISODE_COUNT = 180
MANAGER_STEP_COUNT = 1_000
GOAL_TIMEOUT_STEPS = 60  # the expert nearly always reaches a goal within this


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    world = talar_protocol.load_kitchen_config()
    budget_divisor = 4 if quick else 1
    agent = Agent(method="talar", steps=STEP_COUNT // budget_divisor, workers=workers)
    agent.fit(world.env_id, world.train_arguments, teacher=world.teacher)
    test_report = agent.evaluate(
        world.env_id, world.test_arguments, episodes=EPISODE_COUNT // budget_divisor, control=False
    )
    train_report = agent.evaluate(
        world.env_id, world.train_arguments, episodes=EPISODE_COUNT // budget_divisor // 3, control=False
    )
    metrics = (
        talar_protocol.extract_success_metrics("test_success", test_report)
        | {"train_success": train_report["success"]}
        | talar_protocol.extract_language_metrics(agent)
    )
    metrics |= talar_protocol.evaluate_managers(
        agent,
        "groundling/KitchenChain-v0",
        GOAL_TIMEOUT_STEPS,
        20 // budget_divisor,
        steps=MANAGER_STEP_COUNT // budget_divisor,
    )
    published = {
        "published_test_success": 0.9,
        "published_steps": 4_000_000,
        "published_chained_goals": 4.0,
        "published_chained_goals_by_sentences": 3.3,
    }
    notes = [
        "The expert knows each handle, plays for the triples, and labels all the later steps in total_steps.",
        "The paper learns from reward, in the older kitchen, with ten times the sensor noise.",
        "A chain has 280 steps, as published. "
        f"An order stands until a goal is met or {GOAL_TIMEOUT_STEPS} pass, not for 10.",
        "The baseline is not played: it is what always doing one chore, without fail, would score.",
    ]
    metrics |= published | {"baseline": 1 / metrics["goals"], "seconds": time.perf_counter() - start_time}
    return Report("kitchen", metrics, notes, agent.report(test_report).sections)
