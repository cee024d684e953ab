"""Fuzz tests: corrupt files and invalid cells give a result or an `InputError`.

`$GROUNDLING_FUZZ` sets the number of iterations.
"""

import json
import os
import shutil
import signal
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from random import Random

import numpy as np
import pytest
from helpers import drop_columns, make_episodes, run_python

import groundling
from groundling import InputError, worlds
from groundling.data.episodes.demonstrations import Demonstrations
from groundling.follow import follower
from groundling.jobs import JOB_CLASS_NAMES
from groundling.worlds import rooms, signals

ITERATION_COUNT = int(os.environ.get("GROUNDLING_FUZZ", 25))
TIMEOUT_SECONDS = 120
MODELS = Path(__file__).parent / "models"
INSERTED_BYTES = [
    *(bytes([byte]) for byte in b'\0\n\r\t",;[]{}\\\xff'),
    b"NaN",
    b"1e999",
    b"\\ud800",
    b"[" * 3000,
    b"9" * 5000,
]
EDGE_CASE_CELLS = [
    *(
        None,
        True,
        0,
        -1,
        2**70,
        0.5,
        1e308,
        float("nan"),
        float("inf"),
        "",
        " ",
        "x",
        "\ud800",
        "1:99",
        "(not (a",
    ),
    *(
        [],
        {},
        [[]],
        [None],
        [[1], [1, 2]],
        ["a", 1],
        [[0, 1]],
        [[0, 1, None]],
        {"a": None},
        {"a": [{}]},
        {"": "b"},
    ),
]


@contextmanager
def allow_input_error():
    """Suppress `InputError` in the block, and fail on any other exception or after `TIMEOUT_SECONDS`."""

    def raise_timeout(*_):
        raise AssertionError(f"timed out after {TIMEOUT_SECONDS} s")

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(TIMEOUT_SECONDS)
    try:
        with suppress(InputError):
            yield
    finally:
        signal.alarm(0)


def corrupt_bytes(data, rng):
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(data) + 1)
        if rng.random() < 0.5:  # the same length, so that a binary file's offsets still hold
            data = data[:index] + rng.randbytes(1) + data[index + 1 :]
        else:
            data = (
                data[:index] + rng.choice([b"", *INSERTED_BYTES]) + data[index + rng.choice([0, 1, 9, 999]) :]
            )
    return data


def mutate_value(value, rng):
    """Return a copy of `value` with one element, at any depth, replaced by an edge case."""
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.3:
        return deepcopy(rng.choice(EDGE_CASE_CELLS))
    value = value.copy()
    key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
    value[key] = mutate_value(value[key], rng)
    return value


def mutate_rows(rows, rng):
    rows = [*rows]
    index = rng.randrange(len(rows))
    name = rng.choice([*rows[index]])
    rows[index] = rows[index] | {name: mutate_value(rows[index][name], rng)}
    return rows


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx", ".npz"])
def test_corrupt_file_reads_or_raises_input_error(working_directory, suffix):
    path = Path(f"rows{suffix}")
    rows = [*worlds.commands("records", 3)]
    if suffix == ".npz":
        np.savez_compressed(path, situation=np.eye(3), message=np.eye(3, dtype=int), message_length=[1, 2, 3])
    else:
        groundling.write(rows, path)
    valid_bytes = path.read_bytes()
    assert len(groundling.read(path)) == 3
    for seed in range(4 * ITERATION_COUNT):
        path.write_bytes(corrupt_bytes(valid_bytes, Random(seed)))
        with allow_input_error():
            assert all(isinstance(row, dict) for row in groundling.read(path))


def build_task_rows():
    return [{"task": "t", "text": "shout", "examples": [["a", "A"], ["b", "B"]], "inputs": ["c"]}]


JOB_CASES = {
    "follow": ({}, lambda: [row | {"speaker": "a"} for row in worlds.commands("records", 3)]),
    "match": ({"encoder": "words"}, lambda: [{"text": "go up", "label": [1]}, {"text": "go", "label": "b"}]),
    "segment": ({}, lambda: make_episodes(1) + drop_columns(make_episodes(1, seed=1), "spans")),
    "synthesize": ({"effort": 0.02}, build_task_rows),
    "translate": ({}, lambda: [*signals.messages(4), *signals.texts(3)]),
    "rescore": ({"prior": rooms.prior()}, lambda: [row | {"group": "g"} for row in rooms.detections(3)]),
}


@pytest.mark.parametrize("job", JOB_CASES)
def test_mutated_cell_predicts_or_raises_input_error(job):
    settings, build_rows = JOB_CASES[job]
    rows = build_rows()
    for seed in range(ITERATION_COUNT):
        mutated_rows = mutate_rows(rows, Random(seed))
        with allow_input_error():
            filled = (
                getattr(groundling, JOB_CLASS_NAMES[job])(**settings, workers=1)
                .fit(mutated_rows)
                .predict(mutated_rows)
            )
            assert len(filled) == len(mutated_rows)


def test_mutated_auxiliary_table_loads_or_raises_input_error():
    episodes = drop_columns(make_episodes(1), "spans")
    labels = [
        {"episode": "0-0", "text": "a", "start_s": "0:01", "end": 30, "written": "1 to 30: a", "filled": True}
    ]
    log = [
        row | {"derivation": "(and red (not ball))", "candidates": [row["situation"]], "chosen": [0]}
        for row in signals.messages(4)
    ]
    programs = [
        {"text": "go up", "one": "(up x)", "other": ["a", 1]},
        {"text": "go", "one": "f(x)", "other": "b"},
    ]
    for rng in map(Random, range(ITERATION_COUNT)):
        with allow_input_error():
            assert len(Demonstrations(episodes, (), mutate_rows(labels, rng)).episodes) == 1
        with allow_input_error():
            assert groundling.Rescorer(prior=mutate_rows(rooms.prior()[:3], rng)).prior
        with allow_input_error():
            assert groundling.structure(mutate_rows(log, rng), workers=1).rows
        with allow_input_error():
            assert groundling.rank_libraries(mutate_rows(programs, rng), folds=2)


@pytest.mark.parametrize("job", JOB_CLASS_NAMES)
def test_mutated_manifest_loads_or_raises_input_error(working_directory, job):
    shutil.copytree(MODELS / f"{job}-1", "model")
    manifest = json.loads(Path("model/model.json").read_text())
    for seed in range(2 * ITERATION_COUNT):
        Path("model/model.json").write_text(json.dumps(mutate_value(manifest, Random(seed))))
        with allow_input_error():
            assert groundling.load("model").name == job


KILL_DURING_SAVE = """
import itertools, os, shutil, signal, sys, warnings
from pathlib import Path
import groundling
from groundling.core import model_store

warnings.simplefilter("ignore", DeprecationWarning)  # about forking while NumPy has threads
def load_checksums(directory):
    groundling.load(directory)
    return model_store.read_manifest(Path(directory))["sha256"]

for new_path, old_path in itertools.pairwise(sys.argv[1:]):
    job = groundling.load(new_path)
    job.save("expected")
    checksums = [load_checksums(old_path), load_checksums("expected")]
    loaded_versions = []
    for step in itertools.count():
        shutil.rmtree("model", ignore_errors=True)
        shutil.copytree(old_path, "model")
        if not (child_pid := os.fork()):
            steps = itertools.count()
            def kill_at_step(event, _):
                if event in ("open", "os.rename", "os.remove") and next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
            sys.addaudithook(kill_at_step)
            job.save("model")
            os._exit(0)
        if not os.waitpid(child_pid, 0)[1]:
            break
        loaded_versions.append(checksums.index(load_checksums("model")))
        job.save("model")
        assert len(os.listdir("model")) == 3
    print(job.name, loaded_versions[0], loaded_versions[-1], loaded_versions == sorted(loaded_versions))
"""


def test_save_is_atomic_when_killed_at_any_file_operation(working_directory):
    stdout = run_python(KILL_DURING_SAVE, *(MODELS / f"{job}-1" for job in [*JOB_CLASS_NAMES, "follow"]))
    assert stdout.splitlines() == [f"{job} 0 1 True" for job in JOB_CLASS_NAMES]


def test_inputs_over_the_size_limits_raise(working_directory, monkeypatch):
    with Path("huge.csv").open("wb") as file:
        file.truncate(9 << 30)
    with pytest.raises(InputError, match=r"huge\.csv: it holds over 8 GB"):
        groundling.read("huge.csv")
    for name in ("rows.xlsx", "rows.parquet"):
        groundling.write([{"text": f"{index} {'a' * 999}"} for index in range(999)], name)
        with monkeypatch.context() as patch, pytest.raises(InputError, match="it holds over"):
            patch.setattr("groundling.data.formats.MAX_BYTES", 2 * Path(name).stat().st_size)
            groundling.read(name)
    with pytest.raises(InputError, match="3,000,000 units"):
        activations = np.broadcast_to(np.float32(0), (20, 3_000_000))
        groundling.Explainer().fit([{"a": index % 2} for index in range(20)], activations=activations)
    monkeypatch.setattr(follower, "MAX_COMMANDS", 2)
    for learn in (groundling.Follower().fit, groundling.Follower().teach):
        with pytest.raises(InputError, match="over 2 answered commands"):
            learn(worlds.commands("blocks", 3))
