"""Resolving, creating and stepping the user's environment."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.core.batch import Batch, Observations, Outcome, Teacher
from groundling.data.schema import truncate_repr
from groundling.errors import InputError, create_unknown_name_error, import_optional
from groundling.runtime.user_imports import REFERENCE_PATTERN, import_user_module, import_user_object

# Ids with these prefixes need no `module:`. Each maps to (the registering module, the extra to install).
_ENV_ID_PREFIXES = {
    "BabyAI-": ("minigrid", "babyai"),
    "MiniGrid-": ("minigrid", "babyai"),
    "groundling/Doom": ("groundling.worlds.doom", "doom"),
    "groundling/Kitchen": ("groundling.worlds.kitchen", "robots"),
    "groundling/Tabletop": ("groundling.worlds.tabletop", "robots"),
    "groundling/": ("groundling.worlds.errands", ""),
}
_PASSIVE_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker")
# The keys of `info` that flag success, in order of precedence.
SUCCESS_KEYS = ("is_success", "success", "task_success", "succeeded", "goal_achieved", "solved")
TRAINING_SEED_LIMIT = 2**30  # training seeds are in [0, limit), and evaluation seeds in [limit, 2 * limit)


@dataclass(frozen=True)
class EnvFactory:
    """Creates instances of an environment.

    `target` is a Gymnasium id, `module:Id`, a function that creates an environment or its `module:name`,
    or an instance to copy.
    """

    target: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)
    working_directory: Path = field(default_factory=Path.cwd)
    spec: Any = None  # the EnvSpec of an id registered in this process, which a worker's registry lacks

    @staticmethod
    def from_target(target: Any, arguments: Mapping[str, Any] | None) -> EnvFactory:
        import gymnasium

        spec: Any = gymnasium.registry.get(target) if isinstance(target, str) else None
        if spec and str(spec.entry_point).startswith("__main__:"):
            spec = replace(spec, entry_point=gymnasium.envs.registration.load_env_creator(spec.entry_point))
        return EnvFactory(target, arguments or {}, spec=spec)

    @property
    def name(self) -> str:
        if isinstance(self.target, str):
            return self.target
        return getattr(self.target, "__name__", None) or _get_env_name(self.target)

    @contextmanager
    def wrap_user_errors(self, component: str = "the environment") -> Iterator[None]:
        """Convert an exception in user code to a one-line `InputError` with its file and line number."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"{self.name}: {component} failed at {Path(frame.filename).name}, line {frame.lineno}, with "
                f"{type(error).__name__}: {' '.join(str(error).split())[:300]}; fix the error, and run again"
            ) from error

    def make_env(self, render: bool = False) -> Any:
        """Create an instance. With `render`, a registered environment renders to arrays if it can."""
        import gymnasium

        with self.wrap_user_errors():
            maker = self._resolve_maker()
            if isinstance(maker, gymnasium.envs.registration.EnvSpec):
                env = gymnasium.make(maker, disable_env_checker=True, **self.arguments)
                if render and "rgb_array" in env.metadata.get("render_modes", ()):
                    env.close()
                    arguments: Any = {**self.arguments, "render_mode": "rgb_array"}
                    env = gymnasium.make(maker, disable_env_checker=True, **arguments)
            elif callable(maker):
                env = maker(**self.arguments)
            elif not isinstance(maker, gymnasium.Env):
                env = maker
            elif self.arguments:
                raise InputError(
                    f"{self.name}: an environment instance takes no arguments; give its id instead"
                )
            else:
                env = deepcopy(maker)
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"{self.name}: expected an environment, got {truncate_repr(env, 40)}; "
                "give the id of one Gymnasium environment, or a function that makes one"
            )
        return env

    def _resolve_maker(self) -> Any:
        if self.spec or not isinstance(self.target, str):
            return self.spec or self.target
        registry = import_module("gymnasium").registry
        module, _, name = self.target.rpartition(":")
        if module:
            import_user_module(module, self.target, self.working_directory)
        elif matched_prefix := next((prefix for prefix in _ENV_ID_PREFIXES if name.startswith(prefix)), None):
            import_optional(*_ENV_ID_PREFIXES[matched_prefix])
        if name in registry:
            return registry[name]
        if REFERENCE_PATTERN.fullmatch(self.target):
            return import_user_object(self.target, self.working_directory)
        error = create_unknown_name_error("environment", name, registry)
        if "did you mean" in str(error):
            raise error
        raise InputError(
            f"there is no environment {name!r}; write module:Id, with the module that registers it"
        )

    def get_definition(self, env: Any) -> list[Any]:
        """Return the maker, arguments, registration and classes of `env`, which came from `make_env`."""
        classes = [type(env)]
        while env is not env.unwrapped:
            env = env.env
            classes.append(type(env))
        return [self._resolve_maker(), sorted(self.arguments.items()), env.spec, classes]

    def resolve_teacher(self, teacher: Teacher | str | None) -> Teacher | None:
        function = (
            import_user_object(teacher, self.working_directory) if isinstance(teacher, str) else teacher
        )
        if function is not None and not callable(function):
            raise InputError(f"{teacher}: teacher is not callable; give a function of (env, observation)")
        return function

    def make_batched_env(self, env: Any, env_count: int, teacher: Teacher | None) -> Batch | None:
        """Return the result of the `batched_env` method of `env`, or None if it has none.

        A batched implementation ignores wrappers, so it is used only if `env` has none but passive ones.
        """
        while type(env).__name__ in _PASSIVE_WRAPPERS:
            env = env.env
        twin_method = vars(type(env)).get("twin")  # not inherited, since a subclass may change the dynamics
        batched_env: Batch | None = twin_method(env, env_count, teacher) if twin_method else None
        return batched_env


def _get_env_name(env: Any) -> str:
    return str(getattr(getattr(env, "spec", None), "id", type(env).__name__))


class StepResult(NamedTuple):
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    succeeded: bool  # at this step, whether or not the episode ends


def read_success_flag(info: Mapping[str, Any]) -> bool | None:
    """Return None if `info` has no flag. Partial credit below 1 is failure, and an array must be all true."""
    for key in SUCCESS_KEYS:
        if (flag := info.get(key)) is not None:
            values = np.asarray(flag)
            if values.dtype.kind not in "buif" or not values.size:
                raise InputError(
                    f"info[{key!r}] must be a Boolean or a number, got {truncate_repr(flag, 40)}"
                )
            return bool((values >= 1).all())
    return None


def take_step(env: Any, action: Any, env_name: str) -> StepResult:
    """A step succeeds if its `info` says so or, without a flag, if it terminates with a positive reward."""
    observation, reward, terminated, truncated, info = env.step(action)
    if not math.isfinite(reward):
        raise InputError(f"{env_name}: a step gave the reward {reward}; make every reward a finite number")
    if (succeeded := read_success_flag(info)) is None:
        succeeded = terminated and reward > 0
    return StepResult(
        observation, float(reward), bool(terminated), bool(truncated and not terminated), bool(succeeded)
    )


class SerialVectorEnv:
    """A `Batch` that steps `env_count` instances of any environment in sequence."""

    def __init__(
        self,
        env_factory: EnvFactory,
        env_count: int,
        teacher: Teacher | None,
        to_env_action: Callable[[Any], Any],
    ) -> None:
        self._env_factory = env_factory
        self._env_count = env_count
        self._teacher = teacher
        self._to_env_action = to_env_action
        self._envs: list[Any] = []

    def reset(self, seed: int) -> Observations:
        while len(self._envs) < self._env_count:
            self._envs.append(self._env_factory.make_env())
        seeds = np.random.default_rng(seed).integers(TRAINING_SEED_LIMIT, size=self._env_count).tolist()
        self._observations = [
            env.reset(seed=env_seed)[0] for env, env_seed in zip(self._envs, seeds, strict=True)
        ]
        return self._observations

    def step(self, actions: NDArray[Any]) -> Outcome:
        name = self._env_factory.name
        steps = [
            take_step(env, self._to_env_action(action), name)
            for env, action in zip(self._envs, actions, strict=True)
        ]
        final_observations = [deepcopy(step.observation) for step in steps if step.truncated]
        self._observations = [
            env.reset()[0] if step.terminated or step.truncated else step.observation
            for env, step in zip(self._envs, steps, strict=True)
        ]
        rewards, terminated, truncated, succeeded = map(np.array, [*zip(*steps, strict=True)][1:])
        return Outcome(
            self._observations,
            rewards,
            terminated,
            truncated,
            succeeded,
            terminated | truncated,
            final_observations,
        )

    def advice(self) -> NDArray[Any]:
        assert self._teacher
        with self._env_factory.wrap_user_errors("the teacher"):
            return np.array([*map(self._teacher, self._envs, self._observations, strict=True)])

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()
