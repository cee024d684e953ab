import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, rel_entr, softmax

from groundling.translate import belief_scores


@given(st.integers(0, 1000))
def test_matrix_scores_match_pairwise_reference(seed):
    rng = np.random.default_rng(seed)
    source, candidate = (
        belief_scores.Beliefs(
            softmax(rng.normal(0, 2, (count, 9)), 1), rng.normal(0, 3, (count, 9)), rng.random((count, 1))
        )
        for count in (3, 4)
    )

    def compute_divergence(p, q):
        return rel_entr(expit(p), expit(q)) + rel_entr(expit(-p), expit(-q))

    for i, j in np.ndindex(3, 4):
        source_weights = source.weights[i] * source.priors[i]
        candidate_weights = candidate.weights[j] * candidate.priors[j]
        assert -belief_scores.compute_paper_scores(source, candidate)[i, j] == pytest.approx(
            np.average(
                compute_divergence(source.log_odds[i], candidate.log_odds[j]),
                weights=source_weights * candidate_weights,
            )
        )
        assert -belief_scores.compute_released_scores(source, candidate)[i, j] == pytest.approx(
            np.average(
                compute_divergence(candidate.log_odds[j], source.log_odds[i]),
                weights=source_weights + candidate_weights,
            )
        )
        assert belief_scores.compute_direct_scores(source, candidate)[i, j] * source.priors[
            i, 0
        ] == pytest.approx(source_weights @ candidate_weights)
