"""A compiled, batched simulator for training. Tests compare its movement and pixels with ViZDoom's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.core.batch import Observations, Outcome
from groundling.worlds.doom import simulation
from groundling.worlds.doom.instructions import SCENE_OBJECTS, build_instruction_table, list_instructions
from groundling.worlds.doom.raycaster import Camera, render_frames
from groundling.worlds.doom.wad import load_textures

# The fraction of practice episodes is interpolated from their success rate, between these two ranges.
PRACTICE_SUCCESS_RANGE = (0.7, 0.9)
PRACTICE_FRACTION_RANGE = (0.9, 0.4)
SUCCESS_WINDOW = 300  # episodes
SAME_COLOR_WEIGHT = 3  # the sampling weight, in practice episodes, of distractors of the target's color


class DoomVectorEnv:
    """A `Batch` of rooms.

    With `curriculum`, some are practice episodes, which have two nearby objects and the same rewards.
    """

    def __init__(self, env_count: int, level: int, split: str, camera: Camera, curriculum: bool) -> None:
        self.rooms = np.zeros(env_count, simulation.ROOM_DTYPE)
        self.difficulty_level = level
        self.camera = camera
        self.curriculum = curriculum
        self._instruction_table = build_instruction_table(split)
        colors = [obj.color for obj in SCENE_OBJECTS]
        is_same_color = np.equal.outer(colors, colors)
        self._practice_table = self._instruction_table._replace(
            distractor_counts=self._instruction_table.distractor_counts
            * np.where(is_same_color, SAME_COLOR_WEIGHT, 1)
        )
        self._missions = np.array([instruction.text for instruction in list_instructions(split)], object)

    def reset(self, seed: int) -> Observations:
        self._rng = np.random.default_rng(seed)
        self._practice_success_rate = 0.0
        self._reset_rooms(np.arange(len(self.rooms)))
        return self.render_observations(self.rooms)

    def step(self, actions: NDArray[Any]) -> Outcome:
        simulation.step_rooms(self.rooms, actions)
        rewards = simulation.compute_rewards(self.rooms)
        terminated = rewards != 0
        succeeded = rewards == simulation.TARGET_REWARD
        truncated = ~terminated & (self.rooms["step"] >= simulation.MAX_STEPS)
        ended = terminated | truncated
        is_practice = self.rooms["object_count"] < simulation.OBJECT_SLOTS
        self._practice_success_rate += float(
            (succeeded[ended & is_practice] - self._practice_success_rate).sum()
        ) / max(SUCCESS_WINDOW, len(ended))
        final_observations = self.render_observations(self.rooms[truncated]) if truncated.any() else {}
        self._reset_rooms(np.flatnonzero(ended))
        return Outcome(
            self.render_observations(self.rooms),
            rewards,
            terminated,
            truncated,
            succeeded,
            ended & ~is_practice,
            final_observations,
        )

    def advice(self) -> NDArray[Any]:
        return simulation.compute_teacher_actions(self.rooms)

    def close(self) -> None:
        """Do nothing: there is no resource to release."""

    def render_observations(self, rooms: simulation.Rooms) -> Observations:
        return {
            "image": render_frames(rooms, self.camera, load_textures()),
            "mission": self._missions[rooms["mission"]],
        }

    def _reset_rooms(self, room_indices: NDArray[np.int64]) -> None:
        practice_fraction = self.curriculum * np.interp(
            self._practice_success_rate, PRACTICE_SUCCESS_RANGE, PRACTICE_FRACTION_RANGE
        )
        is_practice = self._rng.random(len(room_indices)) < practice_fraction
        simulation.reset_rooms(
            self.rooms, room_indices[~is_practice], self.difficulty_level, self._instruction_table, self._rng
        )
        simulation.reset_rooms(
            self.rooms, room_indices[is_practice], simulation.PRACTICE, self._practice_table, self._rng
        )
