"""Report tables and warnings about the learned codes."""

import json
from collections.abc import Iterator

import torch

from groundling.follow.neural.learner import NeuralLearner
from groundling.nn.discrete_autoencoder import argmax_one_hot, get_collapse_warnings
from groundling.reporting.sections import StateDiagram, Table
from groundling.text.word_associations import UNEXPLAINED_LABEL, find_associated_words

MAX_REPORTED_CODES = 16
MAX_ANALYZED_COMMANDS = 2_000
MIN_EXPLAINED_FRACTION = 0.5


def iter_warnings(learner: NeuralLearner) -> Iterator[str]:
    """Yield warnings. Collapse is reported only if reconstruction is poor: one action needs only one code."""
    stats = learner.stats
    if len(learner.clusters.counts) and stats.explained_fraction < 0.9:
        yield from get_collapse_warnings(learner.clusters.counts.tolist())
        if stats.explained_fraction < MIN_EXPLAINED_FRACTION:
            yield f"The codes explain only {stats.explained_fraction:.0%} of held-out transitions."
    if stats.unsupported_count:
        yield (
            f"{stats.unsupported_count:,} sampled transitions differ in structure from the majority, "
            "so the rules handle them."
        )


def find_cluster_words(learner: NeuralLearner) -> dict[int, list[str]]:
    """Return the words associated with each cluster, keyed by its one-based number."""
    examples = learner.examples[-MAX_ANALYZED_COMMANDS:]
    if not (examples and len(learner.clusters.counts)):
        return {}
    distances = torch.cdist(
        learner.encode_one_hot(examples).flatten(1), learner.clusters.centroids.flatten(1)
    )
    return find_associated_words((distances.argmin(1) + 1).tolist(), [example.text for example in examples])


def build_code_tables(learner: NeuralLearner) -> Iterator[Table]:
    if not (learner.examples and len(learner.clusters.counts)):
        return
    words = find_cluster_words(learner)
    state = json.loads(learner.examples[0].before)
    outcomes = learner.decode_outcomes(state, argmax_one_hot(learner.clusters.centroids[:MAX_REPORTED_CODES]))
    fractions = (learner.clusters.counts / learner.clusters.counts.sum()).tolist()
    rows = [
        (
            f"code {cluster_number}",
            f"{fraction:.1%}",
            " ".join(words.get(cluster_number, ())) or UNEXPLAINED_LABEL,
            StateDiagram(state),
            StateDiagram(after, state),
        )
        for cluster_number, (fraction, after) in enumerate(zip(fractions, outcomes, strict=False), 1)
    ]
    caption = (
        "The commonest, each applied to one state. Words are given only where chance cannot explain them."
    )
    yield Table("Codes found", caption, ["code", "share", "words", "before", "after"], rows)
