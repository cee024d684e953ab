"""The base class of the codecs, one for each structure of state that the `neural` method supports."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from groundling.follow.examples import UnsupportedStateError
from groundling.follow.state.values import to_symbol
from groundling.nn.discrete_autoencoder import TransitionAutoencoder

MAX_SYMBOLS = 200  # less frequent symbols can only be preserved or copied

type StatePair = tuple[Any, Any]


class StateCodec(TransitionAutoencoder):
    """A transition autoencoder that also converts JSON states to and from tensors.

    `spec` is the JSON from which the constructor rebuilds it.
    """

    spec: dict[str, Any]
    min_pretrain_steps = 800
    fine_tuned_keys: Sequence[str] = ()  # the stored keys of the layers that are fine-tuned on commands

    @abstractmethod
    def to_tensors(self, pairs: Sequence[StatePair]) -> tuple[Tensor, Tensor]:
        """Return the batches (before, after). Raise `UnsupportedStateError` for an unsupported state."""

    @abstractmethod
    def to_state(self, decoded: Tensor, before: Any) -> Any:
        """Convert one `decoded` state to JSON, or return None if it is malformed."""

    def fit_normalization(self, before: Tensor, after: Tensor) -> None:
        """Do nothing by default, since symbols need no normalization."""

    def estimate_cost(self, states: Tensor) -> float:
        """Return the cost of training on one of `states`, in cells."""
        return max(10, float(states.count_nonzero()) / len(states))

    def get_validation_error(self, before: Any, after: Any) -> str | None:
        try:
            self.to_tensors([(before, after)])
        except UnsupportedStateError as error:
            return str(error)
        return None

    def is_correct(self, before: Any, after: Any, predicted: Any) -> bool:
        return to_symbol(predicted) == to_symbol(after)

    def match_outcomes(self, before: Tensor, expected: Tensor, actual: Tensor) -> Tensor:
        """Return whether `actual` matches `expected`, which sets the tolerance. The two are broadcast."""
        return torch.eq(expected, actual).flatten(-before.dim() + 1).all(-1)


def find_most_common(symbols: Iterable[str]) -> list[str]:
    return [symbol for symbol, _ in Counter(symbols).most_common(MAX_SYMBOLS)]
