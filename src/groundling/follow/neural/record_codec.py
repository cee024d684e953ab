"""The codec for states with one fixed structure, such as vectors and records, of numbers and symbols."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groundling.follow.examples import UnsupportedStateError
from groundling.follow.neural.state_codec import StateCodec, StatePair, find_most_common
from groundling.follow.state.values import has_real_numbers, to_symbol
from groundling.nn.discrete_autoencoder import VectorAutoencoder

MAX_VECTOR_SIZE = 2_000
RELATIVE_TOLERANCE = 0.25  # times the norm of the change, or of a typical change if that is larger
DEADBAND_FRACTION = 0.2  # a predicted change below this fraction of a field's mean change is set to zero
MIN_UNCHANGED_FRACTION = 0.2  # only fields that are unchanged at least this often have a deadband


def _iter_field_values(state: Any) -> Iterator[Any]:
    if isinstance(state, list | dict):
        for key in sorted(state) if isinstance(state, dict) else range(len(state)):
            yield from _iter_field_values(state[key])
    else:
        yield state


def _extract_structure(state: Any) -> Any:
    """Return `state` with every scalar replaced by 0."""
    if isinstance(state, dict):
        return {key: _extract_structure(value) for key, value in state.items()}
    return [*map(_extract_structure, state)] if isinstance(state, list) else 0


def _fill_structure(state: Any, values: Iterator[Any]) -> Any:
    """Return `state` with its scalars replaced by `values`, in the order of `_iter_field_values`."""
    if isinstance(state, dict):
        return state | {key: _fill_structure(state[key], values) for key in sorted(state)}
    return [_fill_structure(child, values) for child in state] if isinstance(state, list) else next(values)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _infer_field_spec(before: Sequence[Any], after: Sequence[Any]) -> dict[str, Any]:
    """Return a categorical field's "symbols", or a numeric field's "origin", "is_whole" and deadband
    ("rest").
    """
    values = [*before, *after]
    if not all(map(_is_number, values)):
        return {"symbols": find_most_common(map(to_symbol, values))}
    deltas = np.abs(np.subtract(after, before, dtype=float))
    deadband = DEADBAND_FRACTION * deltas[deltas > 0].mean() if deltas.any() else 1e300
    return {
        "origin": float(np.median(values)),  # subtracted first, since float32 loses a timestamp's seconds
        "is_whole": all(float(value).is_integer() for value in values),
        "rest": float(deadband) if (deltas == 0).mean() >= MIN_UNCHANGED_FRACTION else 0.0,
    }


class RecordCodec(VectorAutoencoder, StateCodec):
    min_pretrain_steps = 2400

    def __init__(self, spec: dict[str, Any], width: int) -> None:
        if (size := sum(len(field.get("symbols", [0])) for field in spec["fields"])) > MAX_VECTOR_SIZE:
            raise UnsupportedStateError(f"encodes to more than {MAX_VECTOR_SIZE:,} numbers")
        super().__init__(size, width)
        self.spec = spec

    @staticmethod
    def infer_spec(pairs: Sequence[StatePair]) -> dict[str, Any] | None:
        """Return the spec of the most frequent structure, or None if this codec does not suit `pairs`.

        It suits states with real numbers, and non-string states that all have the same structure.
        """
        structures = [[to_symbol(_extract_structure(state)) for state in pair] for pair in pairs]
        common_structure = find_most_common(
            structure for pair_structures in structures for structure in pair_structures
        )[0]
        matching_pairs = [
            pair
            for pair, pair_structures in zip(pairs, structures, strict=True)
            if pair_structures == [common_structure, common_structure]
        ]
        has_reals = any(has_real_numbers(list(pair)) for pair in pairs)
        if not has_reals and (len(matching_pairs) < len(pairs) or isinstance(pairs[0][0], str)):
            return None
        matching_pairs = matching_pairs or [
            (state, state)
            for pair in pairs
            for state in pair
            if _extract_structure(state) == json.loads(common_structure)
        ]
        before, after = (
            zip(*(_iter_field_values(pair[side]) for pair in matching_pairs), strict=True) for side in (0, 1)
        )
        fields = [*map(_infer_field_spec, before, after, strict=True)]
        return {"outline": json.loads(common_structure), "fields": fields} if fields else None

    def _vectorize_state(self, state: Any) -> Iterator[float]:
        if _extract_structure(state) != self.spec["outline"]:
            raise UnsupportedStateError(
                f"has {len([*_iter_field_values(state)]):,} values, in a different structure from the "
                f"{len(self.spec['fields']):,} values of most states"
            )
        for field, value in zip(self.spec["fields"], _iter_field_values(state), strict=True):
            if "symbols" in field:
                yield from map(to_symbol(value).__eq__, field["symbols"])
            elif _is_number(value) and abs(value) < 1e30:
                yield value - field["origin"]
            else:
                raise UnsupportedStateError(
                    f"has {to_symbol(value)[:40]} where other states have a number below 1e30"
                )

    def to_tensors(self, pairs: Sequence[StatePair]) -> tuple[Tensor, Tensor]:
        before, after = (
            np.array([[*self._vectorize_state(pair[side])] for pair in pairs], np.float32) for side in (0, 1)
        )
        return torch.from_numpy(before), torch.from_numpy(after)

    def to_state(self, decoded: Tensor, before: Any) -> Any:
        deltas = iter((decoded - self.to_tensors([(before, before)])[0][0]).tolist())

        def decode_field(field: dict[str, Any], old_value: Any) -> Any:
            if "symbols" in field:
                scores = {to_symbol(old_value): 0.5} | {
                    symbol: next(deltas) + (symbol == to_symbol(old_value)) for symbol in field["symbols"]
                }
                return json.loads(max(scores, key=scores.__getitem__))
            delta = next(deltas)
            if abs(delta) <= field["rest"]:
                return old_value
            return old_value + round(delta) if field["is_whole"] else old_value + float(f"{delta:.5g}")

        return _fill_structure(
            before, map(decode_field, self.spec["fields"], _iter_field_values(before), strict=True)
        )

    def estimate_cost(self, states: Tensor) -> float:
        return 15 + states.shape[1] / 4

    def is_correct(self, before: Any, after: Any, predicted: Any) -> bool:
        if self.get_validation_error(before, after) or self.get_validation_error(before, predicted):
            return super().is_correct(before, after, predicted)
        [before_vector, _], [expected_vector, predicted_vector] = self.to_tensors(
            [(before, after), (before, predicted)]
        )
        return bool(self.match_outcomes(before_vector, expected_vector, predicted_vector))

    def match_outcomes(self, before: Tensor, expected: Tensor, actual: Tensor) -> Tensor:
        change_norm: Tensor = ((expected - before) / self.delta_scale).norm(dim=-1).clamp(min=1)
        return torch.as_tensor(
            ((expected - actual) / self.delta_scale).norm(dim=-1) <= RELATIVE_TOLERANCE * change_norm
        )
