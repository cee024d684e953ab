"""An environment for a high-level policy, whose actions are instructions to a trained low-level policy."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from groundling.act.envs.factory import EnvFactory, read_success_flag
from groundling.act.networks.base import PolicyNetwork
from groundling.act.policy import Policy


class HierarchicalEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each step runs one instruction until a nonzero reward, a new success flag, or `timeout_steps` steps."""

    def __init__(
        self, env_factory: EnvFactory, network: PolicyNetwork, instructions: Sequence[str], timeout_steps: int
    ) -> None:
        super().__init__(env_factory.make_env())
        self.instructions = instructions
        self._timeout_steps = timeout_steps
        self._mission_key = network.config.mission_key
        self.action_space = gymnasium.spaces.Discrete(len(instructions))
        self._low_level_policy = Policy(network, sample=False, seed=0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._observation, info = self.env.reset(seed=seed, options=options)
        self._success_flag: bool | None = None
        return self._observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._low_level_policy.reset()
        for _ in range(self._timeout_steps):
            outcome = self.env.step(
                self._low_level_policy({**self._observation, self._mission_key: self.instructions[action]})
            )
            self._observation, reward, terminated, truncated, info = outcome
            previous_flag = self._success_flag
            self._success_flag = read_success_flag(info)
            if reward or terminated or truncated or (self._success_flag and not previous_flag):
                break
        return outcome
