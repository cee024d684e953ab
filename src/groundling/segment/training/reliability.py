"""Reliability and confusion of an HSMM's skills, estimated on the annotated episodes."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.runtime.progress import Deadline
from groundling.segment.hsmm.model import Hsmm, ParsedEpisode
from groundling.segment.training.tuning import (
    FOLD_COUNT,
    MAX_TRAINING_FRAMES,
    MAX_VALIDATION_FRAMES,
    subsample_examples,
)

FULL_RELIABILITY_PRECISION = 0.85
MAX_RELIABILITY_FRAMES = 50_000
PRIOR_SEGMENT_COUNT = 3  # the weight of the prior that similar skills are confused at random


def _count_confusions(hsmm: Hsmm, examples: Iterable[ParsedEpisode]) -> Float64Array:
    """Return the number of annotated frames for each parsed skill (rows) and annotated skill (columns)."""
    counts = np.zeros((hsmm.skill_count, hsmm.skill_count))
    for encoded, parse in examples:
        expected, actual = (
            p.to_frame_states(encoded.frame_count) // hsmm.phase_count
            for p in (parse, hsmm.parse_episode(encoded))
        )
        np.add.at(counts, (actual[expected >= 0], expected[expected >= 0]), 1)
    return counts


def estimate_reliability(hsmm: Hsmm, examples: Sequence[ParsedEpisode], groups: IntArray) -> Float64Array:
    """Return a factor for each skill, below 1 if `hsmm` predicts it where another group is annotated."""
    counts = _count_confusions(hsmm, subsample_examples(examples, MAX_RELIABILITY_FRAMES))
    is_same_group = groups[:, None] == groups
    precision = (1 + is_same_group @ (counts * is_same_group).sum(axis=1)) / (
        1 + is_same_group @ counts.sum(axis=1)
    )
    return np.asarray(np.minimum(precision / FULL_RELIABILITY_PRECISION, 1))


def estimate_confusion(
    fit_hsmm: Callable[[Sequence[ParsedEpisode]], Hsmm],
    examples: Sequence[ParsedEpisode],
    groups: IntArray,
    deadline: Deadline,
) -> Float64Array | None:
    """Return the probability of each annotated skill given the parsed one, within each of `groups`.

    An HSMM can separate any two skills on its own training data, so the episodes are held out in folds.
    The result is None if no two skills share a group.
    """
    if groups.max() + 1 == len(groups):
        return None
    counts = np.zeros((len(groups), len(groups)))
    for fold in deadline.iter_until_expired(
        range(min(FOLD_COUNT, len(examples)) if len(examples) > 1 else 0)
    ):
        training = [example for index, example in enumerate(examples) if index % FOLD_COUNT != fold]
        counts += _count_confusions(
            fit_hsmm(subsample_examples(training, MAX_TRAINING_FRAMES)),
            subsample_examples(examples[fold::FOLD_COUNT], MAX_VALIDATION_FRAMES),
        )
    skills = np.concatenate([parse.skills for _, parse in examples])
    mean_segment_length = np.mean(np.concatenate([parse.ends - parse.starts for _, parse in examples]))
    is_same_group = groups[:, None] == groups
    prior = is_same_group * (np.bincount(skills, minlength=len(groups)) + 1.0)
    prior *= PRIOR_SEGMENT_COUNT / prior.sum(axis=1, keepdims=True)
    confusion = prior + is_same_group * counts / mean_segment_length
    return np.asarray(confusion / confusion.sum(axis=1, keepdims=True))
