"""The probe dataset: the examples that units are studied on, and their activations on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from groundling.data.activations import Activations, load_array
from groundling.data.array_types import IntArray
from groundling.data.images.sources import (
    FULL_IMAGE_BOX,
    Box,
    ImageSource,
    Size,
    is_image_collection,
    list_image_sources,
)
from groundling.data.probe_table import ProbeTable
from groundling.errors import InputError
from groundling.runtime.progress import Deadline

if TYPE_CHECKING:
    from groundling.units.batch_sources import BatchSource
    from groundling.units.layer_layout import LayerAxes
    from groundling.units.network import Network

MIN_GROUPS = 6
CONTEXT_TOKEN_COUNT = 6  # tokens shown on each side of an example
MAX_DISPLAY_LENGTH = 300  # in characters


class ImageGeometry(NamedTuple):
    """How images are framed for a network, or scaled from a generator. It is saved with the model."""

    canvas_size: Size | None = None
    visible_box: Box = FULL_IMAGE_BOX
    black_level: float | None = None  # a generator's output value for black; None for other networks
    white_level: float = 1.0


@dataclass
class ProbeDataset:
    """Examples as one of `images`, `table` or `vectors`. A generator's `vectors` also have `images`."""

    images: Sequence[ImageSource] = ()
    table: ProbeTable | None = None
    vectors: Any = None
    tokens: tuple[IntArray, Sequence[str]] | None = None  # if tokens are the examples: their rows and texts
    input_count: int = 0  # the number of rows, images or vectors in use
    geometry: ImageGeometry = field(default_factory=ImageGeometry)
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def from_input(data: Any, encoding: str = "utf-8") -> ProbeDataset:
        if isinstance(data, ProbeDataset):
            return replace(data, notes=[*data.notes])
        if isinstance(data, str | PathLike) and Path(data).suffix.lower() in (".npy", ".npz"):
            data = load_array(data)
        elif isinstance(data, list | tuple) and data and isinstance(data[0], str):
            data = [{"text": text} for text in data]
        data = data.detach().cpu().numpy() if hasattr(data, "detach") else data
        if is_image_collection(data):
            images = list_image_sources(data)
            return ProbeDataset(images, input_count=len(images))
        if isinstance(data, np.ndarray):
            return ProbeDataset(vectors=data, input_count=len(np.atleast_1d(data)))
        table = ProbeTable.from_data(data, encoding)
        notes = [f"{table}: {note}" for note in table.source.notes]
        return ProbeDataset(table=table, input_count=len(table), notes=notes)

    def __len__(self) -> int:
        return len(self.tokens[1]) if self.tokens else self.input_count

    @property
    def is_sequential(self) -> bool:
        """Whether adjacent examples are dependent, as the tokens of a document are."""
        return self.table is not None and (
            self.tokens is not None or self.table.compute_group_ids() is not None
        )

    def with_images(self, images: Sequence[ImageSource]) -> ProbeDataset:
        return replace(self, images=images, input_count=len(images))

    def get_group_ids(self) -> IntArray:
        """Return each example's group, which is held out as a whole. Duplicate images share a group."""
        if self.images:
            return np.unique([image.digest.hex() for image in self.images], return_inverse=True)[1]
        row_groups = self.table.compute_group_ids() if self.table else None
        row_groups = np.arange(self.input_count) if row_groups is None else row_groups
        example_groups = row_groups[self.tokens[0]] if self.tokens else row_groups[: self.input_count]
        return np.unique(example_groups, return_inverse=True)[1]

    def compute_checksums(self) -> list[str]:
        """Return a short checksum of each image or text, to detect overlap with the training data."""
        if self.images:
            return [image.digest[:6].hex() for image in self.images]
        columns = self.table.text_columns if self.table and self.table.text_columns != ("token",) else ()
        texts = zip(
            *(self.table.get_texts(name)[: self.input_count] for name in columns if self.table), strict=True
        )
        return [sha256(ascii(row).encode()).hexdigest()[:12] for row in texts]

    def get_document_ids(self) -> IntArray:
        """Return each example's document id, which the tokens of one text share."""
        has_token_rows = self.table is not None and self.table.text_columns == ("token",)
        return self.get_group_ids() if has_token_rows or not self.tokens else self.tokens[0]

    def get_example_names(self, indices: Sequence[int]) -> list[str]:
        """Return, for each of `indices`, an image name, a text, a token in context, or a row number."""
        if self.images:
            return [self.images[index].name for index in indices]
        if self.tokens:
            documents = self.get_document_ids()
            return [_format_token_context(documents, self.tokens[1], index) for index in indices]
        if self.table and self.table.text_columns:
            columns = [self.table.get_texts(name) for name in self.table.text_columns]
            return [" / ".join(texts[index][:MAX_DISPLAY_LENGTH] for texts in columns) for index in indices]
        return [f"row {index + 1}" for index in indices]

    def get_labels(self) -> list[str] | None:
        """Return the subdirectory names or the `label` column, or None unless there are several classes.

        An empty string marks an unlabeled example.
        """
        labels = [image.label for image in self.images]
        if self.table and (name := self.table.find_column("label")):
            labels = self.table.get_texts(name)[: self.input_count]
        return labels if len(set(labels)) > 1 else None

    def create_batch_source(self, network: Network) -> BatchSource:
        from groundling.units import batch_sources
        from groundling.units.text_batch_source import TextBatchSource

        if self.vectors is not None:
            return batch_sources.VectorBatchSource(self.vectors[: self.input_count])
        if self.table is None:
            canvas_size = self.geometry.canvas_size or batch_sources.choose_canvas_size(network, self.images)
            return batch_sources.ImageBatchSource(
                network, [(image, FULL_IMAGE_BOX) for image in self.images], canvas_size
            )
        if self.table.text_columns in ((), ("token",)):
            raise InputError(
                f"{self.table}: there is no column 'text' for the network; "
                "name yours with read(columns=...) (--column text=NAME)"
            )
        return TextBatchSource(
            network, [self.table.get_texts(name)[: self.input_count] for name in self.table.text_columns]
        )

    def with_geometry(self, network: Network, saved_geometry: ImageGeometry | None = None) -> ProbeDataset:
        """Return the dataset with `geometry` set and, for a generator, with the generated `images`."""
        from groundling.units import batch_sources

        if self.vectors is not None:
            batch_source = batch_sources.VectorBatchSource(self.vectors)
            saved_range = (
                (saved_geometry.black_level, saved_geometry.white_level)
                if saved_geometry and saved_geometry.black_level is not None
                else None
            )
            if value_range := saved_range or batch_sources.detect_generator_range(network, batch_source):
                images = list_image_sources(
                    batch_sources.generate_images(network, batch_source, *value_range)
                )
                return replace(
                    self, images=images, geometry=ImageGeometry(images[0].size, FULL_IMAGE_BOX, *value_range)
                )
        elif self.images:
            canvas_size = (saved_geometry and saved_geometry.canvas_size) or batch_sources.choose_canvas_size(
                network, self.images
            )
            return replace(
                self,
                geometry=ImageGeometry(canvas_size, batch_sources.find_visible_box(network, canvas_size)),
            )
        return self


def _format_token_context(document_ids: IntArray, texts: Sequence[str], token_index: int) -> str:
    window = range(
        max(token_index - CONTEXT_TOKEN_COUNT, 0), min(token_index + CONTEXT_TOKEN_COUNT + 1, len(texts))
    )
    context_indices = [index for index in window if document_ids[index] == document_ids[token_index]]
    words = [texts[index].strip("Ġ▁ ") for index in context_indices]
    text = " ".join(
        f"[{word}]" if index == token_index else word
        for index, word in zip(context_indices, words, strict=True)
    )
    return text[:MAX_DISPLAY_LENGTH]


class LayerActivations(NamedTuple):
    probe: ProbeDataset
    activations: Activations
    axes: LayerAxes | None = None


def capture_layers(
    probe: ProbeDataset, network: Network, names: Sequence[str], deadline: Deadline
) -> Mapping[str, LayerActivations]:
    """Capture the layers `names` on as many of the examples of `probe` as `deadline` allows."""
    from groundling.units.capture import capture_activations

    result = capture_activations(network, names, probe.create_batch_source(network), deadline)
    if (count := result.example_count) < probe.input_count:
        probe.notes.append(f"There was time for {count:,} of the {probe.input_count:,} examples.")
        probe = replace(probe, images=probe.images[:count], input_count=count)
    layers = {}
    for name, layout in result.layouts.items():
        if layout.is_pooled:
            positions = "patches of the photo" if probe.images else "tokens of a known tokenizer"
            probe.notes.append(
                f"The steps of layer {name} are not {positions}, so each unit's maximum over them was used."
            )
        tokens = (np.array(result.token_rows), result.token_texts) if layout.axes.has_tokens else None
        layers[name] = LayerActivations(replace(probe, tokens=tokens), result.activations[name], layout.axes)
    return layers


def align_activations(probe: ProbeDataset, activations: Activations) -> LayerActivations:
    """Pair `probe` with precomputed `activations`, which have one example per row, image or word."""
    table = probe.table
    count = activations.example_count
    if table and table.text_columns == ("token",):
        probe = replace(probe, tokens=(np.arange(len(table)), table.get_texts("token")))
    elif table and table.text_columns == ("text",) and count != len(table):
        words = [text.split() for text in table.get_texts("text")]
        if sum(map(len, words)) == count:
            rows = np.repeat(np.arange(len(words)), [*map(len, words)])
            probe = replace(probe, tokens=(rows, [word for row_words in words for word in row_words]))
    if count != len(probe):
        description = f"{table} has {len(probe):,} rows" if table else f"there are {len(probe):,} examples"
        remedy = ", or rows of document and token" if table and table.text_columns == ("text",) else ""
        raise InputError(
            f"{description}, and the activations have {count:,}; give one for each, in the same order{remedy}"
        )
    return LayerActivations(probe, activations)


def split_held_out(groups: IntArray, fraction: float, seed: int, fold_index: int = 0) -> tuple[Any, IntArray]:
    """Return a mask of the examples held out in `fold_index`, and each one's group's shuffled rank."""
    group_count = int(groups.max()) + 1
    if group_count < MIN_GROUPS:
        raise InputError(
            f"there are {group_count} different photos, documents or rows, too few to hold some out; "
            f"give at least {MIN_GROUPS}"
        )
    group_ranks = np.random.default_rng(seed).permutation(group_count)[groups]
    min_group_count = 2 if fraction else 0
    start, stop = (round(index * fraction * group_count) for index in (fold_index, fold_index + 1))
    return (start <= group_ranks) & (group_ranks < max(stop, start + min_group_count)), group_ranks
