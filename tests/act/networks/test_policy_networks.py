"""The compact and Gated-Attention networks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from groundling.act.envs.action_space import ActionSpec
from groundling.act.envs.observations import ObservationSpec
from groundling.act.networks.base import NetworkConfig, NetworkInput
from groundling.act.networks.compact import CompactNetwork
from groundling.act.networks.gated_attention import GatedAttentionNetwork
from groundling.act.networks.vocabulary import Vocabulary

THREE_ACTIONS = ActionSpec.from_space(spaces.Discrete(3))


def test_gated_attention_network_has_the_published_parameter_count():
    config = NetworkConfig(
        "paper",
        "gated",
        "mission",
        [ObservationSpec(["image"], "picture", [168, 300, 3], 0, 255)],
        THREE_ACTIONS,
        16,
    )
    assert sum(weights.numel() for weights in GatedAttentionNetwork(config).parameters()) == 3_218_116


@pytest.mark.parametrize(
    ("network_class", "fusion"),
    [
        (CompactNetwork, "spatial"),
        (CompactNetwork, "concat"),
        (GatedAttentionNetwork, "gated"),
        (GatedAttentionNetwork, "concat"),
    ],
)
def test_batched_rollout_equals_single_steps_and_new_episode_resets_state(network_class, fusion):
    torch.manual_seed(0)
    network = network_class(
        NetworkConfig(
            "",
            fusion,
            "mission",
            [ObservationSpec(["image"], "picture", [48, 48, 3], 0, 255)],
            THREE_ACTIONS,
            5,
        )
    )
    network.vocabulary = Vocabulary("abc")
    rng = np.random.default_rng(0)
    observations = [
        {"image": rng.integers(4, size=(1, 48, 48, 3), dtype=np.uint8), "mission": [mission]}
        for mission in ("a b c", "b", "c a")
    ]
    inputs = [
        network.build_inputs(observation, torch.tensor([step]), torch.zeros(1, 3))
        for observation, step in zip(observations, (4, 5, 0), strict=True)
    ]
    initial_state = hidden_state = torch.randn(1, network.hidden_state_size)
    rollout_params = network(NetworkInput.concatenate(inputs), initial_state).action_params
    for index, step_inputs in enumerate(inputs):
        action_params, _, hidden_state = network(step_inputs, hidden_state)
        torch.testing.assert_close(action_params[0], rollout_params[index])
    torch.testing.assert_close(network(inputs[2], 100 * initial_state).action_params[0], rollout_params[2])
