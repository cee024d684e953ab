"""Splitting samples into the folds of a cross-validation."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from groundling.data.array_types import BoolArray
from groundling.errors import InputError


def check_fold_count(folds: int, sample_count: int, sample_name: str) -> None:
    if not 2 <= folds <= sample_count:
        raise InputError(
            f"folds must be between 2 and the number of {sample_name} ({sample_count}), got {folds}"
        )


def split_folds(
    sample_count: int, folds: int, seed: int, sample_name: str, strata: Sequence[Any] | None = None
) -> list[BoolArray]:
    """Assign samples at random to folds whose sizes differ by at most one.

    Args:
        sample_count: The number of samples.
        folds: The number of folds.
        seed: Fixes the assignment.
        sample_name: What the samples are, in the plural, for the error message.
        strata: A sortable label for each sample. Each label is then spread evenly over the folds.

    Returns:
        For each fold, the mask of its test samples.
    """
    check_fold_count(folds, sample_count, sample_name)
    order = np.random.default_rng(seed).permutation(sample_count).tolist()
    if strata is not None:
        order.sort(key=strata.__getitem__)
    fold_indices = np.argsort(order) % folds
    return [fold_indices == fold for fold in range(folds)]


def partition[Item](items: Sequence[Item], is_test: BoolArray) -> tuple[list[Item], list[Item]]:
    """Return the training items and the test items, each in the order of `items`."""
    return [*compress(items, ~is_test)], [*compress(items, is_test)]


def format_title(job: object, folds: int) -> str:
    return f"{type(job).__name__}: {folds}-fold cross-validation"
