"""Rollout collection and bootstrapping."""

from functools import partial

import pytest
import torch
from toy_envs import Doors

from groundling.act.envs.action_space import ActionSpec
from groundling.act.envs.factory import EnvFactory, SerialVectorEnv
from groundling.act.envs.observations import ObservationSpec
from groundling.act.networks.base import NetworkConfig
from groundling.act.networks.compact import CompactNetwork
from groundling.act.training.objectives import (
    ALGORITHMS,
)
from groundling.act.training.rollout_worker import open_rollout_worker
from groundling.act.training.soap import SoapOptimizer


@pytest.mark.parametrize(
    ("arguments", "expected"), [({}, 0.0), ({"failure_mode": "endless", "max_episode_steps": 1}, 0.5 * 7)]
)
def test_returns_bootstrap_after_truncation_but_not_termination(arguments, expected):
    env_factory = EnvFactory("toy_envs:Doors-v0", arguments | {"reward_scale": 0})
    action_spec = ActionSpec.from_space(Doors().action_space)
    network = CompactNetwork(
        NetworkConfig(
            "compact", "gated", "mission", [ObservationSpec(["noise"], "numbers", [2])], action_spec, 9
        )
    )
    with torch.no_grad():
        network.output_heads.weight[-1] = 0
        network.output_heads.bias[-1] = 7
    with open_rollout_worker(
        env_factory,
        partial(SerialVectorEnv, env_factory, 3, None, action_spec.to_env_action),
        network,
        ALGORITHMS["ppo"],
        0.5,
        "cpu",
        0,
    ) as worker:
        worker.collect_rollout(SoapOptimizer(network).weights.numpy(), [], 0, 0)
        worker.estimate_advantages(1.0)
        assert worker._returns.tolist() == pytest.approx([expected] * 48)
