"""Batch sources, which convert images and vectors to a network's input batches."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from groundling.data.images.sources import Box, ImageSource, Size, allow_large_images, infer_value_range
from groundling.errors import InputError
from groundling.runtime.progress import track_progress
from groundling.units.image_text_encoder import ImageCrop
from groundling.units.network import Network, find_first_tensor

MAX_NATIVE_SIZE = 512
DEFAULT_IMAGE_SIZE = 224
MIN_CANVAS_SIZE = 256
PIXELS_PER_BATCH = 4 * 256 * 256  # so that a batch's feature maps fit in the CPU cache
MAX_GENERATED_BYTES = 2_000_000_000
NETWORK_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)  # raised for an incompatible input


class BatchSource(ABC):
    """A sequence of examples that can be loaded as input batches."""

    batch_size = 32

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_example_name(self, index: int) -> str: ...

    @abstractmethod
    def load_batch(self, indices: Sequence[int]) -> Any:
        """Return the network's input for `indices`: one batch of `split_indices`, possibly with repeats."""

    def split_indices(self, subset: Sequence[int] | None = None) -> list[Sequence[int]]:
        """Split `subset` (default: all examples) into the indices of each batch, in no fixed order."""
        indices = range(len(self)) if subset is None else subset
        return [indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)]

    def choose_sample(self) -> int:
        """Return the index of an example that is suitable for trial forward passes."""
        return 0


def is_from_transformers(preprocess: Any) -> bool:
    return hasattr(preprocess, "save_pretrained")


def images_to_tensor(images: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2) / 255


def preprocess_images(network: Network, images: Sequence[Image.Image]) -> Any:
    """Apply `network.preprocess` to `images`, or without it return an RGB tensor in [0, 1]."""
    if network.preprocess is None:
        return images_to_tensor(images)
    if hasattr(network.preprocess, "pad_token"):
        raise InputError("this network reads text, and the probe is photos; give rows with a text column")
    if is_from_transformers(network.preprocess):
        return network.preprocess(images=list(images), return_tensors="pt")
    batch = default_collate([network.preprocess(image) for image in images])
    return batch.squeeze(1) if isinstance(batch, Tensor) and batch.ndim == 5 else batch


def _preprocess_to_tensor(network: Network, image: Image.Image) -> Tensor:
    pixels = find_first_tensor(preprocess_images(network, [image]))
    if pixels is None:
        raise InputError("the preprocessing gives no tensor; give a function from a Pillow image to a tensor")
    return pixels.float().nan_to_num()


def choose_canvas_size(network: Network, sources: Sequence[ImageSource]) -> Size:
    """Return the size that every image is resized to before `network.preprocess` is applied."""
    with allow_large_images():
        sizes = {source.size for source in sources}
    if len(sizes) == 1 and max(size := sizes.pop()) <= MAX_NATIVE_SIZE:
        return size
    if network.preprocess is None:
        return DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE
    pixels = _preprocess_to_tensor(network, Image.new("RGB", (MIN_CANVAS_SIZE, MIN_CANVAS_SIZE)))
    side = max(MIN_CANVAS_SIZE, *pixels.shape[2:]) if pixels.ndim == 4 else MIN_CANVAS_SIZE
    return side, side


def find_visible_box(network: Network, canvas_size: Size) -> Box:
    """Return the part of an image that survives the preprocessing's crop, as fractions of `canvas_size`.

    Each margin is found by bisection on the depth of a white band at that edge of a black image.
    """
    noise = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(*canvas_size[::-1], 3), dtype=np.uint8)
    )
    with torch.random.fork_rng([]):
        first, *repeats = (_preprocess_to_tensor(network, noise) for _ in range(8))
    if not all(torch.equal(first, repeat) for repeat in repeats):
        raise InputError("the preprocessing is random; give the one that you use for evaluation")
    black = _preprocess_to_tensor(network, Image.new("RGB", canvas_size))

    def measure_change(edge: int, depth: int) -> float:
        image = Image.new("RGB", canvas_size)
        band = [0, 0, *canvas_size]
        band[(edge + 2) % 4] = depth if edge < 2 else canvas_size[edge % 2] - depth
        image.paste("white", (band[0], band[1], band[2], band[3]))
        return float((_preprocess_to_tensor(network, image) - black).abs().max())

    def find_margin(edge: int) -> float:
        side = canvas_size[edge % 2]
        half_change = measure_change(0, canvas_size[0]) / 2
        if measure_change(edge, 1) > 0:
            return 0.0
        return (
            bisect_left(range(1, side), True, key=lambda depth: measure_change(edge, depth) > half_change)
            / side
        )

    return find_margin(0), find_margin(1), 1 - find_margin(2), 1 - find_margin(3)


@dataclass
class ImageBatchSource(BatchSource):
    network: Network
    crops: Sequence[ImageCrop]
    canvas_size: Size

    def __post_init__(self) -> None:
        self.batch_size = int(np.clip(PIXELS_PER_BATCH // (self.canvas_size[0] * self.canvas_size[1]), 1, 64))

    def __len__(self) -> int:
        return len(self.crops)

    def get_example_name(self, index: int) -> str:
        return str(self.crops[index][0])

    @cached_property
    def visible_box(self) -> Box:
        return find_visible_box(self.network, self.canvas_size)

    def load_batch(self, indices: Sequence[int]) -> Any:
        with allow_large_images():
            crops = (self.crops[index] for index in indices)
            images = [source.load_crop(self.canvas_size, box) for source, box in crops]
        return preprocess_images(self.network, images)


@dataclass
class VectorBatchSource(BatchSource):
    """Inputs that need no preprocessing, such as a generator's latent vectors."""

    vectors: NDArray[Any]

    def __post_init__(self) -> None:
        if self.vectors.ndim < 2 or self.vectors.dtype.kind not in "fiu" or not self.vectors.size:
            raise InputError(
                f"the probe has shape {self.vectors.shape}; give numbers, with a row for each input"
            )
        if (non_finite := np.argwhere(~np.isfinite(self.vectors))).size:
            raise InputError(
                f"{self.get_example_name(non_finite[0, 0])}: it holds {self.vectors[tuple(non_finite[0])]}; "
                "correct or remove it"
            )

    def __len__(self) -> int:
        return len(self.vectors)

    def get_example_name(self, index: int) -> str:
        return f"input {index + 1}"

    def load_batch(self, indices: Sequence[int]) -> Any:
        return torch.tensor(self.vectors[list(indices)])


def detect_generator_range(network: Network, batch_source: VectorBatchSource) -> tuple[float, float] | None:
    """Return the output values for black and white if the network generates images, otherwise None."""
    with network.inference_mode(), wrap_network_errors(batch_source):
        output = network(batch_source.load_batch(batch_source.split_indices()[0]))
    if output is None or output.ndim != 4 or output.shape[1] not in (1, 3):
        return None
    if 3 * len(batch_source) * output[0, 0].numel() > MAX_GENERATED_BYTES:
        raise InputError(
            f"{len(batch_source):,} generated images of this size take over 2 GB; give fewer inputs"
        )
    low, high = np.quantile(output.float().nan_to_num().cpu(), (0.001, 0.999))
    return infer_value_range(float(low), float(high))


def generate_images(
    network: Network, batch_source: VectorBatchSource, black_level: float, white_level: float
) -> NDArray[np.uint8]:
    """Return the generated images, with shape (inputs, height, width, 3)."""
    images = []
    with network.inference_mode():
        for indices in track_progress(batch_source.split_indices(), "Batches of pictures"):
            output: Any = network(batch_source.load_batch(indices))
            pixels = ((output.float().nan_to_num() - black_level) / (white_level - black_level)).clip(
                0, 1
            ) * 255
            images.append(pixels.round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).cpu().numpy())
    return np.concatenate(images)


@contextmanager
def wrap_network_errors(batch_source: BatchSource, index: int = 0) -> Iterator[None]:
    """Raise the network's failure on the example at `index` as an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except NETWORK_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{batch_source.get_example_name(index)}: the network fails on this input ({cause}); "
            "give the preprocessing that it expects"
        ) from error
