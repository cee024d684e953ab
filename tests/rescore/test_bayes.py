import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groundling.rescore import bayes


@given(st.integers(0, 1000))
def test_inferred_lifts_match_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    scores = rng.dirichlet(np.ones(4), 7)
    table = rng.dirichlet(np.ones(4), 3)
    groups = rng.integers(2, size=7)
    ratios = table / table.mean(0)
    actual = bayes.compute_lifts(
        bayes.ScoreBatch.create_unlabeled(np.log(scores).astype("f"), np.full(7, -1), groups), ratios
    )
    for row in range(7):
        likelihoods = np.prod(
            [ratios @ scores[index] for index in range(7) if index != row and groups[index] == groups[row]]
            + [np.ones(3)],
            0,
        )
        assert actual[row] == pytest.approx(np.log(likelihoods @ ratios / likelihoods.sum()), abs=1e-4)
