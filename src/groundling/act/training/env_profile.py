"""Sampling of an environment with random actions, to infer its specs, value ranges, missions and horizon."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from groundling.act.envs.action_space import ActionSpec
from groundling.act.envs.factory import EnvFactory, take_step
from groundling.act.envs.observations import ObservationSpec, get_missions, infer_observation_specs
from groundling.act.networks.base import NetworkConfig
from groundling.act.training.fingerprints import compute_fingerprint
from groundling.errors import InputError
from groundling.runtime.progress import Deadline

RESET_COUNT = 100
EPISODE_COUNT = 4
MAX_EPISODE_STEPS = 200
OBSERVATION_STRIDE = 8


class EnvProfile(NamedTuple):
    observation_specs: Sequence[ObservationSpec]
    action_spec: ActionSpec
    observations: list[Any]
    missions: list[str]
    horizon: int  # the longest episode, up to `MAX_EPISODE_STEPS`
    fingerprint: bytes
    step_count: int


def check_mission(env_factory: EnvFactory, env: Any, mission_key: str) -> Any:
    """Return an initial observation. Raise if it has no string under `mission_key`."""
    with env_factory.wrap_user_errors():
        observation, _ = env.reset(seed=0)
    fields = observation.items() if isinstance(observation, Mapping) else ()
    if mission_key not in (text_keys := [name for name, value in fields if isinstance(value, str)]):
        remedy = (
            f"set mission={text_keys[0]!r} (--column mission={text_keys[0]})"
            if text_keys
            else "make it a dict that holds one"
        )
        raise InputError(
            f"{env_factory.name}: the observation has no sentence under {mission_key!r}; {remedy}"
        )
    return observation


def check_env_compatible(env_factory: EnvFactory, env: Any, network_config: NetworkConfig) -> None:
    """Raise if the observations or actions of `env` do not match `network_config`."""
    observation = check_mission(env_factory, env, network_config.mission_key)
    for spec in network_config.observation_specs:
        spec.encode_observations([observation])
    if ActionSpec.from_space(env.action_space) != network_config.action_spec:
        raise InputError(
            f"{env_factory.name}: the action space {env.action_space} differs from the one in training; "
            "fit a new agent"
        )


def profile_env(env_factory: EnvFactory, env: Any, mission_key: str, deadline: Deadline) -> EnvProfile:
    check_mission(env_factory, env, mission_key)
    with env_factory.wrap_user_errors():
        action_spec = ActionSpec.from_space(env.action_space)
        observations = []
        rewards = []
        horizon = 1
        env.action_space.seed(0)
        for seed in deadline.iter_until_expired(range(RESET_COUNT), min_count=2):
            observations.append(deepcopy(env.reset(seed=seed)[0]))
            for step_count in deadline.iter_until_expired(
                range(1, MAX_EPISODE_STEPS + 1) if seed < EPISODE_COUNT else (), min_count=1
            ):
                step = take_step(env, action_spec.to_env_action(env.action_space.sample()), env_factory.name)
                rewards.append(step.reward)
                horizon = max(horizon, step_count)
                if step_count % OBSERVATION_STRIDE == 1:
                    observations.append(deepcopy(step.observation))
                if step.terminated or step.truncated:
                    break
    specs = infer_observation_specs(env.observation_space, mission_key, observations)
    missions = get_missions(observations, mission_key)
    arrays = [spec.encode_observations(observations) for spec in specs]
    fingerprint = compute_fingerprint(env_factory.get_definition(env), missions, rewards, arrays)
    return EnvProfile(
        specs, action_spec, observations, sorted(set(missions)), horizon, fingerprint, len(rewards)
    )
