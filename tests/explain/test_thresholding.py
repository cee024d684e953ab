"""The thresholding kernels, against NumPy reference implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse

from groundling.data.activations import UnitActivations
from groundling.explain.concepts import ConceptMatrix
from groundling.explain.formula_selection import FOLD_COUNT, ConceptFolds, FormulaSelector
from groundling.explain.permutation import count_shuffled_hits
from groundling.explain.thresholding import _compute_otsu_threshold
from groundling.units.exemplars import compute_quantile, resize_bilinear

SEEDS = st.integers(0, 10**6)


@given(SEEDS, st.integers(1, 7), st.integers(1, 7))
def test_active_cells_match_upsampled_maps(seed, height, width):
    rng = np.random.default_rng(seed)
    maps = rng.normal(size=(6, height, width)).astype(np.float32)
    example_folds = np.array([0, 1, 2, 3, FOLD_COUNT, FOLD_COUNT])
    regions = rng.integers(3, size=(6, 40, 56), dtype=np.uint16)
    concepts = ConceptMatrix("abc", sparse.csr_array(rng.random((18, 3)) < 0.5), regions, np.arange(0, 19, 3))
    folds = ConceptFolds(concepts, example_folds, (height, width), np.arange(6), 0)
    hits = FormulaSelector(folds).find_active_cells(UnitActivations(np.arange(6), maps), -0.5)
    pixel_map = folds.pixel_map
    upsampled = resize_bilinear(maps, 40, 56)
    assert np.allclose(
        upsampled,
        [Image.fromarray(unit_map).resize((56, 40), Image.Resampling.BILINEAR) for unit_map in maps],
        atol=1e-5,
    )
    cells = pixel_map.region_cells[concepts.region_starts[:-1, None, None] + regions]
    expected = np.zeros_like(folds.fold_areas)
    np.add.at(expected, (example_folds[:, None, None], cells), upsampled > -0.5)
    assert (hits.counts == expected[:, hits.cells]).all()
    assert hits.counts.sum() == expected.sum()
    example, y, x = hits.sampled_points.T
    assert (upsampled[example, y, x] > -0.5).all()
    assert (example_folds[example] == FOLD_COUNT).all()
    is_inside = rng.random(expected.shape[1]) < 0.5
    shuffled_counts = [
        is_inside[cells[4 + order[example - 4], y, x]].sum() for order in folds.shuffle_plan.group_orders
    ]
    assert (
        count_shuffled_hits(pixel_map, is_inside, hits.sampled_points, folds.shuffle_plan).tolist()
        == shuffled_counts
    )


@given(SEEDS, st.integers(0, 30))
def test_thresholds_include_implicit_zeros_of_sparse_units(seed, zero_count):
    sorted_values = np.sort(np.random.default_rng(seed).exponential(size=20).astype(np.float32))
    dense = np.r_[np.zeros(zero_count), sorted_values]
    assert compute_quantile(sorted_values, 0.95, zero_count) == pytest.approx(
        np.quantile(dense, 0.95), rel=1e-5
    )
    split_index = min(
        range(max(zero_count, 1), len(dense)),
        key=lambda index: index * dense[:index].var() + len(dense[index:]) * dense[index:].var(),
    )
    assert _compute_otsu_threshold(sorted_values, float(zero_count)) == pytest.approx(
        dense[split_index - 1 : split_index + 1].mean()
    )
