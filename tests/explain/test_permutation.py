"""The permutation kernel, against a NumPy reference implementation."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from groundling.explain import permutation
from groundling.explain.concepts import ConceptMatrix
from groundling.explain.formula_selection import FOLD_COUNT, ConceptFolds
from groundling.explain.permutation import count_shuffled_hits, plan_shuffles

SEEDS = st.integers(0, 10**6)


@given(SEEDS, st.sampled_from([2, 100]))
def test_shuffles_map_each_document_to_one_document(seed, max_permuted_groups):
    rng = np.random.default_rng(seed)
    groups = rng.integers(8, size=40)
    is_held_out = rng.random(40) < 0.6
    concepts = ConceptMatrix(
        [*map(str, range(40))],
        sparse.eye_array(40, format="csr"),
        np.zeros((40, 1, 1), np.uint16),
        np.arange(41),
    )
    pixel_map = ConceptFolds(concepts, np.where(is_held_out, FOLD_COUNT, 0), (1, 1), groups, 0).pixel_map
    with mock.patch.object(permutation, "MAX_PERMUTED_GROUPS", max_permuted_groups):
        shuffles = plan_shuffles(is_held_out, groups, seed)
    documents = [np.flatnonzero(is_held_out & (groups == group)) for group in np.unique(groups[is_held_out])]
    is_inside = rng.random(40) < 0.5
    expected = []
    for shuffle, offset in enumerate(shuffles.group_offsets):
        order = np.roll(shuffles.group_orders[min(shuffle, len(shuffles.group_orders) - 1)], -offset)
        targets = []
        for index, document in enumerate(documents):
            positions = (np.arange(len(document)) + 0.5) / len(document)
            positions += shuffles.phases[shuffle + index] if shuffle else 0
            target = documents[order[index]]
            targets += [*target[(positions % 1 * len(target)).astype(int)]]
        expected.append(is_inside[pixel_map.region_cells[targets]].sum())
    points = np.c_[np.flatnonzero(is_held_out), np.zeros((is_held_out.sum(), 2), int)]
    assert count_shuffled_hits(pixel_map, is_inside, points, shuffles).tolist() == expected
    assert expected[0] == is_inside[pixel_map.region_cells[is_held_out]].sum()
