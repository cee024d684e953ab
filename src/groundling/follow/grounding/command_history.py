"""The history of commands, and of the rules that explain each use of each command."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.data.serialization import serializable
from groundling.follow.examples import TransitionExample
from groundling.follow.grounding.utterance import Words
from groundling.follow.rules.induction import Transition
from groundling.follow.rules.rule import Rule
from groundling.follow.scoring.rule_cache import RuleCandidate
from groundling.follow.state.values import to_symbol
from groundling.follow.state.views import MAX_FIELDS

HISTORY_WINDOW = 32  # the number of most recent uses retained per command
MAX_RULES = 40
MATCH_LOG_ODDS = 3.5  # added to a rule's score for each use that it explains
RECENCY_DECAY = 0.95
PERFECT_MATCH_BONUS = 2.0
SURPRISAL_WEIGHT = 1.0  # a rule with a low match rate gains more from each use that it explains
MIN_USES_TO_BRANCH = 4  # before a command's rule may be conditioned on a field
MAX_BRANCH_RULES = 4
MAX_COMMANDS_PER_WORD = 12


@serializable("follow.phrase", {"examples": "examples", "match_masks": "hits"})
@dataclass
class CommandRecord:
    """The recent uses of one command, and the rules that explain them."""

    examples: list[TransitionExample] = field(default_factory=list)  # newest first
    # Best rule first. Bit k is set if the rule explains `examples[k]`.
    match_masks: dict[Rule, int] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> CommandRecord:
        # Both fields can be shared, because `record_use` rebinds them and never mutates them.
        return CommandRecord(self.examples, self.match_masks)

    def record_use(
        self, example: TransitionExample, correct_by_rule: dict[Rule, bool], correct_rules: Sequence[Rule]
    ) -> None:
        """Add `example`, and update `match_masks`.

        `correct_by_rule` must cover every rule in `match_masks`. `correct_rules` explain `example`, best
        first.
        """
        updated_masks = {
            rule: match_mask << 1 & (1 << HISTORY_WINDOW) - 1 | correct_by_rule[rule]
            for rule, match_mask in self.match_masks.items()
        }
        self.examples = [example, *self.examples[: HISTORY_WINDOW - 1]]
        has_consistent_rule = (
            len(self.examples) > 3 and (1 << len(self.examples)) - 1 in updated_masks.values()
        )
        new_masks = (
            {}
            if has_consistent_rule
            else {rule: 1 for rule in correct_rules[: 2 * MAX_RULES] if rule not in updated_masks}
        )
        active_rules = list(new_masks)
        # These first rules are tested on every use, as `_get_relevant_uses` requires.
        unpruned_count = MAX_BRANCH_RULES if example.before[0] == "{" else 0
        for age, past_example in enumerate(self.examples[1:], 1):
            if not active_rules:
                break
            transition = Transition(*past_example.create_views())
            for rule in active_rules:
                new_masks[rule] |= transition.matches_rule(rule) << age
            active_rules = active_rules[:unpruned_count] + [
                rule for rule in active_rules[unpruned_count:] if age - new_masks[rule].bit_count() < 2
            ]
        rank_by_rule = {rule: rank for rank, rule in enumerate(correct_rules)}
        ranked = sorted(
            (updated_masks | new_masks).items(),
            key=lambda item: (-_compute_decayed_count(item[1]), rank_by_rule.get(item[0], 0)),
        )
        self.match_masks = {}
        covered_mask = 0
        for rule, match_mask in ranked:  # retain at least one explanation of each use
            if match_mask and (len(self.match_masks) < MAX_RULES or match_mask & ~covered_mask):
                self.match_masks[rule] = match_mask
                covered_mask |= match_mask

    def compute_log_likelihoods(self, candidates: Sequence[RuleCandidate], state: Any) -> Float64Array:
        """Return the log-likelihood ratio of the past uses under each candidate, then 0 for other rules."""
        relevant_mask = self._get_relevant_uses(state)
        log_likelihoods = np.zeros(len(candidates) + 1)
        for row, candidate in enumerate(candidates):
            if match_mask := self.match_masks.get(candidate.rule, 0) & relevant_mask:
                log_odds = MATCH_LOG_ODDS + SURPRISAL_WEIGHT * candidate.match_surprisal
                bonus = PERFECT_MATCH_BONUS if match_mask == relevant_mask else 0.0
                log_likelihoods[row] = _compute_decayed_count(match_mask) * log_odds + bonus
        return log_likelihoods

    def _get_relevant_uses(self, state: Any) -> int:
        """Return a mask of the past uses that are relevant to `state`.

        This is every use, unless one field of the state determines the rule. For example, "go forward" has
        one rule per heading, and no single rule explains every use.
        """
        all_uses_mask = (1 << len(self.examples)) - 1
        if (
            not isinstance(state, dict)
            or len(self.examples) < MIN_USES_TO_BRANCH
            or all_uses_mask in self.match_masks.values()
        ):
            return all_uses_mask
        past_states = [dict(_iter_scalar_fields(json.loads(example.before))) for example in self.examples]
        for path, value in _iter_scalar_fields(state):
            masks_by_value: dict[str | None, int] = defaultdict(int)
            for age, past_fields in enumerate(past_states):
                masks_by_value[past_fields.get(path)] |= 1 << age
            is_branch_explained = (
                any(match_mask & branch_mask == branch_mask for match_mask in self.match_masks.values())
                for branch_mask in masks_by_value.values()
            )
            if (
                value in masks_by_value
                and 1.5 * len(masks_by_value) <= len(past_states)
                and all(is_branch_explained)
            ):
                return masks_by_value[value]
        return all_uses_mask


def _iter_scalar_fields(state: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the (path, symbol) of each scalar in the record `state` and in its nested records."""
    for key in sorted(state)[:MAX_FIELDS] if isinstance(state, dict) else ():
        if isinstance(state[key], list | dict):
            yield from _iter_scalar_fields(state[key], (*path, key))
        else:
            yield (*path, key), to_symbol(state[key])


def _compute_decayed_count(match_mask: int) -> float:
    """Return the sum of RECENCY_DECAY ** k over the set bits k of `match_mask`."""
    if not match_mask & match_mask + 1:
        return (1 - RECENCY_DECAY ** match_mask.bit_length()) / (1 - RECENCY_DECAY)
    return sum(RECENCY_DECAY**age for age in range(match_mask.bit_length()) if match_mask >> age & 1)


@serializable(
    "follow.command_history", {"records": "phrases", "commands_by_word": "with_word", "word_counts": "counts"}
)
@dataclass
class CommandHistory:
    records: dict[Words, CommandRecord] = field(default_factory=dict)
    commands_by_word: dict[str, list[Words]] = field(default_factory=dict)  # most recent first
    word_counts: Counter[str] = field(default_factory=Counter)

    def register_command(self, words: Words) -> CommandRecord:
        """Count one use of `words`, and return their record."""
        for word in dict.fromkeys(words):
            other_commands = [command for command in self.commands_by_word.get(word, []) if command != words]
            self.commands_by_word[word] = [words, *other_commands[: MAX_COMMANDS_PER_WORD - 1]]
            self.word_counts[word] += 1
        return self.records.setdefault(words, CommandRecord())

    def find_similar(self, words: Words, count: int) -> list[CommandRecord]:
        """Return the `count` records that share the most with `words`, weighting rare words higher."""
        overlap_scores: dict[Words, float] = {}
        for word in dict.fromkeys(words):
            weight = 1 / math.log(2 + self.word_counts[word])
            for command in self.commands_by_word.get(word, ()):
                overlap_scores[command] = overlap_scores.get(command, 0) + weight
        ranked = sorted(
            overlap_scores, key=lambda command: -overlap_scores[command] / (len(command) + len(words))
        )
        return [self.records[command] for command in ranked[:count]]
