"""The Gated-Attention network of Chaplot et al. (2018), with the published layer sizes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from groundling.act.networks.base import NO_MAPS_MESSAGE, NetworkConfig, NetworkInput, PolicyNetwork
from groundling.errors import InputError

EMBEDDING_SIZE = 32
TEXT_SIZE = 256
FEATURE_MAP_COUNT = 64
HIDDEN_SIZE = 256
STEP_EMBEDDING_SIZE = 32
MAX_EMBEDDED_STEP = 30
MIN_IMAGE_SIZE = 44


class GatedAttentionNetwork(PolicyNetwork):
    hidden_state_size = 2 * HIDDEN_SIZE

    weight_keys: ClassVar[dict[str, str]] = {
        "image_encoder": "eyes",
        "embedding": "embedding",
        "mission_encoder": "reader",
        "gate": "gate",
        "hidden_layer": "hidden",
        "lstm_cell": "cell",
        "step_embedding": "clock",
    }

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, HIDDEN_SIZE + STEP_EMBEDDING_SIZE)
        specs = config.observation_specs
        is_single_image = len(specs) == 1 and specs[0].value_type == "picture"
        if not is_single_image or min(specs[0].encoded_shape[:2]) < MIN_IMAGE_SIZE:
            raise InputError(
                f"network 'paper' requires a single image of at least {MIN_IMAGE_SIZE} pixels per side, "
                "and no other observation; change the observation, or omit network (--network)"
            )
        rows, columns, channels = specs[0].encoded_shape
        self.image_encoder = nn.Sequential(
            *(nn.Conv2d(channels, 128, 8, 4), nn.ReLU()),
            *(nn.Conv2d(128, FEATURE_MAP_COUNT, 4, 2), nn.ReLU()),
            *(nn.Conv2d(FEATURE_MAP_COUNT, FEATURE_MAP_COUNT, 4, 2), nn.ReLU()),
        )
        self.embedding = nn.Embedding(config.vocabulary_capacity + 1, EMBEDDING_SIZE, padding_idx=0)
        self.mission_encoder = nn.GRU(EMBEDDING_SIZE, TEXT_SIZE, batch_first=True)
        self.gate = None if config.fusion == "concat" else nn.Linear(TEXT_SIZE, FEATURE_MAP_COUNT)
        feature_size = self.image_encoder(torch.zeros(1, channels, rows, columns)).numel()
        self.hidden_layer = nn.Linear(feature_size + (0 if self.gate else TEXT_SIZE), HIDDEN_SIZE)
        self.lstm_cell = nn.LSTMCell(HIDDEN_SIZE, HIDDEN_SIZE)
        self.step_embedding = nn.Embedding(MAX_EMBEDDED_STEP + 1, STEP_EMBEDDING_SIZE)

    def preprocess_observations(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return [torch.tensor(array) for array in arrays]

    def fit_input_scale(self, observations: Sequence[Tensor]) -> None:
        """Do nothing: pixels are only divided by 255."""

    def _embed_mission(self, token_ids: Tensor) -> Tensor:
        states: Tensor = self.mission_encoder(self.embedding(token_ids))[0]
        return states[torch.arange(len(token_ids)), ((token_ids > 0).sum(1) - 1).clamp(min=0)]

    def compute_gates(self, mission_encoding: Tensor) -> Tensor:
        return (
            torch.sigmoid(self.gate(self._embed_mission(mission_encoding)))
            if self.gate
            else torch.zeros(len(mission_encoding), 0)
        )

    def _encode_image(self, inputs: NetworkInput) -> Tensor:
        return torch.as_tensor(self.image_encoder(inputs.observations[0].permute(0, 3, 1, 2) / 255))

    def compute_feature_maps(self, inputs: NetworkInput) -> Tensor:
        if not self.gate:
            raise InputError(NO_MAPS_MESSAGE)
        return self._encode_image(inputs) * self.compute_gates(inputs.mission_encoding)[..., None, None]

    def ablate_units(self, units: Sequence[int]) -> None:
        if not self.gate:
            raise InputError(NO_MAPS_MESSAGE)
        self.hidden_layer.weight.data.view(HIDDEN_SIZE, FEATURE_MAP_COUNT, -1)[:, [*units]] = 0

    def extract_features(self, inputs: NetworkInput) -> Tensor:
        if self.gate:
            return torch.relu(self.hidden_layer(self.compute_feature_maps(inputs).flatten(1)))
        return torch.relu(
            self.hidden_layer(
                torch.cat(
                    [self._encode_image(inputs).flatten(1), self._embed_mission(inputs.mission_encoding)], 1
                )
            )
        )

    def apply_recurrence(
        self, inputs: NetworkInput, features: Tensor, continuation_mask: Tensor, hidden_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        states = []
        for step_features, step_mask in zip(
            torch.split(features, len(hidden_state)), continuation_mask, strict=True
        ):
            hidden_state = torch.cat(self.lstm_cell(step_features, (hidden_state * step_mask).chunk(2, 1)), 1)
            states.append(hidden_state[:, :HIDDEN_SIZE])
        return torch.cat(
            [torch.cat(states), self.step_embedding(inputs.episode_steps.clamp(max=MAX_EMBEDDED_STEP))], 1
        ), hidden_state
