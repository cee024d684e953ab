"""Segmentation masks of images, from COCO instance or panoptic files, or from label maps."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from groundling.data.formats import decode_text
from groundling.data.images.sources import (
    MAX_PIXELS,
    Box,
    ImageSource,
    Size,
    list_image_files,
    open_image,
    scale_box_to_pixels,
)
from groundling.errors import InputError, import_optional

ASPECT_TOLERANCE = 0.02
UNLABELED_IDS = (0, 255)  # in a label map, unless they are given names
LABEL_NAME_FILES = ("labels.txt", "classes.txt", "labels.json", "classes.json", "id2label.json")


class LabelMap(NamedTuple):
    """A label id for each pixel, and the concept names of each id."""

    label_ids: NDArray[Any]
    concepts: Mapping[int, Sequence[str]]


# Loads one image's masks, cropped and resized as `ImageSource.load_crop` does.
type MaskLoader = Callable[[Size, Box], list[LabelMap]]


def _has_same_aspect_ratio(size: Size, other: Size) -> bool:
    """Whether `size` and `other` have the same aspect ratio, within `ASPECT_TOLERANCE` and pixel rounding."""
    tolerance = ASPECT_TOLERANCE + 1 / min(*size, *other)
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= tolerance


def _resize_mask(
    mask: Image.Image, image: ImageSource, mask_path: Path, size: Size, box: Box
) -> NDArray[Any]:
    if not _has_same_aspect_ratio(mask.size, image.size):
        stored_size, orientation = image.size_and_orientation
        if not _has_same_aspect_ratio(mask.size, stored_size):
            raise InputError(
                f"{mask_path}: the mask for {image.name} is {mask.width}x{mask.height}, and the photo is "
                f"{image.size[0]}x{image.size[1]}; use a mask with the same aspect ratio"
            )
        mask.getexif()[ExifTags.Base.Orientation] = orientation  # the mask matches the unrotated image
        mask = ImageOps.exif_transpose(mask)
    return np.asarray(
        mask.resize(size, Image.Resampling.NEAREST, scale_box_to_pixels(box, mask.size)), np.int64
    )


def _read_label_ids(path: Path, image: ImageSource, size: Size, box: Box) -> tuple[NDArray[Any], bool]:
    """Return each pixel's label id, and whether the file is in color.

    A color's id is R + 256 G + 65536 B, as in COCO.
    """
    with open_image(path) as mask:
        label_ids = _resize_mask(mask, image, path, size, box)
    if label_ids.ndim == 2:
        return label_ids, False
    return (
        (label_ids[..., :3] @ [1, 256, 65536], True) if label_ids.shape[2] > 2 else (label_ids[..., 0], False)
    )


def _load_panoptic_masks(
    path: Path, concepts: Mapping[int, Any], image: ImageSource, size: Size, box: Box
) -> list[LabelMap]:
    return [LabelMap(_read_label_ids(path, image, size, box)[0], concepts)]


def _rasterize_annotation(annotation: Mapping[str, Any], width: int, height: int) -> NDArray[np.uint8]:
    coco_mask = import_optional("pycocotools.mask", "vision")
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, list):
        segmentation = [polygon for polygon in segmentation if len(polygon) >= 6]
    if not segmentation:
        left, top, box_width, box_height = annotation["bbox"]
        segmentation = [
            [left, top, left + box_width, top, left + box_width, top + box_height, left, top + box_height]
        ]
    if isinstance(segmentation, list):
        segmentation = coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
    elif isinstance(segmentation["counts"], list):
        segmentation = coco_mask.frPyObjects(segmentation, *segmentation["size"])
    pixels: NDArray[np.uint8] = coco_mask.decode(segmentation)
    return pixels


def _load_instance_masks(
    path: Path,
    image_entry: Mapping[str, Any],
    instances: Sequence[Any],
    image: ImageSource,
    size: Size,
    box: Box,
) -> list[LabelMap]:
    width, height = (
        int(image_entry.get("width") or image.size[0]),
        int(image_entry.get("height") or image.size[1]),
    )
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{path}: {image.name} is listed with over {MAX_PIXELS:,} pixels; correct its width and height"
        )
    try:
        masks = [
            Image.fromarray(_rasterize_annotation(annotation, width, height)) for annotation, _ in instances
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: an annotation of {image.name} has no usable segmentation or bbox ({error}); correct it"
        ) from None
    return [
        LabelMap(_resize_mask(mask, image, path, size, box), {1: concepts})
        for mask, (_, concepts) in zip(masks, instances, strict=True)
    ]


def _read_json(path: Path, encoding: str) -> Any:
    try:
        return json.loads(decode_text(path.read_bytes(), str(path), encoding))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: this is not valid JSON ({error}); export it again") from None


def _get_category_names(category: Mapping[str, Any]) -> list[str]:
    names = (str(category["name"]), str(category.get("supercategory") or "none"))
    return [*dict.fromkeys(names[:1] if names[1].casefold() == "none" else names)]


def _read_coco_file(path: Path, encoding: str) -> dict[str, Callable[..., list[LabelMap]]]:
    """Return a mask loader by image file name. Each takes an `ImageSource`, a size and a box."""
    content = _read_json(path, encoding)
    loaders: dict[str, Callable[..., list[LabelMap]]] = {}
    try:
        category_names = {category["id"]: _get_category_names(category) for category in content["categories"]}
        annotations_by_image = defaultdict(list)
        for annotation in content["annotations"]:
            annotations_by_image[annotation["image_id"]].append(annotation)
        for image_entry in content["images"]:
            match annotations_by_image[image_entry["id"]]:
                case [{"segments_info": segments, "file_name": name}]:
                    concepts = {segment["id"]: category_names[segment["category_id"]] for segment in segments}
                    directory = path.with_suffix("") if path.with_suffix("").is_dir() else path.parent
                    loaders[image_entry["file_name"]] = partial(
                        _load_panoptic_masks, directory / name, concepts
                    )
                case annotations:
                    instances = [
                        (instance, category_names[instance["category_id"]]) for instance in annotations
                    ]
                    loaders[image_entry["file_name"]] = partial(
                        _load_instance_masks, path, image_entry, instances
                    )
    except (LookupError, TypeError) as error:
        raise InputError(
            f"{path}: this is not a COCO file of instances or panoptic segments (it lacks {error}); "
            "pass one with images, annotations and categories"
        ) from None
    return loaders


def _load_label_map(
    path: Path, names: Mapping[int, str], image: ImageSource, size: Size, box: Box
) -> list[LabelMap]:
    label_ids, is_color = _read_label_ids(path, image, size, box)
    concepts = {}
    present_ids = np.unique(label_ids).tolist()
    is_gray = not is_color or all(label_id % 0x010101 == 0 for label_id in present_ids)
    for label_id in present_ids:
        label = label_id & 255 if is_color else label_id
        if not is_gray:
            concepts[label_id] = [f"#{label_id.to_bytes(3, 'little').hex()}"] if label_id else []
        elif label in names or label not in UNLABELED_IDS:
            concepts[label_id] = [names.get(label, f"label {label}")]
        elif label and not names:
            concepts[label_id] = ["label 255"]
    return [LabelMap(label_ids, concepts)]


def _read_label_names(directory: Path, encoding: str) -> dict[int, str]:
    """Return the label names by id, from the first of `LABEL_NAME_FILES` in `directory`.

    A text file has one name per line, either preceded by its id or counted from 0. A JSON file has a list,
    or an object keyed by id.
    """
    path = next(
        (path for path in sorted(directory.iterdir()) if path.name.casefold() in LABEL_NAME_FILES), None
    )
    if path is None:
        return {}
    if path.suffix.casefold() == ".json":
        content = _read_json(path, encoding)
        try:
            pairs = content.items() if isinstance(content, dict) else enumerate(content)
            return {int(label_id): str(name) for label_id, name in pairs}
        except TypeError, ValueError:
            raise InputError(f'{path}: expected label names by id; write {{"1": "dog"}}') from None
    lines = filter(None, map(str.strip, decode_text(path.read_bytes(), str(path), encoding).splitlines()))
    entries = [(line, re.fullmatch(r"(\d+)[\s:,;=]+(.+)", line)) for line in lines]
    if all(match for _, match in entries):
        return {int(match[1]): match[2] for _, match in entries if match}
    return {label_id: line for label_id, (line, _) in enumerate(entries)}


def _list_mask_loaders(path: Path, encoding: str) -> Iterable[tuple[str, Callable[..., list[LabelMap]]]]:
    if not path.is_dir():
        return _read_coco_file(path, encoding).items()
    if files := sorted(file for file in path.glob("*.json") if file.name.casefold() not in LABEL_NAME_FILES):
        return [entry for file in files for entry in _read_coco_file(file, encoding).items()]
    names = _read_label_names(path, encoding)
    maps = list_image_files(path)
    if lossy := [file for file in maps if file.suffix.casefold() in (".jpg", ".jpeg")]:
        raise InputError(f"{lossy[0]}: JPEG compression alters label ids; pass a directory of PNG files")
    return [(file.relative_to(path).as_posix(), partial(_load_label_map, file, names)) for file in maps]


def _split_normalized_path(name: str) -> tuple[str, ...]:
    """Split the POSIX or Windows path `name` into case-folded components, without the extension."""
    path = PurePosixPath(name.strip().replace("\\", "/").casefold())
    return (*path.parts[:-1], path.stem if path.suffix[1:].isalpha() else path.name)


def match_image_names(
    names: Sequence[str], images: Sequence[ImageSource], location: object
) -> list[int | None]:
    """Return, for each of `images`, the index of its entry in `names`, or None.

    An entry matches if either path is a suffix of the other. Raises `InputError`, with `location`, for an
    ambiguous match.
    """
    indices_by_path = defaultdict(list)
    indices_by_suffix = defaultdict(list)
    candidates_by_name = defaultdict(list)
    for index, path in enumerate(map(_split_normalized_path, names)):
        indices_by_path[path].append(index)
        for start in range(1, len(path)):
            indices_by_suffix[path[start:]].append(index)

    def build_ambiguity_error(index: int, image: ImageSource) -> InputError:
        return InputError(
            f"{location}: the name {names[index]!r} does not uniquely identify {image.name}; "
            "name each photo once, with its subdirectory"
        )

    for image_index, image in enumerate(images):
        path = _split_normalized_path(image.name)
        lookups = [
            indices_by_path.get(path),
            indices_by_suffix.get(path),
            *(indices_by_path.get(path[start:]) for start in range(1, len(path))),
        ]
        for indices in islice(filter(None, lookups), 1):
            if len(indices) > 1:
                raise build_ambiguity_error(indices[0], image)
            name = names[indices[0]]
            name_path = _split_normalized_path(name)
            has_same_extension = (
                PurePosixPath(name.casefold()).suffix == PurePosixPath(image.name.casefold()).suffix
            )
            score = (min(len(path), len(name_path)), name_path == path, has_same_extension)
            candidates_by_name[indices[0]].append((score, image_index))
    name_indices: list[int | None] = [None] * len(images)
    for index, candidates in candidates_by_name.items():
        (score, image_index), *runners_up = sorted(candidates, reverse=True)
        if runners_up and runners_up[0][0] == score:
            raise build_ambiguity_error(index, images[image_index])
        name_indices[image_index] = index
    return name_indices


def read_masks(paths: Sequence[Path], images: Sequence[ImageSource], encoding: str) -> list[list[MaskLoader]]:
    """Return, for each of `images`, a loader from each file or directory in `paths` that has its mask."""
    masks: list[list[MaskLoader]] = [[] for _ in images]
    for path in paths:
        entries = list(_list_mask_loaders(path, encoding))
        entry_indices = match_image_names([name for name, _ in entries], images, path)
        if all(index is None for index in entry_indices):
            raise InputError(
                f"{path}: it has no mask for any of the photos, such as {images[0].name}; "
                "name each mask after its photo's file"
            )
        for loaders, image, index in zip(masks, images, entry_indices, strict=True):
            if index is not None:
                loaders.append(partial(entries[index][1], image))
    return masks
