"""BabyAI-GoToLocal as Minigrid ships it (Chevalier-Boisvert et al., 2019), with the defaults."""

from groundling import Agent
from groundling.bench.act.doom import extract_success_metrics
from groundling.reporting.report import Report

ENV_ID = "BabyAI-GoToLocal-v0"


def run(quick: bool, workers: int | None, minutes: float | None = None) -> Report:
    agent = Agent(minutes=minutes or (0.5 if quick else 10), workers=workers).fit(ENV_ID)
    metrics = extract_success_metrics("success", agent.evaluate(ENV_ID, episodes=50 if quick else 2000))
    metrics |= {key: agent.summary[key] for key in ("steps", "seconds", "steps_per_second")}
    notes = [
        "One seed. The baseline, success_shuffled, is the same policy told other episodes' missions.",
        "The published agent needs about a million episodes.",
    ]
    return Report("babyai", metrics | {"published_success": 0.99}, notes + agent.summary.notes)
