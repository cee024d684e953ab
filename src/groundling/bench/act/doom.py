"""Doom's hard mode from reward alone: trained in the simulator with its curriculum, evaluated in ViZDoom."""

from groundling import Agent
from groundling.reporting.report import Report

ENV_ID = "groundling/Doom-v0"
EPISODE_COUNT = 2000
SPLITS = {"multitask": "train", "zero_shot": "test", "new_instructions": "new"}


def extract_success_metrics(key: str, report: Report) -> dict[str, float]:
    return {f"{key}{suffix}": report[f"success{suffix}"] for suffix in ("", "_low", "_high", "_shuffled")}


def run(quick: bool, workers: int | None, minutes: float | None = None) -> Report:
    agent = Agent(minutes=minutes or (0.5 if quick else 10), workers=workers).fit(ENV_ID)
    metrics: dict[str, float] = {}
    for key, split in SPLITS.items():
        metrics |= extract_success_metrics(
            key, agent.evaluate(ENV_ID, {"split": split}, episodes=50 if quick else EPISODE_COUNT)
        )
    metrics |= {key: agent.summary[key] for key in ("steps", "seconds", "steps_per_second")}
    metrics |= {"published_multitask": 0.83, "published_zero_shot": 0.73}
    notes = [
        "One seed. The baseline, _shuffled, is the same policy told other episodes' missions.",
        "Unlike the paper: Freedoom's art, 80 x 32 frames, our network with spatial fusion in place of gated "
        "attention, PPO, and practice episodes of two objects.",
    ]
    return Report("doom", metrics, notes + agent.summary.notes)
