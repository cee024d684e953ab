"""The household as a Gymnasium environment."""

from collections.abc import Sequence
from string import ascii_letters, digits
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from groundling.worlds.household.house import (
    CELL_SIZE,
    MOVABLE_RADIUS,
    MOVES,
    VIEW_DISTANCE,
    House,
    Task,
    is_in_view,
)
from groundling.worlds.household.task_generator import generate_task

# ALFRED's limits.
MAX_STEPS = 1000
MAX_FAILURES = 10
FLOOR_RADIUS = 0.3

Observation = dict[str, Any]
StepResult = tuple[Observation, float, bool, bool, dict[str, Any]]

NAME_SPACE = spaces.Text(64, min_length=0, charset=ascii_letters + digits + " ")
NAME_LIST_SPACE = spaces.Sequence(NAME_SPACE)


class HouseholdEnv(gymnasium.Env[Observation, str]):
    """A symbolic room with ALFRED's low-level actions.

    An action is a move, such as "MoveAhead", or a verb and an object within reach, such as "PickupObject
    Mug 7".

    An observation has the `mission`, the agent's `pose`, the object that it is `holding`, and what is in
    view: `things` (object names), `places` (their positions), `movable` and `shut` (the names of the
    movable and the closed ones) and `floor` (cells).

    Args:
        tasks: The tasks from which `reset` samples. If empty, it generates one. `reset(options={"task":
            i})` selects task i.
        render_mode: None or `"ansi"`.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, tasks: Sequence[Task] = (), render_mode: str | None = None) -> None:
        self.tasks = tasks
        self.render_mode = render_mode
        charset = frozenset(ascii_letters + " ").union(*(task.mission for task in tasks))
        self.action_space = NAME_SPACE
        self.observation_space = spaces.Dict(
            mission=spaces.Text(1000, min_length=0, charset=charset),
            pose=spaces.Box(-1000, 1000, (4,), np.int64),
            holding=NAME_SPACE,
            things=NAME_LIST_SPACE,
            places=spaces.Sequence(spaces.Box(-250, 250, (3,), np.float64), stack=True),
            movable=NAME_LIST_SPACE,
            shut=NAME_LIST_SPACE,
            floor=spaces.Sequence(spaces.Box(-1000, 1000, (2,), np.int64), stack=True),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        sampled_id = int(self.np_random.integers(len(self.tasks) or 2**31))
        task_id = (options or {}).get("task", sampled_id)
        self.house = House(self.tasks[task_id] if self.tasks else generate_task(task_id)[0])
        self._floor_cells = np.array(sorted(self.house.task.floor), np.int64)
        self._floor_positions = np.insert(CELL_SIZE * self._floor_cells, 1, 0, axis=1)
        self._step_count = self._failure_count = 0
        return self._get_observation(), {}

    def step(self, action: str) -> StepResult:
        verb, _, name = action.partition(" ")
        index_text = name.partition(" ")[2]
        if action in MOVES:
            succeeded = self.house.try_move(action)
        else:
            succeeded = index_text.isdecimal() and self.house.try_interaction(verb, int(index_text))
        self._step_count += 1
        if not succeeded:
            self._failure_count += 1
        terminated = self.house.is_done
        truncated = not terminated and (self._step_count >= MAX_STEPS or self._failure_count >= MAX_FAILURES)
        return self._get_observation(), float(terminated), terminated, truncated, {"worked": succeeded}

    def _get_observation(self) -> Observation:
        house = self.house
        pose = np.array(house.pose, np.int64)
        visible = house.list_visible_objects()
        return {
            "mission": house.task.mission,
            "pose": pose,
            "holding": house.get_object_name(house.held_index),
            "things": tuple(map(house.get_object_name, visible)),
            "places": house.positions[visible],
            "movable": tuple(
                house.get_object_name(index) for index in visible if house.radii[index] == MOVABLE_RADIUS
            ),
            "shut": tuple(house.get_object_name(index) for index in visible if house.is_closed(index)),
            "floor": self._floor_cells[is_in_view(pose, self._floor_positions, FLOOR_RADIUS, VIEW_DISTANCE)],
        }

    def render(self) -> Any:
        """Return a top-down text map of the room, with the initial of each exposed object's type."""
        house = self.house
        characters = dict.fromkeys(house.task.floor, ".")
        for index in filter(house.is_exposed, range(len(house.object_types))):
            x, _, z = np.rint(house.positions[index] / CELL_SIZE).astype(int).tolist()
            characters[x, z] = house.object_types[index][0]
        characters[house.pose[:2]] = "^>v<"[house.pose.heading]
        xs, zs = (range(min(axis), max(axis) + 1) for axis in zip(*characters, strict=True))
        return "\n".join("".join(characters.get((x, z), " ") for x in xs) for z in reversed(zs))
