"""Encoding of raw observations as arrays. Spaces are stored as plain data, so policies need no Gymnasium."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from groundling.act.envs.space_bounds import get_space_bounds
from groundling.core.batch import Observations
from groundling.data.schema import truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError

MAX_VECTOR_SIZE = 20_000
MAX_PIXELS = 2048 * 2048
MAX_SYMBOLS = 256
# A uint8 array is a symbol grid, not an image, if its sides and its value range are within these limits.
MAX_GRID_SIZE = 32
MAX_GRID_SYMBOLS = 64
MIN_IMAGE_SIZE = 16
MAX_IMAGE_CHANNELS = 16
LARGE_OFFSET = 10_000  # in standard deviations; with a larger mean, float32 loses the variation
OUTLIER_GAP = 20  # an extreme pixel value is a sentinel if it is this many ranges away from all the others

type KeyPath = Sequence[str | int]


def _get_column(observations: Observations, path: KeyPath) -> Any:
    try:
        if isinstance(observations, list):
            return [reduce(getitem, path, observation) for observation in observations]
        return reduce(getitem, path, observations)  # type: ignore[arg-type]
    except LookupError, TypeError, ValueError:
        raise InputError(
            f"the observation has no {_format_key_path(path)!r}; give it as the environment does, as a dict"
        ) from None


def _format_key_path(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _has_channels_first(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] < min(shape[1:]) and shape[2] > 4


@serializable(
    "act.observation_spec",
    {
        "path": "path",
        "value_type": "kind",
        "shape": "shape",
        "low": "low",
        "high": "high",
        "origin": "origin",
        "is_clipped": "is_clipped",
    },
)
@dataclass(frozen=True)
class ObservationSpec:
    """The type, shape and range of one array in an observation.

    `low` to `high` is the typical value range of an image, or the symbol range of a grid or of choices.
    `encode_observations` keeps distinct values distinct, even outside that range.
    """

    path: KeyPath
    value_type: Literal["picture", "grid", "choices", "numbers"]
    shape: Sequence[int]
    low: float = 0
    high: float = 0
    origin: float | list[float] = 0  # subtracted from numbers, along their last axis
    is_clipped: bool = False  # format 1 rounded and clipped to the range, and its weights depend on that

    @property
    def name(self) -> str:
        return _format_key_path(self.path)

    @property
    def is_spatial(self) -> bool:
        return self.value_type in ("picture", "grid")

    @property
    def symbol_count(self) -> int:
        return int(self.high - self.low) + 1

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        """(rows, columns, channels) for an image or a grid, and otherwise (vector size,)."""
        if not self.is_spatial:
            return (math.prod(self.shape) * (self.symbol_count if self.value_type == "choices" else 1),)
        return (*self.shape[1:], self.shape[0]) if _has_channels_first(self.shape) else (*self.shape, 1)[:3]

    def encode_observations(self, observations: Observations) -> NDArray[Any]:
        values = self.get_raw_values(observations)
        if self.value_type == "numbers":
            return np.array(np.subtract(values, self.origin, dtype=float), np.float32).reshape(
                len(values), -1
            )
        if self.value_type == "choices":
            return self._encode_choices(values).reshape(len(values), -1)
        values = np.moveaxis(values, 1, -1) if _has_channels_first(self.shape) else values
        values = values.reshape(len(values), *self.encoded_shape)
        if values.dtype == np.uint8 and (self.low, self.high) == (0, 255):
            return values
        if self.is_clipped:
            scale = 255 / (self.high - self.low) if self.value_type == "picture" else 1
            return np.array(
                np.rint((np.clip(values, self.low, self.high) - float(self.low)) * scale), np.uint8
            )
        return self._scale_pixels(values) if self.value_type == "picture" else self._encode_symbols(values)

    def _encode_choices(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """One-hot. Any other value activates the nearest choice, in proportion to 1 plus its distance."""
        nearest_choices = (
            values if self.is_clipped else np.rint(values.astype(float)).clip(self.low, self.high)
        )
        one_hot = np.equal.outer(nearest_choices, self.low + np.arange(self.symbol_count))
        return np.array(
            one_hot * (1 + np.abs(np.subtract(values, nearest_choices, dtype=float)))[..., None], np.float32
        )

    def _scale_pixels(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Map `low` to 0 and `high` to 255. Beyond them, the scale is logarithmic."""
        scaled = (values.astype(np.result_type(values, np.float32)) - self.low) / (self.high - self.low)
        if scaled.min() < 0 or scaled.max() > 1:
            clipped = scaled.clip(0, 1)
            scaled = clipped + np.arcsinh(scaled - clipped)
        return np.asarray(255 * scaled, np.float32)

    def _encode_symbols(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        offsets = values - np.float64(self.low)
        symbols: NDArray[np.uint8] = offsets.clip(0, self.symbol_count - 1).astype(np.uint8)
        if (is_invalid := symbols != offsets).any():
            raise InputError(
                f"the observation's {self.name!r} is a grid of integers from {self.low:g} to {self.high:g}, "
                f"got {values[is_invalid][0]}; declare it as a Box of floats, and train again"
            )
        return symbols

    def get_raw_values(self, observations: Observations) -> NDArray[Any]:
        """Return the validated values, as the environment gives them."""
        column = _get_column(observations, self.path)
        try:
            values = np.asarray(column)
        except ValueError:
            raise InputError(
                f"the observation's {self.name!r} changes shape; keep it {tuple(self.shape)}"
            ) from None
        if values.dtype.kind not in "buif" or values.shape[1:] != tuple(self.shape):
            raise InputError(
                f"the observation's {self.name!r} is "
                f"{truncate_repr(values[0].tolist() if values.ndim > 1 else column[0], 40)} of shape "
                f"{values.shape[1:]}; "
                f"the agent takes numbers of shape {tuple(self.shape)} there"
            )
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(f"the observation's {self.name!r} holds NaN or infinity; make it finite")
        return values


def _iterate_leaf_spaces(space: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _iterate_leaf_spaces(subspace, [*path, key])
    else:
        yield path, space


def _get_declared_bounds(path: KeyPath, space: Any) -> tuple[float, float]:
    if (bounds := get_space_bounds(space)) is None:
        raise InputError(
            f"the observation's {_format_key_path(path)!r} is a {type(space).__name__} space, and an Agent "
            "reads only Box, Discrete, MultiDiscrete and MultiBinary; "
            "leave it out with gymnasium.wrappers.FilterObservation"
        )
    low, high = bounds
    return float(np.min(low)), float(np.max(high))


def _estimate_pixel_range(values: NDArray[Any], declared_bounds: tuple[float, float]) -> tuple[float, float]:
    """Return the range of `values` without sentinels, such as a depth image's code for no reading."""
    values = values.view(np.uint8) if values.dtype == bool else values
    low, high = values.min().item(), values.max().item()
    if values.dtype == np.uint8 and not 0 < high - low < MAX_GRID_SYMBOLS:
        return 0, 255  # bytes are read without conversion
    if low == high:
        is_plausible = (
            declared_bounds[0] <= low <= declared_bounds[1]
            and 0 < declared_bounds[1] - declared_bounds[0] <= 2**16
        )
        return declared_bounds if is_plausible else (low, low + max(1, abs(low)))
    second_high = values.max(where=values < high, initial=low).item()
    second_low = values.min(where=values > low, initial=high).item()
    if high - second_high > OUTLIER_GAP * (second_high - low) > 0:
        return low, second_high
    if second_low - low > OUTLIER_GAP * (high - second_low) > 0:
        return second_low, high
    return low, high


def _estimate_origin(values: NDArray[Any]) -> float | list[float]:
    """Return the mean of each column that is far from 0, such as a map coordinate, and 0 for the others."""
    columns = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(float)
    means, stds = columns.mean(0), columns.std(0)
    has_large_offset = np.abs(means) > LARGE_OFFSET * np.maximum(stds, 1)
    return np.where(has_large_offset, means, 0).tolist() if has_large_offset.any() else 0


def _is_symbol_grid(spec: ObservationSpec, values: NDArray[Any]) -> bool:
    """Return whether integer `values` are symbols, not intensities. `spec` has their full range."""
    *sides, channels = spec.encoded_shape
    if math.prod(spec.shape) > MAX_VECTOR_SIZE:
        return False
    if min(sides) >= MIN_IMAGE_SIZE:  # a dark image also has few values, but many distinct pixels
        cells = (np.moveaxis(values, 1, -1) if _has_channels_first(spec.shape) else values).reshape(
            -1, channels
        )
        if len(np.unique(cells[:: 1 + len(cells) // 50_000], axis=0)) > MAX_SYMBOLS:
            return False
    observed_span = max(int(values.max()), 0) - min(int(values.min()), 0)
    return spec.high - spec.low < MAX_GRID_SYMBOLS or (
        max(sides) <= MAX_GRID_SIZE and observed_span < MAX_GRID_SYMBOLS
    )


def _infer_spec(path: KeyPath, space: Any, samples: list[Any]) -> ObservationSpec:
    """Infer from `samples`, since declared bounds are often stale and Minigrid declares grids as images."""
    declared_bounds = _get_declared_bounds(path, space)
    shape = [int(size) for size in space.shape]
    values = ObservationSpec(path, "numbers", shape).get_raw_values(samples)
    low, high = min(declared_bounds[0], float(values.min())), max(declared_bounds[1], float(values.max()))
    is_integer = space.dtype.kind != "f" and (values.dtype.kind != "f" or not (values % 1).any())
    if len(shape) in (2, 3):
        grid = ObservationSpec(path, "grid", shape, low, high)
        *sides, channels = grid.encoded_shape
        if is_integer and high - low < MAX_SYMBOLS and _is_symbol_grid(grid, values):
            # Reserve the remaining symbols for values that are neither sampled nor declared.
            low = 0 if values.dtype == np.uint8 else low - (MAX_SYMBOLS - grid.symbol_count) // 2
            return ObservationSpec(path, "grid", shape, low, low + MAX_SYMBOLS - 1)
        if min(sides) >= MIN_IMAGE_SIZE and channels <= MAX_IMAGE_CHANNELS and math.prod(sides) <= MAX_PIXELS:
            return ObservationSpec(path, "picture", shape, *_estimate_pixel_range(values, declared_bounds))
    is_choice = is_integer and type(space).__name__ in ("Discrete", "MultiDiscrete")
    if is_choice:
        spec = ObservationSpec(path, "choices", shape, low, high)
    else:
        spec = ObservationSpec(path, "numbers", shape, origin=_estimate_origin(values))
    if spec.encoded_shape[0] > MAX_VECTOR_SIZE:
        raise InputError(
            f"the observation's {spec.name!r} has shape {tuple(shape)}, which is not an image and "
            f"has over {MAX_VECTOR_SIZE:,} values; shrink it, and do not stack frames, "
            "since the policy is recurrent"
        )
    return spec


def infer_observation_specs(space: Any, mission_key: str, samples: list[Any]) -> list[ObservationSpec]:
    return [
        _infer_spec(path, leaf, samples)
        for path, leaf in _iterate_leaf_spaces(space, [])
        if path != [mission_key]
    ]


def get_missions(observations: Observations, key: str) -> list[str]:
    missions = list(_get_column(observations, [key]))
    for mission in missions:
        if not isinstance(mission, str):
            raise InputError(f"the observation's {key!r} must be a string, got {truncate_repr(mission, 40)}")
    return missions
