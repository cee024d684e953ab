"""The navigation layer that all methods share. It uses only the agent's observations.

It first explores the room. An action is then a verb and an object type, such as "GoTo Mug" or "OpenObject
Safe": the navigator selects an instance, searching the closed containers if it has observed none, and
moves to it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from groundling.worlds.household.env import NAME_LIST_SPACE, NAME_SPACE, HouseholdEnv, Observation, StepResult
from groundling.worlds.household.house import (
    CELL_SIZE,
    MOVES,
    PITCH_STEP,
    REACH_DISTANCE,
    Pose,
    get_object_radius,
    is_in_view,
    parse_object_type,
)

RESTING_PITCH = 30
SEARCH_PITCHES = range(-30, 61, PITCH_STEP)
VIEWPOINT_SPACING = 7  # cells
MAX_ACTIONS = 60
OPENING_COST = 1.0  # the distance, in meters, that takes as many steps as searching a container


def build_observation(
    held_name: str, reachable_names: Iterable[str], observed_names: Iterable[str]
) -> Observation:
    """Return the navigator's observation, from object names."""
    return {
        "holding": parse_object_type(held_name) or "nothing",
        "near": tuple(dict.fromkeys(map(parse_object_type, reachable_names))),
        "seen": tuple(sorted(set(map(parse_object_type, observed_names)))),
    }


class Navigator(gymnasium.Wrapper[Observation, str, Observation, str]):
    """Wraps a HouseholdEnv with high-level actions on object types.

    An observation has the type that the agent is `holding`, the types `near` enough to use, and all types
    `seen` so far. The goal sentence is `mission` in the info dict of `reset`.

    Args:
        env: The environment to wrap.
        container_prior: Maps an object type and a container type to the probability that the object is in
            such a container. If None, the nearest container is searched first.
    """

    def __init__(self, env: HouseholdEnv, container_prior: Callable[[str, str], float] | None = None) -> None:
        super().__init__(env)
        self._container_prior = container_prior
        self.observation_space = spaces.Dict(holding=NAME_SPACE, near=NAME_LIST_SPACE, seen=NAME_LIST_SPACE)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self._floor: set[tuple[int, int]] = set()
        self._positions: dict[str, Any] = {}
        self._movable: set[str] = set()
        self._closed: set[str] = set()
        self._searched: set[str] = set()
        self._dropped: set[str] = set()
        self._used_receptacles: set[str] = set()
        self._current_instances: dict[str, str] = {}  # the most recently selected instance of each type
        self._action_count = 0
        self._is_terminated = self._is_truncated = False
        self._update_map(self.env.reset(seed=seed, options=options)[0])
        self._execute_actions(self._explore_room())
        return self._get_observation(), {"mission": self._env_observation["mission"]}

    def step(self, action: str) -> StepResult:
        self._execute_actions(self._expand_action(*action.partition(" ")[::2]))
        self._action_count += 1
        truncated = (self._is_truncated or self._action_count >= MAX_ACTIONS) and not self._is_terminated
        return self._get_observation(), float(self._is_terminated), self._is_terminated, truncated, {}

    def _execute_actions(self, actions: Iterable[str]) -> None:
        for action in actions:
            if self._is_terminated or self._is_truncated:
                return
            observation, _, self._is_terminated, self._is_truncated, _ = self.env.step(action)
            self._update_map(observation)

    def _update_map(self, observation: Observation) -> None:
        self._env_observation = observation
        self._pose = Pose(*observation["pose"].tolist())
        self._floor.update(map(tuple, observation["floor"].tolist()), [self._pose[:2]])
        self._positions.update(zip(observation["things"], observation["places"], strict=True))
        self._movable.update(observation["movable"])
        self._closed = self._closed.difference(observation["things"]).union(observation["shut"])

    def _is_reachable(self, poses: Any, name: str) -> Any:
        return is_in_view(
            np.array(poses), self._positions[name], get_object_radius(name in self._movable), REACH_DISTANCE
        )

    def _get_observation(self) -> Observation:
        reachable = (name for name in self._env_observation["things"] if self._is_reachable(self._pose, name))
        return build_observation(self._env_observation["holding"], reachable, self._positions)

    def _find_route(self, is_goal: Callable[[Pose], bool]) -> list[str] | None:
        """Return the shortest route over the observed floor to a pose that satisfies `is_goal`, or None."""
        routes = {self._pose: list[str]()}
        queue = deque([self._pose])
        while queue:
            if is_goal(pose := queue.popleft()):
                return routes[pose]
            for move in MOVES[:3]:
                if (next_pose := pose.apply_move(move)) not in routes and next_pose[:2] in self._floor:
                    routes[next_pose] = [*routes[pose], move]
                    queue.append(next_pose)
        return None

    def _plan_tilt(self, pitch: int) -> list[str]:
        return ["LookDown" if pitch > self._pose.pitch else "LookUp"] * (
            abs(pitch - self._pose.pitch) // PITCH_STEP
        )

    def _explore_room(self) -> Iterator[str]:
        viewpoints: list[tuple[int, ...]] = []
        route: list[str] | None = self._plan_tilt(RESTING_PITCH)
        while route is not None:
            yield from [*route, *["RotateRight"] * 3]
            viewpoints.append(self._pose[:2])
            route = self._find_route(
                lambda p: all(np.hypot(p.x - x, p.z - z) >= VIEWPOINT_SPACING for x, z in viewpoints)
            )

    def _approach_object(self, name: str) -> Iterator[str]:
        if name in self._env_observation["things"] and self._is_reachable(self._pose, name):
            return
        poses = np.array([(*cell, heading, 0) for cell in self._floor for heading in range(4)])
        pitch_by_goal_pose: dict[tuple[int, ...], int] = {}
        for pitch in sorted(SEARCH_PITCHES, key=lambda pitch: -abs(pitch - self._pose.pitch)):
            poses[:, 3] = pitch
            pitch_by_goal_pose |= dict.fromkeys(
                map(tuple, poses[self._is_reachable(poses, name), :3].tolist()), pitch
            )
        yield from self._find_route(lambda pose: pose[:3] in pitch_by_goal_pose) or ()
        yield from self._plan_tilt(pitch_by_goal_pose.get(self._pose[:3], self._pose.pitch))

    def _compute_distance(self, name: str) -> float:
        return float(np.hypot(*(self._positions[name][::2] - CELL_SIZE * np.array(self._pose[:2]))))

    def _rank_instances(self, object_type: str) -> Sequence[str]:
        """Order the observed instances: unplaced ones first, then used receptacles, then by distance."""
        names = (
            name
            for name in self._positions
            if parse_object_type(name) == object_type and name != self._env_observation["holding"]
        )
        return sorted(
            names,
            key=lambda name: (
                name in self._dropped,
                name not in self._used_receptacles,
                self._compute_distance(name),
            ),
        )

    def _compute_container_probability(self, object_type: str, container: str) -> float:
        """Return the prior of the container's type, divided by the number of observed containers of that
        type.
        """
        if not self._container_prior:
            return 1
        return self._container_prior(object_type, parse_object_type(container)) / sum(
            parse_object_type(name) == parse_object_type(container) for name in self._positions
        )

    def _search_containers(self, object_type: str) -> Iterator[str]:
        """Open containers until an unplaced `object_type` is observed. Its container is left open."""
        while not set(self._rank_instances(object_type)) - self._dropped and (
            unsearched := sorted(self._closed - self._searched)
        ):
            container = min(
                unsearched,
                key=lambda name: (
                    (self._compute_distance(name) + OPENING_COST)
                    / self._compute_container_probability(object_type, name)
                ),
            )
            self._searched.add(container)
            yield from self._approach_object(container)
            if container in self._env_observation["things"] and self._is_reachable(self._pose, container):
                yield f"OpenObject {container}"
                yield from self._plan_tilt(min(self._pose.pitch + PITCH_STEP, max(SEARCH_PITCHES)))
                if not set(self._rank_instances(object_type)) - self._dropped:
                    yield from self._approach_object(container)
                    yield f"CloseObject {container}"

    def _expand_action(self, verb: str, object_type: str) -> Iterator[str]:
        if verb == "GoTo" or self._current_instances.get(object_type) not in self._rank_instances(
            object_type
        ):
            yield from self._search_containers(object_type)
            if not (instances := self._rank_instances(object_type)):
                yield verb  # fails, and counts as a failure
                return
            self._current_instances[object_type] = instances[0]
        name = self._current_instances[object_type]
        carried_name = self._env_observation["holding"]
        yield from self._approach_object(name)
        if verb != "GoTo":
            yield f"{verb} {name}"
        if carried_name and not self._env_observation["holding"]:
            self._dropped.add(carried_name)
            self._used_receptacles.add(name)
        if verb == "SliceObject" and name not in self._env_observation["things"]:
            del self._positions[name]
