import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groundling import InputError
from groundling.core.cross_validation import partition, split_folds


@given(st.lists(st.sampled_from("abc"), min_size=5), st.integers(2, 5), st.integers(0, 99))
def test_each_sample_is_tested_once_and_strata_are_spread_evenly(labels, folds, seed):
    masks = np.array(split_folds(len(labels), folds, seed, "rows", labels))
    assert (masks.sum(0) == 1).all() and np.ptp(masks.sum(1)) <= 1
    assert all(np.ptp(masks[:, np.equal(labels, label)].sum(1)) <= 1 for label in set(labels))
    train_labels, test_labels = partition(labels, masks[0])
    assert sorted(train_labels + test_labels) == sorted(labels) and len(test_labels) == masks[0].sum()


@pytest.mark.parametrize("folds", [1, 4])
def test_invalid_fold_count_is_named(folds):
    with pytest.raises(InputError, match=rf"number of episodes \(3\), got {folds}"):
        split_folds(3, folds, 0, "episodes")
