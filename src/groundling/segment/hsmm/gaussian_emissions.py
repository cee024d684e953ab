"""Emissions for numeric signals: a Gaussian for each phase, with one covariance for each skill.

This is regularized discriminant analysis (Friedman, 1989): a skill's covariance is shrunk towards the
pooled covariance, and both towards the identity.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from groundling.core.metrics import softmax
from groundling.data.array_types import Float32Array, Float64Array, IntArray
from groundling.data.serialization import serializable
from groundling.segment.features.numeric_features import WINDOW_FRAMES, compute_moving_average

SKILL_COVARIANCE_WEIGHT = 0.5  # the weight of a skill's covariance against the pooled covariance
EXTRA_COMPONENTS = 64  # principal components retained in addition to the discriminant directions
UNSEEN_STATE_SCORE = -1e4


@serializable(
    "segment.gaussian_emissions",
    {"basis": "basis", "whitening_matrices": "whiteners", "means": "centres", "offsets": "offsets"},
)
class GaussianEmissions(NamedTuple):
    basis: Float32Array  # features x components
    whitening_matrices: Float32Array  # skills x components x components
    means: Float32Array  # skills x phases x components, whitened
    offsets: Float64Array  # skills x phases

    def compute_log_densities(self, features: Float32Array) -> Float64Array:
        """Return frames x states, up to an additive constant."""
        points = features[:, : len(self.basis)] @ self.basis
        densities = np.empty((len(features), *self.offsets.shape))
        for skill, (whitening_matrix, means) in enumerate(
            zip(self.whitening_matrices, self.means, strict=True)
        ):
            whitened = points @ whitening_matrix
            densities[:, skill] = whitened @ means.T - np.einsum("ij,ij->i", whitened, whitened)[:, None] / 2
        return (densities + self.offsets).reshape(len(features), -1)

    def compute_votes_and_distances(
        self, log_densities: Float64Array, weight: float
    ) -> tuple[Float64Array, Float64Array]:
        """Return each skill's mean windowed posterior, and the frames' mean squared distance to it per
        component.
        """
        densities = log_densities.reshape(-1, *self.offsets.shape).max(axis=2)
        max_densities = np.log(self.whitening_matrices.diagonal(axis1=1, axis2=2)).sum(axis=1)
        votes = softmax(weight * WINDOW_FRAMES * compute_moving_average(densities, WINDOW_FRAMES))
        return votes.mean(axis=0), 2 * (max_densities - densities.mean(axis=0)) / self.basis.shape[1]


def _shrink_covariance(covariance: Float64Array, shrinkage: float) -> Float64Array:
    return (1 - shrinkage) * covariance + shrinkage * np.eye(len(covariance))


class StateStatistics(NamedTuple):
    """Each state's mean and frame count, and each frame's state and residual from that mean."""

    means: Float32Array
    counts: IntArray
    residuals: Float32Array
    states: IntArray
    pooled_covariance: Float64Array

    @staticmethod
    def from_features(features: Float32Array, states: IntArray, state_count: int) -> StateStatistics:
        counts = np.bincount(states, minlength=state_count)
        frames = np.arange(len(states))
        averaging_matrix = csr_array(
            ((1 / counts[states]).astype(np.float32), (states, frames)), (state_count, len(states))
        )
        means = averaging_matrix @ features
        residuals = features - means[states]
        return StateStatistics(
            means, counts, residuals, states, (residuals.T @ residuals).astype(float) / len(states)
        )

    def fit_emissions(self, phase_count: int, shrinkage: float) -> GaussianEmissions:
        pooled = _shrink_covariance(self.pooled_covariance, shrinkage)
        basis = np.eye(len(pooled))
        if len(pooled) > len(self.means) + EXTRA_COMPONENTS:
            variances, components = np.linalg.eigh(pooled)
            discriminants = (components / variances) @ (self.means @ components).T
            basis = np.linalg.qr(np.hstack([discriminants, components[:, -EXTRA_COMPONENTS:]]))[0]
        pooled = basis.T @ pooled @ basis
        residuals = self.residuals @ basis.astype(np.float32)
        matrices = []
        for skill in range(len(self.means) // phase_count):
            skill_residuals = residuals[self.states // phase_count == skill]
            weight = SKILL_COVARIANCE_WEIGHT * len(skill_residuals) / (len(skill_residuals) + len(pooled))
            covariance = (
                weight
                * _shrink_covariance(
                    skill_residuals.T @ skill_residuals / max(len(skill_residuals), 1), shrinkage
                )
                + (1 - weight) * pooled
            )
            matrices.append(np.linalg.inv(np.linalg.cholesky(covariance)).T)
        whitening_matrices = np.array(matrices)
        whitened_means = (self.means @ basis).reshape(
            len(whitening_matrices), phase_count, -1
        ) @ whitening_matrices
        offsets = (
            np.log(whitening_matrices.diagonal(axis1=1, axis2=2)).sum(axis=1)[:, None]
            - (whitened_means**2).sum(axis=2) / 2
        )
        offsets[self.counts.reshape(offsets.shape) == 0] = UNSEEN_STATE_SCORE
        return GaussianEmissions(
            basis.astype(np.float32),
            whitening_matrices.astype(np.float32),
            whitened_means.astype(np.float32),
            offsets,
        )
