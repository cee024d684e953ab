"""Feature encoders for messages that are vectors or sequences of symbols."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from groundling.data.array_types import Float32Array, IntArray
from groundling.data.column_table import format_normalized_cell
from groundling.data.schema import truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError
from groundling.translate.column_types import (
    DECIMAL_COMMA_LIST,
    MAX_MESSAGE_LENGTH,
    MessageFormat,
    detect_message_format,
)
from groundling.translate.logs import Cells, to_list, to_numeric_array
from groundling.translate.situation_encoder import MAX_Z_SCORE

MAX_FEATURES = 4096
MAX_ORDER_TEST_ROWS = 4000
PAD = -1


class InvalidMessageError(InputError):
    """An invalid message, at `message_index` in its column. `locate_message_errors` adds its row."""

    def __init__(self, description: str, message_index: int = 0) -> None:
        super().__init__(description)
        self.message_index = message_index


class SymbolSequences(NamedTuple):
    codes: IntArray  # indices into `symbols`; one row per message, padded with PAD
    symbols: list[str]


def _parse_vector(message: Any) -> Any:
    """Return the numbers in `message` if it is a string of numbers, and otherwise `message` itself."""
    if not isinstance(message, str):
        return message
    has_decimal_commas = DECIMAL_COMMA_LIST.fullmatch(message.strip())
    text = message.replace(",", "." if has_decimal_commas else " ").replace(";", " ")
    try:
        numbers = [*map(float, text.split())]
    except ValueError:
        return message
    return numbers if all(abs(number) < 1e30 for number in numbers) else message


def to_vectors(messages: Cells, width: int | None = None) -> Float32Array:
    """Return `messages` as a (messages, width) matrix. `width` defaults to the first vector's size."""
    if isinstance(messages, list):
        messages = [*map(_parse_vector, messages)]
    array = to_numeric_array(messages)
    if array is None or array[0].size != (width or array[0].size):
        cells = to_list(messages)
        sizes = [getattr(to_numeric_array([cell]), "size", 0) for cell in cells]
        expected_size = width or next(filter(None, sizes), 1)
        invalid_index = next((index for index, size in enumerate(sizes) if size != expected_size), 0)
        raise InvalidMessageError(
            f"the message {truncate_repr(cells[invalid_index], 40)} is not a vector of "
            f"{expected_size} numbers; give all messages the same length",
            invalid_index,
        )
    return array.reshape(len(array), -1).astype(np.float32, copy=False)


def to_sequences(messages: Cells, message_format: MessageFormat) -> SymbolSequences:
    if not isinstance(messages, list) and (messages.ndim > 1 or message_format.type != "characters"):
        values, codes = np.unique(messages.reshape(len(messages), -1).astype(float), return_inverse=True)
        return SymbolSequences(codes, [*map(format_normalized_cell, values.tolist())])
    rows = [*map(message_format.split_message, to_list(messages))]
    lengths = np.array([*map(len, rows)])
    if lengths.max() > MAX_MESSAGE_LENGTH:
        raise InvalidMessageError(
            f"the message has over {MAX_MESSAGE_LENGTH:,} symbols; shorten it", int(lengths.argmax())
        )
    try:
        raw_ids = {symbol: index for index, symbol in enumerate(dict.fromkeys(chain.from_iterable(rows)))}
    except TypeError:
        invalid_index = next(
            index for index, row in enumerate(rows) if any(isinstance(symbol, list | dict) for symbol in row)
        )
        raise InvalidMessageError(
            "the message holds a record or a list; give a list of symbols", invalid_index
        ) from None
    symbols, normalized_ids = np.unique([*map(format_normalized_cell, raw_ids)], return_inverse=True)
    codes = np.full((len(rows), max(lengths.max(), 1)), PAD)
    codes[np.arange(codes.shape[1]) < lengths[:, None]] = normalized_ids[
        [*map(raw_ids.__getitem__, chain.from_iterable(rows))]
    ]
    return SymbolSequences(codes, symbols.tolist())


def check_messages(messages: Cells, message_type: str) -> None:
    if not isinstance(messages, list):
        return
    if (message_format := detect_message_format(messages, message_type)).type == "vector":
        to_vectors(messages)
    else:
        to_sequences(messages, message_format)


def build_bag_matrix(columns: IntArray, width: int) -> Any:
    """Return a sparse matrix that counts each row's `columns` other than PAD, over sqrt(their number)."""
    counts = (columns != PAD).sum(1)
    weights = np.repeat(counts.clip(1) ** -0.5, counts).astype(np.float32)
    row_starts = np.cumulative_sum(counts, include_initial=True)
    return sparse.csr_array((weights, columns[columns != PAD], row_starts), (len(columns), width))


@serializable("translate.vector_encoder", {"mean": "mean", "scale": "scale"})
@dataclass
class VectorEncoder:
    """Standardizes vector messages."""

    mean: list[float]
    scale: list[float]

    @staticmethod
    def fit(messages: Cells) -> VectorEncoder:
        vectors = to_vectors(messages)
        deviations = vectors.std(0, dtype=float)
        # Adding half of the mean deviation avoids amplifying a nearly constant dimension.
        scale = (deviations + deviations.mean() / 2 + 1e-30) * np.sqrt(len(deviations) / 4)
        return VectorEncoder(vectors.mean(0, dtype=float).tolist(), scale.tolist())

    def compute_features(self, messages: Cells) -> Any:
        vectors = to_vectors(messages, len(self.mean))
        return ((vectors - np.array(self.mean, "f")) / np.array(self.scale, "f")).clip(
            -MAX_Z_SCORE, MAX_Z_SCORE
        )


@serializable(
    "translate.symbol_encoder",
    {"is_tokenized": "spaced", "symbols": "symbols", "feature_keys": "kept", "delimiter": "delimiter"},
)
@dataclass
class SymbolEncoder:
    """Encodes messages as bags of symbols and of (position, symbol) pairs."""

    is_tokenized: bool
    symbols: list[str]
    feature_keys: list[int]  # the retained results of `_compute_keys`, sorted
    delimiter: str = ""

    @staticmethod
    def fit(messages: Cells, message_format: MessageFormat) -> SymbolEncoder:
        symbols = to_sequences(messages, message_format).symbols
        encoder = SymbolEncoder(message_format.type == "tokens", symbols, [], message_format.delimiter)
        keys = encoder._compute_keys(messages)
        unique_keys, counts = np.unique(keys[keys != PAD], return_counts=True)
        encoder.feature_keys = sorted(unique_keys[np.argsort(-counts, kind="stable")[:MAX_FEATURES]].tolist())
        return encoder

    @property
    def message_format(self) -> MessageFormat:
        return MessageFormat("tokens" if self.is_tokenized else "characters", self.delimiter)

    def _compute_keys(self, messages: Cells) -> IntArray:
        """Return each symbol's id, followed by its id + len(symbols) * (position + 1), or PAD."""
        codes, symbols = to_sequences(messages, self.message_format)
        symbol_ids = {symbol: index for index, symbol in enumerate(self.symbols)}
        codes = np.array([*(symbol_ids.get(symbol, PAD) for symbol in symbols), PAD])[codes]
        positional_keys = codes + len(symbol_ids) * np.arange(1, codes.shape[1] + 1)
        return np.hstack([codes, np.where(codes == PAD, PAD, positional_keys)])

    def compute_features(self, messages: Cells) -> Any:
        keys = self._compute_keys(messages)
        feature_keys = np.array([*self.feature_keys, np.iinfo(np.int64).max])
        columns = np.searchsorted(feature_keys, keys)
        return build_bag_matrix(np.where(feature_keys[columns] == keys, columns, PAD), len(feature_keys))


def fit_message_encoder(messages: Cells, message_type: str) -> VectorEncoder | SymbolEncoder:
    message_format = detect_message_format(messages, message_type)
    return (
        VectorEncoder.fit(messages)
        if message_format.type == "vector"
        else SymbolEncoder.fit(messages, message_format)
    )


def encode_first_messages(messages: Cells, message_type: str) -> Float32Array:
    """Return dense features of the first `MAX_ORDER_TEST_ROWS` messages. `message_type` is resolved."""
    sample = messages[:MAX_ORDER_TEST_ROWS]
    features = fit_message_encoder(sample, message_type).compute_features(sample)
    return features.toarray() if sparse.issparse(features) else features  # type: ignore[no-any-return]
