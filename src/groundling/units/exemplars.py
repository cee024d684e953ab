"""Each unit's top-activating examples, with masks of where it is active (Hernandez et al., 2022)."""

import io
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.activations import Activations, UnitActivations, UnitBlock
from groundling.data.array_types import Float32Array
from groundling.data.images.sources import Box, ImageSource, allow_large_images
from groundling.runtime.parallel import parallel_map
from groundling.units.unit_blocks import map_unit_blocks

ACTIVATION_QUANTILE = 0.99
MASK_SIZE = 32
THUMBNAIL_SIZE = 96
MAX_QUANTILE_SAMPLES = 1 << 18  # a unit with more values has its quantile estimated from a sample


class Exemplars(NamedTuple):
    example_indices: NDArray[np.int64]  # units x count, best first; -1 where a unit has fewer
    packed_masks: NDArray[np.uint8]  # units x count x packed bits; no bits for a flat layer
    activation_quantiles: Float32Array  # each unit's high quantile


@cache
def compute_bilinear_weights(
    source_size: int, target_size: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], Float32Array]:
    """Return each target position's two neighboring source indices, and the weight of the second."""
    positions = np.clip((np.arange(target_size) + 0.5) * source_size / target_size - 0.5, 0, source_size - 1)
    low = positions.astype(np.int64)
    return low, np.minimum(low + 1, source_size - 1), (positions - low).astype(np.float32)


def resize_bilinear(maps: Float32Array, height: int, width: int) -> Float32Array:
    for axis, target_size in ((-2, height), (-1, width)):
        low, high, weight = compute_bilinear_weights(maps.shape[axis], target_size)
        low_values = maps.take(low, axis)
        maps = low_values + (maps.take(high, axis) - low_values) * (weight if axis == -1 else weight[:, None])
    return maps


def sample_sorted_values(maps: Float32Array) -> Float32Array:
    values = maps.reshape(-1)
    if len(values) > MAX_QUANTILE_SAMPLES:
        values = values[np.random.default_rng(0).integers(len(values), size=MAX_QUANTILE_SAMPLES)]
    return np.sort(values)


def compute_quantile(sorted_values: Float32Array, quantile: float, zero_count: float = 0) -> float:
    """Return the quantile of `sorted_values` preceded by `zero_count` zeros.

    If `zero_count` is positive, no value may be negative.
    """
    position = quantile * (zero_count + len(sorted_values) - 1) - zero_count
    if position < 0 or not len(sorted_values):
        return 0.0
    low, high = sorted_values[int(position)], sorted_values[min(int(position) + 1, len(sorted_values) - 1)]
    return float(low + (high - low) * np.float32(position % 1))


def _compute_masks(maps: Float32Array, threshold: float) -> NDArray[np.bool_]:
    """Where each map exceeds `threshold`. A peak that interpolation would lose keeps its pixel."""
    masks = resize_bilinear(maps, MASK_SIZE, MASK_SIZE) > threshold
    for mask, values in zip(masks, maps, strict=True):
        peak = np.unravel_index(values.argmax(), values.shape)
        row, column = ((np.array(peak) + 0.5) * MASK_SIZE / values.shape).astype(int)
        mask[row, column] |= values[peak] > threshold
    return masks


def _find_unit_exemplars(
    unit: UnitActivations, is_eligible: Any, count: int, mask_size: int, threshold: float | None
) -> tuple[Any, Any, float]:
    """Return one unit's top `count` examples, their packed masks, and its activation quantile."""
    is_retained = is_eligible[unit.example_indices]
    examples, maps = (
        (unit.example_indices, unit.maps)
        if is_retained.all()
        else (unit.example_indices[is_retained], unit.maps[is_retained])
    )
    sorted_values = sample_sorted_values(maps)
    zero_count = np.count_nonzero(is_eligible) - len(examples)
    quantile = compute_quantile(
        sorted_values, ACTIVATION_QUANTILE, zero_count * len(sorted_values) / max(len(examples), 1)
    )
    peaks = maps.max((1, 2))
    candidates = np.flatnonzero(peaks > (0 if zero_count or not len(peaks) else maps.min()))
    if len(candidates) > count > 0:
        candidates = candidates[peaks[candidates] >= np.partition(peaks[candidates], -count)[-count]]
    top = candidates[np.argsort(-peaks[candidates], kind="stable")[:count]]
    top_examples = np.full(count, -1)
    masks = np.zeros((count, mask_size * mask_size), bool)
    top_examples[: len(top)] = examples[top]
    if mask_size and len(top):
        if threshold is None:  # a unit that saturates has nothing above its quantile
            threshold = quantile if quantile < sorted_values[-1] else (sorted_values[0] + quantile) / 2
        masks[: len(top)] = _compute_masks(maps[top], threshold).reshape(len(top), -1)
    return top_examples, np.packbits(masks, 1), quantile


def find_exemplars(
    activations: Activations,
    count: int,
    workers: int | None,
    is_eligible: Any = None,
    thresholds: Sequence[float | None] = (),
) -> Exemplars:
    """Find the top `count` examples of each unit, among those where `is_eligible` is True.

    A unit's mask is where it exceeds its entry of `thresholds`, or by default its activation quantile.
    """
    thresholds = thresholds or [None] * activations.unit_count
    is_eligible = np.ones(activations.example_count, bool) if is_eligible is None else is_eligible
    mask_size = 0 if activations.is_flat else MASK_SIZE

    def find_block_exemplars(block: UnitBlock) -> list[tuple[Any, Any, float]]:
        return [
            _find_unit_exemplars(unit, is_eligible, count, mask_size, thresholds[index])
            for index, unit in block
        ]

    unit_results = map_unit_blocks(find_block_exemplars, activations, workers, "Exemplars", local=True)
    examples, masks, quantiles = map(np.array, zip(*unit_results, strict=True))
    return Exemplars(examples, masks, quantiles.astype(np.float32))


def unpack_masks(masks: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Unpack masks to shape (..., MASK_SIZE, MASK_SIZE). The masks of a flat layer are all True."""
    if not masks.shape[-1]:
        return np.ones((*masks.shape[:-1], MASK_SIZE, MASK_SIZE), bool)
    return np.unpackbits(masks, -1).reshape(*masks.shape[:-1], MASK_SIZE, MASK_SIZE).astype(bool)


def create_thumbnails(sources: Sequence[ImageSource], box: Box, workers: int | None) -> list[bytes]:
    """Return a JPEG file of the part `box` of each image."""

    def encode_thumbnail(source: ImageSource) -> bytes:
        file = io.BytesIO()
        image = source.load_crop((THUMBNAIL_SIZE, THUMBNAIL_SIZE), box)
        image.info.clear()  # keep metadata, such as comments and location, out of reports
        image.save(file, "JPEG", quality=70)
        return file.getvalue()

    with allow_large_images():
        return parallel_map(
            encode_thumbnail,
            {source.name: source for source in sources},
            workers,
            "Thumbnails",
            threads=True,
            local=True,
        )
