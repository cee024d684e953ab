"""The candidate rules for one state, with the outcome and the features of each."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float64Array
from groundling.data.serialization import serializable
from groundling.follow.rules.edits import EDIT_OPERATORS
from groundling.follow.rules.induction import Transition
from groundling.follow.scoring import features
from groundling.follow.scoring.hash_table import KeyArray
from groundling.follow.scoring.kernels import Indices, build_feature_matrix
from groundling.follow.scoring.rule_cache import RuleCandidate
from groundling.follow.state.views import ViewCache, ViewLevel


@serializable(
    "follow.feature_matrix",
    {
        "features": "features",
        "row_starts": "starts",
        "columns": "columns",
        "values": "values",
        "value_indices": "value_of",
    },
)
class FeatureMatrix(NamedTuple):
    """A binary matrix of candidates by `features`, in compressed sparse row form.

    Feature `i` refers to the value whose hash is `values[value_indices[i]]`, or to none if that index is
    -1.
    """

    features: KeyArray
    row_starts: Indices
    columns: Indices
    values: KeyArray
    value_indices: Indices


class CandidateOutcome(NamedTuple):
    candidate: RuleCandidate  # the first candidate with this edit and these active sites
    active_sites: int
    features: KeyArray
    descriptors: tuple[int, ...]


_NO_CHANGE_EFFECT = np.array(features.NO_CHANGE_FEATURES, np.int64), (0,) * 6


class CandidateSet:
    """Candidate rules for one state. Candidate `i` has the outcome `outcomes[outcome_indices[i]]`."""

    def __init__(self, views: ViewCache, candidates: Sequence[RuleCandidate] = ()) -> None:
        self.views = views
        self.candidates: list[RuleCandidate] = []
        self.outcomes: list[CandidateOutcome] = []
        self.outcome_indices: list[int] = []
        self._candidate_keys: set[tuple[int, int]] = set()
        self._sites_by_selection: dict[int, int] = {}
        self._outcome_by_selected_sites: dict[tuple[int, int], int] = {}
        self._outcome_by_active_sites: dict[tuple[int, int], int] = {}
        self._featurizers: dict[ViewLevel, features.EffectFeaturizer] = {}
        self._effect_cache: dict[tuple[ViewLevel, int], tuple[KeyArray, tuple[int, ...]]] = {}
        self._outcome_correctness: list[bool] = []
        self.add_candidates(candidates)

    def add_candidates(self, candidates: Sequence[RuleCandidate]) -> None:
        """Append `candidates`, skipping duplicates."""
        for candidate in candidates:
            edit_key, selection_key = key = candidate.key
            if key in self._candidate_keys:
                continue
            self._candidate_keys.add(key)
            selected = self._sites_by_selection.get(selection_key)
            if selected is None:
                level, _, selection = candidate.rule
                selected = self._sites_by_selection[selection_key] = selection.match_sites(self.views[level])
            outcome_index = self._outcome_by_selected_sites.get((edit_key, selected))
            if outcome_index is None:
                outcome_index = self._outcome_by_selected_sites[edit_key, selected] = self._register_outcome(
                    candidate, selected
                )
            self.candidates.append(candidate)
            self.outcome_indices.append(outcome_index)

    def _register_outcome(self, candidate: RuleCandidate, selected: int) -> int:
        """Return the index of the outcome of `candidate` on the sites `selected`, adding it if it is new."""
        level, edit, _ = candidate.rule
        view = self.views[level]
        active_sites = selected and EDIT_OPERATORS[edit.operator].get_active_sites(edit, view, selected)
        key = (candidate.key[0] if active_sites else 0), active_sites
        if key not in self._outcome_by_active_sites:
            self._outcome_by_active_sites[key] = len(self.outcomes)
            effect = self._effect_cache.get((level, active_sites)) if active_sites else _NO_CHANGE_EFFECT
            if effect is None:
                effect_features, descriptors = self.get_featurizer(level).extract_features(active_sites)
                effect = self._effect_cache[level, active_sites] = (
                    np.array(effect_features, np.int64),
                    descriptors,
                )
            relation = 0
            if edit.values and active_sites:
                # The edit's first value is absent (1), present (2), or at every active site (3).
                value_mask = view.get_masks("symbol").get(edit.values[0], 0)
                relation = 1 if not value_mask else 2 if active_sites & ~value_mask else 3
            self.outcomes.append(CandidateOutcome(candidate, active_sites, effect[0], (relation, *effect[1])))
        return self._outcome_by_active_sites[key]

    def get_featurizer(self, level: ViewLevel) -> features.EffectFeaturizer:
        if level not in self._featurizers:
            self._featurizers[level] = features.EffectFeaturizer(self.views[level])
        return self._featurizers[level]

    def build_matrix(self, indices: Sequence[int] | None = None) -> FeatureMatrix:
        """Return a row for each candidate in `indices` (default all), and an empty row for other rules."""
        parts: list[KeyArray] = []
        for index in range(len(self.candidates)) if indices is None else indices:
            parts += self.candidates[index].features, self.outcomes[self.outcome_indices[index]].features
        part_sizes = np.array([*map(len, parts), 0, 0], np.int64)
        return FeatureMatrix(*build_feature_matrix(np.concatenate(parts), part_sizes))

    def slice_from(self, start: int) -> CandidateSet:
        """Return a read-only subset: the identity rule, then the candidates from index `start` onward."""
        subset = copy(self)
        subset.candidates = self.candidates[:1] + self.candidates[start:]
        subset.outcome_indices = self.outcome_indices[:1] + self.outcome_indices[start:]
        return subset

    def get_descriptors(self) -> KeyArray:
        """Return shape (candidates, 9): the two `structure_hashes`, then seven descriptors of the effect."""
        outcome_descriptors = np.array([outcome.descriptors for outcome in self.outcomes], np.int64)
        structure_hashes = np.array([candidate.structure_hashes for candidate in self.candidates], np.int64)
        return np.hstack([structure_hashes, outcome_descriptors[self.outcome_indices]])

    def compute_log_priors(self) -> Float64Array:
        """Return each log p(rule), conditioned on its selection matching if the rule has an effect here."""
        has_effect = np.array([bool(outcome.active_sites) for outcome in self.outcomes])[self.outcome_indices]
        log_priors = np.array([candidate.log_prior for candidate in self.candidates])
        return np.asarray(
            log_priors + has_effect * np.array([candidate.match_surprisal for candidate in self.candidates])
        )

    def compute_correct_mask(self, transition: Transition) -> NDArray[np.bool_]:
        """Return which candidates reproduce `transition`. Results are cached, so it must never change."""
        self._outcome_correctness += [
            transition.matches_edit(*outcome.candidate.rule[:2], outcome.active_sites)
            for outcome in self.outcomes[len(self._outcome_correctness) :]
        ]
        return np.array(self._outcome_correctness)[self.outcome_indices]
