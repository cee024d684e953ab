"""Lossless conversion of Arrow arrays to Python values."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

_NUMBER_TYPES = (pa.float32(), pa.float64(), pa.int32(), pa.int64())


def _map_leaf_types(data_type: Any, convert: Callable[[Any], Any]) -> Any:
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(_map_leaf_types(field.type, convert)) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(
            *(_map_leaf_types(leaf_type, convert) for leaf_type in (data_type.key_type, data_type.item_type))
        )
    if hasattr(data_type, "value_field"):
        return pa.large_list(_map_leaf_types(data_type.value_type, convert))
    return convert(data_type)


def convert_to_python(block: Any) -> list[Any]:
    """Return the values of an Arrow array. Times that Python's types cannot hold exactly become text."""
    data_type = block.type
    if getattr(data_type, "list_size", 0) and data_type.value_type in _NUMBER_TYPES and not block.null_count:
        block = block.combine_chunks() if hasattr(block, "chunks") else block
        if not (numbers := block.flatten()).null_count:  # NumPy is twenty times as fast
            return list(numbers.to_numpy().reshape(len(block), -1).tolist())
    # Passing maps_as_pydicts makes to_pylist eight times as slow.
    options = {"maps_as_pydicts": "strict"} if "map<" in str(data_type) else {}
    try:
        if "time64[ns]" in str(data_type):  # which to_pylist truncates silently, and this cast does not
            block = block.cast(
                _map_leaf_types(
                    data_type,
                    lambda leaf_type: pa.time64("us") if leaf_type == pa.time64("ns") else leaf_type,
                )
            )
        return list(block.to_pylist(**options))
    except KeyError:  # a map with a repeated key
        return list(block.to_pylist())
    except ValueError, OverflowError:
        text_type = _map_leaf_types(
            data_type, lambda leaf_type: pa.string() if pa.types.is_temporal(leaf_type) else leaf_type
        )
        return list(block.cast(text_type).to_pylist(**options))
