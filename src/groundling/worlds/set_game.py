"""The game of Andreas and Klein (2017): a speaker tells a listener which objects are targets."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from groundling.nn.discrete_autoencoder import build_mlp
from groundling.nn.seeding import use_seed
from groundling.worlds.reference_game import MESSAGE_SIZE, to_float_tensor, train_network

POOLED_SIZE = 128
HIDDEN_SIZE = 256
BATCH_SIZE = 100
SCENE_SIZE_RANGE = (6, 14)


class SetSpeakerListener(nn.Module):
    """A speaker and a listener. The speaker max-pools targets and non-targets; the paper's uses a GRU."""

    def __init__(
        self, attributes: Any, type_probabilities: Any, truth_tables: Any, steps: int, seed: int
    ) -> None:
        """Train on random scenes. `attributes` and `type_probabilities` have one row per object type.

        A game's targets are the objects that are true in a random row of `truth_tables`.
        """
        super().__init__()
        self._type_attributes = to_float_tensor(attributes)
        rng = np.random.default_rng(seed)

        def compute_loss() -> Tensor:
            scenes = rng.choice(
                len(type_probabilities), (4 * BATCH_SIZE, SCENE_SIZE_RANGE[1]), p=type_probabilities
            )
            is_present = np.arange(SCENE_SIZE_RANGE[1]) < rng.integers(
                SCENE_SIZE_RANGE[0], SCENE_SIZE_RANGE[1] + 1, (len(scenes), 1)
            )
            scenes = np.where(is_present, scenes, scenes[:, :1])
            labels = truth_tables[rng.integers(len(truth_tables), size=(len(scenes), 1)), scenes]
            game_indices = np.flatnonzero(labels.any(1) & ~labels.all(1))[:BATCH_SIZE]
            type_ids = torch.from_numpy(scenes[game_indices])
            are_targets = torch.from_numpy(labels[game_indices])
            logits = self.score_objects(self.generate_messages(type_ids, are_targets), type_ids)
            return functional.binary_cross_entropy_with_logits(
                logits, are_targets.float(), to_float_tensor(is_present[game_indices])
            )

        with use_seed(seed):
            self.speaker_encoder = nn.Linear(len(attributes[0]), 2 * POOLED_SIZE)
            self.message_network = build_mlp(2 * POOLED_SIZE, HIDDEN_SIZE, MESSAGE_SIZE)
            self.object_encoder = nn.Linear(len(attributes[0]), HIDDEN_SIZE)
            self.message_encoder = nn.Linear(MESSAGE_SIZE, HIDDEN_SIZE)
            self.output_layer = nn.Linear(HIDDEN_SIZE, 1)
            train_network(self, compute_loss, steps, "Learning to talk")
        self.requires_grad_(False)

    def generate_messages(self, type_ids: Tensor, are_targets: Tensor) -> Tensor:
        """Return one message per game. `type_ids` and `are_targets` are (games, objects)."""
        type_embeddings = self.speaker_encoder(self._type_attributes).relu()
        table = torch.block_diag(type_embeddings[:, :POOLED_SIZE], type_embeddings[:, POOLED_SIZE:])  # type: ignore[no-untyped-call]
        pooled = functional.embedding_bag(type_ids + len(type_embeddings) * are_targets, table, mode="max")
        return self.message_network(pooled).relu()  # type: ignore[no-any-return]

    def score_objects(self, messages: Tensor, type_ids: Tensor | None = None) -> Tensor:
        """Return a logit for each message and each of its `type_ids`, or by default for each object type."""
        embeddings = self.object_encoder(self._type_attributes)
        embeddings = embeddings if type_ids is None else functional.embedding(type_ids, embeddings)
        return self.output_layer((self.message_encoder(messages)[:, None] + embeddings).relu_())[..., 0]  # type: ignore[no-any-return]
