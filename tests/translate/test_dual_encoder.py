import numpy as np
import pytest
from scipy.special import softmax

from groundling.runtime.progress import Deadline
from groundling.translate import dual_encoder


def test_gradients_equal_finite_differences():
    rng = np.random.default_rng(0)
    utterances, situations = rng.normal(size=(2, 6, 3))
    data = dual_encoder.TrainingData(utterances, np.arange(6), situations, np.arange(0), 0, Deadline(0))
    model = dual_encoder.DualEncoder(
        *([array.astype(float) for array in tower] for tower in dual_encoder.train_dual_encoder(data)[0])
    )

    def compute_loss():
        utterance_embeddings, situation_embeddings = (
            dual_encoder.compute_activations(tower, inputs)[-1]
            for tower, inputs in zip(model, (utterances, situations), strict=True)
        )
        return -np.log(softmax(utterance_embeddings @ situation_embeddings.T, 1).diagonal()).mean()

    for weight, gradient in zip(
        [*model[0], *model[1]], dual_encoder.compute_gradients(model, utterances, situations), strict=True
    ):
        initial_loss = compute_loss()
        step = 1e-8 * rng.normal(size=weight.shape)
        weight += step
        assert compute_loss() - initial_loss == pytest.approx((gradient * step).sum(), rel=1e-3, abs=1e-13)
