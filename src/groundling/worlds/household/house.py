"""The state of one room, and the effect of each action on it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Cell = tuple[int, int]  # x and z

# Lengths are in meters.
CELL_SIZE = 0.25
REACH_DISTANCE = 1.5
VIEW_DISTANCE = 3.5
EYE_HEIGHT = 1.58
HALF_FIELD_OF_VIEW = np.radians(45)
MOVABLE_RADIUS = 0.2
FIXTURE_RADIUS = 0.6
HEADINGS = ((0, 1), (1, 0), (0, -1), (-1, 0))  # a right turn adds one
PITCH_STEP = 15
PITCH_RANGE = range(-30, 76)  # degrees downwards
MOVES = ("MoveAhead", "RotateLeft", "RotateRight", "LookUp", "LookDown")
INTERACTIONS = (
    "PickupObject",
    "PutObject",
    "OpenObject",
    "CloseObject",
    "ToggleObjectOn",
    "ToggleObjectOff",
    "SliceObject",
)
OPENABLE = frozenset({"Fridge", "Cabinet", "Microwave", "Drawer", "Safe", "Box", "Laptop"})
TOGGLEABLE = frozenset({"Faucet", "Microwave", "DeskLamp", "FloorLamp"})
MOVABLE_RECEPTACLES = frozenset({"Bowl", "Box", "Cup", "Mug", "Pan", "Plate", "Pot"})
SLICEABLE = frozenset({"Apple", "Bread", "Egg", "Lettuce", "Potato", "Tomato"})
SLICE_COUNT = 4


class Pose(NamedTuple):
    x: int
    z: int
    heading: int
    pitch: int

    def apply_move(self, move: str) -> Pose:
        """Return the pose after `move`, ignoring collisions and pitch limits."""
        east, north = HEADINGS[self.heading] if move == "MoveAhead" else (0, 0)
        heading_change = (move == "RotateRight") - (move == "RotateLeft")
        pitch_change = (move == "LookDown") - (move == "LookUp")
        return Pose(
            self.x + east,
            self.z + north,
            (self.heading + heading_change) % 4,
            self.pitch + PITCH_STEP * pitch_change,
        )


class SceneObject(NamedTuple):
    object_type: str
    position: tuple[float, float, float]  # x, height and z
    is_movable: bool = False
    parent_index: int = -1  # the index of the receptacle that contains it, or -1


class Goal(NamedTuple):
    """A success condition. As in ALFRED, a type matches any type whose name contains it."""

    object_type: str
    receptacle: str = ""
    state: str = ""  # clean, hot or cold
    movable_receptacle: str = ""  # if set, the object must be in this, and this in `receptacle`
    lamp: str = ""  # if set, the object must be held by this lit lamp, and `receptacle` is unused
    object_count: int = 1


class Task(NamedTuple):
    mission: str
    goal: Goal
    floor: frozenset[Cell]
    objects: Sequence[SceneObject]
    start_pose: Pose


def parse_object_type(name: str) -> str:
    """Return the type in an object name, which is a type and an index: "Mug 7" gives "Mug"."""
    return name.partition(" ")[0]


def get_object_radius(is_movable: bool) -> float:
    return MOVABLE_RADIUS if is_movable else FIXTURE_RADIUS


def is_in_view(
    poses: NDArray[np.integer],
    positions: NDArray[np.floating],
    radii: NDArray[np.floating] | float,
    max_distance: float,
) -> NDArray[np.bool_]:
    """Return whether a sphere is in a pose's field of view, within `max_distance` meters. The arrays
    broadcast.
    """
    east = positions[..., 0] - CELL_SIZE * poses[..., 0]
    north = positions[..., 2] - CELL_SIZE * poses[..., 1]
    distance = np.hypot(east, north)
    depth = EYE_HEIGHT - positions[..., 1]
    bearing = np.abs((np.arctan2(east, north) - poses[..., 2] * np.pi / 2 + np.pi) % (2 * np.pi) - np.pi)
    pitch_offset = np.abs(np.arctan2(depth, distance) - np.radians(poses[..., 3]))
    return np.asarray(
        (distance <= max_distance + radii)
        & (bearing <= HALF_FIELD_OF_VIEW + np.arctan2(radii, distance))
        & (pitch_offset <= HALF_FIELD_OF_VIEW + np.arctan2(radii, np.hypot(distance, depth)))
    )


class House:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.pose = task.start_pose
        self.object_types = [item.object_type for item in task.objects]
        self.positions = np.array([item.position for item in task.objects], np.float64)
        self.radii = np.array([get_object_radius(item.is_movable) for item in task.objects])
        self.parent_indices = [item.parent_index for item in task.objects]
        self.held_index = -1
        self.sliced: set[int] = set()  # objects that were replaced by their slices
        self.opened = {index for index, item in enumerate(task.objects) if item.is_movable}
        self.toggled_on: set[int] = set()
        self.placed: set[int] = set()
        self.states: set[tuple[int, str]] = set()

    def get_object_name(self, index: int) -> str:
        return f"{self.object_types[index]} {index}" if index >= 0 else ""

    def list_ancestors(self, index: int) -> list[int]:
        parent = self.parent_indices[index]
        return [parent, *self.list_ancestors(parent)] if parent >= 0 else []

    def is_closed(self, index: int) -> bool:
        return self.object_types[index] in OPENABLE and index not in self.opened

    def is_exposed(self, index: int) -> bool:
        if index == self.held_index or index in self.sliced:
            return False
        receptacle = self.parent_indices[index]
        return receptacle < 0 or (not self.is_closed(receptacle) and self.is_exposed(receptacle))

    def list_visible_objects(self, max_distance: float = VIEW_DISTANCE) -> list[int]:
        """Return the indices of the exposed objects in view, nearest first."""
        indices = np.flatnonzero(is_in_view(np.array(self.pose), self.positions, self.radii, max_distance))
        distances = np.hypot(*(self.positions[indices][:, ::2] - CELL_SIZE * np.array(self.pose[:2])).T)
        return [
            index
            for index in indices[np.argsort(distances, kind="stable")].tolist()
            if self.is_exposed(index)
        ]

    def try_move(self, move: str) -> bool:
        pose = self.pose.apply_move(move)
        if is_valid := pose[:2] in self.task.floor and pose.pitch in PITCH_RANGE:
            self.pose = pose
        return is_valid

    def try_interaction(self, verb: str, index: int) -> bool:
        """Apply `verb` to the object `index` if that is possible, and return whether it was."""
        if index not in self.list_visible_objects(REACH_DISTANCE):
            return False
        object_type = self.object_types[index]
        is_movable = self.radii[index] == MOVABLE_RADIUS
        if verb == "PickupObject" and is_movable and self.held_index < 0:
            self.held_index = index
            self.parent_indices[index] = -1
        elif (
            verb == "PutObject"
            and self.held_index >= 0
            and not self.is_closed(index)
            and (object_type in MOVABLE_RECEPTACLES or not is_movable)
        ):
            self.parent_indices[self.held_index] = index
            self.positions[[self.held_index, *self._list_contents(self.held_index)]] = (
                self._compute_placement(index)
            )
            self.placed.add(self.held_index)
            self.held_index = -1
        elif verb == "OpenObject" and object_type in OPENABLE:
            self.opened.add(index)
        elif verb == "CloseObject" and object_type in OPENABLE:
            self.opened.discard(index)
            if object_type == "Fridge":
                self._set_contents_state(index, "cold")
        elif verb == "ToggleObjectOn" and object_type in TOGGLEABLE:
            self.toggled_on.add(index)
            if object_type == "Microwave":
                self._set_contents_state(index, "hot")
            basins = [i for i, name in enumerate(self.object_types) if name == "SinkBasin"]
            if object_type == "Faucet" and basins:
                self._set_contents_state(
                    basins[np.linalg.norm(self.positions[basins] - self.positions[index], axis=1).argmin()],
                    "clean",
                )
        elif verb == "ToggleObjectOff" and object_type in TOGGLEABLE:
            self.toggled_on.discard(index)
        elif (
            verb == "SliceObject"
            and object_type in SLICEABLE
            and "Knife" in self.get_object_name(self.held_index)
        ):
            self.sliced.add(index)
            self.object_types += [f"{object_type}Sliced"] * SLICE_COUNT
            self.parent_indices += [self.parent_indices[index]] * SLICE_COUNT
            self.positions = np.vstack([self.positions, *[self.positions[index]] * SLICE_COUNT])
            self.radii = np.append(self.radii, [MOVABLE_RADIUS] * SLICE_COUNT)
        else:
            return False
        return True

    def _compute_placement(self, receptacle: int) -> NDArray[np.float64]:
        """Return the position within `receptacle` that is nearest to a point just ahead of the agent."""
        east, north = HEADINGS[self.pose.heading]
        x, height, z = self.positions[receptacle]
        offset = np.array(
            [
                CELL_SIZE * (self.pose.x + 3 * east) - x,
                max(height, 0.7) - height,
                CELL_SIZE * (self.pose.z + 3 * north) - z,
            ]
        )
        max_offset = self.radii[receptacle] - MOVABLE_RADIUS
        return np.asarray(
            self.positions[receptacle] + offset * min(1, max_offset / (np.linalg.norm(offset) + 1e-9))
        )

    def _list_contents(self, receptacle: int) -> list[int]:
        return [
            index
            for index, parent in enumerate(self.parent_indices)
            if parent >= 0 and receptacle in self.list_ancestors(index)
        ]

    def _set_contents_state(self, receptacle: int, state: str) -> None:
        self.states.update((index, state) for index in self._list_contents(receptacle))

    @property
    def is_done(self) -> bool:
        """Whether the goal is met. Only objects that the agent has placed count as being in a receptacle."""
        goal = self.task.goal
        if goal.lamp:
            is_lit = any(
                goal.lamp in self.object_types[n]
                for n in self.toggled_on
                and self.toggled_on.intersection(self.list_visible_objects(REACH_DISTANCE))
            )
            return is_lit and goal.object_type in self.get_object_name(self.held_index)
        receptacles = []
        for index in self.placed:
            ancestors = self.list_ancestors(index)
            if goal.movable_receptacle:
                ancestors = (
                    ancestors[1:]
                    if ancestors and goal.movable_receptacle in self.object_types[ancestors[0]]
                    else []
                )
            if goal.object_type in self.object_types[index] and (
                not goal.state or (index, goal.state) in self.states
            ):
                receptacles += [
                    ancestor for ancestor in ancestors if goal.receptacle in self.object_types[ancestor]
                ]
        return any(receptacles.count(receptacle) >= goal.object_count for receptacle in receptacles)
