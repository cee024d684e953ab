"""Estimate the overlap between the situations of two logs."""

import numpy as np

from groundling.data.array_types import BoolArray, Float32Array

MAX_OVERLAP_SAMPLE_SIZE = 500
NEIGHBOR_COUNT = 20
MIN_SAMPLE_SIZE = 10


def compute_squared_distances(points: Float32Array, other_points: Float32Array) -> Float32Array:
    squared_norms = np.vecdot(points, points)[:, None]
    other_squared_norms = np.vecdot(other_points, other_points)
    return squared_norms - 2 * points @ other_points.T + other_squared_norms  # type: ignore[no-any-return]


def compute_coverage_mask(points: Float32Array, other_points: Float32Array) -> BoolArray:
    """Return which `points` have one of `other_points` within the radius of their nearest neighbors.

    Samples of equal size are taken from the start of both arrays, which must be in random order.
    """
    sample_size = min(len(points), len(other_points), MAX_OVERLAP_SAMPLE_SIZE)
    if sample_size < MIN_SAMPLE_SIZE:
        return np.ones(len(points), bool)
    rank = min(NEIGHBOR_COUNT, sample_size // 2)
    squared_radii = np.partition(compute_squared_distances(points, points[:sample_size]), rank, axis=1)[
        :, rank
    ]
    return compute_squared_distances(points, other_points[:sample_size]).min(1) <= squared_radii + 1e-3
