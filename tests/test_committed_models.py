"""Models that a release saved, in tests/models, load and reproduce their stored predictions.

Those of the Agent's default method and of the unit jobs are replayed beside their own contracts.
"""

import json

import pytest
import torch
from helpers import PREDICT_SCRIPT, list_committed_versions, run_python
from models.replay import MODELS_DIRECTORY, REPLAY_FUNCTIONS

import groundling
from groundling.core import model_store
from groundling.describe import captioner
from groundling.jobs import JOB_CLASS_NAMES

TORCH_MODELS = [(name, version) for name in REPLAY_FUNCTIONS for version in list_committed_versions(name)]
JOB_MODELS = [(name, version) for name in JOB_CLASS_NAMES for version in list_committed_versions(name)]

# The decimal places to which each job rounds its probabilities.
DECIMAL_PLACES = {"follow": 4, "match": 3, "rescore": 4, "segment": 4, "synthesize": 4, "translate": 3}
TORCH_DECIMAL_PLACES = 4

# The keys that hold a job's answer. A Translator's row names its own under `translated`.
ANSWER_KEYS = {
    "follow": ["after", "rule"],
    "match": ["label", "best"],
    "rescore": ["label", "posterior"],
    "segment": ["spans", "span_confidence"],
    "synthesize": ["output", "outputs", "program", "doubtful", "rivals"],
    "translate": ["translated", "unexplained"],
}


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def approximate_floats(value, tolerance):
    if isinstance(value, dict):
        return {key: approximate_floats(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [approximate_floats(item, tolerance) for item in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


def assert_rows_match(actual_rows, expected_rows, decimal_places):
    """Compare the stored keys, so that a release may add a column.

    Another processor sums float32 values in another order, so it may round to the adjacent value.
    """
    tolerance = 1.5 * 10**-decimal_places
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert {key: actual[key] for key in expected} == approximate_floats(expected, tolerance)


def remove_answer(row, job_name):
    answer_keys = {*ANSWER_KEYS[job_name], row.get("translated"), "confidence", "filled", "written"}
    if "steps" not in row:  # a plan is an input beside steps, and otherwise the answer to a goal
        answer_keys.add("plan")
    return {key: value for key, value in row.items() if key not in answer_keys}


@pytest.mark.parametrize("hash_seed", ["1", "2"])
@pytest.mark.parametrize(
    ("job_name", "version"), [model for model in JOB_MODELS if model[0] in DECIMAL_PLACES]
)
def test_committed_models_reproduce_their_predictions(job_name, version, hash_seed, tmp_path):
    """From the filled rows, and from rows without their answers, which cannot be merely echoed."""
    model_directory = MODELS_DIRECTORY / f"{job_name}-{version}"
    filled_path, unfilled_path = model_directory.with_suffix(".jsonl"), tmp_path / "unfilled.jsonl"
    expected_rows = read_json_lines(filled_path)
    unfilled_path.write_text("\n".join(json.dumps(remove_answer(row, job_name)) for row in expected_rows))
    output = run_python(PREDICT_SCRIPT, model_directory, filled_path, unfilled_path, PYTHONHASHSEED=hash_seed)
    from_filled, from_unfilled = json.loads(output)
    assert_rows_match(from_filled, expected_rows, DECIMAL_PLACES[job_name])
    stored_values = [{key: value for key, value in row.items() if value is not None} for row in expected_rows]
    assert_rows_match(from_unfilled, stored_values, DECIMAL_PLACES[job_name])


@pytest.mark.parametrize(("name", "version"), TORCH_MODELS)
def test_committed_torch_models_reproduce_their_predictions(name, version, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch.load unpickles its file"))
    model_directory = MODELS_DIRECTORY / f"{name}-{version}"
    examples = read_json_lines(model_directory.with_suffix(".jsonl"))
    actual_rows = REPLAY_FUNCTIONS[name](groundling.load(model_directory), [e["input"] for e in examples])
    assert_rows_match(actual_rows, [example["expected"] for example in examples], TORCH_DECIMAL_PLACES)


def test_captioner_has_its_released_sizes():
    """A model does not record them, and the committed one is replayed with smaller ones."""
    assert (captioner.EMBEDDING_SIZE, captioner.HIDDEN_SIZE) == (128, 512)


def test_every_committed_model_is_replayed():
    committed = {path.parent.name for path in MODELS_DIRECTORY.glob(f"*/{model_store.MANIFEST_NAME}")}
    replayed = [*JOB_MODELS, *TORCH_MODELS]
    assert committed == {f"{name}-{version}" for name, version in replayed}


@pytest.mark.parametrize("name", [*JOB_CLASS_NAMES, *REPLAY_FUNCTIONS])
def test_released_model_is_saved_in_the_current_format_with_nothing_lost(name, tmp_path):
    """A changed tag or stored key fails here. It needs a new format version, and a migration."""
    expected = json.loads((MODELS_DIRECTORY / "migrated_checksums.json").read_bytes())[name]
    for source in (MODELS_DIRECTORY / f"{name}-1", tmp_path):
        groundling.load(source).save(tmp_path)
        assert model_store.read_manifest(tmp_path)["sha256"] == expected
