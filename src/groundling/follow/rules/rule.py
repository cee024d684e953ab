"""Rules: a selection of sites at one level of a state, and an edit to apply there."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from groundling.data.serialization import serializable
from groundling.follow.rules.edits import EDIT_OPERATORS, Edit, LineChanges
from groundling.follow.state.values import EMPTY, format_value, is_container
from groundling.follow.state.views import SiteMasks, StateView, ViewCache, ViewLevel


class MaskProvider(Protocol):
    """The part of the `StateView` interface that `Selection.match_sites` uses."""

    full_mask: int

    def get_masks(self, attribute: str) -> SiteMasks: ...


@serializable(
    "follow.atom",
    {"attribute": "attribute", "values": "values", "negated": "negated", "is_class": "is_class"},
    intern=True,
)
class Atom(NamedTuple):
    """A predicate on sites: `attribute` has one of `values` or, if `negated`, none of them."""

    attribute: str
    values: tuple[str, ...]
    negated: bool = False
    is_class: bool = False  # whether `values` is a learned symbol class, such as the vowels

    def match_sites(self, view: MaskProvider) -> int:
        masks = view.get_masks(self.attribute)
        sites = 0
        for value in self.values:
            sites |= masks.get(value, 0)
        return view.full_mask & ~sites if self.negated else sites


@serializable("follow.selection", {"atoms": "atoms", "quantifier": "pick"}, intern=True)
class Selection(NamedTuple):
    """A conjunction of `atoms`, with a `quantifier` over the sites that match it."""

    atoms: tuple[Atom, ...] = ()
    quantifier: str = "every"  # "every", "first" or "last"

    def match_sites(self, view: MaskProvider) -> int:
        sites = view.full_mask
        for atom in self.atoms:
            sites &= atom.match_sites(view)
        return apply_quantifier(sites, self.quantifier)


def apply_quantifier(sites: int, quantifier: str) -> int:
    if quantifier == "every" or not sites:
        return sites
    return sites & -sites if quantifier == "first" else 1 << sites.bit_length() - 1


@serializable("follow.rule", {"level": "level", "edit": "edit", "selection": "selection"}, intern=True)
class Rule(NamedTuple):
    level: ViewLevel
    edit: Edit
    selection: Selection

    def compute_changes(self, view: StateView) -> LineChanges:
        selected = self.selection.match_sites(view)
        active_sites = EDIT_OPERATORS[self.edit.operator].get_active_sites(self.edit, view, selected)
        return compute_line_changes(self.edit, view, active_sites)

    def compute_next_state(self, views: ViewCache) -> Any:
        view = views[self.level]
        return view.rebuild_state(self.compute_changes(view))

    def iter_slots(self) -> Iterator[tuple[str, ...]]:
        """Yield the replaceable values: each value of the edit, then the values of each non-class atom."""
        yield from ((value,) for value in self.edit.values)
        yield from (atom.values for atom in self.selection.atoms if not atom.is_class)

    def fill_slots(self, slots: Sequence[tuple[str, ...]]) -> Rule:
        """Return this rule with its values replaced by `slots`, in the order of `iter_slots`."""
        remaining_slots = iter(slots)
        edit = Edit(
            self.edit.operator, self.edit.form, tuple(next(remaining_slots)[0] for _ in self.edit.values)
        )
        atoms = (
            atom if atom.is_class else Atom(atom.attribute, next(remaining_slots), atom.negated)
            for atom in self.selection.atoms
        )
        return Rule(self.level, edit, Selection(tuple(sorted(atoms)), self.selection.quantifier))

    def __str__(self) -> str:
        if self == IDENTITY_RULE:
            return "change nothing"
        prefix, suffix = EDIT_OPERATORS[self.edit.operator].describe_edit(self.edit).split("@")
        values = [format_value(value) for value in self.edit.values]
        prefix_value_count = prefix.count("{}")
        return (
            prefix.format(*values[:prefix_value_count])
            + self._describe_target()
            + suffix.format(*values[prefix_value_count:])
        )

    def _describe_target(self) -> str:
        depth, unit = self.level
        atoms, quantifier = self.selection
        noun = "state" if depth == 0 else {"items": "cell", "letters": "letter", "words": "word"}[unit]
        target = (
            f"the {noun}" if depth == 0 else f"{'' if quantifier == 'every' else 'the '}{quantifier} {noun}"
        )
        if depth == 1 and unit == "items":
            target = target.replace("cell", "item")
        return f"{target} [{' and '.join(map(_describe_atom, atoms))}]" if atoms else target


IDENTITY_RULE = Rule(ViewLevel(0), Edit("rewrite", "a>a"), Selection((Atom("symbol", (EMPTY,)),)))

_ATTRIBUTE_PHRASES = {
    "symbol": "it is",
    "holds": "it holds",
    "rank": "its number is",
    "left": "the one before is",
    "right": "the one after is",
    "up": "the one in the previous line is",
    "down": "the one in the next line is",
}


def _describe_atom(atom: Atom) -> str:
    subject = _ATTRIBUTE_PHRASES.get(atom.attribute, f"{atom.attribute.replace('line+', 'outer line')} is")
    if atom.negated:
        subject = "it lacks" if atom.attribute == "holds" else f"{subject} not"
    values = [format_value(value) for value in atom.values]
    return f"{subject} {values[0] if len(values) == 1 else 'one of ' + ', '.join(values)}"


def compute_line_changes(edit: Edit, view: StateView, active_sites: int) -> LineChanges:
    """Apply `edit` at `active_sites`, and return the new cells of only those lines that change."""
    if not active_sites:
        return {}
    changes = EDIT_OPERATORS[edit.operator].apply_edit(edit, view, active_sites)
    return {
        line_index: cells for line_index, cells in changes.items() if cells != view.lines[line_index].cells
    }


def is_literal_edit(level: ViewLevel, edit: Edit) -> bool:
    """Return whether `edit` writes a whole state, list or record as a literal value."""
    rewrites_state = level.depth == 0 and edit.operator == "rewrite"
    return any(len(value) > 2 and (rewrites_state or is_container(value)) for value in edit.values)
