"""The default network, which is small enough to train at over 10,000 steps per second."""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from groundling.act.networks.base import NO_MAPS_MESSAGE, NetworkConfig, NetworkInput, PolicyNetwork
from groundling.act.networks.spatial_encoders import FEATURE_SIZE, GridEncoder, ImageEncoder
from groundling.errors import InputError

TEXT_SIZE = 32
HIDDEN_SIZE = 128
RECURRENT_SIZE = 64
VECTOR_FEATURE_SIZE = 128
GATED_CHANNELS = 4  # output channels per location that depend on the mission
UNGATED_CHANNELS = 4  # output channels per location that do not
CONCAT_CHANNELS = 16  # with concatenation, where the channels must describe the location for any mission
EMBEDDING_INIT_SCALE = 0.3
GATE_GAIN = 2.0
ATTENTION_SCALE = 2.0
CONTEXT_DECAY = 0.6  # per token of distance, in a word's effect on later words
TIME_CONSTANTS = (4.0, 16.0, 128.0)  # in steps, of the exponential features that encode episode time


class MissionEncoder(nn.Module):
    """A sum of word embeddings, each modulated by a decayed sum of the preceding ones.

    `context_weights` starts at zero, so word order has an effect only where the rewards require it.
    """

    weight_keys: ClassVar[dict[str, str]] = {"context_weights": "colouring"}

    def __init__(self) -> None:
        super().__init__()
        self.context_weights = nn.Parameter(torch.zeros(TEXT_SIZE, TEXT_SIZE))

    def forward(self, word_embeddings: Tensor) -> Tensor:
        context = _build_decay_matrix(word_embeddings.shape[1]).to(word_embeddings.device) @ word_embeddings
        return (word_embeddings + word_embeddings * torch.tanh(context @ self.context_weights)).sum(1)


@cache
def _build_decay_matrix(length: int) -> Tensor:
    """Return M, where M[i, j] is `CONTEXT_DECAY` ** (i - j) for j < i, and otherwise 0."""
    distances = torch.arange(length)[:, None] - torch.arange(length)
    return CONTEXT_DECAY ** distances.clamp(min=1) * (distances > 0)


class MissionGate(nn.Module):
    weight_keys: ClassVar[dict[str, str]] = {"projection": "weights"}

    def __init__(self, fusion: str, gate_count: int) -> None:
        super().__init__()
        self.fusion = fusion
        self.projection = None if fusion == "concat" else nn.Linear(TEXT_SIZE, gate_count)

    def forward(self, mission_embedding: Tensor) -> Tensor:
        if self.projection is None:
            return mission_embedding[:, :0]
        logits: Tensor = self.projection(mission_embedding) * GATE_GAIN
        return 2 * logits.sigmoid() if self.fusion == "gated" else logits


class SpatialFusion(nn.Module):
    """Fuses an image or a grid with the mission, and projects each location to a few channels.

    "gated" scales each feature by a sigmoid of the mission embedding, as the paper does. "spatial" omits
    the sigmoid, so that a location's match score is a sum over the words, and adds softmax attention that
    gives the coordinates and features of the best matches.
    """

    coordinates: Tensor

    weight_keys: ClassVar[dict[str, str]] = {"encoder": "places", "gate": "gate", "projection": "kept"}

    def __init__(self, encoder: ImageEncoder | GridEncoder, fusion: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.fusion = fusion
        self.gate = MissionGate(fusion, FEATURE_SIZE)
        self.projection = nn.Linear(
            FEATURE_SIZE, CONCAT_CHANNELS if fusion == "concat" else GATED_CHANNELS + UNGATED_CHANNELS
        )
        grid = torch.cartesian_prod(*(torch.linspace(-1, 1, size) for size in encoder.shape))
        self.register_buffer("coordinates", torch.cat([grid, grid.abs()], 1), persistent=False)
        self.output_size = len(grid) * self.projection.out_features
        if fusion == "spatial":  # each attention map pools 4 coordinates and all channels
            self.output_size += GATED_CHANNELS * (4 + GATED_CHANNELS + UNGATED_CHANNELS)

    def forward(self, observations: Tensor, mission_embedding: Tensor) -> Tensor:
        features = self.encoder(observations)
        weights = self.projection.weight.expand(len(features), -1, -1)
        if self.fusion != "concat":  # gating the weights equals gating every location, and is cheaper
            weights = torch.cat(
                [
                    weights[:, :GATED_CHANNELS] * self.gate(mission_embedding)[:, None],
                    weights[:, GATED_CHANNELS:],
                ],
                1,
            )
        projected = torch.baddbmm(self.projection.bias[:, None], weights, features.mT)
        if self.fusion != "spatial":
            return projected.relu().flatten(1)
        attention = (ATTENTION_SCALE * projected[:, :GATED_CHANNELS]).softmax(2)
        return torch.cat(
            [
                tensor.flatten(1)
                for tensor in (projected.relu(), attention @ self.coordinates, attention @ projected.mT)
            ],
            1,
        )


class VectorFusion(nn.Module):
    """Fuses the concatenated non-spatial observations with the mission."""

    mean: Tensor
    std: Tensor

    weight_keys: ClassVar[dict[str, str]] = {
        "mean": "mean",
        "std": "spread",
        "projection": "features",
        "gate": "gate",
    }

    def __init__(self, input_size: int, fusion: str, output_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(input_size))
        self.register_buffer("std", torch.ones(input_size))
        self.projection = nn.Linear(input_size, output_size)
        self.gate = MissionGate(fusion, output_size)
        self.output_size = output_size

    def fit_input_scale(self, vectors: Tensor) -> None:
        self.mean = vectors.mean(0)
        std = vectors.std(0)
        self.std = torch.where(std > 1e-6 * self.mean.abs(), std, self.mean.abs().clamp(min=1))

    def forward(self, vectors: Tensor, mission_embedding: Tensor) -> Tensor:
        # An improving policy reaches values far outside the initial sample, which asinh compresses.
        features = self.projection(torch.asinh((vectors - self.mean) / self.std)).relu()
        gates = self.gate(mission_embedding)
        return torch.as_tensor(features * gates if gates.numel() else features)


class CompactNetwork(PolicyNetwork):
    hidden_state_size = RECURRENT_SIZE

    weight_keys: ClassVar[dict[str, str]] = {
        "embedding": "embedding",
        "mission_encoder": "reader",
        "fusions": "senses",
        "input_layer": "first",
        "norm": "norm",
        "recurrent_layer": "cell",
        "output_layer": "second",
    }

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, HIDDEN_SIZE)
        self.embedding = nn.Embedding(config.vocabulary_capacity + 1, TEXT_SIZE, padding_idx=0)
        with torch.no_grad():
            self.embedding.weight *= EMBEDDING_INIT_SCALE
        self.mission_encoder = MissionEncoder()
        # A strong skip connection around the gates lets the policy memorize missions, and not generalize.
        self._text_skip_weight = 1.0 if config.fusion == "concat" else 0.25
        spatial_encoders = [
            (ImageEncoder if spec.value_type == "picture" else GridEncoder)(spec)
            for spec in config.observation_specs
            if spec.is_spatial
        ]
        self._fusion_list: list[Any] = [SpatialFusion(encoder, config.fusion) for encoder in spatial_encoders]
        if vector_size := sum(
            spec.encoded_shape[0] for spec in config.observation_specs if not spec.is_spatial
        ):
            self._fusion_list.append(
                VectorFusion(
                    vector_size,
                    config.fusion,
                    min(VECTOR_FEATURE_SIZE, 4 * vector_size) if spatial_encoders else VECTOR_FEATURE_SIZE,
                )
            )
        self.fusions = nn.ModuleList(self._fusion_list)
        input_size = (
            sum(fusion.output_size for fusion in self._fusion_list)
            + TEXT_SIZE
            + config.action_spec.output_size
            + len(TIME_CONSTANTS)
        )
        self.input_layer = nn.Linear(input_size, HIDDEN_SIZE)
        self.norm = nn.LayerNorm(HIDDEN_SIZE)
        self.recurrent_layer = nn.Linear(HIDDEN_SIZE, 2 * RECURRENT_SIZE)
        self.output_layer = nn.Linear(HIDDEN_SIZE + RECURRENT_SIZE, HIDDEN_SIZE)

    def preprocess_observations(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        pairs = list(zip(self.config.observation_specs, arrays, strict=True))
        spatial_arrays = (array for spec, array in pairs if spec.is_spatial)
        vectors = [array for spec, array in pairs if not spec.is_spatial]
        tensors = [
            fusion.encoder.preprocess_array(array)
            for array, fusion in zip(spatial_arrays, self._fusion_list, strict=False)
        ]
        return tensors + ([torch.from_numpy(np.hstack(vectors))] if vectors else [])

    def fit_input_scale(self, observations: Sequence[Tensor]) -> None:
        for fusion, observation in zip(self._fusion_list, observations, strict=True):
            (fusion.encoder if isinstance(fusion, SpatialFusion) else fusion).fit_input_scale(observation)

    def _embed_mission(self, token_ids: Tensor) -> Tensor:
        return torch.as_tensor(self.mission_encoder(self.embedding(token_ids)))

    def compute_gates(self, mission_encoding: Tensor) -> Tensor:
        mission_embedding = self._embed_mission(mission_encoding)
        return torch.cat(
            [mission_embedding[:, :0], *(fusion.gate(mission_embedding) for fusion in self._fusion_list)], 1
        )

    def _get_gated_fusion(self) -> SpatialFusion:
        if not isinstance(fusion := self._fusion_list[0], SpatialFusion) or fusion.fusion == "concat":
            raise InputError(NO_MAPS_MESSAGE)
        return fusion

    def compute_feature_maps(self, inputs: NetworkInput) -> Tensor:
        fusion = self._get_gated_fusion()
        gated = (
            fusion.encoder(inputs.observations[0])
            * fusion.gate(self._embed_mission(inputs.mission_encoding))[:, None]
        )
        return torch.unflatten(gated.mT, 2, fusion.encoder.shape)

    def ablate_units(self, units: Sequence[int]) -> None:
        self._get_gated_fusion().projection.weight.data[:GATED_CHANNELS, [*units]] = 0

    def extract_features(self, inputs: NetworkInput) -> Tensor:
        mission_embedding = self._embed_mission(inputs.mission_encoding)
        time_constants = inputs.previous_actions.new_tensor(TIME_CONSTANTS)
        time_features = torch.exp(-inputs.episode_steps[:, None] / time_constants)
        fused_features = [
            fusion(observation, mission_embedding)
            for fusion, observation in zip(self._fusion_list, inputs.observations, strict=True)
        ]
        features = torch.cat(
            [
                *fused_features,
                self._text_skip_weight * mission_embedding,
                inputs.previous_actions,
                time_features,
            ],
            1,
        )
        return functional.relu(self.norm(self.input_layer(features)))

    def apply_recurrence(
        self, inputs: NetworkInput, features: Tensor, continuation_mask: Tensor, hidden_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply a minimal GRU (Feng et al., 2024).

        Its gates depend only on the input, so each step is one multiply-add.
        """
        keep_gates, candidates = (
            self.recurrent_layer(features).view(-1, len(hidden_state), 2 * RECURRENT_SIZE).chunk(2, 2)
        )
        keep_gates = keep_gates.sigmoid()
        hidden_states = []
        for keep_gate, update in zip(
            keep_gates * continuation_mask, candidates - keep_gates * candidates, strict=True
        ):
            hidden_state = torch.addcmul(update, keep_gate, hidden_state)
            hidden_states.append(hidden_state)
        return self.output_layer(torch.cat([features, torch.cat(hidden_states)], 1)).relu_(), hidden_state
