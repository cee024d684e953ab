"""Conversion between an environment's actions and the network's encoded actions.

An encoded action is a vector of zero-based category indices, or of real values scaled to [-1, 1].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from groundling.act.envs.space_bounds import get_space_bounds
from groundling.data.schema import truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError

MAX_OUTPUTS = 10_000
_LOG_SQRT_2PI = math.log(math.tau) / 2


@serializable("act.action_spec", {"shape": "shape", "dtype": "dtype", "low": "low", "high": "high"})
@dataclass(frozen=True)
class ActionSpec:
    """An action space. Integers are independent categoricals, and floats are Gaussians with learned std."""

    shape: Sequence[int]
    dtype: str
    low: Sequence[float | None]  # None means unbounded
    high: Sequence[float | None]

    @staticmethod
    def from_space(space: Any) -> ActionSpec:
        if (bounds := get_space_bounds(space)) is None:
            raise InputError(
                f"the action space is a {type(space).__name__}, and an Agent takes only Discrete, "
                "MultiDiscrete, MultiBinary and Box; convert it with a gymnasium.ActionWrapper"
            )
        low, high = (
            [value if abs(value) < 1e9 else None for value in np.ravel(bound).tolist()] for bound in bounds
        )
        spec = ActionSpec([int(size) for size in space.shape], space.dtype.name, low, high)
        if (spec.is_discrete and None in low + high) or spec.output_size > MAX_OUTPUTS:
            raise InputError(f"the action space has over {MAX_OUTPUTS:,} choices; split or shrink it")
        return spec

    @cached_property
    def is_discrete(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @cached_property
    def _bounds(self) -> tuple[NDArray[Any], NDArray[Any]]:
        low, high = np.array([self.low, self.high], float)
        return np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf)

    @cached_property
    def _offset_and_scale(self) -> tuple[NDArray[Any], NDArray[Any]]:
        low, high = self._bounds
        if self.is_discrete:
            return low, np.ones(len(low))
        is_bounded = np.isfinite(high - low) & (high > low)
        low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
        return (low + high) / 2, (high - low) / 2

    @cached_property
    def _choice_counts(self) -> list[int]:
        low, high = self._bounds
        return [int(size) for size in high - low + 1]

    @property
    def output_size(self) -> int:
        """The number of logits, or of Gaussian means."""
        return sum(self._choice_counts) if self.is_discrete else len(self.low)

    def to_env_actions(self, encoded_actions: Tensor) -> NDArray[Any]:
        """Convert a batch of encoded actions to the bounds, dtype and shape of the action space."""
        offset, scale = self._offset_and_scale
        actions: NDArray[Any] = (
            np.clip(offset + scale * encoded_actions.numpy(), *self._bounds)
            .astype(self.dtype)
            .reshape(-1, *self.shape)
        )
        return actions

    def to_env_action(self, action: Any) -> Any:
        """Convert one row of `to_env_actions`. A discrete scalar becomes an `int`, which any env accepts."""
        return action if self.shape or not self.is_discrete else int(action)

    def encode_actions(self, actions: Any, error_prefix: str) -> Tensor:
        """Invert `to_env_actions`, clipping floats to the bounds. `error_prefix` names their source."""
        offset, scale = self._offset_and_scale
        try:
            values = np.array(actions, float).reshape(len(actions), len(offset))
        except ValueError, TypeError:
            values = np.full((1, len(offset)), np.nan)
        clipped = np.clip(values, *self._bounds)
        is_valid = (np.rint(clipped) == values if self.is_discrete else np.isfinite(values)).all(axis=1)
        if not is_valid.all():
            action = truncate_repr(np.asarray(actions[is_valid.argmin()]).tolist(), 40)
            raise InputError(f"{error_prefix} action {action} is not in the action space; give one that is")
        return torch.as_tensor(
            (clipped - offset) / scale, dtype=torch.int64 if self.is_discrete else torch.float32
        )

    def to_features(self, encoded_actions: Tensor) -> Tensor:
        """Convert encoded actions to the network's next input: one-hot if discrete, and otherwise clamped."""
        if not self.is_discrete:
            return encoded_actions.clamp(-1, 1)
        offsets = torch.tensor([0, *self._choice_counts[:-1]]).cumsum(0)
        return torch.zeros(len(encoded_actions), self.output_size).scatter_(1, encoded_actions + offsets, 1.0)

    def select_actions(self, action_params: Tensor, generator: torch.Generator | None) -> Tensor:
        """Sample encoded actions or, if `generator` is None, return the most probable ones."""
        if not self.is_discrete:
            means, log_stds = action_params.chunk(2, 1)
            return (
                means + log_stds.exp() * torch.randn(means.shape, generator=generator) if generator else means
            )
        if generator:
            action_params = (
                action_params - torch.empty_like(action_params).exponential_(generator=generator).log()
            )
        return torch.stack(
            [logits.argmax(1) for logits in torch.split(action_params, self._choice_counts, 1)], 1
        )

    def evaluate_actions(self, action_params: Tensor, encoded_actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each encoded action, and the entropy of its distribution."""
        if not self.is_discrete:
            means, log_stds = action_params.chunk(2, 1)
            log_probs = -(((encoded_actions - means) / log_stds.exp()) ** 2) / 2 - log_stds - _LOG_SQRT_2PI
            return log_probs.sum(1), (log_stds + 0.5 + _LOG_SQRT_2PI).sum(1)
        log_probs = torch.cat(
            [logits.log_softmax(1) for logits in torch.split(action_params, self._choice_counts, 1)], 1
        )
        return (log_probs * self.to_features(encoded_actions)).sum(1), -(log_probs.exp() * log_probs).sum(1)
