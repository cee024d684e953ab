"""The functions of the `re2` domain. A `Piece` is a substring, which also serves as a regular expression."""

import re
from collections.abc import Callable
from typing import Any

from groundling.synthesize.programs.domain import if_

type Word = str
type Piece = str


def none_of(letters: Piece) -> Piece:
    return f"[^{letters}]"


def either(left: Piece, right: Piece) -> Piece:
    return f"(({left})|({right}))"


def concat(left: Piece, right: Piece) -> Piece:
    return left + right


def match(pattern: Piece, substring: Piece) -> bool:
    try:
        return re.fullmatch(pattern, substring) is not None
    except re.error:
        return False


def split(pattern: Piece, word: Word) -> list[Piece]:
    """Split `word` into the matches of `pattern` and the text between them."""
    try:
        boundaries = [
            0,
            *(boundary for occurrence in re.finditer(pattern, word) for boundary in occurrence.span()),
            len(word),
        ]
    except re.error:
        return [word]
    return [
        word[boundaries[index] : end] for index, end in enumerate(boundaries[1:]) if boundaries[index] < end
    ]


def flatten(substrings: list[Piece]) -> Word:
    return "".join(substrings)


def first(substrings: list[Piece]) -> Piece:
    return substrings[0]


def last(substrings: list[Piece]) -> Piece:
    return substrings[-1]


def drop_first(substrings: list[Piece]) -> list[Piece]:
    _, *rest = substrings
    return rest


def drop_last(substrings: list[Piece]) -> list[Piece]:
    *rest, _ = substrings
    return rest


def prepend(substring: Piece, substrings: list[Piece]) -> list[Piece]:
    return [substring, *substrings]


def append(substring: Piece, substrings: list[Piece]) -> list[Piece]:
    return [*substrings, substring]


def each(function: Callable[[Piece], Piece], substrings: list[Piece]) -> list[Piece]:
    return [function(substring) for substring in substrings]


# The order must match the opcodes in `kernel`.
FUNCTIONS: list[Callable[..., Any]] = [
    *(if_, each, none_of, either, concat, match, split, flatten),
    *(first, last, drop_first, drop_last, prepend, append),
]
