"""Policy evaluation. Each episode has its own seed, so results do not depend on the worker count."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import batched, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.act.envs.factory import TRAINING_SEED_LIMIT, EnvFactory, StepResult, take_step
from groundling.act.envs.observations import get_missions
from groundling.act.networks.base import PolicyNetwork
from groundling.act.policy import Policy
from groundling.errors import InputError
from groundling.nn.seeding import limit_torch_threads
from groundling.runtime.parallel import parallel_map

MIN_EPISODES_PER_ENV = 20  # with fewer, creating another environment costs more than it saves
MAX_EPISODE_STEPS = 10_000
EPISODES_PER_TASK = 250
MAX_CONTROL_EPISODES = 500
MAX_CLIP_FRAMES = 80


class EpisodeRequest(NamedTuple):
    seed: int
    mission_override: str | None = None  # replaces the mission in the policy's observations


class EpisodeResult(NamedTuple):
    seed: int
    mission: str
    succeeded: bool  # at any step
    succeeded_at_end: bool
    reward: float
    steps: int


def _convert_to_bytes(frames: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Rescale the range of the whole clip, extended to include 0, to uint8, unless it is uint8 already."""
    if all(frame.dtype == np.uint8 for frame in frames):
        return frames
    low = min(0.0, *(float(frame.min()) for frame in frames))
    span = max(float(frame.max()) for frame in frames) - low
    return [np.rint((frame - low) / (span or 1) * 255).astype(np.uint8) for frame in frames]


@dataclass(frozen=True)
class PolicyEvaluator:
    """Runs episodes with the same `Policy` that `Agent.policy` returns."""

    env_factory: EnvFactory
    network: PolicyNetwork
    sample: bool
    max_env_count: int  # environment instances that may be open at once

    def evaluate_policy(
        self, episode_count: int, control: bool, seed: int, workers: int | None
    ) -> tuple[list[EpisodeResult], list[EpisodeResult]]:
        """Return the results of `episode_count` episodes, and those of the control episodes.

        With `control`, up to `MAX_CONTROL_EPISODES` episodes are repeated with their missions shuffled.
        """
        rng = np.random.default_rng(seed)
        workers = workers if episode_count > 8 * EPISODES_PER_TASK else 1
        seeds = TRAINING_SEED_LIMIT + rng.choice(TRAINING_SEED_LIMIT, episode_count, replace=False)
        episodes = self._run_episodes_in_parallel([*map(EpisodeRequest, seeds.tolist())], workers, "Scoring")
        control_episodes = episodes[:MAX_CONTROL_EPISODES] if control else []
        permutation = rng.permutation(len(control_episodes))
        shuffled_requests = [
            EpisodeRequest(episode.seed, control_episodes[index].mission)
            for episode, index in zip(control_episodes, permutation, strict=True)
        ]
        return episodes, self._run_episodes_in_parallel(
            shuffled_requests, workers, "Scoring shuffled missions"
        )

    def record_clips(self, episodes: Sequence[EpisodeResult]) -> dict[EpisodeResult, list[NDArray[Any]]]:
        """Replay `episodes`, and return the frames of each.

        Frames come from `env.render` or else from the first image observation. With neither, the result is
        empty.
        """
        image_specs = [spec for spec in self.network.config.observation_specs if spec.value_type == "picture"]
        with limit_torch_threads(), closing(self.env_factory.make_env(render=True)) as env:

            def render_frame(step: StepResult) -> NDArray[Any]:
                if env.render_mode != "rgb_array":
                    image = image_specs[0].encode_observations([step.observation])[0]
                    return np.array(image[..., :3] if image.shape[2] >= 3 else image[..., 0])
                with self.env_factory.wrap_user_errors("rendering the environment"):
                    return np.array(env.render())

            return {
                episode: _convert_to_bytes(
                    [
                        render_frame(step)
                        for _, step in islice(
                            self._iterate_steps([env], [EpisodeRequest(episode.seed)]), MAX_CLIP_FRAMES
                        )
                    ]
                )
                for episode in episodes
                if image_specs or env.render_mode == "rgb_array"
            }

    def _run_episodes_in_parallel(
        self, requests: Sequence[EpisodeRequest], workers: int | None, label: str
    ) -> list[EpisodeResult]:
        tasks = {
            f"part {number} of the episodes": chunk
            for number, chunk in enumerate(batched(requests, EPISODES_PER_TASK, strict=False), 1)
        }
        return [
            episode for chunk in parallel_map(self._run_episodes, tasks, workers, label) for episode in chunk
        ]

    def _run_episodes(self, requests: Sequence[EpisodeRequest]) -> list[EpisodeResult]:
        missions: dict[int, str] = {}
        rewards: list[list[float]] = [[] for _ in requests]
        success_flags: list[list[bool]] = [[] for _ in requests]
        with limit_torch_threads(), redirect_stdout(sys.stderr), ExitStack() as stack:
            env_count = max(1, min(self.max_env_count, len(requests) // MIN_EPISODES_PER_ENV))
            envs = [stack.enter_context(closing(self.env_factory.make_env())) for _ in range(env_count)]
            for index, step in self._iterate_steps(envs, requests):
                if index in missions:
                    rewards[index].append(step.reward)
                    success_flags[index].append(step.succeeded)
                else:
                    [missions[index]] = get_missions([step.observation], self.network.config.mission_key)
        return [
            EpisodeResult(
                request.seed, missions[index], any(flags), flags[-1], sum(rewards[index]), len(flags)
            )
            for index, (request, flags) in enumerate(zip(requests, success_flags, strict=True))
        ]

    def _iterate_steps(
        self, envs: Sequence[Any], requests: Sequence[EpisodeRequest]
    ) -> Iterator[tuple[int, StepResult]]:
        """Step `envs` in lockstep, and yield (request index, step).

        The first step that is yielded for a request holds the observation after the reset.
        """
        pending_requests = enumerate(requests)
        runners = [self._run_env_episodes(env, pending_requests) for env in envs]
        actions: list[Any] = [None] * len(runners)
        while runners:
            active_runners = []
            policies = []
            observations = []
            for runner, action in zip(runners, actions, strict=True):
                with suppress(StopIteration):
                    index, step, policy = runner.send(action)
                    yield index, step
                    if step.terminated or step.truncated:
                        index, step, policy = next(runner)
                        yield index, step
                    observation = {**step.observation}
                    if (mission := requests[index].mission_override) is not None:
                        observation[self.network.config.mission_key] = mission
                    active_runners.append(runner)
                    policies.append(policy)
                    observations.append(observation)
            runners = active_runners
            actions = Policy.compute_batch_actions(policies, observations) if runners else []

    def _run_env_episodes(
        self, env: Any, pending_requests: Iterator[tuple[int, EpisodeRequest]]
    ) -> Generator[tuple[int, StepResult, Policy], Any]:
        """Run episodes in `env` until `pending_requests` is exhausted. The caller sends each action."""
        for index, request in pending_requests:
            policy = Policy(self.network, self.sample, request.seed)
            with self.env_factory.wrap_user_errors():
                step = StepResult(env.reset(seed=request.seed)[0], 0.0, False, False, False)
            for _ in range(MAX_EPISODE_STEPS + 1):
                action = yield index, step, policy
                if step.terminated or step.truncated:
                    break
                with self.env_factory.wrap_user_errors():
                    step = take_step(env, action, self.env_factory.name)
            else:
                raise InputError(
                    f"{self.env_factory.name}: an episode ran past {MAX_EPISODE_STEPS:,} steps; "
                    "set a time limit, such as max_episode_steps=500 in arguments (--env-arg)"
                )
