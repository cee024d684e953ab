"""The settings of the `neural` method, in a module that does not import PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

from groundling.data.serialization import serializable

OPTIONAL_COMPONENTS = ("pre-learning", "discrete", "matching", "voting")  # valid items of `without`


@serializable(
    "follow.neural_config", {"seed": "seed", "width": "width", "effort": "effort", "without": "without"}
)
class NeuralConfig(NamedTuple):
    seed: int
    width: int
    effort: float
    without: Sequence[str]

    @property
    def is_discrete(self) -> bool:
        return "discrete" not in self.without
