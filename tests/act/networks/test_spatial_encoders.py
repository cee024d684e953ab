"""Preprocessing of images and grids."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from groundling.act.envs.observations import ObservationSpec
from groundling.act.networks.spatial_encoders import ImageEncoder, _find_unique_rows


@given(
    arrays(np.uint8, st.tuples(st.integers(1, 30), st.integers(1, 4)), elements=st.sampled_from([0, 1, 255]))
)
def test_find_unique_rows_returns_distinct_rows_and_inverse(cells):
    unique_rows, inverse_indices = _find_unique_rows(cells)
    assert (unique_rows[inverse_indices] == cells).all()
    assert len(unique_rows) == len(np.unique(cells, axis=0))


@pytest.mark.parametrize(("shape", "block"), [((16, 32, 3), (16, 4)), ((24, 16, 1), (8, 8))])
def test_image_patches_are_ordered_by_location(shape, block):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    encoder = ImageEncoder(ObservationSpec(["a"], "picture", shape, 0, 255))
    corners = np.ndindex(shape[0] // block[0], shape[1] // block[1], block[0] // 4, block[1] // 4)
    expected = [
        image[block[0] * block_row + 4 * patch_row :, block[1] * block_column + 4 * patch_column :][
            :4, :4
        ].ravel()
        for block_row, block_column, patch_row, patch_column in corners
    ]
    assert (encoder.preprocess_array(image[None])[0].numpy() == expected).all()
