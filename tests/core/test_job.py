import pytest
from sklearn.base import clone

import groundling
from groundling import InputError, NotFittedError
from groundling.jobs import JOB_CLASS_NAMES


@pytest.mark.parametrize("class_name", JOB_CLASS_NAMES.values())
def test_params_can_be_read_set_and_cloned(class_name):
    job = getattr(groundling, class_name)(seed=3)
    assert job.set_params(minutes=2) is job
    assert (job.get_params()["seed"], job.minutes) == (3, 2)
    assert clone(job).get_params() == job.get_params()
    with pytest.raises(InputError, match="minutes"):
        job.set_params(seed=4, minutes=-1)
    with pytest.raises(InputError, match="did you mean 'seed'"):
        job.set_params(sed=4)
    assert job.seed == 3


@pytest.mark.parametrize(
    "call_unfitted",
    [
        lambda: groundling.Matcher(encoder="words").evaluate([{"text": "stop", "label": "halt"}]),
        lambda: groundling.Translator().evaluate([{"situation": [1], "message": "a"}]),
        lambda: groundling.Explainer().rows,
        lambda: groundling.Describer().find("dog"),
        lambda: groundling.Agent().policy(),
    ],
)
def test_method_that_needs_a_fitted_job_says_so(call_unfitted):
    with pytest.raises(NotFittedError, match="call fit"):
        call_unfitted()
