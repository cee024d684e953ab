"""Few-shot classification of sentences into labels or codes, from as little as one sentence per label.

A query is compared with each training sentence by embedding and by word alignment. Each query word is
softly aligned to the most similar vocabulary words, so a synonym counts, unless a competing word matches
exactly.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float32Array
from groundling.errors import InputError
from groundling.runtime.thread_pools import limit_blas_threads
from groundling.text.contrast_words import (
    DESTINATION,
    SOURCE,
    STOP_WORDS,
    SUBJECT,
    ParsedSentence,
    has_contradiction,
    parse_sentence,
)
from groundling.text.embedding_cache import EmbeddingCache

SHORTLIST_SIZE = 300
BATCH_SIZE = 1024
ALIGNMENT_TEMPERATURE = 0.15
NULL_ALIGNMENT_COSINE = 0.2  # at this cosine, a word is as likely to align to no word
SOURCE_ROLE_WEIGHT = 0.4  # scales the cosines of a word that only names a source location
STOP_WORD_WEIGHT = 0.4
BASE_WORD_WEIGHT = 0.5
RIDGE_PENALTY = 0.5
COLLISION_MIN_COSINE = 0.75  # a sentence this similar to one of another label is checked for collisions
MAX_COLLISION_CHECKS = 200
COLLISION_MARGIN = 3.0  # two labels collide if their ranking scores differ by less
ROLE_SWAP_THRESHOLD = 0.4  # a greater `role_swap` counts as a contradiction
CONTRADICTION_PENALTY = 4.0  # subtracted from the acceptance score


class MatchFeatures(NamedTuple):
    """Features of a query against training sentences, with one value for each sentence."""

    cosine: Any  # of the sentence embeddings
    ridge_score: Any  # of a regression from embeddings to labels, which discounts what labels share
    missing_word: Any  # the weight of the sentence's most informative word that the query lacks
    extra_words: Any  # the importance of the query's words that belong to other labels
    order_inversion: Any
    role_swap: Any  # a subject and a destination are exchanged
    contradiction: Any
    role_similarity: Any  # the similarity of words with the same role
    shared_contrasts: Any  # the number of contrast values, such as top or open, that both have
    similarity_gap: Any  # how far its similarity is below that of the most similar sentence


# From `groundling bench matcher-settings`. The first ranks labels; the second accepts or rejects the best.
RANKING_WEIGHTS = MatchFeatures(7.3, 9.0, 0, -1.2, -6.0, -4.3, -4.2, 2.8, 1.7, -2.3)
ACCEPTANCE_WEIGHTS = MatchFeatures(4.9, 0.6, -1.3, -0.9, -1.3, -7.6, -0.9, 0, 0.4, -9.9)
ACCEPTANCE_THRESHOLD = 0.6


class SentenceClassifier:
    def __init__(self, texts: Sequence[str], labels: Sequence[int], vectors: EmbeddingCache) -> None:
        """`labels` has the zero-based label index of each of `texts`."""
        self.texts, self.labels, self.embeddings = texts, np.array(labels), vectors
        self.label_count = int(self.labels.max()) + 1
        self.parses = [*map(parse_sentence, texts)]
        self.vocabulary = sorted({word for parsed in self.parses for word in parsed.words})
        self._build_word_tables()
        # An older saved model lacks the vector of any sentence that `parse_sentence` normalizes differently,
        # and a local encoder's directory is given only after loading. The first query retries, and may raise.
        self._is_encoded = False
        with suppress(InputError):
            self._encode_training_texts()

    def _encode_training_texts(self) -> None:
        if not self._is_encoded:
            self.embeddings.prefetch(self.texts, keep=True)
            self._sentence_embeddings = self.embeddings[[parsed.normalized_text for parsed in self.parses]]
            self._word_embeddings = self.embeddings[self.vocabulary]
            self._is_encoded = True

    def _build_word_tables(self) -> None:
        """Weight each word by its frequency in one label's sentences and its rarity in the others'."""
        id_by_word = {word: index for index, word in enumerate(self.vocabulary)}
        label_sizes = np.bincount(self.labels)
        pair_counts = Counter(
            (label, word)
            for label, parsed in zip(self.labels.tolist(), self.parses, strict=True)
            for word in {*parsed.words}
        )
        total_frequency, max_frequency = np.zeros((2, len(id_by_word)))
        for (label, word), count in pair_counts.items():
            total_frequency[id_by_word[word]] += count / label_sizes[label]
            max_frequency[id_by_word[word]] = max(max_frequency[id_by_word[word]], count / label_sizes[label])
        specificity = np.log((self.label_count + 1) * max_frequency / total_frequency) / np.log(
            self.label_count + 1
        )
        base_weights = (BASE_WORD_WEIGHT + specificity) * [
            STOP_WORD_WEIGHT if word in STOP_WORDS else 1 for word in self.vocabulary
        ]
        self._word_importance = base_weights * max_frequency
        shape = (len(self.parses), max(len(parsed.words) for parsed in self.parses))
        self._word_ids = np.zeros(shape, int)
        self._word_weights = np.zeros(shape)
        self._word_roles = np.zeros(shape, int)
        for index, (label, parsed) in enumerate(zip(self.labels.tolist(), self.parses, strict=True)):
            word_ids = [id_by_word[word] for word in parsed.words]
            length = len(word_ids)
            self._word_ids[index] = word_ids + word_ids[-1:] * (
                shape[1] - length
            )  # padded with the last word
            self._word_roles[index, :length] = parsed.roles
            self._word_weights[index, :length] = base_weights[word_ids] * [
                pair_counts[label, word] / label_sizes[label] for word in parsed.words
            ]
        self._is_source_word = np.isin(np.arange(len(id_by_word)), self._word_ids[self._word_roles == SOURCE])
        self._normalized_weights = self._word_weights / self._word_weights.sum(1, keepdims=True)

    @cached_property
    def _ridge_coefficients(self) -> Float32Array:
        """Shape (dimensions, labels). Sentence weights nearly balance the labels."""
        vectors = self._sentence_embeddings
        weights = np.bincount(self.labels)[self.labels, None] ** -0.75
        sentence_count, dimension = vectors.shape
        if sentence_count < dimension:
            solution = np.linalg.solve(
                vectors @ vectors.T + RIDGE_PENALTY * np.diagflat(1 / weights), vectors
            )
        else:
            weighted = weights * vectors
            solution = weighted @ np.linalg.inv(weighted.T @ vectors + RIDGE_PENALTY * np.eye(dimension))
        sums = np.zeros((self.label_count, dimension), np.float32)
        np.add.at(sums, self.labels, solution)
        return sums.T

    def compute_features(self, text: str) -> tuple[NDArray[np.int64], MatchFeatures]:
        """Return the indices of the shortlisted training sentences for a prefetched `text`, and features."""
        with limit_blas_threads():  # where a core is busy, threads make this 20 times slower
            return self._compute_features(text)

    def _compute_features(self, text: str) -> tuple[NDArray[np.int64], MatchFeatures]:
        query = parse_sentence(text)
        [query_embedding] = self.embeddings[[query.normalized_text]]
        cosines = self.embeddings[query.words] @ self._word_embeddings.T
        roles = np.array(query.roles)
        cosines *= np.where((roles == SOURCE)[:, None] & ~self._is_source_word, SOURCE_ROLE_WEIGHT, 1)
        sentence_cosines = self._sentence_embeddings @ query_embedding
        is_content = np.array([word not in STOP_WORDS for word in query.words])
        best_cosines = cosines.max(0)[self._word_ids]
        word_coverage = (best_cosines * self._normalized_weights).sum(1)
        similarities = sentence_cosines + word_coverage
        rows = np.argsort(-similarities, kind="stable")[:SHORTLIST_SIZE]
        word_ids = self._word_ids[rows]
        normalized_weights = self._normalized_weights[rows]
        weights = self._word_weights[rows]

        alignment_weights = np.exp((cosines - NULL_ALIGNMENT_COSINE) / ALIGNMENT_TEMPERATURE)
        alignments = alignment_weights / (
            1 + alignment_weights.sum(1, keepdims=True)
        )  # query words x vocabulary
        word_alignments = alignments[:, word_ids].transpose(1, 2, 0)  # sentences x their words x query words
        best_alignments = word_alignments.max(2)
        is_first = ~np.tril(word_ids[:, :, None] == word_ids[:, None], -1).any(2)
        matched_importance = (best_alignments * self._word_importance[word_ids] * is_first).sum(1)
        extra_words = alignments.max(0) @ self._word_importance - matched_importance

        weighted_alignments = (
            word_alignments
            * (word_alignments == best_alignments[..., None])
            * weights.clip(max=0.7)[..., None]
        )
        is_later = np.triu(np.ones((len(query.words),) * 2), 1)
        # For each pair of a sentence's words, the evidence that the first precedes the second in the query.
        precedes = weighted_alignments @ is_later @ weighted_alignments.transpose(0, 2, 1)
        inversions = np.triu(precedes.transpose(0, 2, 1) - precedes, 1).clip(0).max((1, 2))
        subject_scores, destination_scores = (
            (weighted_alignments * is_content * (roles == role)).max(2) for role in (SUBJECT, DESTINATION)
        )
        sentence_roles = self._word_roles[rows]
        role_shift = destination_scores - subject_scores
        role_swaps = np.sqrt(
            (role_shift * (sentence_roles == SUBJECT)).max(1).clip(0)
            * (-role_shift * (sentence_roles == DESTINATION)).max(1).clip(0)
        )
        return rows, MatchFeatures(
            sentence_cosines[rows],
            (query_embedding @ self._ridge_coefficients)[self.labels[rows]],
            ((1 - best_cosines[rows]) * weights).max(1) / weights.max(1),
            extra_words,
            np.sqrt(inversions),
            role_swaps,
            np.array([_are_contradictory(query, self.parses[row]) for row in rows], float),
            (
                np.where(sentence_roles == roles[:, None, None], cosines[:, word_ids], 0).max(0)
                * normalized_weights
            ).sum(1),
            np.array([len(query.contrast_values & self.parses[row].contrast_values) for row in rows], float),
            similarities[rows[0]] - similarities[rows],
        )

    def predict_proba(self, texts: Sequence[str]) -> Iterator[Float32Array]:
        """Yield each text's label probabilities. The remainder to 1 is the probability that no label fits."""
        self._encode_training_texts()
        for batch in batched(texts, BATCH_SIZE, strict=False):
            self.embeddings.prefetch(text for text in batch if not self._find_exact_matches(text))
            yield from map(self._compute_probabilities, batch)

    @cached_property
    def _indices_by_words(self) -> dict[tuple[str, ...], list[int]]:
        indices: dict[tuple[str, ...], list[int]] = {}
        for index, parsed in enumerate(self.parses):
            indices.setdefault(parsed.words, []).append(index)
        return indices

    def _find_exact_matches(self, text: str) -> list[int]:
        """Return the indices of the training sentences that have the same words as `text`."""
        return self._indices_by_words.get(parse_sentence(text).words, [])

    def _compute_probabilities(self, text: str) -> Float32Array:
        if exact_matches := self._find_exact_matches(text):
            return (
                np.bincount(self.labels[exact_matches], minlength=self.label_count) / len(exact_matches)
            ).astype(np.float32)
        rows, features = self.compute_features(text)
        ranking_scores = np.dot(RANKING_WEIGHTS, features)
        scores = np.full(self.label_count, -np.inf)
        np.maximum.at(scores, self.labels[rows], ranking_scores)
        acceptance_scores = np.dot(ACCEPTANCE_WEIGHTS, features) - CONTRADICTION_PENALTY * np.maximum(
            features.contradiction, features.role_swap > ROLE_SWAP_THRESHOLD
        )
        label_weights = np.exp(scores - scores.max())
        acceptance = acceptance_scores[ranking_scores.argmax()]
        return np.asarray(
            label_weights / label_weights.sum() / (1 + np.exp(ACCEPTANCE_THRESHOLD - acceptance)), np.float32
        )

    def find_collisions(self) -> list[tuple[int, int]]:
        """Return, for each pair of confusable labels, the indices of two sentences that collide."""
        self._encode_training_texts()
        collisions: dict[frozenset[int], tuple[int, int]] = {}
        for indices in self._indices_by_words.values():
            for first, second in pairwise(sorted(indices, key=self.labels.__getitem__)):
                collisions.setdefault(frozenset(self.labels[[first, second]].tolist()), (first, second))
        sampled = np.arange(len(self.labels))[:: 1 + len(self.labels) ** 2 // 10**8]
        max_cosines = np.concatenate(
            [
                (
                    (self._sentence_embeddings[chunk] @ self._sentence_embeddings.T)
                    * (self.labels[chunk, None] != self.labels)
                ).max(1)
                for chunk in np.array_split(sampled, 1 + len(sampled) // 256)
            ]
        )
        check_count = min(MAX_COLLISION_CHECKS, (max_cosines > COLLISION_MIN_COSINE).sum())
        for index in sampled[np.argsort(-max_cosines, kind="stable")[:check_count]].tolist():
            rows, features = self.compute_features(self.texts[index])
            # The regression is excluded, since it was fitted to separate these very sentences.
            ranking_scores = np.dot(RANKING_WEIGHTS._replace(ridge_score=0), features)
            for row in rows[ranking_scores > ranking_scores.max() - COLLISION_MARGIN].tolist():
                collisions.setdefault(frozenset(self.labels[[index, row]].tolist()), (index, row))
        return [pair for labels, pair in collisions.items() if len(labels) == 2]


def _are_contradictory(first: ParsedSentence, second: ParsedSentence) -> bool:
    return first.is_negated != second.is_negated or has_contradiction(
        first.contrast_values, second.contrast_values
    )
