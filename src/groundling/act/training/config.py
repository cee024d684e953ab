"""The hyperparameters of one training run."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from groundling.act.training.objectives import ALGORITHMS
from groundling.act.training.source import TrainingSource
from groundling.errors import InputError

DEFAULT_STEPS = 500_000
# With few demonstrations, the default is this many passes over them, but at least `MIN_DEFAULT_STEPS`.
DEMONSTRATION_EPOCHS = 100
MIN_DEFAULT_STEPS = 30_000
TALAR_EPOCHS = 6  # a code-conditioned policy is small, so an epoch costs less than new environment steps
LONG_RUN_STEPS = 3_000_000
LONG_RUN_MINUTES = 5
PAPER_ENVS_PER_WORKER = 8
COMPACT_ENVS_PER_WORKER = 32
BATCHED_ENVS_PER_WORKER = 128


class TrainingConfig(NamedTuple):
    method: str
    worker_count: int
    envs_per_worker: int
    epochs: int
    horizon: int  # the longest sampled episode, in steps
    discount: float
    learning_rate: float
    seed: int
    max_steps: float  # this or `max_seconds` may be infinite
    max_seconds: float


def resolve_method(requested_method: str, has_teacher: bool, has_demos: bool) -> str:
    """Return a key of `ALGORITHMS`, after checking that it suits the available supervision."""
    default_method = "dagger" if has_teacher else "clone" if has_demos else "ppo"
    method = default_method if requested_method in ("auto", "talar") else requested_method
    is_imitation = ALGORITHMS[method].teacher_schedule is not None
    has_target_actions = has_teacher or has_demos
    if has_teacher and has_demos:
        raise InputError("teacher (--teacher) and demos (--demos) are mutually exclusive; pass only one")
    if has_target_actions and not is_imitation:
        raise InputError(f"method {method!r} would ignore the teacher or demos; choose clone or dagger")
    if method == "dagger" and not has_teacher:
        raise InputError(
            "method 'dagger' needs actions for the states that it visits; pass teacher (--teacher)"
        )
    if is_imitation and not has_target_actions:
        raise InputError(
            "method 'clone' needs actions to imitate; pass teacher (--teacher) or demos (--demos)"
        )
    return method


def build_training_config(
    settings: Mapping[str, Any], method: str, training_source: TrainingSource, horizon: int
) -> TrainingConfig:
    """Fill in the unset values of an Agent's `settings` with defaults that suit `training_source`."""
    steps = settings["steps"]
    minutes = settings["minutes"]
    is_compact = settings["network"] == "compact"
    envs_per_worker = COMPACT_ENVS_PER_WORKER if is_compact else PAPER_ENVS_PER_WORKER
    if is_compact and training_source.has_cheap_steps and method == "ppo":
        is_long = steps >= LONG_RUN_STEPS if steps else (minutes or 0) >= LONG_RUN_MINUTES
        # Larger batches have higher throughput, but need more steps.
        envs_per_worker = 2 * BATCHED_ENVS_PER_WORKER if is_long else BATCHED_ENVS_PER_WORKER
    env_count = settings["environments"] or 2 * envs_per_worker
    worker_count = min(env_count, max(2, env_count // envs_per_worker))
    default_epochs = TALAR_EPOCHS if settings["method"] == "talar" else 2
    default_steps = (
        math.inf
        if minutes
        else min(DEFAULT_STEPS, max(MIN_DEFAULT_STEPS, DEMONSTRATION_EPOCHS * training_source.step_count))
    )
    return TrainingConfig(
        method=method,
        worker_count=worker_count,
        envs_per_worker=math.ceil(env_count / worker_count),
        epochs=settings["epochs"]
        or (1 if training_source.has_cheap_steps or method == "a2c" else default_epochs),
        horizon=horizon,
        discount=settings["discount"] or 1 - 3 / max(horizon, 60),
        learning_rate=settings["learning_rate"] or (3e-3 if is_compact else 5e-4),
        seed=settings["seed"],
        max_steps=steps or default_steps,
        max_seconds=60 * (minutes or math.inf),
    )
