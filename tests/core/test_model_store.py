import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python

from groundling import InputError, load
from groundling.core import model_store


def model(number):
    return model_store.SavedModel(
        "follow", {"method": "rules"}, {"number": number}, {"weights": np.full(3, number)}
    )


def test_saving_again_leaves_only_the_new_model(tmp_path):
    model_store.save_model(model(1), tmp_path)
    model_store.save_model(model(2), tmp_path)
    assert model_store.load_model(tmp_path).arrays["weights"].tolist() == [2, 2, 2]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("renames", range(3))
def test_a_save_that_is_cut_off_leaves_the_earlier_model(tmp_path, monkeypatch, renames):
    model_store.save_model(model(1), tmp_path)
    allowed, rename = iter(range(renames)), Path.replace

    def dying(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # a killed process tidies nothing
        model_store.save_model(model(2), tmp_path)
    assert model_store.load_model(tmp_path).state == {"number": 1}
    model_store.save_model(model(3), tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["thesis.tex", "model.json"])
def test_a_users_folder_is_never_saved_over(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="no part of a model"):
        model_store.save_model(model(1), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


@pytest.mark.parametrize("pattern", ["model.json", "state-*", "arrays-*"])
def test_a_file_cut_short_is_named(tmp_path, pattern):
    model_store.save_model(model(1), tmp_path)
    [path] = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match=f"{path.name}: .*cut short"):
        load(tmp_path)


@pytest.mark.parametrize("change", [{"format_version": model_store.FORMAT_VERSION + 1}, {"job": "os.system"}])
def test_a_model_from_a_newer_release_is_refused(tmp_path, change):
    model_store.save_model(model(1), tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(model_store.read_manifest(tmp_path) | change))
    with pytest.raises(InputError, match="upgrade Groundling"):
        load(tmp_path)


def load_number(directory):
    loaded = model_store.load_model(directory)
    assert loaded.arrays["weights"].tolist() == [loaded.state["number"]] * 3
    return loaded.state["number"]


SAVE_REPEATEDLY = """
import sys
from pathlib import Path
import numpy as np
from groundling.core import model_store as store

directory, number = Path(sys.argv[1]), int(sys.argv[2])
for _ in range(20):
    arrays = {"weights": np.full(3, number)}
    store.save_model(store.SavedModel("follow", {"method": "rules"}, {"number": number}, arrays), directory)
    store.load_model(directory)
"""


def save_in_process(directory, number):
    run_python(SAVE_REPEATEDLY, directory, number)


def save_in_thread(directory, number):
    for _ in range(20):
        model_store.save_model(model(number), directory)


@pytest.mark.parametrize("save", [save_in_process, save_in_thread])
def test_concurrent_saves_and_loads_always_see_a_complete_model(tmp_path, save):
    model_store.save_model(model(0), tmp_path)
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(save, tmp_path, number) for number in (1, 2, 3)]
        while not all(future.done() for future in futures):
            assert load_number(tmp_path) in (0, 1, 2, 3)
    assert [future.exception() for future in futures] == [None] * 3
    assert load_number(tmp_path) in (1, 2, 3)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(("restores_first_model", "expected"), [(False, 2), (True, 1)])
def test_load_retries_when_a_save_removes_its_files(tmp_path, monkeypatch, restores_first_model, expected):
    model_store.save_model(model(1), tmp_path)
    read_bytes = Path.read_bytes

    def save_then_read(path):
        if not path.name.startswith("arrays-"):
            return read_bytes(path)
        monkeypatch.undo()
        model_store.save_model(model(2), tmp_path)
        try:
            return read_bytes(path)
        finally:
            if restores_first_model:
                model_store.save_model(model(1), tmp_path)

    monkeypatch.setattr(Path, "read_bytes", save_then_read)
    assert load_number(tmp_path) == expected


def test_load_writes_nothing(tmp_path):
    model_store.save_model(model(1), tmp_path)
    os.utime(tmp_path, (0, 0))
    assert load_number(tmp_path) == 1
    assert tmp_path.stat().st_mtime == 0


def test_ctrl_c_during_a_save_is_raised_after_the_save(tmp_path, monkeypatch):
    model_store.save_model(model(1), tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model_store.save_model(model(2), tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert load_number(tmp_path) == 2
    assert len(list(tmp_path.iterdir())) == 3
