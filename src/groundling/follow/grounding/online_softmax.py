"""Online Bayesian softmax regression, for combining scores and calibrating confidences."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from groundling.core.metrics import softmax
from groundling.data.array_types import Float64Array
from groundling.data.serialization import serializable

DAMPING = 0.2  # limits the update caused by a single improbable outcome


@serializable("follow.online_softmax", {"weights": "weights", "covariance": "covariance"})
@dataclass
class OnlineSoftmax:
    """A Gaussian posterior over the weights of a softmax, updated by one Newton step per example."""

    weights: Float64Array
    covariance: Float64Array

    @staticmethod
    def from_prior(means: tuple[float, ...], stds: tuple[float, ...]) -> OnlineSoftmax:
        return OnlineSoftmax(np.array(means), np.diag(np.square(stds)))

    def predict_proba(self, features: Float64Array) -> Float64Array:
        """Return each class's probability, given `features` of shape (classes, weights)."""
        return np.asarray(softmax(features @ self.weights))

    def update_posterior(
        self, features: Float64Array, correct_mask: NDArray[np.bool_], label_noise: float = 0.0
    ) -> None:
        """Update on one example. `label_noise` is the probability that its label is independent of
        `features`.
        """
        probs = self.predict_proba(features)
        centered = features - probs @ features
        inlier_prob = (probs @ correct_mask + 1e-12) / (probs @ correct_mask + label_noise + 1e-12)
        gradient = (probs * correct_mask) @ centered / (probs @ correct_mask + label_noise + 1e-12)
        curvature = inlier_prob * (centered.T * probs) @ centered + np.outer(gradient, gradient) * DAMPING
        shrinkage = np.eye(len(gradient)) + self.covariance @ curvature
        self.covariance = np.asarray(np.linalg.solve(shrinkage, self.covariance), np.float64)
        self.weights = self.weights + self.covariance @ gradient
