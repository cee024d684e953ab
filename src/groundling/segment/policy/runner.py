"""A stateful policy interface for the user's environment loop."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple


class PolicyStep(NamedTuple):
    action: Any
    instruction: str
    done: bool = False


# An infinite generator that is sent each observation after the first.
Rollout = Generator[PolicyStep, Any]


class Policy:
    """A policy for one goal, called as `action = policy(observation)`.

    Attributes:
        instruction: The sentence of the subgoal that is being executed.
        done: Whether the plan is finished. Actions returned while it is true are not part of the plan.
    """

    def __init__(self, start_rollout: Callable[[Any], Rollout]) -> None:
        self._start_rollout = start_rollout
        self.reset()

    def reset(self) -> None:
        """Restart from the beginning of the plan."""
        self._rollout: Rollout | None = None
        self.instruction = ""
        self.done = False

    def __call__(self, observation: Any = None) -> Any:
        rollout = self._rollout
        self._rollout = None  # an invalid observation discards the rollout
        if rollout is None:
            rollout = self._start_rollout(observation)
            step = next(rollout)
        else:
            step = rollout.send(observation)
        self._rollout = rollout
        self.instruction = step.instruction
        self.done = step.done
        return step.action
