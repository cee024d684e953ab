"""Pushing five balls into spatial relations: CLEVR-Robot, with the tasks of Pang et al. (2023).

Importing this registers `groundling/Tabletop-v0`; `TabletopTest-v0`, which paraphrases the same 80 goals;
and `TabletopChain-v0`, which requires six relations at once.
"""

from collections.abc import Sequence
from functools import cache
from itertools import permutations
from string import printable
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from PIL import Image, ImageDraw

COLORS = ("red", "blue", "green", "purple", "cyan")
RELATIONS = ("behind", "to the left of", "in front of", "to the right of")
BEARINGS = np.array([(0, 1), (-1, 0), (0, -1), (1, 0)])
# Each is (source ball, target ball, index into `RELATIONS`).
GOALS = [(*pair, relation) for pair in permutations(range(5), 2) for relation in range(4)]
PUSH_DIRECTIONS = np.array(
    [(1, 0), (0, 1), (-1, 0), (0, -1), (0.8, 0.8), (-0.8, 0.8), (0.8, -0.8), (-0.8, -0.8)]
)
WALLS = np.array([(-0.6, -0.3), (0.6, 0.7)])
BALL_RADIUS = 0.13
GOAL_DISTANCE = 0.39
MIN_SEPARATION = 0.36
PUSHER_OFFSET = 0.15
PHYSICS_STEPS = 40
# Purple is left of red and cyan, which are left of green; red and green are in front of blue.
ARRANGEMENT = ((3, 0, 1), (3, 4, 1), (0, 2, 1), (4, 2, 1), (0, 1, 2), (2, 1, 2))

PATTERNS = (
    "put the {} ball {} the {} ball",
    "roll the {} one {} the {} one",
    "I want the {} ball {} the {} ball",
    "nudge {} until it is {} {}",
)
TEST_PATTERNS = ("please get the {} sphere {} the {} sphere", "{} should end up {} {}")

type Observation = dict[str, Any]


@cache
def _build_mujoco_model() -> Any:
    walls = "".join(
        f'<geom type="plane" size="1 1 1" pos="{position} 0" euler="{rotation} 0" conaffinity="0"/>'
        for position, rotation in (
            ("-.6 0", "0 1.57"),
            (".6 0", "0 -1.57"),
            ("0 -.3", "-1.57 0"),
            ("0 .7", "1.57 0"),
        )
    )
    ball = (
        '<body pos="0 0 -.195"><joint type="free" damping=".75"/>'
        f'<geom size="{BALL_RADIUS}" density="1"/></body>'
    )
    return mujoco.MjModel.from_xml_string(f"""<mujoco>
      <compiler angle="radian"/><option timestep=".01" iterations="20"/>
      <default><joint armature=".04"/><geom friction=".8 .1 .1" margin=".002"/></default>
      <worldbody><geom type="plane" size="1 1 1" pos="0 0 -.325"/>{walls}{ball * len(COLORS)}
        <body pos="0 0 -.2"><geom size=".05" density=".5" conaffinity="0"/>
          <joint name="x" type="slide" axis="1 0 0" damping=".5"/>
          <joint name="y" type="slide" axis="0 1 0" damping=".5"/></body></worldbody>
      <actuator><motor joint="x" ctrlrange="-2 2"/><motor joint="y" ctrlrange="-2 2"/></actuator>
    </mujoco>""")


def _sample_positions(rng: np.random.Generator) -> NDArray[np.float64]:
    while True:
        balls = np.empty((0, 2))
        for candidates in rng.uniform((-0.5, -0.3), (0.5, 0.5), (len(COLORS), 10, 2)):
            offsets = np.abs(candidates[:, None] - balls)
            is_free = ((np.linalg.norm(offsets, axis=2) >= MIN_SEPARATION) & (offsets.min(2) >= 0.01)).all(1)
            if not is_free.any():
                break
            balls = np.vstack([balls, candidates[is_free.argmax()]])
        else:
            return balls


def has_relation(balls: NDArray[Any], source: int, target: int, relation: int) -> bool:
    """Return whether the direction from ball `target` to `source` is within 45 degrees of `relation`."""
    offset = balls[source] - balls[target]
    return bool(offset @ BEARINGS[relation] > np.hypot(*offset) / 2**0.5)


def is_goal_met(balls: NDArray[Any], source: int, target: int, relation: int) -> bool:
    return (
        has_relation(balls, source, target, relation)
        and np.hypot(*balls[source] - balls[target]) < GOAL_DISTANCE
    )


def _compute_goal_distance(balls: NDArray[Any], source: int, target: int, relation: int) -> Any:
    offset = balls[..., source, :] - balls[..., target, :] - BEARINGS[relation] * GOAL_DISTANCE / 2
    return np.linalg.norm(offset, axis=-1)


class BaseTabletopEnv(gymnasium.Env[Observation, Any]):
    """An action is 8 * ball index + push direction index."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    mission = "purple left of red and cyan, those left of green, and red and green in front of blue"

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self._data = mujoco.MjData(_build_mujoco_model())
        self.action_space = spaces.Discrete(len(COLORS) * len(PUSH_DIRECTIONS))
        balls = spaces.Box(-1, 1, (len(COLORS), 2), np.float32)
        self.observation_space = spaces.Dict(balls=balls, mission=spaces.Text(500, charset=printable))

    @property
    def balls(self) -> NDArray[np.float64]:
        return np.asarray(self._data.qpos[:-2].reshape(-1, 7)[:, :2])

    def _get_observation(self) -> Observation:
        return {"balls": self.balls.astype(np.float32), "mission": self.mission}

    def _reset_simulation(self) -> None:
        mujoco.mj_resetData(self._data.model, self._data)
        self.balls[:] = _sample_positions(self.np_random)

    def _push_ball(self, action: int) -> None:
        data = self._data
        ball, direction = divmod(action, len(PUSH_DIRECTIONS))
        data.qpos[-2:] = self.balls[ball] - PUSHER_OFFSET * PUSH_DIRECTIONS[direction]
        data.qvel[-2:] = 0
        data.ctrl[:] = PUSH_DIRECTIONS[direction]
        mujoco.mj_step(data.model, data, PHYSICS_STEPS)

    def render(self) -> Any:
        image = Image.new("RGB", (240, 200), "gainsboro")
        for color, (x, y) in zip(COLORS, 200 * (self.balls - WALLS[0]), strict=True):
            ImageDraw.Draw(image).circle((x, 200 - y), 200 * BALL_RADIUS, color)
        return np.array(image) if self.render_mode else None


class TabletopEnv(BaseTabletopEnv):
    """One goal per episode. `patterns` have three slots: source ball, relation and target ball."""

    def __init__(self, patterns: Sequence[str] = PATTERNS, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self._patterns = patterns

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        source, target, relation = self.goal = GOALS[self.np_random.integers(len(GOALS))]
        self._reset_simulation()
        while is_goal_met(self.balls, *self.goal):
            self._reset_simulation()
        pattern = self._patterns[int(self.np_random.integers(len(self._patterns)))]
        self.mission = pattern.format(COLORS[source], RELATIONS[relation], COLORS[target])
        return self._get_observation(), {"goal": f"{COLORS[source]} {RELATIONS[relation]} {COLORS[target]}"}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        previous_distance = _compute_goal_distance(self.balls, *self.goal)
        self._push_ball(action)
        is_done = bool(is_goal_met(self.balls, *self.goal))
        reward = 1.0 if is_done else float(previous_distance - _compute_goal_distance(self.balls, *self.goal))
        return self._get_observation(), reward, is_done, False, {"is_success": is_done}


class ChainEnv(BaseTabletopEnv):
    """The goal is `ARRANGEMENT`. An episode's rewards sum to the number of its relations that hold."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._reset_simulation()
        self._satisfied_count = 0
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._push_ball(action)
        previous_count = self._satisfied_count
        self._satisfied_count = sum(has_relation(self.balls, *goal) for goal in ARRANGEMENT)
        is_done = self._satisfied_count == len(ARRANGEMENT)
        return (
            self._get_observation(),
            float(self._satisfied_count - previous_count),
            is_done,
            False,
            {"is_success": is_done},
        )


def teacher(env: Any, observation: Observation) -> int:
    """Return the push of either ball with the lowest predicted cost, plus Gumbel noise to escape loops."""
    source, target, _ = env.unwrapped.goal
    balls = observation["balls"].astype(float)
    predicted_positions = np.tile(balls, (2, len(PUSH_DIRECTIONS), 1, 1))
    for positions, ball in zip(predicted_positions, (source, target), strict=True):
        positions[:, ball] = np.clip(
            balls[ball] + 0.18 * PUSH_DIRECTIONS, WALLS[0] + BALL_RADIUS, WALLS[1] - BALL_RADIUS
        )
    overlaps = (
        2 * BALL_RADIUS
        - np.linalg.norm(predicted_positions[..., None, :] - predicted_positions[:, :, None], axis=-1)
    ).clip(0)
    noise = np.random.default_rng([*observation["balls"].view(np.uint32).flat]).gumbel(
        size=predicted_positions.shape[:2]
    )
    costs = (
        _compute_goal_distance(predicted_positions, *env.unwrapped.goal)
        + 0.3 * overlaps.sum((2, 3))
        - 0.025 * noise
    )
    argument_index, direction = divmod(int(costs.argmin()), len(PUSH_DIRECTIONS))
    return int((source, target)[argument_index] * len(PUSH_DIRECTIONS) + direction)


gymnasium.register("groundling/Tabletop-v0", f"{__name__}:TabletopEnv", max_episode_steps=50)
gymnasium.register(
    "groundling/TabletopTest-v0",
    f"{__name__}:TabletopEnv",
    max_episode_steps=50,
    kwargs={"patterns": TEST_PATTERNS},
)
gymnasium.register("groundling/TabletopChain-v0", f"{__name__}:ChainEnv", max_episode_steps=100)
