"""FrankaKitchen, from `gymnasium-robotics`, with the six goals of Pang et al. (2023)."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from string import printable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

with redirect_stderr(io.StringIO()):  # the import prints a notice about unrelated environments
    from gymnasium_robotics.envs.franka_kitchen import franka_env, kitchen_env

GOALS = ("microwave", "kettle", "bottom burner", "top burner", "light switch", "slide cabinet")
JOINT_COUNT = 9  # of the arm and its fingers
INITIAL_ARM_POSE = (0.1484, -1.7685, 1.8439, -2.4769, 0.2603, 0.7125, 1.5952, 0.0479, 0.0371)
INITIAL_KETTLE_POSE = (-0.2694, 0.3504, 1.6194, 1, 0, 0, 0)
SENTENCES = {
    "microwave": ("open the microwave", "pull the microwave's door open", "I need the microwave opened"),
    "kettle": ("move the kettle to the back", "push the kettle onto the far ring", "shift the kettle"),
    "bottom burner": ("turn on the bottom burner", "twist the bottom knob", "I need the lower burner lit"),
    "top burner": ("turn on the top burner", "twist the top knob", "I need the upper burner lit"),
    "light switch": ("turn on the light", "flip the light switch", "I need some light"),
    "slide cabinet": ("slide the cabinet open", "push the cabinet's door aside", "open the cabinet"),
}
TEST_SENTENCES = {
    "microwave": ("get the microwave oven's door open",),
    "kettle": ("the kettle belongs further back",),
    "bottom burner": ("fire up the burner at the bottom",),
    "top burner": ("fire up the burner at the top",),
    "light switch": ("put the lamp on",),
    "slide cabinet": ("the sliding cupboard should be open",),
}

type Observation = dict[str, Any]


class _Robot(franka_env.FrankaRobot):  # type: ignore[misc]
    def _get_obs(self) -> NDArray[np.float64]:
        """Read `qpos` directly, since the library's joint lookup fails with MuJoCo 3.12 and later."""
        noise = (
            self.robot_noise_ratio
            * self.robot_pos_noise_amp[:JOINT_COUNT]
            * self.np_random.uniform(-1, 1, JOINT_COUNT)
        )
        self._last_robot_qpos = self.data.qpos[:JOINT_COUNT] + noise
        return np.concatenate([self._last_robot_qpos, self.data.qpos[JOINT_COUNT:]])


class BaseKitchenEnv(gymnasium.Env[Observation, Any]):
    """An action is 9 joint velocities. An observation is the 30 joint positions of the arm and objects."""

    mission = "do all six chores"

    def __init__(self) -> None:
        self._robot = _Robot("../assets/kitchen_franka/kitchen_assets/kitchen_env_model.xml")
        self._robot.init_qpos = np.array([*INITIAL_ARM_POSE, *[0] * 14, *INITIAL_KETTLE_POSE])
        self._robot.init_qvel = np.zeros(29)
        self.action_space = spaces.Box(-1, 1, (JOINT_COUNT,), np.float32)
        positions = spaces.Box(-np.inf, np.inf, (30,), np.float32)
        self.observation_space = spaces.Dict(positions=positions, mission=spaces.Text(500, charset=printable))
        self._remaining_goals: list[str] = []

    def _reset_simulation(self) -> None:
        self._robot.np_random = self.np_random
        self._positions = self._robot.reset()[0]
        self._remaining_goals = list(GOALS)

    def _compute_goal_distance(self, goal: str) -> float:
        joints = self._robot.data.qpos[kitchen_env.OBS_ELEMENT_INDICES[goal]]
        return float(np.linalg.norm(joints - kitchen_env.OBS_ELEMENT_GOALS[goal]))

    def _apply_action(self, action: Any) -> None:
        self._positions = self._robot.step(action)[0]
        self._remaining_goals = [
            goal
            for goal in self._remaining_goals
            if self._compute_goal_distance(goal) >= kitchen_env.BONUS_THRESH
        ]

    def _get_observation(self) -> Observation:
        return {"positions": self._positions.astype(np.float32), "mission": self.mission}

    def close(self) -> None:
        self._robot.close()


class KitchenEnv(BaseKitchenEnv):
    """One goal per episode. The reward is the decrease in goal distance, plus 1 on success.

    Args:
        sentences: The paraphrases of each goal.
        onward: Whether an unseeded reset after a success keeps the simulation state, and selects one of
            the remaining goals.
    """

    def __init__(self, sentences: Mapping[str, Sequence[str]] = SENTENCES, onward: bool = False) -> None:
        super().__init__()
        self._sentences = sentences
        self._is_onward = onward
        self.goal = GOALS[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        if not (
            self._is_onward
            and seed is None
            and self._remaining_goals
            and self.goal not in self._remaining_goals
        ):
            self._reset_simulation()
        self.goal = self._remaining_goals[self.np_random.integers(len(self._remaining_goals))]
        paraphrases = self._sentences[self.goal]
        self.mission = paraphrases[int(self.np_random.integers(len(paraphrases)))]
        return self._get_observation(), {"goal": self.goal}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        previous_distance = self._compute_goal_distance(self.goal)
        self._apply_action(action)
        is_done = self.goal not in self._remaining_goals
        return (
            self._get_observation(),
            previous_distance - self._compute_goal_distance(self.goal) + is_done,
            is_done,
            False,
            {"is_success": is_done},
        )


class ChainEnv(BaseKitchenEnv):
    """All goals in one episode. Each gives a reward of 1 the first time that it is reached."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._reset_simulation()
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        previous_remaining_count = len(self._remaining_goals)
        self._apply_action(action)
        is_done = not self._remaining_goals
        return (
            self._get_observation(),
            float(previous_remaining_count - len(self._remaining_goals)),
            is_done,
            False,
            {"is_success": is_done},
        )
