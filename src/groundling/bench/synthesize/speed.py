"""The Synthesizer's speed: candidates per second compared with neurosym, and command-line run time."""

import json
import os
import subprocess
import time
from importlib.resources import files
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

from groundling import Synthesizer, write
from groundling.bench.datasets import laps_tasks
from groundling.bench.process_timing import measure_command
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline
from groundling.synthesize.domains import re2
from groundling.synthesize.programs.export import collect_source_blocks
from groundling.synthesize.programs.interpreter import open_interpreter
from groundling.synthesize.programs.library import Library
from groundling.synthesize.search.program_search import ProgramSearch
from groundling.synthesize.search.search_prior import SearchPrior
from groundling.synthesize.tasks import Task
from groundling.worlds import strings

NEUROSYM_PYTHON_VARIABLE = "GROUNDLING_NEUROSYM_PYTHON"
TASK_COUNT = 5
SECONDS_PER_TASK = 2.0
LARGE_ROW_COUNT = 100_000


def _measure_candidate_rate(method: str, tasks: list[Row], seconds: float) -> float:
    """Return the distinct well-typed programs that one core builds and evaluates per second."""
    search_prior = SearchPrior(re2.DOMAIN, (), [], [], Library())
    grammar = search_prior.grammar

    def run_search(row: Row, budget: int, minutes: float | None) -> int:
        task = Task(row["examples"], "", "Word", [])
        with open_interpreter(re2.DOMAIN) as interpreter:
            task_prior = search_prior.build_task_prior(task, grammar)
            deadline = Deadline.from_minutes(minutes)
            search = ProgramSearch(grammar, task_prior, "Word", task.examples, interpreter, deadline)
            if method == "laps":
                search.run_enumeration(budget, budget)
            else:
                search.run_evolution(grammar.pack_terms([]), search_prior.templates, budget, budget, [0])
        return search.evaluation_count

    run_search(tasks[0], 1, None)  # compiles the kernels
    start_time = time.perf_counter()
    evaluation_count = sum(run_search(row, 10**9, seconds / 60) for row in tasks)
    return evaluation_count / (time.perf_counter() - start_time)


def _measure_neurosym_rate(python: str, tasks: list[Row], seconds: float) -> float:
    symbols = re2.DOMAIN.symbols
    signatures = [
        (symbol.name, f"({', '.join(parameter.type for parameter in symbol.parameters)}) -> {symbol.type}")
        for symbol in symbols
        if symbol.kind == "function"
    ]
    payload = {
        "source": "\n".join(collect_source_blocks(re2.DOMAIN, symbols)),
        "functions": [(name, signature.replace("list[Piece]", "Pieces")) for name, signature in signatures],
        "constants": [symbol.value for symbol in symbols if symbol.kind == "constant"],
        "tasks": [row["examples"] for row in tasks],
        "seconds": seconds,
    }
    script = files("groundling.bench.baselines").joinpath("neurosym_rate.py").read_text("utf-8")
    return float(
        subprocess.run(
            [python, "-c", script], input=json.dumps(payload), text=True, stdout=subprocess.PIPE, check=True
        ).stdout
    )


def _generate_name_rows(count: int) -> list[Row]:
    words = [word.title() for word in strings.generate_pseudowords(Random(0), 2000)]
    pairs = [Random(index).sample(words, 2) for index in range(count)]
    return [
        {
            "input": f"{first_name} {last_name}",
            "output": f"{last_name}, {first_name[0]}." if index < 3 else None,
        }
        for index, (first_name, last_name) in enumerate(pairs)
    ]


def run(quick: bool, workers: int | None) -> Report:
    tasks = laps_tasks.load_re2_tasks("test", "synthetic")[: 1 if quick else TASK_COUNT]
    seconds = SECONDS_PER_TASK / (10 if quick else 1)
    metrics = {
        "edits_per_second": _measure_candidate_rate("edits", tasks, seconds),
        "laps_per_second": _measure_candidate_rate("laps", tasks, seconds),
    }
    if python := os.environ.get(NEUROSYM_PYTHON_VARIABLE):
        metrics["neurosym_per_second"] = _measure_neurosym_rate(python, tasks, seconds)
        metrics |= {
            f"{method}_speedup": metrics[f"{method}_per_second"] / metrics["neurosym_per_second"]
            for method in ("edits", "laps")
        }
    with TemporaryDirectory() as directory:
        for key, count in {"everyday": 20, "large": LARGE_ROW_COUNT // (100 if quick else 1)}.items():
            write(rows := _generate_name_rows(count), path := Path(directory, f"{key}.csv"))
            runs = [
                measure_command("synthesize", path, "-o", Path(directory, "out.csv"), "--force")
                for _ in range(1 if quick else 3)
            ]
            metrics |= {f"{key}_seconds": median(seconds for seconds, _ in runs), f"{key}_gb": runs[0][1]}
            start_time = time.perf_counter()
            Synthesizer().fit(rows).predict(rows)
            metrics[f"{key}_python_seconds"] = time.perf_counter() - start_time
    notes = [
        "Rates are for one core, on test tasks of re2, with nothing learned. edits is the default search; "
        "laps enumerates, as neurosym does.",
        f"The everyday task is 20 names to reorder from 3 examples, and the large one {LARGE_ROW_COUNT:,}.",
    ]
    if not python:
        notes.append(
            f"To measure neurosym too, set ${NEUROSYM_PYTHON_VARIABLE} to a Python that has it; "
            "it needs 3.13 or earlier."
        )
    return Report("synthesis-speed", metrics, notes)
