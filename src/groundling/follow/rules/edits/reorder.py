"""Edits that permute the selected cells among their sites. A swap is the reversal of two cells."""

import json
from collections.abc import Callable, Iterator

from groundling.follow.rules.edits.base import Edit, EditCandidate, LineChanges, ViewDiff, overwrite_sites
from groundling.follow.state.values import is_container, is_number
from groundling.follow.state.views import StateView, iter_sites


def _get_sort_key(symbol: str) -> tuple[int, float, str]:
    if is_number(symbol):
        return 0, float(symbol), ""
    value = json.loads(symbol)
    return (2, len(value), symbol) if is_container(symbol) else (1, 0, str(value))


_PERMUTATIONS: dict[str, Callable[[list[str]], list[str]]] = {
    "reverse": lambda cells: cells[::-1],
    "sort upwards": lambda cells: sorted(cells, key=_get_sort_key),
    "sort downwards": lambda cells: sorted(cells, key=_get_sort_key, reverse=True),
    "rotate left": lambda cells: cells[1:] + cells[:1],
    "rotate right": lambda cells: cells[-1:] + cells[:-1],
}
_ACROSS_LINES_SUFFIX = " across lines"


def _group_sites(edit: Edit, view: StateView, sites: int) -> list[int]:
    """Split `sites` into the masks that are permuted independently, each of two or more cells."""
    scope_masks = [view.full_mask] if edit.form.endswith(_ACROSS_LINES_SUFFIX) else view.line_masks
    return [
        group
        for scope_mask in scope_masks
        if (group := sites & scope_mask & view.occupied_mask).bit_count() > 1
    ]


def get_active_sites(edit: Edit, view: StateView, selected: int) -> int:
    return sum(_group_sites(edit, view, selected))


def apply_edit(edit: Edit, view: StateView, sites: int) -> LineChanges:
    permute_cells = _PERMUTATIONS[edit.form.removesuffix(_ACROSS_LINES_SUFFIX)]
    replacements: dict[int, str] = {}
    for group in _group_sites(edit, view, sites):
        group_sites = list(iter_sites(group))
        replacements.update(
            zip(group_sites, permute_cells([view.symbols[site] for site in group_sites]), strict=True)
        )
    return overwrite_sites(view, replacements)


def could_explain(edit: Edit, sites: int, diff: ViewDiff) -> bool:
    return diff.is_permutation and not diff.changed_mask & ~sites


def propose_edits(diff: ViewDiff) -> Iterator[EditCandidate]:
    if not (diff.replacements and diff.is_permutation):
        return
    for suffix in ("", _ACROSS_LINES_SUFFIX) if len(diff.changed_lines) > 1 else ("",):
        for permutation_name in _PERMUTATIONS:
            edit = Edit("reorder", permutation_name + suffix)
            # Fixed points can be omitted from each of these permutations, so only changed sites are tested.
            if apply_edit(edit, diff.view, diff.changed_mask) == diff.changed_lines:
                yield EditCandidate(edit, diff.changed_mask, -1)


def describe_edit(edit: Edit) -> str:
    action, _, modifier = edit.form.partition(" ")
    return f"reverse the order of @ {modifier}".strip() if action == "reverse" else f"{action} @ {modifier}"


def get_tags(edit: Edit) -> list[str]:
    return edit.form.removesuffix(_ACROSS_LINES_SUFFIX).split()
