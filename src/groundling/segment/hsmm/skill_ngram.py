"""An n-gram model of skill sequences, with the history length selected by leave-one-out likelihood."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.data.serialization import serializable

HISTORY_LENGTHS = (1, 2, 3, 4)
CONCENTRATIONS = (0.3, 1.0, 3.0, 10.0, 100.0)  # pseudo-counts for backing off to a shorter history
PRIOR_WEIGHTS = (0.0, 0.5, 1.0)
SKIP_SMOOTHING = 3.0
MAX_CONTEXTS = 64  # in addition to one for each skill
MAX_VALIDATION_SEQUENCES = 100  # sequences used to select the hyperparameters
HISTORY_PENALTY = 0.03  # nats per prediction, for each skill of history

Context = tuple[int, ...]


@serializable(
    "segment.skill_ngram", {"last_skills": "latest", "successors": "successors", "probabilities": "chances"}
)
class SkillNgram(NamedTuple):
    """An automaton. Context 0 is the start, and the last column of `probabilities` is the end."""

    last_skills: IntArray  # the skill that each context ends with
    successors: IntArray  # contexts x skills
    probabilities: Float64Array  # contexts x (skills + 1)

    @staticmethod
    def build_uniform(skill_count: int) -> SkillNgram:
        """Return a model in which every skill is equally likely to follow any other."""
        probabilities = np.hstack(
            [1 - 0.999 * np.eye(skill_count + 1, skill_count, -1), np.ones((skill_count + 1, 1))]
        )
        successors = np.tile(np.arange(1, skill_count + 1), (skill_count + 1, 1))
        return SkillNgram(
            np.arange(-1, skill_count), successors, probabilities / probabilities.sum(axis=1, keepdims=True)
        )


def _list_ngrams(sequence: Sequence[int], history_length: int) -> list[tuple[Context, int]]:
    """Return (context, skill) pairs. -1 marks the start or the end, and -2 an unannotated gap."""
    padded = (-1, *sequence, -1)
    ngrams = []
    for position in range(1, len(padded)):
        context = padded[max(position - history_length, 0) : position]
        while -2 in context:
            context = context[1:]
        if padded[position] != -2:
            ngrams.append((context, padded[position]))
    return ngrams


def _count_ngrams(sequences: Sequence[Sequence[int]], skill_count: int) -> dict[Context, Float64Array]:
    ngram_counts = Counter(
        ngram for sequence in sequences for ngram in _list_ngrams(sequence, max(HISTORY_LENGTHS))
    )
    counts: dict[Context, Float64Array] = {}
    for (context, skill), count in ngram_counts.items():
        for start in range(len(context) + 1):
            counts.setdefault(context[start:], np.zeros(skill_count + 1))[skill] += count
    return counts


def smooth_backoff_counts(
    backoff_counts: Float64Array, concentration: float, prior_ratios: Float64Array | float = 1.0
) -> Float64Array:
    """Return the probabilities of the next skill, with each order as the Dirichlet prior of the next.

    `backoff_counts[n]` has the counts that follow the last n skills. `prior_ratios` is the ratio of each
    skill's probability under an external prior to its base rate.
    """
    probabilities = (backoff_counts[0] + 1) * prior_ratios
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    for counts in backoff_counts[1:]:
        probabilities = (counts + concentration * probabilities) / (
            counts.sum(axis=-1, keepdims=True) + concentration
        )
    return np.asarray(probabilities)


def estimate_skip_transitions(sequences: Sequence[Sequence[int]], skill_count: int) -> Float64Array:
    """Return skills x skills: the distribution of the skills 2 to 6 positions later, which follow a skipped
    step.
    """
    counts = np.full((skill_count, skill_count), SKIP_SMOOTHING)
    for steps in (np.array(sequence, int) for sequence in sequences):
        for lag in range(2, 7):
            is_known = (steps[:-lag] >= 0) & (steps[lag:] >= 0)
            np.add.at(counts, (steps[:-lag][is_known], steps[lag:][is_known]), 0.5 ** (lag - 2))
    return np.asarray(counts / counts.sum(axis=1, keepdims=True))


def _stack_backoff_counts(
    counts: dict[Context, Float64Array], context: Context, skill_count: int
) -> Float64Array:
    backoff_counts = np.zeros((max(HISTORY_LENGTHS) + 1, skill_count + 1))
    for length in range(len(context) + 1):
        backoff_counts[length] = counts.get(context[len(context) - length :], 0)
    return backoff_counts


def _select_hyperparameters(
    sequences: Sequence[Sequence[int]],
    skill_count: int,
    skip_ratios: Float64Array,
    prior_ratios: Float64Array,
) -> tuple[int, float, float]:
    """Return the history length, concentration and prior weight with the best leave-one-out likelihood."""
    if len(sequences) < 2:
        return 1, 1.0, 1.0
    counts = _count_ngrams(sequences, skill_count)
    held_out_counts, outcomes, last_skills = [], [], []
    for sequence in sequences:
        sequence_counts = _count_ngrams([sequence], skill_count)
        for context, skill in _list_ngrams(sequence, max(HISTORY_LENGTHS))[:200]:
            held_out_counts.append(
                _stack_backoff_counts(counts, context, skill_count)
                - _stack_backoff_counts(sequence_counts, context, skill_count)
            )
            outcomes.append(skill)
            last_skills.append(context[-1] if context else -1)
    backoff_counts = np.stack(held_out_counts, axis=1)

    def score_settings(settings: tuple[int, float, float]) -> float:
        history_length, concentration, weight = settings
        probabilities = smooth_backoff_counts(
            backoff_counts[: history_length + 1],
            concentration,
            skip_ratios[last_skills] * prior_ratios[last_skills] ** weight,
        )
        return (
            float(np.log(probabilities[np.arange(len(outcomes)), outcomes]).mean())
            - HISTORY_PENALTY * history_length
        )

    return max(
        product(HISTORY_LENGTHS, CONCENTRATIONS, PRIOR_WEIGHTS if np.ptp(prior_ratios) else (0,)),
        key=score_settings,
    )


def fit_skill_ngram(
    sequences: Sequence[Sequence[int]], skill_count: int, prior: Float64Array | None = None
) -> SkillNgram:
    """Fit to `sequences`. `prior[i, j]` is the ratio of P(skill j follows skill i) to the base rate of j."""
    counts = _count_ngrams(sequences, skill_count)
    skip_ratios, prior_ratios = np.ones((2, skill_count + 1, skill_count + 1))
    if prior is not None:
        unigram_counts = _stack_backoff_counts(counts, (), skill_count)[0, :-1] + 1
        skip_ratios[:-1, :-1] = (
            estimate_skip_transitions(sequences, skill_count) * unigram_counts.sum() / unigram_counts
        )
        prior_ratios[:-1, :-1] = prior
    history_length, concentration, weight = _select_hyperparameters(
        sequences[:MAX_VALIDATION_SEQUENCES], skill_count, skip_ratios, prior_ratios
    )
    long_contexts = [context for context in counts if 1 < len(context) <= history_length]
    long_contexts.sort(key=lambda context: (-counts[context].sum(), len(context), context))
    contexts = [(skill,) for skill in range(-1, skill_count)] + long_contexts[:MAX_CONTEXTS]
    context_indices = {context: index for index, context in enumerate(contexts)}

    def find_longest_suffix(context: Context) -> int:
        return context_indices[context] if context in context_indices else find_longest_suffix(context[1:])

    last_skills = np.array([context[-1] for context in contexts])
    backoff_counts = np.stack(
        [_stack_backoff_counts(counts, context, skill_count) for context in contexts], axis=1
    )
    return SkillNgram(
        last_skills,
        np.array(
            [[find_longest_suffix((*context, skill)) for skill in range(skill_count)] for context in contexts]
        ),
        smooth_backoff_counts(
            backoff_counts, concentration, skip_ratios[last_skills] * prior_ratios[last_skills] ** weight
        ),
    )
