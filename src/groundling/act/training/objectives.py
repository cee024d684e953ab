"""The training algorithms: their loss functions and hyperparameters, and advantage estimation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

CLIP_RANGE = 0.2
VALUE_LOSS_WEIGHT = 4.0


def compute_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    discount: float,
    gae_lambda: float,
) -> Tensor:
    """Apply generalized advantage estimation (Schulman et al., 2016) to tensors of shape (steps, envs).

    A_t = d_t + discount * gae_lambda * A_t+1, where d_t = r_t + discount * V(s_t+1) - V(s_t).
    `next_values` is the value of the state that each step reached, even where a new episode followed.
    Termination and truncation both end the sum, but only termination makes V(s_t+1) zero.
    """
    advantages = rewards + discount * next_values * ~terminated - values
    decay = discount * gae_lambda * ~(terminated | truncated)
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += decay[step] * advantages[step + 1]
    return advantages


def compute_ppo_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Return PPO's clipped surrogate loss (Schulman et al., 2017) for each action."""
    ratios = (log_probs - old_log_probs).clamp(max=20).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages)


def compute_policy_gradient_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor) -> Tensor:
    return -log_probs * advantages


def compute_imitation_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Return the negative log-likelihood of each of the teacher's actions."""
    return -log_probs


class Algorithm(NamedTuple):
    loss_function: Callable[[Tensor, Tensor, Tensor], Tensor]
    rollout_length: int  # steps per environment in each iteration
    minibatch_count: int  # per epoch
    gae_lambda: float = 0.0
    entropy_weight: float = 0.0
    # For imitation, the initial and final fraction of episodes that the teacher controls.
    teacher_schedule: tuple[float, float] | None = None


ALGORITHMS = {
    "ppo": Algorithm(compute_ppo_loss, 16, 8, gae_lambda=0.85, entropy_weight=0.035),
    "a2c": Algorithm(compute_policy_gradient_loss, 20, 1, gae_lambda=1.0, entropy_weight=0.01),
    "clone": Algorithm(compute_imitation_loss, 16, 4, teacher_schedule=(1.0, 1.0)),
    "dagger": Algorithm(compute_imitation_loss, 16, 4, teacher_schedule=(1.0, 0.0)),
}
