"""Pre-learning: a model of an environment's dynamics, fitted to transitions without their commands."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.data.serialization import serializable
from groundling.follow.rules.induction import (
    BASIC_ATOM_TYPES,
    SearchSpace,
    Transition,
    find_explanations,
    get_atom_type,
)
from groundling.follow.rules.prior import RulePrior, estimate_prior
from groundling.follow.rules.rule import IDENTITY_RULE, Rule, is_literal_edit
from groundling.follow.rules.state_statistics import StateStatistics
from groundling.follow.rules.symbol_classes import find_symbol_classes, find_symbol_split
from groundling.follow.scoring import state_bias
from groundling.follow.scoring.candidate_set import CandidateSet
from groundling.follow.scoring.hash_table import WeightArray
from groundling.follow.scoring.rule_cache import RuleCache, RuleCandidate
from groundling.follow.state.values import get_surface_form, is_position
from groundling.follow.state.views import StateView, ViewCache, ViewLevel
from groundling.runtime.progress import Deadline, track_progress

StatePair = tuple[Any, Any]


class SampleLimit(NamedTuple):
    """A stage's sample size: up to `max_count` transitions and `max_characters`, but at least `min_count`."""

    max_count: int
    min_count: int
    max_characters: int

    def truncate_pairs(self, pairs: Sequence[StatePair]) -> Sequence[StatePair]:
        sizes = accumulate(len(str(before)) for before, _ in pairs[: self.max_count])
        return pairs[: max(self.min_count, sum(size <= self.max_characters for size in sizes))]


RESERVOIR_LIMIT = SampleLimit(5000, 400, 4_000_000)
FULL_SEARCH_LIMIT = SampleLimit(300, 100, 400_000)  # unrestricted search, to infer the search space
SYMBOL_CLASS_LIMIT = SampleLimit(1500, 100, 200_000)
STATE_STATISTICS_LIMIT = SampleLimit(256, 16, 100_000)
STATE_BIAS_LIMIT = SampleLimit(5000, 0, 200_000)

MAX_LIBRARY_SIZE = 120
MIN_LIBRARY_LOG_PRIOR = math.log(5e-4)
MAX_TEMPLATES = 32
MAX_UNEXPLAINED_EXAMPLES = 8  # retained for the report
MAX_UNEXPLAINED_FRACTION = 0.25  # coverage is low at or above this fraction
MIN_CHANGES_FOR_COVERAGE = 20  # with fewer changes, coverage is never reported as low

# The terms of a candidate's prior score, which does not depend on the command.
PRIOR_WEIGHT = 0.45
STATE_BIAS_WEIGHT = 0.5
NO_EFFECT_SCORE = -2.0  # a rule that has no effect on the current state
IDENTITY_RULE_SCORE = -2.5
UNSEEN_SYMBOL_SCORE = -2.0
OTHER_RULES_SCORE = -2.0  # all the rules that are not candidates


@serializable(
    "follow.coverage",
    {
        "sample_count": "sampled",
        "change_count": "changes",
        "unexplained_count": "unexplained",
        "unexplained_examples": "examples",
    },
)
@dataclass
class CoverageStats:
    """Counts of the sampled transitions, of those that change the state, and of those unexplained."""

    sample_count: int = 0
    change_count: int = 0
    unexplained_count: int = 0
    unexplained_examples: list[StatePair] = field(default_factory=list)

    @property
    def explained_fraction(self) -> float:
        """A leave-one-out estimate: an edit that writes new content in only one change does not count."""
        return 1 - self.unexplained_count / max(self.change_count, 1)

    @property
    def has_low_coverage(self) -> bool:
        return (
            self.change_count >= MIN_CHANGES_FOR_COVERAGE
            and self.explained_fraction <= 1 - MAX_UNEXPLAINED_FRACTION
        )


@serializable(
    "follow.transition_model",
    {
        "search_space": "grammar",
        "prior": "prior",
        "library": "library",
        "templates": "templates",
        "bias_weights": "habit_weights",
        "coverage": "findings",
    },
)
@dataclass
class TransitionModel:
    """The result of pre-learning. It is immutable once fitted, so copies of a `Follower` share it."""

    search_space: SearchSpace
    prior: RulePrior
    library: list[Rule]  # candidates for every command
    templates: dict[Rule, float]  # with their frequencies; instantiated with a command's values
    bias_weights: WeightArray | None
    coverage: CoverageStats

    def __deepcopy__(self, memo: dict[int, Any]) -> TransitionModel:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def rule_cache(self) -> RuleCache:
        return RuleCache(self.prior)

    @cached_property
    def library_candidates(self) -> list[RuleCandidate]:
        return [self.rule_cache.get_candidate(rule) for rule in (IDENTITY_RULE, *self.library)]

    @cached_property
    def symbols_by_surface_form(self) -> dict[str, list[str]]:
        """The environment's symbols and keys, grouped by `get_surface_form`."""
        symbols: dict[str, list[str]] = {}
        rule_values = [value for rule in self.library for slot in rule.iter_slots() for value in slot]
        levels = sorted({rule.level for rule in self.templates})
        state_symbols = [
            symbol for level in levels for symbol in self.prior.state_statistics.get_symbol_masks(level)
        ]
        for value in dict.fromkeys(rule_values + state_symbols):
            if not is_position(value):
                symbols.setdefault(get_surface_form(value), []).append(value)
        return symbols

    @property
    def main_level(self) -> ViewLevel:
        return next((rule.level for rule in self.templates), ViewLevel(0))

    def compute_prior_scores(self, candidate_set: CandidateSet) -> Float64Array:
        """Return each candidate's command-independent score, followed by the score of all other rules."""
        descriptors = candidate_set.get_descriptors()
        scores = PRIOR_WEIGHT * candidate_set.compute_log_priors() + NO_EFFECT_SCORE * (
            descriptors[:, 3] == 0
        )
        scores += UNSEEN_SYMBOL_SCORE * np.array(
            [candidate.has_unseen_symbol for candidate in candidate_set.candidates]
        )
        if self.bias_weights is not None:
            state_features = state_bias.extract_state_features(candidate_set.views[self.main_level])
            scores += STATE_BIAS_WEIGHT * state_bias.compute_bias(
                self.bias_weights, state_features, descriptors
            )
        scores[0] = IDENTITY_RULE_SCORE
        return np.append(scores, OTHER_RULES_SCORE)

    def to_stored(self) -> dict[str, Any]:
        """Store the sparse `bias_weights` as its size, nonzero indices and nonzero values."""
        if self.bias_weights is None:
            return {}
        indices = np.flatnonzero(self.bias_weights).astype(np.int32)
        return {"bias_weights": [len(self.bias_weights), indices, self.bias_weights[indices]]}

    @classmethod
    def from_stored(cls, bias_weights: list[Any] | None, **fields: Any) -> Self:
        dense_weights = None
        if bias_weights:
            size, indices, values = bias_weights
            dense_weights = np.zeros(size, np.float32)
            dense_weights[indices] = values
        return cls(bias_weights=dense_weights, **fields)


def fit_transition_model(pairs: Sequence[StatePair], deadline: Deadline = Deadline()) -> TransitionModel:
    """Fit a model to `pairs`, which must be shuffled. A `SampleLimit` and `deadline` bound each stage."""
    state_statistics = StateStatistics([before for before, _ in STATE_STATISTICS_LIMIT.truncate_pairs(pairs)])
    changes = [pair for pair in pairs if not _create_transition(pair).is_unchanged]
    class_sample = deadline.take_fraction(0.1).iter_until_expired(SYMBOL_CLASS_LIMIT.truncate_pairs(changes))
    splits = (find_symbol_split(_create_transition(pair)) for pair in class_sample)
    search_space = SearchSpace(find_symbol_classes(filter(None, splits)))
    _, best_rules = _induce_rules(
        FULL_SEARCH_LIMIT.truncate_pairs(changes),
        search_space,
        state_statistics,
        deadline.take_fraction(0.3),
        "Inferring the search space",
    )
    search_space = _infer_search_space(best_rules, search_space)
    prior, best_rules = _induce_rules(
        changes, search_space, state_statistics, deadline.take_fraction(0.5), "Finding rules"
    )

    unexplained = _find_unexplained(changes, best_rules, state_statistics)
    coverage = CoverageStats(
        len(pairs), len(best_rules), len(unexplained), unexplained[:MAX_UNEXPLAINED_EXAMPLES]
    )
    model = TransitionModel(
        _add_field_atom_types(_infer_search_space(best_rules, search_space), state_statistics),
        prior,
        _build_rule_library(prior, best_rules),
        _select_templates(best_rules),
        None,
        coverage,
    )
    return replace(model, bias_weights=_fit_state_bias(model, changes, deadline))


def _induce_rules(
    changes: Sequence[StatePair],
    search_space: SearchSpace,
    state_statistics: StateStatistics,
    deadline: Deadline,
    progress_label: str,
) -> tuple[RulePrior, list[Rule]]:
    return estimate_prior(
        [
            find_explanations(_create_transition(pair), search_space)
            for pair in deadline.iter_until_expired(track_progress(changes, progress_label))
        ],
        state_statistics,
    )


def _create_transition(pair: StatePair) -> Transition:
    return Transition(ViewCache(pair[0]), ViewCache(pair[1]))


def _infer_search_space(rules: Sequence[Rule], previous_space: SearchSpace) -> SearchSpace:
    """Return the edit forms and atom types that recur in `rules`, with the classes of `previous_space`."""
    form_counts = Counter((rule.level, rule.edit.operator, rule.edit.form) for rule in rules)
    atom_type_counts = Counter(get_atom_type(atom) for rule in rules for atom in rule.selection.atoms)
    return SearchSpace(
        previous_space.symbol_classes,
        frozenset(form for form, count in form_counts.items() if count > 1),
        frozenset(atom_type for atom_type, count in atom_type_counts.items() if count > 1) | BASIC_ATOM_TYPES,
    )


def _add_field_atom_types(search_space: SearchSpace, state_statistics: StateStatistics) -> SearchSpace:
    """Add field atoms, since commands select records by field even where a position explains the change."""
    views = (
        StateView(state, level)
        for state in state_statistics.states[:8]
        for level, _ in search_space.operators
    )
    fields = {(name, False, "_") for view in views for name in view.attributes if name.startswith("field")}
    return replace(search_space, atom_types=search_space.atom_types | fields)


def _build_rule_library(prior: RulePrior, best_rules: Sequence[Rule]) -> list[Rule]:
    """Return the most probable rules, including unobserved pairs of frequent edits and selections."""
    rules = [*prior.discounted_mass["rule"]]
    edits = Counter((rule.level, rule.edit) for rule in best_rules).most_common(40)
    selections = Counter((rule.level, rule.selection) for rule in best_rules).most_common(40)
    rules += [
        Rule(*edit, selection)
        for edit, _ in edits
        for (level, selection), _ in selections
        if level == edit[0]
    ]
    rule_cache = RuleCache(prior)
    log_priors = {rule: rule_cache.get_candidate(rule).log_prior for rule in rules}
    probable_rules = [rule for rule in log_priors if log_priors[rule] > MIN_LIBRARY_LOG_PRIOR]
    return sorted(probable_rules, key=lambda rule: -log_priors[rule])[:MAX_LIBRARY_SIZE]


def _select_templates(best_rules: Sequence[Rule]) -> dict[Rule, float]:
    """Map one representative rule of each recurring structure to its frequency, in descending order."""
    rules_by_structure: dict[object, list[Rule]] = {}
    for rule in best_rules:
        if not is_literal_edit(rule.level, rule.edit):
            key = (
                rule.level,
                rule.edit[:2],
                *map(get_atom_type, rule.selection.atoms),
                rule.selection.quantifier,
            )
            rules_by_structure.setdefault(key, []).append(rule)
    frequent_groups = sorted(rules_by_structure.values(), key=len, reverse=True)[:MAX_TEMPLATES]
    return {
        Counter(rules).most_common(1)[0][0]: len(rules) / len(best_rules)
        for rules in frequent_groups
        if len(rules) > 1
    }


def _find_unexplained(
    changes: Sequence[StatePair], best_rules: Sequence[Rule], state_statistics: StateStatistics
) -> list[StatePair]:
    """Return the changes whose best rule has a unique edit that writes rare, literal or many values."""
    edit_counts = Counter(rule.edit for rule in best_rules)

    def is_memorized(rule: Rule) -> bool:
        symbol_masks = state_statistics.get_symbol_masks(rule.level)
        has_rare_symbol = any(
            not is_position(value) and symbol_masks.get(value, 0).bit_count() < 2
            for value in rule.edit.values
        )
        return edit_counts[rule.edit] == 1 and (
            has_rare_symbol or is_literal_edit(rule.level, rule.edit) or len(rule.edit.values) > 3
        )

    return [pair for pair, rule in zip(changes, best_rules, strict=False) if is_memorized(rule)]


def _fit_state_bias(
    model: TransitionModel, changes: Sequence[StatePair], deadline: Deadline
) -> WeightArray | None:
    examples = []
    sample = STATE_BIAS_LIMIT.truncate_pairs(changes) if model.library else []
    for pair in deadline.iter_until_expired(track_progress(sample, "Fitting the state bias")):
        transition = _create_transition(pair)
        candidate_set = CandidateSet(transition.before, model.library_candidates[1:])
        correct_mask = candidate_set.compute_correct_mask(transition)
        if correct_mask.any():
            state_features = state_bias.extract_state_features(transition.before[model.main_level])
            examples.append(
                (
                    state_features,
                    candidate_set.get_descriptors(),
                    candidate_set.compute_log_priors(),
                    correct_mask,
                )
            )
    return state_bias.fit_bias_weights(examples) if len(examples) >= 200 else None
