"""Rule induction: search for the rules that transform one state into another."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations
from typing import NamedTuple

from groundling.data.serialization import serializable
from groundling.follow.rules.edits import EDIT_OPERATORS, Edit, EditCandidate, ViewDiff
from groundling.follow.rules.rule import (
    Atom,
    Rule,
    Selection,
    apply_quantifier,
    compute_line_changes,
    is_literal_edit,
)
from groundling.follow.state.values import (
    EMPTY,
    FIRST,
    LAST,
    is_container,
    is_ordinal,
    is_position,
    to_symbol,
)
from groundling.follow.state.views import DIRECTIONS, StateView, ViewCache, ViewLevel, list_view_levels

MAX_ATOMS = 3
MAX_ATOM_VALUES = 6  # values in one atom, as in "columns 1, 3 and 5"
MAX_CANDIDATE_ATOMS = 24  # per search; the same limit applies separately to negated atoms
_STRUCTURAL_VALUES = {FIRST, LAST, "#-2", "#odd", "#even", "#largest", "#smallest", EMPTY}

EditForm = tuple[ViewLevel, str, str]
AtomType = tuple[str, bool, str]

# Always searched, because unlabeled transitions may not reveal that rules select by them.
BASIC_ATOM_TYPES = frozenset(
    [("symbol", False, "_")]
    + [(attribute, False, value) for attribute in ("position", "line") for value in ("_", FIRST, LAST)]
)


@lru_cache(maxsize=1 << 16)
def get_atom_type(atom: Atom) -> AtomType:
    """Return (attribute, negated, pattern), where the pattern has `_` for each non-structural value."""
    if (
        atom.is_class
        or atom.values == (FIRST, LAST)
        or (len(atom.values) == 1 and atom.values[0] in _STRUCTURAL_VALUES)
    ):
        return atom.attribute, atom.negated, " ".join(atom.values)
    placeholder = "#-" if atom.values[0].startswith("#-") else "_"
    return atom.attribute, atom.negated, placeholder * min(len(atom.values), 2)


@serializable(
    "follow.search_space", {"symbol_classes": "classes", "edit_forms": "forms", "atom_types": "kinds"}
)
@dataclass(frozen=True)
class SearchSpace:
    """The symbol classes, edit forms and atom types that an environment uses, which are searched first."""

    symbol_classes: tuple[tuple[str, ...], ...] = ()
    edit_forms: frozenset[EditForm] = frozenset()
    atom_types: frozenset[AtomType] = frozenset()

    @cached_property
    def operators(self) -> list[tuple[ViewLevel, str]]:
        return sorted({(level, operator) for level, operator, _ in self.edit_forms})

    @cached_property
    def attributes(self) -> frozenset[str]:
        return frozenset(attribute for attribute, _, _ in self.atom_types)


class Explanation(NamedTuple):
    """An edit, and every selection found with which it reproduces a transition."""

    level: ViewLevel
    edit: Edit
    selections: list[Selection]

    def iter_rules(self) -> Iterator[Rule]:
        return (Rule(self.level, self.edit, selection) for selection in self.selections)


class Transition:
    """A pair of states, with cached diffs and cached results of `matches_edit`."""

    def __init__(self, before: ViewCache, after: ViewCache) -> None:
        self.before = before
        self.after = after
        self._diff_cache: dict[ViewLevel, ViewDiff | None] = {}
        self._match_cache: dict[tuple[ViewLevel, Edit, int], bool] = {}

    def get_diff(self, level: ViewLevel) -> ViewDiff | None:
        """Return the diff at `level`, or None if the states differ outside that level's lines."""
        if level not in self._diff_cache:
            before, after = self.before[level], self.after[level]
            self._diff_cache[level] = (
                ViewDiff(before, after) if before.fixed_structure == after.fixed_structure else None
            )
        return self._diff_cache[level]

    @cached_property
    def is_unchanged(self) -> bool:
        before, after = self.before.state, self.after.state
        return bool(before == after) and to_symbol(before) == to_symbol(after)  # `==` equates 1 and True

    def matches_edit(self, level: ViewLevel, edit: Edit, active_sites: int) -> bool:
        """Return whether applying `edit` at `active_sites` gives exactly the state `after`."""
        if not active_sites:
            return self.is_unchanged
        diff = self.get_diff(level)
        if diff is None or not EDIT_OPERATORS[edit.operator].could_explain(edit, active_sites, diff):
            return False
        key = level, edit, active_sites
        if key not in self._match_cache:
            self._match_cache[key] = diff.changed_lines == compute_line_changes(edit, diff.view, active_sites)
        return self._match_cache[key]

    def matches_rule(self, rule: Rule) -> bool:
        view = self.before[rule.level]
        active_sites = EDIT_OPERATORS[rule.edit.operator].get_active_sites(
            rule.edit, view, rule.selection.match_sites(view)
        )
        return self.matches_edit(rule.level, rule.edit, active_sites)

    def iter_edit_candidates(
        self, operators: list[tuple[ViewLevel, str]]
    ) -> Iterator[tuple[ViewLevel, EditCandidate]]:
        for level, operator in operators:
            if (diff := self.get_diff(level)) and diff.changed_lines:
                yield from ((level, candidate) for candidate in EDIT_OPERATORS[operator].propose_edits(diff))

    def list_all_operators(self) -> list[tuple[ViewLevel, str]]:
        levels = sorted({*list_view_levels(self.before.state), *list_view_levels(self.after.state)})
        return [(level, operator) for level in levels for operator in EDIT_OPERATORS]


def find_explanations(
    transition: Transition, search_space: SearchSpace, is_exhaustive: bool = False
) -> list[Explanation]:
    """Return the explanations of `transition` within `search_space`.

    All rules are searched too if `is_exhaustive`, or if `search_space` gives only literal edits or none.
    """
    explanations = list(_search_explanations(transition, search_space, is_restricted=True))
    if is_exhaustive or all(is_literal_edit(level, edit) for level, edit, _ in explanations):
        explanations += _search_explanations(transition, search_space, is_restricted=False)
    selections_by_edit: dict[tuple[ViewLevel, Edit], dict[Selection, None]] = {}
    for level, edit, selections in explanations:
        selections_by_edit.setdefault((level, edit), {}).update(dict.fromkeys(selections))
    return [Explanation(*key, list(selections)) for key, selections in selections_by_edit.items()]


def _search_explanations(
    transition: Transition, search_space: SearchSpace, is_restricted: bool
) -> Iterator[Explanation]:
    """Yield explanations: within `search_space` if `is_restricted`, and otherwise among all rules."""
    atoms_by_level: dict[ViewLevel, list[tuple[Atom, int]]] = {}
    operators = search_space.operators if is_restricted else transition.list_all_operators()
    for level, candidate in transition.iter_edit_candidates(operators):
        if (
            is_restricted
            and (level, candidate.edit.operator, candidate.edit.form) not in search_space.edit_forms
        ):
            continue
        view = transition.before[level]
        if level not in atoms_by_level:
            atoms_by_level[level] = list(_enumerate_atoms(view, search_space, is_restricted))
        candidate_atoms = _filter_candidate_atoms(
            view, candidate, atoms_by_level[level], search_space, is_restricted
        )
        if selections := _search_selections(transition, view, candidate, candidate_atoms, is_restricted):
            yield Explanation(level, candidate.edit, selections)


def _enumerate_atoms(
    view: StateView, search_space: SearchSpace, is_restricted: bool
) -> Iterator[tuple[Atom, int]]:
    """Yield each atom to be searched in `view`, with the mask of the sites that it matches."""
    for attribute in view.attributes if view.level.depth else ():
        if is_restricted and attribute not in search_space.attributes:
            continue
        for value, sites in view.get_masks(attribute).items():
            positive, negated = _create_atom_pair(attribute, value)
            if not is_restricted or get_atom_type(positive) in search_space.atom_types:
                yield positive, sites
            if (
                get_atom_type(negated) in search_space.atom_types
                if is_restricted
                else value not in ("#odd", "#even")
            ):
                yield negated, view.full_mask & ~sites
        for symbol_class in search_space.symbol_classes if attribute in ("symbol", *DIRECTIONS) else ():
            for atom in (
                Atom(attribute, symbol_class, False, True),
                Atom(attribute, symbol_class, True, True),
            ):
                if not is_restricted or get_atom_type(atom) in search_space.atom_types:
                    yield atom, atom.match_sites(view)


@lru_cache(maxsize=1 << 16)
def _create_atom_pair(attribute: str, value: str) -> tuple[Atom, Atom]:
    return Atom(attribute, (value,)), Atom(attribute, (value,), negated=True)


def _filter_candidate_atoms(
    view: StateView,
    candidate: EditCandidate,
    atoms: list[tuple[Atom, int]],
    search_space: SearchSpace,
    is_restricted: bool,
) -> list[tuple[Atom, int, bool]]:
    """Return (atom, matched sites, is_weak) for the atoms that match all of `candidate.required_mask`.

    Negated values and value lists are weak. A selection contains at most one weak atom.
    """
    required_mask = candidate.required_mask
    forbidden_mask = view.full_mask & ~candidate.allowed_mask
    strong_atoms, weak_atoms = [], []
    for atom, sites in atoms:
        if required_mask & ~sites:
            continue
        if atom.is_class or not atom.negated:
            strong_atoms.append((atom, sites, False))
        elif forbidden_mask & ~sites:
            weak_atoms.append((atom, sites, True))
    if len(weak_atoms) > MAX_CANDIDATE_ATOMS:
        weak_atoms = sorted(weak_atoms, key=lambda entry: (entry[1] & forbidden_mask).bit_count())[
            :MAX_CANDIDATE_ATOMS
        ]
    value_list_atoms = (
        atom
        for atom in _enumerate_value_list_atoms(view, required_mask)
        if not is_restricted or get_atom_type(atom) in search_space.atom_types
    )
    return (
        strong_atoms[:MAX_CANDIDATE_ATOMS]
        + weak_atoms
        + [(atom, atom.match_sites(view), True) for atom in value_list_atoms]
    )


def _enumerate_value_list_atoms(view: StateView, required_mask: int) -> Iterator[Atom]:
    """Yield atoms that list the symbols, positions or lines of the sites in `required_mask`."""
    for attribute in ("symbol", "position", "line") if required_mask & required_mask - 1 else ():
        masks = view.get_masks(attribute)
        values = sorted(
            value
            for value, mask in masks.items()
            if mask & required_mask and (is_ordinal(value) or not is_position(value))
        )
        if 1 < len(values) <= MAX_ATOM_VALUES and not any(map(is_container, values)):
            yield Atom(attribute, tuple(values))
            if len(values) == 2 and not required_mask & ~(masks.get(FIRST, 0) | masks.get(LAST, 0)):
                yield Atom(attribute, (FIRST, LAST))


def _search_selections(
    transition: Transition,
    view: StateView,
    candidate: EditCandidate,
    candidate_atoms: list[tuple[Atom, int, bool]],
    is_restricted: bool,
) -> list[Selection]:
    """Search breadth first for conjunctions of `candidate_atoms` that reproduce `transition`.

    A conjunction may contain redundant atoms only if `is_restricted`.
    """
    edit = candidate.edit
    required_mask = candidate.required_mask
    forbidden_mask = ~candidate.allowed_mask
    match_cache: dict[int, bool] = {}

    def reproduces_transition(sites: int) -> bool:
        if sites & forbidden_mask:
            return False
        if sites not in match_cache:
            active_sites = EDIT_OPERATORS[edit.operator].get_active_sites(edit, view, sites)
            match_cache[sites] = transition.matches_edit(view.level, edit, active_sites)
        return match_cache[sites]

    selections: dict[Selection, None] = {}
    frontier: list[tuple[tuple[Atom, ...], int, int]] = [((), view.full_mask, 0)]
    for atom_count in range(MAX_ATOMS + 1):
        next_frontier = []
        for atoms, sites, start_index in frontier:
            if reproduces_transition(sites):
                quantifiers = ["every"]
            elif required_mask.bit_count() == 1 and _allows_quantifier(atoms):
                quantifiers = [
                    option
                    for option in ("first", "last")
                    if apply_quantifier(sites, option) == required_mask
                    and reproduces_transition(required_mask)
                ]
            else:
                quantifiers = []
            for quantifier in quantifiers:
                sorted_atoms = tuple(sorted(atoms))
                subsets = (
                    Selection(subset, quantifier)
                    for subset_size in range(atom_count)
                    for subset in combinations(sorted_atoms, subset_size)
                )
                if (is_restricted and quantifier == "every") or not any(
                    subset in selections for subset in subsets
                ):
                    selections[Selection(sorted_atoms, quantifier)] = None
            if atom_count == MAX_ATOMS or (quantifiers == ["every"] and not is_restricted):
                continue
            for index in range(start_index, len(candidate_atoms)):
                atom, atom_mask, is_weak = candidate_atoms[index]
                has_conflict = (
                    atom_count > 1
                    if is_weak
                    else any(existing.attribute == atom.attribute for existing in atoms)
                )
                if (is_restricted or sites & ~atom_mask) and not has_conflict:
                    next_frontier.append(
                        (
                            (*atoms, atom),
                            sites & atom_mask,
                            len(candidate_atoms) + 1 if is_weak else index + 1,
                        )
                    )
        frontier = next_frontier
    return list(selections)


def _allows_quantifier(atoms: tuple[Atom, ...]) -> bool:
    """Return whether "first" or "last" may qualify `atoms`.

    "The first red cell" is useful, whereas "the first cell in line 2" duplicates a position atom.
    """
    selects_by_content = any(not atom.attribute.startswith(("position", "line")) for atom in atoms)
    return (
        selects_by_content
        and len(atoms) < MAX_ATOMS
        and not any(atom.negated and not atom.is_class for atom in atoms)
    )
