"""The driving game of Andreas, Dragan and Klein (2017), for many games at once.

A pose is 4 * cell + heading, with cells counted along the rows. A car that has left has EXITED_POSE.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import IntArray

GRID_SIZE = 8
MAX_STEPS = 20
ACTION_COUNT = 4
EXITED_POSE = 256
HEADINGS = ("north", "east", "south", "west")
WAIT, FORWARD, LEFT, RIGHT = range(ACTION_COUNT)
STEP_COST = 0.01
CRASH_COST = 2.0
OFF_ROAD_COST = 0.5
PROGRESS_REWARD = 0.1
_HEADING_VECTORS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])


class RoadMap(NamedTuple):
    roads: tuple[tuple[int, int, int, int], ...]  # first and last row, first and last column
    starts: tuple[tuple[int, int, int], ...]  # row, column, heading
    goals: tuple[tuple[int, int], ...]

    @property
    def road_mask(self) -> NDArray[np.bool_]:
        road = np.zeros((GRID_SIZE, GRID_SIZE), bool)
        for top, bottom, left, right in self.roads:
            road[top : bottom + 1, left : right + 1] = True
        return road

    @property
    def goal_cells(self) -> list[int]:
        return [GRID_SIZE * row + column for row, column in self.goals]


_WESTBOUND_START = (3, 6, 3)
_EASTBOUND_START = (4, 1, 1)
MAPS = (
    RoadMap(
        ((3, 4, 0, 7), (0, 7, 3, 4)),
        ((1, 3, 2), _WESTBOUND_START, _EASTBOUND_START, (6, 4, 0)),
        ((0, 4), (3, 0), (4, 7), (7, 3)),
    ),
    RoadMap(
        ((3, 4, 0, 7), (0, 7, 4, 4)),
        (_WESTBOUND_START, _EASTBOUND_START, (6, 4, 0)),
        ((0, 4), (3, 0), (4, 7)),
    ),
    RoadMap(((3, 4, 0, 4), (0, 7, 3, 4)), ((1, 3, 2), _EASTBOUND_START, (6, 4, 0)), ((0, 4), (3, 0), (7, 3))),
    RoadMap(
        ((3, 4, 0, 7), (0, 2, 2, 3), (5, 7, 4, 5)),
        ((1, 2, 2), _WESTBOUND_START, _EASTBOUND_START, (6, 5, 0)),
        ((0, 3), (3, 0), (4, 7), (7, 4)),
    ),
    RoadMap(((0, 7, 2, 4),), ((6, 2, 0), (6, 3, 0), (6, 4, 0)), ((0, 2), (0, 3), (0, 4))),
)


def encode_pose(row: Any, column: Any, heading: Any) -> Any:
    return 4 * (GRID_SIZE * row + column) + heading


class TransitionTables(NamedTuple):
    moved_poses: IntArray  # by pose and action
    is_crash: NDArray[np.bool_]  # by both cars' poses after moving
    next_poses: IntArray  # by goal cell, pose and action: as `moved_poses`, or EXITED_POSE on arrival
    rewards: NDArray[np.float32]  # one car's reward, by map, goal cell, pose and action


@cache
def build_transition_tables() -> TransitionTables:
    poses = np.arange(EXITED_POSE)
    cells = np.stack(np.divmod(np.arange(GRID_SIZE**2), GRID_SIZE), 1)
    headings = (poses[:, None] + np.array([0, 0, -1, 1])) % 4
    next_cells = (
        cells[poses // 4, None] + _HEADING_VECTORS[headings] * (np.arange(ACTION_COUNT) != WAIT)[:, None]
    ).clip(0, GRID_SIZE - 1)
    moved_poses = np.vstack(
        [encode_pose(next_cells[..., 0], next_cells[..., 1], headings), [EXITED_POSE] * ACTION_COUNT]
    )
    head = cells[poses // 4, None]
    tail = (cells[poses // 4] - _HEADING_VECTORS[poses % 4])[:, None]
    occupancy = np.vstack([(head == cells).all(2) | (tail == cells).all(2), [False] * GRID_SIZE**2]).astype(
        int
    )
    is_arrival = moved_poses // 4 == np.arange(GRID_SIZE**2)[:, None, None]
    distances = np.pad(np.abs(cells[:, None] - cells[poses // 4]).sum(2), ((0, 0), (0, 1)))
    progress_rewards = np.where(
        is_arrival, 1, PROGRESS_REWARD * (distances[..., None] - distances[:, moved_poses])
    )
    off_road_counts = np.array([(occupancy @ ~road_map.road_mask.ravel())[moved_poses] for road_map in MAPS])
    rewards = (progress_rewards - OFF_ROAD_COST * off_road_counts[:, None]).astype("f")
    return TransitionTables(
        moved_poses, occupancy @ occupancy.T > 0, np.where(is_arrival, EXITED_POSE, moved_poses), rewards
    )


class GameBatch(NamedTuple):
    maps: IntArray  # (games, 1)
    poses: IntArray  # (games, 2 cars)
    goals: IntArray  # (games, 2 cars): goal cells

    @staticmethod
    def sample_initial(game_count: int, rng: np.random.Generator) -> GameBatch:
        maps = rng.integers(len(MAPS), size=(game_count, 1))
        poses, goals = np.zeros((2, game_count, 2), int)
        for map_index, road_map in enumerate(MAPS):
            is_on_map = maps[:, 0] == map_index
            starts = np.tile([encode_pose(*start) for start in road_map.starts], (is_on_map.sum(), 1))
            poses[is_on_map], goals[is_on_map] = (
                rng.permuted(starts, axis=1)[:, :2],
                rng.choice(road_map.goal_cells, (is_on_map.sum(), 2)),
            )
        return GameBatch(maps, poses, goals)

    @property
    def have_arrived(self) -> Any:
        return (self.poses == EXITED_POSE).all(1)

    def step(self, actions: IntArray) -> tuple[GameBatch, Any, Any]:
        """Return the games after `actions`, their rewards, and whether the cars crashed."""
        moved_poses, is_crash, next_poses, reward_table = build_transition_tables()
        crashed = is_crash[*moved_poses[self.poses, actions].T]
        rewards = (
            reward_table[self.maps, self.goals, self.poses, actions].sum(1) - STEP_COST - CRASH_COST * crashed
        )
        return self._replace(poses=next_poses[self.goals, self.poses, actions]), rewards, crashed


OBSERVATION_SIZE = len(MAPS) + 2 * GRID_SIZE**2 + 4


def encode_observations(maps: IntArray, poses: IntArray, goals: IntArray) -> NDArray[np.float32]:
    """One-hot encode each car's map, cell, goal and heading. A car that has left observes zeros."""
    observations = np.zeros((*poses.shape, OBSERVATION_SIZE), np.float32)
    parts = (np.broadcast_to(maps, poses.shape), poses // 4 % GRID_SIZE**2, goals, poses % 4)
    np.put_along_axis(
        observations, np.stack(parts, -1) + np.cumsum([0, len(MAPS), GRID_SIZE**2, GRID_SIZE**2]), 1, -1
    )
    observations[poses == EXITED_POSE] = 0
    return observations


def build_situation(map_index: int, pose: int, goal: int) -> dict[str, Any]:
    """Return the observation of a car that has not left, as a record."""
    row, column = divmod(pose // 4, GRID_SIZE)
    position = {"row": row, "column": column, "heading": HEADINGS[pose % 4]}
    return {
        "map": "ABCDE"[map_index],
        **position,
        "goal row": goal // GRID_SIZE,
        "goal column": goal % GRID_SIZE,
    }
