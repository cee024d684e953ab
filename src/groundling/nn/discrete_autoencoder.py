"""The discrete bottleneck, and autoencoders that pass a transition through it (Gaddy and Klein, 2019).

A code is a few variables, each with one of a few values. As a tensor it is one-hot: ... x variables x values.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from groundling.nn.checkpoint import iter_resumable_steps
from groundling.runtime.hardware import use_training_device
from groundling.runtime.progress import Deadline

BATCH_SIZE = 64
LEARNING_RATE = 3e-3
COLLAPSE_FRACTION = 0.9  # of all uses, by the most frequent code
# The error that a decoder of real numbers assumes, in units of a typical change. It is annealed.
INITIAL_NOISE_STD = 0.8
FINAL_NOISE_STD = 0.08
FEATURE_SIZE = 16
MIN_CODES = 12
TRANSITIONS_PER_CODE = 25


def argmax_one_hot(logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)


def sample_gumbel_softmax(logits: Tensor) -> Tensor:
    """Straight-through Gumbel-softmax (Jang et al., 2017): a one-hot draw, with a softmax's gradient."""
    noisy = logits - torch.rand_like(logits).clamp_(min=1e-20).log_().neg_().log_()
    soft = noisy.softmax(-1)
    return argmax_one_hot(noisy) + (soft - soft.detach())


def compute_information_bound(logits: Tensor) -> Tensor:
    """An upper bound, in nats, on the mutual information of codes and examples: the mean KL divergence from
    the batch's marginal.
    """
    log_probabilities = logits.log_softmax(-1)
    probabilities = log_probabilities.exp()
    return (probabilities * (log_probabilities - (probabilities.mean(0) + 1e-9).log())).sum() / len(logits)


def get_collapse_warnings(counts: Sequence[int], users: str = "transitions") -> list[str]:
    """Return a warning if one code has `COLLAPSE_FRACTION` of `counts`. `users` names what is counted."""
    ranked = sorted(counts, reverse=True)
    if not ranked or ranked[0] < COLLAPSE_FRACTION * sum(ranked):
        return []
    usage = ", ".join(f"{count:,}" for count in ranked[:8])
    return [f"The codes have collapsed: {sum(ranked):,} {users} use {len(ranked):,} of them ({usage})."]


def build_mlp(*sizes: int) -> nn.Sequential:
    layers = [
        layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), nn.SiLU())
    ]
    return nn.Sequential(*layers[:-1])


def take_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor, rate: float | None = None) -> None:
    for group in optimizer.param_groups if rate is not None else ():
        group["lr"] = rate
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()


def compute_warmup_decay(step: int, steps: int) -> float:
    """The fraction of the peak learning rate at `step`: a linear warm-up, a plateau, and a linear decay."""
    return min(1.0, 20 * (step + 1) / steps, 2 * (1 - step / steps))


class TransitionAutoencoder(nn.Module, ABC):
    """An encoder E(before, after) of codes, and a decoder D(before, code) of the state after."""

    code_shape = (20, 30)  # variables and values
    weight_decay = 0.0  # of the weights, times the number of transitions

    @abstractmethod
    def encode(self, before: Tensor, after: Tensor) -> Tensor:
        """Return the logits of the code: batch x variables x values."""

    @abstractmethod
    def compute_decoder_loss(self, before: Tensor, after: Tensor, codes: Tensor) -> Tensor:
        """Return the decoder's mean loss over the batch."""

    @abstractmethod
    def decode(self, before: Tensor, codes: Tensor) -> Tensor: ...

    def sample_batch_indices(self, before: Tensor) -> Tensor:
        return torch.randint(len(before), (BATCH_SIZE,))

    def compute_reconstruction_loss(
        self, before: Tensor, after: Tensor, progress: float, is_discrete: bool
    ) -> Tensor:
        logits = self.encode(before, after)
        return self.compute_decoder_loss(
            before, after, sample_gumbel_softmax(logits) if is_discrete else logits
        )

    def pretrain(
        self, before: Tensor, after: Tensor, steps: int, deadline: Deadline, is_discrete: bool = True
    ) -> None:
        decay = self.weight_decay / max(len(before), 100)
        with use_training_device(self, before, after) as (before, after):
            optimizer = torch.optim.AdamW(
                self.parameters(), LEARNING_RATE, (0.9, 0.99), weight_decay=decay, fused=True
            )
            examples = [before, after, torch.tensor(is_discrete)]
            for step in iter_resumable_steps(optimizer, examples, steps, deadline, "Learning codes"):
                rows = self.sample_batch_indices(before)
                loss = self.compute_reconstruction_loss(before[rows], after[rows], step / steps, is_discrete)
                take_gradient_step(optimizer, loss, LEARNING_RATE * compute_warmup_decay(step, steps))


class VectorAutoencoder(TransitionAutoencoder):
    """For states that are vectors. Each code has its own prediction of the change, from the state.

    An encoder network would learn to compress the change, so that one action had another code at each
    heading. Here a transition's code is the one that predicts it best, and deterministic annealing (Rose,
    1998) separates the codes gradually, so that each comes to stand for an action.
    """

    code_shape = (1, 48)
    weight_decay = 150.0
    state_mean: Tensor
    state_std: Tensor
    delta_scale: Tensor  # of each number's change

    weight_keys: ClassVar[dict[str, str]] = {
        "feature_network": "features",
        "shared_head": "shared",
        "code_heads": "own",
        "prior_logits": "usage",
        "state_mean": "centre",
        "state_std": "spread",
        "delta_scale": "unit",
    }

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.feature_network = build_mlp(size, width, width // 2, FEATURE_SIZE)
        self.shared_head = nn.Linear(FEATURE_SIZE, size)
        self.code_heads = nn.Linear(FEATURE_SIZE, self.code_shape[1] * size)
        self.prior_logits = nn.Parameter(torch.zeros(self.code_shape))
        for name in ("state_mean", "state_std", "delta_scale"):
            self.register_buffer(name, torch.ones(size))

    def fit_normalization(self, before: Tensor, after: Tensor) -> None:
        """Standardize each dimension, and scale changes so that a typical one has length 1."""
        code_count = max(MIN_CODES, len(before) // TRANSITIONS_PER_CODE)  # more would memorize the data
        self.prior_logits.data[0, code_count:] = -1e9
        states = torch.cat([before, after])
        self.state_mean, std = states.mean(0), states.std(0)
        self.state_std = torch.where(std > 0, std, 1)
        typical_norm = ((after - before) / self.state_std).square().sum(1).mean().sqrt()
        self.delta_scale = self.state_std * (typical_norm if typical_norm else 1)

    def _predict_deltas(self, before: Tensor) -> Tensor:
        """States x codes x numbers."""
        features = self.feature_network((before - self.state_mean) / self.state_std)
        return torch.as_tensor(
            self.shared_head(features)[:, None]
            + self.code_heads(features).view(len(before), -1, before.shape[1])
        )

    def _compute_squared_errors(self, before: Tensor, after: Tensor) -> Tensor:
        residuals = self._predict_deltas(before) - ((after - before) / self.delta_scale)[:, None]
        return residuals.square().sum(2)[:, None] / 2

    def encode(self, before: Tensor, after: Tensor, noise: float = FINAL_NOISE_STD) -> Tensor:
        return torch.sub(
            self.prior_logits.log_softmax(1), self._compute_squared_errors(before, after) / noise**2
        )

    def compute_reconstruction_loss(
        self, before: Tensor, after: Tensor, progress: float, is_discrete: bool
    ) -> Tensor:
        noise = INITIAL_NOISE_STD * (FINAL_NOISE_STD / INITIAL_NOISE_STD) ** min(1, progress / 0.8)
        return torch.mul(self.encode(before, after, noise).logsumexp(2).mean(), -(noise**2))

    def decode(self, before: Tensor, codes: Tensor) -> Tensor:
        return torch.addcmul(before, self.delta_scale, (codes @ self._predict_deltas(before))[:, 0])

    def compute_decoder_loss(self, before: Tensor, after: Tensor, codes: Tensor) -> Tensor:
        return (codes * self._compute_squared_errors(before, after)).sum() / len(before)
