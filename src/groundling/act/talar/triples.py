"""The training data of a task language: triples of a state, a later state, and the mission between them."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.act.envs.demonstrations import Demonstrations
from groundling.act.envs.factory import TRAINING_SEED_LIMIT, EnvFactory, take_step
from groundling.act.envs.observations import ObservationSpec, get_missions
from groundling.act.networks.base import NetworkConfig
from groundling.core.batch import Observations, Teacher
from groundling.data.array_types import Float32Array
from groundling.data.cell_values import is_missing
from groundling.data.reading import Data, stream_rows
from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.runtime.parallel import parallel_map
from groundling.runtime.progress import Deadline

MAX_TASK_COUNT = 8


class GoalSegment(NamedTuple):
    """The consecutive states of one attempt at a goal, including the final state."""

    states: Float32Array
    text: str
    goal: str = ""  # used only in reports
    actions: Any = ()
    is_successful: bool = True


def encode_states(specs: Sequence[ObservationSpec], observations: Observations) -> Float32Array:
    return np.hstack([spec.encode_observations(observations) for spec in specs])


@dataclass(frozen=True)
class Triples:
    before: Float32Array
    after: Float32Array
    sentence_indices: NDArray[np.int64]  # each triple's index into `sentences`
    sentences: list[str]
    goals: list[str]  # one per sentence

    @staticmethod
    def from_segments(segments: Sequence[GoalSegment]) -> Triples:
        """Create one triple per step, pairing its state with the final state of its segment."""
        goals = {segment.text: segment.goal for segment in segments if segment.text.strip()}
        if len(goals) < 2:
            raise InputError(
                f"a task language needs triples with two sentences or more, and there are {len(goals)}; "
                "pass triples, demos or teacher (--triples, --demos, --teacher), with successful episodes"
            )
        retained_segments = [segment for segment in segments if segment.text in goals]
        sentences = sorted(goals)
        triple_counts = [len(segment.states) - 1 for segment in retained_segments]
        index_by_sentence = {text: index for index, text in enumerate(sentences)}
        return Triples(
            np.concatenate([segment.states[:-1] for segment in retained_segments]),
            np.repeat([segment.states[-1] for segment in retained_segments], triple_counts, 0),
            np.repeat([index_by_sentence[segment.text] for segment in retained_segments], triple_counts),
            sentences,
            [goals[text] for text in sentences],
        )


def _parse_state(cell: Any, specs: Sequence[ObservationSpec], location: str) -> Float32Array:
    try:
        if isinstance(cell, Mapping):
            return np.asarray(encode_states(specs, [cell])[0])
        state = np.asarray(cell, float).ravel()
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    except ValueError, TypeError:
        state = np.zeros(0)
    if len(state) != (size := sum(spec.encoded_shape[0] for spec in specs)) or not np.isfinite(state).all():
        raise InputError(
            f"{location} is {truncate_repr(cell, 40)}; "
            f"give an observation, or its {size:,} finite numbers, in each row"
        )
    origins = [np.resize(spec.origin, spec.encoded_shape[0]) for spec in specs]
    return np.asarray(state - np.concatenate(origins), np.float32)


def read_row_segments(rows: Data, specs: Sequence[ObservationSpec]) -> Iterator[GoalSegment]:
    for row, location in stream_rows(rows, "triples"):
        if not isinstance(text := row.get("text"), str) or not text.strip():
            raise InputError(f"{location}: it has no text; give the sentence of each triple")
        states = [_parse_state(row.get(name), specs, f"{location}: {name}") for name in ("before", "after")]
        yield GoalSegment(np.array(states), text, "" if is_missing(row.get("goal")) else str(row["goal"]))


def split_demonstrations(
    demonstrations: Demonstrations, network_config: NetworkConfig
) -> Iterator[GoalSegment]:
    """Split `demonstrations` wherever the episode or the mission changes."""
    observations = demonstrations.get_observations(np.arange(len(demonstrations.actions)))
    states = encode_states(network_config.observation_specs, observations)
    missions = np.array(get_missions(observations, network_config.mission_key), object)
    boundaries = np.union1d(demonstrations.episode_offsets, np.flatnonzero(missions[1:] != missions[:-1]) + 1)
    for start, end in pairwise(boundaries):
        if end - start > 1:
            yield GoalSegment(states[start:end], missions[start])


def _run_episodes(
    env_factory: EnvFactory,
    network_config: NetworkConfig,
    teacher_reference: Teacher | str | None,
    deadline: Deadline,
    task: tuple[int, int],
) -> tuple[list[GoalSegment], int]:
    """Run `task`, which is (seed, maximum steps), and return its segments and step count."""
    seed, max_steps = task
    teacher = env_factory.resolve_teacher(teacher_reference)
    segments = []
    step_count = 0
    with redirect_stdout(sys.stderr), closing(env_factory.make_env()) as env, env_factory.wrap_user_errors():
        env.action_space.seed(seed)
        observation, info = env.reset(seed=seed)
        observations = [deepcopy(observation)]
        actions = []
        success_step = 0
        for step_count in deadline.iter_until_expired(range(1, max_steps + 1), min_count=100):
            with env_factory.wrap_user_errors("the teacher"):
                action = (
                    teacher(env, observations[-1])
                    if teacher
                    else network_config.action_spec.to_env_action(env.action_space.sample())
                )
            step = take_step(env, action, env_factory.name)
            observations.append(deepcopy(step.observation))
            actions.append(action)
            if step.succeeded:
                success_step = len(actions)
            if step.terminated or step.truncated or step_count == max_steps:
                [text] = get_missions(observations[:1], network_config.mission_key)
                goal = str(info.get("goal", ""))
                length = success_step or len(actions)  # states after the last success do not meet the goal
                states = encode_states(network_config.observation_specs, observations[: length + 1])
                segments.append(GoalSegment(states, text, goal, actions[:length], success_step > 0))
                observation, info = env.reset()
                observations = [deepcopy(observation)]
                actions = []
                success_step = 0
    return segments, step_count


def collect_env_segments(
    env_factory: EnvFactory,
    network_config: NetworkConfig,
    teacher: Teacher | str | None,
    max_steps: int,
    seed: int,
    workers: int | None,
    deadline: Deadline,
) -> tuple[list[GoalSegment], int]:
    """Run `teacher`, or random actions if it is None, and return the segments and the step count."""
    seeds = np.random.default_rng(seed).integers(
        TRAINING_SEED_LIMIT, size=min(MAX_TASK_COUNT, 1 + max_steps // 2000)
    )
    tasks = {
        f"part {index} of the triples": (task_seed, max_steps // len(seeds))
        for index, task_seed in enumerate(seeds.tolist(), 1)
    }
    run_task = partial(_run_episodes, env_factory, network_config, teacher, deadline)
    results = parallel_map(run_task, tasks, workers, "Collecting triples")
    return [segment for segments, _ in results for segment in segments], sum(
        step_count for _, step_count in results
    )
