"""The `Edit` type, and the interface that each edit operator implements."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

from groundling.data.serialization import serializable
from groundling.follow.state.views import CellSymbols, StateView

LineChanges = dict[int, CellSymbols]


@serializable("follow.edit", {"operator": "verb", "form": "form", "values": "values"}, intern=True)
class Edit(NamedTuple):
    """An operation on selected sites. `values` fill the placeholders in `form`; words can refer to them."""

    operator: str
    form: str
    values: tuple[str, ...] = ()


class EditCandidate(NamedTuple):
    """An edit that may explain a diff, given a selection between `required_mask` and `allowed_mask`."""

    edit: Edit
    required_mask: int
    allowed_mask: int


class ViewDiff:
    """The lines that differ between two views with the same `fixed_structure`."""

    def __init__(self, before: StateView, after: StateView) -> None:
        self.view = before
        pairs = enumerate(zip(before.lines, after.lines, strict=True))
        self.changed_lines: LineChanges = {
            line_index: new.cells for line_index, (old, new) in pairs if old.cells != new.cells
        }
        self.changed_lines_mask = sum(before.line_masks[line_index] for line_index in self.changed_lines)
        self.length_delta = sum(
            len(cells) - len(before.lines[line_index].cells)
            for line_index, cells in self.changed_lines.items()
        )

    @cached_property
    def replacements(self) -> dict[int, str]:
        """The new symbol at each changed site; empty if any line changes length."""
        replacements: dict[int, str] = {}
        for line_index, cells in self.changed_lines.items():
            old_cells, start = self.view.lines[line_index].cells, self.view.line_starts[line_index]
            if len(old_cells) != len(cells):
                return {}
            replacements |= {start + i: cell for i, cell in enumerate(cells) if cell != old_cells[i]}
        return replacements

    @cached_property
    def changed_mask(self) -> int:
        return sum(1 << site for site in self.replacements)

    @cached_property
    def is_permutation(self) -> bool:
        """Whether the new cells are a permutation of the old cells."""
        old_cells = [cell for line_index in self.changed_lines for cell in self.view.lines[line_index].cells]
        return sorted(old_cells) == sorted(cell for cells in self.changed_lines.values() for cell in cells)


class EditOperator(Protocol):
    """The interface that every other module of this package implements."""

    def get_active_sites(self, edit: Edit, view: StateView, selected: int) -> int:
        """Return the subset of `selected` on which `edit` has an effect."""

    def apply_edit(self, edit: Edit, view: StateView, sites: int) -> LineChanges:
        """Return the new cells of each line that `edit` affects when applied at the active `sites`."""

    def could_explain(self, edit: Edit, sites: int, diff: ViewDiff) -> bool:
        """A fast necessary condition for `apply_edit` at `sites` to produce `diff`."""

    def propose_edits(self, diff: ViewDiff) -> Iterator[EditCandidate]:
        """Yield this operator's edits that might produce `diff`. The caller verifies them."""

    def describe_edit(self, edit: Edit) -> str:
        """Return an English template with `@` for the selection and `{}` for each value."""

    def get_tags(self, edit: Edit) -> list[str]:
        """Return the parts of `edit.form` that a word can refer to, such as a direction."""


def overwrite_sites(view: StateView, replacements: dict[int, str]) -> LineChanges:
    """Return the lines that result from writing each symbol of `replacements` at its site."""
    lines: dict[int, list[str]] = {}
    for site, symbol in replacements.items():
        line_index, index = view.site_coordinates[site]
        if line_index not in lines:
            lines[line_index] = list(view.lines[line_index].cells)
        lines[line_index][index] = symbol
    return {line_index: tuple(cells) for line_index, cells in lines.items()}
