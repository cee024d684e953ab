"""Clustering of discrete codes. Codes that decode to the same states belong to one cluster."""

from typing import NamedTuple

import torch
from torch import Tensor

from groundling.data.serialization import serializable
from groundling.follow.neural.state_codec import StateCodec
from groundling.nn.discrete_autoencoder import argmax_one_hot

MAX_CLUSTERED_CODES = 600
TEST_STATE_COUNT = 8


@serializable("follow.neural.code_clusters", {"centroids": "codes", "counts": "counts"})
class CodeClusters(NamedTuple):
    """Clusters in descending order of size."""

    centroids: Tensor  # the mean one-hot code of each cluster
    counts: Tensor

    def compute_log_likelihoods(self, logits: Tensor) -> Tensor:
        """Return shape (examples, clusters): each cluster's mean log-probability per code variable."""
        return logits.log_softmax(2).flatten(1) @ self.centroids.flatten(1).T / logits.shape[1]


def cluster_codes(codec: StateCodec, before: Tensor, after: Tensor) -> CodeClusters:
    """Greedily cluster the codes of the transitions by their outcomes on `TEST_STATE_COUNT` states."""
    codes = argmax_one_hot(codec.encode(before[:MAX_CLUSTERED_CODES], after[:MAX_CLUSTERED_CODES]))
    test_states = before[-TEST_STATE_COUNT:]
    outcomes = torch.stack(
        [codec.decode(state.expand(len(codes), *state.shape), codes) for state in test_states], 1
    )
    is_unassigned = torch.ones(len(codes), dtype=torch.bool)
    clusters = []
    while is_unassigned.any():
        representative = int(is_unassigned.int().argmax())
        is_member = is_unassigned & codec.match_outcomes(test_states, outcomes[representative], outcomes).all(
            1
        )
        is_member[representative] = True
        clusters.append(codes[is_member])
        is_unassigned &= ~is_member
    clusters.sort(key=len, reverse=True)
    return CodeClusters(
        torch.stack([cluster.mean(0) for cluster in clusters]), torch.tensor([*map(len, clusters)])
    )
