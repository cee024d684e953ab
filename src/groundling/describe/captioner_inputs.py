"""Inputs of MILAN's captioner: a frozen backbone's features under each exemplar's mask, and descriptions."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from groundling.data.column_table import format_normalized_cell
from groundling.data.images.sources import allow_large_images
from groundling.data.reading import read, stream_rows
from groundling.errors import InputError
from groundling.runtime.hardware import get_hardware
from groundling.runtime.progress import track_progress
from groundling.text.tokenization import tokenize
from groundling.units.exemplars import Exemplars, unpack_masks
from groundling.units.network import Network
from groundling.units.probe_dataset import ProbeDataset
from groundling.units.unit_results import UnitKey

IMAGE_SIZE = 224
MIN_DESCRIBED_UNITS = 10


def extract_pooled_features(backbone: Network, probe: ProbeDataset, exemplars: Exemplars) -> Tensor:
    """Return the mean under each mask at every stage of `backbone`, as (units, exemplars, features)."""
    processor: Any = backbone.preprocess
    features = None
    with backbone.inference_mode(), allow_large_images():
        image_indices = np.unique(exemplars.example_indices[exemplars.example_indices >= 0]).tolist()
        for image_index in track_progress(image_indices, "Exemplar photos"):
            image = probe.images[image_index].load_crop((IMAGE_SIZE, IMAGE_SIZE), probe.geometry.visible_box)
            batch = processor(images=[image], do_resize=False, do_center_crop=False, return_tensors="pt")
            output = backbone.module(**batch.to(get_hardware().device), output_hidden_states=True)
            stages = output.hidden_states
            if any(stage.ndim != 4 for stage in stages):
                raise InputError(
                    "the backbone's stages are not feature maps; give a convolutional one, such as a ResNet"
                )
            positions = np.nonzero(exemplars.example_indices == image_index)
            masks = torch.from_numpy(unpack_masks(exemplars.packed_masks[positions])).float()[:, None]
            stage_features = []
            for stage in stages:
                weights = functional.interpolate(
                    masks, stage.shape[2:], mode="bilinear", antialias=True
                ).flatten(1)
                stage_features.append(functional.normalize(weights, 1) @ stage[0].cpu().flatten(1).T)
            pooled = torch.cat(stage_features, 1)
            if features is None:
                features = torch.zeros(*exemplars.example_indices.shape, pooled.shape[1])
            features[positions] = pooled
    if features is None:
        raise InputError("no unit of this layer ever changes; choose another layer, or other photos")
    return features


def read_descriptions(source: Any, encoding: str) -> list[tuple[str, str, str, object]]:
    """Return each nonempty description's layer, unit and text as strings, and its row's location."""
    rows = (
        read(source, encoding=encoding, job="descriptions") if isinstance(source, str | PathLike) else source
    )
    descriptions: list[tuple[str, str, str, object]] = []
    for row, location in stream_rows(rows, "descriptions"):
        layer, unit, text = (
            format_normalized_cell(row.get(name)).strip() for name in ("layer", "unit", "text")
        )
        if tokenize(text):
            descriptions.append((layer, unit, text, location))
    return descriptions


def resolve_unit_indices(
    descriptions: Sequence[tuple[str, str, str, object]], units: Sequence[UnitKey]
) -> list[int]:
    """Return each description's index in `units`. If there is only one layer, its name is optional."""
    index_by_key = {(layer or "", str(unit)): index for index, (layer, unit) in enumerate(units)}
    if len({layer for layer, _ in units}) == 1:
        index_by_key |= {("", str(unit)): index for index, (_, unit) in enumerate(units)}
    for layer, unit, _, location in descriptions:
        if (layer, unit) not in index_by_key:
            raise InputError(
                f"{location}: there is no unit {unit!r} in the layer {layer!r}; "
                "give each text a unit's number, and a layer as named in layer (--layer)"
            )
    unit_indices = [index_by_key[layer, unit] for layer, unit, *_ in descriptions]
    if len(set(unit_indices)) < MIN_DESCRIBED_UNITS:
        raise InputError(
            f"{len(set(unit_indices))} units are described; "
            f"describe at least {MIN_DESCRIBED_UNITS} to train on"
        )
    return unit_indices
