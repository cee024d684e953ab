"""Published translation scores for all source-candidate pairs, computed by matrix products.

Sources s and candidates c are evaluated on the same probes. A probe is a situation x with a distractor.
Following Andreas, Dragan and Klein (2017), an utterance m has weights w(x) proportional to p(m | x), and
induces a belief b(x), the probability of x against its distractor. Each score function returns a (sources,
candidates) matrix in which higher is better.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from groundling.data.array_types import Float32Array


def sigmoid(values: Float32Array) -> Float32Array:
    return 1 / (1 + np.exp(-values.clip(-30, 30)))  # type: ignore[no-any-return]


@dataclass
class Beliefs:
    """The weights and beliefs that utterances induce, as (utterances, probes) matrices."""

    weights: Float32Array  # each row sums to 1
    log_odds: Float32Array  # log b / (1 - b)
    priors: Float32Array  # p(m), as a column

    @cached_property
    def probabilities(self) -> Float32Array:
        return sigmoid(self.log_odds)

    @cached_property
    def log_complement(self) -> Float32Array:
        """log (1 - b)."""
        return -np.maximum(self.log_odds, 0) - np.log1p(np.exp(-np.abs(self.log_odds).clip(max=30)))

    @cached_property
    def negative_entropy(self) -> Float32Array:
        """The negative entropy of each belief.

        KL(p || q) = p.negative_entropy - q.log_complement - p.probabilities * q.log_odds.
        """
        return self.probabilities * self.log_odds + self.log_complement

    @cached_property
    def weighted_terms(self) -> tuple[Float32Array, Float32Array, Float32Array]:
        """`log_complement`, `log_odds` and `probabilities`, each multiplied by `weights`."""
        return (
            self.weights * self.log_complement,
            self.weights * self.log_odds,
            self.weights * self.probabilities,
        )


def compute_paper_scores(source: Beliefs, candidate: Beliefs) -> Float32Array:
    """Return the negative mean of KL(b_s || b_c), weighted by p(s | x) p(c | x)."""
    weighted_log_complement, weighted_log_odds, _ = candidate.weighted_terms
    total = (
        (source.weights * source.negative_entropy) @ candidate.weights.T
        - source.weights @ weighted_log_complement.T
        - (source.weights * source.probabilities) @ weighted_log_odds.T
    )
    return -total / (source.weights @ candidate.weights.T)  # type: ignore[no-any-return]


def compute_released_scores(source: Beliefs, candidate: Beliefs) -> Float32Array:
    """Return the negative mean of KL(b_c || b_s), weighted by p(s | x) + p(c | x)."""
    weighted_log_complement, weighted_log_odds, _ = source.weighted_terms
    source_term = (
        source.weights @ candidate.negative_entropy.T
        - weighted_log_complement.sum(1, keepdims=True)
        - weighted_log_odds @ candidate.probabilities.T
    )
    candidate_term = (
        np.vecdot(candidate.weights, candidate.negative_entropy)
        - source.log_complement @ candidate.weights.T
        - source.log_odds @ candidate.weighted_terms[2].T
    )
    source_fraction = source.priors / (source.priors + candidate.priors.T)
    return -source_fraction * source_term - (1 - source_fraction) * candidate_term  # type: ignore[no-any-return]


def compute_direct_scores(source: Beliefs, candidate: Beliefs) -> Float32Array:
    """Return co-occurrence scores, which are proportional to the sum over x of p(s | x) p(c | x)."""
    return (source.weights @ candidate.weights.T) * candidate.priors.T


PUBLISHED_METHODS: dict[str, Callable[[Beliefs, Beliefs], Float32Array]] = {
    "paper": compute_paper_scores,
    "released": compute_released_scores,
    "direct": compute_direct_scores,
}
