"""Which axes of a layer's output hold the examples, units and positions, found by varying the input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from groundling.data.array_types import IntArray
from groundling.errors import InputError
from groundling.units.batch_sources import (
    BatchSource,
    ImageBatchSource,
    preprocess_images,
    wrap_network_errors,
)
from groundling.units.hooks import compute_output, record_outputs
from groundling.units.network import Network
from groundling.units.patch_order import MIN_Z_SCORE, PatchLocator, PatchOrderError
from groundling.units.text_batch_source import TextBatchSource, get_token_ids

BATCH_SIZES = (2, 3)
MAX_POOLED_SIZE = 16  # adaptive pooling gives small square maps for images of any shape


class LayerAxes(NamedTuple):
    """The axes of a layer's output. Saved models store the fields in this order."""

    example_axis: int
    unit_axis: int
    unit_count: int
    is_output: bool  # whether it gives the network's class scores
    has_tokens: bool  # whether each token of a text is an example
    head_axis: int | None = None  # if set, units are numbered head by head

    def move_axes(self, output: Tensor) -> Tensor:
        """Return a view of `output` with shape (examples, heads, features, *positions); heads may be 1."""
        if self.head_axis is None:
            return output.movedim((self.example_axis, self.unit_axis), (0, 1))[:, None]
        return output.movedim((self.example_axis, self.head_axis, self.unit_axis), (0, 1, 2))


class LayerLayout(NamedTuple):
    axes: LayerAxes
    dimension_count: int
    is_flattened: bool = False  # whether the example axis runs through each example's tokens
    patch_grid: IntArray | None = None  # height x width token indices

    @property
    def is_pooled(self) -> bool:
        """Whether the output is a sequence whose steps are neither tokens of a text nor patches."""
        position_axis_count = self.dimension_count + self.is_flattened - 2 - (self.axes.head_axis is not None)
        return position_axis_count == 1 and not self.axes.has_tokens and self.patch_grid is None

    def arrange_output(self, output: Tensor, example_count: int) -> Tensor:
        """Return `output` with shape (examples, units, *positions)."""
        if output.ndim < self.dimension_count:  # the network squeezed a batch of one
            output = output.unsqueeze(self.axes.example_axis)
        values = self.axes.move_axes(output).flatten(1, 2)
        return torch.unflatten(values, 0, (example_count, -1)).mT if self.is_flattened else values


@dataclass
class _LayoutDetector:
    network: Network
    name: str
    shape: torch.Size  # for a batch of `BATCH_SIZES[0]` examples
    example_axis: int
    is_flattened: bool

    @property
    def other_axes(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis != self.example_axis]

    @property
    def has_units_last(self) -> bool:
        layer = self.network.get_layer(self.name)
        return isinstance(layer, nn.Linear) or type(layer) is nn.LayerNorm

    def create_error(self, cause: str) -> InputError:
        return InputError(
            f"the layer {self.name} cannot be studied: {cause}; name a layer before or after it"
        )

    def create_layout(self, unit_axes: Sequence[int], has_tokens: bool = False) -> LayerLayout:
        unit_count = prod(self.shape[axis] for axis in unit_axes)
        head_axis = unit_axes[0] if len(unit_axes) == 2 else None
        axes = LayerAxes(self.example_axis, unit_axes[-1], unit_count, False, has_tokens, head_axis)
        return LayerLayout(axes, len(self.shape), self.is_flattened)

    def create_sequence_layout(self, token_axis: int, has_tokens: bool = False) -> LayerLayout:
        return self.create_layout([axis for axis in self.other_axes if axis != token_axis], has_tokens)

    def create_default_layout(self) -> LayerLayout:
        """Return the layout by PyTorch's convention for this number of axes, for when no test decides."""
        first_axis, last_axis = self.other_axes[0], self.other_axes[-1]
        if len(self.shape) == 3:
            is_last = not isinstance(self.network.get_layer(self.name), nn.Conv1d | nn.BatchNorm1d)
        else:
            sizes = [self.shape[axis] for axis in self.other_axes]
            is_last = self.has_units_last or (len(sizes) == 3 and sizes[0] == sizes[1] != sizes[2])
        return self.create_layout([last_axis if is_last else first_axis])

    def find_text_layout(self, batch_source: TextBatchSource) -> LayerLayout:
        """The token axis is the one that changes with the length of the text."""
        shapes: dict[int | None, torch.Size] = {}
        for row in (batch_source.choose_sample(), *batch_source.sample_rows):
            batch = batch_source.load_batch([row] * BATCH_SIZES[0])
            length = None if (token_ids := get_token_ids(batch)) is None else token_ids.shape[1]
            if length not in shapes:
                shapes[length] = compute_output(self.network, self.name, batch).shape
            if len(shapes) == 2:
                break

        def has_tokens(axis: int, batch_size: int = 1) -> bool:
            return all(length and shape[axis] == batch_size * length for length, shape in shapes.items())

        is_decoded = batch_source.decoder is not None
        if len(self.shape) == 2:
            is_flattened = self.is_flattened and has_tokens(self.example_axis, BATCH_SIZES[0])
            if self.is_flattened != is_flattened:
                raise self.create_error("its rows are neither the texts nor their tokens")
            return self.create_layout(self.other_axes, is_decoded and is_flattened)
        varying_axes = [
            axis for axis in self.other_axes if len({shape[axis] for shape in shapes.values()}) > 1
        ]
        if len(varying_axes) > 1:
            raise self.create_error("two of its axes run over the tokens, as in attention weights")
        if token_axes := varying_axes or [*filter(has_tokens, self.other_axes)]:
            default_axis = self.create_default_layout().axes.unit_axis
            token_axis = min(token_axes, key=lambda axis: axis == default_axis)
            return self.create_sequence_layout(token_axis, is_decoded and has_tokens(token_axis))
        if len(self.shape) == 4:
            raise self.create_error(f"none of the axes of its shape {tuple(self.shape)} runs over the tokens")
        return self.create_default_layout()

    def find_image_layout(self, locator: PatchLocator) -> LayerLayout:
        if len(self.shape) == 2 and not self.is_flattened:
            return self.create_default_layout()
        if len(self.shape) == 4 and (layout := self._find_map_layout(locator)):
            return layout
        default_layout = self.create_default_layout()
        if self.is_flattened:
            candidates = [(default_layout, self.shape[self.example_axis] // BATCH_SIZES[0])]
        else:
            axes = sorted(self.other_axes[:2], key=lambda axis: axis == default_layout.axes.unit_axis)
            candidates = [(self.create_sequence_layout(axis), self.shape[axis]) for axis in axes]
        errors = {}
        for index, (layout, token_count) in enumerate(candidates):
            try:
                grid = locator.find_grid(self.name, token_count, partial(self._read_positions, layout))
            except PatchOrderError as error:
                errors[index] = error
                continue
            if grid is not None:
                return layout._replace(patch_grid=grid)
        if 0 in errors:  # the other axis more likely holds features, whose responses are not patches
            raise self.create_error(f"{errors[0]}, as when a network shuffles or drops its patches")
        return default_layout

    def _read_positions(self, layout: LayerLayout, images: Sequence[Image.Image]) -> Tensor:
        output = compute_output(self.network, self.name, preprocess_images(self.network, images))
        return layout.arrange_output(output, len(images)).flatten(2).mT

    def _find_map_layout(self, locator: PatchLocator) -> LayerLayout | None:
        """Channels first or last, or None if the output may be tokens divided among attention heads."""
        default_axis = self.create_default_layout().axes.unit_axis
        grids = {}
        for unit_axis in sorted(self.other_axes[::2], key=lambda axis: axis != default_axis):
            height, width = (self.shape[axis] for axis in self.other_axes if axis != unit_axis)
            grids[unit_axis] = np.arange(height * width).reshape(height, width)

        def matches_aspect_ratio(height: int, width: int) -> bool:
            tolerance = max(1, locator.aspect_ratio) + height / 10
            return (
                abs(height - width * locator.aspect_ratio) <= tolerance or height == width <= MAX_POOLED_SIZE
            )

        unit_axes = [axis for axis, grid in grids.items() if matches_aspect_ratio(*grid.shape)] or [*grids]
        may_be_tokens = any(locator.has_sequence(self.name, self.shape[axis]) for axis in self.other_axes[:2])
        if len(unit_axes) > 1 or may_be_tokens:
            for axis in unit_axes:
                layout = self.create_layout([axis])
                z_score = locator.measure_locality(partial(self._read_positions, layout), grids[axis])
                if z_score >= MIN_Z_SCORE:
                    return layout
        return None if may_be_tokens else self.create_layout(unit_axes[:1])


def _create_layout_detector(
    network: Network, name: str, outputs_by_batch: Sequence[list[Any]]
) -> _LayoutDetector:
    """`outputs_by_batch` has the layer's outputs for a batch of each of `BATCH_SIZES`."""
    if (call_count := len(outputs_by_batch[0])) != 1:
        problem = f"runs {call_count} times in one pass" if call_count else "is never called"
        raise InputError(f"the layer {name} {problem}; name a layer inside it or around it")
    small, large = (outputs[0] if outputs else None for outputs in outputs_by_batch)
    if small is not None and large is not None and 2 <= small.ndim == large.ndim <= 4:
        axes = [axis for axis in range(small.ndim) if small.shape[axis] != large.shape[axis]]
        if len(axes) == 1:
            rows_per_example = small.shape[axes[0]] // BATCH_SIZES[0]
            sizes = (small.shape[axes[0]], large.shape[axes[0]])
            is_proportional = sizes == tuple(rows_per_example * size for size in BATCH_SIZES)
            if is_proportional and (rows_per_example == 1 or small.ndim == 2):
                return _LayoutDetector(network, name, small.shape, axes[0], rows_per_example > 1)
    shape = "no tensor" if small is None else f"shape {tuple(small.shape)} for {BATCH_SIZES[0]} examples"
    raise InputError(f"the layer {name} gives {shape}; name one that gives a vector, tokens or maps for each")


def find_layouts(
    network: Network, layers: Sequence[str], batch_source: BatchSource
) -> dict[str, LayerLayout]:
    """Return each layer's layout for the inputs of `batch_source`. Call it in `network.inference_mode()`."""
    sample = batch_source.choose_sample()
    layouts = {}
    with wrap_network_errors(batch_source, sample):
        small_batch, large_batch = (batch_source.load_batch([sample] * size) for size in BATCH_SIZES)
        small_outputs, scores = record_outputs(network, layers, small_batch, stop_early=False)
        large_outputs, _ = record_outputs(network, layers, large_batch)
    locator = PatchLocator(batch_source) if isinstance(batch_source, ImageBatchSource) else None
    for name in layers:
        detector = _create_layout_detector(network, name, [small_outputs[name], large_outputs[name]])
        if isinstance(batch_source, TextBatchSource):
            layout = detector.find_text_layout(batch_source)
        elif locator:
            layout = detector.find_image_layout(locator)
        else:
            layout = detector.create_default_layout()
        [output] = small_outputs[name]
        is_vector = output.ndim == 2 and not layout.is_flattened
        is_output = is_vector and scores is not None and torch.equal(output, scores.float().cpu())
        layouts[name] = layout._replace(axes=layout.axes._replace(is_output=is_output))
    return layouts
