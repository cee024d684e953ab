"""The contrastive speaker model: p(utterance | situation) / p(utterance) is proportional to exp(f . g).

f embeds the utterance and g the situation. Both are small MLPs, trained to identify each utterance's
situation within a batch. They use NumPy, because importing PyTorch takes longer than training on most
logs.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import Float32Array, IntArray
from groundling.data.serialization import serializable
from groundling.runtime.progress import Deadline

type Tower = list[Float32Array]  # an MLP, as alternating weight matrices and bias vectors

HIDDEN_SIZE = 128
EMBEDDING_SIZE = 32
BATCH_SIZE = 256
MAX_STEPS = 2000
LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.1
STEPS_WITHOUT_VALIDATION = 30
MAX_VALIDATION_ROWS = 2048
MAX_NEGATIVES = 512


@serializable("translate.dual_encoder", {"utterance_tower": "of_speech", "situation_tower": "of_situations"})
class DualEncoder(NamedTuple):
    utterance_tower: Tower
    situation_tower: Tower


class TrainingData(NamedTuple):
    utterances: Any  # dense or sparse features: one row per situation, then any augmented rows
    situation_indices: IntArray  # the index in `situations` of each row of `utterances`
    situations: Float32Array
    validation_rows: IntArray  # held out for early stopping; includes every row of their situations
    seed: int
    deadline: Deadline


def _initialize_tower(rng: np.random.Generator, *sizes: int) -> Tower:
    tower = []
    for layer_index, (input_size, output_size) in enumerate(pairwise(sizes)):
        scale = (
            0.3 * input_size**-0.5
            if output_size == EMBEDDING_SIZE
            else (2 / (input_size if layer_index else min(input_size, 16))) ** 0.5
        )
        tower += [
            (scale * rng.standard_normal((input_size, output_size))).astype("f"),
            np.zeros(output_size, "f"),
        ]
    return tower


def compute_activations(tower: Tower, inputs: Any) -> list[Any]:
    """Return `inputs` followed by the output of each layer."""
    activations = [inputs]
    for index in range(0, len(tower), 2):
        preactivations = activations[-1] @ tower[index] + tower[index + 1]
        activations.append(
            np.maximum(preactivations, 0, out=preactivations) if index + 2 < len(tower) else preactivations
        )
    return activations


def _backpropagate_tower(
    tower: Tower, activations: list[Any], output_gradient: Float32Array
) -> Iterator[Float32Array]:
    """Yield the gradient of each parameter array of `tower`, in reverse order."""
    for layer_index in reversed(range(len(activations) - 1)):
        yield output_gradient.sum(0)
        yield activations[layer_index].T @ output_gradient
        if layer_index:
            output_gradient = (output_gradient @ tower[2 * layer_index].T) * (activations[layer_index] > 0)


def apply_softmax_in_place(logits: Float32Array) -> Float32Array:
    """Apply softmax to each row. Logits are clipped to avoid subnormal numbers, which are slow."""
    logits -= logits.max(1, keepdims=True)
    np.exp(np.maximum(logits, -30, out=logits), out=logits)
    logits /= logits.sum(1, keepdims=True)
    return logits


def compute_gradients(model: DualEncoder, utterances: Any, situations: Float32Array) -> list[Float32Array]:
    """Return the gradient of the mean of -log softmax(F G')[i, i] for each array of both towers."""
    utterance_activations = compute_activations(model.utterance_tower, utterances)
    situation_activations = compute_activations(model.situation_tower, situations)
    logit_gradient = apply_softmax_in_place(utterance_activations[-1] @ situation_activations[-1].T)
    logit_gradient[np.diag_indices_from(logit_gradient)] -= 1
    logit_gradient /= len(logit_gradient)
    return [
        *[
            *_backpropagate_tower(
                model.utterance_tower, utterance_activations, logit_gradient @ situation_activations[-1]
            )
        ][::-1],
        *[
            *_backpropagate_tower(
                model.situation_tower, situation_activations, logit_gradient.T @ utterance_activations[-1]
            )
        ][::-1],
    ]


def _compute_validation_gains(
    model: DualEncoder, data: TrainingData, negative_indices: IntArray
) -> Float32Array:
    """Return log p(situation | utterance) / p(situation) for each validation row."""
    utterance_embeddings = compute_activations(model.utterance_tower, data.utterances[data.validation_rows])[
        -1
    ]
    positives, negatives = (
        compute_activations(model.situation_tower, data.situations[indices])[-1]
        for indices in (data.situation_indices[data.validation_rows], negative_indices)
    )
    probabilities = apply_softmax_in_place(
        np.hstack(
            [(utterance_embeddings * positives).sum(1, keepdims=True), utterance_embeddings @ negatives.T]
        )
    )
    return np.log(probabilities[:, 0] * probabilities.shape[1])  # type: ignore[no-any-return]


def train_dual_encoder(data: TrainingData) -> tuple[DualEncoder, Float32Array]:
    """Train with early stopping, and return the best model with its gain on each validation row."""
    rng = np.random.default_rng(data.seed)
    situation_count = len(data.situations)
    model = DualEncoder(
        _initialize_tower(rng, data.utterances.shape[1], HIDDEN_SIZE, EMBEDDING_SIZE),
        _initialize_tower(rng, data.situations.shape[1], HIDDEN_SIZE, HIDDEN_SIZE, EMBEDDING_SIZE),
    )
    weights = [*model.utterance_tower, *model.situation_tower]
    first_moments = [np.zeros_like(weight) for weight in weights]
    second_moments = [np.zeros_like(weight) for weight in weights]
    train_rows = np.setdiff1d(range(len(data.situation_indices)), data.validation_rows)
    negative_indices = rng.permutation(situation_count)[:MAX_NEGATIVES]
    best_model = model
    best_gains = None
    learning_rate = LEARNING_RATE
    stall_count = 0
    validation_interval = (
        int(np.clip(situation_count // 100, 5, 100))
        if len(data.validation_rows)
        else STEPS_WITHOUT_VALIDATION
    )
    for step in range(1, MAX_STEPS + 1):
        batch = (
            train_rows
            if len(train_rows) <= BATCH_SIZE
            else train_rows[rng.integers(len(train_rows), size=BATCH_SIZE)]
        )
        gradients = compute_gradients(
            model, data.utterances[batch], data.situations[data.situation_indices[batch]]
        )
        step_size = (
            learning_rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step) * min(1, 3 * (1 - step / MAX_STEPS))
        )
        for weight, gradient, first_moment, second_moment in zip(
            weights, gradients, first_moments, second_moments, strict=True
        ):  # AdamW
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.01 * (gradient * gradient + 1e-20 - second_moment)
            weight -= step_size * (first_moment / (np.sqrt(second_moment) + 1e-8) + WEIGHT_DECAY * weight)
        if step % validation_interval and not data.deadline.is_expired:
            continue
        gains = _compute_validation_gains(model, data, negative_indices)
        if best_gains is None or gains.sum() > best_gains.sum() + 0.002 * len(gains):
            best_model = DualEncoder(*([array.copy() for array in tower] for tower in model))
            best_gains = gains
        else:
            stall_count += 1
            learning_rate *= 0.7
        if stall_count == 6 or not len(gains) or data.deadline.is_expired:
            break
    assert best_gains is not None
    return best_model, best_gains
