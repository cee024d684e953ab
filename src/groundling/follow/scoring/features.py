"""Hashed 64-bit features of a rule and of its effect, identical in every process.

A feature is a value in a role, such as "red, as the symbol written". Its bits are the hash of the value's
surface form, one bit that is set for positions, and the role. A word that spells a value therefore has the
same hash, and the weights of a role generalize to every value.
"""

from enum import IntEnum
from functools import lru_cache

from groundling.follow.rules.edits import EDIT_OPERATORS, Edit
from groundling.follow.rules.rule import IDENTITY_RULE, Atom, Rule, Selection
from groundling.follow.state.values import (
    EMPTY,
    LAST,
    compute_stable_hash,
    extract_strings,
    get_surface_form,
    is_container,
    is_ordinal,
    is_position,
    to_position,
)
from groundling.follow.state.views import StateView, ViewLevel

ROLE_BITS = 5
MAX_AFFECTED_VALUES = 8  # an effect on more lines, positions or symbols has no features for them
MAX_VALUES_PER_ATTRIBUTE = 48


class FeatureRole(IntEnum):
    """The lexicon learns from the roles `TAG` to `COUNT`. Pointer weights cover every role but `PLAIN`."""

    PLAIN = 0
    TAG = 1
    SYMBOL = 2  # written, selected or affected
    POSITION = 3  # contained in the rule
    AFFECTED_LINE = 4
    AFFECTED_POSITION = 5
    COUNT = 6
    ALL_AFFECTED = 7  # affected, as is every other line or position
    AFFECTED_SYMBOL = 8
    ONLY_SYMBOL = 9
    ONLY_LINE = 10
    ONLY_POSITION = 11
    FIRST_ARGUMENT = 12
    LATER_ARGUMENT = 13
    IS_SYMBOL = 14
    IS_LINE = 15
    IS_POSITION = 16
    IS_OTHER = 17
    NOT_SYMBOL = 18
    NOT_LINE = 19
    NOT_POSITION = 20
    NOT_OTHER = 21


def hash_word(word: str) -> int:
    return compute_stable_hash(word) >> ROLE_BITS + 1


@lru_cache(maxsize=1 << 16)
def hash_value(value: str) -> int:
    """Hash the surface form of `value`. Tags (prefix `~`) and non-ordinal positions match no word."""
    surface_form = value[0] != "~" and get_surface_form(value)
    return hash_word(surface_form or f"\0{value}") << 1 | is_position(value)


def _hash_role_feature(role: FeatureRole, value: str) -> int:
    return hash_value(value) << ROLE_BITS | role


def format_hash_key(part: object) -> str:
    """The text that is hashed for `part`. Saved models depend on every character of these templates."""
    match part:
        case ViewLevel(depth, unit):
            return f"Level(depth={depth!r}, unit={unit!r})"
        case Edit(operator, form, values):
            return f"Edit(verb={operator!r}, form={form!r}, values={values!r})"
        case Atom(attribute, values, negated, is_class):
            flags = f"negated={negated!r}, is_class={is_class!r}"
            return f"Atom(attribute={attribute!r}, values={values!r}, {flags})"
        case Selection(atoms, quantifier):
            items = ", ".join(map(format_hash_key, atoms)) + ("," if len(atoms) == 1 else "")
            return f"Selection(atoms=({items}), pick={quantifier!r})"
    return str(part)


def _hash_plain_feature(*parts: object) -> int:
    return compute_stable_hash(*map(format_hash_key, parts)) >> ROLE_BITS << ROLE_BITS


def _qualify_value(attribute: str, value: str) -> str:
    """Append `attribute` to a non-ordinal position, so the last line differs from the last position.

    Ordinals are shared among attributes.
    """
    return f"{value} {attribute}" if is_position(value) and not is_ordinal(value) else value


def _list_atom_values(atom: Atom) -> list[str]:
    if atom.is_class:
        return [f"~{'none' if atom.negated else 'one'} of {' '.join(atom.values)}"]
    return [_qualify_value(atom.attribute, value) for value in atom.values]


def _expand_values(values: tuple[str, ...]) -> list[str]:
    return [part for value in values for part in extract_strings(value) or [value]]


def _list_edit_values(edit: Edit) -> list[str]:
    if edit == IDENTITY_RULE.edit:
        return ["~nothing"]
    return [
        *(f"~{edit.operator} {tag}" for tag in EDIT_OPERATORS[edit.operator].get_tags(edit)),
        *_expand_values(edit.values),
    ]


def _list_selection_values(selection: Selection) -> list[str]:
    values = [value for atom in selection.atoms for value in _list_atom_values(atom)]
    return values if selection.quantifier == "every" else [*values, f"~the {selection.quantifier} match"]


@lru_cache(maxsize=1 << 12)
def list_rule_values(rule: Rule) -> list[str]:
    """Return every value in `rule` that a word can refer to."""
    return _list_edit_values(rule.edit) + _list_selection_values(rule.selection)


def _get_naming_role(value: str) -> FeatureRole:
    if value[0] == "~":
        return FeatureRole.TAG
    return FeatureRole.POSITION if is_position(value) else FeatureRole.SYMBOL


def _hash_nameable_values(values: list[str]) -> list[int]:
    return [_hash_role_feature(_get_naming_role(value), value) for value in values]


def hash_selection_structure(level: ViewLevel, selection: Selection) -> int:
    """Hash `selection` without its values."""
    return _hash_plain_feature(
        level,
        [(atom.attribute, atom.negated, atom.is_class) for atom in selection.atoms],
        selection.quantifier,
    )


def extract_edit_features(level: ViewLevel, edit: Edit) -> list[int]:
    argument_features = [
        _hash_role_feature(FeatureRole.LATER_ARGUMENT if index else FeatureRole.FIRST_ARGUMENT, value)
        for index, value in enumerate(_expand_values(edit.values))
    ]
    return [
        *_hash_nameable_values(_list_edit_values(edit)),
        *argument_features,
        _hash_plain_feature(level, edit.operator, edit.form),
        _hash_plain_feature(edit),
    ]


def extract_selection_features(level: ViewLevel, selection: Selection) -> list[int]:
    if selection == IDENTITY_RULE.selection:
        return []
    features = [
        *_hash_nameable_values(_list_selection_values(selection)),
        _hash_plain_feature(selection),
        hash_selection_structure(level, selection),
    ]
    for atom in selection.atoms:
        role_offset = {"symbol": 0, "line": 1, "position": 2}.get(atom.attribute, 3)
        role = FeatureRole((FeatureRole.NOT_SYMBOL if atom.negated else FeatureRole.IS_SYMBOL) + role_offset)
        features += [_hash_role_feature(role, value) for value in _list_atom_values(atom)]
        features.append(_hash_plain_feature(atom.attribute, atom.negated))
        if atom.negated:
            features.append(_hash_plain_feature("negation"))
    return features


NO_CHANGE_FEATURES = [_hash_plain_feature("still")]
UNSEEN_SYMBOL_FEATURE = _hash_plain_feature("a symbol known only from the command")
_ROLES_BY_ATTRIBUTE = {
    "symbol": (FeatureRole.AFFECTED_SYMBOL, FeatureRole.ONLY_SYMBOL),
    "line": (FeatureRole.AFFECTED_LINE, FeatureRole.ONLY_LINE),
    "position": (FeatureRole.AFFECTED_POSITION, FeatureRole.ONLY_POSITION),
}


@lru_cache(maxsize=1 << 16)
def _extract_value_features(
    attribute: str, value: str
) -> tuple[str, tuple[int, ...], tuple[int, ...], int] | None:
    """Return the qualified `value` and three sets of features, or None if no word can refer to it.

    The features apply when the affected values of `attribute` are some of them, all of them, and only
    `value`.
    """
    if (
        value == EMPTY
        or is_container(value)
        or (is_position(value) and not is_ordinal(value) and value != LAST)
    ):
        return None
    name = _qualify_value(attribute, value)
    affected_role, only_role = _ROLES_BY_ATTRIBUTE[attribute]
    if attribute == "symbol":
        affected_features = (
            _hash_role_feature(FeatureRole.SYMBOL, name),
            _hash_role_feature(affected_role, name),
        )
        return name, affected_features, affected_features, _hash_role_feature(only_role, name)
    return (
        name,
        (_hash_role_feature(affected_role, name),),
        (_hash_role_feature(FeatureRole.ALL_AFFECTED, name),),
        _hash_role_feature(only_role, name),
    )


@lru_cache(maxsize=1 << 12)
def _extract_count_features(site_count: int, unaffected_line_count: int) -> tuple[int, ...]:
    return (
        _hash_role_feature(FeatureRole.COUNT, to_position(site_count)),
        _hash_plain_feature("many", site_count > 1),
        _hash_plain_feature("spared", unaffected_line_count),
    )


class EffectFeaturizer:
    """Extracts the features of sets of active sites in `view`."""

    def __init__(self, view: StateView) -> None:
        self.view = view
        # Each entry is a value's mask, followed by the result of `_extract_value_features`.
        self.features_by_attribute = []
        for attribute in _ROLES_BY_ATTRIBUTE:
            masks = view.get_masks(attribute) if view.level.depth else {}
            entries = []
            for value, sites in masks.items():
                if (sites != view.full_mask or attribute == "symbol") and (
                    entry := _extract_value_features(attribute, value)
                ):
                    entries.append((sites, *entry))
                    if len(entries) == MAX_VALUES_PER_ATTRIBUTE:
                        break
            self.features_by_attribute.append(entries)

    def list_affected_values(self, active_sites: int) -> list[str]:
        """Return the lines, positions, symbols and count of `active_sites`, as values for the lexicon."""
        affected_values = [
            entry[1] for entries in self.features_by_attribute for entry in entries if entry[0] & active_sites
        ]
        return [*affected_values, to_position(active_sites.bit_count())]

    def extract_features(self, active_sites: int) -> tuple[list[int], tuple[int, ...]]:
        """Return features for `RuleScorer`, and six symbol-independent descriptors for `state_bias`."""
        line_masks = self.view.line_masks
        site_count = active_sites.bit_count()
        unaffected_line_count = len(line_masks) - sum(
            [1 for line_mask in line_masks if line_mask & active_sites]
        )
        features = list(_extract_count_features(site_count, min(unaffected_line_count, 2)))
        affected_by_attribute = [
            [entry for entry in entries if entry[0] & active_sites] for entries in self.features_by_attribute
        ]
        for entries, affected in zip(self.features_by_attribute, affected_by_attribute, strict=True):
            affects_all_values = len(affected) == len(entries)
            if len(affected) > MAX_AFFECTED_VALUES:
                continue
            for sites, _, partial_features, all_features, only_feature in affected:
                features += all_features if affects_all_values else partial_features
                if sites & active_sites == active_sites:
                    features.append(only_feature)
        affected_symbols = affected_by_attribute[0]
        affects_all_occurrences = len(affected_symbols) == 1 and affected_symbols[0][0] == active_sites
        affects_outer_lines = bool(active_sites & line_masks[0]), bool(active_sites & line_masks[-1])
        return features, (
            min(site_count, 4),
            min(len(affected_symbols), 4),
            not unaffected_line_count,
            *affects_outer_lines,
            affects_all_occurrences,
        )
