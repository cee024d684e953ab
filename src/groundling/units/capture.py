"""Capture of a network's activations on a probe dataset, streamed into memory-mapped files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from groundling.data.activations import MappedChunk, MemmapActivations, check_finite
from groundling.data.images.sources import FULL_IMAGE_BOX, ImageSource
from groundling.errors import InputError
from groundling.runtime.progress import Deadline, track_progress
from groundling.units.activation_cache import ActivationCache
from groundling.units.batch_sources import (
    DEFAULT_IMAGE_SIZE,
    BatchSource,
    ImageBatchSource,
    wrap_network_errors,
)
from groundling.units.fingerprint import fingerprint_network, hash_state
from groundling.units.hooks import record_outputs, register_hooks
from groundling.units.layer_layout import LayerLayout, find_layouts
from groundling.units.network import Network, find_first_tensor
from groundling.units.text_batch_source import TextBatchSource
from groundling.units.token_decoding import Tokens

MAX_CHUNK_BYTES = 1 << 26  # of activations, and of inputs
MAX_CHUNK_EXAMPLES = 512


class InputBatch(NamedTuple):
    indices: Sequence[int]
    inputs: Any
    tokens: list[Tokens] | None  # None unless a layer's examples are tokens


@dataclass
class CaptureResult:
    layouts: dict[str, LayerLayout]
    activations: dict[str, MemmapActivations] = field(default_factory=dict)
    example_count: int = 0  # the examples captured before the deadline
    token_rows: list[int] = field(default_factory=list)
    token_texts: list[str] = field(default_factory=list)

    def add_tokens(self, batches: Sequence[InputBatch]) -> None:
        indexed_tokens: list[tuple[int, Tokens]] = []
        for batch in batches:
            if batch.tokens:
                indexed_tokens += zip(batch.indices, batch.tokens, strict=True)
        for row, tokens in sorted(indexed_tokens):
            texts = [token for token in tokens if token is not None]
            self.token_rows += [row] * len(texts)
            self.token_texts += texts


@dataclass
class _LayerReader:
    network: Network
    batch_source: BatchSource
    layouts: dict[str, LayerLayout]

    def load_batch(self, indices: Sequence[int]) -> InputBatch:
        inputs = self.batch_source.load_batch(indices)
        has_tokens = any(layout.axes.has_tokens for layout in self.layouts.values())
        if isinstance(self.batch_source, TextBatchSource) and has_tokens:
            return InputBatch(indices, inputs, self.batch_source.decode_tokens(inputs, indices))
        return InputBatch(indices, inputs, None)

    def compute_maps(self, batch: InputBatch) -> dict[str, list[Tensor]]:
        """Return, per layer and input, maps of shape (units, examples, height, width).

        An input is one example, except for a text whose tokens are examples.
        """
        axes_by_layer = {name: layout.axes for name, layout in self.layouts.items()}
        count = len(batch.indices)
        is_blank = all(token is None for tokens in batch.tokens or () for token in tokens)
        if is_blank and all(axes.has_tokens for axes in axes_by_layer.values()):
            return {
                name: [torch.empty(axes.unit_count, 0, 1, 1)] * count for name, axes in axes_by_layer.items()
            }
        with wrap_network_errors(self.batch_source, batch.indices[0]):
            outputs, _ = record_outputs(self.network, [*axes_by_layer], batch.inputs)
        return {name: self._split_maps(name, outputs[name][0], batch) for name in axes_by_layer}

    def _split_maps(self, name: str, output: Tensor, batch: InputBatch) -> list[Tensor]:
        layout = self.layouts[name]
        values = layout.arrange_output(output, len(batch.indices))
        check_finite(
            values.numpy(),
            lambda index: f"{self.batch_source.get_example_name(batch.indices[index])}, {name}",
        )
        if layout.axes.has_tokens:
            masks = ([token is not None for token in tokens] for tokens in batch.tokens or ())
            return [text[:, mask, None, None] for text, mask in zip(values, masks, strict=True)]
        if layout.patch_grid is not None:
            values = values[:, :, torch.from_numpy(layout.patch_grid)]
        elif layout.is_pooled:
            mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, Mapping) else None
            if isinstance(mask, Tensor) and mask.shape == values.shape[::2]:
                values = values.masked_fill(mask[:, None] == 0, float(values.min()))
            values = values.amax(2)
        return [*(values if values.ndim == 4 else values[..., None, None])[:, :, None]]

    def depends_on_batch(self, batch_source: TextBatchSource) -> bool:
        """Whether a text's activations in a batch differ from those that it has alone."""
        indices = batch_source.split_indices(batch_source.sample_rows)[0]
        batched = self.compute_maps(self.load_batch([*indices[:2], indices[0]]))
        unbatched = self.compute_maps(self.load_batch(indices[:1]))
        return any(
            (batched[name][-1] - maps).norm() > 1e-3 * maps.norm() for name, [maps] in unbatched.items()
        )

    def read_chunks(
        self, batches: Sequence[InputBatch], cache: ActivationCache, layer_keys: Mapping[str, bytes | None]
    ) -> dict[str, MappedChunk]:
        """Each layer's activations on `batches`, in the order of the examples."""
        input_key = _hash_batches(batches) if any(layer_keys.values()) else None
        keys = {
            name: sha256(key + input_key).hexdigest() for name, key in layer_keys.items() if key and input_key
        }
        chunks = {name: chunk for name, key in keys.items() if (chunk := cache.read_chunk(key))}
        maps_by_index = {name: dict[int, Tensor]() for name in self.layouts if name not in chunks}
        for batch in batches if maps_by_index else ():
            computed = self.compute_maps(batch)
            for name, maps in maps_by_index.items():
                maps.update(zip(batch.indices, computed[name], strict=True))
        for name, maps in maps_by_index.items():
            values = torch.cat([maps[index] for index in sorted(maps)], 1)
            chunks[name] = cache.write_chunk(keys.get(name), values.contiguous().numpy())
        return chunks


def _hash_batches(batches: Sequence[InputBatch]) -> bytes | None:
    """A digest of the exact inputs, their order, and the positions that are examples."""
    start = min(min(batch.indices) for batch in batches)
    contents = []
    for indices, inputs, tokens in batches:
        positions = [[token is not None for token in row_tokens] for row_tokens in tokens or ()]
        offsets = [index - start for index in indices]
        contents.append((offsets, dict(inputs) if isinstance(inputs, Mapping) else inputs, positions))
    return hash_state(contents)


def capture_activations(
    network: Network, layers: Sequence[str], batch_source: BatchSource, deadline: Deadline = Deadline()
) -> CaptureResult:
    """Capture the activations of `layers` on `batch_source`, until `deadline`.

    Cached chunks are reused where the network's fingerprint and the inputs are equal.
    """
    cache = ActivationCache()
    chunks = {name: list[MappedChunk]() for name in layers}
    with network.inference_mode():
        result = CaptureResult(find_layouts(network, layers, batch_source))
        reader = _LayerReader(network, batch_source, result.layouts)
        if isinstance(batch_source, TextBatchSource) and reader.depends_on_batch(batch_source):
            batch_source.batch_size = 1
        sample = reader.load_batch([batch_source.choose_sample()])
        sample_maps = reader.compute_maps(sample)
        fingerprint = fingerprint_network(network, sample.inputs)
        # The sample's activations reveal settings outside the network, such as autocast.
        layer_keys = {
            name: fingerprint and hash_state((fingerprint, name, [*axes], grid, sample_maps[name]))
            for name, (axes, *_, grid) in result.layouts.items()
        }
        example_bytes = sum(maps.nbytes for [maps] in sample_maps.values()) + 1
        if not isinstance(
            batch_source, TextBatchSource
        ):  # texts vary in length, so one sample gives no estimate
            cache.check_capacity(example_bytes * len(batch_source))
        largest_bytes = max(example_bytes, getattr(find_first_tensor(sample.inputs), "nbytes", 0))
        batch_count = max(
            1, min(MAX_CHUNK_BYTES // largest_bytes, MAX_CHUNK_EXAMPLES) // batch_source.batch_size
        )
        chunk_size = batch_count * batch_source.batch_size
        for start in deadline.iter_until_expired(
            track_progress(range(0, len(batch_source), chunk_size), "Chunks of examples"), min_count=1
        ):
            result.example_count = min(start + chunk_size, len(batch_source))
            batches = [
                reader.load_batch(indices)
                for indices in batch_source.split_indices(range(start, result.example_count))
            ]
            for name, chunk in reader.read_chunks(batches, cache, layer_keys).items():
                chunks[name].append(chunk)
            result.add_tokens(batches)
    result.activations = {name: MemmapActivations(layer_chunks) for name, layer_chunks in chunks.items()}
    return result


def infer_layer_shapes(network: Network) -> dict[str, str]:
    """Return each layer's output shape for a blank image or a short text, or '' if it is unknown."""
    shapes = {name: "" for name, _ in network.module.named_modules() if name}

    def record_shape(name: str, output: Any) -> None:
        tensor = find_first_tensor(output)
        shapes[name] = (
            "" if tensor is None else " x ".join(map(str, tensor.shape[tensor.shape[:1] == (1,) :]))
        )

    blank = ImageSource("blank", Image.new("RGB", (DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE)))
    reads_text = hasattr(network.preprocess, "pad_token")
    batch_source = (
        TextBatchSource(network, [["a short text"]])
        if reads_text
        else ImageBatchSource(network, [(blank, FULL_IMAGE_BOX)], blank.size)
    )
    hooks = {name: partial(record_shape, name) for name in shapes}
    with (
        network.inference_mode(),
        register_hooks(network, hooks),
        suppress(InputError),
        wrap_network_errors(batch_source),
    ):
        network(batch_source.load_batch(range(1)))
    return shapes


def compute_class_scores(network: Network, batch_source: BatchSource) -> Tensor:
    """Return the network's scores, with shape (examples, classes), in the order of the examples."""
    batch_indices = batch_source.split_indices()
    with network.inference_mode(), wrap_network_errors(batch_source):
        scores = torch.cat(
            [
                compute_batch_scores(network, batch_source.load_batch(indices))
                for indices in track_progress(batch_indices, "Batches")
            ]
        )
    return scores[torch.tensor([index for indices in batch_indices for index in indices]).argsort()]


def compute_batch_scores(network: Network, batch: Any) -> Tensor:
    """Return scores of shape (examples, classes). A single logit is expanded to two classes."""
    scores = network(batch)
    if scores is None or scores.ndim != 2:
        raise InputError(
            "this needs a classifier, and the network returns no class scores; pass a network that does"
        )
    scores = scores.float().cpu()
    return scores if scores.shape[1] > 1 else torch.cat([torch.zeros_like(scores), scores], 1)
