"""A real Dask cluster of two workers on loopback, and the choice of a device."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers import drop_columns, make_episodes

import groundling
from groundling import InputError, worlds
from groundling.runtime import cluster, progress
from groundling.runtime.parallel import TaskError, parallel_map
from groundling.segment import segmenter
from groundling.synthesize.search import solver


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Workers have a directory of their own, and are started again when they die."""
    directory = tmp_path_factory.mktemp("dask")
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", "scheduler.json"]
    with ExitStack() as stack:
        for role in (["scheduler", "--port", "0"], ["worker", "--nworkers", "2", "--nthreads", "1"]):
            command = [sys.executable, "-m", "dask", *role, *common]
            process = subprocess.Popen(
                command, cwd=directory, stderr=subprocess.DEVNULL, start_new_session=True
            )
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        while not ((file := directory / "scheduler.json").exists() and file.read_text()):
            assert process.poll() is None
            time.sleep(0.1)
        yield json.loads(file.read_text())["address"]


@pytest.fixture
def sent(monkeypatch):
    """How many tasks went to the cluster."""
    counts, send = [], cluster.Cluster.map_tasks

    def count_and_map(self, function, tasks, threads):
        counts.append(len(tasks))
        return send(self, function, tasks, threads)

    monkeypatch.setattr(cluster.Cluster, "map_tasks", count_and_map)
    return counts


def test_a_worker_killed_midway_changes_no_result(address, tmp_path):
    def compute_square(number):
        if number == 5 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return number**2, os.getpid()

    with groundling.using(cluster=address):
        results = parallel_map(compute_square, {f"task {index}": index for index in range(20)}, None, "")
    assert [value for value, _ in results] == [index**2 for index in range(20)]
    assert results[5][1] != int((tmp_path / "killed").read_text())
    assert os.getpid() not in {process for _, process in results}


def test_a_failure_on_a_worker_names_its_task(address):
    with groundling.using(cluster=address), pytest.raises(TaskError, match="second: ZeroDivisionError"):
        parallel_map(lambda number: 1 / number, {"first": 1, "second": 0}, None, "")


def run_follower():
    rows = [*worlds.experience("records", 30), *worlds.commands("records", 12)]
    return groundling.Follower(workers=1).cross_validate(rows, 3).metrics


def run_segmenter():
    rows = make_episodes(3) + drop_columns(make_episodes(9, seed=1), "spans")
    return groundling.Segmenter().fit(rows).predict(rows)


def run_synthesizer():
    rows = [
        {"task": task, "input": name, "output": task.format(*name.split()) if index < 2 else None}
        for task in ("{1}, {0}", "{0[0]}. {1}", "{0}!")
        for index, name in enumerate(["Ada Lovelace", "Emile Borel", "Alan Turing"])
    ]
    return groundling.Synthesizer(workers=1).fit(rows).predict(rows)


def run_explainer():
    concepts = np.random.default_rng(0).random((300, 6)) < 0.3
    np.save("units.npy", np.tile(concepts[:, :3] | concepts[:, 3:], 30).astype(np.float32))
    rows = [dict(zip("abcdef", row, strict=True)) for row in concepts.astype(int).tolist()]
    job = groundling.Explainer(encoder="words").fit(rows, activations="units.npy")
    return job.rows, job.predict(rows[:200], activations=np.load("units.npy")[:200])


@pytest.mark.parametrize("run_job", [run_follower, run_segmenter, run_synthesizer, run_explainer])
def test_a_cluster_gives_the_local_result(address, working_directory, monkeypatch, sent, run_job):
    monkeypatch.setattr(segmenter, "STEPS_PER_TASK", 500)
    monkeypatch.setattr(solver, "MIN_PARALLEL_BUDGET", 0)
    local = run_job()
    with groundling.using(cluster=address):
        assert run_job() == local
    assert max(sent) > 1


def test_the_option_reaches_the_map(address, cli, sent):
    groundling.write(worlds.commands("records", 8), "rows.jsonl")
    local = cli("follow", "rows.jsonl", "--folds", 2, "--workers", 1)
    assert cli("follow", "rows.jsonl", "--folds", 2, "--cluster", address).out == local.out
    assert sent == [2]


def test_a_wrong_address_or_device_is_one_line(cli):
    Path("rows.csv").write_text("text,label\nup,up\n")
    assert cli("match", "rows.csv", "--cluster", "nonsense://").status == 2
    status, _, error_text = cli("match", "rows.csv", "--device", "cuda:99")
    assert status == 2 and "finds no device 'cuda:99' here; choose from cpu" in error_text
    with pytest.raises(InputError, match="no device"), groundling.using(device="gpu"):
        pass


def test_a_deadline_means_the_same_on_a_machine_with_another_uptime(monkeypatch):
    sent = pickle.dumps(progress.Deadline.from_minutes(10))
    monkeypatch.setattr(progress.time, "monotonic", lambda: 5.0)
    assert pickle.loads(sent).end_time == pytest.approx(605, abs=60)


def test_blas_that_is_loaded_later_is_limited():
    script = """
from threadpoolctl import threadpool_info, threadpool_limits
from groundling.runtime.thread_pools import limit_blas_threads
with limit_blas_threads():
    pass
import scipy.linalg
with threadpool_limits(2, "blas"), limit_blas_threads():
    print({pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "{1}"
