"""Conversion of Arrow columns to NumPy arrays, without a Python object for each number."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from groundling.data.array_types import IntArray
from groundling.data.column_table import format_normalized_cell
from groundling.data.rows import Column


def is_list_type(data_type: Any) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text_type(data_type: Any) -> bool:
    return str(data_type) in ("string", "large_string", "string_view")


def to_numeric_array(array: Any, dtype: type[np.floating] = np.float32) -> NDArray[Any] | None:
    """Convert an Arrow array of numbers, or of equally long lists of numbers, with NaN for a null.

    Returns None for an array of any other type, or with ragged lists.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks() if array.num_chunks != 1 else array.chunk(0)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    data_type = array.type
    if is_list_type(data_type):
        lengths = pc.unique(pc.list_value_length(array).drop_null())
        items = to_numeric_array(array.flatten(), dtype)
        if items is None or len(lengths) != 1 or not len(items):
            return None
        items = items.reshape(len(array) - array.null_count, -1, *items.shape[1:])
        if not array.null_count:
            return items
        values = np.full((len(array), *items.shape[1:]), np.nan, dtype)
        values[array.is_valid().to_numpy(zero_copy_only=False)] = items
        return values
    type_predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    if not any(predicate(data_type) for predicate in type_predicates):
        return None
    return np.asarray(array.cast(pa.from_numpy_dtype(dtype), safe=False).to_numpy(zero_copy_only=False))


def factorize_column(column: Column) -> tuple[IntArray, list[str]]:
    """Return each cell's code (-1 for a blank), and the distinct texts in order of appearance."""
    code_by_text: dict[str, int] = {}

    def encode_cell(value: Any) -> int:
        text = format_normalized_cell(value)
        return code_by_text.setdefault(text, len(code_by_text)) if text.strip() else -1

    if isinstance(column, list) or pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        cells = column if isinstance(column, list) else column.to_pylist()
        return np.array([*map(encode_cell, cells)], np.int64), list(code_by_text)
    distinct = pc.unique(column)
    if pa.types.is_dictionary(column.type):
        column, distinct = column.cast(column.type.value_type), distinct.dictionary_decode()
    codes = np.array([*map(encode_cell, distinct.to_pylist())], np.int64)
    return codes[pc.index_in(column, distinct).to_numpy()], list(code_by_text)


def group_row_indices(codes: IntArray) -> list[IntArray]:
    """Return the indices of the rows that have each code, in ascending order."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
