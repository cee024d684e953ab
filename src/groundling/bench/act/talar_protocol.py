"""Shared code of the TALAR benchmarks: the sentences of Pang et al. (2023), and high-level policies."""

import json
from typing import Any, NamedTuple

from groundling import Agent
from groundling.act.reporting import EvaluationReport
from groundling.data.downloads import require_local_directory

DATA_SOURCE = "the lists in github.com/lafmdp/TALAR, as JSON"
_GOAL_ALIASES = {"cabinet": "slide cabinet", "switch": "light switch"}


class WorldConfig(NamedTuple):
    env_id: str
    train_arguments: dict[str, Any]
    test_arguments: dict[str, Any]
    teacher: str


def _load_published_sentences(name: str) -> Any:
    directory = require_local_directory("talar-instructions", DATA_SOURCE, [f"talar/{name}.json"])
    return json.loads((directory / f"talar/{name}.json").read_bytes())


def load_tabletop_config() -> WorldConfig:
    train, test = (
        {"patterns": _load_published_sentences("clevr_robot")[f"{split}_templates"]}
        for split in ("train", "test")
    )
    return WorldConfig("groundling/Tabletop-v0", train, test, "groundling.worlds.tabletop:teacher")


def load_kitchen_config() -> WorldConfig:
    train, test = (
        {
            "sentences": {
                _GOAL_ALIASES.get(goal, goal): sentences_by_split[split]
                for goal, sentences_by_split in _load_published_sentences("kitchen").items()
            }
        }
        for split in ("train", "test")
    )
    return WorldConfig("groundling/Kitchen-v0", train, test, "groundling.worlds.kitchen:teacher")


def extract_success_metrics(key: str, report: EvaluationReport) -> dict[str, float]:
    return {
        key + name.removeprefix("success"): value
        for name, value in report.metrics.items()
        if name.startswith("success")
    }


def extract_language_metrics(agent: Agent) -> dict[str, float]:
    summary = agent.summary
    keys = ("goals", "sentences", "codes", "collisions", "steps_for_triples")
    return {key: summary[key] for key in keys} | {
        "total_steps": summary["steps"] + summary["steps_for_triples"]
    }


def evaluate_managers(
    low_level_agent: Agent, env: str, timeout_steps: int, episodes: int, **settings: Any
) -> dict[str, float]:
    """Train high-level policies over codes and over sentences, and return their mean episode rewards."""
    metrics = {}
    for picks, key in (("codes", "chained_goals"), ("sentences", "chained_goals_by_sentences")):
        make_env = low_level_agent.manager(env, picks=picks, patience=timeout_steps)
        manager = Agent(workers=low_level_agent.workers, **settings).fit(make_env)
        metrics[key] = manager.evaluate(make_env, episodes=episodes, control=False)["reward"]
    return metrics | {"chained_decisions": manager.summary["steps"]}
