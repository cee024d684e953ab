"""The eleven basic colour terms of English, by hue, saturation and value."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

COLOR_NAMES = (
    "black",
    "grey",
    "white",
    "red",
    "orange",
    "yellow",
    "green",
    "blue",
    "purple",
    "pink",
    "brown",
)
_COLOR_BY_MAX_HUE = {
    15: "red",
    42: "orange",
    70: "yellow",
    170: "green",
    260: "blue",
    315: "purple",
    345: "pink",
    361: "red",
}


@cache
def _build_lookup_table() -> NDArray[np.uint8]:
    """Return indices into `COLOR_NAMES`, by the top five bits of red, green and blue."""
    levels = np.moveaxis(np.indices((32, 32, 32), np.uint8) * 8 + 4, 0, -1).reshape(1, -1, 3)
    hue, saturation, value = np.asarray(Image.fromarray(levels).convert("HSV"))[0].T / 255
    by_hue = np.array([*_COLOR_BY_MAX_HUE.values()])[np.digitize(360 * hue, [*_COLOR_BY_MAX_HUE])]
    exceptions = {
        "black": value < 0.2,
        "white": (saturation < 0.15) & (value > 0.82),
        "grey": (saturation < 0.15) | (saturation * value < 0.1),
        "brown": (by_hue == "orange") & ((value < 0.7) | (saturation < 0.45)),
        "pink": (by_hue == "red") & (saturation < 0.5) & (value > 0.7),
    }
    names = np.select([*exceptions.values()], [*exceptions], by_hue)
    return np.asarray((names[:, None] == COLOR_NAMES).argmax(1), np.uint8).reshape(32, 32, 32)


def classify_pixel_colors(image: Any) -> NDArray[np.uint8]:
    """Return each pixel's index in `COLOR_NAMES`."""
    red, green, blue = np.moveaxis(np.asarray(image) >> 3, -1, 0)
    color_indices: NDArray[np.uint8] = _build_lookup_table()[red, green, blue]
    return color_indices
