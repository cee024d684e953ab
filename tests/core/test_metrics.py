import pytest

from groundling.core import metrics


def test_statistics_agree_with_worked_examples():
    assert metrics.compute_wilson_interval(5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4)
    assert metrics.compute_calibration_error(
        [0.95, 0.95, 0.5, 0.5], [True, False, True, False]
    ) == pytest.approx(0.225)
    assert metrics.bootstrap_mean_interval([0.0, 1.0] * 50) == pytest.approx((0.4, 0.6), abs=0.02)
