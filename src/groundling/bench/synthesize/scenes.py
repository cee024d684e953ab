"""Questions and edits on CLEVR scenes: 212 training and 115 test tasks (Wong et al. 2021)."""

from groundling.bench.datasets import laps_tasks
from groundling.bench.synthesize import laps_protocol
from groundling.reporting.report import Report

PUBLISHED_RESULTS = {"synthetic": {"laps": 0.959, "lilo": 0.968}}
NOTES = [
    "The questions are the published ones, but the scenes are not, so the published figures are only a guide."
]
PROTOCOL = laps_protocol.LapsProtocol(
    "scenes", laps_tasks.load_scene_tasks, PUBLISHED_RESULTS, 1.75, 0.75, NOTES
)


def run(quick: bool, workers: int | None) -> Report:
    return laps_protocol.run_protocol(PROTOCOL, quick, workers)
