"""The compiled kernels, compared with simple reference implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groundling.core.metrics import softmax
from groundling.follow.scoring import hash_table, kernels
from groundling.follow.scoring.features import ROLE_BITS

rngs = st.integers(0, 10_000).map(np.random.default_rng)


@given(rngs)
def test_score_gradients_match_finite_differences(rng):
    scores = rng.normal(size=6)
    correct_mask = rng.random(6) < 0.4

    def compute_objective(inputs):
        return np.log(0.01 + softmax(inputs) @ correct_mask)

    expected = [
        (compute_objective(scores + step) - compute_objective(scores - step)) / 2e-6
        for step in 1e-6 * np.eye(6)
    ]
    assert kernels.compute_score_gradients(scores, correct_mask, 0.01) == pytest.approx(expected, abs=1e-5)


@given(rngs)
def test_mention_strengths_match_enumerated_expectation(rng):
    alignment_probs = rng.dirichlet(np.ones(3), size=2)[:, :2].copy()
    tokens = np.array([0, 1, 0])
    expected = np.zeros((5, 2))
    for assignment in np.ndindex(3, 3, 3):  # each token names value 0, value 1, or nothing
        probability = np.prod(
            [
                [*alignment_probs[word], 1 - alignment_probs[word].sum()][v]
                for word, v in zip(tokens, assignment, strict=True)
            ]
        )
        values = [value for value in assignment if value < 2]
        for rank, value in enumerate(values):
            mention_type = {(1, 0): 1, (0, 1): 2, (1, 1): 3, (0, 0): 4}[rank == 0, rank == len(values) - 1]
            expected[[0, mention_type], value] += probability
    assert kernels.compute_mention_strengths(alignment_probs, np.zeros(2), tokens)[:5] == pytest.approx(
        expected
    )


@given(rngs)
def test_candidate_scores_equal_sum_of_feature_weights(rng):
    pool = [value << ROLE_BITS | role for value in (11, 12, 13) for role in (0, 2, 12)]
    parts = [rng.choice(pool, rng.integers(4)).tolist() for _ in range(8)]
    feature_hashes = np.array([feature_hash for part in parts for feature_hash in part], np.int64)
    sizes = np.array([*map(len, parts)])
    features, row_starts, columns, values, value_indices = kernels.build_feature_matrix(feature_hashes, sizes)
    ngram_weights = {101: 0.6, 102: 0.8}
    contexts = [201, 202]
    weights = {(g, f): rng.normal() for g in ngram_weights for f in pool}
    weights |= {(c, role): rng.normal() for c in contexts for role in (2, 12)}
    table = hash_table.HashTable(
        np.array([hash_table.combine_hashes(*key) for key in weights]),
        np.array([*weights.values()], np.float32),
    )
    strengths = rng.random((len(contexts), len(values)))

    def compute_feature_weight(feature):
        value, role = divmod(feature, 1 << ROLE_BITS)
        total = sum(ngram_weight * weights[ngram, feature] for ngram, ngram_weight in ngram_weights.items())
        for c, context in enumerate(contexts if role else []):
            total += strengths[c, list(values).index(value)] * (
                weights[context, role] + kernels.BASE_POINTER_WEIGHTS[c, role]
            )
        return total

    utterance_arrays = np.array([*ngram_weights]), np.array([*ngram_weights.values()]), np.array(contexts)
    actual = kernels.compute_candidate_scores(
        table.keys, table.weights, *utterance_arrays, strengths, features, row_starts, columns, value_indices
    )
    expected = [
        sum(map(compute_feature_weight, {*first, *second}))
        for first, second in zip(parts[::2], parts[1::2], strict=True)
    ]
    assert actual == pytest.approx(expected, abs=1e-5)
