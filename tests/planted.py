"""Probe datasets and networks with planted ground truth."""

import json
import re

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from groundling.runtime.progress import Deadline
from groundling.units.network import open_network
from groundling.units.probe_dataset import ProbeDataset, capture_layers
from groundling.worlds import shapes

OFFLINE = {"pretrained": "colours", "encoder": "words"}


def generate_images(count, seed=0):
    return [scene.picture for scene in shapes.scenes(count, seed)]


def capture_layer(network, layer, probe):
    network = open_network(network)
    return capture_layers(
        ProbeDataset.from_input(probe).with_geometry(network), network, [layer], Deadline()
    )[layer]


def capture_activations(network, layer, probe):
    """Examples x units x height x width."""
    activations = capture_layer(network, layer, probe).activations
    return activations.read_block(range(activations.unit_count)).swapaxes(0, 1)


def stack_pixels(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def make_convolutions():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(3, 5, 3, 4), nn.ReLU(inplace=True), nn.BatchNorm2d(5), nn.Dropout(), nn.Flatten()
    )


def get_painted_settings(**settings):
    """Return job settings for `shapes.painted_network`, with models that need no download."""
    return {"network": shapes.painted_network(), "layer": "1", **OFFLINE, **settings}


def make_concept_table(count=900, seed=0):
    """Rows of concepts, and units for (water OR river) AND NOT blue, sky, noise and nothing."""
    rng = np.random.default_rng(seed)
    columns = {name: rng.random(count) < 0.25 for name in ("water", "river", "blue", "sky", "grass", "road")}
    first = (columns["water"] | columns["river"]) & ~columns["blue"]
    units = [first + rng.normal(0, 0.05, count), columns["sky"] * rng.uniform(0.1, 9, count)]
    rows = [dict(zip(columns, map(int, cells), strict=True)) for cells in zip(*columns.values(), strict=True)]
    return rows, np.stack([*units, rng.normal(size=count), np.zeros(count)], 1)


def list_signed_concepts(formula):
    """Return the concepts of `formula`, sorted, with a minus sign before negated ones."""
    return sorted(re.split(r" OR | AND ", re.sub(r"[()]", "", formula).replace("NOT ", "-")))


def write_images(directory, count, side=60, seed=0):
    """Write scenes as `photos/N.png`. A square has slightly less blue, but the same color term."""
    (directory / "photos").mkdir(parents=True)
    scenes = shapes.scenes(count, seed, side)
    for index, scene in enumerate(scenes):
        if shapes.SHAPES[scene.shape] == "square":
            scene.picture.paste(
                (*shapes.COLORS[scene.colour][:2], shapes.COLORS[scene.colour][2] - 30), mask=scene.mask
            )
        scene.picture.save(directory / f"photos/{index}.png")
    return scenes


def write_coco(path, scenes, panoptic=False):
    images = [
        {"id": index, "file_name": f"{index}.png", "width": scene.mask.width, "height": scene.mask.height}
        for index, scene in enumerate(scenes)
    ]
    annotations = []
    for index, scene in enumerate(scenes):
        mask = np.asarray(scene.mask).astype(np.uint8)
        if panoptic:
            path.with_suffix("").mkdir(exist_ok=True)
            Image.fromarray(mask[..., None] * np.uint8([1, 2, 3])).save(path.with_suffix("") / f"{index}.png")
            segments = [{"id": 1 + 2 * 256 + 3 * 65536, "category_id": scene.shape}]
            annotations.append({"image_id": index, "file_name": f"{index}.png", "segments_info": segments})
        else:
            runs = coco_mask.encode(np.asfortranarray(mask))
            segmentation = runs | {"counts": runs["counts"].decode()}
            annotations.append({"image_id": index, "category_id": scene.shape, "segmentation": segmentation})
    categories = [{"id": index, "name": name} for index, name in enumerate(shapes.SHAPES)]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


class RedAndNotSquare(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unit = torch.nn.Identity()

    def forward(self, pixels):
        red, green, blue = pixels.split(1, 1)
        return self.unit(((red > 0.8) & (green < 0.2) & (blue > 0.05)).float())


def save_tiny_resnet(directory, depth=2):
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 16], depths=[1, depth], layer_type="basic"
    )
    config.id2label = dict(enumerate(["red, crimson", "green", "blue", "yellow"]))
    transformers.ResNetForImageClassification(config).save_pretrained(directory)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.75).save_pretrained(
        directory
    )
    return directory
