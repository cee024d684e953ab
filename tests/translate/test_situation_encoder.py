import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from groundling.translate.situation_encoder import SituationEncoder, detect_one_hot_widths


@given(st.lists(st.integers(2, 5), min_size=1, max_size=4))
def test_one_hot_codes_are_decoded(widths):
    values = np.arange(60)[:, None] % widths
    matrix = np.hstack([np.eye(width)[column] for width, column in zip(widths, values.T, strict=True)])
    assert detect_one_hot_widths(matrix) == widths
    assert (SituationEncoder.fit(matrix).compute_codes(matrix) == values).all()
