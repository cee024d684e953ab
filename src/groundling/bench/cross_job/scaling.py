"""The speedup of two single-threaded workers over one on each parallel job, including worker startup."""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from joblib.externals.loky import get_reusable_executor

import groundling
from groundling import worlds
from groundling.bench.cross_job.workloads import SEED, WORKLOADS
from groundling.bench.segment.signal_protocol import drop_spans
from groundling.core.job import Job
from groundling.reporting.report import Report
from groundling.runtime.progress import track_progress
from groundling.runtime.thread_pools import limit_blas_threads
from groundling.worlds import arms, signals

type WorkloadRunner = Callable[[int], Any]  # its argument is the worker count


def _build_prediction_runner(job: Job, rows: Any) -> WorkloadRunner:
    def run_workload(workers: int) -> Any:
        job.workers = workers
        return [row["confidence"] for row in job.fill(rows)]

    return run_workload


def _prepare_follow(scale: float, directory: Path) -> WorkloadRunner:
    follower = groundling.Follower().fit([*worlds.experience("blocks", 500), *worlds.commands("blocks", 100)])
    queries = [row | {"after": None} for row in worlds.commands("blocks", int(20_000 * scale), SEED)]
    return _build_prediction_runner(follower, queries)


def _prepare_segment(scale: float, directory: Path) -> WorkloadRunner:
    segmenter = groundling.Segmenter().fit(arms.episodes(4))
    return _build_prediction_runner(segmenter, [*map(drop_spans, arms.episodes(int(400 * scale), SEED))])


def _prepare_synthesize(scale: float, directory: Path) -> WorkloadRunner:
    rows = groundling.read(
        str(WORKLOADS["synthesize"].prepare_inputs(directory, int(5000 * scale)).arguments[0])
    )
    return lambda workers: groundling.Synthesizer(workers=workers).fit(rows).predict(rows[:100])


def _prepare_translate(scale: float, directory: Path) -> WorkloadRunner:
    rows = [*signals.messages(int(4000 * scale), SEED), *signals.texts(int(4000 * scale), SEED)]
    return lambda workers: groundling.Translator(workers=workers).fit(rows).predict(rows[:100])


def _prepare_explain(scale: float, directory: Path) -> WorkloadRunner:
    concepts_path, _, activations_path = (
        WORKLOADS["explain"].prepare_inputs(directory, int(20_000 * scale)).arguments
    )
    activations = np.tile(np.load(str(activations_path)), 8)
    return lambda workers: (
        groundling.Explainer(workers=workers).fit(concepts_path, activations=activations).rows
    )


def _prepare_act(scale: float, directory: Path) -> WorkloadRunner:
    def run_workload(workers: int) -> Any:
        agent = groundling.Agent(steps=int(300_000 * scale), workers=workers).fit("groundling/Errands-v0")
        return agent.predict("groundling/Errands-v0", episodes=20)

    return run_workload


_PREPARERS = {
    "follow": _prepare_follow,
    "segment": _prepare_segment,
    "synthesize": _prepare_synthesize,
    "translate": _prepare_translate,
    "explain": _prepare_explain,
    "act": _prepare_act,
}


def run(quick: bool, workers: int | None) -> Report:
    metrics: dict[str, float] = {}
    for job, prepare in track_progress(_PREPARERS.items(), "Jobs"):
        seconds = []
        results = []
        with (
            TemporaryDirectory() as warmup_directory,
            TemporaryDirectory() as directory,
            limit_blas_threads(),
        ):
            prepare(0.02, Path(warmup_directory))(1)  # warm-up: load libraries and kernels
            run_workload = prepare(0.05 if quick else 1, Path(directory))
            for worker_count in (1, workers or 2):
                start_time = time.perf_counter()
                results.append(run_workload(worker_count))
                seconds.append(time.perf_counter() - start_time)
        get_reusable_executor().shutdown()
        metrics[f"{job}_alone_seconds"] = seconds[0]
        metrics[f"{job}_speedup"] = seconds[0] / seconds[1]
        metrics[f"{job}_is_same"] = int(results[0] == results[1])
    return Report(
        "Scaling", metrics, ["match, rescore and describe spend their time in one model or one array."]
    )
