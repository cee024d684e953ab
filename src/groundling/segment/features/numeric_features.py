"""Frame features of numeric channels: level, variance, slope, skewness, context and correlations.

A frame is a few steps, so that a typical skill lasts a few dozen frames at any sampling rate.
"""

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float32Array, Float64Array, IntArray
from groundling.runtime.jit import jit

WINDOW_FRAMES = 7
VARIANCE_FLOOR = 1e-3  # relative to the channel's variance
MAX_CORRELATED_CHANNELS = 8  # with more channels, pairwise correlations are omitted

# The features come in blocks with a column for each channel. Correlations between channels follow.
LEVEL, CENTERED_LEVEL, FRAME_VARIANCE, WINDOW_VARIANCE, SLOPE, TOTAL_VARIATION, SKEW = range(7)


def select_blocks(features: NDArray[np.floating], channel_count: int, *blocks: int) -> Float64Array:
    """Return the columns of `features` in `blocks`, such as `LEVEL` and `SLOPE`."""
    columns = [features[:, block * channel_count : (block + 1) * channel_count] for block in blocks]
    return np.hstack(columns).astype(float)


@jit
def _compute_moments(
    values: Float32Array, edges: IntArray, pairs: IntArray
) -> tuple[Float64Array, Float64Array]:
    """Return each frame's means of x, x^2 and x^3 and sum of |dx|, and the mean products of `pairs`."""
    frame_count, channel_count = len(edges) - 1, values.shape[1]
    powers, products = np.zeros((4, frame_count, channel_count)), np.zeros((frame_count, len(pairs)))
    for frame in range(frame_count):
        weight = 1 / (edges[frame + 1] - edges[frame])
        for step in range(edges[frame], edges[frame + 1]):
            previous_step, next_step = max(step - 1, 0), min(step + 1, len(values) - 1)
            for channel in range(channel_count):
                value = np.float64(values[step, channel])
                powers[0, frame, channel] += weight * value
                powers[1, frame, channel] += weight * value * value
                powers[2, frame, channel] += weight * value * value * value
                powers[3, frame, channel] += (
                    abs(values[next_step, channel] - values[previous_step, channel]) / 2
                )
            for pair in range(len(pairs)):
                products[frame, pair] += weight * values[step, pairs[pair, 0]] * values[step, pairs[pair, 1]]
    return powers, products


@jit
def compute_moving_average(values: Float64Array, width: int) -> Float64Array:
    """Return the means over a centered window of odd `width`, padding with the first and last rows."""
    frame_count = len(values)
    radius = width // 2
    means = np.empty_like(values)
    total = values[0] * (radius + 1)
    for frame in range(radius):
        total += values[min(frame, frame_count - 1)]
    for frame in range(frame_count):
        entering, leaving = min(frame + radius, frame_count - 1), max(frame - radius - 1, 0)
        for column in range(values.shape[1]):
            total[column] += values[entering, column] - values[leaving, column]
            means[frame, column] = total[column] / width
    return means


def shift_frames(values: Float64Array, offset: int) -> Float64Array:
    return values[np.clip(np.arange(len(values)) + offset, 0, len(values) - 1)]


def compute_frame_features(values: Float32Array, edges: IntArray) -> Float32Array:
    """Return frames x features. `values` have unit variance, and frame i is the steps `edges[i]:edges[i +
    1]`.
    """
    channel_count = values.shape[1]
    left, right = np.triu_indices(channel_count if channel_count <= MAX_CORRELATED_CHANNELS else 0, 1)
    powers, products = _compute_moments(values, edges, np.column_stack([left, right]))
    level, squares, _, variation = powers
    centered = level - level.mean(axis=0)
    mean, square, cube = (compute_moving_average(power, WINDOW_FRAMES) for power in powers[:3])
    variance = np.maximum(square - mean * mean, 0) + VARIANCE_FLOOR
    std = np.sqrt(variance)
    short_mean = mean - level.mean(axis=0)
    long_mean = compute_moving_average(centered, 2 * WINDOW_FRAMES + 1)
    covariance = compute_moving_average(products, WINDOW_FRAMES) - mean[:, left] * mean[:, right]
    blocks = [
        level,
        centered,
        np.log(np.maximum(squares - level * level, 0) + VARIANCE_FLOOR, dtype=np.float32),
        np.log(variance, dtype=np.float32),
        compute_moving_average(shift_frames(level, 1) - shift_frames(level, -1), 3),
        np.log(compute_moving_average(variation, 3) + 10 * VARIANCE_FLOOR, dtype=np.float32),
        np.tanh((cube - mean * (3 * square - 2 * mean * mean)) / (variance * std), dtype=np.float32),
        *(shift_frames(short_mean, sign * (WINDOW_FRAMES - 2)) for sign in (-1, 1)),
        *(shift_frames(long_mean, sign * 2 * WINDOW_FRAMES) for sign in (-1, 1)),
        covariance / (std[:, left] * std[:, right]),
    ]
    return np.hstack(blocks, dtype=np.float32)


def augment_signals(values: Float32Array, rng: np.random.Generator) -> Float32Array:
    """Return `values` slightly mixed, scaled and shifted at random, as by another operator or sensor."""
    channel_count = values.shape[1]
    mixing_matrix = np.eye(channel_count) + rng.normal(
        0, 0.26 / np.sqrt(channel_count), (channel_count, channel_count)
    )
    mixing_matrix *= rng.lognormal(0, 0.2)
    return np.asarray(
        values @ mixing_matrix.astype(np.float32) + rng.normal(0, 0.2, channel_count), np.float32
    )


@jit
def refine_boundaries(values: Float32Array, boundaries: IntArray, max_shift: int) -> IntArray:
    """Move each inner boundary by up to `max_shift` steps, to the split that explains the most local
    variance.
    """
    boundaries = boundaries.copy()
    for index in range(1, len(boundaries) - 1):
        boundary = boundaries[index]
        width = min(3 * max_shift, boundary - boundaries[index - 1], boundaries[index + 1] - boundary)
        window = values[boundary - width : boundary + width].astype(np.float64)
        total, squares = window.sum(axis=0), (window * window).sum(axis=0)
        scatter = squares - total * total / len(window) + VARIANCE_FLOOR * len(window)
        left_sum = np.zeros(values.shape[1])
        best_gain = 0.0
        for split in range(1, len(window)):
            left_sum += window[split - 1]
            if abs(split - width) <= max_shift:
                deviation = left_sum - total * split / len(window)
                explained = deviation * deviation * len(window) / (split * (len(window) - split))
                gain = -np.log(1 - explained / scatter).sum()
                if gain > best_gain:
                    best_gain, boundaries[index] = gain, boundary - width + split
    return boundaries
