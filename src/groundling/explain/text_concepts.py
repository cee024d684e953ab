"""Concepts in text: words, parts of speech, overlap, and `NEIGHBORS`."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from groundling.data.array_types import IntArray
from groundling.explain.concepts import build_indicator_matrix
from groundling.text.sentence_encoder import BAG_OF_WORDS, SentenceEncoder, tag_parts_of_speech
from groundling.text.tokenization import tokenize

type ConceptBlock = tuple[list[str], Any]  # names, and examples x concepts

MAX_TEXT_VOCABULARY = 2_000
MAX_TOKEN_VOCABULARY = 20_000
MAX_PREVIOUS_WORDS = 500
MAX_NEIGHBORHOODS = 2_000
NEIGHBOR_COUNT = 5
OVERLAP_PERCENTAGES = (25, 50, 75)
PREFIX_BY_COLUMN = {"text": "", "premise": "pre:", "hypothesis": "hyp:"}


def extract_concept_word(name: str) -> str:
    """Return the word of a concept `name`, without its prefix or `NEIGHBORS(...)`."""
    for prefix in ("pre:", "hyp:", "previous:"):
        name = name.removeprefix(prefix)
    return name.removeprefix("NEIGHBORS(")[:-1] if name.startswith("NEIGHBORS(") else name


def _strip_space_marker(token: str) -> str:
    """Remove a tokenizer's leading-space marker from `token`."""
    return token.strip().lstrip("Ġ▁") or token or " "


class Vocabulary:
    """The most frequent words. `required_concepts` and `neighbors` reproduce a fitted model's concepts."""

    def __init__(
        self,
        counts: Counter[str],
        size: int,
        encoder: SentenceEncoder,
        required_concepts: Collection[str] = (),
        neighbors: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        frequent = [word for word in ranked[:size] if counts[word] > 1]
        self.neighbors = dict(_find_nearest_words(frequent, encoder) if neighbors is None else neighbors)
        neighbor_words = (word for words in self.neighbors.values() for word in words)
        self.words = [
            *dict.fromkeys(
                [*frequent, *sorted(map(extract_concept_word, required_concepts)), *neighbor_words]
            )
        ]
        self.word_indices = {word: index for index, word in enumerate(self.words)}

    def build_blocks(
        self, example_indices: Any, text_ids: IntArray, texts: Sequence[str], example_count: int, prefix: str
    ) -> Iterator[ConceptBlock]:
        """Yield the word, part-of-speech and `NEIGHBORS` concepts.

        Token `i` is in example `example_indices[i]`, and its text is `texts[text_ids[i]]`.
        """
        word_indices = np.array([self.word_indices.get(text.casefold(), -1) for text in texts], np.int64)
        words = build_indicator_matrix(
            example_indices, word_indices[text_ids], (example_count, len(self.words))
        )
        yield [prefix + word for word in self.words], words
        tags, tag_ids = np.unique(
            tag_parts_of_speech([text.casefold() for text in texts]), return_inverse=True
        )
        yield (
            [f"{prefix}tag:{tag}" for tag in tags],
            build_indicator_matrix(example_indices, tag_ids[text_ids], (example_count, len(tags))),
        )
        pairs = [
            (self.word_indices[word], index)
            for index, neighbors in enumerate(self.neighbors.values())
            for word in neighbors
        ]
        members, centers = np.reshape(pairs, (-1, 2)).T
        neighborhoods = build_indicator_matrix(members, centers, (len(self.words), len(self.neighbors)))
        yield [f"{prefix}NEIGHBORS({word})" for word in self.neighbors], words @ neighborhoods


def _find_nearest_words(words: Sequence[str], encoder: SentenceEncoder) -> dict[str, list[str]]:
    """Map each word to itself and its `NEIGHBOR_COUNT` nearest neighbors by cosine similarity."""
    words = [word for word in words if word.isalpha()][:MAX_NEIGHBORHOODS]
    if encoder.name == BAG_OF_WORDS or len(words) <= 4 * NEIGHBOR_COUNT:
        return {}
    vectors = encoder(words)
    cosines = vectors @ vectors.T + np.eye(len(words))
    order = np.argsort(-cosines, 1, kind="stable")[:, : NEIGHBOR_COUNT + 1]
    return {
        word: [words[index] for index in neighbor_indices]
        for word, neighbor_indices in zip(words, order, strict=True)
    }


def _factorize_texts(texts: Sequence[str]) -> tuple[IntArray, list[str]]:
    """Return an id for each of `texts`, and the distinct texts that the ids index."""
    id_by_text: dict[str, int] = {}
    return np.array([id_by_text.setdefault(text, len(id_by_text)) for text in texts], np.int64), list(
        id_by_text
    )


def build_token_concepts(
    texts: Sequence[str], documents: IntArray, **settings: Any
) -> tuple[list[ConceptBlock], Vocabulary]:
    """Build concepts with each token as an example, including its case, position and previous word."""
    text_ids, raw_texts = _factorize_texts(texts)
    distinct = [*map(_strip_space_marker, raw_texts)]
    counts = Counter[str]()
    token_indices = np.arange(len(texts))
    for text, count in zip(distinct, np.bincount(text_ids).tolist(), strict=True):
        counts[text.casefold()] += count
    vocabulary = Vocabulary(counts, MAX_TOKEN_VOCABULARY, **settings)
    blocks = [*vocabulary.build_blocks(token_indices, text_ids, distinct, len(texts), "")]
    is_capitalized = np.array([text[0].isupper() for text in distinct])[text_ids]
    is_first = np.r_[True, documents[1:] != documents[:-1]]
    blocks.append((["case:capital", "position:first"], np.stack([is_capitalized, is_first], 1)))
    required_words = (
        extract_concept_word(name)
        for name in settings.get("required_concepts", ())
        if name.startswith("previous:")
    )
    previous_words = [*dict.fromkeys([*vocabulary.words[:MAX_PREVIOUS_WORDS], *required_words])]
    shift_matrix = build_indicator_matrix(
        token_indices[1:], np.where(is_first[1:], -1, token_indices[:-1]), (len(texts), len(texts))
    )
    previous = shift_matrix @ blocks[0][1][:, [vocabulary.word_indices[word] for word in previous_words]]
    return [*blocks, ([f"previous:{word}" for word in previous_words], previous)], vocabulary


def build_text_concepts(
    text_columns: Mapping[str, Sequence[str]], **settings: Any
) -> tuple[list[ConceptBlock], Vocabulary]:
    """Build concepts with each text, or each premise and hypothesis pair, as an example."""
    tokens_by_column = {
        name: [tokenize(text.casefold()) for text in texts] for name, texts in text_columns.items()
    }
    counts = Counter(
        word for token_lists in tokens_by_column.values() for tokens in token_lists for word in tokens
    )
    vocabulary = Vocabulary(counts, MAX_TEXT_VOCABULARY, **settings)
    blocks: list[ConceptBlock] = []
    for name, token_lists in tokens_by_column.items():
        text_ids, distinct = _factorize_texts([word for tokens in token_lists for word in tokens])
        examples = np.repeat(np.arange(len(token_lists)), [*map(len, token_lists)])
        blocks += vocabulary.build_blocks(
            examples, text_ids, distinct, len(token_lists), PREFIX_BY_COLUMN[name]
        )
    if len(tokens_by_column) == 2:
        pairs = zip(*(map(set, token_lists) for token_lists in tokens_by_column.values()), strict=True)
        overlaps = np.array(
            [
                100 * len(premise & hypothesis) / max(len(premise | hypothesis), 1)
                for premise, hypothesis in pairs
            ]
        )
        blocks.append(
            (
                [f"overlap>{percentage}%" for percentage in OVERLAP_PERCENTAGES],
                overlaps[:, None] > OVERLAP_PERCENTAGES,
            )
        )
    return blocks, vocabulary
