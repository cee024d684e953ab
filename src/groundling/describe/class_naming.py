"""Naming a classifier's outputs. Classes are distinct, so the outputs compete for phrases."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve

from groundling.data.array_types import Float32Array
from groundling.describe.phrase_regression import apply_soft_threshold, center_columns, standardize_columns
from groundling.nn.pretrained import l2_normalize

ACTIVE_Z_SCORE = 1.0  # an output above this z-score is evidence for its class
RIDGE_PENALTY = 6.0
CORRELATION_WEIGHT = 0.3
SINKHORN_INVERSE_TEMPERATURE = 8.0
SINKHORN_ITERATIONS = 1_000


def _divide_by_std(values: Float32Array, axis: int | None = None) -> Float32Array:
    return np.asarray(values / np.maximum(values.std(axis), 1e-9), np.float32)


def assign_by_sinkhorn(scores: Float32Array) -> NDArray[np.int64]:
    """Return each row's best column, with every column limited to an equal capacity (Sinkhorn scaling).

    A column that suits many rows is scaled down, as by pointwise mutual information. None is scaled up.
    """
    kernel = np.exp(
        np.maximum(SINKHORN_INVERSE_TEMPERATURE * (scores - scores.max(1, keepdims=True)), -200), dtype=float
    )
    capacity = max(1, len(scores) / scores.shape[1])
    column_scales = np.ones(scores.shape[1])
    for _ in range(SINKHORN_ITERATIONS):
        column_scales = np.minimum(capacity / ((1 / (kernel @ column_scales)) @ kernel), 1)
    best: NDArray[np.int64] = (kernel * column_scales).argmax(1)
    return best


def assign_class_names(
    outputs: Float32Array,
    image_embeddings: Float32Array,
    phrase_embeddings: Float32Array,
    presence: Float32Array,
) -> NDArray[np.int64]:
    """Return a phrase index for each column of `outputs`, which has shape (images, classes).

    Each output's ridge-regression direction in the image embeddings is compared with the phrase
    embeddings.
    """
    targets = center_columns(apply_soft_threshold(_divide_by_std(center_columns(outputs), 0), ACTIVE_Z_SCORE))
    features = center_columns(image_embeddings).astype(float)
    directions = solve(
        features.T @ features + RIDGE_PENALTY * np.eye(features.shape[1]),
        features.T @ targets,
        assume_a="pos",
    ).T
    cosines = l2_normalize(center_columns(directions)) @ l2_normalize(center_columns(phrase_embeddings)).T
    correlations = standardize_columns(targets).T @ standardize_columns(presence)
    return assign_by_sinkhorn(
        _divide_by_std(_divide_by_std(cosines) + CORRELATION_WEIGHT * _divide_by_std(correlations))
    )
