import numpy as np

from groundling.describe.class_naming import assign_by_sinkhorn


def test_sinkhorn_assigns_distinct_phrases_to_competing_outputs():
    assert assign_by_sinkhorn(np.array([[3, 2.5, 0], [3, 0, 0]])).tolist() == [1, 0]
    assert assign_by_sinkhorn(np.array([[3, 2.5, 0]])).tolist() == [0]
