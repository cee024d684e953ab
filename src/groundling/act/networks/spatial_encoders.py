"""Encoders from an image or a grid to mission-independent features, of shape (batch, locations, features)."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from groundling.act.envs.observations import ObservationSpec
from groundling.act.networks.patch_embedding import embed_patches
from groundling.act.networks.simd import SIMD_WIDTH
from groundling.runtime.jit import jit

FEATURE_SIZE = 32
PATCH_SIZE = 4
MAX_IMAGE_AREA = 72 * 72
MIN_CHANNEL_SPAN = 1e-3  # out of 255; a smaller range is rounding error from resizing
# An image at least this wide is treated as a first-person view, with one location per column of patches.
WIDE_ASPECT_RATIO = 1.6


class ImageEncoder(nn.Module):
    """Embeds whitened patches, merges each block of patches into a location, and mixes adjacent locations."""

    mean: Tensor
    whitening: Tensor

    weight_keys: ClassVar[dict[str, str]] = {
        "mean": "mean",
        "whitening": "whitening",
        "patch_layer": "patch",
        "block_layer": "place",
        "norm": "norm",
        "neighbor_layer": "around",
    }

    def __init__(self, spec: ObservationSpec) -> None:
        super().__init__()
        height, width, channels = spec.encoded_shape
        scale = min(1.0, math.sqrt(MAX_IMAGE_AREA / (height * width)))
        rows, columns = (max(2, round(side * scale / PATCH_SIZE)) for side in (height, width))
        self.block_shape = (rows, 1) if width >= WIDE_ASPECT_RATIO * height else (2, 2)
        self.shape = (rows // self.block_shape[0], columns // self.block_shape[1])
        self.image_size = [
            PATCH_SIZE * location_count * patch_count
            for location_count, patch_count in zip(self.shape, self.block_shape, strict=True)
        ]
        patch_value_count = PATCH_SIZE**2 * channels
        self.register_buffer("mean", torch.zeros(patch_value_count))
        self.register_buffer("whitening", torch.eye(patch_value_count))
        self.patch_layer = nn.Linear(patch_value_count, SIMD_WIDTH)
        self.block_layer = nn.Linear(math.prod(self.block_shape) * SIMD_WIDTH, FEATURE_SIZE)
        self.norm = nn.LayerNorm(FEATURE_SIZE)
        self.neighbor_layer = nn.Linear((3 if self.shape[0] == 1 else 5) * FEATURE_SIZE, FEATURE_SIZE)

    def preprocess_array(self, images: NDArray[np.uint8 | np.float32]) -> Tensor:
        """Resize `images`, and split them into shape (images, patches, values), ordered by location."""
        if list(images.shape[1:3]) != self.image_size:
            planes = torch.tensor(images).permute(0, 3, 1, 2)
            planes = functional.interpolate(planes, self.image_size, mode="bilinear", antialias=True)
            images = planes.permute(0, 2, 3, 1).numpy()
        rows, columns = self.shape
        block_rows, block_columns = self.block_shape
        count = len(images)
        # Viewing each pixel row of a patch as one element makes the transposition several times faster.
        run_size = PATCH_SIZE * images.shape[3] * images.itemsize
        runs = np.ascontiguousarray(images).reshape(count, -1).view(f"V{run_size}")
        runs = (
            runs.reshape(count, rows, block_rows, PATCH_SIZE, columns, block_columns)
            .transpose(0, 1, 4, 2, 5, 3)
            .copy()
        )
        return torch.from_numpy(runs.view(images.dtype)).view(count, -1, len(self.mean))

    def fit_input_scale(self, patches: Tensor) -> None:
        """Fit the whitening. Each channel is scaled by its own range, since some may be depth or masks."""
        values = patches.flatten(0, 1).float()
        minima, maxima = values.view(-1, len(self.mean) // PATCH_SIZE**2).aminmax(dim=0)
        spans = torch.where(maxima - minima > MIN_CHANNEL_SPAN, maxima - minima, 255).repeat(PATCH_SIZE**2)
        values = values / spans
        variances, eigenvectors = torch.linalg.eigh(values.T.cov())
        variance_floor = 0.3 * variances.mean() + 1e-4  # avoids amplifying low-variance noise
        self.mean = spans * values.mean(0)
        self.whitening = eigenvectors * (variances + variance_floor).rsqrt() @ eigenvectors.T / spans[:, None]

    def forward(self, patches: Tensor) -> Tensor:
        weights = self.whitening @ self.patch_layer.weight.T
        patch_features = embed_patches(
            patches.flatten(0, 1), weights, self.patch_layer.bias - self.mean @ weights
        )
        location_features = self.norm(
            self.block_layer(patch_features.view(-1, self.block_layer.in_features))
        ).relu_()
        location_features = location_features.view(len(patches), *self.shape, FEATURE_SIZE)
        neighbors = [location_features, location_features.roll(1, 2), location_features.roll(-1, 2)]
        if self.shape[0] > 1:
            neighbors += [location_features.roll(1, 1), location_features.roll(-1, 1)]
        return torch.relu_(self.neighbor_layer(torch.cat(neighbors, 3).flatten(0, 2))).view(
            len(patches), -1, FEATURE_SIZE
        )


class GridEncoder(nn.Module):
    """Embeds a cell as the sum of its symbols' embeddings, which generalizes to new combinations."""

    weight_keys: ClassVar[dict[str, str]] = {"embedding": "embedding"}

    def __init__(self, spec: ObservationSpec) -> None:
        super().__init__()
        rows, columns, channels = spec.encoded_shape
        self.shape = (rows, columns)
        self.channel_offsets = spec.symbol_count * np.arange(channels)
        self.embedding = nn.Embedding(spec.symbol_count * channels, FEATURE_SIZE)
        nn.init.normal_(self.embedding.weight, std=channels**-0.5)

    def preprocess_array(self, grids: NDArray[Any]) -> Tensor:
        return torch.tensor(grids).flatten(1, 2)

    def fit_input_scale(self, cells: Tensor) -> None:
        """Do nothing: symbols need no normalization."""

    def forward(self, cells: Tensor) -> Tensor:
        if not cells.is_cpu:
            return torch.as_tensor(
                self.embedding(cells + torch.from_numpy(self.channel_offsets).to(cells.device)).sum(2)
            )
        # There are few distinct cells, so each is embedded only once.
        unique_cells, inverse_indices = _find_unique_rows(cells.flatten(0, 1).numpy())
        features = self.embedding(torch.from_numpy(unique_cells + self.channel_offsets)).sum(1)
        return functional.embedding(torch.from_numpy(inverse_indices).view(cells.shape[:2]), features)


@jit
def _find_unique_rows(cells: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the distinct rows and the inverse indices, refining the partition one channel at a time."""
    inverse_indices = np.zeros(len(cells), np.int64)
    count = 1
    for channel in cells.T:
        refined_indices = np.full((count, channel.max() + 1), -1)
        count = 0
        for row, symbol in enumerate(channel):
            if refined_indices[inverse_indices[row], symbol] < 0:
                refined_indices[inverse_indices[row], symbol] = count
                count += 1
            inverse_indices[row] = refined_indices[inverse_indices[row], symbol]
    representative_rows = np.empty(count, np.int64)
    representative_rows[inverse_indices] = np.arange(len(cells))
    return cells[representative_rows], inverse_indices
