"""Small networks for the experiments on units, and one loop that trains them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from groundling.nn.checkpoint import iter_resumable_steps
from groundling.runtime.progress import Deadline
from groundling.units.batch_sources import images_to_tensor

CHANNEL_COUNTS = (16, 32, 64, 128)
LAYER_NAMES = [str(depth) for depth in range(len(CHANNEL_COUNTS))]  # the classifier's layers, by name
BATCH_SIZE = 64


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def train_network(
    network: nn.Module,
    compute_loss: Callable[..., Tensor],
    data: Sequence[Tensor],
    epochs: int,
    learning_rate: float,
) -> None:
    batches = [
        batch for _ in range(epochs) for batch in torch.split(torch.randperm(len(data[0])), BATCH_SIZE)
    ]
    # The buffers are registered with the optimizer, so that checkpoints include them.
    optimizer = torch.optim.AdamW([*network.train().parameters(), *network.buffers()], learning_rate)
    for step in iter_resumable_steps(optimizer, data, len(batches), Deadline(), "Training steps"):
        optimizer.param_groups[0]["lr"] = learning_rate * min(1, 3 * (1 - step / len(batches)))
        optimizer.zero_grad()
        compute_loss(*(tensor[batches[step]] for tensor in data)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    network.eval()


def train_classifier(
    images: Sequence[Image.Image], classes: Sequence[int], epochs: int, seed: int
) -> nn.Module:
    """Train a classifier with four convolutional layers, named by `LAYER_NAMES`."""
    with use_seed(seed):
        blocks = (
            nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 3, padding=1),
                nn.BatchNorm2d(out_channels),
                nn.MaxPool2d(2),
                nn.ReLU(),
            )
            for in_channels, out_channels in zip((3, *CHANNEL_COUNTS), CHANNEL_COUNTS, strict=False)
        )
        network = nn.Sequential(
            *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNEL_COUNTS[-1], max(classes) + 1)
        )
        data = images_to_tensor(images), torch.tensor(classes)
        train_network(network, lambda x, y: functional.cross_entropy(network(x), y), data, epochs, 1e-3)
    for weight in (weight for weight in network.parameters() if weight.ndim == 4):
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)  # for much faster pooling
    return network


def train_generator(images: Sequence[Image.Image], epochs: int, seed: int) -> tuple[nn.Module, Any]:
    """Train an autoencoder, and return its decoder and the codes. Layer `1` has 64 units on 12 x 12."""

    def build_encoder_block(in_channels: int, out_channels: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.ReLU())

    def build_decoder_block(in_channels: int, out_channels: int) -> nn.Module:
        return nn.Sequential(
            nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1), nn.BatchNorm2d(out_channels), nn.ReLU()
        )

    with use_seed(seed):
        encoder = nn.Sequential(
            build_encoder_block(3, 16), build_encoder_block(16, 32), nn.Conv2d(32, 8, 4, 2, 1), nn.Flatten()
        )
        output_layer = nn.ConvTranspose2d(16, 3, 4, 2, 1)
        decoder = nn.Sequential(
            nn.Unflatten(1, (8, 6, 6)),
            build_decoder_block(8, 64),
            build_decoder_block(64, 16),
            output_layer,
            nn.Sigmoid(),
        )
        autoencoder = nn.Sequential(encoder, decoder)
        pixels = images_to_tensor(images)
        train_network(autoencoder, lambda x: functional.mse_loss(autoencoder(x), x), [pixels], epochs, 3e-3)
    with torch.no_grad():
        return decoder, encoder(pixels).numpy()


class EntailmentModel(nn.Module):
    """A narrower model of Mu and Andreas (2020): a shared LSTM, [p, h, p - h, p * h], then `hidden`."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__()
        self.word_indices = {word: index for index, word in enumerate(words, 2)}
        self.embedding = nn.Embedding(len(words) + 2, 64, 0)
        self.lstm = nn.LSTM(64, 64, batch_first=True)
        self.hidden = nn.Sequential(nn.BatchNorm1d(256), nn.Dropout(0.1), nn.Linear(256, 256), nn.ReLU())
        self.head = nn.Linear(256, 3)
        self.dropout = nn.Dropout(0.3)
        nn.init.normal_(self.embedding.weight, std=0.3)

    def tokenize(self, *text_columns: Sequence[str]) -> tuple[Tensor, ...]:
        encoded_columns = (
            [
                torch.tensor([self.word_indices.get(word, 1) for word in text.lower().split()])
                for text in texts
            ]
            for texts in text_columns
        )
        return tuple(nn.utils.rnn.pad_sequence(sequences, batch_first=True) for sequences in encoded_columns)

    def _encode_sentences(self, words: Tensor) -> Tensor:
        words = words[:, words.any(0)]
        states: Tensor = self.lstm(self.dropout(self.embedding(words)))[0]
        return states.masked_fill(words[..., None] == 0, -1).amax(1)

    def forward(self, premises: Tensor, hypotheses: Tensor) -> Tensor:
        p, h = self._encode_sentences(premises), self._encode_sentences(hypotheses)
        scores: Tensor = self.head(self.dropout(self.hidden(torch.cat([p, h, p - h, p * h], 1))))
        return scores
