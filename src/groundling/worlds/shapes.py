"""Small images of colored shapes, with masks, text labels and faces, and a network that detects colors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from groundling.errors import require_torch

SHAPES = ("circle", "square", "triangle", "star", "cross")
COLORS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (40, 70, 220), "yellow": (240, 220, 40)}
IMAGE_SIZE = 48


class Scene(NamedTuple):
    picture: Image.Image
    shape: int
    colour: str | None
    mask: Image.Image


def _build_outline(shape: str) -> Any:
    """Return the polygon's vertices within the unit circle, as complex numbers."""
    if shape == "cross":
        return np.outer(1j ** np.arange(4), [0.95 - 0.28j, 0.95 + 0.28j, 0.28 + 0.28j]).ravel()
    count = {"circle": 24, "square": 4, "triangle": 3, "star": 10}[shape]
    corners = np.exp(2j * np.pi * (np.arange(count) + 0.5) / count) * 1j
    return corners * np.resize([1, 0.45] if shape == "star" else [1], count)


def _sample_background(
    rng: np.random.Generator, side: int, backgrounds: Sequence[Image.Image]
) -> Image.Image:
    if not backgrounds:
        return Image.fromarray(rng.integers(90, 170, (3, 3), np.uint8)).resize((side, side)).convert("RGB")
    background = backgrounds[int(rng.integers(len(backgrounds)))]
    left, top = (int(rng.integers(length - side + 1)) for length in background.size)
    return background.crop((left, top, left + side, top + side))


def generate_scene(rng: np.random.Generator, side: int, backgrounds: Sequence[Image.Image]) -> Scene:
    """Draw one shape on gray or, smaller, freely rotated and in any color, on a crop of `backgrounds`."""
    shape = int(rng.integers(len(SHAPES)))
    color = [*COLORS][rng.integers(len(COLORS))]
    radius = rng.uniform(*((0.12, 0.22) if backgrounds else (0.2, 0.32))) * side
    center = complex(*rng.uniform(radius, side - radius, 2))
    max_rotation = np.pi if backgrounds else 0.4
    corners = center + radius * _build_outline(SHAPES[shape]) * np.exp(
        1j * rng.uniform(-max_rotation, max_rotation)
    )
    image = _sample_background(rng, side, backgrounds)
    mask = Image.new("1", (side, side))
    ImageDraw.Draw(mask).polygon([(corner.real, corner.imag) for corner in corners], 1)
    fill = tuple(rng.integers(256, size=3).tolist()) if backgrounds else COLORS[color]
    image.paste(fill, mask=mask)
    return Scene(image, shape, None if backgrounds else color, mask)


def scenes(
    count: int, seed: int = 0, side: int = IMAGE_SIZE, photos: Sequence[Image.Image] = ()
) -> list[Scene]:
    """Generate `count` scenes of `side` x `side` pixels, on backgrounds cropped from `photos` if given."""
    return [generate_scene(np.random.default_rng([seed, index]), side, photos) for index in range(count)]


def add_text_label(image: Image.Image, word: str, rng: np.random.Generator) -> Image.Image:
    """Return a copy of `image` with `word` in black on white, at the top or the bottom."""
    result = image.copy()
    font = ImageFont.load_default(10)
    draw = ImageDraw.Draw(result)
    width = int(font.getlength(word)) + 2
    left = int(rng.integers(max(result.width - width, 0) + 1))
    top = int(rng.choice([0, result.height - 12]))
    draw.rectangle((left, top, left + width, top + 11), "white")
    draw.text((left + 1, top - 1), word, "black", font)
    return result


def add_face(
    image: Image.Image, expression: int, rng: np.random.Generator, blurred: bool = False
) -> Image.Image:
    """Return a copy of `image` with a face. `expression` modulo 3 is a smile, a frown or an open mouth."""
    size = int(rng.integers(20, 27))
    result = image.copy()
    face = Image.new("RGBA", (96, 96))
    draw = ImageDraw.Draw(face)
    draw.ellipse((0, 0, 95, 95), (240, 200, 160))
    for left in (24, 58):
        draw.ellipse((left, 26, left + 14, 42), "black")
    mouth_arcs = [((22, 36, 74, 80), 20, 160), ((22, 60, 74, 104), 200, 340), ((36, 56, 60, 84), 0, 360)]
    draw.arc(*mouth_arcs[expression % 3], "black", 7)
    if blurred:
        alpha = face.getchannel("A")
        face = face.filter(ImageFilter.GaussianBlur(24))
        face.putalpha(alpha)
    face = face.resize((size, size))
    left, top = (int(rng.choice([0, length - size])) for length in result.size)
    result.paste(face, (left, top), face)
    return result


def painted_network() -> Any:
    """Build a network with fixed weights.

    Its layer `1` has a unit for each of `COLORS`, then one for red or blue, and a dead unit.
    """
    require_torch()
    import torch

    weights = [(1, -1, -1), (-1, 1, -1), (-1, -1, 1), (1, 1, -3)]
    color_detector = torch.nn.Conv2d(3, 4, 1)
    mixing_layer = torch.nn.Conv2d(4, 6, 1, bias=False)
    color_detector.load_state_dict(
        {"weight": torch.tensor(weights)[..., None, None], "bias": torch.tensor([-0.1, -0.1, -0.1, -0.8])}
    )
    mixing_layer.load_state_dict(
        {"weight": torch.cat([torch.eye(4), torch.tensor([[1, 0, 1, 0], [0] * 4])])[..., None, None]}
    )
    head = torch.nn.Linear(6, 4, bias=False)
    head.load_state_dict({"weight": 100 * torch.eye(4, 6)})
    pool = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(
        torch.nn.Sequential(color_detector, torch.nn.ReLU()), mixing_layer, *pool, head
    ).eval()
