"""Images from a directory or from memory, converted to RGB and rotated by their EXIF orientation."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from hashlib import file_digest, sha256
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from groundling.data.schema import truncate_repr
from groundling.errors import InputError

type Box = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the image size
type Size = tuple[int, int]  # width and height

FULL_IMAGE_BOX: Box = (0.0, 0.0, 1.0, 1.0)
MAX_PIXELS = 300_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# HEIC is listed so that such an image is reported as unreadable instead of skipped.
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[pgb]m|avif|hei[cf])", re.IGNORECASE)


def list_image_files(directory: Path) -> list[Path]:
    """List the image files below `directory` recursively, following links and skipping hidden files."""
    paths = []
    visited = set()
    for parent, subdirectories, files in directory.walk(follow_symlinks=True):
        visited.add(parent.resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX")) and (parent / name).resolve() not in visited
        )
        paths += [
            parent / name for name in files if name[0] != "." and _IMAGE_SUFFIX.fullmatch(Path(name).suffix)
        ]
    return sorted(paths)


@contextmanager
def allow_large_images() -> Iterator[None]:
    """Disable Pillow's pixel limit, which phone cameras exceed. `open_image` enforces `MAX_PIXELS`."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path}: it has over {MAX_PIXELS:,} pixels; scale it down")
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "unknown image format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"{path}: this cannot be read ({cause}); remove it, or save it again as JPEG or PNG"
        ) from None


def infer_value_range(low: float, high: float) -> tuple[float, float]:
    """Return the values of black and white: a standard range near `low` to `high`, or else those two."""
    for black, white in ((0, 1), (-1, 1), (0, 255), (0, 65535)):
        if low >= black - (white - black) / 4 and high <= white + (white - black) / 4:
            is_too_dark = white > 1 and high < white / 16
            return (low, high) if is_too_dark else (black, white)
    return low, high


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        levels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        is_16_bit = image.mode.startswith("I;16")  # other modes have no fixed range
        low, high = float(levels.min()), float(levels.max())
        black, white = (0, 65535) if is_16_bit else infer_value_range(low, high)
        scaled = (levels - black) / ((white - black) or 1)
        image = Image.fromarray((255 * scaled.clip(0, 1)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def scale_box_to_pixels(box: Box, size: Size) -> Box:
    return box[0] * size[0], box[1] * size[1], box[2] * size[0], box[3] * size[1]


@dataclass(frozen=True)
class ImageSource:
    name: str  # the path relative to the root directory
    source: Path | Image.Image

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else f"photo {self.name}"

    @property
    def label(self) -> str:
        """The subdirectory that contains the image."""
        return self.name.rpartition("/")[0]

    @cached_property
    def digest(self) -> bytes:
        if isinstance(self.source, Image.Image):
            upright = ImageOps.exif_transpose(self.source)
            return sha256(b"%d %b" % (upright.width, _convert_to_rgb(upright).tobytes())).digest()
        with self.source.open("rb") as file:
            return file_digest(file, "sha256").digest()

    @cached_property
    def size_and_orientation(self) -> tuple[Size, int]:
        """The stored size, before rotation, and the EXIF orientation."""
        with self._open_image() as image:
            # getexif() decodes an entire PNG unless its header has the EXIF data.
            has_exif = image.format != "PNG" or "exif" in image.info
            return image.size, image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1

    @property
    def size(self) -> Size:
        """The size after EXIF rotation."""
        (width, height), orientation = self.size_and_orientation
        return (height, width) if orientation in range(5, 9) else (width, height)

    @contextmanager
    def _open_image(self) -> Iterator[Image.Image]:
        if isinstance(self.source, Image.Image):
            yield self.source.copy()
        else:
            with open_image(self.source) as image:
                yield image

    def load_crop(self, size: Size, box: Box = FULL_IMAGE_BOX) -> Image.Image:
        """Return the region `box` of the upright image, resized to `size`."""
        min_side = round(max(size) / min(box[2] - box[0], box[3] - box[1]))
        with self._open_image() as image:
            image.draft(None, (min_side, min_side))  # a large JPEG is decoded at a fraction of its size
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_to_rgb(image).resize(
                size, Image.Resampling.BICUBIC, scale_box_to_pixels(box, image.size), 3.0
            )


def is_image_collection(probe: Any) -> bool:
    if isinstance(probe, str | PathLike):
        return Path(probe).is_dir()
    if isinstance(probe, np.ndarray):
        return probe.dtype == np.uint8 and probe.ndim in (3, 4)
    return isinstance(probe, list | tuple) and bool(probe) and isinstance(probe[0], Image.Image | ImageSource)


def list_image_sources(probe: Any) -> Sequence[ImageSource]:
    """Wrap a directory, a list of Pillow images, or a uint8 array of shape (images, height, width, 3)."""
    if not is_image_collection(probe):
        description = probe if isinstance(probe, str | PathLike) else truncate_repr(probe, 40)
        raise InputError(f"{description}: this is not a folder of photos; pass a directory of images")
    if isinstance(probe, str | PathLike):
        images = [
            ImageSource(path.relative_to(probe).as_posix(), path) for path in list_image_files(Path(probe))
        ]
        if not images:
            raise InputError(
                f"{probe}: there are no photos in this directory; pass one with JPEG or PNG files"
            )
        return images
    if isinstance(probe, np.ndarray):
        if probe.ndim == 4 and probe.shape[3] not in (3, 4):
            raise InputError(f"the photos have shape {probe.shape}; pass photos x height x width x 3")
        probe = [Image.fromarray(pixels) for pixels in probe]
    return [
        item if isinstance(item, ImageSource) else ImageSource(str(index), item)
        for index, item in enumerate(probe)
    ]
