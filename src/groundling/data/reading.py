"""Reading rows from files, standard input, data frames and any iterable of dicts."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import lru_cache
from operator import is_
from os import PathLike
from pathlib import Path
from typing import Any

from groundling.data.cell_values import pack_cells
from groundling.data.corrections import accept_correction, accept_corrections
from groundling.data.formats import check_size, decompress_gzip, get_reader_module, get_suffix, is_compressed
from groundling.data.raw_table import RawTable
from groundling.data.read_options import ReadOptions
from groundling.data.rows import RowLocation, Rows, RowSource
from groundling.data.schema import ColumnMapper, Row, normalize_column_name, truncate_repr
from groundling.errors import InputError

# Any iterable of dicts, or a data frame of pandas, Polars or Arrow.
Data = Iterable[Mapping[str, Any]] | Any


def read(
    *paths: str | PathLike[str],
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    job: str | None = None,
) -> Rows:
    """Read rows from files or data set directories.

    Args:
        *paths: JSON Lines, JSON, CSV, TSV, Parquet, `.xlsx`, `.xlsm`, `.npz` or EGG files, each optionally
            compressed as `.gz`. `-` is standard input. A LeRobot or Minari directory gives a row for each
            episode.
        columns: The name that each of a job's columns has in the files, as in `{"text": "instruction"}`.
        encoding: The encoding of text files.
        decimal: `"."` or `","`: the decimal mark of number columns that are valid under both. By default
            it is inferred from the table, and a column that remains ambiguous is an error.
        job: A job's name, such as `"follow"`, whose columns each file must have. For `"match"`, a LeRobot
            directory gives its tasks, each as its own label.

    Returns:
        A sequence with a dict for each row, in the order of `paths`. Its `notes` list what was skipped.

    Raises:
        InputError: If a file is unreadable, malformed or empty, or lacks a required column.
    """
    column_mapper = ColumnMapper(
        job, {job_name: (user_name,) for job_name, user_name in (columns or {}).items()}
    )
    rows = Rows(read_source(Path(path), column_mapper, ReadOptions(encoding, decimal)) for path in paths)
    check_aliases_used(column_mapper.aliases, rows.sources)
    return rows


def check_aliases_used(aliases: Mapping[str, Sequence[str]], sources: Sequence[RowSource]) -> None:
    """Raise `InputError` for an alias that names no column of any of `sources`."""
    for job_name, candidates in aliases.items():
        used = {
            normalize_column_name(source.aliases[job_name])
            for source in sources
            if job_name in source.aliases and job_name in source.columns
        }
        unused = [name for name in candidates if name and normalize_column_name(name) not in used]
        if unused and sources:
            available_names = truncate_repr(
                [name for source in sources for name in source.with_original_names().columns]
            )
            raise InputError(
                f"{sources[0].name}: there is no column {unused[0]!r} to use as {job_name}; "
                f"choose from {available_names}"
            )


def read_source(path: Path, column_mapper: ColumnMapper, options: ReadOptions) -> RowSource:
    """Read one file or data set directory. A file with no extension is detected as JSON or CSV."""
    if path.is_dir():
        return _read_directory(path, column_mapper.job)
    name = "standard input" if str(path) == "-" else str(path)
    try:
        check_size(0 if str(path) == "-" else path.stat().st_size, name)
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{name}: {(error.strerror or 'unreadable').lower()}; pass the path of one local file"
        ) from None
    data = decompress_gzip(data, name) if is_compressed(path) else data
    if not get_suffix(path):
        is_json = data[:1024].decode(options.encoding, "ignore").lstrip("\ufeff \t\r\n")[:1] in ("{", "[")
        path = Path("rows.jsonl" if is_json else "rows.csv")
    source: RowSource | None = (
        get_reader_module(path, data).read(data, name, column_mapper, options) if data.strip() else None
    )
    if source is None or not len(source):
        raise InputError(f"{name}: the file has no rows; pass a file with at least one")
    return source


def _read_directory(directory: Path, job: str | None) -> RowSource:
    from groundling.data import lerobot
    from groundling.data.episodes import minari

    if job == "translate":
        raise InputError(
            f"{directory}: this is a directory; pass one file, such as an epoch's interaction_gpu0"
        )
    if job == "match" and lerobot.is_dataset(directory):
        return lerobot.read_tasks(directory)
    for reader_module in (lerobot, minari):
        if reader_module.is_dataset(directory):
            source: RowSource = reader_module.read(directory)
            return source
    raise InputError(
        f"{directory}: this directory has neither LeRobot's meta/info.json nor Minari's data/metadata.json; "
        "pass a data set's root directory, or the path of one local file"
    )


def _convert_data_frame(frame: Any, column_mapper: ColumnMapper) -> RowSource:
    import pyarrow as pa

    if hasattr(frame, "items"):
        names = list(frame.columns)
        state_names = column_mapper.find_state_columns(names)
        columns = [
            pa.chunked_array([pa.array(column)])
            if column.dtype.kind in "fiub"
            else pack_cells(column.astype(object).where(column.notna(), None).tolist(), name in state_names)
            for name, column in frame.items()
        ]
    else:
        table = frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
        names, columns = table.column_names, table.columns
    return RawTable(
        RowLocation("the data frame", "row", 1), names, range(1, len(frame) + 1), columns
    ).to_source(column_mapper)


def to_rows(data: Data, job: str) -> Rows:
    """Convert `data` to `Rows`, check its columns for `job`, and accept the user's corrections."""
    data = ensure_reiterable(data, job) if isinstance(data, Sized) else data
    if not isinstance(data, Rows):
        source = RowSource.from_rows([row for row, _ in stream_rows(data, job)])
        source.has_checked_corrections = True  # by `stream_rows`
        return Rows([source])
    if job == "match":
        data = Rows(
            _read_directory(source.directory, job) if source.directory else source for source in data.sources
        )
    for source in data.sources:
        if ColumnMapper(job).find_schema(source.columns) is None:
            ColumnMapper(job).check_names(source.columns, source.name)
    sources = [accept_corrections(source, job) for source in data.sources]
    return data if all(map(is_, sources, data.sources, strict=True)) else Rows(sources)


def ensure_reiterable(data: Data, job: str) -> Data:
    """Return `data` in a form that can be streamed more than once."""
    if hasattr(data, "columns") and hasattr(data, "shape"):
        return Rows([_convert_data_frame(data, ColumnMapper(job))])
    return data if isinstance(data, Sized) else list(data)


def stream_rows(data: Data, job: str) -> Iterator[tuple[Row, RowLocation]]:
    """Yield each row, with its columns mapped to the names that `job` uses, and its location."""
    is_iterable_or_frame = hasattr(data, "__iter__") or hasattr(data, "columns")
    if isinstance(data, str | PathLike | Mapping) or not is_iterable_or_frame:
        remedy = "pass groundling.read(path)" if isinstance(data, str | PathLike) else "pass a list of dicts"
        raise InputError(f"expected rows, but got {truncate_repr(data, 40)}; {remedy}")
    data = ensure_reiterable(data, job) if isinstance(data, Sized) else data
    if isinstance(data, Rows):
        yield from to_rows(data, job).stream_rows()
        return
    for row_number, row in enumerate(data, 1):
        location = RowLocation("", "row", row_number)
        if not isinstance(row, Mapping):
            raise InputError(f"{location}: {truncate_repr(row, 40)} is not a row; pass a dict for each row")
        try:
            names = _map_and_check_names(tuple(row), job)
        except InputError as error:
            raise InputError(f"{location}{error}") from None
        yield accept_correction(dict(zip(names, row.values(), strict=True)), job), location


@lru_cache(maxsize=256)
def _map_and_check_names(names: tuple[Any, ...], job: str) -> list[Any]:
    mapped_names = ColumnMapper(job).map_names(names, {})
    ColumnMapper(job).check_names(mapped_names, "")
    return mapped_names
