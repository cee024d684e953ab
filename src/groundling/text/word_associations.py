"""Statistically significant associations between words and discrete codes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from groundling.text.tokenization import tokenize

SIGNIFICANCE_LEVEL = 0.01
MAX_WORDS_PER_CODE = 4
UNEXPLAINED_LABEL = "(unexplained)"


def find_associated_words[Code: Hashable](
    codes: Sequence[Code], texts: Sequence[str]
) -> dict[Code, list[str]]:
    """Return, per code, the overrepresented words that occur in at least half its texts, by p-value.

    It uses Fisher's exact test, with a Bonferroni correction for all pairs of a code and a word.
    """
    from scipy.stats import hypergeom

    word_counts_by_code: dict[Code, Counter[str]] = defaultdict(Counter)
    for code, text in zip(codes, texts, strict=True):
        word_counts_by_code[code].update(dict.fromkeys(tokenize(text.casefold()), 1))
    code_counts = Counter(codes)
    word_counts = sum(word_counts_by_code.values(), Counter())
    associations = {}
    for code, counts in word_counts_by_code.items():
        words = [word for word, count in counts.items() if 2 * count >= code_counts[code]]
        p_values = hypergeom.sf(
            [counts[word] - 1 for word in words],
            len(texts),
            [word_counts[word] for word in words],
            code_counts[code],
        )
        ranked = sorted(zip(p_values, words, strict=True))[:MAX_WORDS_PER_CODE]
        associations[code] = [
            word
            for p_value, word in ranked
            if p_value * len(code_counts) * len(word_counts) < SIGNIFICANCE_LEVEL
        ]
    return associations
