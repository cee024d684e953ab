"""A policy network that receives a mission only as its code."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from groundling.act.networks.base import NetworkConfig, NetworkInput, NetworkOutput, PolicyNetwork
from groundling.act.talar.language_trainer import get_column_slice
from groundling.act.talar.task_language import TaskLanguage
from groundling.data.serialization import serialize

HIDDEN_SIZE = 128
CODE_PROJECTION_SIZE = 16


class CodeConditionedNetwork(PolicyNetwork):
    """A feed-forward network that is conditioned on the code by FiLM (a learned scale and shift).

    With a pointer code, objects are reordered: the first argument, the second, and then the rest by
    distance from the first. Per-object actions are reordered likewise, so that training generalizes across
    object pairs.
    """

    hidden_state_size = 0
    mean: Tensor
    std: Tensor

    weight_keys: ClassVar[dict[str, str]] = {
        "code_projection": "head",
        "mean": "mean",
        "std": "spread",
        "input_layer": "first",
        "film_layer": "gate",
        "hidden_layers": "rest",
    }

    def __init__(self, config: NetworkConfig, language: TaskLanguage) -> None:
        super().__init__(config, HIDDEN_SIZE)
        self.language = language
        state_size = sum(spec.encoded_shape[0] for spec in config.observation_specs)
        code_size = language.feature_size
        if language.object_spec_index is not None:
            self._object_shape = config.observation_specs[language.object_spec_index].shape
            self._object_columns = get_column_slice(config.observation_specs, language.object_spec_index)
            state_size = state_size + (self._object_shape[0] - 1) * self._object_shape[1]
            code_size = language.variable_sizes[0]
        self.code_projection = (
            nn.Sequential(nn.Linear(code_size, CODE_PROJECTION_SIZE), nn.Tanh())
            if language.code_type == "trained"
            else nn.Identity()
        )
        code_size = CODE_PROJECTION_SIZE if language.code_type == "trained" else code_size
        self.register_buffer("mean", torch.zeros(state_size))
        self.register_buffer("std", torch.ones(state_size))
        self.input_layer = nn.Linear(state_size, HIDDEN_SIZE)
        self.film_layer = nn.Linear(code_size, 2 * HIDDEN_SIZE)
        self.hidden_layers = nn.Sequential(
            nn.ReLU(), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.LayerNorm(HIDDEN_SIZE), nn.ReLU()
        )

    def get_definition(self) -> list[Any]:
        return [*super().get_definition(), serialize(self.language)]

    def encode_missions(self, missions: Sequence[str]) -> Tensor:
        return self.language.encode_missions(missions)

    def find_unknown_words(self, missions: Iterable[str]) -> list[str]:
        """Return no words, since the translator has an open vocabulary."""
        return []

    def preprocess_observations(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return [torch.from_numpy(np.hstack(arrays))]

    def _compute_object_order(self, states: Tensor, codes: Tensor) -> Tensor:
        objects = states[:, self._object_columns].view(-1, *self._object_shape)
        first, second = codes[:, self.language.variable_sizes[0] :].chunk(2, 1)
        distances = (objects - first[:, None] @ objects).norm(dim=2)
        return torch.as_tensor(
            distances.masked_fill(first > 0, -2).masked_fill(second > 0, -1).argsort(stable=True)
        )

    def _bind_arguments(self, states: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """For pointer codes, return the states with reordered objects, and the codes' predicates only."""
        if self.language.object_spec_index is None:
            return states, codes
        objects = (
            states[:, self._object_columns]
            .view(-1, *self._object_shape)
            .take_along_dim(self._compute_object_order(states, codes)[..., None], 1)
        )
        non_object_columns = states[:, : self._object_columns.start], states[:, self._object_columns.stop :]
        offsets = objects[:, 1:] - objects[:, :1]
        predicates = codes[:, : self.language.variable_sizes[0]]
        return torch.cat([objects.flatten(1), offsets.flatten(1), *non_object_columns], 1), predicates

    def fit_input_scale(self, observations: Sequence[Tensor]) -> None:
        sentences = self.language.sentences
        codes = self.encode_missions(
            [sentences[index % len(sentences)] for index in range(len(observations[0]))]
        )
        states, _ = self._bind_arguments(observations[0], codes)
        self.mean = states.mean(0)
        std = states.std(0)
        self.std = std.clamp(min=0.3 * float(std.median()) + 1e-6)

    def compute_gates(self, mission_encoding: Tensor) -> Tensor:
        return torch.as_tensor(self.code_projection(mission_encoding))

    def extract_features(self, inputs: NetworkInput) -> Tensor:
        states, codes = self._bind_arguments(inputs.observations[0], inputs.mission_encoding)
        scale, shift = self.film_layer(self.code_projection(codes)).chunk(2, 1)
        return torch.as_tensor(
            self.hidden_layers(
                self.input_layer(torch.asinh((states - self.mean) / self.std)) * (1 + scale) + shift
            )
        )

    def apply_recurrence(
        self, inputs: NetworkInput, features: Tensor, continuation_mask: Tensor, hidden_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        return features, hidden_state

    def forward(self, inputs: NetworkInput, hidden_state: Tensor) -> NetworkOutput:
        outputs = super().forward(inputs, hidden_state)
        if not self.language.has_object_actions:
            return outputs
        ranks = self._compute_object_order(inputs.observations[0], inputs.mission_encoding).argsort()
        logits = outputs.action_params.view(*ranks.shape, -1)
        return outputs._replace(action_params=logits.take_along_dim(ranks[..., None], 1).flatten(1))
