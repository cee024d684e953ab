"""String editing: 982 training and 500 test tasks (Andreas, Klein and Levine 2018; Wong et al. 2021)."""

from groundling.bench.datasets import laps_tasks
from groundling.bench.synthesize import laps_protocol
from groundling.reporting.report import Report

PUBLISHED_RESULTS = {"synthetic": {"laps": 0.570, "lilo": 0.771}, "human": {"laps": 0.486}}
NOTES = ["With human language, each task has one sentence, drawn at random."]
PROTOCOL = laps_protocol.LapsProtocol("re2", laps_tasks.load_re2_tasks, PUBLISHED_RESULTS, 3.5, 1.5, NOTES)


def run(quick: bool, workers: int | None) -> Report:
    return laps_protocol.run_protocol(PROTOCOL, quick, workers)
