"""Edits that remove the selected cells and insert them at another position or in another line."""

from collections.abc import Iterator

from groundling.follow.rules.edits import rewrite
from groundling.follow.rules.edits.base import Edit, EditCandidate, LineChanges, ViewDiff
from groundling.follow.state.values import FIRST, LAST, resolve_position, to_position
from groundling.follow.state.views import CellSymbols, StateView, iter_sites

_WITHIN_LINE_FORM = "position _"
_ONTO_SYMBOL_FORM = "the end of the line that ends in _"
_RELATIVE_LINE_OFFSETS = {"the next line": 1, "the previous line": -1}


def get_active_sites(edit: Edit, view: StateView, selected: int) -> int:
    selected &= view.occupied_mask & view.resizable_mask
    if edit.form == _WITHIN_LINE_FORM or not selected:
        return selected
    target_line = _find_target_line(edit, view, selected)
    return 0 if target_line is None else selected & ~view.line_masks[target_line]


def _find_target_line(edit: Edit, view: StateView, sites: int) -> int | None:
    """Return the index of the line to which `edit` moves `sites`, or None if there is no such line."""
    if edit.values:
        if edit.form == _ONTO_SYMBOL_FORM:
            target_mask = view.get_masks("symbol").get(edit.values[0], 0) & ~view.successor_mask
        else:
            target_mask = view.get_masks("line").get(edit.values[0], 0)
        target_mask &= view.resizable_mask
        return view.site_coordinates[next(iter_sites(target_mask))][0] if target_mask else None
    source_line = view.site_coordinates[next(iter_sites(sites))][0]
    target_line = source_line + _RELATIVE_LINE_OFFSETS[edit.form.partition(" of ")[2]]
    return (
        target_line
        if 0 <= target_line < len(view.lines) and view.line_masks[target_line] & view.resizable_mask
        else None
    )


def apply_edit(edit: Edit, view: StateView, sites: int) -> LineChanges:
    changes = rewrite.apply_edit(rewrite.DELETE, view, sites)
    if edit.form == _WITHIN_LINE_FORM:
        for line_index, remaining_cells in changes.items():
            index = resolve_position(edit.values[0], len(remaining_cells) + 1)
            moved_cells = _get_site_symbols(view, sites & view.line_masks[line_index])
            original_cells = view.lines[line_index].cells
            changes[line_index] = (
                original_cells
                if index is None
                else remaining_cells[:index] + moved_cells + remaining_cells[index:]
            )
    elif (target_line := _find_target_line(edit, view, sites)) is not None:
        cells, moved_cells = view.lines[target_line].cells, _get_site_symbols(view, sites)
        changes[target_line] = cells + moved_cells if edit.form.startswith("the end") else moved_cells + cells
    return changes


def _get_site_symbols(view: StateView, sites: int) -> CellSymbols:
    return tuple(view.symbols[site] for site in iter_sites(sites))


def could_explain(edit: Edit, sites: int, diff: ViewDiff) -> bool:
    return diff.is_permutation


def propose_edits(diff: ViewDiff) -> Iterator[EditCandidate]:
    if diff.is_permutation:
        yield from _propose_within_lines(diff) if diff.replacements else _propose_between_lines(diff)


def _propose_within_lines(diff: ViewDiff) -> Iterator[EditCandidate]:
    view = diff.view
    first_site, last_site = min(diff.replacements), max(diff.replacements)
    line_index = view.site_coordinates[first_site][0]
    cells = diff.changed_lines[line_index]
    moves = []
    for position, symbol in ((FIRST, cells[0]), (LAST, cells[-1])):
        moves.append((position, view.get_masks("symbol").get(symbol, 0) & diff.changed_mask))
    if len(diff.changed_lines) == 1:
        for source, destination in ((first_site, last_site), (last_site, first_site)):
            index = view.site_coordinates[destination][1]
            moves += [(to_position(offset), 1 << source) for offset in (index + 1, index - len(cells))]
    for position, required_mask in dict.fromkeys(moves):
        edit = Edit("move", _WITHIN_LINE_FORM, (position,))
        if required_mask:
            yield EditCandidate(
                edit, required_mask, view.get_masks("symbol")[view.symbols[required_mask.bit_length() - 1]]
            )


def _propose_between_lines(diff: ViewDiff) -> Iterator[EditCandidate]:
    view = diff.view
    longer_lines = [
        line_index
        for line_index, cells in diff.changed_lines.items()
        if len(cells) > len(view.lines[line_index].cells)
    ]
    if len(longer_lines) != 1:
        return
    target_line = longer_lines[0]
    source_lines = {
        line_index: cells for line_index, cells in diff.changed_lines.items() if line_index != target_line
    }
    edits = [
        Edit("move", _ONTO_SYMBOL_FORM, (last_cell,)) for last_cell in view.lines[target_line].cells[-1:]
    ]
    for end in ("the end", "the start"):
        edits += [Edit("move", f"{end} of {line}") for line in _RELATIVE_LINE_OFFSETS]
        labels = view.lines[target_line].labels[0][:2]
        edits += [Edit("move", f"{end} of line _", (label,)) for label in labels]
    for required_mask in rewrite.find_alignments(rewrite.DELETE, view, source_lines):
        for edit in edits:
            if apply_edit(edit, view, required_mask) == diff.changed_lines:
                yield EditCandidate(
                    edit, required_mask, required_mask | view.line_masks[target_line] | ~view.occupied_mask
                )


def describe_edit(edit: Edit) -> str:
    return "move @ to " + edit.form.replace("_", "{}")


def get_tags(edit: Edit) -> list[str]:
    return edit.form.split(" of ")
