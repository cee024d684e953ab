import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from groundling.describe import phrase_regression


@given(st.integers(0, 10**6))
def test_forward_selection_matches_per_unit_reference(seed):
    rng = np.random.default_rng(seed)
    presence, targets = (
        phrase_regression.standardize_columns(rng.normal(size=(30, count)).astype(np.float32))
        for count in (12, 3)
    )
    selection = phrase_regression._run_forward_selection(presence.T.copy(), targets, targets, 3)
    for target, phrases in zip(targets.T, selection.phrase_indices, strict=True):
        selected = []
        residual = target
        for _ in range(3):
            selected.append(
                max(
                    set(range(12)) - set(selected),
                    key=lambda index, residual=residual: presence[:, index] @ residual,
                )
            )
            columns = presence[:, selected]
            residual = target - columns @ (
                np.linalg.inv(columns.T @ columns + np.eye(len(selected))) @ columns.T @ target
            ).clip(0)
        assert selected == phrases.tolist()
