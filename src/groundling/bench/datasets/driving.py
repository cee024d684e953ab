"""Human games of two-car driving, collected by Andreas, Dragan and Klein (2017)."""

import json
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import IntArray
from groundling.data.downloads import require_local_directory
from groundling.worlds.driving.game import GRID_SIZE, MAPS, GameBatch, encode_pose

_LOGS_PATH = "data/drive/server_logs"
TEST_TRACE_COUNT = 100


class DrivingTrace(NamedTuple):
    initial_state: GameBatch
    actions: IntArray  # steps x cars
    texts: list[list[str]]

    def replay_states(self) -> list[GameBatch]:
        """Return the state before each step, followed by the final state."""
        states = [self.initial_state]
        for actions in self.actions:
            states.append(states[-1].step(actions[None])[0])
        return states


def load_traces() -> list[DrivingTrace]:
    """Return the traces in file name order. The last `TEST_TRACE_COUNT` are the test set."""
    directory = (
        require_local_directory("neuralese-driving", "github.com/jacobandreas/neuralese", [_LOGS_PATH])
        / _LOGS_PATH
    )
    traces = []
    for path in sorted(directory.glob("*.json")):
        log = json.loads(path.read_bytes())
        cars = log[0]["cars"]
        inputs = log[1::2]
        [map_index] = [
            index for index, road_map in enumerate(MAPS) if (road_map.road_mask == log[0]["road"]).all()
        ]
        poses = [encode_pose(car["pos"][0], car["pos"][1], car["dir"]) for car in cars]
        goals = [GRID_SIZE * car["goal"][0] + car["goal"][1] for car in cars]
        actions, texts = ([[car[key] for car in step] for step in inputs] for key in ("action", "message"))
        traces.append(
            DrivingTrace(
                GameBatch(*(np.array([values]) for values in ([map_index], poses, goals))),
                np.array(actions),
                texts,
            )
        )
    return traces
