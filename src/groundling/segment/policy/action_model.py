"""A model that maps terms, roles and numbers to a head, its arguments and numeric outputs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.data.serialization import serializable
from groundling.errors import require_torch
from groundling.runtime.progress import Deadline

MAX_TERMS = 16_000
MAX_ROLES = 128
MAX_VALUES = 4096
MAX_ITEMS_PER_INPUT = 192  # terms or roles in one input
EMPTY_VECTOR = np.zeros(0, np.float32)


class PolicyInput(NamedTuple):
    terms: Sequence[str] = ()
    roles: Sequence[tuple[str, str]] = ()  # (role, value) pairs
    numbers: Float32Array = EMPTY_VECTOR

    def merge_with(self, other: PolicyInput) -> PolicyInput:
        numbers = np.append(self.numbers, other.numbers) if len(other.numbers) else self.numbers
        return PolicyInput([*self.terms, *other.terms], [*self.roles, *other.roles], numbers)


class PolicyOutput(NamedTuple):
    head: int
    arguments: tuple[str, ...] = ()
    numbers: Float32Array = EMPTY_VECTOR


def _select_most_common(items: Iterable[str], max_count: int) -> list[str]:
    counts = Counter(items)
    return sorted(counts, key=lambda item: (-counts[item], item))[:max_count]


def _build_index(items: Sequence[str]) -> dict[str, int]:
    """Index `items` from 1; 0 is padding or an unknown item."""
    return {item: index for index, item in enumerate(items, 1)}


def _pad_rows(rows: Iterable[Sequence[int]], row_count: int, max_width: int) -> Any:
    table = np.zeros((row_count, max_width), np.int16)
    max_length = 0
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
        max_length = max(max_length, len(row))
    return table[:, :max_length].copy()


def _compute_mean_std(rows: Sequence[Float32Array]) -> Float32Array:
    """Return 2 x columns: each column's mean and standard deviation, ignoring missing values."""
    table = np.ma.masked_invalid(np.array(rows, np.float64))
    mean, std = table.mean(axis=0).filled(0), table.std(axis=0).filled(0)
    return np.array([mean, np.where(std > 0, std, 1e-9)], np.float32)


@serializable(
    "segment.action_model",
    {
        "terms": "terms",
        "roles": "roles",
        "argument_values": "values",
        "arities": "arities",
        "input_stats": "inputs",
        "output_stats": "outputs",
        "weights": "weights",
    },
)
@dataclass(frozen=True)
class ActionModel:
    terms: list[str]
    roles: list[str]
    argument_values: list[str]
    arities: list[int]  # the number of arguments of each head
    input_stats: Float32Array  # 2 x inputs: means and standard deviations
    output_stats: Float32Array
    weights: dict[str, Float32Array]

    @staticmethod
    def fit(
        examples: Sequence[tuple[PolicyInput, PolicyOutput]],
        arities: list[int],
        seed: int,
        deadline: Deadline,
    ) -> ActionModel:
        require_torch()
        from groundling.segment.policy import network

        inputs = [policy_input for policy_input, _ in examples]
        outputs = [output for _, output in examples]
        model = ActionModel(
            _select_most_common((term for policy_input in inputs for term in policy_input.terms), MAX_TERMS),
            _select_most_common(
                (role for policy_input in inputs for role, _ in policy_input.roles), MAX_ROLES
            ),
            _select_most_common((value for output in outputs for value in output.arguments), MAX_VALUES),
            arities,
            _compute_mean_std([policy_input.numbers for policy_input in inputs]),
            _compute_mean_std([output.numbers for output in outputs]),
            {},
        )
        value_indices = model._vocabulary_indices[2]
        columns = [
            *model._encode_inputs(inputs),
            np.array([output.head for output in outputs]),
            _pad_rows(
                ([value_indices.get(v, 0) for v in output.arguments] for output in outputs),
                len(outputs),
                max(arities),
            ),
            (np.array([output.numbers for output in outputs]) - model.output_stats[0])
            / model.output_stats[1],
        ]
        counts = (len(names) + 1 for names in (model.terms, model.roles, model.argument_values))
        widths = (model.input_stats.shape[1], model.output_stats.shape[1])
        sizes = network.NetworkSizes._make([*counts, len(arities), max(arities), *widths])
        return replace(model, weights=network.train_network(sizes, columns, seed, deadline))

    @cached_property
    def _vocabulary_indices(self) -> list[dict[str, int]]:
        return [*map(_build_index, (self.terms, self.roles, self.argument_values))]

    def _encode_inputs(self, inputs: Sequence[PolicyInput]) -> list[Any]:
        terms, roles, values = self._vocabulary_indices
        row_count = len(inputs)
        term_rows = ([terms[term] for term in x.terms if term in terms][:MAX_ITEMS_PER_INPUT] for x in inputs)
        numbers = (
            np.array([x.numbers for x in inputs], np.float32) - self.input_stats[0]
        ) / self.input_stats[1]
        return [
            _pad_rows(term_rows, row_count, MAX_ITEMS_PER_INPUT),
            _pad_rows(
                ([roles.get(r, 0) for r, _ in x.roles[:MAX_ITEMS_PER_INPUT]] for x in inputs),
                row_count,
                MAX_ITEMS_PER_INPUT,
            ),
            _pad_rows(
                ([values.get(v, 0) for _, v in x.roles[:MAX_ITEMS_PER_INPUT]] for x in inputs),
                row_count,
                MAX_ITEMS_PER_INPUT,
            ),
            np.clip(np.nan_to_num(numbers), -8, 8) * (self.input_stats[1] > 1e-9),
        ]

    def rank_outputs(self, policy_input: PolicyInput, count: int) -> list[tuple[PolicyOutput, float]]:
        """Return up to `count` outputs for each of the `count` most probable heads, with probabilities."""
        require_torch()
        import torch

        from groundling.segment.policy import network

        weights = {name: torch.from_numpy(weight) for name, weight in self.weights.items()}
        batch = network.InputBatch(*map(torch.from_numpy, self._encode_inputs([policy_input])))
        logits, context = network.encode_batch(weights, batch)
        outputs = []
        for probability, head in zip(*logits[0].softmax(0).topk(min(count, len(self.arities))), strict=True):
            beams: list[tuple[float, list[int]]] = [(float(probability), [])]
            for _ in range(self.arities[head] if self.argument_values else 0):
                extended_beams = []
                for prefix_probability, prefix in beams:
                    prefix_tensor = torch.tensor([prefix], dtype=torch.long)
                    argument_logits = network.compute_argument_logits(
                        weights, batch, context, head[None], prefix_tensor
                    )
                    probabilities = argument_logits[0, 1:].softmax(0)
                    for value_probability, value in zip(
                        *probabilities.topk(min(count, len(probabilities))), strict=True
                    ):
                        extended_beams.append(
                            (prefix_probability * float(value_probability), [*prefix, int(value) + 1])
                        )
                beams = sorted(extended_beams, reverse=True)[:count]
            numbers = (
                network.predict_numbers(weights, context, head[None])[0].numpy() * self.output_stats[1]
                + self.output_stats[0]
            )
            outputs += [
                (PolicyOutput(int(head), tuple(self.argument_values[v - 1] for v in indices), numbers), p)
                for p, indices in beams
            ]
        return outputs
