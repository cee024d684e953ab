"""Positional and bag-of-symbols disentanglement (Chaabouni et al., 2020)."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from groundling.data.array_types import IntArray
from groundling.errors import InputError
from groundling.translate.column_types import SituationType
from groundling.translate.message_encoders import PAD, SymbolSequences, to_sequences
from groundling.translate.structure.inputs import TypedLog, read_typed_log

EOS_SYMBOL = "0"  # as in EGG, this symbol ends a message and pads it


def _compute_entropy(values: IntArray) -> float:
    counts = np.bincount(values) if values.max() < 1 << 22 else np.unique(values, return_counts=True)[1]
    probabilities = counts[counts > 0] / len(values)
    return float(-probabilities @ np.log(probabilities))


def _compute_mean_information_gap(attributes: IntArray, parts: Iterable[IntArray]) -> float:
    """Return the mean information gap of the non-constant message `parts`.

    A part's gap is the difference between its two highest mutual informations with `attributes`, divided
    by its entropy.
    """
    columns = np.ascontiguousarray(attributes.T)
    gaps = []
    entropies = [*map(_compute_entropy, columns)]
    for part in (part for part in parts if np.ptp(part)):
        part_entropy = _compute_entropy(part)
        level_count = part.max() + 1
        mutual_information = sorted(
            part_entropy + attribute_entropy - _compute_entropy(level_count * column + part)
            for column, attribute_entropy in zip(columns, entropies, strict=True)
        )
        gaps.append(
            (mutual_information[-1] - (mutual_information[-2] if len(mutual_information) > 1 else 0))
            / part_entropy
        )
    return float(np.mean(gaps)) if gaps else float("nan")


def _encode_log(log: TypedLog) -> tuple[IntArray, SymbolSequences]:
    if log.message_format.type == "vector":
        raise InputError("disentanglement is measured on symbols, and these messages are vectors")
    return log.situation_encoder.compute_codes(log.meanings), to_sequences(log.messages, log.message_format)


def measure_positions(log: TypedLog) -> float:
    attributes, (codes, symbols) = _encode_log(log)
    padding = symbols.index(EOS_SYMBOL) if EOS_SYMBOL in symbols else len(symbols)
    return _compute_mean_information_gap(attributes, np.where(codes == PAD, padding, codes).T)


def measure_symbol_counts(log: TypedLog) -> float:
    attributes, (codes, symbols) = _encode_log(log)
    return _compute_mean_information_gap(
        attributes, ((codes == index).sum(1) for index, symbol in enumerate(symbols) if symbol != EOS_SYMBOL)
    )


def positional_disentanglement(
    meanings: Any, messages: Any, *, message_type: str = "auto", situation_type: SituationType = "auto"
) -> float:
    """Measure how far each position of a message encodes a single attribute.

    This is the measure of Chaabouni et al. (2020). Continuous attributes are binned into terciles.

    Args:
        meanings: One vector or record per row, as an array, a tensor or a list. At least 3 are required.
        messages: The message of each meaning.
        message_type: `characters`, `tokens` or `vector`. `auto` detects it from the whole column.
        situation_type: `categories` or `numbers`, or a mapping from attribute names to those. `auto`
            detects the type of each attribute.

    Returns:
        A value from 0 to 1, where 1 is fully disentangled, or NaN if the messages do not vary.

    Raises:
        InputError: If the inputs differ in length, or the messages are vectors.
    """
    return measure_positions(read_typed_log(meanings, messages, message_type, situation_type))


def bag_of_symbols_disentanglement(
    meanings: Any, messages: Any, *, message_type: str = "auto", situation_type: SituationType = "auto"
) -> float:
    """Measure how far the count of each symbol, other than 0, encodes a single attribute.

    This is the measure of Chaabouni et al. (2020). Continuous attributes are binned into terciles.

    Args:
        meanings: One vector or record per row, as an array, a tensor or a list. At least 3 are required.
        messages: The message of each meaning.
        message_type: `characters`, `tokens` or `vector`. `auto` detects it from the whole column.
        situation_type: `categories` or `numbers`, or a mapping from attribute names to those. `auto`
            detects the type of each attribute.

    Returns:
        A value from 0 to 1, where 1 is fully disentangled, or NaN if the messages do not vary.

    Raises:
        InputError: If the inputs differ in length, or the messages are vectors.
    """
    return measure_symbol_counts(read_typed_log(meanings, messages, message_type, situation_type))
