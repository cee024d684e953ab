"""Discovery of symbol classes: sets of symbols that edits treat identically, such as the vowels."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from groundling.follow.rules.induction import Transition
from groundling.follow.state.views import iter_sites

MAX_CLASSES = 4
MAX_SYMBOLS = 128
_RESTART_COUNT = 12

SymbolSplit = tuple[set[str], set[str]]


def find_symbol_split(transition: Transition) -> SymbolSplit | None:
    """Return the symbols that a one-cell rewrite changed and left unchanged, if the sets are disjoint."""
    operators = [
        (level, operator) for level, operator in transition.list_all_operators() if operator == "rewrite"
    ]
    for level, (edit, required_mask, allowed_mask) in transition.iter_edit_candidates(operators[-1:]):
        view = transition.before[level]
        if edit.form[1] == ">" and required_mask.bit_count() > 1:
            changed = {view.symbols[site] for site in iter_sites(required_mask)}
            unchanged = {view.symbols[site] for site in iter_sites(view.occupied_mask & ~allowed_mask)}
            if min(len(changed), len(unchanged)) > 1 and not changed & unchanged:
                return changed, unchanged
    return None


def find_symbol_classes(splits: Iterable[SymbolSplit]) -> tuple[tuple[str, ...], ...]:
    """Return the smaller side of each bipartition of the symbols that compresses `splits`.

    A bipartition is accepted if it saves more bits on `splits` than its own description length.
    """
    splits = list(splits)
    counts = Counter(symbol for split in splits for side in split for symbol in side)
    symbols = sorted(counts, key=lambda symbol: (-counts[symbol], symbol))[:MAX_SYMBOLS]
    # Shape (splits, symbols): 1 if changed, -1 if unchanged, 0 if absent.
    split_matrix = np.array(
        [
            [(symbol in changed) - (symbol in unchanged) for symbol in symbols]
            for changed, unchanged in splits
        ],
        float,
    )
    classes: list[tuple[str, ...]] = []
    while len(classes) < MAX_CLASSES and len(split_matrix) > 3:
        sizes = np.abs(split_matrix).sum(axis=1)
        initializations = split_matrix[np.argsort(-sizes, kind="stable")[:_RESTART_COUNT]]
        signs = max(
            (_refine_bipartition(split_matrix, initial_signs) for initial_signs in initializations),
            key=lambda candidate: _find_consistent_splits(split_matrix, candidate) @ sizes,
        )
        is_consistent = _find_consistent_splits(split_matrix, signs)
        saved_bits = (sizes[is_consistent] - 1).sum() + is_consistent.sum() * np.log2(
            max(is_consistent.mean(), 1e-9)
        )
        minority_mask = min(signs > 0, signs < 0, key=np.count_nonzero)
        if saved_bits < 2 * np.count_nonzero(signs) or minority_mask.sum() < 2:
            break
        classes.append(tuple(sorted(symbols[index] for index in np.flatnonzero(minority_mask))))
        split_matrix = split_matrix[~is_consistent]
    return tuple(classes)


def _find_consistent_splits(
    split_matrix: NDArray[np.float64], signs: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Return a mask of the rows of `split_matrix` that agree with `signs` or with `-signs`."""
    is_consistent: NDArray[np.bool_] = np.abs(split_matrix @ signs) == np.abs(split_matrix).sum(axis=1)
    return is_consistent


def _refine_bipartition(split_matrix: NDArray[np.float64], signs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Iteratively set each symbol's sign by a weighted vote of the splits consistent with `signs`."""
    for _ in range(10):
        overlap = split_matrix @ signs
        is_consistent = (np.abs(overlap) == np.abs(split_matrix) @ np.abs(signs)) & (np.abs(overlap) > 2)
        signs = np.sign((overlap * is_consistent) @ split_matrix)
    return signs
