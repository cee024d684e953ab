"""The source of training steps: demonstrations, a batched environment, or instances of the environment."""

import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from groundling.act.envs.action_space import ActionSpec
from groundling.act.envs.demonstrations import Demonstrations, ReplayVectorEnv
from groundling.act.envs.factory import EnvFactory, SerialVectorEnv
from groundling.act.training.env_profile import EnvProfile
from groundling.act.training.fingerprints import compute_fingerprint
from groundling.core.batch import Batch, Teacher
from groundling.data.reading import Data


class TrainingSource(NamedTuple):
    create_vector_env: Callable[[int], Batch]  # takes the number of environments
    missions: list[str]  # a sample, which may lack some
    has_cheap_steps: bool  # collecting a new step costs less than reusing an old one
    step_count: float  # the available steps, which are finite only for demonstrations
    fingerprint: bytes  # part of the checkpoint key
    demonstrations: Demonstrations | None = None


def _create_vector_env(
    env_factory: EnvFactory, teacher_reference: Teacher | str | None, action_spec: ActionSpec, env_count: int
) -> Batch:
    # A `module:name` is resolved here, so that each worker imports it from the working directory.
    teacher = env_factory.resolve_teacher(teacher_reference)
    with closing(env_factory.make_env()) as env:
        return env_factory.make_batched_env(env, env_count, teacher) or SerialVectorEnv(
            env_factory, env_count, teacher, action_spec.to_env_action
        )


def build_training_source(
    env_factory: EnvFactory,
    env: Any,
    profile: EnvProfile,
    mission_key: str,
    teacher_reference: Teacher | str | None,
    demos: Data,
) -> TrainingSource:
    if demos is not None:
        demonstrations = Demonstrations.from_data(
            demos, profile.observation_specs, mission_key, profile.action_spec
        )
        demonstrations.check_pixel_scale(profile.observation_specs, profile.observations)
        fingerprint = profile.fingerprint + compute_fingerprint(demonstrations)
        return TrainingSource(
            partial(ReplayVectorEnv, demonstrations),
            demonstrations.missions,
            True,
            len(demonstrations.actions),
            fingerprint,
            demonstrations,
        )
    teacher = env_factory.resolve_teacher(teacher_reference)
    has_batched_env = env_factory.make_batched_env(env, 1, teacher) is not None
    with env_factory.wrap_user_errors("the teacher"):
        teacher_actions = [teacher(env, env.reset(seed=seed)[0]) for seed in range(10)] if teacher else []
    fingerprint = profile.fingerprint + compute_fingerprint(teacher, teacher_actions)
    return TrainingSource(
        partial(_create_vector_env, env_factory, teacher_reference, profile.action_spec),
        profile.missions,
        has_batched_env,
        math.inf,
        fingerprint,
    )
