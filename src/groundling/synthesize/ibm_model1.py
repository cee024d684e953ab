"""IBM Model 1 (Brown et al. 1993), from the symbols of a program to the words of its description."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.text.tokenization import tokenize

MAX_VOCABULARY = 3000  # the most frequent words are kept
MAX_WORDS = 60  # a description is truncated to this length
EM_ITERATIONS = 12
SMOOTHING = 1.0  # pseudo-count of alignments per symbol, distributed by word frequency
NULL_PROBABILITY = 0.4  # prior probability that a word aligns with no symbol
EXCLUSIVITY_WEIGHT = 0.1

type SentencePair = tuple[Sequence[int], Sequence[int]]  # symbol ids and word ids


def split_words(text: str, max_words: int = MAX_WORDS) -> list[str]:
    return [token.casefold() for token in tokenize(text)[:max_words]]


class Vocabulary:
    """Maps words to ids. The last id is for all unknown words."""

    def __init__(self, sentences: Sequence[Sequence[str]]) -> None:
        counts = Counter(word for sentence in sentences for word in sentence)
        self.words = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_VOCABULARY]
        self._word_ids = {word: index for index, word in enumerate(self.words)}
        word_counts = np.array([*(counts[word] for word in self.words), 1.0])
        self.frequencies = word_counts / word_counts.sum()

    def encode_words(self, sentence: Sequence[str]) -> list[int]:
        return [self._word_ids.get(word, len(self.words)) for word in sentence]


@dataclass
class IbmModel1:
    counts: Float64Array  # [symbol, word]: expected alignment counts
    frequencies: Float64Array
    null_probabilities: Float64Array  # [word]: joint probability of the word and the null alignment

    @staticmethod
    def fit(
        pairs: Sequence[SentencePair], symbol_count: int, frequencies: Float64Array, fits_null: bool = False
    ) -> IbmModel1:
        """Fit by expectation-maximization.

        Unless `fits_null`, the null distribution stays proportional to `frequencies`, so that it cannot
        explain a word away entirely.
        """
        model = IbmModel1(
            np.zeros((symbol_count, len(frequencies))), frequencies, NULL_PROBABILITY * frequencies
        )
        links = _AlignmentLinks(pairs)
        if not len(links.symbols):
            return model
        for _ in range(3 * EM_ITERATIONS if fits_null else EM_ITERATIONS):
            flat_indices = links.symbols * len(frequencies) + links.words
            responsibilities = model._compute_responsibilities(links)
            model.counts = np.bincount(flat_indices, responsibilities, model.counts.size).reshape(
                symbol_count, -1
            )
            if fits_null:
                null_counts = np.bincount(links.words, links.weights - responsibilities, len(frequencies))
                model.null_probabilities = (null_counts + SMOOTHING * frequencies) / (
                    links.weights.sum() + 2 * SMOOTHING
                )
        return model

    def _compute_probabilities(self, links: _AlignmentLinks) -> tuple[Float64Array, Float64Array]:
        """Return the probability of each link, and the total probability of each word token."""
        aligned = self.counts[links.symbols, links.words] + SMOOTHING * self.frequencies[links.words]
        totals = self.counts.sum(axis=1)[links.symbols] + SMOOTHING
        link_probabilities = (1 - self.null_probabilities.sum()) * links.weights * aligned / totals
        return link_probabilities, np.bincount(
            links.tokens, link_probabilities + links.weights * self.null_probabilities[links.words]
        )

    def _compute_responsibilities(self, links: _AlignmentLinks) -> Float64Array:
        link_probabilities, token_probabilities = self._compute_probabilities(links)
        return link_probabilities / token_probabilities[links.tokens]

    def compute_log_likelihoods(self, pairs: Sequence[SentencePair]) -> Float64Array:
        """Return the log-likelihood of each word token in `pairs`, given its program."""
        return np.log(self._compute_probabilities(_AlignmentLinks(pairs))[1])

    def with_exclusivity(self, unsolved_sentences: Sequence[Sequence[int]]) -> IbmModel1:
        """Return a copy with pseudo-counts for the words of `unsolved_sentences` (mutual exclusivity).

        Half of the mass is uniform over symbols, and half goes to the symbols that have few alignments.
        """
        word_counts = np.bincount(
            [word for words in unsolved_sentences for word in words], minlength=len(self.frequencies)
        )
        smoothing_fractions = SMOOTHING / (self.counts.sum(axis=1) + SMOOTHING)
        symbol_weights = 1 / len(smoothing_fractions) + smoothing_fractions / smoothing_fractions.sum()
        return replace(self, counts=self.counts + np.outer(symbol_weights, EXCLUSIVITY_WEIGHT * word_counts))

    def compute_lifts(self, words: Sequence[int], excluded_program: Sequence[int] = ()) -> Float64Array:
        """Return P(word | symbol) / P(word), of shape (symbols, len(words)).

        `excluded_program` holds the symbol ids of a training program whose description was `words`. Its
        alignments are subtracted (leave-one-out).
        """
        counts = self.counts[:, words]
        totals = self.counts.sum(axis=1)
        background = self.frequencies[words]
        if excluded_program and words:
            responsibilities = np.zeros_like(counts)
            responsibilities[[*Counter(excluded_program)]] = (
                self._compute_responsibilities(_AlignmentLinks([(excluded_program, words)]))
                .reshape(len(words), -1)
                .T
            )
            counts = np.maximum(counts - responsibilities @ np.equal.outer(words, words), 0)
            totals = np.maximum(totals - responsibilities.sum(axis=1), 0)
        return np.asarray((counts / background + SMOOTHING) / (totals[:, None] + SMOOTHING))

    def find_top_words(self, symbol: int, count: int) -> list[int]:
        """Return up to `count` word ids that align with `symbol` most often, and above chance."""
        fractions = self.counts[symbol, :-1] / max(self.counts[symbol].sum(), 1e-9)
        scores = fractions * np.log(np.maximum(fractions / self.frequencies[:-1], 1))
        best = np.argsort(-scores, kind="stable")[:count]
        return [int(word) for word in best if scores[word] > max(0.4 * scores[best[0]], 0.02)]

    def sample_description(self, symbols: Sequence[int], length: int, rng: np.random.Generator) -> list[int]:
        aligned = self.counts[[*symbols]] + SMOOTHING * self.frequencies
        probabilities = (aligned / aligned.sum(axis=1, keepdims=True)).mean(axis=0)
        probabilities = (1 - self.null_probabilities.sum()) * probabilities + self.null_probabilities
        return [*map(int, rng.choice(len(probabilities), length, p=probabilities))]


class _AlignmentLinks:
    """Parallel arrays with an element for each pair of a word token and a distinct symbol of its program."""

    def __init__(self, pairs: Sequence[SentencePair]) -> None:
        bags = [(Counter(symbols), len(symbols), len(words)) for symbols, words in pairs]
        link_counts = np.array([len(bag) for bag, _, word_count in bags for _ in range(word_count)], int)
        self.symbols = np.array(
            [symbol for bag, _, word_count in bags for symbol in [*bag] * word_count], int
        )
        self.words = np.array([word for _, words in pairs for word in words], int).repeat(link_counts)
        self.tokens = np.arange(len(link_counts)).repeat(link_counts)
        self.weights = np.array(
            [count / size for bag, size, word_count in bags for count in [*bag.values()] * word_count]
        )
