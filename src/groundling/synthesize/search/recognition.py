"""The recognition model, which predicts [slot, symbol] logit offsets from a task's examples and description.

LAPS encodes examples and words with recurrent and convolutional networks. This model passes hashed
features of arbitrary JSON through one hidden layer, so it needs no domain-specific encoder.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.serialization import Arrays, serializable
from groundling.errors import require_torch
from groundling.runtime.progress import Deadline
from groundling.synthesize.programs.domain import Example
from groundling.synthesize.tasks import Task

FEATURE_COUNT = 1024  # half for the examples, and half for the words
HIDDEN_SIZE = 64
MAX_STEPS = 400
BATCH_SIZE = 64
LEARNING_RATE = 0.005
WEIGHT_DECAY = 0.1
DROPOUT = 0.2
MAX_ENCODED_EXAMPLES = 8  # per task
WEIGHT_NAMES = ("encoder", "slots", "symbols")


class TrainingExample(NamedTuple):
    features: NDArray[np.float32]
    slots: Sequence[int]
    symbols: Sequence[int]


def _extract_feature_names(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, str):
        yield from (f"{path}={value[:20]}", f"{path}^{value[:1]}", f"{path}${value[-1:]}")
        yield from (f"{path}~{character}" for character in value[:50])
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _extract_feature_names(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path}#{len(value)}"
        is_positional = all(isinstance(item, list | int) for item in value)
        for index, item in enumerate(value[:50]):
            yield from _extract_feature_names(item, f"{path}[{index // 2}]" if is_positional else path)
    elif value:
        yield f"{path}={value.bit_length() // 4 if isinstance(value, int) and path else value}"


def compute_task_features(examples: Sequence[Example], words: Sequence[int]) -> NDArray[np.float32]:
    """Return FEATURE_COUNT normalized counts of hashed features.

    The first half counts features that only one of an example's input and output has. The second half
    counts the unigrams and bigrams of `words`.
    """
    example_features: list[str] = []
    for input_value, expected in examples[:MAX_ENCODED_EXAMPLES]:
        input_features, output_features = (
            set(_extract_feature_names(input_value)),
            set(_extract_feature_names(expected)),
        )
        example_features += [
            *(f"+{feature}" for feature in output_features - input_features),
            *(f"-{feature}" for feature in input_features - output_features if len(input_features) < 99),
        ]
    halves = []
    for names in example_features, [*map(str, words), *map(str, pairwise(words))]:
        buckets = [zlib.crc32(name.encode(errors="replace")) % (FEATURE_COUNT // 2) for name in names]
        counts = np.bincount(buckets, minlength=FEATURE_COUNT // 2)
        halves.append(counts / max(np.linalg.norm(counts), 1))
    return np.concatenate(halves).astype(np.float32)


@serializable("synthesize.recognition", {"weights": "weights"})
@dataclass
class RecognitionModel:
    weights: Arrays

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        return (len(self.weights["slots"]), self.weights["symbols"].shape[1]) == shape

    def predict_logit_offsets(self, task: Task, words: Sequence[int]) -> NDArray[np.float64]:
        """Return [slot, symbol] offsets to add to the grammar's log-probabilities."""
        encoder, slots, symbols = (self.weights[name].astype(float) for name in WEIGHT_NAMES)
        return np.asarray((np.tanh(compute_task_features(task.examples, words) @ encoder) * slots) @ symbols)

    @staticmethod
    def fit(
        real_examples: Sequence[TrainingExample],
        synthetic_examples: Sequence[TrainingExample],
        probabilities: NDArray[np.float64],
        seed: int,
        deadline: Deadline,
    ) -> RecognitionModel:
        """Train the offsets to the grammar's [slot, symbol] `probabilities`.

        Half of each batch is drawn from `synthetic_examples`, if there are any.
        """
        require_torch()
        import torch

        rng = np.random.default_rng(seed)
        generator = torch.Generator().manual_seed(seed)
        encoder = 0.3 * torch.randn(FEATURE_COUNT, HIDDEN_SIZE, generator=generator)
        weights = [
            encoder,
            torch.ones(len(probabilities), HIDDEN_SIZE),
            torch.zeros(HIDDEN_SIZE, probabilities.shape[1]),
        ]
        encoder, slots, symbols = (weight.requires_grad_() for weight in weights)
        optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        log_prior = torch.tensor(probabilities).float().log()
        sources = [source for source in (real_examples, synthetic_examples) if source]
        for _ in deadline.iter_until_expired(range(min(MAX_STEPS, 5 * len(real_examples)))):
            batch = [
                source[index]
                for source in sources
                for index in rng.integers(len(source), size=BATCH_SIZE // len(sources))
            ]
            features = np.stack([example.features for example in batch])
            hidden = torch.tanh(torch.tensor(features * (rng.random(features.shape) > DROPOUT)) @ encoder)
            example_indices = torch.tensor(
                [index for index, example in enumerate(batch) for _ in example.slots]
            )
            slot_ids = torch.tensor([slot for example in batch for slot in example.slots])
            targets = torch.tensor([symbol for example in batch for symbol in example.symbols])
            # The gradient of `embedding`, unlike that of indexing, is summed in a deterministic order.
            embed = torch.nn.functional.embedding
            logits = log_prior[slot_ids] + (embed(example_indices, hidden) * embed(slot_ids, slots)) @ symbols
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, targets).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        return RecognitionModel(
            {name: weight.detach().numpy() for name, weight in zip(WEIGHT_NAMES, weights, strict=True)}
        )
