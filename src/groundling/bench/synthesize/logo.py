"""Turtle drawings: 200 training and 111 test images (Wong et al. 2021)."""

from groundling.bench.datasets import laps_tasks
from groundling.bench.synthesize import laps_protocol
from groundling.reporting.report import Report

PUBLISHED_RESULTS = {"synthetic": {"laps": 0.820, "lilo": 0.490}, "human": {"laps": 0.586}}
NOTES = [
    "A task has one picture, so none is held out. With human language, it has one sentence, drawn at random."
]
PROTOCOL = laps_protocol.LapsProtocol("logo", laps_tasks.load_logo_tasks, PUBLISHED_RESULTS, 4, 1, NOTES)


def run(quick: bool, workers: int | None) -> Report:
    return laps_protocol.run_protocol(PROTOCOL, quick, workers)
