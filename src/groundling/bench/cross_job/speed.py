"""The time and memory of every job as a process, through Python and the command line, at three sizes."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory, mkdtemp
from urllib.parse import urlsplit

from groundling import worlds
from groundling.bench.cross_job.workloads import SEED, WORKLOADS
from groundling.bench.process_timing import measure_python
from groundling.reporting.report import Report
from groundling.runtime.progress import track_progress


def _measure_job(job: str, directory: Path, quick: bool) -> Iterator[tuple[str, float]]:
    def measure_process(*arguments: object) -> tuple[float, float]:
        """Use one Numba cache per job, and an empty activation cache per run."""
        variables = {} if quick else {"NUMBA_CACHE_DIR": str(directory / job)}
        return measure_python(*arguments, cache=Path(mkdtemp(dir=directory)), variables=variables)

    _, tiny_size, typical_size, prepare = WORKLOADS[job]
    for name, size in [("tiny", tiny_size), ("usual", typical_size), ("tenfold", 10 * typical_size)][
        : 1 if quick else None
    ]:
        invocation = prepare(Path(mkdtemp(dir=directory)), size)
        command = ("-m", "groundling", job, *invocation.arguments)
        if name == "tiny":
            yield ("first_seconds" if quick else "cold_seconds"), measure_process(*command)[0]
        python_seconds, python_peak_gb = measure_process(
            "-c", f"import groundling as g; {invocation.python_expression}"
        )
        command_seconds, command_peak_gb = measure_process(*command)
        yield f"{name}_python_seconds", python_seconds
        yield f"{name}_command_seconds", command_seconds
        yield f"{name}_gb", max(command_peak_gb, python_peak_gb)


def _measure_teaching_latency(directory: Path, count: int) -> dict[str, float]:
    """Measure the latency of the play server's `add_example`, from the request to the new predictions."""
    command = [sys.executable, "-m", "groundling", "play", "-o", str(directory / "taught.jsonl")]
    latencies_ms = []
    with Popen(command, stdout=PIPE, stderr=DEVNULL, text=True) as server, ExitStack() as stack:
        stack.callback(server.kill)
        address = urlsplit(server.stdout.readline().strip() if server.stdout else "")
        connection = stack.enter_context(closing(HTTPConnection(address.netloc)))
        for row in worlds.commands("blocks", count, SEED, language=SEED, named=True):
            query = {"before": json.dumps(row["before"]), "text": row["text"], "speaker": ""}
            example = query | {"after": json.dumps(row["after"])}
            for endpoint, body in (("predict_outcomes", query), ("add_example", example)):
                start_time = time.perf_counter()
                connection.request("POST", address.path + endpoint, json.dumps(body))
                if "error" in (response := json.load(connection.getresponse())):
                    raise RuntimeError(response)
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
    return {"play_teach_ms": median(latencies_ms), "play_teach_ms_95": quantiles(latencies_ms, n=20)[-1]}


def run(quick: bool, workers: int | None) -> Report:
    with TemporaryDirectory() as directory:
        metrics = {
            f"{job}_{key}": value
            for job in track_progress(WORKLOADS, "Jobs")
            for key, value in _measure_job(job, Path(directory), quick)
        }
        metrics |= _measure_teaching_latency(Path(directory), 20 if quick else 200)
    sizes = (
        f"{job} {tiny_size:,} and {typical_size:,} {unit}"
        for job, (unit, tiny_size, typical_size, _) in WORKLOADS.items()
    )
    notes = [
        f"Tiny and usual sizes: {'; '.join(sizes)}.",
        "Each figure is one whole process, with default workers. Stand-ins replace pretrained models.",
        "Cold is a tiny input with no compiled kernels. Memory is the peak of the largest process.",
    ]
    return Report("Speed of every job", metrics, notes)
