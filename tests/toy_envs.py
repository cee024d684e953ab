"""Small environments as users write them, with optional failures."""

import os
import string

import gymnasium
import numpy as np
from gymnasium import spaces

MISSION_SPACE = spaces.Text(40, charset=string.printable)


class Doors(gymnasium.Env):
    """A one-step task: open the named door. `failure_mode` applies after `fail_after` steps in total."""

    NAMES = ("left", "middle", "right")

    def __init__(
        self,
        key="mission",
        mission_is_informative=True,
        failure_mode=None,
        fail_after=0,
        names=NAMES,
        reward_scale=1.0,
        parent_pid=None,
    ):
        self.key = key
        self.mission_is_informative = mission_is_informative
        self.names = names
        self.reward_scale = reward_scale
        self.failure_mode = failure_mode
        self.fail_after = fail_after
        self.parent_pid = parent_pid
        self.total_steps = 0
        self.observation_space = spaces.Dict({key: MISSION_SPACE, "noise": spaces.Box(-1, 1, (2,))})
        self.action_space = spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, random_door = self.np_random.integers(3, size=2)
        self.mission = (
            f"open the {self.names[self.door if self.mission_is_informative else random_door]} door"
        )
        return self.get_observation(), {}

    def get_observation(self):
        return {self.key: self.mission, "noise": self.np_random.uniform(-1, 1, 2).astype(np.float32)}

    def step(self, action):
        self.total_steps += 1
        failure_mode = self.failure_mode if self.total_steps > self.fail_after else None
        if failure_mode == "noisy":
            print("a step was taken")
        if failure_mode == "raises":
            raise RuntimeError("the engine\nis gone")
        if failure_mode == "exits" and os.getpid() != self.parent_pid:
            os._exit(1)
        reward = np.nan if failure_mode == "nan" else self.reward_scale * (action == self.door + 1)
        return self.get_observation(), reward, failure_mode != "endless", False, {}


def door_teacher(env, observation):
    return env.unwrapped.door + 1


def create_env_class(extra_space=None, action_space=None):
    """Return a subclass of `Doors` with `extra_space` added to its observation, and with `action_space`."""

    class CustomSpaces(Doors):
        def __init__(self):
            super().__init__()
            self.action_space = action_space or self.action_space
            if extra_space is not None:
                self.observation_space["extra"] = extra_space

        def get_observation(self):
            return super().get_observation() | (
                {} if extra_space is None else {"extra": extra_space.sample()}
            )

        def step(self, action):
            assert self.action_space.contains(action)
            return super().step(np.ravel(action)[0])

    return CustomSpaces


class Corridor(gymnasium.Env):
    """A memory task: the direction is observed only at the first step, and must be taken at the third."""

    observation_space = spaces.Dict(mission=MISSION_SPACE, sign=spaces.Discrete(5))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.direction = int(self.np_random.integers(2))
        self.total_steps = 0
        return {"mission": "follow the sign", "sign": self.direction}, {}

    def step(self, action):
        self.total_steps += 1
        terminated = self.total_steps == 3
        return (
            {"mission": "follow the sign", "sign": 1 + self.total_steps},
            float(terminated and action == self.direction),
            terminated,
            False,
            {},
        )


class Dial(Doors):
    """A continuous task: set a value from 10 to 20 to the named position."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(10, 20, (1,))

    def step(self, action):
        distance = abs(float(action[0]) - 12 - 3 * self.door)
        return self.get_observation(), -distance, True, False, {"is_success": distance < 1}


if "Doors-v0" not in gymnasium.registry:
    gymnasium.register("Doors-v0", Doors)


class Levers(gymnasium.Env):
    """A one-step task: pull the named lever, which changes its position."""

    NAMES = ("red", "green", "blue")
    PATTERNS = ("pull the {} lever", "tug the {} handle", "move the {} one", "use the {} lever now")

    def __init__(self, reworded=False):
        self.patterns = ("please pull {}",) if reworded else self.PATTERNS
        self.observation_space = spaces.Dict(levers=spaces.Box(-9, 9, (3,)), mission=spaces.Text(99))
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.integers(3)
        self.levers = self.np_random.normal(0, 0.1, 3)
        self.mission = str(self.np_random.choice(self.patterns)).format(self.NAMES[self.goal])
        return {"levers": self.levers, "mission": self.mission}, {"goal": self.NAMES[self.goal]}

    def step(self, action):
        observation = {"levers": self.levers + np.eye(3)[action], "mission": self.mission}
        return observation, float(action == self.goal), True, False, {}


def lever_teacher(env, observation):
    return int(env.unwrapped.goal)
