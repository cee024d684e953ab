"""Detect the format of a message column, and whether integer attributes are categories or numbers.

Each decision uses the whole column, so that a few outliers do not change how the other rows are parsed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from groundling.data.array_types import Float32Array
from groundling.data.column_table import format_normalized_cell
from groundling.data.schema import truncate_repr
from groundling.errors import create_unknown_name_error
from groundling.translate.logs import Cells, is_outlier_count, to_numeric_array

type SituationType = str | Mapping[str, str]  # for all attributes, or by an attribute's or an array's name

MESSAGE_TYPES = ("auto", "characters", "tokens", "vector")
SITUATION_TYPES = ("auto", "categories", "numbers")
MAX_MESSAGE_LENGTH = 1024
MAX_SYMBOL_COUNT = 4096
MAX_FEW_LEVELS = 32  # up to this many distinct integers are symbols or categories
MIN_WIDE_ARRAY_SIZE = 16
MAX_WIDE_CATEGORY_RANGE = 12  # a grid of object types has a small range
MAX_ID_RANGE = 128  # integers with a wider range are measurements unless the messages show otherwise
MAX_UNTESTED_LEVELS = 12  # with this many levels or fewer, order is not tested
MIN_Z_SCORE = 3.5
MIN_Z_FRACTION = 0.65  # of the highest possible z-score, which is the square root of the number of levels
MAX_CODE_DIGITS = 8  # numeric ids use nearly all ten digits
MAX_PADDING_VALUES = 2  # this many distinct negative numbers may be sentinels, such as -1 and -100
_REAL_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_NUMBER_LIST = re.compile(rf"{_REAL_NUMBER}([\s,;]+{_REAL_NUMBER})*")
DECIMAL_COMMA_LIST = re.compile(r"-?\d+(,\d+)?(\s+-?\d+(,\d+)?)+")


class MessageFormat(NamedTuple):
    type: str  # characters, tokens or vector
    delimiter: str = ""  # separates symbols, as white space does

    def split_message(self, message: Any) -> Any:
        """Return the symbols of `message`. The symbols of a list are its items."""
        if isinstance(message, list | dict):
            return message if isinstance(message, list) else [message]
        text = message if isinstance(message, str) else format_normalized_cell(message)
        tokens = (text.replace(self.delimiter, " ") if self.delimiter else text).split()
        return "".join(tokens) if self.type == "characters" else tokens


def check_types(message_type: str, situation_type: SituationType = "auto") -> None:
    if message_type not in MESSAGE_TYPES:
        raise create_unknown_name_error("message_type", message_type, MESSAGE_TYPES)
    for value in situation_type.values() if isinstance(situation_type, Mapping) else [situation_type]:
        if value not in SITUATION_TYPES:
            raise create_unknown_name_error("situation_type", value, SITUATION_TYPES)


def _are_quantized(array: NDArray[Any]) -> bool:
    """Return whether the integers in `array` are measurements: signed, or with a bell-shaped histogram."""
    values, counts = np.unique(array, return_counts=True)
    if array[0].size > MAX_MESSAGE_LENGTH or (array[0].size > 1 and len(values) > MAX_SYMBOL_COUNT):
        return True
    if (values < 0).sum() > MAX_PADDING_VALUES:
        return True
    if len(values) <= MAX_FEW_LEVELS:
        return False
    histogram = np.histogram(values, 9, weights=counts)[0]
    peak = int(histogram.argmax())
    is_rising, is_falling = (
        np.diff(part) >= -0.02 * histogram[peak] for part in (histogram[: peak + 1], histogram[peak:][::-1])
    )
    is_concentrated = counts.max() > 0.2 * counts.sum()  # as when a sender prefers a few symbols
    return bool(
        is_rising.all()
        and is_falling.all()
        and histogram[peak] > 4 * histogram[[0, -1]].max()
        and not is_concentrated
    )


def _has_fraction(message: Any) -> bool:
    if isinstance(message, str):
        pattern = _NUMBER_LIST if "." in message else DECIMAL_COMMA_LIST if "," in message else None
        return bool(pattern and pattern.fullmatch(message.strip()))
    items = message if isinstance(message, list) else [message]
    return any(isinstance(item, float) and not item.is_integer() for item in items)


def _are_vectors(messages: Cells) -> bool:
    if (array := to_numeric_array(messages)) is None:
        return not is_outlier_count(sum(map(_has_fraction, messages)), len(messages))
    array = array.reshape(len(array), -1)
    fractional_count = int((array != array.round()).any(1).sum()) if array.dtype.kind == "f" else 0
    return not is_outlier_count(fractional_count, len(array)) or _are_quantized(array)


def _detect_delimiter(texts: Counter[str]) -> str:
    """Return the delimiter between the symbols of `texts`, or an empty string.

    A hyphen or an underscore can be part of an invented word, so it counts only between digits.
    """
    for delimiter in ",;|-_":
        pattern = re.compile(rf"\d+({delimiter}\d+)+" if delimiter in "-_" else rf".+[{delimiter}].+")
        if _are_separated(texts, [text for text in texts if pattern.fullmatch(text)], delimiter):
            return delimiter
    return ""


def _are_separated(texts: Counter[str], separated_texts: list[str], delimiter: str = " ") -> bool:
    """Return whether `separated_texts` are most of `texts`, or are several and have recurring tokens.

    Stray delimiters also split words into recurring syllables, but those do not occur as whole messages.
    """
    separated_count = sum(texts[text] for text in separated_texts)
    if separated_count > texts.total() / 2:
        return True
    if is_outlier_count(separated_count, texts.total()):
        return False
    tokens = {text: {*text.replace(delimiter, " ").split()} for text in texts}
    token_counts = Counter(token for text_tokens in tokens.values() for token in text_tokens)
    are_recurring = [token_counts[token] > 1 for text in separated_texts for token in tokens[text]]
    contain_message = [not texts.keys().isdisjoint(tokens[text]) for text in separated_texts]
    return bool(
        np.mean(are_recurring) > 0.5
        and (separated_count > texts.total() / 4 or np.mean(contain_message) > 0.5)
    )


def _are_symbol_ids(texts: Counter[str]) -> bool:
    """Return whether each text is one integer, such as 7 or 12, and not a digit code, such as 012."""
    length_counts = Counter[int]()
    for text, count in texts.items():
        if re.fullmatch(r"0|-?[1-9][0-9]*", text):
            length_counts[len(text)] += count
    total = texts.total()
    return is_outlier_count(total - length_counts.total(), total) and not is_outlier_count(
        length_counts.total() - max(length_counts.values()), total
    )


def _are_digit_codes(messages: Cells) -> bool:
    """Return whether integer `messages` have one length and few digits, as codes from a CSV file do."""
    array = to_numeric_array(messages)
    if array is None or array.ndim > 1 or array.dtype.kind not in "iu" or array.min() < 0:
        return False
    codes = [*map(str, np.unique(array).tolist())]
    length, count = Counter(map(len, codes)).most_common(1)[0]
    digits = {digit for code in codes if len(code) == length for digit in code}
    return is_outlier_count(len(codes) - count, len(codes)) and len(digits) <= min(MAX_CODE_DIGITS, count / 2)


def detect_message_format(messages: Cells, message_type: str = "auto") -> MessageFormat:
    """Detect the column's format. Unless `message_type` is `auto`, only the delimiter is detected."""
    check_types(message_type)
    if message_type == "characters" or (message_type == "auto" and _are_digit_codes(messages)):
        return MessageFormat("characters")
    if message_type == "vector" or (message_type == "auto" and _are_vectors(messages)):
        return MessageFormat("vector")
    cells = messages if isinstance(messages, list) else ()
    texts = Counter(message.strip() for message in cells if isinstance(message, str))
    if texts.total() <= len(messages) / 2:
        return MessageFormat("tokens", ",")  # for a later message that is typed as text
    delimiter = _detect_delimiter(texts)
    are_tokens = (
        message_type == "tokens"
        or delimiter
        or _are_separated(texts, [text for text in texts if len(text.split()) > 1])
        or _are_symbol_ids(texts)
    )
    return MessageFormat("tokens" if are_tokens else "characters", delimiter)


def group_attributes(names: Iterable[str]) -> dict[str, list[str]]:
    """Group attribute `names` by their array: `x[0]` and `x[1]` are in the group `x`."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(\[\d+\])+$", "", name)].append(name)
    return groups


def _are_integers(values: NDArray[Any]) -> bool:
    fractions = values[values != values.round()]
    return is_outlier_count(len(fractions), len(values)) and 2 * len({*fractions}) < len(np.unique(values))


def _compute_z_score(terms: NDArray[Any]) -> float:
    """Return the z-score of the sum of `terms`, which have mean 0 under the null hypothesis."""
    return float(terms.sum() / (np.sqrt(terms @ terms) + 1e-6))


def _compare_messages(values: NDArray[Any], message_features: Float32Array) -> tuple[float, float]:
    """Return z-scores of the message similarity in rows with equal `values`, and with adjacent ones."""
    rows = np.flatnonzero(~np.isnan(values[: len(message_features)]))
    if not len(rows):
        return 0, 0
    _, levels, counts = np.unique(values[rows], return_inverse=True, return_counts=True)
    membership = sparse.csr_array((counts[levels] ** -0.5, (levels, range(len(rows)))), dtype="f")
    features = message_features[rows] - message_features[rows].mean(0)
    sums = membership @ features
    equal_terms = np.vecdot(sums, sums) - np.bincount(levels, np.vecdot(features, features)) / counts
    return _compute_z_score(equal_terms[counts > 1]), _compute_z_score(np.vecdot(sums[1:], sums[:-1]))


def _is_measurement(
    values: NDArray[Any],
    message_features: Float32Array | None,
    max_untested_levels: int,
    default: bool = False,
) -> bool:
    """Return whether an integer attribute is a measurement, or `default` if the test is inconclusive.

    `values` is NaN where a row lacks the attribute. Ids and coordinates can have the same values, but only
    adjacent coordinates have similar messages.
    """
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    has_wide_range = bool(np.ptp(levels) > MAX_ID_RANGE)
    is_sparse = len(levels) > MAX_FEW_LEVELS or bool((counts == 1).sum() > counts.sum() / 2)
    if len(levels) <= max_untested_levels:
        return has_wide_range and is_sparse
    if (levels < 0).sum() > MAX_PADDING_VALUES:
        return True
    equal_z, adjacent_z = (0, 0) if message_features is None else _compare_messages(values, message_features)
    threshold = min(MIN_Z_SCORE, MIN_Z_FRACTION * len(levels) ** 0.5)
    is_id = equal_z > threshold and adjacent_z < threshold / 2
    return bool(adjacent_z > threshold or ((default or (has_wide_range and is_sparse)) and not is_id))


def detect_numeric_attributes(
    columns: Mapping[str, NDArray[Any]], message_features: Float32Array | None, is_for_learning: bool
) -> set[str]:
    """Return the names of the `columns` that are measurements.

    `message_features` encode the messages of the first rows. With `is_for_learning`, attributes with few
    levels stay categories, because the speaker model also receives their numeric values.
    """
    max_untested_levels = MAX_FEW_LEVELS if is_for_learning else MAX_UNTESTED_LEVELS
    numeric_names = set[str]()
    for names in group_attributes(columns).values():
        present_values = {name: columns[name][~np.isnan(columns[name])] for name in names}
        real_names = {name for name in names if not _are_integers(present_values[name])}
        if len(names) >= MIN_WIDE_ARRAY_SIZE:  # an image or an embedding, whose elements are of one type
            value_range = max(map(np.max, present_values.values())) - min(
                map(np.min, present_values.values())
            )
            if real_names or value_range > MAX_WIDE_CATEGORY_RANGE:
                numeric_names.update(names)
            continue
        integer_names = {*names} - real_names
        is_measurement = partial(
            _is_measurement, message_features=message_features, max_untested_levels=max_untested_levels
        )
        numeric_names |= real_names
        # The messages may mention one coordinate and ignore another.
        if any(is_measurement(columns[name]) for name in integer_names):
            numeric_names.update(
                name for name in integer_names if is_measurement(columns[name], default=True)
            )
    return numeric_names


def describe_types(message_type: str, situation_types: Mapping[str, str]) -> str:
    """Return a note that gives the message and attribute types, and the options that set them."""
    parts = [f"Messages are read as {'vectors' if message_type == 'vector' else message_type}."]
    for situation_type in SITUATION_TYPES[1:]:
        if names := [name for name, value in situation_types.items() if value == situation_type]:
            parts.append(f"Attributes read as {situation_type}: {truncate_repr(names)}.")
    return " ".join([*parts, "--message-type and --situation-type change that."])
