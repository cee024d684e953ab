"""The Doom room as a Gymnasium environment that runs on ViZDoom."""

from string import ascii_letters
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle
from PIL import Image

from groundling.core.batch import Batch, Teacher
from groundling.errors import InputError, create_unknown_name_error
from groundling.worlds.doom import simulation
from groundling.worlds.doom.engine import DoomEngine
from groundling.worlds.doom.instructions import build_instruction_table, list_instructions
from groundling.worlds.doom.raycaster import build_camera, compute_sample_indices
from groundling.worlds.doom.vector_env import DoomVectorEnv

SMALL_SCREEN = (256, 144)
PAPER_SCREEN = (400, 225)

type Observation = dict[str, Any]


class DoomEnv(gymnasium.Env[Observation, np.int64], EzPickle):
    """Turn left (0), turn right (1) or go forward (2), for at most 30 steps.

    The reward is 1 for reaching the target, and -0.2 for reaching another object. Either ends the episode.

    Args:
        difficulty: "easy", "medium" or "hard".
        split: The set of instructions: "train", "test", "new" or "all".
        width: The frame width in pixels. The paper uses 300.
        height: The frame height in pixels. The paper uses 168.
        use_twin: Whether training uses the batched simulator `DoomVectorEnv` instead of ViZDoom.
        curriculum: Whether that simulator mixes in easier episodes, when there is no teacher.
        render_mode: "rgb_array" or None.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012

    def __init__(
        self,
        difficulty: str = "hard",
        split: str = "train",
        width: int = 80,
        height: int = 32,
        use_twin: bool = True,
        curriculum: bool = True,
        render_mode: str | None = None,
    ) -> None:
        EzPickle.__init__(self, difficulty, split, width, height, use_twin, curriculum, render_mode)
        if difficulty not in simulation.DIFFICULTIES:
            raise create_unknown_name_error("difficulty", difficulty, simulation.DIFFICULTIES)
        if not (16 <= width <= PAPER_SCREEN[0] and 16 <= height <= PAPER_SCREEN[1]):
            raise InputError(f"width x height must be between 16 x 16 and 400 x 225, got {width} x {height}")
        self.difficulty_level = simulation.DIFFICULTIES.index(difficulty)
        self.split = split
        self.frame_size = (width, height)
        self.use_twin = use_twin
        self.curriculum = curriculum
        self.render_mode = render_mode
        self.screen_size = (
            SMALL_SCREEN if width <= SMALL_SCREEN[0] and height <= SMALL_SCREEN[1] else PAPER_SCREEN
        )
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (height, width, 3), np.uint8),
            mission=spaces.Text(64, charset=ascii_letters + " "),
        )
        self.rooms = np.zeros(1, simulation.ROOM_DTYPE)
        self._instruction_table = build_instruction_table(split)
        self._engine: DoomEngine | None = None

    def twin(self, count: int, requested_teacher: Teacher | None = None) -> Batch | None:
        """Return a batched simulator, or None if it is disabled or `requested_teacher` is a custom one."""
        if not self.use_twin or requested_teacher not in (None, teacher):
            return None
        return DoomVectorEnv(
            count,
            self.difficulty_level,
            self.split,
            build_camera(self.frame_size, self.screen_size),
            self.curriculum and not requested_teacher,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        simulation.reset_rooms(
            self.rooms, np.array([0]), self.difficulty_level, self._instruction_table, self.np_random
        )
        self._engine = self._engine or DoomEngine(self.screen_size)
        self._frame = self._engine.start_episode(self.rooms[0])
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if self._engine is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        self._frame = self._engine.apply_action(self.rooms[0], int(action))
        reward = float(simulation.compute_rewards(self.rooms)[0])
        truncated = not reward and int(self.rooms["step"][0]) >= simulation.MAX_STEPS
        return (
            self._get_observation(),
            reward,
            bool(reward),
            truncated,
            {"is_success": reward == simulation.TARGET_REWARD},
        )

    def render(self) -> Any:
        return self._frame.copy() if self.render_mode else None

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None

    def _get_observation(self) -> Observation:
        if self.screen_size == PAPER_SCREEN:
            image = np.array(Image.fromarray(self._frame).resize(self.frame_size, Image.Resampling.BOX))
        else:
            columns, rows = map(compute_sample_indices, self.frame_size, self.screen_size, strict=True)
            image = self._frame[rows].take(columns, axis=1)
        return {"image": image, "mission": list_instructions(self.split)[self.rooms["mission"][0]].text}


def teacher(env: Any, observation: Observation) -> int:
    """Return the expert's action, using the true positions of all objects."""
    return int(simulation.compute_teacher_actions(env.unwrapped.rooms)[0])
