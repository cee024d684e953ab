"""The behavior that every `UnitJob` must have."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import UNIT_JOBS, check_missing_tensor, drop_columns, list_committed_versions, run_python
from planted import OFFLINE, generate_images, get_painted_settings

import groundling
from groundling import InputError
from groundling.core import model_store
from groundling.jobs import JOB_CLASS_NAMES
from groundling.units import batch_sources
from groundling.worlds import shapes

TRAIN_IMAGES = generate_images(100)
TEST_IMAGES = generate_images(40, seed=1)


@pytest.fixture(scope="module", params=UNIT_JOBS)
def job_class(request):
    return getattr(groundling, JOB_CLASS_NAMES[request.param])


@pytest.fixture(scope="module")
def job(job_class):
    return job_class(**get_painted_settings()).fit(TRAIN_IMAGES)


def test_fit_recovers_planted_units(job):
    held_out, control = job.scores[:2]
    for rows in (job.rows, job.predict(TEST_IMAGES)):
        assert [row.get("formula") or row.get("text") for row in rows[:4]] == list(shapes.COLORS)
        assert all(row[held_out] > 0.8 > 0.2 > row[control] for row in rows[:4])
    assert job.cross_validate(TRAIN_IMAGES, 2)[held_out] > 0.7


def test_shuffled_activations_score_at_control_level(job_class):
    shuffled = np.random.default_rng(0).permuted(np.tile(np.arange(100) < 25, (100, 1)), axis=1).T
    report = job_class(**OFFLINE).fit(TRAIN_IMAGES, activations=shuffled).report()
    assert report["hold_on_held_out"] <= 4
    assert report[job_class.scores[0]] == pytest.approx(report[job_class.scores[1]], abs=0.05)


def test_result_depends_on_seed_but_not_on_workers_or_batch_size(job_class, job, monkeypatch):
    monkeypatch.setattr(batch_sources, "PIXELS_PER_BATCH", 7 * 48 * 48)
    rows = job_class(**get_painted_settings(workers=1)).fit(TEST_IMAGES).fit(TRAIN_IMAGES).rows
    assert drop_columns(rows, "threshold") == drop_columns(job.rows, "threshold")
    # PyTorch's rounding depends on the batch size.
    assert [row.get("threshold") for row in rows] == pytest.approx([row.get("threshold") for row in job.rows])
    assert job_class(**get_painted_settings(seed=1)).fit(TRAIN_IMAGES).rows != job.rows


def test_evaluate_and_failed_fit_leave_model_unchanged(job, tmp_path):
    job.save(tmp_path / "before")
    assert job.evaluate(TEST_IMAGES + TRAIN_IMAGES[:5])["seen_in_training"] == 5
    with pytest.raises(InputError):
        job.fit(TRAIN_IMAGES[:3])
    job.rows[0].clear()
    job.save(tmp_path / "after")
    assert model_store.read_manifest(tmp_path / "before") == model_store.read_manifest(tmp_path / "after")


def test_minutes_truncates_capture_and_keeps_all_rows(job_class):
    job = job_class(**get_painted_settings(minutes=1e-9)).fit(generate_images(600, seed=2))
    assert len(job.rows) == 6
    assert "time for 512 of the 600" in job.report().notes[0]


PREDICT_SCRIPT = """
import json, pickle, sys
import groundling
from groundling.worlds import shapes
def load_numba_cache_only(file, load=pickle.load):
    assert file.name.endswith(".nbi"), "only numba's own cache of compiled code is a pickle"
    return load(file)
pickle.load = load_numba_cache_only
jobs = [groundling.load(path) for path in sys.argv[1:]]
assert all(job.find("red") for job in jobs) and "torch" not in sys.modules
for job in jobs:
    job.network = shapes.painted_network()
print(json.dumps([job.predict([scene.picture for scene in shapes.scenes(40, 1)]) for job in jobs]))
"""
MODEL_DIRECTORY = Path(__file__).parent.parent / "models"


def test_moved_and_committed_models_predict_the_same_in_a_new_process(job, tmp_path):
    job.save(tmp_path / "saved")
    shutil.move(tmp_path / "saved", tmp_path / "moved")
    names = [f"{job.name}-{version}" for version in list_committed_versions(job.name)]
    moved, *committed = json.loads(
        run_python(
            PREDICT_SCRIPT,
            tmp_path / "moved",
            *(MODEL_DIRECTORY / name for name in names),
            PYTHONHASHSEED="7",
        )
    )
    assert moved == job.predict(TEST_IMAGES)
    for name, rows in zip(names, committed, strict=True):
        for actual, stored in zip(rows, groundling.read(MODEL_DIRECTORY / f"{name}.jsonl"), strict=True):
            assert actual == stored | {score: pytest.approx(stored[score], abs=2e-3) for score in job.scores}


def test_load_rejects_missing_tensor(job, tmp_path):
    check_missing_tensor(job, tmp_path)


def test_saved_model_contains_no_code_reference_or_path(job_class, working_directory):
    (working_directory / "photos").mkdir()
    for index, image in enumerate(TEST_IMAGES):
        image.save(working_directory / f"photos/{index}.png")
    job_class(**get_painted_settings(network="groundling.worlds.shapes:painted_network")).fit(
        working_directory / "photos"
    ).save("model")
    saved = b"".join(path.read_bytes() for path in Path("model").iterdir())
    assert b"painted_network" not in saved
    assert str(working_directory).encode() not in saved
    model = model_store.load_model(Path("model"))
    model.settings |= {"network": "groundling.worlds.shapes:painted_network", "trust_remote_code": True}
    model_store.save_model(model, Path("model"))
    assert (groundling.load("model").network, groundling.load("model").trust_remote_code) == (None, False)
