"""The posterior over candidate rules given a command, and over the distinct next states."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.follow.grounding.utterance import Words
from groundling.follow.rules.rule import Rule, compute_line_changes
from groundling.follow.scoring.candidate_set import CandidateSet
from groundling.follow.scoring.features import list_rule_values
from groundling.follow.scoring.rule_cache import RuleCandidate
from groundling.follow.state.values import to_symbol

# Outcomes that give the same state are merged only if they could affect the best one's probability.
MAX_MERGED_OUTCOMES = 12
MIN_RELATIVE_PROBABILITY = 0.03


class RankedOutcome(NamedTuple):
    """A possible next state, represented by the most probable rule that produces it."""

    candidate_index: int
    rule: Rule
    probability: float


@dataclass
class RulePosterior:
    """Each array has one row per candidate, and a final row for all rules that are not candidates."""

    words: Words
    mentioned_symbols: frozenset[str]  # the symbols that `words` confidently mention
    candidate_set: CandidateSet
    component_scores: Float64Array
    probabilities: Float64Array
    first_use_probs: Float64Array  # ignoring previous uses of the command
    repeat_probs: Float64Array | None  # assuming that the command means what it did before

    @cached_property
    def outcome_probs(self) -> Float64Array:
        return np.bincount(self.candidate_set.outcome_indices, self.probabilities[:-1]).astype(float)

    @cached_property
    def ranked_outcome_indices(self) -> list[int]:
        return list(np.argsort(-self.outcome_probs, kind="stable").tolist())

    @cached_property
    def best_outcome(self) -> RankedOutcome:
        top_indices = self.ranked_outcome_indices[:MAX_MERGED_OUTCOMES]
        min_prob = MIN_RELATIVE_PROBABILITY * self.outcome_probs[top_indices[0]]
        outcome_indices = [index for index in top_indices if self.outcome_probs[index] >= min_prob]
        return self._merge_outcomes(outcome_indices)[0]

    def count_missing_mentions(self, candidate: RuleCandidate) -> int:
        """Return the number of `mentioned_symbols` that the candidate's rule does not contain."""
        if not self.mentioned_symbols:
            return 0
        return len(self.mentioned_symbols.difference(list_rule_values(candidate.rule)))

    def list_alternatives(self, count: int) -> list[RankedOutcome]:
        """Return up to `count` outcomes whose states differ from that of `best_outcome`, best first."""
        if count < 1:
            return []
        outcome_indices = [
            self.candidate_set.outcome_indices[self.best_outcome.candidate_index],
            *self.ranked_outcome_indices[: MAX_MERGED_OUTCOMES + 4 * count],
        ]
        merged_outcomes = self._merge_outcomes(list(dict.fromkeys(outcome_indices)))
        views = self.candidate_set.views
        best_state = to_symbol(self.best_outcome.rule.compute_next_state(views))
        alternatives = (
            outcome
            for outcome in merged_outcomes
            if to_symbol(outcome.rule.compute_next_state(views)) != best_state
        )
        return list(islice(alternatives, count))

    def _merge_outcomes(self, outcome_indices: list[int]) -> list[RankedOutcome]:
        """Merge the outcomes that give the same state, and sort by descending total probability."""
        candidate_set = self.candidate_set
        levels = {
            candidate_set.outcomes[index].candidate.rule.level
            for index in outcome_indices
            if candidate_set.outcomes[index].active_sites
        }
        groups: dict[Hashable, list[int]] = {}
        for index in outcome_indices:
            key = self._get_state_key(index, len(levels) > 1) if len(outcome_indices) > 1 else None
            groups.setdefault(key, []).append(index)
        outcome_by_candidate = np.array(candidate_set.outcome_indices)
        merged_outcomes = []
        for group in groups.values():
            row = int(np.where(outcome_by_candidate == group[0], self.probabilities[:-1], -1).argmax())
            probability = min(float(self.outcome_probs[group].sum()), 1.0)
            merged_outcomes.append(RankedOutcome(row, candidate_set.candidates[row].rule, probability))
        return sorted(merged_outcomes, key=lambda outcome: -outcome.probability)

    def _get_state_key(self, outcome_index: int, across_levels: bool) -> Hashable:
        candidate, active_sites, _, _ = self.candidate_set.outcomes[outcome_index]
        view = self.candidate_set.views[candidate.rule.level]
        changes = compute_line_changes(candidate.rule.edit, view, active_sites)
        return to_symbol(view.rebuild_state(changes)) if across_levels else frozenset(changes.items())
