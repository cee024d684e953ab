"""Emissions for symbolic steps: each skill is a Markov chain of heads, with start and stop probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from groundling.data.array_types import Float64Array, IntArray
from groundling.data.serialization import serializable
from groundling.segment.features.symbolic_features import ARGUMENT_CHANGE_TYPES, SymbolSequence
from groundling.segment.hsmm.lattice import SegmentScores
from groundling.segment.hsmm.state_paths import StateMarginals

MAX_BIGRAM_CONTEXTS = 128
# Dirichlet pseudo-counts with which each table backs off to a coarser one.
BACKOFF_COUNT = 0.5
BIGRAM_BACKOFF_COUNT = 2.0


@serializable(
    "segment.markov_emissions",
    {
        "context_ids": "contexts",
        "start_log_probs": "starts",
        "transition_log_probs": "moves",
        "stop_log_probs": "stops",
        "argument_change_log_probs": "switches",
    },
)
class MarkovEmissions(NamedTuple):
    """Log-probabilities, with skills on the last axis. A context is a head, or a common pair of them."""

    context_ids: IntArray  # previous heads x heads
    start_log_probs: Float64Array  # heads
    transition_log_probs: Float64Array  # contexts x heads
    stop_log_probs: Float64Array  # contexts
    argument_change_log_probs: Float64Array  # heads x ARGUMENT_CHANGE_TYPES

    def compute_scores(self, steps: SymbolSequence) -> SegmentScores:
        heads = steps.heads
        contexts = self.context_ids[steps.previous_heads, steps.heads]
        inside = (
            self.transition_log_probs[np.append(0, contexts[:-1]), heads]
            + self.argument_change_log_probs[heads, steps.argument_changes]
        )
        return SegmentScores(inside, self.start_log_probs[heads] - inside, self.stop_log_probs[contexts])


def _sum_by_key(keys: IntArray, key_count: int, weights: Float64Array) -> Float64Array:
    return np.asarray(
        csr_array((np.ones(len(keys)), (keys, np.arange(len(keys)))), (key_count, len(keys))) @ weights
    )


def _smooth_counts(
    counts: Float64Array, prior: Float64Array | float, strength: float, axis: int
) -> Float64Array:
    counts = counts + strength * prior
    return np.asarray(counts / counts.sum(axis=axis, keepdims=True))


def fit_markov_emissions(
    episodes: Sequence[SymbolSequence],
    marginals: Sequence[StateMarginals],
    head_count: int,
    max_bigrams: int = 0,
) -> MarkovEmissions:
    """Fit to expected counts. `head_count` includes the unknown head.

    Up to `max_bigrams` of the most frequent pairs of heads become contexts of their own.
    """
    heads, previous_heads, argument_changes = (
        np.concatenate(column) for column in zip(*episodes, strict=True)
    )
    occupancy, start_probs, end_probs = (np.concatenate(part) for part in zip(*marginals, strict=True))
    continuation_probs = np.maximum(occupancy - start_probs, 0)
    counts = _sum_by_key(heads, head_count, occupancy)
    unigram_probs = _smooth_counts(
        counts, _smooth_counts(counts.sum(axis=1, keepdims=True), 1.0, 1, 0), BACKOFF_COUNT, 0
    )

    def estimate_tables(
        contexts: IntArray,
        context_count: int,
        transition_prior: Float64Array,
        stop_prior: Float64Array,
        strength: float,
    ) -> tuple[Float64Array, Float64Array]:
        transition_keys = np.roll(contexts, 1) * head_count + heads
        transition_counts = _sum_by_key(
            transition_keys, context_count * head_count, continuation_probs
        ).reshape(context_count, head_count, -1)
        stop_counts = _sum_by_key(contexts, context_count, end_probs) + strength * stop_prior
        context_counts = _sum_by_key(contexts, context_count, occupancy) + strength
        return _smooth_counts(transition_counts, transition_prior, strength, 1), stop_counts / context_counts

    transition_probs, stop_probs = estimate_tables(
        heads,
        head_count,
        unigram_probs,
        (end_probs.sum(axis=0) + 0.5) / (occupancy.sum(axis=0) + 1.01),
        BACKOFF_COUNT,
    )
    bigram_counts = np.bincount(previous_heads * head_count + heads, minlength=head_count**2)
    common_bigrams = np.argsort(-bigram_counts, kind="stable")[
        : min(max_bigrams, np.count_nonzero(bigram_counts))
    ]
    contexts = np.tile(np.arange(head_count), (head_count, 1))
    contexts.flat[common_bigrams] = head_count + np.arange(len(common_bigrams))
    if len(common_bigrams):
        last_heads = np.append(np.arange(head_count), common_bigrams % head_count)
        transition_probs, stop_probs = estimate_tables(
            contexts[previous_heads, heads],
            len(last_heads),
            transition_probs[last_heads],
            stop_probs[last_heads],
            BIGRAM_BACKOFF_COUNT,
        )
    change_counts = _sum_by_key(
        heads * ARGUMENT_CHANGE_TYPES + argument_changes,
        head_count * ARGUMENT_CHANGE_TYPES,
        continuation_probs,
    ).reshape(head_count, ARGUMENT_CHANGE_TYPES, -1)
    change_prior = _smooth_counts(
        change_counts.sum(axis=2, keepdims=True), np.array([[1], [0.5], [0.1]]), 1, 1
    )
    return MarkovEmissions(
        contexts,
        np.log(_smooth_counts(_sum_by_key(heads, head_count, start_probs), unigram_probs, BACKOFF_COUNT, 0)),
        np.log(transition_probs * (1 - stop_probs[:, None])),
        np.log(stop_probs),
        np.log(_smooth_counts(change_counts, change_prior, BACKOFF_COUNT, 1)),
    )
