"""Learning a task language from triples: TALAR's first two stages (Pang et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from groundling.act.envs.demonstrations import Demonstrations
from groundling.act.envs.factory import EnvFactory
from groundling.act.envs.observations import ObservationSpec
from groundling.act.networks.base import NetworkConfig
from groundling.act.talar.generators import PointerGame, PredicateGame
from groundling.act.talar.referential_game import GameResult, train_best_game
from groundling.act.talar.task_language import TaskLanguage
from groundling.act.talar.triples import (
    GoalSegment,
    Triples,
    collect_env_segments,
    read_row_segments,
    split_demonstrations,
)
from groundling.core.batch import Teacher
from groundling.data.reading import read
from groundling.errors import InputError
from groundling.nn.discrete_autoencoder import VectorAutoencoder
from groundling.nn.seeding import use_seed
from groundling.runtime.progress import Deadline
from groundling.runtime.user_imports import REFERENCE_PATTERN
from groundling.text.embedding_cache import EmbeddingCache

MAX_OBJECTS = 24
RESTART_COUNT = 4
AUTOENCODER_STEPS = 2000
MIN_OBJECT_ACTION_AGREEMENT = 0.7
RANDOM_STEP_COUNT = 300  # steps with random actions, to find which object each action moves


def find_object_spec(specs: Sequence[ObservationSpec]) -> int | None:
    """Return the index of the first numeric observation with one row for each of a few objects, if any."""
    for index, spec in enumerate(specs):
        if spec.value_type == "numbers" and len(spec.shape) == 2 and 2 <= spec.shape[0] <= MAX_OBJECTS:
            return index
    return None


def resolve_code_type(code_type: str, specs: Sequence[ObservationSpec]) -> str:
    """Replace "auto" with a code type, after checking that the observations support it."""
    for spec in specs:
        if spec.is_spatial:
            raise InputError(
                f"method 'talar' needs vector observations, but {spec.name!r} is a {spec.value_type}; "
                "choose auto"
            )
    has_objects = find_object_spec(specs) is not None
    if not specs or (code_type == "pointer" and not has_objects):
        raise InputError(
            f"code {code_type!r} needs a state observation, which for 'pointer' must have a row for each of "
            f"2 to {MAX_OBJECTS} objects; reshape the observation"
        )
    if code_type != "auto":
        return code_type
    return "pointer" if has_objects else "predicates"


def get_column_slice(specs: Sequence[ObservationSpec], spec_index: int) -> slice:
    """Return the columns of `specs[spec_index]` in the concatenated state vector."""
    start = sum(spec.encoded_shape[0] for spec in specs[:spec_index])
    return slice(start, start + specs[spec_index].encoded_shape[0])


def _standardize_states(before: Tensor, after: Tensor) -> list[Tensor]:
    """Standardize along the last axis. A floor on the std avoids amplifying near-constant features."""
    all_states = torch.cat([before, after]).flatten(0, -2)
    std = all_states.std(0).clamp(min=0.1 * float(all_states.std(0).median()) + 1e-6)
    return [((states - all_states.mean(0)) / std).clamp(-8, 8).flatten(1) for states in (before, after)]


def _has_object_actions(
    segments: Sequence[GoalSegment], network_config: NetworkConfig, spec_index: int
) -> bool:
    """Return whether the actions form one contiguous block per object, which mostly moves that object."""
    object_count = network_config.observation_specs[spec_index].shape[0]
    action_spec = network_config.action_spec
    if not (
        segments
        and action_spec.is_discrete
        and not action_spec.shape
        and action_spec.output_size % object_count == 0
    ):
        return False
    displacements = np.concatenate(
        [
            np.diff(segment.states[:, get_column_slice(network_config.observation_specs, spec_index)], axis=0)
            for segment in segments
        ]
    )
    actions = action_spec.encode_actions(
        [action for segment in segments for action in segment.actions], "a recorded"
    ).numpy()
    distances = np.linalg.norm(displacements.reshape(len(displacements), object_count, -1), axis=2)
    moves_assigned_object = distances.argmax(1) == actions[:, 0] // (action_spec.output_size // object_count)
    return bool(
        distances.any() and moves_assigned_object[distances.any(1)].mean() >= MIN_OBJECT_ACTION_AGREEMENT
    )


def _train_autoencoder_codes(
    before: Tensor, after: Tensor, triples: Triples, seed: int, deadline: Deadline
) -> GameResult:
    """Learn codes without the sentences, and assign each sentence its transitions' most probable code."""
    with use_seed(seed):
        autoencoder = VectorAutoencoder(before.shape[1], 128)
        autoencoder.fit_normalization(before, after)
        autoencoder.pretrain(before, after, min(AUTOENCODER_STEPS, len(before)), deadline)
        with torch.no_grad():
            probabilities = torch.cat(
                [
                    autoencoder.encode(before[rows], after[rows]).softmax(2)
                    for rows in torch.split(torch.arange(len(before)), 256)
                ]
            )
    votes = torch.zeros(len(triples.sentences), *autoencoder.code_shape).index_add(
        0, torch.from_numpy(triples.sentence_indices), probabilities
    )
    variable_count, value_count = autoencoder.code_shape
    return GameResult(
        0,
        votes.argmax(2).tolist(),
        [value_count] * variable_count,
        [f"variable {index + 1}" for index in range(variable_count)],
    )


class LanguageTrainingResult(NamedTuple):
    language: TaskLanguage
    step_count: int  # environment steps taken to collect the triples
    states: Tensor  # the triples' `before` states, for fitting the policy's input normalization


@dataclass(frozen=True)
class LanguageTrainer:
    """Collects triples, and learns a `TaskLanguage` from them."""

    env_factory: EnvFactory
    network_config: NetworkConfig
    code_type: str
    embeddings: EmbeddingCache
    seed: int
    workers: int | None
    deadline: Deadline

    def collect_segments(
        self, teacher: Teacher | str | None, max_steps: int
    ) -> tuple[list[GoalSegment], int]:
        deadline = self.deadline.take_fraction(0.3)
        return collect_env_segments(
            self.env_factory, self.network_config, teacher, max_steps, self.seed, self.workers, deadline
        )

    def train_language(
        self, triple_source: Any, demonstrations: Demonstrations | None, max_steps: int
    ) -> LanguageTrainingResult:
        """Learn from `triple_source`, which is rows of triples, their file, or a teacher.

        If it is None, the triples come from `demonstrations`, or else from random actions. Collection in
        the environment takes up to `max_steps` steps.
        """
        self.embeddings.prefetch([], keep=True)  # fail before training if the encoder cannot be loaded
        is_teacher = callable(triple_source) or (
            isinstance(triple_source, str) and REFERENCE_PATTERN.fullmatch(triple_source)
        )
        if is_teacher or (triple_source is None and not demonstrations):
            segments, step_count = self.collect_segments(triple_source, max_steps)
        elif demonstrations and triple_source is None:
            segments = [*split_demonstrations(demonstrations, self.network_config)]
            step_count = 0
        else:
            rows = (
                read(triple_source, job="triples")
                if isinstance(triple_source, str | PathLike)
                else triple_source
            )
            segments = [*read_row_segments(rows, self.network_config.observation_specs)]
            step_count = 0
        triples = Triples.from_segments([segment for segment in segments if segment.is_successful])
        specs = self.network_config.observation_specs
        spec_index = find_object_spec(specs) if self.code_type == "pointer" else None
        has_object_actions = False
        if spec_index is not None and self.network_config.action_spec.is_discrete:
            random_segments, random_step_count = self.collect_segments(None, RANDOM_STEP_COUNT)
            has_object_actions = _has_object_actions(random_segments, self.network_config, spec_index)
            step_count = step_count + random_step_count
        result = self._train_codes(triples, spec_index)
        self.embeddings.prefetch(triples.sentences, keep=True)
        language = TaskLanguage(
            self.code_type,
            triples.sentences,
            triples.goals,
            *result[1:],
            self.embeddings,
            spec_index,
            has_object_actions,
        )
        return LanguageTrainingResult(language, step_count, torch.from_numpy(triples.before))

    def _train_codes(self, triples: Triples, spec_index: int | None) -> GameResult:
        before, after = torch.from_numpy(triples.before), torch.from_numpy(triples.after)
        train_games = partial(
            train_best_game, triples=triples, seed=self.seed, workers=self.workers, deadline=self.deadline
        )
        if spec_index is not None:
            shape = self.network_config.observation_specs[spec_index].shape
            columns = get_column_slice(self.network_config.observation_specs, spec_index)
            states = _standardize_states(
                *(tensor[:, columns].reshape(-1, *shape) for tensor in (before, after))
            )
            factories = [
                partial(PointerGame, shape[0], shape[1], use_word_order) for use_word_order in (True, False)
            ]
            return train_games(factories, RESTART_COUNT, *states)
        if self.code_type == "predicates":
            return train_games(
                [partial(PredicateGame, before.shape[1])], RESTART_COUNT, *_standardize_states(before, after)
            )
        if self.code_type == "autoencoder":
            return _train_autoencoder_codes(before, after, triples, self.seed, self.deadline)
        sentence_count = len(triples.sentences)
        return GameResult(0, [[index] for index in range(sentence_count)], [sentence_count], ["sentence"])
