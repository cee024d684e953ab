"""Concepts in images: from masks, tables, colors, subdirectory names and an image-text model."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from groundling.data.images.masks import LabelMap, MaskLoader, match_image_names, read_masks
from groundling.data.images.sources import FULL_IMAGE_BOX, Box, ImageSource, Size, allow_large_images
from groundling.data.probe_table import ProbeTable
from groundling.errors import InputError
from groundling.explain.concepts import ConceptMatrix
from groundling.runtime.parallel import parallel_map
from groundling.runtime.progress import Deadline
from groundling.units.colors import COLOR_NAMES, classify_pixel_colors
from groundling.units.image_text_encoder import ImageTextEncoder

MIN_COLOR_FRACTION = 0.15  # of an image's pixels, for a color to be a concept of the whole image
MIN_PHRASE_Z_SCORE = 2.0  # of a phrase's similarity to a region, for it to be a concept there
MAX_PHRASES_PER_REGION = 4
IMAGES_PER_TASK = 16


def compute_mask_size(canvas_size: Size | None, box: Box, max_side: int) -> Size:
    width, height = canvas_size or (max_side, max_side)
    return min(round(width * (box[2] - box[0])), max_side), min(round(height * (box[3] - box[1])), max_side)


def _render_uniform_labels(names: Sequence[str], size: Size, _: Box) -> list[LabelMap]:
    return [LabelMap(np.zeros(size[::-1], np.int64), {0: names})]


def _render_grid_labels(names: Sequence[Sequence[str]], size: Size, box: Box) -> list[LabelMap]:
    side = round(len(names) ** 0.5)
    centers = (
        box[axis] + (np.arange(size[axis]) + 0.5) / size[axis] * (box[axis + 2] - box[axis])
        for axis in (0, 1)
    )
    grid_columns, grid_rows = ((positions * side).astype(int) for positions in centers)
    return [LabelMap(grid_rows[:, None] * side + grid_columns, dict(enumerate(names)))]


def _read_table_masks(table: ProbeTable, images: Sequence[ImageSource]) -> list[list[MaskLoader]]:
    names, matrix, non_binary_columns = table.parse_binary_columns()
    if not names:
        raise InputError(f"{table}: no column holds only 0 and 1; give one such column for each concept")
    rows_by_column = (
        match_image_names(table.get_texts(name), images, table)
        for name in non_binary_columns
        if len(table.factorize_column(name)[1]) == len(table)
    )
    is_numbered = all(not isinstance(image.source, Path) for image in images)
    rows = (
        None
        if is_numbered
        else next((rows for rows in rows_by_column if rows.count(None) < len(rows) / 2), None)
    )
    if rows is None and (len(table) != len(images) or not is_numbered):
        remedy = "a row for each" if is_numbered else "a column of their file names"
        raise InputError(
            f"{table}: its {len(table):,} rows do not match the {len(images):,} photos; give {remedy}"
        )
    matrix = matrix.tocsr()
    row_concepts = [
        [names[index] for index in concept_indices]
        for concept_indices in np.split(matrix.indices, matrix.indptr[1:-1])
    ]
    return [
        [] if row is None else [partial(_render_uniform_labels, row_concepts[row])]
        for row in rows or range(len(table))
    ]


def load_annotations(
    sources: Sequence[Any], images: Sequence[ImageSource], encoding: str
) -> list[list[MaskLoader]]:
    """Return each image's mask loaders, from COCO files, directories of label maps and tables."""
    masks: list[list[MaskLoader]] = [[] for _ in images]
    for source in sources:
        is_masks = isinstance(source, Path) and (source.is_dir() or source.suffix.lower() == ".json")
        with allow_large_images():
            source_masks = (
                read_masks([source], images, encoding)
                if is_masks
                else _read_table_masks(ProbeTable.from_data(source, encoding), images)
            )
        masks = [previous + new for previous, new in zip(masks, source_masks, strict=True)]
    return masks


def detect_phrases(
    model: ImageTextEncoder,
    images: Sequence[ImageSource],
    phrases: Sequence[str],
    norms: Any,
    deadline: Deadline,
) -> tuple[list[list[MaskLoader]], list[list[float]]]:
    """Label each image with its subdirectory, and each region with the phrases of highest z-score.

    Return the mask loaders and `norms`: the mean and standard deviation of each phrase's similarity, which
    are estimated from `images` if `norms` is None.
    """
    masks_by_image: list[list[MaskLoader]] = [
        [partial(_render_uniform_labels, [image.label] if image.label else [])] for image in images
    ]
    if not model.recognizes_objects:
        return masks_by_image, [[], []]
    vectors = model.encode_phrases(phrases, deadline.take_fraction(0.3))
    crops = [(image, FULL_IMAGE_BOX) for image in images]

    def iter_cosines(deadline: Deadline) -> Iterator[Any]:
        for embeddings in model.encode_regions(crops, deadline):
            regions = embeddings[1:] if len(embeddings) > 1 else embeddings
            yield regions @ vectors.T

    if norms is None:
        moments = np.zeros((2, len(vectors)))
        count = 0
        for scores in iter_cosines(deadline):
            moments += [scores.mean(0), np.square(scores, dtype=float).mean(0)]
            count += 1
        mean, mean_square = moments / count
        norms = [mean.tolist(), np.sqrt(np.maximum(mean_square - mean**2, 1e-9)).tolist()]
        crops = crops[:count]
    mean, std = np.array(norms)
    for masks, scores in zip(masks_by_image, iter_cosines(Deadline()), strict=False):
        scores = (scores - mean) / std
        top_phrases = np.argsort(-scores, 1, kind="stable")[:, :MAX_PHRASES_PER_REGION]
        names = [
            [phrases[index] for index in phrase_indices if region_scores[index] > MIN_PHRASE_Z_SCORE]
            for phrase_indices, region_scores in zip(top_phrases, scores, strict=True)
        ]
        masks.append(partial(_render_grid_labels, names))
    return masks_by_image, norms


def _split_into_regions(
    image: ImageSource, masks: Sequence[MaskLoader], size: Size, box: Box, is_flat: bool
) -> tuple[Any, list[list[Any]]]:
    """Return each pixel's region, and each region's concepts.

    A color is given by its index, since its name may collide with a user's concept.
    """
    colors = classify_pixel_colors(image.load_crop(size, box))
    label_maps = [label_map for load_mask in masks for label_map in load_mask(size, box)]
    if is_flat:
        color_fractions = np.bincount(colors.ravel(), minlength=len(COLOR_NAMES)) / colors.size
        names = [
            name
            for label_map in label_maps
            for label_id in np.unique(label_map.label_ids).tolist()
            for name in label_map.concepts.get(label_id, ())
        ]
        return 0, [[*names, *np.flatnonzero(color_fractions >= MIN_COLOR_FRACTION).tolist()]]
    pixel_hashes = colors.astype(np.uint64)
    for label_map in label_maps:  # an odd multiplier scatters the combinations over 64 bits
        label_ids = label_map.label_ids.astype(np.uint64)
        pixel_hashes = (pixel_hashes ^ (pixel_hashes >> 29)) * np.uint64(0x9E3779B97F4A7C15) + label_ids
    _, first_pixels, regions = np.unique(pixel_hashes, return_index=True, return_inverse=True)
    region_concepts: list[list[Any]] = [[color] for color in colors.flat[first_pixels].tolist()]
    for label_map in label_maps:
        for concepts, label_id in zip(
            region_concepts, label_map.label_ids.flat[first_pixels].tolist(), strict=True
        ):
            concepts += label_map.concepts.get(label_id, ())
    return regions, region_concepts


def build_image_concepts(
    images: Sequence[ImageSource],
    masks: Sequence[Sequence[MaskLoader]],
    size: Size,
    box: Box,
    is_flat: bool,
    workers: int | None,
) -> ConceptMatrix:
    regions = np.zeros((len(images), *((1, 1) if is_flat else size[::-1])), np.uint16)

    def process_images(image_indices: range) -> tuple[list[Any], NDArray[np.int32], list[int], list[int]]:
        """Return a task's concepts, entries that index them, and counts per region and per image."""
        local_indices: dict[Any, int] = {}
        entries, lengths, counts = list[int](), list[int](), list[int]()
        for index in image_indices:
            regions[index], region_concepts = _split_into_regions(
                images[index], masks[index], size, box, is_flat
            )
            entries += [
                local_indices.setdefault(name, len(local_indices))
                for names in region_concepts
                for name in names
            ]
            lengths += map(len, region_concepts)
            counts.append(len(region_concepts))
        return list(local_indices), np.array(entries, np.int32), lengths, counts

    all_indices = range(len(images))
    tasks = {
        str(images[index]): all_indices[index : index + IMAGES_PER_TASK]
        for index in all_indices[::IMAGES_PER_TASK]
    }
    with allow_large_images():
        task_results = parallel_map(
            process_images, tasks, workers, "Batches of masks", threads=True, local=True
        )
    label_names = sorted({name for names, *_ in task_results for name in names if isinstance(name, str)})
    reserved_names = {name.casefold() for name in label_names}
    names = label_names + [f"colour:{name}" if name in reserved_names else name for name in COLOR_NAMES]
    concept_indices: dict[Any, int] = {
        name: index for index, name in enumerate([*label_names, *range(len(COLOR_NAMES))])
    }
    columns = np.concatenate(
        [
            np.array([concept_indices[name] for name in keys], np.int32)[entries]
            for keys, entries, *_ in task_results
        ]
    )
    _, _, concept_counts, region_counts = zip(*task_results, strict=True)
    row_starts = np.cumulative_sum(np.concatenate(concept_counts), include_initial=True)
    region_starts = np.cumulative_sum(np.concatenate(region_counts), include_initial=True)
    matrix = sparse.csr_array(
        (np.ones(len(columns), bool), columns, row_starts), (len(row_starts) - 1, len(names))
    )
    return ConceptMatrix(names, matrix, regions, region_starts)
