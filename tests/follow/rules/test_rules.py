"""Rule application and induction, compared with simple reference implementations."""

import json
import re

from helpers import states
from hypothesis import given
from hypothesis import strategies as st

from groundling import worlds
from groundling.data.serialization import deserialize, serialize
from groundling.follow.rules.edits import Edit
from groundling.follow.rules.induction import SearchSpace, Transition, find_explanations
from groundling.follow.rules.rule import Atom, Rule, Selection
from groundling.follow.rules.state_statistics import StateStatistics
from groundling.follow.rules.symbol_classes import find_symbol_classes, find_symbol_split
from groundling.follow.state.values import to_symbol
from groundling.follow.state.views import (
    ViewCache,
    ViewLevel,
)

grids = st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=4)
words = st.text("abc", max_size=8)


@given(st.tuples(states, states) | st.tuples(grids, grids) | st.tuples(words, words))
def test_every_change_has_explanations_that_reproduce_it(pair):
    before, after = pair
    transition = Transition(ViewCache(before), ViewCache(after))
    rules = [
        rule
        for explanation in find_explanations(transition, SearchSpace())
        for rule in explanation.iter_rules()
    ]
    assert rules or transition.is_unchanged
    for rule in rules:
        assert to_symbol(rule.compute_next_state(ViewCache(before))) == to_symbol(after)
        assert deserialize(*json.loads(json.dumps(serialize(rule)))) == rule
        assert str(rule)


@given(st.text("abc", min_size=1, max_size=10), st.sampled_from("abc"), st.sampled_from("abc"))
def test_rewrite_rules_match_regular_expressions(word, first, second):
    is_first = Atom("symbol", (to_symbol(first),))
    precedes_second = Atom("right", (to_symbol(second),))
    cases = {
        (first, ""): ("a>", (), (is_first,)),
        (first, r"\g<0>z"): ("a>a_", ('"z"',), (is_first,)),
        (first + second, "z"): ("ab>_", ('"z"',), (is_first, precedes_second)),
        (f"({first})(.)", r"\2\1"): ("ab>ba", (), (is_first,)),
    }
    for (pattern, replacement), (form, values, atoms) in cases.items():
        rule = Rule(ViewLevel(1, "letters"), Edit("rewrite", form, values), Selection(atoms))
        assert rule.compute_next_state(ViewCache(word)) == re.sub(pattern, replacement, word)


@given(st.lists(grids, max_size=6))
def test_match_rate_is_smoothed_fraction_of_matching_states(sample):
    selection = Selection((Atom("symbol", ("1",)), Atom("position", ("#-1",))))
    match_count = sum(any(row[-1:] == [1] for row in grid) for grid in sample)
    expected = (match_count + 3 * 0.6**2) / (len(sample) + 3)
    assert StateStatistics(sample).estimate_match_rate(ViewLevel(2), selection) == expected


def test_vowel_class_is_found_from_unlabeled_transitions():
    rows = worlds.experience("strings", 1500)
    splits = (
        find_symbol_split(Transition(ViewCache(row["before"]), ViewCache(row["after"]))) for row in rows
    )
    assert find_symbol_classes(filter(None, splits))[0] == tuple(map(to_symbol, "aeiou"))
