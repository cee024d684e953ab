"""Scoring of rules given a command: a lexicon, pointer weights from values to roles, and text weights."""

from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float64Array
from groundling.data.serialization import serializable
from groundling.follow.grounding.utterance import Words, encode_utterance
from groundling.follow.scoring import kernels
from groundling.follow.scoring.candidate_set import FeatureMatrix
from groundling.follow.scoring.hash_table import HashTable, WeightArray

NEWEST_EXAMPLE_PERIOD = 4  # one training step in this many uses the newest example
MAX_VALUES_PER_WORD = 2
MIN_LEXICON_PROBABILITY = 0.2

_NO_EVIDENCE = np.zeros((0, 0), np.float32)


class TrainingConfig(NamedTuple):
    replay_size: int  # older examples keep their contribution to the weights, but are not replayed
    steps_per_example: int  # training steps after each new example
    learning_rate: float
    text_inverse_l2: float  # the inverse strength of the L2 penalty on text weights
    pointer_inverse_l2: float  # the same for pointer weights
    label_noise: float  # the probability that an example's outcome is unrelated to its command


@serializable(
    "follow.training_example",
    {
        "words": "words",
        "matrix": "rows",
        "prior_scores": "base",
        "correct_mask": "correct",
        "value_probs": "involved",
        "lexicon_evidence": "evidence",
        "text_dual": "text_dual",
        "pointer_dual": "pointer_dual",
    },
)
class TrainingExample(NamedTuple):
    """One example in the form that `kernels.run_dual_ascent_step` takes.

    The last three arrays are its contribution to the model's weights, and are updated in place.
    """

    words: Words
    matrix: FeatureMatrix
    prior_scores: Float64Array
    correct_mask: NDArray[np.bool_]
    value_probs: Float64Array
    lexicon_evidence: WeightArray
    text_dual: WeightArray
    pointer_dual: WeightArray

    @staticmethod
    def from_candidates(
        words: Words,
        matrix: FeatureMatrix,
        prior_scores: Float64Array,
        correct_mask: NDArray[np.bool_],
        is_unchanged: bool,
    ) -> TrainingExample:
        """Build an untrained example. If `is_unchanged`, it contributes no evidence to the lexicon."""
        utterance = encode_utterance(words)
        posterior = np.exp(np.where(correct_mask, prior_scores - prior_scores[correct_mask].max(), -np.inf))
        expected_counts = kernels.compute_column_sums(
            matrix.row_starts, matrix.columns, posterior / posterior.sum(), len(matrix.features)
        )
        roles = matrix.features & kernels.ROLE_MASK
        is_nameable = (roles > 0) & (roles <= kernels.LAST_NAMING_ROLE) & (expected_counts > 0.02)
        value_probs = np.zeros(len(matrix.values))
        np.maximum.at(
            value_probs, matrix.value_indices[is_nameable], np.minimum(expected_counts[is_nameable], 1)
        )
        return TrainingExample(
            words,
            matrix,
            prior_scores,
            correct_mask,
            value_probs,
            np.zeros(
                (0, 0) if is_unchanged else (len(utterance.word_hashes), len(matrix.values)), np.float32
            ),
            np.zeros(len(matrix.features), np.float32),
            np.zeros((len(utterance.context_hashes), kernels.ROLE_COUNT), np.float32),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> TrainingExample:
        return TrainingExample(*self[:5], *(array.copy() for array in self[5:]))

    def with_zero_duals(self) -> TrainingExample:
        return TrainingExample(*self[:5], *(np.zeros_like(array) for array in self[5:]))


@serializable("follow.rule_scorer", {"table": "table", "replay_buffer": "lessons", "lexicon": "meanings"})
@dataclass
class RuleScorer:
    table: HashTable = field(default_factory=HashTable)
    replay_buffer: list[TrainingExample] = field(default_factory=list)
    lexicon: dict[str, dict[str, float]] = field(default_factory=dict)  # p(word names value)

    def score_candidates(self, words: Words, matrix: FeatureMatrix) -> Float64Array:
        utterance = encode_utterance(words)
        table = self.table.keys, self.table.weights
        strengths = kernels.compute_mention_strengths(
            *kernels.compute_word_alignments(*table, utterance.word_hashes, matrix.values, _NO_EVIDENCE),
            utterance.token_indices,
        )
        return kernels.compute_candidate_scores(
            *table, *utterance[2:], strengths, *matrix[:3], matrix.value_indices
        )

    def learn_example(self, example: TrainingExample, config: TrainingConfig, rng: Random) -> None:
        self.replay_buffer.append(example)
        del self.replay_buffer[: -config.replay_size]
        if example.lexicon_evidence.size:
            self.table.reserve_capacity(_count_max_new_keys(example))
            word_hashes = encode_utterance(example.words).word_hashes
            self.table.entry_count += kernels.update_counts(
                self.table.keys, self.table.weights, word_hashes, example.matrix.values, example.value_probs
            )
        for step in range(config.steps_per_example):
            self._train_step(
                rng.choice(self.replay_buffer) if step % NEWEST_EXAMPLE_PERIOD else example, config
            )

    def replay_examples(self, epochs: int, config: TrainingConfig, rng: Random) -> None:
        for _ in range(epochs):
            for example in rng.sample(self.replay_buffer, len(self.replay_buffer)):
                self._train_step(example, config)

    def _train_step(self, example: TrainingExample, config: TrainingConfig) -> None:
        table = self.table
        table.reserve_capacity(_count_max_new_keys(example))
        table.entry_count += kernels.run_dual_ascent_step(
            table.keys,
            table.weights,
            *config[2:],
            *encode_utterance(example.words),
            *example.matrix,
            *example[2:],
        )

    def update_lexicon(self, words: Words, matrix: FeatureMatrix, values_by_hash: dict[int, str]) -> None:
        """Set the `lexicon` entry of each of `words` to its most probable values in `values_by_hash`."""
        utterance = encode_utterance(words)
        alignment_probs, _ = kernels.compute_word_alignments(
            self.table.keys, self.table.weights, utterance.word_hashes, matrix.values, _NO_EVIDENCE
        )
        value_hashes = matrix.values.tolist()
        for word, probs in zip(dict.fromkeys(words), alignment_probs, strict=True):
            ranked_indices = sorted(
                np.flatnonzero(probs > MIN_LEXICON_PROBABILITY).tolist(), key=lambda index: -probs[index]
            )
            self.lexicon[word] = {
                values_by_hash[value_hashes[index]]: float(probs[index])
                for index in ranked_indices[:MAX_VALUES_PER_WORD]
                if value_hashes[index] in values_by_hash
            }


def _count_max_new_keys(example: TrainingExample) -> int:
    """Return an upper bound on the table entries that one step on `example` can add."""
    return (
        (3 * len(example.words) + 1) * len(example.text_dual)
        + example.pointer_dual.size
        + 4 * example.lexicon_evidence.size
        + 64
    )
