"""English contrast words, such as left and right, which sentence encoders barely distinguish."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from groundling.text.tokenization import tokenize

MAX_WORDS = 64

# Each line is one attribute. Slashes separate its values, each a list of synonyms. Numbers must come first.
_CONTRAST_SETS = """
zero / first one / second two / third three / fourth four / fifth five / six / seven / eight / nine / ten
turn_on activate enable start / turn_off deactivate disable stop
open opened opening opens / close closed closes closing shut
lock locked / unlock unlocked
left leftmost / right rightmost / front forward forwards ahead / behind back backward backwards rear
top upper uppermost topmost highest / middle center centre central mid / bottom lower lowest bottommost
up raise increase higher upward upwards / down lower decrease reduce downward downwards
on above over in / under underneath beneath below / off out remove outside
clockwise / anticlockwise counterclockwise
north / south / east / west
big large larger bigger biggest largest / small little smaller smallest tiny
fast faster / slow slower
red / blue / green / yellow / purple / cyan / orange / pink / black / white / grey gray / brown
"""
_SWITCH_VERBS = frozenset(
    "turn turns turned turning switch switched switching power powered flip flick shut".split()
)
_LOCATION_PREPOSITIONS = frozenset("on in to at over under behind with beside near".split())
_CLAUSE_MARKERS = frozenset("and then is are so where goes should put place".split())
STOP_WORDS = (_LOCATION_PREPOSITIONS | _CLAUSE_MARKERS) - {"under", "behind", "put", "place"} | frozenset(
    "i you we it its me my your our this that these those be been being was were am do does can could would "
    "will please for by or if as there here have has get s now of from".split()
)
_ARTICLES = frozenset(("a", "an", "the"))
# Prepositions and a phrasal verb, each with a one-word equivalent. Unreplaced, `top`, `up` and `close`
# would count as contrast words. A replacement preserves the meaning: it never turns a statement into
# a command.
_CANONICAL_FORMS = {
    "onto|atop|upon|on to|on (?:the )?top of|to the top of": "on",
    "into|inside of|inside|within": "in",
    "pick up": "take",
    "close to|next to": "near",
}
# The semantic roles of words.
SUBJECT = 0
DESTINATION = 1
SOURCE = 2
_NEGATION_PATTERN = re.compile(
    r"\b(?:do not|don ?t|never|must ?n ?o?t|should ?n ?o?t|no need to)\b(?! (?:forget|you|mind))"
)


type ContrastValues = frozenset[tuple[int, float]]  # pairs of an attribute and its value


class ParsedSentence(NamedTuple):
    normalized_text: str
    words: tuple[str, ...]  # without articles
    roles: tuple[int, ...]  # for each word, from the preposition before it
    contrast_values: ContrastValues
    is_negated: bool


@cache
def _build_contrast_index() -> dict[str, list[tuple[int, int]]]:
    """Map each word of `_CONTRAST_SETS` to its (attribute, value) pairs."""
    index: dict[str, list[tuple[int, int]]] = {}
    for attribute, line in enumerate(_CONTRAST_SETS.strip().splitlines()):
        for value, words in enumerate(line.split("/")):
            for word in words.split():
                index.setdefault(word, []).append((attribute, value))
    return index


def _get_contrast_values(word: str) -> list[tuple[int, float]]:
    return (
        [(0, float(word))]
        if re.fullmatch(r"-?\d+(\.\d+)?", word)
        else [*_build_contrast_index().get(word, ())]
    )


def _iter_contrast_candidates(words: Sequence[str]) -> Iterator[str]:
    is_switching = False
    for previous_word, word, next_word in zip(["", *words], words, [*words[1:], ""], strict=False):
        if word in ("on", "off") and (is_switching or not next_word):
            word = f"turn_{word}"
            is_switching = False
        is_switching |= word in _SWITCH_VERBS
        if not (word == "one" and previous_word in _build_contrast_index()):  # "the red one"
            yield word


@lru_cache(maxsize=1 << 12)
def parse_sentence(text: str) -> ParsedSentence:
    normalized = " ".join(
        [word for word in tokenize(text.casefold().replace("_", " ")) if word not in "-\"'“”‘’"]
    )
    for pattern, replacement in _CANONICAL_FORMS.items():
        normalized = re.sub(rf"\b(?:{pattern})\b", replacement, normalized)
    tokens = normalized.split()[:MAX_WORDS] or [text]
    word_roles = []
    role = SUBJECT
    for word in tokens:
        if word not in _ARTICLES:
            word_roles.append((word, role))
        if word == "from":
            role = SOURCE
        elif word in _LOCATION_PREPOSITIONS:
            role = DESTINATION
        elif word in _CLAUSE_MARKERS:
            role = SUBJECT
    words, roles = zip(*(word_roles or [(normalized, SUBJECT)]), strict=True)
    contrast_values = frozenset(
        value for word in _iter_contrast_candidates(tokens) for value in _get_contrast_values(word)
    )
    return ParsedSentence(
        " ".join(tokens), words, roles, contrast_values, bool(_NEGATION_PATTERN.search(normalized))
    )


def has_contradiction(first: ContrastValues, second: ContrastValues) -> bool:
    """Whether, for some attribute, `first` and `second` each have a value that the other lacks."""
    return bool(
        {attribute for attribute, _ in first - second} & {attribute for attribute, _ in second - first}
    )
