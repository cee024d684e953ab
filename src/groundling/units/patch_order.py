"""The image patch of each token of a vision network, found by painting parts of a test image."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import ceil, isqrt, log, sqrt
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from groundling.data.array_types import IntArray
from groundling.data.images.sources import scale_box_to_pixels
from groundling.units.batch_sources import ImageBatchSource, preprocess_images
from groundling.units.hooks import StopForward, copy_to_cpu
from groundling.units.network import find_first_tensor

COLORS = ((255, 255, 255), (255, 0, 0), (0, 255, 0), (0, 0, 255))  # the next is tried if no token responds
MIN_PATCHES = 4
MAX_SOURCES = 16
MAX_BANDS = 256
MIN_Z_SCORE = 4.0
PATTERN_CELLS = 1_000  # in all test patterns together
MIN_PATTERNS = 6
MAX_PATTERNS = 24

type Color = Sequence[int]
type Centers = dict[int, tuple[float, float]]  # each token's vertical and horizontal position, from 0 to 1
type TokenReader = Callable[[Sequence[Image.Image]], Tensor]  # it returns images x tokens x features


class PatchOrderError(Exception):
    """The tokens come from patches, but have no fixed position. The message gives the cause."""


@dataclass
class PatchLocator:
    """Maps tokens to patches. Use it inside `batch_source.network.inference_mode()`."""

    batch_source: ImageBatchSource
    # By token count and index of the source sequence, which many layers share.
    _source_centers: dict[tuple[int, int], Centers] = field(init=False, default_factory=dict)

    @cached_property
    def _background(self) -> NDArray[np.uint8]:
        return np.random.default_rng(0).integers(
            32, size=(*self.batch_source.canvas_size[::-1], 3), dtype=np.uint8
        )

    @cached_property
    def _visible_region(self) -> tuple[slice, slice]:
        left, top, right, bottom = map(
            round, scale_box_to_pixels(self.batch_source.visible_box, self.batch_source.canvas_size)
        )
        return slice(top, bottom), slice(left, right)

    @cached_property
    def aspect_ratio(self) -> float:
        """The height over the width of the image as the network receives it."""
        pixels = find_first_tensor(
            preprocess_images(self.batch_source.network, [Image.fromarray(self._background)])
        )
        if pixels is not None and pixels.ndim == 4 and pixels.shape[1] <= 4:
            return pixels.shape[2] / pixels.shape[3]
        height, width, _ = self._background[self._visible_region].shape
        return float(height / width)

    def find_grid(self, layer: str, token_count: int, read_tokens: TokenReader) -> IntArray | None:
        """Height x width token indices, or None if the layer's tokens do not come from patches.

        Attention spreads a change over all tokens, so positions are measured in the network's first sequence
        of `token_count` tokens that depends on the image. Any order must then pass `measure_locality`.
        """
        source_centers, color = self._locate_source_tokens(layer, token_count)
        source_grid = _arrange_in_grid(source_centers, self.aspect_ratio) if source_centers else None

        def propose_grids() -> Iterator[IntArray | None]:
            yield source_grid
            yield from _list_raster_grids(token_count, self.aspect_ratio)
            if source_grid is not None and (centers := self._locate_tokens(read_tokens, token_count, color)):
                yield _arrange_in_grid(centers, self.aspect_ratio)  # a layer in between reordered them

        first, second = read_tokens([self._paint_image(np.eye(2, dtype=bool), color)] * 2)
        if source_centers and not torch.allclose(first, second, 0, 0.05 * float(first.std())):
            raise PatchOrderError("its tokens differ between two copies of one photo")
        for grid in propose_grids():
            if grid is not None and self.measure_locality(read_tokens, grid) >= MIN_Z_SCORE:
                return grid
        if source_grid is not None:
            raise PatchOrderError("its tokens have no fixed positions in a grid over the photo")
        return None

    def measure_locality(self, read_tokens: TokenReader, grid: IntArray) -> float:
        """How well a token tells whether its cell of `grid` was painted, as a z-score.

        A linear readout is fitted on all random patterns but one, and tested on that one. The score is
        infinite if no token ever changes, since every order then gives the same result.
        """
        count = int(np.clip(ceil(PATTERN_CELLS / grid.size), MIN_PATTERNS, MAX_PATTERNS))
        patterns = [self._make_pattern(grid.shape, seed) for seed in range(count)]
        for color in COLORS:
            changes = torch.stack([*self._compute_changes(read_tokens, patterns, color)])[:, grid.ravel()]
            if changes.any():
                break
        else:
            return np.inf
        changes = (changes - changes.median(1, keepdim=True).values).sign()  # some norms are very large
        painted = torch.tensor(np.reshape(patterns, (count, -1)), dtype=changes.dtype)
        painted -= painted.mean(1, keepdim=True)
        directions = torch.einsum("ptf,pt->pf", changes, painted)
        readout = torch.einsum("ptf,pf->pt", changes, directions.sum(0) - directions)
        readout -= readout.mean(1, keepdim=True)
        # Each pair of patterns counts twice in the sum, which doubles its variance.
        return float((readout * painted).sum() / (sqrt(2) * (readout * painted).norm()).clamp(min=1e-9))

    @staticmethod
    def _make_pattern(shape: tuple[int, ...], seed: int) -> NDArray[np.bool_]:
        """Return a pattern in which a random half of the cells are True."""
        return np.random.default_rng(seed).permutation(np.arange(shape[0] * shape[1]) % 2 == 0).reshape(shape)

    def _paint_image(self, pattern: NDArray[np.bool_], color: Color) -> Image.Image:
        """The background, painted where `pattern` is True once it is stretched over the visible region."""
        pixels = self._background.copy()
        region = pixels[self._visible_region]
        mask = Image.fromarray(pattern).resize((region.shape[1], region.shape[0]), Image.Resampling.NEAREST)
        region[np.asarray(mask)] = color
        return Image.fromarray(pixels)

    def _compute_changes(
        self, read_tokens: TokenReader, patterns: Sequence[NDArray[np.bool_]], color: Color
    ) -> Iterator[Tensor]:
        """For each pattern, tokens x features: the difference from the values for the unpainted image.

        Images run alone, so that a network that draws random numbers draws the same for each.
        """
        baseline = read_tokens([Image.fromarray(self._background)])
        for pattern in patterns:
            yield (read_tokens([self._paint_image(pattern, color)]) - baseline)[0].nan_to_num()

    def has_sequence(self, layer: str, token_count: int) -> bool:
        """Whether a sequence of `token_count` tokens occurs in the forward pass up to `layer`."""
        return bool(self._read_sequences(layer, token_count, 1, [Image.fromarray(self._background)]))

    def _read_sequences(
        self, layer: str, token_count: int, count: int, images: Sequence[Image.Image]
    ) -> list[Tensor]:
        """The first `count` inputs and outputs of modules, up to `layer`, that have `token_count` tokens."""
        sequences = []
        network = self.batch_source.network

        def record_sequence(_module: Any, inputs: Any, output: Any = None) -> None:
            tensor = find_first_tensor(inputs if output is None else output)
            if tensor is not None and tensor.shape[:-1] in ((1, token_count), (token_count, 1)):
                sequences.append(copy_to_cpu(tensor).reshape(1, token_count, -1))
            if len(sequences) == count:
                raise StopForward

        def stop_forward(*_arguments: Any) -> None:
            raise StopForward

        with ExitStack() as stack, suppress(StopForward):
            for module in network.module.modules():
                stack.enter_context(module.register_forward_pre_hook(record_sequence))
                stack.enter_context(module.register_forward_hook(record_sequence))
            stack.enter_context(network.get_layer(layer).register_forward_hook(stop_forward))
            network(preprocess_images(network, images))
        return sequences

    def _locate_source_tokens(self, layer: str, token_count: int) -> tuple[Centers, Color]:
        """The centers in the first sequence that responds to a color, which no position embedding does."""
        read_sequences = partial(self._read_sequences, layer, token_count)
        baselines = read_sequences(MAX_SOURCES, [Image.fromarray(self._background)])
        for color in COLORS if baselines else ():
            painted = read_sequences(MAX_SOURCES, [self._paint_image(np.ones((1, 1), bool), color)])
            is_constant = [*map(torch.equal, baselines, painted, strict=False)]
            if not all(is_constant):
                index = is_constant.index(False)
                if (token_count, index) not in self._source_centers:
                    read_source = partial(_read_last_sequence, partial(read_sequences, index + 1))
                    self._source_centers[token_count, index] = self._locate_tokens(
                        read_source, token_count, color
                    )
                return self._source_centers[token_count, index], color
        return {}, COLORS[0]

    def _locate_tokens(self, read_tokens: TokenReader, token_count: int, color: Color) -> Centers:
        """Paint one horizontal or vertical band at a time, and put each token where it responds most.

        The result is empty if too few tokens respond to only a part of the image.
        """
        height, width, _ = self._background[self._visible_region].shape
        centers, response_fractions = [], []
        for axis, (side, scale) in enumerate(((height, self.aspect_ratio), (width, 1 / self.aspect_ratio))):
            band_count = min(2 * ceil(sqrt(token_count * scale)), side, MAX_BANDS)
            bands = [*np.expand_dims(np.eye(band_count, dtype=bool), 2 - axis)]
            changes = np.stack(
                [change.norm(dim=1) for change in self._compute_changes(read_tokens, bands, color)]
            )
            weights = np.maximum(changes - 0.5 * changes.max(0), 0)
            positions = (np.arange(band_count) + 0.5) / band_count
            centers.append(positions @ weights / np.maximum(weights.sum(0), 1e-30))
            response_fractions.append(
                np.where(changes.max(0) > 1e-5 * changes.max(), (weights > 0).mean(0), 1)
            )
        # Class and register tokens respond to no band, or to most of them.
        tokens = np.flatnonzero(np.maximum(response_fractions[0], response_fractions[1]) <= 0.75).tolist()
        if len(tokens) < max(MIN_PATCHES, token_count / 4):
            return {}
        return {token: (centers[0][token], centers[1][token]) for token in tokens}


def _read_last_sequence(
    read_sequences: Callable[[Any], list[Tensor]], images: Sequence[Image.Image]
) -> Tensor:
    return read_sequences(images)[-1]


def _list_raster_grids(token_count: int, aspect_ratio: float) -> list[IntArray]:
    """The largest grid in reading order, with any other tokens before it, and with them after it."""
    height = isqrt(int(token_count * aspect_ratio + 1e-6))
    width = min(round(height / aspect_ratio), token_count // max(height, 1))
    if height * width < MIN_PATCHES:
        return []
    grid = np.arange(height * width).reshape(height, width)
    return [grid + offset for offset in dict.fromkeys((token_count - grid.size, 0))]


def _arrange_in_grid(centers: Centers, aspect_ratio: float) -> IntArray | None:
    """The grid in which each token lies near its measured center, if there is one."""
    tokens, points = np.array([*centers]), np.array([*centers.values()])
    count = len(centers)
    shapes = [(height, count // height) for height in range(1, count + 1) if count % height == 0]
    for shape in sorted(shapes, key=lambda shape: abs(log(shape[0] / shape[1] / aspect_ratio))):
        rows = np.argsort(points[:, 0], kind="stable").reshape(shape)
        order = np.take_along_axis(rows, np.argsort(points[rows, 1], kind="stable"), 1)
        errors = points[order] * shape - (np.moveaxis(np.indices(shape), 0, -1) + 0.5)
        errors -= np.median(errors, (0, 1))  # padded convolutions shift every center alike
        if min(shape) > 1 and np.abs(errors).max() < 0.5:
            return tokens[order]
    return None
