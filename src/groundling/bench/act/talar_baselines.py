"""Learning curves of TALAR and its baselines, on training and test paraphrases in both worlds."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from groundling import Agent
from groundling.bench.act import talar_protocol
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.reporting.sections import LineChart, ScatterPlot, Section
from groundling.runtime.parallel import parallel_map
from groundling.worlds import kitchen, tabletop

BASELINES = ("one-hot", "frozen", "trained", "autoencoder")
STAGE_COUNT = 3


class ExperimentConfig(NamedTuple):
    codes: tuple[str, ...]
    expert_steps: int
    stage_steps: int
    episode_count: int
    max_episode_steps: int  # in evaluation


EXPERIMENT_CONFIGS = {
    "tabletop": ExperimentConfig(("pointer", "predicates", *BASELINES), 12_000, 8_192, 60, 50),
    "kitchen": ExperimentConfig(("predicates", *BASELINES), 12_000, 40_000, 18, 60),
}


def _collect_expert_episodes(name: str, world: talar_protocol.WorldConfig, steps: int) -> Iterator[list[Row]]:
    """Yield the expert's successful episodes as rows.

    In the kitchen, the recorded action is executed with added noise.
    """
    teacher = {"tabletop": tabletop, "kitchen": kitchen}[name].teacher
    env = gymnasium.make(world.env_id, **world.train_arguments)
    env.action_space.seed(0)
    for seed in range(steps):
        observation, info = env.reset(seed=seed)
        rows = list[Row]()
        for _ in range(EXPERIMENT_CONFIGS[name].max_episode_steps):
            action: Any = teacher(env, observation)
            rows.append({"episode": seed, "action": action, **info, **observation})
            action_noise = 0.3 * env.action_space.sample() if name == "kitchen" else 0
            observation, _, terminated, _, _ = env.step(action + action_noise)
            if terminated:
                yield [*rows, {"episode": seed, **observation}]
                break
        if (steps := steps - len(rows)) <= 0:
            return


def _compute_learning_curve(
    name: str,
    world: talar_protocol.WorldConfig,
    episodes: list[list[Row]],
    config: ExperimentConfig,
    code: str,
) -> tuple[list[list[float]], Section]:
    """Return the success on each split after each stage, and the t-SNE plot of the sentences' codes."""
    triples = [
        {"before": row, "after": rows[-1], "text": row["mission"], "goal": row["goal"]}
        for rows in episodes
        for row in rows[:-1]
    ]
    demos = [row for rows in episodes for row in rows] if name == "kitchen" else None
    agent = Agent(method="talar", code=code, steps=config.stage_steps, workers=1)
    rates = []
    for stage in range(STAGE_COUNT):
        agent.teach(world.env_id, world.train_arguments, demos=demos, triples=None if stage else triples)
        splits = (
            arguments | {"max_episode_steps": config.max_episode_steps}
            for arguments in (world.train_arguments, world.test_arguments)
        )
        rates.append(
            [
                agent.evaluate(world.env_id, arguments, episodes=config.episode_count, control=False)[
                    "success"
                ]
                for arguments in splits
            ]
        )
    return rates, next(section for section in agent.report().sections if isinstance(section, ScatterPlot))


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    metrics = dict[str, float]()
    sections = list[Section]()
    for name, config in EXPERIMENT_CONFIGS.items():
        if quick:
            config = config._replace(
                codes=config.codes[:2], expert_steps=1000, stage_steps=1000, episode_count=6
            )
        world = (
            talar_protocol.load_tabletop_config()
            if name == "tabletop"
            else talar_protocol.load_kitchen_config()
        )
        compute_curve = partial(
            _compute_learning_curve,
            name,
            world,
            [*_collect_expert_episodes(name, world, config.expert_steps)],
            config,
        )
        results = parallel_map(
            compute_curve, {f"the code {code}": code for code in config.codes}, workers, name.title()
        )
        steps = [config.stage_steps * (stage + 1) for stage in range(STAGE_COUNT)]
        for split_index, split in enumerate(("train", "test")):
            lines = {
                code: [stage_rates[split_index] for stage_rates in rates]
                for code, (rates, _) in zip(config.codes, results, strict=True)
            }
            metrics |= {
                f"{name}_{code}_{split}".replace("-", "_"): rates[-1] for code, rates in lines.items()
            }
            caption = (
                f"{config.episode_count} episodes a point, after {config.expert_steps:,} steps of the expert."
            )
            sections.append(
                LineChart(f"{name.title()}: {split} wordings", caption, "steps of learning", steps, {**lines})
            )
        sections += [
            scatter._replace(title=f"{name.title()}: {scatter.title.lower()}") for _, scatter in results
        ]
    notes = [
        "Every code has the same triples, network and seed. Tabletop policies learn from reward.",
        "Kitchen policies are cloned from the recorded steps, over and over, and have 60 steps for a goal.",
        "--report draws the curves, and the t-SNE of each code.",
    ]
    return Report("talar-baselines", metrics | {"seconds": time.perf_counter() - start_time}, notes, sections)
