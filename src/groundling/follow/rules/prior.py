"""The prior over an environment's rules, estimated from transitions by expectation-maximization.

A rule backs off to its *template* (the rule without its values), and a template to the product of its
edit's *form* and its selection's *shape*. Each layer applies absolute discounting to its expected counts
and assigns the remaining mass to the backoff distribution. An unobserved rule is therefore probable if its
structure resembles that of observed rules.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.serialization import serializable
from groundling.follow.rules.edits import Edit
from groundling.follow.rules.induction import BASIC_ATOM_TYPES, Explanation, get_atom_type
from groundling.follow.rules.rule import Rule, Selection, is_literal_edit
from groundling.follow.rules.state_statistics import StateStatistics
from groundling.follow.state.values import FIRST, LAST, is_position
from groundling.follow.state.views import ViewLevel

# The pseudo-count that each layer reserves for its backoff distribution. General layers are updated
# from earlier iterations than specific ones, so that no rule overfits its own few transitions.
BACKOFF_PSEUDO_COUNTS = {"form": 3.0, "shape": 10.0, "edit": 10.0, "template": 20.0, "rule": 20.0}
FIRST_UPDATE_ITERATION = {"form": 0, "shape": 0, "edit": 0, "template": 5, "rule": 30}
EM_ITERATIONS = 45
RECOMBINATION_WEIGHT = 3.0  # the weight of unobserved conjunctions of observed atom types
DISCOUNT = 1.0
# Commands may request selections and edits that unlabeled transitions do not reveal.
SMOOTHING_WEIGHT = 0.1
EDIT_SMOOTHING_WEIGHT = 3.0
_POSITION_CARDINALITY = 6  # the base probability of a position is the reciprocal of this
_BASE_ATOM_PROBABILITIES = {"symbol": 0.7, "position": 0.3, "line": 0.15, "field": 0.3, "rank": 0.3}


def _get_form_key(level: ViewLevel, edit: Edit) -> str:
    return f"{level.depth} {level.unit} {edit.operator} {edit.form}"


def _get_edit_key(level: ViewLevel, edit: Edit) -> str:
    return " ".join([_get_form_key(level, edit), *edit.values])


@lru_cache(maxsize=1 << 16)
def _get_shape_key(level: ViewLevel, selection: Selection) -> str:
    return repr((*level, sorted(map(get_atom_type, selection.atoms)), selection.quantifier))


def _compute_base_edit_probs(level: ViewLevel, edit: Edit, symbol_count: int) -> tuple[float, float]:
    """Return p(form) and p(values | form) of `edit` before learning, given `symbol_count` symbols."""
    form_size = len(edit.form) - 2 + edit.form.count("b") if edit.operator == "rewrite" else 2
    if is_literal_edit(level, edit):
        value_prob = 0.2 ** min(sum(map(len, edit.values)), 100)
    else:
        value_prob = math.prod(
            1 / (_POSITION_CARDINALITY if is_position(value) else symbol_count) for value in edit.values
        )
    return 0.1 * 0.5 ** min(form_size, 12), max(value_prob, 1e-100)


def _compute_base_selection_probs(
    level: ViewLevel, selection: Selection, state_statistics: StateStatistics
) -> tuple[float, float]:
    """Return p(shape) and p(values | shape) of `selection` before learning."""
    shape_prob = 0.2 if selection.quantifier == "every" else 0.02
    value_prob = 1.0
    for atom in selection.atoms:
        pattern = get_atom_type(atom)[2]
        attribute_prob = _BASE_ATOM_PROBABILITIES.get(atom.attribute.partition(" ")[0], 0.03)
        shape_prob *= attribute_prob * (0.3 if atom.negated else 1.0)
        shape_prob *= {"_": 1.0, FIRST: 0.3, LAST: 0.3, "#-2": 0.1}.get(
            pattern, 0.3 if atom.is_class else 0.05
        )
        if pattern != " ".join(atom.values):
            value_prob /= state_statistics.count_values(level, atom.attribute) ** len(atom.values)
    return shape_prob, value_prob


def _compute_simplicity_weight(selection: Selection) -> float:
    """Return a weight in (0, 1] that breaks ties between selections that explain the same transitions."""
    atom_weights = (
        0.97 if get_atom_type(atom) in BASIC_ATOM_TYPES or atom.is_class else 0.7 for atom in selection.atoms
    )
    return math.prod(atom_weights) * (1.0 if selection.quantifier == "every" else 0.5)


class EditProbabilities(NamedTuple):
    key: str  # of the edit's form
    form: float  # learned p(form)
    edit: float  # learned p(form, values)
    base: float  # p(form, values) before learning


class SelectionProbabilities(NamedTuple):
    key: str  # of the selection's shape
    shape: float  # learned p(shape)
    smoothed_shape: float  # p(shape) before learning, plus a term for recombined atom types
    values: float  # p(values | shape)


@serializable(
    "follow.prior",
    {
        "state_statistics": "census",
        "discounted_mass": "kept",
        "backoff_weights": "rest",
        "atom_type_frequencies": "usage",
    },
)
@dataclass
class RulePrior:
    """A hierarchical backoff distribution over rules.

    Attributes:
        state_statistics: A sample of the environment's states.
        discounted_mass: For each layer, the discounted probability of each observed key.
        backoff_weights: For each layer, the probability mass left to its backoff distribution.
        atom_type_frequencies: The fraction of rules that contain each atom type.
    """

    state_statistics: StateStatistics
    discounted_mass: dict[str, dict[Any, float]] = field(
        default_factory=lambda: {layer: {} for layer in BACKOFF_PSEUDO_COUNTS}
    )
    backoff_weights: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(BACKOFF_PSEUDO_COUNTS, 1.0)
    )
    atom_type_frequencies: dict[str, float] = field(default_factory=dict)

    def compute_edit_probs(self, level: ViewLevel, edit: Edit) -> EditProbabilities:
        base_form_prob, value_prob = _compute_base_edit_probs(
            level, edit, self.state_statistics.count_values(level)
        )
        form_prob = self._interpolate_backoff("form", _get_form_key(level, edit), base_form_prob)
        return EditProbabilities(
            _get_form_key(level, edit),
            form_prob,
            self._interpolate_backoff("edit", _get_edit_key(level, edit), form_prob * value_prob),
            base_form_prob * value_prob,
        )

    def compute_selection_probs(self, level: ViewLevel, selection: Selection) -> SelectionProbabilities:
        base_shape_prob, value_prob = _compute_base_selection_probs(level, selection, self.state_statistics)
        recombination_prob = math.prod(
            self.atom_type_frequencies.get(repr((*level, get_atom_type(atom))), 0.0)
            for atom in selection.atoms
        )
        smoothed_shape_prob = base_shape_prob
        if selection.quantifier == "every" and len(selection.atoms) > 1:
            smoothed_shape_prob += RECOMBINATION_WEIGHT * recombination_prob
        key = _get_shape_key(level, selection)
        return SelectionProbabilities(
            key, self._interpolate_backoff("shape", key, base_shape_prob), smoothed_shape_prob, value_prob
        )

    def compute_log_probability(
        self, rule: Rule, edit_probs: EditProbabilities, selection_probs: SelectionProbabilities
    ) -> float:
        template_prob = self._interpolate_backoff(
            "template", edit_probs.key + selection_probs.key, edit_probs.form * selection_probs.shape
        )
        learned_prob = self._interpolate_backoff(
            "rule", rule, template_prob * edit_probs.edit / edit_probs.form * selection_probs.values
        )
        smoothing_prob = (
            (edit_probs.edit + EDIT_SMOOTHING_WEIGHT * edit_probs.base)
            * selection_probs.smoothed_shape
            * selection_probs.values
        )
        return math.log(learned_prob + SMOOTHING_WEIGHT * smoothing_prob + 1e-300)

    def has_observed_edit(self, level: ViewLevel, edit: Edit) -> bool:
        return _get_edit_key(level, edit) in self.discounted_mass["edit"]

    def _interpolate_backoff(self, layer: str, key: Hashable, backoff_prob: float) -> float:
        return self.discounted_mass[layer].get(key, 0.0) + self.backoff_weights[layer] * backoff_prob


def _factorize_keys(keys: Sequence[Hashable]) -> tuple[list[Any], NDArray[np.intp]]:
    """Return the distinct `keys` in order of first occurrence, and each key's index among them."""
    index_by_key: dict[Hashable, int] = {}
    indices = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys], np.intp)
    return list(index_by_key), indices


def estimate_prior(
    explanations_by_transition: Sequence[Sequence[Explanation]], state_statistics: StateStatistics
) -> tuple[RulePrior, list[Rule]]:
    """Return the prior, and the most probable rule of each transition under it.

    Every transition must have at least one explanation. A transition's likelihood is the sum of p(rule) /
    match_rate(rule) over its explanations. Without that division, a rule that rarely matches would score
    below a coincidental rule that always matches.
    """
    if not explanations_by_transition:
        return RulePrior(state_statistics), []
    all_explanations = [
        explanation for explanations in explanations_by_transition for explanation in explanations
    ]
    edits, edit_ids = _factorize_keys([(level, edit) for level, edit, _ in all_explanations])
    edit_ids = np.repeat(edit_ids, [len(explanation.selections) for explanation in all_explanations])
    selections, selection_ids = _factorize_keys(
        [
            (explanation.level, selection)
            for explanation in all_explanations
            for selection in explanation.selections
        ]
    )
    rule_counts = [
        sum(len(explanation.selections) for explanation in explanations)
        for explanations in explanations_by_transition
    ]
    starts = np.cumsum([0, *rule_counts[:-1]])

    rule_keys, rule_ids = np.unique(edit_ids * len(selections) + selection_ids, return_inverse=True)
    # From here on, the ID arrays have one entry per distinct rule.
    edit_ids, selection_ids = np.divmod(rule_keys, len(selections))
    forms, form_ids = _factorize_keys([_get_form_key(*edit) for edit in edits])
    shapes, shape_ids = _factorize_keys([_get_shape_key(*selection) for selection in selections])
    form_ids, shape_ids = form_ids[edit_ids], shape_ids[selection_ids]
    templates, template_ids = np.unique(form_ids * len(shapes) + shape_ids, return_inverse=True)
    ids_by_layer = {"form": form_ids, "shape": shape_ids, "edit": edit_ids, "template": template_ids}
    ids_by_layer["rule"] = np.arange(len(rule_keys))
    base_edit_probs = [
        _compute_base_edit_probs(level, edit, state_statistics.count_values(level)) for level, edit in edits
    ]
    base_selection_probs = [
        _compute_base_selection_probs(level, selection, state_statistics) for level, selection in selections
    ]
    selection_weights = [
        _compute_simplicity_weight(selection) / state_statistics.estimate_match_rate(level, selection)
        for level, selection in selections
    ]
    base_form_probs, edit_value_probs = np.array(base_edit_probs)[edit_ids].T
    base_shape_probs, selection_value_probs = np.array(base_selection_probs)[selection_ids].T
    rule_weights = np.array(selection_weights)[selection_ids]

    discounted_mass = {layer: np.zeros(ids.max() + 1) for layer, ids in ids_by_layer.items()}
    backoff_weights = dict.fromkeys(BACKOFF_PSEUDO_COUNTS, 1.0)

    def interpolate_backoff(layer: str, backoff_probs: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(
            discounted_mass[layer][ids_by_layer[layer]] + backoff_weights[layer] * backoff_probs
        )

    for iteration in range(EM_ITERATIONS):
        form_probs = interpolate_backoff("form", base_form_probs)
        template_probs = interpolate_backoff(
            "template", form_probs * interpolate_backoff("shape", base_shape_probs)
        )
        value_probs = (
            interpolate_backoff("edit", form_probs * edit_value_probs) / form_probs * selection_value_probs
        )
        posterior = (interpolate_backoff("rule", template_probs * value_probs) * rule_weights)[rule_ids]
        posterior /= np.repeat(np.add.reduceat(posterior, starts), rule_counts)
        expected_counts = np.bincount(rule_ids, posterior)
        for layer, first_iteration in FIRST_UPDATE_ITERATION.items():
            if iteration < first_iteration:
                continue
            discounted = np.maximum(np.bincount(ids_by_layer[layer], expected_counts) - DISCOUNT, 0)
            discounted_mass[layer] = discounted / (
                len(explanations_by_transition) + BACKOFF_PSEUDO_COUNTS[layer]
            )
            backoff_weights[layer] = 1 - float(discounted_mass[layer].sum())

    def build_rule(index: int) -> Rule:
        level, edit = edits[edit_ids[index]]
        return Rule(level, edit, selections[selection_ids[index]][1])

    key_builders: dict[str, Callable[[int], Hashable]] = {
        "form": lambda index: forms[index],
        "shape": lambda index: shapes[index],
        "edit": lambda index: _get_edit_key(*edits[index]),
        "template": lambda index: (
            forms[templates[index] // len(shapes)] + shapes[templates[index] % len(shapes)]
        ),
        "rule": build_rule,
    }
    tables = {
        layer: {key_builders[layer](index): float(mass[index]) for index in np.flatnonzero(mass).tolist()}
        for layer, mass in discounted_mass.items()
    }
    best_entries = (
        start + posterior[start : start + rule_count].argmax()
        for start, rule_count in zip(starts, rule_counts, strict=True)
    )
    best_rules = [build_rule(rule_ids[entry]) for entry in best_entries]
    atom_type_counts = Counter(
        repr((*rule.level, get_atom_type(atom))) for rule in best_rules for atom in rule.selection.atoms
    )
    frequencies = {atom_type: count / len(best_rules) for atom_type, count in atom_type_counts.items()}
    return RulePrior(state_statistics, tables, backoff_weights, frequencies), best_rules
