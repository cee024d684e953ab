"""NumPy's `.npz`, with an array for each column. It is only read, and nothing in it is unpickled."""

import io
from collections.abc import Mapping
from math import prod
from typing import Any
from zipfile import BadZipFile
from zlib import error as DeflateError

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from groundling.data.formats import check_archive
from groundling.data.raw_table import RawTable
from groundling.data.read_options import ReadOptions
from groundling.data.rows import Column, RowLocation, RowSource
from groundling.data.schema import ColumnMapper
from groundling.errors import InputError

LENGTH_COLUMN = "message_length"


def _to_column(array: NDArray[Any]) -> Column:
    if array.dtype.kind in "US":
        return (np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array).tolist()
    column = pa.array(array.astype(np.float32 if array.dtype == np.float16 else array.dtype.type).ravel())
    for size in array.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _truncate_messages(messages: NDArray[Any], lengths: NDArray[Any], name: str) -> Column:
    if lengths.ndim > 1 or lengths.dtype.kind not in "iuf" or not (lengths >= 0).all():
        raise InputError(
            f"{name}: {LENGTH_COLUMN} must be a non-negative count for each row; correct or remove it"
        )
    lengths = lengths.round().clip(max=messages.shape[1]).astype(int)
    return [row[:length] for row, length in zip(messages.tolist(), lengths.tolist(), strict=True)]


def build_array_source(
    arrays: Mapping[str, NDArray[Any]], name: str, column_mapper: ColumnMapper
) -> RowSource:
    """Return a source with `arrays` as its columns. Symbolic messages are truncated to `message_length`."""
    key_by_job_name = dict(
        zip(column_mapper.map_names([*arrays], column_mapper.resolve_aliases(arrays)), arrays, strict=True)
    )
    schema = column_mapper.find_schema(key_by_job_name)
    row_counts = {key: len(array) for key, array in arrays.items() if array.ndim and prod(array.shape[1:])}
    schema_keys = [
        key_by_job_name[key]
        for key in (schema.columns if schema else key_by_job_name)
        if key_by_job_name.get(key) in row_counts
    ]
    row_count = row_counts[schema_keys[0]] if schema_keys else 0
    if mismatched_keys := [key for key in schema_keys if schema and row_counts[key] != row_count]:
        raise InputError(
            f"{name}: {schema_keys[0]!r} has {row_count:,} rows and {mismatched_keys[0]!r} has "
            f"{row_counts[mismatched_keys[0]]:,}; "
            "save each log in a separate file"
        )
    column_arrays = {
        key: arrays[key]
        for key in row_counts
        if row_counts[key] == row_count and arrays[key].dtype.kind in "biufUS"
    }
    try:
        columns = {key: _to_column(array) for key, array in column_arrays.items()}
    except UnicodeDecodeError:
        raise InputError(f"{name}: an array of bytes is not UTF-8 text; save it as strings") from None
    messages = column_arrays.get(key_by_job_name.get("message", ""))
    if (
        LENGTH_COLUMN in column_arrays
        and messages is not None
        and messages.ndim == 2
        and messages.dtype.kind in "iuU"
    ):
        columns[key_by_job_name["message"]] = _truncate_messages(messages, column_arrays[LENGTH_COLUMN], name)
    notes = [
        f"skipped {key!r}, which is not a column of {row_count:,} rows"
        for key in arrays
        if key not in column_arrays
    ]
    raw_table = RawTable(
        RowLocation(name, "row", 1), [*columns], range(1, row_count + 1), [*columns.values()], notes
    )
    return raw_table.to_source(column_mapper)


def read(data: bytes, name: str, column_mapper: ColumnMapper, options: ReadOptions) -> RowSource:
    try:
        check_archive(data, name)
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            arrays = {key: np.asarray(archive[key]) for key in archive.files}
    except InputError:
        raise
    except (BadZipFile, DeflateError, EOFError, ValueError, RuntimeError, OSError) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{name}: it holds a pickle, as arrays of dtype object do; save plain numbers or strings, "
                f"and pad messages to one length, with their lengths in {LENGTH_COLUMN}"
            ) from None
        raise InputError(f"{name}: this is not a whole .npz file; save it with numpy.savez") from None
    return build_array_source(arrays, name, column_mapper)
