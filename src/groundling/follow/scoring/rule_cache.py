"""A cache of the state-independent features and prior probabilities of rules."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from groundling.follow.rules.edits import Edit
from groundling.follow.rules.prior import EditProbabilities, RulePrior, SelectionProbabilities
from groundling.follow.rules.rule import Rule, Selection
from groundling.follow.scoring import features
from groundling.follow.scoring.features import format_hash_key
from groundling.follow.scoring.hash_table import KeyArray
from groundling.follow.state.values import compute_stable_hash
from groundling.follow.state.views import ViewLevel

CACHE_SIZE = 1 << 15


class RuleCandidate(NamedTuple):
    rule: Rule
    key: tuple[int, int]  # hashes of the edit and the selection; faster to hash than `rule`
    log_prior: float
    match_surprisal: float  # -log(the fraction of states that the selection matches)
    has_unseen_symbol: bool  # whether it writes a symbol that is absent from the sampled states
    features: KeyArray
    structure_hashes: tuple[int, int]  # of the selection's structure and the edit's form


class RuleCache:
    def __init__(self, prior: RulePrior) -> None:
        self.prior = prior
        self.get_candidate = lru_cache(CACHE_SIZE)(self._build_candidate)
        self._get_edit_entry = lru_cache(CACHE_SIZE)(self._build_edit_entry)
        self._get_selection_entry = lru_cache(CACHE_SIZE)(self._build_selection_entry)

    def _build_candidate(self, rule: Rule) -> RuleCandidate:
        level, edit, selection = rule
        edit_key, form_hash, edit_probs, edit_features, has_unseen_symbol = self._get_edit_entry(level, edit)
        selection_key, structure_hash, selection_probs, selection_features, match_surprisal = (
            self._get_selection_entry(level, selection)
        )
        log_prior = self.prior.compute_log_probability(rule, edit_probs, selection_probs)
        feature_hashes = np.array(edit_features + selection_features, np.int64)
        return RuleCandidate(
            rule,
            (edit_key, selection_key),
            log_prior,
            match_surprisal,
            has_unseen_symbol,
            feature_hashes,
            (structure_hash, form_hash),
        )

    def _build_edit_entry(
        self, level: ViewLevel, edit: Edit
    ) -> tuple[int, int, EditProbabilities, list[int], bool]:
        symbol_masks = self.prior.state_statistics.get_symbol_masks(level)
        edit_probs = self.prior.compute_edit_probs(level, edit)
        has_new_value = bool(symbol_masks) and any(value not in symbol_masks for value in edit.values)
        has_unseen_symbol = (
            edit.operator == "rewrite" and has_new_value and not self.prior.has_observed_edit(level, edit)
        )
        feature_hashes = features.extract_edit_features(level, edit)
        if has_unseen_symbol:
            feature_hashes.append(features.UNSEEN_SYMBOL_FEATURE)
        return (
            compute_stable_hash(f"({format_hash_key(level)}, {format_hash_key(edit)})"),
            compute_stable_hash(*edit[:2]),
            edit_probs,
            feature_hashes,
            has_unseen_symbol,
        )

    def _build_selection_entry(
        self, level: ViewLevel, selection: Selection
    ) -> tuple[int, int, SelectionProbabilities, list[int], float]:
        return (
            compute_stable_hash(f"({format_hash_key(level)}, {format_hash_key(selection)})"),
            features.hash_selection_structure(level, selection),
            self.prior.compute_selection_probs(level, selection),
            features.extract_selection_features(level, selection),
            -math.log(self.prior.state_statistics.estimate_match_rate(level, selection)),
        )
