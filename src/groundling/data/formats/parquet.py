"""Parquet. A column that has to be stored as JSON text is marked as such in its metadata."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from groundling.data.arrow_columns import is_text_type
from groundling.data.cell_values import JsonText, clear_nan, looks_like_json
from groundling.data.column_table import ColumnTable, format_normalized_cell
from groundling.data.episodes.episode import TimeSeries
from groundling.data.formats import check_size
from groundling.data.json_encoding import format_json
from groundling.data.output import Output, SourceOutput
from groundling.data.raw_table import RawTable
from groundling.data.read_options import DecimalHints, ReadOptions
from groundling.data.rows import Column, RowLocation, RowSource, StoredTable, iterate_values
from groundling.data.schema import ColumnMapper
from groundling.errors import InputError

_JSON_METADATA = {b"groundling": b"json"}
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_CODECS = {"UNCOMPRESSED": "none", "LZ4_RAW": "lz4"}  # where the writer's name differs from the reader's


@dataclass(frozen=True)
class ParquetLayout:
    schema: Any
    compression: str


def _is_json_field(field: Any) -> bool:
    return _JSON_METADATA.items() <= (field.metadata or {}).items()


def _replace_view_type(field: Any) -> Any:
    """Most of Arrow's kernels do not take view types, so such a column is held in a large type."""
    large_types = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    return field.with_type(large_types.get(str(field.type), field.type))


def read(data: bytes, name: str, column_mapper: ColumnMapper, options: ReadOptions) -> RowSource:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = [*map(file.metadata.row_group, range(file.num_row_groups))]
        check_size(sum(group.total_byte_size for group in groups), name)
        table = file.read()
        table.validate(full=True)
        schema = table.schema
        table = table.cast(pa.schema(map(_replace_view_type, schema)))
        codec = groups[0].column(0).compression if groups and groups[0].num_columns else "SNAPPY"
    except pa.ArrowException, OSError, UnicodeError:
        raise InputError(f"{name}: this is not a complete Parquet file; copy or export it again") from None
    json_names = [field.name for field in table.schema if _is_json_field(field)]
    raw_table = RawTable(
        RowLocation(name, "row", 1),
        table.column_names,
        range(1, len(table) + 1),
        table.columns,
        (),
        json_names,
    )
    raw_table.decimal_hints = DecimalHints(options.decimal, None, lambda: table.columns)
    raw_table.layout = ParquetLayout(schema, _CODECS.get(codec, codec))
    return raw_table.to_source(column_mapper)


def _build_matrix_array(cells: list[Any]) -> Any:
    """Return `cells` as lists of vectors, or None unless all are matrices of one dtype and width."""
    if not (cells and isinstance(cells[0], TimeSeries | np.ndarray)):
        return None
    arrays = [cell.numbers if isinstance(cell, TimeSeries) and not cell.symbols else cell for cell in cells]
    if not all(isinstance(array, np.ndarray) and array.ndim == 2 and array.size for array in arrays):
        return None
    if len({(array.shape[1], array.dtype) for array in arrays}) != 1 or arrays[0].dtype.kind not in "fiu":
        return None
    vectors = pa.FixedSizeListArray.from_arrays(np.concatenate(arrays, axis=None), arrays[0].shape[1])
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), vectors)


def _infer_array(cells: Column) -> Any:
    """Return `cells` as an Arrow array of any type that holds them exactly, or None."""
    if not isinstance(cells, list):
        return cells
    if (matrices := _build_matrix_array(cells)) is not None:
        return matrices
    cell_types = set(map(type, cells))
    is_integer = cell_types <= {int, type(None)}
    for data_type in (None, pa.uint64(), pa.decimal256(76)) if is_integer else (None,):
        with suppress(*_CONVERSION_ERRORS):
            array = pa.array(cells, data_type)
            if pa.types.is_timestamp(array.type) and any(getattr(cell, "nanosecond", 0) for cell in cells):
                array = pa.array(cells, pa.timestamp("ns", array.type.tz))
            is_uniform = len(cell_types - {type(None)}) == 1 and cell_types <= {
                str,
                int,
                float,
                bool,
                type(None),
            }
            if is_uniform or ("struct<>" not in str(array.type) and array.to_pylist() == cells):
                return array
    return None


def _convert_array(cells: list[Any], data_type: Any) -> Any:
    """Return `cells` as an array of `data_type`, or None if that would change a value.

    Text is converted to the number or date that prints as that text, and a number to its text.
    """
    if pa.types.is_dictionary(data_type):
        values = _convert_array(cells, data_type.value_type)
        with suppress(*_CONVERSION_ERRORS):
            return values and values.cast(data_type)
        return None
    with suppress(*_CONVERSION_ERRORS):
        array = pa.array(cells, data_type)
        if [*iterate_values(array)] == cells or pa.types.is_floating(data_type):
            return array
    with suppress(*_CONVERSION_ERRORS):
        texts = [None if cell is None else format_normalized_cell(cell) for cell in cells]
        array = pa.array(texts, pa.string()).cast(data_type)
        printed = zip(texts, iterate_values(array), array.cast(pa.string()).to_pylist(), strict=True)
        if not any(isinstance(cell, list | dict) for cell in cells) and all(
            text in (None, cast_text, format_normalized_cell(value), format_json(value).strip('"'))
            for text, value, cast_text in printed
        ):
            return array
    return None


def _encode_json_array(cells: list[Any], data_type: Any) -> Any:
    texts = (cell if cell is None or isinstance(cell, JsonText) else format_json(cell) for cell in cells)
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.string()).cast(
        data_type
    )


def _build_column(name: str, cells: Column, is_state: bool) -> tuple[Any, Any]:
    """Return the field and the array of a column whose type no input file specifies."""
    cells = clear_nan(cells) if isinstance(cells, list) else cells
    if is_state or (array := _infer_array(cells)) is None:
        array = _encode_json_array([*iterate_values(cells)], pa.string())
        return pa.field(name, pa.string(), metadata=_JSON_METADATA), array
    return pa.field(name, array.type), array


def _convert_cells(cells: list[Any], field: Any, is_json: bool, is_state: bool) -> Any:
    """Return `cells` as an array of the type of `field`, or None if they would not read back the same."""
    cells = clear_nan(cells)
    if is_json:
        return _encode_json_array(cells, field.type)
    if is_state and not all(
        cell is None
        or (
            isinstance(cell, str) == is_text_type(field.type)
            and not looks_like_json(cell)
            and not str(cell).isspace()
        )
        for cell in cells
    ):
        return None
    return _convert_array(cells, field.type)


def _reset_pandas_types(metadata: dict[bytes, bytes], names: Sequence[str]) -> dict[bytes, bytes]:
    """Return `metadata` without the pandas data types of the columns `names`, whose types have changed."""
    with suppress(LookupError, TypeError, ValueError):
        pandas_metadata = json.loads(metadata[b"pandas"])
        for column in (column for column in pandas_metadata["columns"] if column["field_name"] in names):
            column.update(pandas_type="object", numpy_type="object", metadata=None)
        return metadata | {b"pandas": json.dumps(pandas_metadata).encode()} if names else metadata
    return metadata


def _edit_table(part: SourceOutput, stored: StoredTable, output: Output, path: Path) -> Any:
    """Return the stored table, with the cells that changed replaced and the new columns appended."""
    schema = stored.layout.schema
    new_columns = part.get_new_columns(stored)
    fields = [*schema]
    arrays = [*stored.columns]
    retyped_names = []
    state_names = ColumnMapper(output.column_mapper.job).find_state_columns([*stored.indices, *new_columns])
    for name, changes in part.find_changed_cells(stored).items():
        index = stored.indices[name]
        is_state = name in state_names
        field = _replace_view_type(fields[index])
        old_array = arrays[index]
        new_array = _convert_cells([*changes.values()], field, name in stored.json_names, is_state)
        if new_array is None:
            fields[index], arrays[index] = _build_column(field.name, part.columns[name], is_state)
            retyped_names.append(field.name)
            if any(cell is not None for cell in stored.read_column(name)):
                output.report_loss(
                    f"{path}: the predictions do not fit the type {field.type} of column {field.name!r}, "
                    f"which will be {'JSON text' if _is_json_field(fields[index]) else fields[index].type}"
                )
            continue
        positions = np.arange(len(old_array))
        positions[[*changes]] = np.arange(len(old_array), len(old_array) + len(new_array))
        arrays[index] = pa.chunked_array([*old_array.chunks, new_array], field.type).take(positions)
        fields[index] = fields[index].with_nullable(field.nullable or bool(new_array.null_count))
    for name, cells in new_columns.items():
        field, array = _build_column(part.get_file_column_name(name), cells, name in state_names)
        fields.append(field)
        arrays.append(array)
    metadata = _reset_pandas_types(schema.metadata or {}, retyped_names)
    if (mask := part.get_row_mask()) is not None:
        arrays = [array.filter(pa.array(mask)) for array in arrays]
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields, metadata or None))


def _build_table(output: Output, path: Path) -> Any:
    """Return a new table. A column that came from a Parquet file keeps its type if all its cells fit that."""
    table = ColumnTable.from_rows(output.get_rows(path), output.column_mapper)
    layouts = output.get_layouts(ParquetLayout)
    table.encode_states()
    input_fields = {field.name: field for layout in reversed(layouts) for field in layout.schema}
    fields = []
    arrays = []
    for name, cells in table.columns.items():
        field = input_fields.get(name)
        array = None
        is_state = name in table.state_columns
        if field is not None and not is_state and isinstance(cells, list):
            array = _convert_cells(cells, field, _is_json_field(field), False)
            field = field.with_nullable(True)
        if array is None:
            field, array = _build_column(str(name), cells, is_state)
        fields.append(field)
        arrays.append(array)
    metadata = {
        key: value for layout in reversed(layouts) for key, value in (layout.schema.metadata or {}).items()
    }
    metadata.pop(b"pandas", None)  # it describes one file's rows and columns
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields, metadata or None))


def _edit_tables(output: Output, path: Path) -> list[Any]:
    """Return the edited table of each part, or an empty list unless every part has a Parquet template."""
    templates = [(part, part.get_stored_table(ParquetLayout)) for part in output.parts]
    if not all(stored for _, stored in templates):
        return []
    return [_edit_table(part, stored, output, path) for part, stored in templates if stored]


def _concatenate_tables(tables: Sequence[Any]) -> Any:
    """Return `tables` as one table, or None if their column types are incompatible."""
    if len(tables) == 1:
        return tables[0]
    typed_fields = [field for table in tables for field in table.schema if field.type != pa.null()]
    encodings = {(field.name, _is_json_field(field)) for field in typed_fields}
    if len(encodings) == len({field.name for field in typed_fields}):
        with suppress(pa.ArrowException):
            return pa.concat_tables(tables, promote_options="default")
    return None


def write(output: Output, file: BinaryIO, path: Path) -> None:
    if not (edited_tables := _edit_tables(output, path)):
        table = _build_table(output, path)
    elif (table := _concatenate_tables(edited_tables)) is None:
        # Editing has consumed each part's rows, so the new table is built from the cached columns.
        parts = [
            replace(part, source=part.source.with_columns(part.columns), rows=None) for part in output.parts
        ]
        table = _build_table(replace(output, parts=parts), path)
    compression = next((layout.compression for layout in output.get_layouts(ParquetLayout)), "snappy")
    # Floats seldom repeat, and attempting dictionary encoding on them doubles the write time.
    dictionary_columns = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    pq.write_table(table, file, use_dictionary=dictionary_columns, compression=compression)
