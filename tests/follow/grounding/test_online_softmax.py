import numpy as np
import pytest

from groundling.core.metrics import softmax
from groundling.follow.grounding.online_softmax import OnlineSoftmax


def test_online_softmax_recovers_generating_weights():
    rng = np.random.default_rng(0)
    true_weights = np.array([2.0, 0.0])
    model = OnlineSoftmax.from_prior((1.0, 1.0), (1.0, 1.0))
    for _ in range(1000):
        features = rng.normal(size=(5, 2))
        model.update_posterior(features, np.arange(5) == rng.choice(5, p=softmax(features @ true_weights)))
    assert model.weights == pytest.approx(true_weights, abs=0.25)
