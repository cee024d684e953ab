import numpy as np
import pytest

from groundling.follow.examples import TransitionExample
from groundling.follow.reservoir import TransitionReservoir
from groundling.follow.scoring.transition_model import RESERVOIR_LIMIT


def test_reservoir_is_bounded_and_uniform_over_stream():
    reservoir = TransitionReservoir(seed=0)
    for index in range(4 * RESERVOIR_LIMIT.max_count):
        reservoir.add_example(TransitionExample(str(index), "", "0", ""))
    indices = [int(before) for before, _ in reservoir.take_snapshot()]
    assert len(indices) == RESERVOIR_LIMIT.max_count
    assert np.mean(indices[:1000]) == pytest.approx(2 * RESERVOIR_LIMIT.max_count, rel=0.06)
