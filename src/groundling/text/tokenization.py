"""Splitting sentences into tokens, in any script."""

import unicodedata
from collections.abc import Sequence

import regex

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_TOKEN_PATTERN = regex.compile(
    rf"(?:(?<!\w)-)?\d+(?:\.\d+)?|[{_UNSPACED_SCRIPTS}]\p{{M}}*|[[\p{{L}}\p{{M}}]--[{_UNSPACED_SCRIPTS}]]+|(?=\S)\X",
    regex.V1,
)
# Punctuation that ends a word is only punctuation. Standing alone, it may be a symbol's name.
_PUNCTUATION_PATTERN = regex.compile(r"(?<=[^\s.,;:!?])[.,;:!?]+(?=\s|$)|(?<=\w)['’](?=\w)|[。、]")


def tokenize(sentence: str) -> list[str]:
    """Split into words, numbers and symbols, keeping case. Unspaced scripts give a token per character."""
    normalized = unicodedata.normalize("NFKC", sentence)
    tokens: list[str] = _TOKEN_PATTERN.findall(_PUNCTUATION_PATTERN.sub(" ", normalized))
    return tokens


def count_common_prefix(*sequences: Sequence[object]) -> int:
    """Return the length of the longest prefix that all `sequences` share."""
    columns = enumerate(zip(*sequences, strict=False))
    return next(
        (index for index, items in columns if items.count(items[0]) < len(items)), min(map(len, sequences))
    )
