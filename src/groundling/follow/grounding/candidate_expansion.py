"""Expansion of a command's candidate rules after its outcome is observed."""

import numpy as np

from groundling.follow.grounding.command_history import MAX_RULES, CommandRecord
from groundling.follow.grounding.rule_posterior import RulePosterior
from groundling.follow.reservoir import SMALL_SAMPLE_SIZE
from groundling.follow.rules.induction import Transition, find_explanations
from groundling.follow.scoring.rule_cache import RuleCandidate
from groundling.follow.scoring.transition_model import TransitionModel

COMMON_RULE_LOG_PRIOR = -7.0  # a correct candidate above this needs no alternative
RARE_RULE_LOG_PRIOR = -11.0  # at or below this, rules outside the search space are also considered
MAX_RERANKED_RULES = 400


def find_extra_candidates(
    transition_model: TransitionModel,
    posterior: RulePosterior,
    transition: Transition,
    record: CommandRecord | None,
) -> list[RuleCandidate]:
    """Return rules that explain `transition`, best first. `record` has the previous uses of the command.

    Transitions alone cannot distinguish "the second line" from "the line that contains red". The search
    therefore extends beyond the model's search space when the command mentions a symbol that the rules
    within it do not contain.
    """
    correct_mask = posterior.candidate_set.compute_correct_mask(transition)
    correct_candidates = [posterior.candidate_set.candidates[row] for row in np.flatnonzero(correct_mask)]
    has_large_sample = transition_model.coverage.change_count >= SMALL_SAMPLE_SIZE

    if transition.is_unchanged or (
        has_large_sample
        and any(
            candidate.log_prior > COMMON_RULE_LOG_PRIOR and not posterior.count_missing_mentions(candidate)
            for candidate in correct_candidates
        )
    ):
        return []
    conflicts_with_last_use = record is not None and not any(
        record.match_masks.get(candidate.rule, 0) & 1 for candidate in correct_candidates
    )
    was_predicted = correct_mask[posterior.best_outcome.candidate_index] and not conflicts_with_last_use
    for is_exhaustive in (False, True):
        rules = (
            rule
            for explanation in find_explanations(transition, transition_model.search_space, is_exhaustive)
            for rule in explanation.iter_rules()
        )
        candidates = sorted(
            map(transition_model.rule_cache.get_candidate, rules),
            key=lambda candidate: -candidate.log_prior - candidate.match_surprisal,
        )
        if candidates[0].log_prior > RARE_RULE_LOG_PRIOR and (
            was_predicted or (has_large_sample and not all(map(posterior.count_missing_mentions, candidates)))
        ):
            break
    candidates = sorted(candidates[:MAX_RERANKED_RULES], key=posterior.count_missing_mentions)
    if record and len(candidates) > MAX_RULES:
        previous_transition = Transition(*record.examples[0].create_views())
        candidates.sort(key=lambda candidate: not previous_transition.matches_rule(candidate.rule))
    return candidates[:MAX_RULES]
