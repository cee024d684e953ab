"""Descriptions without training: phrases whose presence in an image predicts a unit's mean activation.

A description is scored by simulation, as by Oikarinen and Weng (2024): a weighted sum of its phrases'
presence is correlated with the true activations.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve

from groundling.data.array_types import Float32Array
from groundling.nn.pretrained import l2_normalize
from groundling.units.significance import SHUFFLE_COUNT

PRESENCE_Z_SCORE = 1.5  # a phrase above this z-score counts as present
KERNEL_GAMMA = 3.0
KERNEL_PENALTY = 2.0
MAX_SMOOTHED_IMAGES = 4_000  # with more images, noise averages out without smoothing
RIDGE_PENALTY = 1.0  # spreads the weight over near synonyms, which generalizes better to new images
MIN_GAIN_PER_PHRASE = 0.002
UNITS_PER_BATCH = 512


def center_columns(values: Float32Array) -> Float32Array:
    shifted: Float32Array = values - values.mean(0)
    return shifted


def standardize_columns(values: Float32Array) -> Float32Array:
    """Center and normalize columns, so dot products are correlations. A constant column becomes zero."""
    return l2_normalize(center_columns(values) * (np.ptp(values, axis=0) > 0), 0)


def apply_soft_threshold(scores: Float32Array, threshold: float) -> Float32Array:
    """Apply a softplus: about zero below `threshold`, and linear above it."""
    result: Float32Array = np.logaddexp(0, 2 * (scores - threshold))
    return result


def compute_phrase_statistics(cosines: Float32Array) -> Float32Array:
    """Return each phrase's mean cosine, its standard deviation, and that of its presence: (3, phrases)."""
    mean = cosines.mean(0)
    std = np.maximum(cosines.std(0), 1e-6)
    presence = apply_soft_threshold((cosines - mean) / std, PRESENCE_Z_SCORE)
    return np.stack([mean, std, np.maximum(presence.std(0), 1e-6)])


def compute_presence(cosines: Float32Array, norms: Float32Array) -> Float32Array:
    """Return the presence of shape (images, phrases). `norms` is from `compute_phrase_statistics`."""
    presence: Float32Array = (
        apply_soft_threshold((cosines - norms[0]) / norms[1], PRESENCE_Z_SCORE) / norms[2]
    )
    return presence


def smooth_activations(activations: Float32Array, image_embeddings: Float32Array) -> Float32Array:
    """Return the part of `activations` that kernel ridge regression on `image_embeddings` predicts."""
    if len(image_embeddings) > MAX_SMOOTHED_IMAGES:
        return activations
    kernel = np.exp(KERNEL_GAMMA * (image_embeddings @ image_embeddings.T - 1), dtype=float)
    kernel += KERNEL_PENALTY * np.eye(len(image_embeddings))
    values = center_columns(activations)
    return np.asarray(values - KERNEL_PENALTY * solve(kernel, values, assume_a="pos"), np.float32)


class PhraseSelection(NamedTuple):
    phrase_indices: NDArray[np.int64]  # units x length
    weights: Float32Array  # nonnegative; a phrase of weight 0 is unused


def _run_forward_selection(
    presence: Float32Array, targets: Float32Array, actual: Float32Array, length: int
) -> PhraseSelection:
    """Greedily add the phrase that best fits the residual of `targets`. `actual` chooses the length."""
    unit_count = targets.shape[1]
    units = np.arange(unit_count)[:, None]
    selected = np.zeros((unit_count, length), np.int64)
    residuals = targets
    best_weights = np.zeros((unit_count, length), np.float32)
    best_correlation = np.zeros(unit_count)
    for size in range(1, length + 1):
        gains = residuals.T @ presence.T
        gains[units, selected[:, : size - 1]] = -np.inf
        selected[:, size - 1] = gains.argmax(1)
        selected_presence = presence[selected[:, :size]]  # units x size x images
        gram = selected_presence @ selected_presence.swapaxes(1, 2) + RIDGE_PENALTY * np.eye(
            size, dtype=np.float32
        )
        weights = np.linalg.solve(gram, selected_presence @ targets.T[..., None]).clip(0).swapaxes(1, 2)
        simulated = (weights @ selected_presence)[:, 0].T
        residuals = targets - simulated
        correlation = (l2_normalize(simulated, 0) * actual).sum(0)
        is_better = correlation > best_correlation + (MIN_GAIN_PER_PHRASE if size > 1 else 0)
        best_weights[is_better, :size] = weights[is_better, 0]
        best_correlation[is_better] = correlation[is_better]
    return PhraseSelection(selected, best_weights / best_weights.sum(1, keepdims=True).clip(1e-12))


def select_phrases(
    presence: Float32Array, activations: Float32Array, image_embeddings: Float32Array, length: int
) -> PhraseSelection:
    """Select up to `length` phrases for each unit. Each array has one row for each image."""
    phrases = np.ascontiguousarray(standardize_columns(presence).T)
    length = min(length, presence.shape[1])
    targets = standardize_columns(smooth_activations(activations, image_embeddings))
    actual = standardize_columns(activations)
    blocks = (slice(start, start + UNITS_PER_BATCH) for start in range(0, actual.shape[1], UNITS_PER_BATCH))
    selections = [
        _run_forward_selection(phrases, targets[:, block], actual[:, block], length) for block in blocks
    ]
    return PhraseSelection(*map(np.concatenate, zip(*selections, strict=True)))


def run_permutation_test(
    simulation: Float32Array, activations: Float32Array, seed: int
) -> tuple[Any, Any, Any]:
    """Return each unit's correlation, its mean over shuffles of the images, and its p-value."""
    simulated = standardize_columns(simulation)
    actual = standardize_columns(activations)
    rng = np.random.default_rng(seed)
    orders = [np.arange(len(simulated)), *(rng.permutation(len(simulated)) for _ in range(SHUFFLE_COUNT))]
    scores = np.stack([np.einsum("pu,pu->u", simulated[order], actual) for order in orders])
    return scores[0], scores[1:].mean(0), (scores >= scores[0] - 1e-6).mean(0)
