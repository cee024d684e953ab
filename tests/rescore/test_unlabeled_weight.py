import pytest
from helpers import drop_columns

from groundling import Rescorer
from groundling.worlds import rooms


def fit_and_evaluate(row_count=300, listed_count=None, **classifier_settings):
    """Fit without labels, on rows that list their `listed_count` best scores, and measure the gain."""
    rows = [
        row | {"scores": dict(sorted(row["scores"].items(), key=lambda item: -item[1])[:listed_count])}
        for row in rooms.detections(row_count + 2000, **classifier_settings)
    ]
    rescorer = Rescorer(prior=rooms.prior()).fit(drop_columns(rows[:row_count], "label"))
    return rescorer, rescorer.evaluate(rows[row_count:])["gain"]


@pytest.mark.parametrize("row_count", [10, 300])
@pytest.mark.parametrize("listed_count", [None, 4])
@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_prior_is_added_only_where_the_classifier_lacks_it(row_count, listed_count, temperature):
    _, gain = fit_and_evaluate(row_count, listed_count, temperature=temperature)
    assert gain > 0.05
    rescorer, gain = fit_and_evaluate(row_count, listed_count, temperature=temperature, prior_weight=1)
    assert gain > (-0.005 if row_count > 10 else -0.02)
    assert any("already include the prior" in note for note in rescorer.notes)


def test_weight_is_the_part_that_the_classifier_lacks():
    weights = [fit_and_evaluate(prior_weight=weight)[0].weight for weight in (0, 0.5, 1)]
    assert weights == pytest.approx([0.5, 0.25, 0], abs=0.1)
