from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groundling.segment.metrics import compute_span_metrics, split_evenly


@st.composite
def generate_spans(draw):
    boundaries = [0, *sorted(draw(st.sets(st.integers(1, 39), max_size=6))), 40]
    return [(a, b, draw(st.sampled_from("xyz"))) for a, b in pairwise(boundaries)]


@given(generate_spans(), generate_spans())
def test_accuracy_is_fraction_of_correct_steps(expected, predicted):
    expected_labels, predicted_labels = (
        [label for a, b, label in spans for _ in range(a, b)] for spans in (expected, predicted)
    )
    result = compute_span_metrics([(expected, predicted)])
    assert result["accuracy"] == pytest.approx(
        np.mean(np.array(expected_labels) == np.array(predicted_labels))
    )
    assert all(0 <= value <= 1 for value in result.values())


@given(generate_spans())
def test_identical_spans_score_one_on_every_metric(expected):
    assert set(compute_span_metrics([(expected, expected)]).values()) == {1}


def test_f1_needs_half_the_union_and_gaps_are_not_scored():
    expected = [(0, 10, "a"), (10, 40, "b")]
    assert compute_span_metrics([(expected, split_evenly("ab", 40))])["f1"] == 1
    assert compute_span_metrics([(expected, [(0, 21, "a"), (21, 40, "b")])])["f1"] == 0.5
    assert compute_span_metrics([([(0, 10, "a")], [(0, 12, "a"), (12, 40, "b")])])["accuracy"] == 1
