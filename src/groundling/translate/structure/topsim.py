"""Topographic similarity (Brighton and Kirby, 2006): correlation of meaning and message distances."""

from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from groundling.data.array_types import IntArray
from groundling.errors import InputError, create_unknown_name_error
from groundling.runtime.parallel import parallel_map
from groundling.translate.column_types import SituationType
from groundling.translate.logs import take_cells
from groundling.translate.message_encoders import PAD, to_sequences, to_vectors
from groundling.translate.structure.inputs import TypedLog, read_typed_log

TILE_SIZE = 1024
MAX_CONTINUOUS_ROWS = 5_000
MAX_BINS = 1 << 26
_CONTINUOUS_DISTANCES = ("euclidean", "cosine", "jaccard")


def _compute_centered_ranks(counts: NDArray[Any]) -> NDArray[np.float64]:
    """Return mid-ranks minus the mean rank, for ascending values that occur `counts` times."""
    return np.cumsum(counts, dtype=float) - counts / 2 - counts.sum() / 2  # type: ignore[no-any-return]


def compute_spearman(joint_counts: NDArray[Any]) -> float:
    """Return Spearman's correlation from a joint histogram, or NaN if a variable is constant."""
    row_totals = joint_counts.sum(1)
    column_totals = joint_counts.sum(0)
    row_ranks = _compute_centered_ranks(row_totals)
    column_ranks = _compute_centered_ranks(column_totals)
    normalizer = np.sqrt((row_totals @ row_ranks**2) * (column_totals @ column_ranks**2))
    return float(row_ranks @ joint_counts @ column_ranks / normalizer) if normalizer else float("nan")


def _to_strings(codes: IntArray) -> list[str]:
    lengths = (codes != PAD).sum(1).tolist()
    return ["".join(map(chr, row[:length])) for row, length in zip(codes.tolist(), lengths, strict=True)]


def _compute_edit_distances(first: list[str], second: list[str]) -> NDArray[Any]:
    return cdist(first, second, scorer=Levenshtein.distance, dtype=np.int32)


def _compute_hamming_distances(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Return all pairwise Hamming distances between the columns of two (attributes, rows) arrays."""
    distances = np.zeros((first.shape[1], second.shape[1]), np.min_scalar_type(len(first)))
    for first_values, second_values in zip(first, second, strict=True):
        distances += (first_values[:, None] != second_values).view(np.uint8)
    return distances


def _correlate_by_histogram(
    meanings: IntArray, messages: IntArray, uses_edit_distance: bool, workers: int | None
) -> float:
    """Return the exact correlation from a joint histogram of all pairs; both distances are discrete."""
    unique_rows, multiplicities = np.unique(np.hstack([meanings, messages]), axis=0, return_counts=True)
    lengths = (
        (unique_rows[:, meanings.shape[1] :] != PAD).sum(1)
        if uses_edit_distance
        else np.ones(len(unique_rows), int)
    )
    order = np.lexsort([multiplicities, lengths])
    unique_rows = unique_rows[order]
    multiplicities = multiplicities[order]
    lengths = lengths[order].astype(np.int32)
    compact_codes = np.ascontiguousarray(
        (unique_rows.T + 1).astype(np.min_scalar_type(unique_rows.max() + 1))
    )
    meaning_codes, message_codes = np.split(compact_codes, [meanings.shape[1]])
    strings = _to_strings(unique_rows[:, len(meaning_codes) :])
    # The axes are the sum of both messages' lengths, the meaning distance and the message distance.
    shape = (2 * int(np.ptp(lengths)) + 1, len(meaning_codes) + 1, len(message_codes) + 1)
    if np.prod(shape) > MAX_BINS:
        raise InputError("the meanings and messages are too long to compare; truncate them")

    def count_pairs(start: int) -> NDArray[np.float64]:
        counts = np.zeros(np.prod(shape))
        row_tile = slice(start, start + TILE_SIZE)
        for column_tile in (
            slice(offset, offset + TILE_SIZE) for offset in range(start, len(strings), TILE_SIZE)
        ):
            bins = _compute_hamming_distances(
                meaning_codes[:, row_tile], meaning_codes[:, column_tile]
            ) * np.int32(shape[2])
            bins += (
                _compute_edit_distances(strings[row_tile], strings[column_tile])
                if uses_edit_distance
                else _compute_hamming_distances(message_codes[:, row_tile], message_codes[:, column_tile])
            )
            if shape[0] > 1:
                bins += (lengths[row_tile, None] + lengths[column_tile] - 2 * lengths[0]) * np.int32(
                    shape[1] * shape[2]
                )
            has_duplicates = multiplicities[row_tile].max() * multiplicities[column_tile].max() > 1
            weights = (
                np.outer(multiplicities[row_tile], multiplicities[column_tile].astype(float)).ravel()
                if has_duplicates
                else None
            )
            counts += np.bincount(bins.ravel(), weights, len(counts)) / (2 if column_tile == row_tile else 1)
        return counts

    counts = np.zeros(shape)
    for starts in batched(range(0, len(strings), TILE_SIZE), 16, strict=False):
        for tile_counts in parallel_map(
            count_pairs,
            {f"rows from {start}": start for start in starts},
            workers,
            "Pairs",
            threads=True,
            local=True,
        ):
            counts += tile_counts.reshape(shape)
    length_sums, meaning_distances, message_distances = np.nonzero(counts)
    _, levels = np.unique(message_distances / (length_sums + 2 * lengths[0]).clip(1), return_inverse=True)
    joint_counts = np.zeros((shape[1], levels.max() + 1))
    np.add.at(
        joint_counts, (meaning_distances, levels), counts[length_sums, meaning_distances, message_distances]
    )
    joint_counts[0, 0] -= len(meanings) / 2  # no row is paired with itself
    return compute_spearman(joint_counts)


def _compute_normalized_edit_distances(messages: IntArray) -> NDArray[Any]:
    from scipy.spatial.distance import squareform

    strings = _to_strings(messages)
    lengths = (messages != PAD).sum(1)
    distances = _compute_edit_distances(strings, strings) / (lengths[:, None] + lengths).clip(1)
    return squareform(distances, checks=False)  # type: ignore[no-any-return]


def _correlate_by_ranks(meanings: Any, messages: Any, distances: tuple[str, str]) -> float:
    from scipy.spatial.distance import pdist

    def rank_distances(points: Any, distance: str) -> Any:
        pair_distances = (
            _compute_normalized_edit_distances(points) if distance == "edit" else pdist(points, distance)
        )
        if np.isnan(pair_distances).any():
            raise InputError("the cosine distance is undefined for a zero vector; use the euclidean distance")
        _, level_indices, counts = np.unique(pair_distances, return_inverse=True, return_counts=True)
        return _compute_centered_ranks(counts)[level_indices]

    meaning_ranks, message_ranks = map(rank_distances, (meanings, messages), distances, strict=True)
    normalizer = np.sqrt((meaning_ranks @ meaning_ranks) * (message_ranks @ message_ranks))
    return float(meaning_ranks @ message_ranks / normalizer) if normalizer else float("nan")


def topographic_similarity(
    meanings: Any,
    messages: Any,
    meaning_distance: str | None = None,
    message_distance: str | None = None,
    *,
    message_type: str = "auto",
    situation_type: SituationType = "auto",
    seed: int = 0,
    workers: int | None = None,
) -> float:
    """Compute Spearman's correlation between meaning and message distances, over all pairs of rows.

    With `hamming` and `edit` distances, the result is exact at any size. With `euclidean`, `cosine` or
    `jaccard`, a log of over 5,000 rows is sampled.

    Args:
        meanings: One vector or record per row, as an array, a tensor or a list. At least 3 are required.
        messages: The message of each meaning.
        meaning_distance: `hamming`, `euclidean`, `cosine` or `jaccard`. The default is `hamming` for
            discrete meanings, and otherwise `euclidean`.
        message_distance: One of those, or `edit`: the edit distance over the mean length, as in EGG. The
            default is `edit` for symbols, and `euclidean` for vectors.
        message_type: `characters`, `tokens` or `vector`. `auto` detects it from the whole column.
        situation_type: `categories` or `numbers`, or a mapping from attribute names to those. `auto`
            detects the type of each attribute.
        seed: The random seed of the sample.
        workers: The number of threads, or None for one per core.

    Returns:
        A value from -1 to 1, or NaN if all meaning distances or all message distances are equal.

    Raises:
        InputError: If the inputs differ in length, or a distance is unknown.
    """
    log = read_typed_log(meanings, messages, message_type, situation_type)
    return measure_topographic_similarity(log, meaning_distance, message_distance, seed=seed, workers=workers)


def measure_topographic_similarity(
    log: TypedLog,
    meaning_distance: str | None = None,
    message_distance: str | None = None,
    *,
    seed: int,
    workers: int | None,
) -> float:
    meanings, messages, situation_encoder, message_format = log
    # An explicit distance applies to the raw array. With the default, categories are one-hot encoded.
    is_default_distance = meaning_distance is None
    meaning_distance = meaning_distance or ("hamming" if situation_encoder.is_discrete else "euclidean")
    message_distance = message_distance or ("euclidean" if message_format.type == "vector" else "edit")
    for distance, valid_distances in (
        (meaning_distance, ("hamming", *_CONTINUOUS_DISTANCES)),
        (message_distance, ("edit", "hamming", *_CONTINUOUS_DISTANCES)),
    ):
        if distance not in valid_distances:
            raise create_unknown_name_error("distance", distance, valid_distances)
    encoded_messages: Any = (
        to_vectors(messages)
        if message_distance in _CONTINUOUS_DISTANCES
        else to_sequences(messages, message_format).codes
    )
    if meaning_distance == "hamming" and message_distance not in _CONTINUOUS_DISTANCES:
        return _correlate_by_histogram(
            situation_encoder.compute_codes(meanings, binned=False),
            encoded_messages,
            message_distance == "edit",
            workers,
        )
    sample = np.sort(np.random.default_rng(seed).permutation(len(messages))[:MAX_CONTINUOUS_ROWS])
    points: Any = take_cells(meanings, sample)
    if meaning_distance == "hamming":
        points = situation_encoder.compute_codes(points, binned=False)
    elif isinstance(meanings, list) or (is_default_distance and situation_encoder.has_categories):
        points = situation_encoder.compute_features(points, orders_categories=not is_default_distance)
    return _correlate_by_ranks(
        points.reshape(len(sample), -1), encoded_messages[sample], (meaning_distance, message_distance)
    )
