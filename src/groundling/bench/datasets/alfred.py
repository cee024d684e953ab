"""ALFRED's trajectories and floor plans (Shridhar et al., 2020), as tasks of the household world."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from groundling.data.downloads import require_local_directory
from groundling.runtime.parallel import parallel_map
from groundling.worlds.household.house import CELL_SIZE, OPENABLE, Cell, Goal, House, Pose, SceneObject, Task

DATA_SOURCE = "github.com/askforalfred/alfred"
REQUIRED_PATHS = ("data/json_2.1.0", "gen/layouts")
# The maximum horizontal and vertical distance from a container to its contents, in meters.
CONTAINER_EXTENTS = {"Fridge": (0.45, 2.0), "Microwave": (0.25, 0.2)}
DEFAULT_CONTAINER_EXTENT = (0.3, 0.12)
LAMP_HEIGHT = 1.2  # a floor lamp's id gives the position of its base

_STATE_BY_TASK_TYPE = {"clean": "clean", "heat": "hot", "cool": "cold"}
_UNUSED_FIELDS_PATTERN = re.compile(rb'"mask":\s*\[[\d\s,\[\]]*\]|"images":\s*\[[^\]]*\]')

Position = tuple[float, float, float]
ObjectKey = tuple[str, Position]  # an object's type and initial position


class Trajectory(NamedTuple):
    """An expert demonstration. `goal` and `subgoals` are ground truth, which no model receives."""

    room_id: int
    start_pose: Pose
    goal: Goal
    movable_objects: list[ObjectKey]
    containment_pairs: list[tuple[ObjectKey, ObjectKey]]  # as recorded for what the expert picks up
    actions: list[tuple[str, str]]  # a verb, with the id of its target
    subgoals: list[int]  # the subgoal index of each action
    annotations: list[tuple[str, list[str]]]  # a goal sentence and its instructions

    @property
    def boundaries(self) -> list[int]:
        """The index of each subgoal's first action, followed by the number of actions."""
        return np.flatnonzero(np.diff(self.subgoals, prepend=-1, append=-1)).tolist()

    @property
    def plans(self) -> list[tuple[str, list[str]]]:
        """The annotations that have exactly one non-blank instruction per subgoal."""
        count = len(self.boundaries) - 1
        return [
            (goal, plan)
            for goal, plan in self.annotations
            if len(plan) == count and all(map(str.strip, plan))
        ]


def parse_object_id(identifier: str) -> ObjectKey:
    """Parse `Type|x|y|z`. A suffix, such as `|SinkBasin` or `|AppleSliced_2`, overrides the type."""
    object_type, x, y, z, *suffixes = identifier.split("|")
    height = float(y) + (LAMP_HEIGHT if object_type == "FloorLamp" else 0.0)
    return (suffixes[-1].partition("_")[0] if suffixes else object_type), (float(x), height, float(z))


def _build_planner_key(object_type: str, box: Sequence[float]) -> ObjectKey:
    return object_type, (
        round(box[0] * CELL_SIZE, 2),
        round(box[4] * CELL_SIZE, 2),
        round(box[2] * CELL_SIZE, 2),
    )


def _read_trajectory(path: Path) -> Trajectory:
    record = json.loads(_UNUSED_FIELDS_PATTERN.sub(b'"bulk":0', path.read_bytes()))
    scene = record["scene"]
    goal_parameters = record["pddl_params"]
    task_type_words = record["task_type"].split("_")
    start = scene["init_action"]
    low_level_actions = record["plan"]["low_actions"]
    planner_actions = [step["planner_action"] for step in record["plan"]["high_pddl"]]
    return Trajectory(
        scene["scene_num"],
        Pose(
            round(start["x"] / CELL_SIZE),
            round(start["z"] / CELL_SIZE),
            round(start["rotation"] / 90) % 4,
            round(start["horizon"]),
        ),
        Goal(
            goal_parameters["object_target"] + ("Sliced" if goal_parameters["object_sliced"] else ""),
            goal_parameters["parent_target"],
            _STATE_BY_TASK_TYPE.get(task_type_words[1], ""),
            goal_parameters["mrecep_target"],
            goal_parameters["toggle_target"],
            2 if "two" in task_type_words else 1,
        ),
        [
            (pose["objectName"].partition("_")[0], tuple(map(pose["position"].get, "xyz")))
            for pose in scene["object_poses"]
        ],
        [
            (
                _build_planner_key(*planner_action["coordinateObjectId"]),
                _build_planner_key(*planner_action["coordinateReceptacleObjectId"]),
            )
            for planner_action in planner_actions
            if planner_action["action"] == "PickupObject" and "coordinateReceptacleObjectId" in planner_action
        ],
        [
            (api_action["action"], api_action.get("receptacleObjectId") or api_action.get("objectId", ""))
            for api_action in (action["api_action"] for action in low_level_actions)
        ],
        [action["high_idx"] for action in low_level_actions],
        [
            (annotation["task_desc"], annotation["high_descs"])
            for annotation in record["turk_annotations"]["anns"]
        ],
    )


def _read_trajectories(paths: Sequence[Path]) -> list[Trajectory]:
    return [*map(_read_trajectory, paths)]


def load_trajectories(split: str, workers: int | None, stride: int = 1) -> list[Trajectory]:
    """Load every `stride`-th trajectory of `split`, in path order."""
    directory = require_local_directory("alfred", DATA_SOURCE, REQUIRED_PATHS) / REQUIRED_PATHS[0] / split
    paths = sorted(directory.glob("*/*/traj_data.json"))[::stride]
    tasks = {
        f"trajectories from {start + 1}": paths[start : start + 300] for start in range(0, len(paths), 300)
    }
    return [
        trajectory
        for batch in parallel_map(_read_trajectories, tasks, workers, "Reading", local=True)
        for trajectory in batch
    ]


def _find_nearest_object(key: ObjectKey, objects: Sequence[SceneObject], max_distance: float = np.inf) -> int:
    """Return the index of the nearest object of the type of `key` by Chebyshev distance, or -1 if none."""
    object_type, position = key
    distances = {
        index: max(abs(a - b) for a, b in zip(scene_object.position, position, strict=True))
        for index, scene_object in enumerate(objects)
        if scene_object.object_type == object_type
    }
    return min(
        (index for index in distances if distances[index] <= max_distance),
        key=distances.__getitem__,
        default=-1,
    )


def _iterate_visited_cells(trajectory: Trajectory) -> Iterator[Cell]:
    pose = trajectory.start_pose
    for verb, _ in [("", ""), *trajectory.actions]:
        pose = pose.apply_move(verb)
        yield pose[:2]


def _load_room_geometry(
    room_id: int, trajectories: Sequence[Trajectory]
) -> tuple[frozenset[Cell], list[SceneObject]]:
    """Return a room's reachable cells and its fixed objects.

    The published floor plans lack some cells that experts visit, and the taps, lamps and bins that they
    use, so those are added from `trajectories`.
    """
    layout_directory = require_local_directory("alfred", DATA_SOURCE, REQUIRED_PATHS) / REQUIRED_PATHS[1]
    positions = np.load(layout_directory / f"FloorPlan{room_id}-layout.npy", allow_pickle=False)
    cells = np.rint(positions / CELL_SIZE).astype(int)
    keys = [
        *map(
            parse_object_id, json.loads((layout_directory / f"FloorPlan{room_id}-openable.json").read_bytes())
        )
    ]
    keys += sorted(
        {parse_object_id(target) for trajectory in trajectories for _, target in trajectory.actions if target}
    )
    movable_types = {
        object_type for trajectory in trajectories for object_type, _ in trajectory.movable_objects
    }
    fixtures: list[SceneObject] = []
    for key in keys:
        if (
            key[0].removesuffix("Sliced") not in movable_types
            and _find_nearest_object(key, fixtures, 0.03) < 0
        ):
            fixtures.append(SceneObject(*key))
    visited_cells = (cell for trajectory in trajectories for cell in _iterate_visited_cells(trajectory))
    return frozenset([*map(tuple, cells.tolist()), *visited_cells]), fixtures


def _build_scene_objects(trajectory: Trajectory, fixtures: Sequence[SceneObject]) -> list[SceneObject]:
    """Return `fixtures` and the movable objects. An unrecorded container is inferred from the positions."""
    objects = [
        *fixtures,
        *(SceneObject(object_type, position, True) for object_type, position in trajectory.movable_objects),
    ]
    extents = np.array(
        [
            CONTAINER_EXTENTS.get(fixture.object_type, DEFAULT_CONTAINER_EXTENT)
            if fixture.object_type in OPENABLE
            else (0, 0)
            for fixture in fixtures
        ]
    )
    positions = np.array([position for _, position in trajectory.movable_objects])
    offsets = positions[:, None] - [fixture.position for fixture in fixtures]
    horizontal_distances = np.hypot(offsets[..., 0], offsets[..., 2])
    distances = np.where(
        (horizontal_distances < extents[:, 0]) & (np.abs(offsets[..., 1]) < extents[:, 1]),
        horizontal_distances,
        np.inf,
    )
    parent_indices = dict(
        enumerate(
            np.where(np.isfinite(distances.min(axis=1)), distances.argmin(axis=1), -1).tolist(), len(fixtures)
        )
    )
    for object_key, container_key in reversed(trajectory.containment_pairs):
        parent_indices[_find_nearest_object(object_key, objects, 0.1)] = _find_nearest_object(
            container_key, fixtures, 0.1
        )
    return [
        scene_object._replace(parent_index=parent_indices.get(index, -1))
        for index, scene_object in enumerate(objects)
    ]


def build_tasks(trajectories: Sequence[Trajectory]) -> list[Task]:
    """Return one task per trajectory, with its first annotation's goal sentence.

    A room's geometry is built from all of `trajectories` in that room.
    """
    rooms = {
        room_id: _load_room_geometry(
            room_id, [trajectory for trajectory in trajectories if trajectory.room_id == room_id]
        )
        for room_id in {trajectory.room_id for trajectory in trajectories}
    }
    return [
        Task(
            trajectory.annotations[0][0],
            trajectory.goal,
            rooms[trajectory.room_id][0],
            _build_scene_objects(trajectory, rooms[trajectory.room_id][1]),
            trajectory.start_pose,
        )
        for trajectory in trajectories
    ]


def replay_trajectory(trajectory: Trajectory, house: House) -> Iterator[bool]:
    """Apply the expert's actions to `house` one at a time, and yield whether each succeeded."""
    index_by_id: dict[str, int] = {}

    def find_object_index(target: str) -> int:
        object_type, position = parse_object_id(target)
        if object_type.endswith("Sliced"):
            unused = (
                index
                for index, candidate_type in enumerate(house.object_types)
                if candidate_type == object_type and index not in index_by_id.values()
            )
            return min(unused, key=lambda index: index not in house.list_visible_objects(), default=-1)
        return _find_nearest_object((object_type, position), house.task.objects)

    for verb, target in trajectory.actions:
        if target and target not in index_by_id:
            index_by_id[target] = find_object_index(target)
        yield house.try_interaction(verb, index_by_id[target]) if target else house.try_move(verb)


def sample_annotated_indices(episode_count: int, fraction: float, seed: int) -> set[int]:
    """Sample `fraction` of the episode indices, so an episode's annotations are all used or all hidden."""
    return set(
        np.random.default_rng(seed).permutation(episode_count)[: round(fraction * episode_count)].tolist()
    )
