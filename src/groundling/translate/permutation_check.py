"""A permutation test of dependence between texts and situations, for logs too small to split."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.translate.phrase_encoder import list_content_words

MIN_TEXT_COUNT = 12
MIN_RECURRING_FRACTION = 0.6  # of the words; a glossary, with one text for each meaning, cannot be tested
MAX_DOCUMENT_FREQUENCY = 0.8  # a word in more of the texts is part of a template
PERMUTATION_COUNT = 999
SIGNIFICANCE_LEVEL = 0.05


def _standardize_columns(features: Float32Array) -> Float32Array:
    standardized: Float32Array = (features - features.mean(0)) / features.std(0).clip(1e-6)
    return standardized


def are_texts_unrelated(texts: Sequence[str], situations: Float32Array, rng: np.random.Generator) -> bool:
    """Return whether words recur enough to test, and correlate with `situations` only at chance level."""
    word_sets = [{*list_content_words(text)} for text in texts]
    counts = Counter(word for words in word_sets for word in words)
    counts = Counter(
        {word: count for word, count in counts.items() if count <= MAX_DOCUMENT_FREQUENCY * len(texts)}
    )
    recurring_words = sorted(word for word, count in counts.items() if count > 1)
    if (
        len(texts) < MIN_TEXT_COUNT
        or sum(map(counts.__getitem__, recurring_words)) <= MIN_RECURRING_FRACTION * counts.total()
    ):
        return False
    occurrences = _standardize_columns(
        np.array([[word in words for word in recurring_words] for words in word_sets], "f")
    )
    situations = _standardize_columns(situations)
    orders = [np.arange(len(texts)), *(rng.permutation(len(texts)) for _ in range(PERMUTATION_COUNT))]
    # The fourth power emphasizes a few strong correlations, as between a word and the attribute it names.
    statistics = np.array([np.square(np.square(occurrences[order].T @ situations)).sum() for order in orders])
    return bool(np.mean(statistics >= statistics[0] * (1 - 1e-5)) > SIGNIFICANCE_LEVEL)
