"""The protocol for vectorized environments, in which an Agent trains on many episodes at once.

An environment provides one through a method `twin(count, teacher)`. It returns a `Batch` of `count`
environments, or None if it does not support that teacher.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import BoolArray

# Either a list with one observation per environment, or a mapping from observation key to batched values.
type Observations = list[Any] | Mapping[str, Any]
type Teacher = Callable[[Any, Any], Any]  # maps (env, observation) to the correct action


class Outcome(NamedTuple):
    """The result of `Batch.step`. Each array has one element per environment.

    Args:
        observations: The next observations. Where an episode ended, the first of the next episode.
        rewards: The rewards of this step.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether the episode hit a time limit. Never true together with `terminated`.
        succeeded: Whether this step is a success, whether or not the episode ends.
        scored: Whether an episode ended and counts in the statistics, which curriculum episodes do not.
        last: The final observations of the truncated episodes only.
    """

    observations: Observations
    rewards: NDArray[np.float64]
    terminated: BoolArray
    truncated: BoolArray
    succeeded: BoolArray
    scored: BoolArray
    last: Observations


class Batch(Protocol):
    """A vectorized environment, which resets each of its environments when its episode ends."""

    def reset(self, seed: int) -> Observations:
        """Start an episode in every environment, and return the first observations."""

    def step(self, actions: NDArray[Any]) -> Outcome:
        """Apply `actions`, which has one row per environment."""

    def advice(self) -> NDArray[Any]:
        """Return the teacher's action for the current state of each environment."""

    def close(self) -> None:
        """Release the environments' resources."""
