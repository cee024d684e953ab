"""The bounded sample of training rows that a Rescorer retains, so that `teach` can refit."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import BoolArray
from groundling.data.prior_table import normalize_name
from groundling.data.schema import truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError
from groundling.rescore.bayes import ScoreBatch
from groundling.rescore.score_table import CategoricalColumn, ScoreTable

# These limits apply separately to the labelled and the unlabelled rows.
MAX_SAMPLE_SCORES = 4_000_000
MIN_SAMPLE_ROWS = 2_000
MAX_SAMPLE_ROWS = 40_000


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return one spelling of each name, in order of appearance. The spelling is order-independent."""
    spellings = defaultdict[str, list[str]](list)
    for name in names:
        spellings[normalize_name(name)].append(name)
    return [key if key in variants else max(variants) for key, variants in spellings.items()]


def _encode_targets(score_table: ScoreTable) -> BoolArray:
    """Return a (rows, labels) mask of the true labels. A row without scores has none."""
    codes, label_sets, _ = score_table.true_labels
    codes = np.where(score_table.has_scores, codes, -1)
    set_targets = np.zeros((len(label_sets) + 1, len(score_table.labels)), bool)
    names = [*dict.fromkeys(chain.from_iterable(label_sets))]
    indices = dict(
        zip(
            names,
            CategoricalColumn(np.arange(len(names)), names).map_to_indices(score_table.labels),
            strict=True,
        )
    )
    for code in np.unique(codes[codes >= 0]):
        for name in label_sets[code]:
            if indices[name] < 0:
                raise InputError(
                    f"{score_table.source.get_location(int((codes == code).argmax()))}: "
                    f"the label {truncate_repr(name, 40)} has no score; "
                    f"use one of {truncate_repr(score_table.labels)}, or give it a score"
                )
            set_targets[code, indices[name]] = True
    return set_targets[codes]


def build_score_batch(score_table: ScoreTable, contexts: list[str]) -> ScoreBatch:
    return ScoreBatch(
        score_table.scores,
        score_table.contexts.map_to_indices(contexts),
        score_table.groups.codes,
        _encode_targets(score_table),
        score_table.true_labels.codes >= 0,
    )


def _sample_row_indices(batch: ScoreBatch, max_rows: int, seed: int) -> np.ndarray:
    """Sample up to `max_rows` labelled rows and as many unlabelled ones, keeping groups together."""
    rows = np.arange(len(batch.scores))
    rng = np.random.default_rng(seed)
    sort_keys = np.where(
        batch.groups < 0,
        rng.random(len(rows)),
        rng.random(batch.groups.max(initial=0) + 1)[batch.groups],
    )
    parts = (rows[batch.is_labeled], rows[~batch.is_labeled])
    return np.sort(
        np.concatenate([part[np.argsort(sort_keys[part], kind="stable")[:max_rows]] for part in parts])
    )


@serializable(
    "rescore.sample",
    {"labels": "labels", "contexts": "contexts", "batch": "evidence", "total_row_count": "offered"},
)
class TrainingSample(NamedTuple):
    labels: list[str]
    contexts: list[str]
    batch: ScoreBatch
    total_row_count: int  # all training rows with scores, including those outside the sample

    @staticmethod
    def create_empty() -> TrainingSample:
        return TrainingSample(
            [], [], ScoreBatch.create_unlabeled(np.zeros((0, 0), "f"), *np.zeros((2, 0), int)), 0
        )

    def merge_table(self, score_table: ScoreTable, seed: int) -> TrainingSample:
        """Return a sample that includes `score_table`. Its group ids are offset to stay distinct."""
        labels = [*dict.fromkeys(self.labels + score_table.labels)]
        contexts = deduplicate_names(self.contexts + score_table.contexts.categories)
        max_rows = int(np.clip(MAX_SAMPLE_SCORES // max(len(labels), 1), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))
        old_batch = self.batch
        columns = [*map(labels.index, score_table.labels)]
        groups = np.where(
            score_table.groups.codes < 0, -1, score_table.groups.codes + old_batch.groups.max(initial=-1) + 1
        )
        new_batch = build_score_batch(score_table, contexts)._replace(groups=groups)
        rows = _sample_row_indices(new_batch, max_rows, seed)
        new_batch = new_batch.select_rows(rows[score_table.has_scores[rows]])
        old_batch = old_batch.reindex_labels(range(len(self.labels)), len(labels))
        merged_batch = ScoreBatch._make(
            map(np.concatenate, zip(old_batch, new_batch.reindex_labels(columns, len(labels)), strict=True))
        )
        return TrainingSample(
            labels,
            contexts,
            merged_batch.select_rows(_sample_row_indices(merged_batch, max_rows, seed)),
            self.total_row_count + int(score_table.has_scores.sum()),
        )
