"""Advantages and losses, against their definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from groundling.act.training.objectives import (
    compute_advantages,
    compute_policy_gradient_loss,
    compute_ppo_loss,
)

seeds = st.integers(0, 2**31)


def compute_reference_advantage(
    rewards, values, next_values, terminated, truncated, discount, gae_lambda, start
):
    total = 0.0
    for step in range(start, len(rewards)):
        error = rewards[step] + (0 if terminated[step] else discount * next_values[step]) - values[step]
        total += (discount * gae_lambda) ** (step - start) * error
        if terminated[step] or truncated[step]:
            break
    return total


@given(seeds, st.integers(1, 9), st.floats(0, 1), st.floats(0, 1))
def test_advantages_equal_their_definition(seed, length, discount, gae_lambda):
    rng = np.random.default_rng(seed)
    end_types = rng.integers(5, size=length)
    rollout = (*rng.normal(size=(3, length)), end_types == 0, end_types == 1)
    advantages = compute_advantages(
        *(torch.tensor(array)[:, None] for array in rollout), discount, gae_lambda
    )
    assert advantages[:, 0].tolist() == pytest.approx(
        [compute_reference_advantage(*rollout, discount, gae_lambda, index) for index in range(length)]
    )


def test_ppo_gradient_equals_policy_gradient_until_clipped():
    log_probs = torch.tensor([-1.0, -2.0], requires_grad=True)
    advantages = torch.tensor([2.0, -3.0])

    def compute_gradient(loss_function, log_ratio):
        return torch.autograd.grad(
            loss_function(log_probs, log_probs.detach() - log_ratio, advantages).sum(), log_probs
        )[0].tolist()

    assert (
        compute_gradient(compute_ppo_loss, 0) == compute_gradient(compute_policy_gradient_loss, 0) == [-2, 3]
    )
    assert compute_gradient(compute_ppo_loss, advantages.sign()) == [0, 0]
