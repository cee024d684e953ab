"""Extract recurring phrases from human text, and encode texts as bags of those phrases."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import regex

from groundling.data.array_types import IntArray
from groundling.data.serialization import serializable
from groundling.text.tokenization import tokenize
from groundling.translate.logs import Cells
from groundling.translate.message_encoders import PAD, build_bag_matrix

MAX_PHRASE_LENGTH = 3
MAX_PHRASES = 400
MAX_PHRASES_PER_TEXT = 64
_NEGATIONS = {"not", "no", "never", "without"}
# A phrase neither starts nor ends with one of these. In other languages, stop words merely rank low.
_STOP_WORDS = frozenset(
    """a an the this that these those it its it's is are am was be has have had and or but with of to on in at
    for from as by which please i im m my we you s t there""".split()
)
_CONTRACTION_PATTERN = regex.compile(r"\b(?:ca|wo|\w+?)n['’]t\b")
_UNSPACED_SCRIPT_PATTERN = regex.compile(
    r"(?<=[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]) (?=[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
)

type Ngram = tuple[str, ...]


def split_words(text: str) -> Ngram:
    """Tokenize `text`, joining a negation to the word it negates, so that "not red" is not "red"."""
    tokens = tokenize(_CONTRACTION_PATTERN.sub("not", text.lower()))
    words: list[str] = []
    is_negated = False
    for word in [word for word in tokens if any(map(str.isalnum, word))] or tokens:
        words.append(f"{words.pop()} {word}" if is_negated else word)
        is_negated = word in _NEGATIONS or (is_negated and word in _STOP_WORDS)
    return tuple(words)


def list_content_words(text: str) -> list[str]:
    return [word for word in split_words(text) if word not in _STOP_WORDS]


def _iterate_ngrams(words: Ngram, max_length: int) -> Iterator[Ngram]:
    return (
        words[start : start + size]
        for size in range(1, max_length + 1)
        for start in range(len(words) - size + 1)
    )


def _extract_phrases(texts: Sequence[str]) -> list[Ngram]:
    counts: Counter[Ngram] = Counter()
    for text, text_count in Counter(texts).items():
        words = split_words(text)
        ngrams = [
            ngram
            for ngram in _iterate_ngrams(words, MAX_PHRASE_LENGTH)
            if not {ngram[0], ngram[-1]} & _STOP_WORDS
        ]
        for ngram in dict.fromkeys(ngrams or [words[:MAX_PHRASE_LENGTH]]):
            counts[ngram] += text_count
    min_count = int(np.clip(len(texts) // 30, 1, 4))
    # Drop a phrase if at least 90% of its occurrences are inside one longer phrase.
    subsumed_ngrams = {
        part
        for ngram, count in counts.items()
        for part in _iterate_ngrams(ngram, len(ngram) - 1)
        if count >= max(min_count, 0.9 * counts[part])
    }
    ranked_ngrams = sorted(counts, key=lambda ngram: (-counts[ngram], ngram))
    return [
        ngram
        for ngram in ranked_ngrams
        if ngram and counts[ngram] >= min_count and ngram not in subsumed_ngrams
    ][:MAX_PHRASES]


@serializable("translate.phrase_encoder", {"phrases": "phrases"})
@dataclass
class PhraseEncoder:
    phrases: list[str]

    @staticmethod
    def fit(texts: Sequence[str], phrases: Iterable[str] = ()) -> PhraseEncoder:
        """Use `phrases` if any are given, and otherwise extract phrases from `texts`."""
        user_phrases = [*dict.fromkeys(filter(None, map(str.strip, phrases)))]
        return PhraseEncoder(
            user_phrases
            or [_UNSPACED_SCRIPT_PATTERN.sub("", " ".join(ngram)) for ngram in _extract_phrases(texts)]
        )

    @cached_property
    def _phrase_ids(self) -> dict[Ngram, int]:
        return {split_words(phrase): index for index, phrase in enumerate(self.phrases)}

    def find_phrases(self, texts: Cells) -> IntArray:
        """Return the indices of the phrases in each text, as one row per text, padded with PAD."""
        text_ids = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        max_length = max(map(len, self._phrase_ids), default=0)
        ngrams_by_text = (dict.fromkeys(_iterate_ngrams(split_words(text), max_length)) for text in text_ids)
        rows = [
            [self._phrase_ids[ngram] for ngram in ngrams if ngram in self._phrase_ids][:MAX_PHRASES_PER_TEXT]
            for ngrams in ngrams_by_text
        ]
        phrase_ids = np.full((len(rows), max([1, *map(len, rows)])), PAD)
        for padded_row, row in zip(phrase_ids, rows, strict=True):
            padded_row[: len(row)] = row
        return phrase_ids.take([text_ids[text] for text in texts], axis=0)

    def compute_features(self, texts: Cells) -> Any:
        return build_bag_matrix(self.find_phrases(texts), len(self.phrases) + 1)
