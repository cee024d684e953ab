"""The null distribution of a formula's overlap: held-out examples, shuffled against their concepts.

Examples of one document are not independent, so whole documents are permuted. Each example moves to the same
relative position in the other document, rotated by a random amount so that position itself can be explained.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import IntArray
from groundling.explain.thresholding import PixelCellMap
from groundling.runtime.jit import jit
from groundling.units.significance import SHUFFLE_COUNT

MAX_PERMUTED_GROUPS = 2000  # more are permuted once, and then rotated


class ShufflePlan(NamedTuple):
    """The shuffles of a permutation test. The first is the identity."""

    example_groups: IntArray  # for each example of the probe; meaningless unless it is held out
    relative_positions: NDArray[np.float64]  # for each example, from 0 to 1 within its group
    members: IntArray  # the held-out examples, group by group
    group_starts: IntArray  # into `members`, with its length last
    group_orders: IntArray  # a permutation for each shuffle; the last serves all later shuffles
    group_offsets: IntArray  # for each shuffle, the rotation of its permutation
    phases: NDArray[np.float64]  # the rotation within a group, at the index `shuffle + group`


def plan_shuffles(is_held_out: NDArray[np.bool_], groups: IntArray, seed: int) -> ShufflePlan:
    """`groups` has a number for each example, which is equal for the examples of one document."""
    rng = np.random.default_rng(seed)
    held_out = np.flatnonzero(is_held_out)
    _, held_out_groups, sizes = np.unique(groups[held_out], return_inverse=True, return_counts=True)
    members = held_out[np.argsort(held_out_groups, kind="stable")]
    count = len(sizes)
    starts = np.cumulative_sum(sizes, include_initial=True)
    example_groups = np.zeros(len(groups), np.int64)
    positions = np.zeros(len(groups))
    example_groups[held_out] = held_out_groups
    positions[members] = (np.arange(len(members)) - starts[:-1].repeat(sizes) + 0.5) / sizes.repeat(sizes)
    offsets = np.zeros(SHUFFLE_COUNT + 1, np.int64)
    if count > MAX_PERMUTED_GROUPS:
        offsets[1:] = rng.integers(1, count, size=SHUFFLE_COUNT)
    orders = [rng.permutation(count) for _ in range(1 if count > MAX_PERMUTED_GROUPS else SHUFFLE_COUNT)]
    phases = rng.random(count + SHUFFLE_COUNT)
    return ShufflePlan(
        example_groups, positions, members, starts, np.stack([np.arange(count), *orders]), offsets, phases
    )


@jit
def count_shuffled_hits(
    pixel_map: PixelCellMap, is_inside: Any, points: IntArray, shuffles: ShufflePlan
) -> IntArray:
    """For each shuffle, the `points` (example, row, column) that land in a cell where `is_inside` holds."""
    counts = np.zeros(len(shuffles.group_offsets), np.int64)
    group_count = shuffles.group_orders.shape[1]
    groups, positions = shuffles.example_groups[points[:, 0]], shuffles.relative_positions[points[:, 0]]
    for shuffle, offset in enumerate(shuffles.group_offsets):
        order = shuffles.group_orders[min(shuffle, len(shuffles.group_orders) - 1)]
        for index, group in enumerate(groups):
            target = order[group + offset - (group_count if group + offset >= group_count else 0)]
            start = shuffles.group_starts[target]
            step = 0
            size = shuffles.group_starts[target + 1] - start
            if size > 1:
                phase = shuffles.phases[shuffle + group] if shuffle else 0.0
                step = int((positions[index] + phase) * size) % size
            example = shuffles.members[start + step]
            region = pixel_map.region_maps[example, points[index, 1], points[index, 2]]
            counts[shuffle] += is_inside[pixel_map.region_cells[pixel_map.region_starts[example] + region]]
    return counts
