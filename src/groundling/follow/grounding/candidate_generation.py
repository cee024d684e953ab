"""Candidate rules for a command: known rules, their recombinations, and instantiated templates."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations, islice, product
from typing import NamedTuple

from groundling.follow.grounding.command_history import CommandRecord
from groundling.follow.grounding.utterance import tokenize_command
from groundling.follow.rules.induction import MAX_ATOM_VALUES
from groundling.follow.rules.rule import IDENTITY_RULE, Rule
from groundling.follow.scoring.rule_cache import RuleCandidate
from groundling.follow.scoring.transition_model import TransitionModel
from groundling.follow.state.values import (
    extract_strings,
    get_surface_form,
    is_number,
    is_ordinal,
    is_position,
    substitute_symbol,
    to_position,
    to_symbol,
)
from groundling.text.tokenization import tokenize

SIMILAR_COMMAND_COUNT = 6
RULES_PER_COMMAND = 2
MAX_MENTIONED_SYMBOLS = 4  # mentioned positions are limited by `MAX_ATOM_VALUES`
MAX_SLOTS = 4
MAX_INSTANTIATIONS = 8  # per rule
MAX_UNKNOWN_WORDS = 3
CONFIDENT_MENTION_THRESHOLD = 0.85


class MentionedValues(NamedTuple):
    symbols: tuple[str, ...]
    positions: tuple[str, ...]
    unknown_words: tuple[str, ...]  # possibly new symbols that the command introduces


def find_mentioned_values(
    text: str,
    lexicons: Sequence[dict[str, dict[str, float]]],
    transition_model: TransitionModel,
    state_json: str,
) -> tuple[MentionedValues, frozenset[str]]:
    """Return the values that `text` may mention, and the symbols in `state_json` that it confidently does."""
    value_probs: dict[str, float] = {}
    unknown_words = []
    for token in tokenize(text):
        word = token.casefold()
        lexicon_entries = [lexicon[word] for lexicon in lexicons if word in lexicon]
        literal_matches = transition_model.symbols_by_surface_form.get(word) or [
            symbol for symbol in dict.fromkeys((to_symbol(token), to_symbol(word))) if symbol in state_json
        ]
        if word.isascii() and word.lstrip("-").replace(".", "", 1).isdigit() and len(word) < 16:
            number = to_symbol(float(word))
            literal_matches = [
                *literal_matches,
                number,
                *([to_position(int(word))] if word.isdigit() else []),
            ]
        elif not literal_matches and not lexicon_entries:
            unknown_words.append(to_symbol(token))
        value_probs |= {
            value: max(0.3 if lexicon_entries else 0.9, value_probs.get(value, 0))
            for value in literal_matches
        }
    for word in tokenize_command(text):
        for lexicon in lexicons:
            for value, probability in lexicon.get(word, {}).items():
                value_probs[value] = max(probability, value_probs.get(value, 0))
    ranked_values = sorted(
        (value for value in value_probs if value[0] != "~"), key=lambda value: -value_probs[value]
    )
    symbols = [value for value in ranked_values if not is_position(value)][:MAX_MENTIONED_SYMBOLS]
    positions = [value for value in ranked_values if is_ordinal(value)][:MAX_ATOM_VALUES]
    positions = [
        value for value in positions if get_surface_form(value) in tokenize_command(text)
    ] or positions
    confident_symbols = frozenset(
        symbol
        for symbol in symbols
        if value_probs[symbol] > CONFIDENT_MENTION_THRESHOLD and _occurs_in_state(symbol, state_json)
    )
    mentioned = MentionedValues(
        tuple(sorted(symbols)), tuple(sorted(positions)), tuple(unknown_words[-MAX_UNKNOWN_WORDS:])
    )
    return mentioned, confident_symbols


def _occurs_in_state(symbol: str, state_json: str) -> bool:
    """Return whether `symbol` occurs in `state_json` as a cell, or as a word within a string."""
    word = symbol.strip('"')
    return symbol in state_json or f" {word}" in state_json or f"{word} " in state_json


def generate_candidates(
    transition_model: TransitionModel,
    exact_records: Iterable[CommandRecord],
    similar_records: Sequence[CommandRecord],
    mentioned: MentionedValues,
) -> list[RuleCandidate]:
    """Return a command's candidates, possibly with duplicates. The first is always `IDENTITY_RULE`."""
    candidates = list(transition_model.library_candidates)
    candidates += [
        transition_model.rule_cache.get_candidate(rule)
        for record in exact_records
        for rule in record.match_masks
    ]
    similar_rules = [
        rule
        for record in similar_records
        for rule in islice(record.match_masks, RULES_PER_COMMAND)
        if rule != IDENTITY_RULE
    ]
    top_rules = [
        rule for record in similar_records for rule in islice(record.match_masks, 1) if rule != IDENTITY_RULE
    ]
    edits = dict.fromkeys((rule.level, rule.edit) for rule in top_rules)
    selections = dict.fromkeys((rule.level, rule.selection) for rule in top_rules)
    recombined_rules = [
        Rule(*edit, selection) for edit in edits for level, selection in selections if level == edit[0]
    ]
    candidates += map(
        transition_model.rule_cache.get_candidate, dict.fromkeys(similar_rules + recombined_rules)
    )
    if any(mentioned):
        for rule in dict.fromkeys(similar_rules):
            candidates += map(transition_model.rule_cache.get_candidate, _instantiate_rule(rule, mentioned))
        vocabulary_values = mentioned._replace(unknown_words=())
        for rule in transition_model.templates:
            candidates += map(
                transition_model.rule_cache.get_candidate, _instantiate_rule(rule, vocabulary_values)
            )
    return candidates


@lru_cache(maxsize=1 << 14)
def _instantiate_rule(rule: Rule, mentioned: MentionedValues) -> list[Rule]:
    """Return copies of `rule` with `mentioned` values in its slots, those that use the most values first."""
    slots = list(rule.iter_slots())
    if len(slots) > MAX_SLOTS:
        return []
    slot_options = [
        list(_iter_slot_values(slot, mentioned, index < len(rule.edit.values)))
        for index, slot in enumerate(slots)
    ]
    mentioned_values = {*mentioned.symbols, *mentioned.positions, *mentioned.unknown_words}

    def score_assignment(assignment: tuple[tuple[str, ...], ...]) -> float:
        used_values = [
            part
            for slot in assignment
            for value in slot
            for part in extract_strings(value) or [value]
            if part in mentioned_values
        ]
        return len(set(used_values)) - 0.1 * (len(used_values) - len(set(used_values)))

    scored_assignments = [(score_assignment(assignment), assignment) for assignment in product(*slot_options)]
    max_score = max(score for score, _ in scored_assignments)
    best_assignments = sorted(
        (item for item in scored_assignments if item[0] >= max(max_score - 1.5, 0.5)),
        key=lambda item: -item[0],
    )
    return [rule.fill_slots(assignment) for _, assignment in best_assignments[:MAX_INSTANTIATIONS]]


def _iter_slot_values(
    slot: tuple[str, ...], mentioned: MentionedValues, is_edit_slot: bool
) -> Iterator[tuple[str, ...]]:
    """Yield the current values of `slot`, then alternatives from `mentioned` values of the same type."""
    first_value = slot[0]
    if is_edit_slot and extract_strings(first_value):
        yield slot
        for old, new in product(extract_strings(first_value), mentioned.symbols + mentioned.unknown_words):
            if new[0] == '"' and new != old:
                yield (to_symbol(substitute_symbol(json.loads(first_value), old, new)),)
        return
    if is_position(first_value):
        compatible_values = mentioned.positions if is_ordinal(first_value) else ()
    else:
        compatible_values = tuple(
            value
            for value in mentioned.symbols + mentioned.unknown_words
            if is_number(value) == is_number(first_value)
        )
    options = [slot, *islice(combinations(compatible_values, len(slot)), MAX_INSTANTIATIONS)]
    if not is_edit_slot and len(compatible_values) > 1 and (is_position(first_value) or len(slot) > 1):
        options.append(compatible_values)
    yield from dict.fromkeys(options)
