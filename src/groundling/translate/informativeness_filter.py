"""Detect uninformative utterances from their held-out gains, since a model also fits noise."""

from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import BoolArray, Float32Array
from groundling.data.serialization import serializable
from groundling.translate.overlap import compute_squared_distances

MIN_OCCURRENCES = 4
MAX_PROTOTYPES = 256
MAX_NEIGHBORS = 32
MIN_RELATIVE_GAIN = 0.15


def _list_active_features(features: Any) -> list[tuple[int, ...]]:
    columns = features.indices.tolist()
    return [tuple(sorted(columns[start:end])) for start, end in pairwise(features.indptr.tolist())]


@serializable(
    "translate.filter",
    {"uninformative_keys": "idle", "prototypes": "landmarks", "max_squared_distance": "reach"},
)
class InformativenessFilter(NamedTuple):
    """Identifies symbols and phrases by their sparse features, and vectors by the nearest prototype."""

    uninformative_keys: list[list[int]]  # feature indices, or a prototype index, with a gain near zero
    prototypes: Float32Array
    max_squared_distance: float  # a vector farther than this from every prototype is an outlier

    @staticmethod
    def fit(features: Any, gains: Float32Array) -> InformativenessFilter:
        """Fit on the `features` of held-out utterances and their log-likelihood `gains`, in nats."""
        empty_filter = InformativenessFilter([], np.zeros((0, 0), np.float32), 0.0)
        if not len(gains):
            return empty_filter
        min_gain = MIN_RELATIVE_GAIN * min(float(gains.mean()), 1)
        gains = gains.clip(-1)
        if isinstance(features, np.ndarray):
            prototypes = features[np.random.default_rng(0).permutation(len(gains))[:MAX_PROTOTYPES]]
            distances = compute_squared_distances(prototypes, features)
            neighbor_indices = np.argsort(distances, axis=1)[
                :, : int(np.clip(len(gains) // 8, 1, MAX_NEIGHBORS))
            ]
            max_squared_distance = (
                4 * float(np.partition(distances, 1, axis=0)[1].max()) + float(distances.mean()) / 4
            )
            return InformativenessFilter(
                np.flatnonzero(gains[neighbor_indices].mean(1) < min_gain)[:, None].tolist(),
                prototypes,
                max_squared_distance,
            )
        gains_by_key = defaultdict(list)
        for key, gain in zip(_list_active_features(features), gains.tolist(), strict=True):
            gains_by_key[key].append(gain)
        return empty_filter._replace(
            uninformative_keys=[
                [*key]
                for key, key_gains in gains_by_key.items()
                if len(key_gains) >= MIN_OCCURRENCES and np.mean(key_gains) < min_gain
            ]
        )

    def is_informative(self, features: Any) -> BoolArray:
        uninformative_keys = {(), *map(tuple, self.uninformative_keys)}
        if not isinstance(features, np.ndarray):
            return np.array([key not in uninformative_keys for key in _list_active_features(features)], bool)
        if not len(self.prototypes):
            return np.zeros(len(features), bool)
        distances = compute_squared_distances(features, self.prototypes)
        return np.logical_and(
            distances.min(1) <= self.max_squared_distance,
            [(index,) not in uninformative_keys for index in distances.argmin(1).tolist()],
        )
