"""The base class of the policy networks: inputs, recurrent state, and the policy and value heads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from groundling.act.envs.action_space import ActionSpec
from groundling.act.envs.observations import ObservationSpec, get_missions
from groundling.act.networks.vocabulary import Vocabulary
from groundling.core.batch import Observations
from groundling.data.serialization import serializable
from groundling.errors import InputError

INITIAL_LOG_STD = -0.7
LOG_STD_BOUNDS = (-5.0, 1.0)
NO_MAPS_MESSAGE = (
    "this agent has no gated maps; train one on an image or a grid, with spatial or gated fusion"
)
LOG_STD_GAIN = 4.0  # speeds up the log-std parameters, which must change more than a typical weight


@serializable(
    "act.network_config",
    {
        "architecture": "network",
        "fusion": "fusion",
        "mission_key": "mission",
        "observation_specs": "parts",
        "action_spec": "controls",
        "vocabulary_capacity": "room",
    },
)
@dataclass(frozen=True)
class NetworkConfig:
    """Everything that is needed to rebuild a network's architecture."""

    architecture: str
    fusion: str
    mission_key: str
    observation_specs: Sequence[ObservationSpec]
    action_spec: ActionSpec
    vocabulary_capacity: int  # in words


class NetworkInput(NamedTuple):
    mission_encoding: Tensor
    episode_steps: Tensor  # steps taken so far in each episode
    previous_actions: Tensor  # from `ActionSpec.to_features`
    observations: Sequence[Tensor]

    @staticmethod
    def concatenate(batches: Sequence[NetworkInput]) -> NetworkInput:
        """Join `batches` along axis 0, padding the missions to one length."""
        missions, episode_steps, previous_actions, observations = zip(*batches, strict=True)
        length = max(mission.shape[1] for mission in missions)
        return NetworkInput(
            torch.cat([functional.pad(mission, (0, length - mission.shape[1])) for mission in missions]),
            torch.cat(episode_steps),
            torch.cat(previous_actions),
            [*map(torch.cat, zip(*observations, strict=True))],
        )

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> NetworkInput:
        return NetworkInput(
            function(self.mission_encoding),
            function(self.episode_steps),
            function(self.previous_actions),
            [*map(function, self.observations)],
        )

    def select_rows(self, row_indices: Tensor) -> NetworkInput:
        return self.map_tensors(lambda tensor: tensor.index_select(0, row_indices))


class NetworkOutput(NamedTuple):
    action_params: Tensor  # logits, or means followed by log standard deviations
    values: Tensor
    hidden_state: Tensor


class PolicyNetwork(nn.Module, ABC):
    hidden_state_size: int
    embedding: nn.Embedding

    weight_keys: ClassVar[dict[str, str]] = {"output_heads": "heads", "log_std_offsets": "spreads"}

    def __init__(self, config: NetworkConfig, feature_size: int) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = Vocabulary()
        action_spec = config.action_spec
        self.output_heads = nn.Linear(feature_size, action_spec.output_size + 1)
        self.log_std_offsets = nn.Parameter(
            torch.zeros(0 if action_spec.is_discrete else action_spec.output_size)
        )
        with torch.no_grad():
            self.output_heads.weight *= 0.1
            self.output_heads.bias.zero_()

    def get_definition(self) -> list[Any]:
        """Return everything that determines the outputs, apart from the weights and vocabulary."""
        return [asdict(self.config), list(self.buffers())]

    def encode_missions(self, missions: Sequence[str]) -> Tensor:
        return self.vocabulary.encode_missions(missions)

    def find_unknown_words(self, missions: Iterable[str]) -> list[str]:
        """Return the words in `missions` that the network ignores."""
        return self.vocabulary.find_unknown_words(missions)

    def build_inputs(
        self, observations: Observations, episode_steps: Tensor, previous_actions: Tensor
    ) -> NetworkInput:
        mission_encoding = self.encode_missions(get_missions(observations, self.config.mission_key))
        return NetworkInput(
            mission_encoding,
            episode_steps,
            previous_actions,
            self.preprocess_observations(
                [spec.encode_observations(observations) for spec in self.config.observation_specs]
            ),
        )

    def forward(self, inputs: NetworkInput, hidden_state: Tensor) -> NetworkOutput:
        """Run a time-major batch: `inputs` has step 0 of every environment, then step 1, and so on."""
        if (device := self.log_std_offsets.device) == hidden_state.device:
            return self._forward_on_device(inputs, hidden_state)
        outputs = self._forward_on_device(
            inputs.map_tensors(lambda tensor: tensor.to(device)), hidden_state.to(device)
        )
        return NetworkOutput(*(tensor.to(hidden_state.device) for tensor in outputs))

    def _forward_on_device(self, inputs: NetworkInput, hidden_state: Tensor) -> NetworkOutput:
        continuation_mask = (inputs.episode_steps > 0).view(-1, len(hidden_state), 1)
        head_inputs, hidden_state = self.apply_recurrence(
            inputs, self.extract_features(inputs), continuation_mask, hidden_state
        )
        outputs = self.output_heads(head_inputs)
        log_stds = (INITIAL_LOG_STD + LOG_STD_GAIN * self.log_std_offsets).clamp(*LOG_STD_BOUNDS)
        action_params = torch.cat([outputs[:, :-1], log_stds.expand(len(outputs), -1)], 1)
        return NetworkOutput(action_params, outputs[:, -1], hidden_state)

    def compute_feature_maps(self, inputs: NetworkInput) -> Tensor:
        """Return the spatial features times their gates, of shape (examples, units, height, width)."""
        raise InputError(NO_MAPS_MESSAGE)

    def ablate_units(self, units: Sequence[int]) -> None:
        """Zero the outgoing weights of the gated feature maps `units`."""
        raise InputError(NO_MAPS_MESSAGE)

    @abstractmethod
    def preprocess_observations(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Apply the preprocessing that needs no weights, and so runs once per observation, not per epoch."""

    @abstractmethod
    def fit_input_scale(self, observations: Sequence[Tensor]) -> None:
        """Fit the input normalization to a sample of preprocessed `observations`, before training."""

    @abstractmethod
    def compute_gates(self, mission_encoding: Tensor) -> Tensor:
        """Return a tensor of shape (missions, gates). Fusion by concatenation has zero gates."""

    @abstractmethod
    def extract_features(self, inputs: NetworkInput) -> Tensor: ...

    @abstractmethod
    def apply_recurrence(
        self, inputs: NetworkInput, features: Tensor, continuation_mask: Tensor, hidden_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the input of the heads at each step, and the hidden state after the last step.

        `continuation_mask` has shape (steps, environments, 1). Where it is false, the state is first
        reset.
        """
