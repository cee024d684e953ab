"""Local edits: delete, insert, replace, duplicate, and swap with the next cell.

A form such as `ab>b_a` gives a window of one or two cells and its replacement, with `_` for each of the
edit's values. Windows match from left to right, without overlap.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from groundling.follow.rules.edits.base import Edit, EditCandidate, LineChanges, ViewDiff
from groundling.follow.state.views import CellSymbols, StateView, iter_sites

DELETE = Edit("rewrite", "a>")
MAX_MIXED_LENGTH = 4  # a longer replacement is a pure insertion, or contains no copy of the window
MAX_REPLACEMENT_LENGTH = 40


@lru_cache(maxsize=1 << 14)
def _parse_form(edit: Edit) -> tuple[int, tuple[int | str, ...]]:
    """Return the window's width and the replacement, whose tokens are symbols or window indices."""
    window, replacement = edit.form.split(">")
    values = iter(edit.values)
    return len(window), tuple(next(values) if token == "_" else window.index(token) for token in replacement)


def _expand_replacement(replacement: tuple[int | str, ...], window: CellSymbols) -> CellSymbols:
    if not window:
        return tuple(token for token in replacement if isinstance(token, str))
    return tuple(token if isinstance(token, str) else window[token] for token in replacement)


def _get_changeable_sites(edit: Edit, view: StateView) -> int:
    """Return the sites at which applying `edit` would change the window."""
    width, replacement = _parse_form(edit)
    if len(replacement) != width:
        if width == 2:
            return view.successor_mask
        is_insertion = 0 in replacement and edit.values
        return view.resizable_mask if is_insertion else view.resizable_mask & view.occupied_mask
    symbol_masks = view.get_masks("symbol")
    unchanged_mask = -1
    for index, token in enumerate(replacement):
        if isinstance(token, str):
            unchanged_mask &= symbol_masks.get(token, 0) >> index
        elif token != index:
            unchanged_mask &= sum(sites & sites >> 1 for sites in symbol_masks.values())
    return (view.successor_mask if width == 2 else view.occupied_mask) & ~unchanged_mask


def get_active_sites(edit: Edit, view: StateView, selected: int) -> int:
    if edit.form[1] == "b":
        selected &= view.successor_mask
        for site in iter_sites(selected & selected >> 1):
            if selected >> site & 1:
                selected &= ~(2 << site)
    return selected & _get_changeable_sites(edit, view)


def apply_edit(edit: Edit, view: StateView, sites: int) -> LineChanges:
    width, replacement = _parse_form(edit)
    changes = {}
    for line_index, indices in view.group_sites_by_line(sites).items():
        cells = view.lines[line_index].cells
        copied_until = 0
        new_cells: list[str] = []
        for index in indices:
            new_cells += cells[copied_until:index] + _expand_replacement(
                replacement, cells[index : index + width]
            )
            copied_until = index + width
        changes[line_index] = (*new_cells, *cells[copied_until:])
    return changes


def could_explain(edit: Edit, sites: int, diff: ViewDiff) -> bool:
    width, replacement = _parse_form(edit)
    if len(replacement) == width:
        return sites == diff.changed_mask if width == 1 else not diff.changed_mask & ~(sites | sites << 1)
    return (
        not sites & ~diff.changed_lines_mask
        and sites.bit_count() * (len(replacement) - width) == diff.length_delta
    )


def propose_edits(diff: ViewDiff) -> Iterator[EditCandidate]:
    view = diff.view
    line_pairs = [(view.lines[line_index].cells, cells) for line_index, cells in diff.changed_lines.items()]
    for edit in _propose_at_first_difference(*max(line_pairs, key=lambda pair: bool(pair[0]))):
        for required_mask in find_alignments(edit, view, diff.changed_lines):
            second_cell_mask = required_mask << 1 if edit.form[1] == "b" else 0
            yield EditCandidate(
                edit, required_mask, required_mask | second_cell_mask | ~_get_changeable_sites(edit, view)
            )


def find_alignments(edit: Edit, view: StateView, lines: LineChanges) -> list[int]:
    """Return the leftmost and rightmost masks of sites at which `edit` produces `lines`, if any."""
    alignments = []
    for prefer_leftmost in (True, False):
        sites = 0
        for line_index, cells in lines.items():
            line_sites = _align_line(edit, view.lines[line_index].cells, cells, prefer_leftmost)
            if line_sites is None:
                return []
            sites |= line_sites << view.line_starts[line_index]
        alignments.append(sites)
    return list(dict.fromkeys(alignments))


@lru_cache(maxsize=1 << 12)
def _align_line(edit: Edit, old: CellSymbols, new: CellSymbols, prefer_leftmost: bool) -> int | None:
    """Return a mask of the indices at which `edit` turns `old` into `new`, found depth first, or None."""
    width, replacement = _parse_form(edit)
    if not old:
        return 1 if width == 1 and 0 in replacement and _expand_replacement(replacement, ()) == new else None
    delta_per_edit = len(replacement) - width
    length_delta = len(new) - len(old)
    if (
        (length_delta % delta_per_edit or length_delta * delta_per_edit <= 0)
        if delta_per_edit
        else length_delta
    ):
        return None
    stack = [(0, 0, 0)]
    visited: set[tuple[int, int]] = set()
    while stack and len(visited) < 20 * len(old):  # bounds the search, which is quadratic on repetitive lines
        old_index, new_index, sites = stack.pop()
        if (old_index, new_index) in visited or abs(new_index - old_index) > abs(length_delta):
            continue
        visited.add((old_index, new_index))
        if old_index == len(old):
            if new_index == len(new):
                return sites
            continue
        successors = (
            [(old_index + 1, new_index + 1, sites)]
            if new_index < len(new) and old[old_index] == new[new_index]
            else []
        )
        window = old[old_index : old_index + width]
        if (
            len(window) == width
            and window
            != _expand_replacement(replacement, window)
            == new[new_index : new_index + len(replacement)]
        ):
            successors.append((old_index + width, new_index + len(replacement), sites | 1 << old_index))
        stack += successors if prefer_leftmost else successors[::-1]
    return None


@lru_cache(maxsize=1 << 12)
def _propose_at_first_difference(old: CellSymbols, new: CellSymbols) -> list[Edit]:
    if not old:
        placeholders = "_" * len(new)
        forms = (f"a>a{placeholders}", f"a>{placeholders}a") if len(new) <= MAX_REPLACEMENT_LENGTH else ()
        return [Edit("rewrite", form, new) for form in forms]
    min_length = min(len(old), len(new))
    length_delta = len(new) - len(old)
    prefix_length = next((i for i in range(min_length) if old[i] != new[i]), min_length)
    # Inside a run of equal cells, the change may have happened at the start of the run.
    suffix_length = next((i for i in range(min_length) if old[-1 - i] != new[-1 - i]), min_length)
    earliest_start = min(prefix_length, min_length - suffix_length)
    edits: dict[Edit, None] = {}
    for start, width in product(
        sorted({earliest_start, prefix_length - 2, prefix_length - 1, prefix_length}), (1, 2)
    ):
        if start < 0 or start + width > len(old):
            continue
        window = old[start : start + width]
        for length in sorted({*range(MAX_MIXED_LENGTH + 1), max(width + length_delta, 0)}):
            output = new[start : start + length]
            delta_per_edit = length - width
            is_length_consistent = (
                length_delta * delta_per_edit > 0 and length_delta % delta_per_edit == 0
                if delta_per_edit
                else length_delta == 0
            )
            if is_length_consistent and len(output) == length <= MAX_REPLACEMENT_LENGTH and output != window:
                edits |= dict.fromkeys(_enumerate_rewrites(window, output))
    return list(edits)


def _enumerate_rewrites(window: CellSymbols, output: CellSymbols) -> Iterator[Edit]:
    """Yield the edits that express `output` as literal values and copies of the cells in `window`."""
    window_pattern = "ab"[: len(window)]
    placeholders = "_" * (len(output) - len(window))
    forms = [
        "_" * len(output),
        window_pattern + placeholders,
        placeholders + window_pattern,
        window_pattern * 2,
    ]
    if len(window) == 2:
        forms += ["a", "b", "ba", "a_", "_b"]
    else:
        forms.append("_a_")
    for form in dict.fromkeys(forms):
        pairs = list(zip(form, output, strict=False))
        if len(form) == len(output) and all(
            token == "_" or window[window_pattern.index(token)] == cell for token, cell in pairs
        ):
            yield Edit(
                "rewrite", f"{window_pattern}>{form}", tuple(cell for token, cell in pairs if token == "_")
            )


def describe_edit(edit: Edit) -> str:
    window, replacement = edit.form.split(">")
    target = "@" if window == "a" else "@ and the next cell"
    placeholders = " ".join(["{}"] * len(edit.values))
    if not replacement:
        return f"delete {target}"
    if replacement == window * 2:
        return f"repeat {target}"
    if replacement == "ba":
        return "swap @ with the next cell"
    if edit.values and window in (replacement.lstrip("_"), replacement.rstrip("_")):
        return f"insert {placeholders} {'before' if replacement[0] == '_' else 'after'} {target}"
    phrases = {"a": "itself" if window == "a" else "the first", "b": "the second", "_": "{}"}
    return f"replace {target} with {' '.join(phrases[token] for token in replacement)}"


def get_tags(edit: Edit) -> list[str]:
    window, replacement = edit.form.split(">")
    pattern = re.sub("_+", "_", replacement.replace(window, "@"))
    return [pattern] if window == "a" else [pattern, "pair"]
