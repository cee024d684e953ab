"""Edits that move objects across a grid. The edit's value is the background symbol.

There are three modes. `step` moves one cell, onto background. `slide` moves until the next cell is not
background. `push` moves one cell and overwrites its contents.
"""

from collections.abc import Iterator

from groundling.follow.rules.edits.base import Edit, EditCandidate, LineChanges, ViewDiff, overwrite_sites
from groundling.follow.state.views import DIRECTIONS, StateView, iter_sites

_DESCRIPTION_TEMPLATES = {
    "step": "step @ {direction}, onto {{}}",
    "slide": "slide @ {direction}, over {{}}",
    "push": "push @ {direction}, leaving {{}}",
}


def get_active_sites(edit: Edit, view: StateView, selected: int) -> int:
    mode, direction = edit.form.split()
    background_mask = view.get_masks("symbol").get(edit.values[0], 0)
    object_mask = selected & view.occupied_mask & view.resizable_mask & ~background_mask
    if mode == "push":
        return object_mask & view.get_adjacent_mask(view.occupied_mask, direction)
    moving_mask = 0
    while (
        expanded_mask := object_mask & view.get_adjacent_mask(background_mask | moving_mask, direction)
    ) != moving_mask:
        moving_mask = expanded_mask  # an object can enter a cell that another object vacates
    return moving_mask


def apply_edit(edit: Edit, view: StateView, sites: int) -> LineChanges:
    mode, direction = edit.form.split()
    background = edit.values[0]
    replacements: dict[int, str] = {}
    for start in sorted(iter_sites(sites), reverse=direction in ("right", "down")):
        site = start
        while (next_site := view.get_neighbor(site, direction)) is not None:
            if mode != "push" and replacements.get(next_site, view.symbols[next_site]) != background:
                break
            site = next_site
            if mode != "slide":
                break
        replacements[start] = background
        replacements[site] = view.symbols[start]
    return overwrite_sites(view, replacements)


def could_explain(edit: Edit, sites: int, diff: ViewDiff) -> bool:
    return diff.is_permutation or (edit.form.startswith("push") and bool(diff.replacements))


def propose_edits(diff: ViewDiff) -> Iterator[EditCandidate]:
    view, replacements = diff.view, diff.replacements
    if len(replacements) < 2 or diff.changed_mask & ~view.resizable_mask:
        return
    for direction in DIRECTIONS:
        # No object moves into the rearmost changed site, so its new symbol is the background.
        rear_site = min(replacements) if direction in ("right", "down") else max(replacements)
        background = replacements[rear_site]
        vacated_mask = sum(1 << site for site, symbol in replacements.items() if symbol == background)
        for mode in _DESCRIPTION_TEMPLATES if diff.is_permutation else ("push",):
            edit = Edit("travel", f"{mode} {direction}", (background,))
            movable_mask = get_active_sites(edit, view, view.full_mask)
            if not vacated_mask & ~movable_mask and _has_destination(diff, edit, rear_site):
                yield EditCandidate(edit, vacated_mask, -1)


def _has_destination(diff: ViewDiff, edit: Edit, site: int) -> bool:
    """Return whether `diff` writes an object at any site from `site` onward in the edit's direction."""
    next_site: int | None = site
    while next_site is not None and diff.replacements.get(next_site, edit.values[0]) == edit.values[0]:
        next_site = diff.view.get_neighbor(next_site, edit.form.split()[1])
    return next_site is not None


def describe_edit(edit: Edit) -> str:
    mode, direction = edit.form.split()
    return _DESCRIPTION_TEMPLATES[mode].format(direction=direction)


def get_tags(edit: Edit) -> list[str]:
    return edit.form.split()
