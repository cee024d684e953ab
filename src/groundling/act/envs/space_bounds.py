"""The declared bounds of a Gymnasium space."""

from typing import Any

import numpy as np


def get_space_bounds(space: Any) -> tuple[Any, Any] | None:
    """Return the inclusive (low, high) of each element, or None if the type of `space` is unsupported."""
    from gymnasium import spaces

    match space:
        case spaces.Discrete():
            return space.start, space.start + space.n - 1
        case spaces.MultiDiscrete():
            return space.start, space.start + space.nvec - 1
        case spaces.MultiBinary():
            return np.zeros(space.shape), np.ones(space.shape)
        case spaces.Box():
            return space.low, space.high
    return None
