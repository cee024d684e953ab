"""Words rewritten by small regular expressions (Andreas, Klein and Levine, 2018; Gaddy and Klein, 2019)."""

import re
from collections.abc import Iterator, Sequence
from random import Random
from string import ascii_lowercase

from groundling.worlds.base import Event

_LETTERS = ascii_lowercase[:-1]
_CHARACTER_CLASSES = {"letter": ".", "vowel": "[aeiou]", "consonant": "[^aeiou]"}
_ANCHORS = {"initial": "^{}", "final": "{}$", "every": "{}"}
# A rule is used only if it matches `_MIN_MATCHES` of `_CANDIDATE_WORD_COUNT` random words.
_MIN_MATCHES = 15
_CANDIDATE_WORD_COUNT = 85
_PAIRS_PER_RULE = 30
_RULES_PER_BLOCK = 3000


def generate_pseudowords(rng: Random, count: int) -> list[str]:
    """Return `count` pronounceable pseudowords, for use without a dictionary."""

    def sample_syllable() -> str:
        coda = rng.choice("lmnrst") if rng.random() < 0.4 else ""
        return rng.choice("bcdfghjklmnprstvwy") + rng.choice("aeiou") + coda

    words = ("".join(sample_syllable() for _ in range(rng.randint(2, 4))) for _ in range(count))
    return [word[1:] if rng.random() < 0.2 else word for word in words]


def _sample_rule(rng: Random) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Return a rule's anchor, pattern tokens and replacement tokens."""
    anchor = rng.choice(["initial", "initial", "final", "every"])
    pattern = tuple(
        rng.choice(_LETTERS if rng.random() < 0.5 else list(_CHARACTER_CLASSES))
        for _ in range(rng.randint(1, 2))
    )
    replacement = tuple(
        rng.choice(_LETTERS) if rng.random() < 2 / 3 else "itself" for _ in range(rng.randint(0, 2))
    )
    return anchor, pattern, replacement


def generate_events(rng: Random, words: Sequence[str] = ()) -> Iterator[Event]:
    """Yield at most one changed word per rule. As published, no rule repeats within a block of 3,000."""
    words = words or generate_pseudowords(rng, 2000)
    while True:
        sampled_rules = set()
        block: list[Event] = []
        rule_count = 0
        while rule_count < _RULES_PER_BLOCK:
            anchor, pattern, replacement = rule = _sample_rule(rng)
            if rule in sampled_rules:
                continue
            sampled_rules.add(rule)
            regex = re.compile(
                _ANCHORS[anchor].format("".join(_CHARACTER_CLASSES.get(token, token) for token in pattern))
            )
            matching_words = list(filter(regex.search, rng.choices(words, k=_CANDIDATE_WORD_COUNT)))
            if len(matching_words) < _MIN_MATCHES or replacement == ("itself",):
                continue
            rule_count += 1
            # Half of a rule's pairs are known to change; the rest are random words.
            word = matching_words[0] if rng.randrange(_PAIRS_PER_RULE) < _MIN_MATCHES else rng.choice(words)
            result = regex.sub(
                "".join(r"\g<0>" if token == "itself" else token for token in replacement), word
            )
            if result != word:
                action = ["replace", anchor, *pattern, "with", *(replacement or ["nothing"])]
                block.append(Event(word, action, result))
        rng.shuffle(block)
        yield from block
