"""Thresholding of a unit's activation maps, after bilinear upsampling to the size of the concept masks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.activations import UnitActivations
from groundling.data.array_types import Float32Array, IntArray
from groundling.explain.concepts import ConceptMatrix
from groundling.runtime.jit import jit
from groundling.units.exemplars import compute_bilinear_weights, compute_quantile, sample_sorted_values

PUBLISHED_QUANTILE = 0.995
CANDIDATE_QUANTILES = (0.99, 0.95)


class PixelCellMap(NamedTuple):
    """Lookup tables from an example's pixels to cells, and from an activation map's positions to pixels."""

    region_maps: NDArray[np.uint16]
    region_starts: IntArray
    region_cells: IntArray  # for each region
    example_folds: IntArray  # for each example
    upper_rows: IntArray  # for each row of pixels, the map's rows that it lies between
    lower_rows: IntArray
    row_weights: Float32Array  # the interpolation weight of the lower row
    column_starts: IntArray  # the first pixel to the right of each of the map's columns
    column_weights: Float32Array


def build_pixel_cell_map(
    concepts: ConceptMatrix, region_cells: IntArray, example_folds: IntArray, map_shape: tuple[int, int]
) -> PixelCellMap:
    _, height, width = concepts.region_maps.shape
    left_columns, _, column_weights = compute_bilinear_weights(map_shape[1], width)
    column_starts = np.searchsorted(left_columns, np.arange(map_shape[1] + 1))
    return PixelCellMap(
        concepts.region_maps,
        concepts.region_starts,
        region_cells,
        example_folds,
        *compute_bilinear_weights(map_shape[0], height),
        column_starts,
        column_weights,
    )


@jit
def compute_cell_areas(pixel_map: PixelCellMap, fold_count: int, cell_count: int) -> IntArray:
    """Return the number of pixels, with shape (folds, cells)."""
    areas = np.zeros((fold_count, cell_count), np.int64)
    for example in range(len(pixel_map.region_maps)):
        for region in pixel_map.region_maps[example].ravel():
            cell = pixel_map.region_cells[pixel_map.region_starts[example] + region]
            areas[pixel_map.example_folds[example], cell] += 1
    return areas


@jit
def count_active_pixels(
    pixel_map: PixelCellMap,
    examples: IntArray,
    maps: Float32Array,
    threshold: np.float32,
    count_buffer: IntArray,
    points: IntArray,
) -> tuple[IntArray, IntArray, int]:
    """Count the upsampled pixels of `maps` above `threshold`, by cell and fold.

    `count_buffer` is a zero array of shape (cells, folds), and is zero again on return. `points` is filled
    with an evenly spaced sample of the last fold's hits, as (example, row, column).

    Return the cells that have hits, their counts with shape (folds, those cells), and the sample's size.
    """
    active_cells = np.empty(len(count_buffer) + 1, np.int64)
    active_count = 0
    point_count = 0
    stride = 1
    skip_count = 0
    column_count = maps.shape[2]
    fold_count = count_buffer.shape[1]
    row_values = np.empty(column_count + 1, np.float32)
    row_maxima = np.empty(maps.shape[1], np.float32)
    for index, example in enumerate(examples):
        is_active = False
        for row in range(len(row_maxima)):
            row_maxima[row] = maps[index, row, 0]
            for column in range(1, column_count):
                row_maxima[row] = max(row_maxima[row], maps[index, row, column])
            is_active |= row_maxima[row] > threshold
        fold = pixel_map.example_folds[example]
        start = pixel_map.region_starts[example]
        for y in range(len(pixel_map.row_weights) if is_active else 0):
            upper, lower = pixel_map.upper_rows[y], pixel_map.lower_rows[y]
            if max(row_maxima[upper], row_maxima[lower]) <= threshold:
                continue
            for column in range(column_count):
                upper_value = maps[index, upper, column]
                row_values[column] = (
                    upper_value + (maps[index, lower, column] - upper_value) * pixel_map.row_weights[y]
                )
            row_values[column_count] = row_values[column_count - 1]
            for column in range(column_count):
                left, right = row_values[column], row_values[column + 1]
                if max(left, right) <= threshold:
                    continue
                for x in range(pixel_map.column_starts[column], pixel_map.column_starts[column + 1]):
                    if left + (right - left) * pixel_map.column_weights[x] <= threshold:
                        continue
                    cell = pixel_map.region_cells[start + pixel_map.region_maps[example, y, x]]
                    if not count_buffer[cell, fold]:
                        active_cells[active_count] = cell
                        active_count += count_buffer[cell].sum() == 0
                    count_buffer[cell, fold] += 1
                    skip_count -= fold == fold_count - 1
                    if skip_count < 0:
                        points[point_count, 0], points[point_count, 1], points[point_count, 2] = example, y, x
                        point_count += 1
                        skip_count = stride - 1
                        if point_count == len(points):  # full: keep every second point
                            point_count //= 2
                            stride *= 2
                            for point in range(point_count):
                                for field in range(3):
                                    points[point, field] = points[2 * point + 1, field]
    hits = np.empty((fold_count, active_count), np.int64)
    for index in range(active_count):
        for fold in range(fold_count):
            hits[fold, index] = count_buffer[active_cells[index], fold]
            count_buffer[active_cells[index], fold] = 0
    return active_cells[:active_count].copy(), hits, point_count


@jit
def _compute_otsu_threshold(sorted_values: Float32Array, zero_count: float) -> float:
    """Return the threshold that minimizes the within-class variance (Otsu, 1979)."""
    total = 0.0
    count = len(sorted_values) + zero_count
    for value in sorted_values:
        total += value
    max_variance = threshold = lower_sum = previous = 0.0
    for index, value in enumerate(sorted_values):
        lower_count = index + zero_count
        if lower_count > 0 and value > previous:
            between_variance = (total * lower_count / count - lower_sum) ** 2 / (
                lower_count * (count - lower_count)
            )
            if between_variance > max_variance:
                max_variance = between_variance
                threshold = (previous + value) / 2
        lower_sum += value
        previous = value
    return threshold


def propose_thresholds(
    unit: UnitActivations, train_mask: NDArray[np.bool_], quantile: float | None, is_published: bool
) -> list[float]:
    """List candidate thresholds from the examples in `train_mask`. A constant unit has none."""
    maps = unit.maps[train_mask[unit.example_indices]]
    sorted_values = sample_sorted_values(maps)
    zero_count = (np.count_nonzero(train_mask) - len(maps)) * len(sorted_values) / max(len(maps), 1)
    minimum = 0.0 if zero_count or not len(sorted_values) else float(sorted_values[0])
    if not len(sorted_values) or sorted_values[-1] == minimum:
        return []
    is_flat = maps.shape[1:] == (1, 1)
    if quantile is not None:
        return [compute_quantile(sorted_values, quantile, zero_count)]
    if is_published:
        return [0.0 if is_flat else compute_quantile(sorted_values, PUBLISHED_QUANTILE, zero_count)]
    thresholds = [
        *(compute_quantile(sorted_values, candidate, zero_count) for candidate in CANDIDATE_QUANTILES),
        _compute_otsu_threshold(sorted_values, float(zero_count)),
    ]
    if is_flat:
        thresholds.append(0.0)
    return [*dict.fromkeys(threshold for threshold in thresholds if minimum <= threshold < sorted_values[-1])]
