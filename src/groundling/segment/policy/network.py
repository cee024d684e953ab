"""The network of an ActionModel: from a bag of terms to a head, its arguments and numeric outputs.

An argument's logit has a term for its value, and one for each of its roles in the input, such as being
mentioned in the goal or being held. Roles generalize to objects that a skill was never demonstrated with.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from groundling.data.array_types import Float32Array
from groundling.nn.checkpoint import iter_resumable_steps
from groundling.runtime.progress import Deadline

HIDDEN_SIZE = 256
BATCH_SIZE = 256
EPOCHS = 8
MIN_STEPS = 600
MAX_STEPS = 6000
LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.05
TERM_DROPOUT = 0.1
DROPOUT = 0.2
REGRESSION_LOSS_WEIGHT = 5.0

Weights = dict[str, Tensor]


class NetworkSizes(NamedTuple):
    term_count: int
    role_count: int
    value_count: int
    head_count: int
    max_arity: int
    input_size: int
    output_size: int


class InputBatch(NamedTuple):
    """Rows of indices are padded with 0, which denotes no term, role or value."""

    terms: Tensor
    roles: Tensor
    role_values: Tensor  # the value of each entry of `roles`
    numbers: Tensor


def _initialize_weights(sizes: NetworkSizes) -> Weights:
    # The keys are stored in saved models. "earlier" embeds the preceding arguments, and "detail" gives the
    # context vector.
    tables = {
        "terms": sizes.term_count,
        "slots": sizes.head_count * (sizes.max_arity + 1),
        "earlier": sizes.value_count,
    }
    weights = {name: 0.05 * torch.randn(count, HIDDEN_SIZE) for name, count in tables.items()}
    layers = {
        "in": (sizes.input_size, HIDDEN_SIZE),
        "deep": (HIDDEN_SIZE, HIDDEN_SIZE),
        "detail": (HIDDEN_SIZE, HIDDEN_SIZE),
    }
    widths = {
        "heads": sizes.head_count,
        "values": sizes.value_count,
        "roles": sizes.role_count,
        "outputs": sizes.output_size,
    }
    layers |= {key: (HIDDEN_SIZE, width) for key, width in widths.items()}
    for name, (fan_in, fan_out) in layers.items():
        weights |= {
            name: torch.randn(fan_in, fan_out) / (1 + fan_in) ** 0.5,
            f"{name}.bias": torch.zeros(fan_out),
        }
    return weights


def _apply_linear(weights: Weights, name: str, inputs: Tensor) -> Tensor:
    return torch.addmm(weights[f"{name}.bias"], inputs, weights[name])


def encode_batch(weights: Weights, batch: InputBatch, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return the head logits, and the context vectors from which arguments and numbers are predicted."""
    term_mask = batch.terms > 0
    if dropout:
        term_mask &= torch.rand(term_mask.shape) > TERM_DROPOUT
    offsets = functional.pad(term_mask.sum(dim=1).cumsum(dim=0), (1, 0))[:-1]
    bags = functional.embedding_bag(batch.terms[term_mask].long(), weights["terms"], offsets, mode="sum")
    hidden = functional.dropout(functional.gelu(bags + _apply_linear(weights, "in", batch.numbers)), dropout)
    hidden = hidden + functional.gelu(_apply_linear(weights, "deep", hidden))
    return _apply_linear(weights, "heads", hidden), _apply_linear(weights, "detail", hidden)


def _condition_on_prefix(weights: Weights, context: Tensor, heads: Tensor, prefix: Tensor) -> Tensor:
    # Plain indexing would sum its gradient in an order that differs from run to run.
    slots = functional.embedding(heads + prefix.shape[1] * weights["heads"].shape[1], weights["slots"])
    return functional.gelu(context + slots + functional.embedding(prefix, weights["earlier"]).sum(dim=1))


def compute_argument_logits(
    weights: Weights, batch: InputBatch, context: Tensor, heads: Tensor, prefix: Tensor
) -> Tensor:
    """Return rows x values: the logits of the argument that follows the arguments `prefix` of `heads`."""
    hidden = _condition_on_prefix(weights, context, heads, prefix)
    gates = _apply_linear(weights, "roles", hidden).gather(1, batch.roles.long()) * (batch.role_values > 0)
    return _apply_linear(weights, "values", hidden).scatter_add(1, batch.role_values.long(), gates)


def predict_numbers(weights: Weights, context: Tensor, heads: Tensor) -> Tensor:
    return _apply_linear(
        weights, "outputs", _condition_on_prefix(weights, context, heads, heads[:, None][:, :0])
    )


def _compute_loss(
    weights: Weights, batch: InputBatch, heads: Tensor, arguments: Tensor, outputs: Tensor
) -> Tensor:
    logits, context = encode_batch(weights, batch, 1e-9 if outputs.shape[1] else DROPOUT)
    loss = functional.cross_entropy(logits, heads, reduction="sum")
    for slot in range(arguments.shape[1]):
        rows = arguments[:, slot] > 0
        sub_batch = InputBatch(*(column[rows] for column in batch))
        logits = compute_argument_logits(
            weights, sub_batch, context[rows], heads[rows], arguments[rows, :slot]
        )
        loss = loss + functional.cross_entropy(logits, arguments[rows, slot], reduction="sum")
    if outputs.shape[1]:
        errors = (predict_numbers(weights, context, heads) - outputs.nan_to_num()) * outputs.isfinite()
        regression_loss = functional.huber_loss(errors, 0 * errors, reduction="sum")
        loss = loss + REGRESSION_LOSS_WEIGHT * regression_loss / outputs.shape[1]
    return loss / len(heads)


def train_network(
    sizes: NetworkSizes, columns: Sequence[Float32Array], seed: int, deadline: Deadline
) -> dict[str, Float32Array]:
    """Return trained weights. `columns` are the fields of InputBatch, then the target heads, arguments and
    numbers.
    """
    tensors = [torch.from_numpy(column) for column in columns]
    example_count = len(columns[0])
    step_count = int(
        np.clip(EPOCHS * example_count // BATCH_SIZE, MIN_STEPS * (4 if sizes.output_size else 1), MAX_STEPS)
    )
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        weights = {name: weight.requires_grad_() for name, weight in _initialize_weights(sizes).items()}
        parameters = [weight for weight in weights.values() if weight.numel()]
        optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        order = torch.cat(
            [
                torch.randperm(example_count)
                for _ in range(-(-step_count * min(BATCH_SIZE, example_count) // example_count))
            ]
        )
        for step in iter_resumable_steps(
            optimizer, [*tensors, order], step_count, deadline, "Learning to act"
        ):
            rows = order[step * min(BATCH_SIZE, example_count) :][: min(BATCH_SIZE, example_count)]
            *batch, heads, arguments, outputs = (tensor[rows] for tensor in tensors)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 50, 1 - step / step_count)
            optimizer.zero_grad()
            torch.autograd.backward(
                _compute_loss(weights, InputBatch(*batch), heads.long(), arguments.long(), outputs)
            )
            optimizer.step()
    return {name: weight.detach().numpy() for name, weight in weights.items()}
