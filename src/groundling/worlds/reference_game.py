"""Reference games: a speaker identifies one of two objects to a listener, through a noisy channel.

The channel is that of Andreas, Dragan and Klein (2017). The agents are feed-forward networks, trained by
backpropagation through the listener's choice instead of by Q-learning.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from groundling.nn.discrete_autoencoder import build_mlp, compute_warmup_decay, take_gradient_step
from groundling.nn.seeding import use_seed
from groundling.runtime.progress import track_progress

MESSAGE_SIZE = 64
NOISE_STD = 0.3
HIDDEN_SIZE = 128
BATCH_SIZE = 128
LEARNING_RATE = 3e-3


def add_channel_noise(messages: Tensor) -> Tensor:
    return messages + NOISE_STD * torch.randn_like(messages)


def train_network(
    network: nn.Module,
    compute_loss: Callable[[], Tensor],
    steps: int,
    label: str,
    learning_rate: float = LEARNING_RATE,
) -> None:
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    torch.set_flush_denormal(True)  # near convergence, gradients are subnormal numbers, which are slow
    try:
        for step in track_progress(range(steps), label):
            take_gradient_step(optimizer, compute_loss(), learning_rate * compute_warmup_decay(step, steps))
    finally:
        torch.set_flush_denormal(False)


def to_float_tensor(values: Any) -> Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.float32)


class Listener(nn.Module):
    def __init__(self, message_size: int, object_size: int) -> None:
        super().__init__()
        self.message_encoder = build_mlp(message_size, HIDDEN_SIZE, MESSAGE_SIZE)
        self.object_encoder = build_mlp(object_size, HIDDEN_SIZE, HIDDEN_SIZE, MESSAGE_SIZE)

    def forward(self, messages: Tensor, first_objects: Tensor, second_objects: Tensor) -> Tensor:
        """Return the log-odds that each message refers to its first object."""
        return torch.sum(
            self.message_encoder(messages)
            * (self.object_encoder(first_objects) - self.object_encoder(second_objects)),
            1,
        )


class SpeakerListener(nn.Module):
    """A speaker and a listener, trained on construction to refer to `objects`, which must be standardized.

    With `uses_extra_distractor`, the listener must also distinguish the target from an object that the
    speaker did not see. Otherwise a message need only compare the pair, as "the lighter one" does, and
    carries little information about the target itself.
    """

    def __init__(
        self, objects: NDArray[Any], steps: int, seed: int = 0, uses_extra_distractor: bool = True
    ) -> None:
        super().__init__()
        features = to_float_tensor(objects)

        def compute_loss() -> Tensor:
            pairs = features[torch.randint(len(features), (2, BATCH_SIZE))]
            message_embeddings = self.listener.message_encoder(
                add_channel_noise(self.generate_messages(*pairs))
            )
            object_embeddings = self.listener.object_encoder(pairs)
            negatives = torch.stack(
                [object_embeddings[1].roll(shift, 0) for shift in range(2 if uses_extra_distractor else 1)]
            )
            return functional.softplus(
                (message_embeddings * (negatives - object_embeddings[0])).sum(2)
            ).mean()

        with use_seed(seed):
            self.speaker = build_mlp(2 * features.shape[1], HIDDEN_SIZE, HIDDEN_SIZE, MESSAGE_SIZE)
            self.listener = Listener(MESSAGE_SIZE, features.shape[1])
            train_network(self, compute_loss, steps, "Learning to talk")
        self.requires_grad_(False)

    def generate_messages(self, targets: Tensor, distractors: Tensor) -> Tensor:
        """Return unit-length messages, before the channel noise."""
        return functional.normalize(self.speaker(torch.cat([targets, distractors], 1)))
