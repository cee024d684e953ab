"""A Minari data set as a row for each episode, in any of its three storage formats."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from groundling.data.arrow_columns import factorize_column, is_text_type
from groundling.data.episodes.auxiliary_signals import AUXILIARY_COLUMN
from groundling.data.episodes.episode import MAX_CHANNELS, Episode, find_label_spans
from groundling.data.episodes.signal_columns import TimeSeriesBuilder
from groundling.data.lerobot.metadata import read_json, read_parquet_table
from groundling.data.rows import RowSource
from groundling.data.schema import Row
from groundling.errors import InputError, import_optional

GOAL_KEYS = ("goal", "task", "mission", "instruction")
OUTCOME_KEYS = ("rewards", "terminations", "truncations")

# An episode's index, its file, its columns as Arrow arrays, and its metadata.
StoredEpisode = tuple[int, Path, dict[str, Any], Mapping[str, Any]]


def _get_data_directory(directory: Path) -> Path:
    return directory if (directory / "metadata.json").is_file() else directory / "data"


def is_dataset(directory: Path) -> bool:
    return (_get_data_directory(directory) / "metadata.json").is_file()


def _is_jpeg(cell: Any) -> bool:
    return bool(cell.dtype == np.uint8 and cell.ndim == 1 and cell[:3].tobytes() == b"\xff\xd8\xff")


def _convert_hdf5_to_arrow(node: Any) -> Any:
    """Convert an HDF5 group or data set to the form of Minari's Arrow storage. Images give None."""
    if isinstance(node, Mapping):
        parts = {name.removeprefix("_index_"): _convert_hdf5_to_arrow(child) for name, child in node.items()}
        parts = {name: part for name, part in parts.items() if part is not None}
        length = min(map(len, parts.values()), default=0)
        return (
            pa.StructArray.from_arrays([part[:length] for part in parts.values()], list(parts))
            if parts
            else None
        )
    if not node.shape or not node.size:
        return None
    if import_optional("h5py", "minari").check_string_dtype(node.dtype):
        return pa.array(node.asstr()[()].reshape(len(node), -1)[:, 0])
    width = node.size // len(node)
    if node.dtype.kind not in "fiub" or width > MAX_CHANNELS or _is_jpeg(node[0]):
        return None
    values = pa.array(node[()].ravel())
    return values if node.ndim == 1 else pa.FixedSizeListArray.from_arrays(values, width)


def _read_hdf5_episodes(path: Path, convert_node: Callable[[Any], Any]) -> Iterator[StoredEpisode]:
    try:
        with import_optional("h5py", "minari").File(path, "r") as file:
            for name, group in file.items():
                columns = {
                    key: convert_node(group[key])
                    for key in ("observations", "actions", "infos", *OUTCOME_KEYS)
                    if key in group
                }
                yield int(name.removeprefix("episode_")), path, columns, dict(group.attrs)
    except OSError:
        raise InputError(f"{path}: this is not a complete HDF5 file; copy or download it again") from None


def _read_table(path: Path) -> Any:
    if path.suffix == ".parquet":
        return read_parquet_table(path)
    try:
        return pa.ipc.open_file(pa.BufferReader(path.read_bytes())).read_all()
    except pa.ArrowException:
        raise InputError(f"{path}: this is not a complete Arrow file; copy or download it again") from None


def _read_arrow_episodes(directory: Path, suffix: str) -> Iterator[StoredEpisode]:
    """Yield each episode, without the padding row at the end of its actions and outcomes."""
    for episode_directory in (path for path in directory.iterdir() if path.name.isdecimal()):
        if not (
            paths := sorted(
                episode_directory.glob(f"[!.]*.{suffix}"), key=lambda path: (len(path.name), path)
            )
        ):
            raise InputError(
                f"{episode_directory}, episode {episode_directory.name}: there is no .{suffix} file; "
                "download it again"
            )
        table = pa.concat_tables(map(_read_table, paths))
        columns = {name: table[name] for name in ("observations", "infos") if name in table.column_names}
        columns |= {name: table[name][:-1] for name in OUTCOME_KEYS if name in table.column_names}
        episode_metadata = (
            read_json(episode_directory / "metadata.json")
            if (episode_directory / "metadata.json").is_file()
            else {}
        )
        yield (
            int(episode_directory.name),
            episode_directory,
            columns | {"actions": table["actions"][:-1]},
            episode_metadata,
        )


def _split_struct_fields(column: Any) -> dict[str, Any]:
    if column is None or not pa.types.is_struct(column.type):
        return {} if column is None else {"": column}
    return dict(zip((part.name for part in column.type), column.flatten(), strict=True))


def _build_row(
    episode_index: int, path: Path, columns: dict[str, Any], episode_metadata: Mapping[str, Any]
) -> Row:
    episode = Episode(str(episode_index), location=str(path))
    observations = _split_struct_fields(columns.get("observations"))
    infos = _split_struct_fields(columns.get("infos"))
    text_columns = {name: cells for name, cells in (infos | observations).items() if is_text_type(cells.type)}
    goals = [episode_metadata.get(name) for name in GOAL_KEYS] + [
        text_columns[name][0].as_py() for name in GOAL_KEYS if name in text_columns
    ]
    steps, actions = (
        TimeSeriesBuilder(lambda index: f"{path}, episode {episode_index}, step {index}") for _ in range(2)
    )
    for name, cells in observations.items():
        steps.add_column(name, cells, include_text=name not in (*GOAL_KEYS, "subtask"))
    for name, cells in _split_struct_fields(columns.get("actions")).items():
        actions.add_column(name, cells, include_text=True, is_discrete=pa.types.is_integer(cells.type))
    episode = replace(episode, steps=steps.build_series(), actions=actions.build_series()).validate_and_trim()
    if (declared_length := episode_metadata.get("total_steps", len(episode))) != len(episode):
        raise episode.build_error(
            f"it has {len(episode):,} steps, and its metadata counts {declared_length:,}; download it again"
        )
    spans = []
    if "subtask" in text_columns:
        codes, texts = factorize_column(text_columns["subtask"])
        spans = [list(span) for span in find_label_spans(codes[: len(episode)], texts)]
    goal = next((goal for goal in goals if isinstance(goal, str)), None)
    outcomes = TimeSeriesBuilder(steps.locate_row)
    for name in OUTCOME_KEYS:
        if (cells := columns.get(name)) is not None and len(cells) == len(episode):
            outcomes.add_column(name, cells)
    auxiliary = {AUXILIARY_COLUMN: series} if (series := outcomes.build_series()) else {}
    return {"episode": episode_index, "goal": goal, **episode.series, **auxiliary, "spans": spans or None}


def _read_episodes[Result](
    directory: Path, convert_node: Callable[[Any], Any], build_result: Callable[..., Result]
) -> tuple[list[Result], dict[str, Any]]:
    """Return `build_result(*episode)` for each `StoredEpisode` in order, and the data set's metadata.

    `convert_node` is applied to each HDF5 node.
    """
    data_directory = _get_data_directory(directory)
    metadata = read_json(data_directory / "metadata.json")
    storage = metadata.get("data_format", "hdf5") if isinstance(metadata, dict) else None
    if storage not in ("hdf5", "arrow", "parquet"):
        raise InputError(
            f"{data_directory / 'metadata.json'}: its data_format is {storage!r}; use hdf5, arrow or parquet"
        )
    stored = (
        _read_hdf5_episodes(data_directory / "main_data.hdf5", convert_node)
        if storage == "hdf5"
        else _read_arrow_episodes(data_directory, storage)
    )
    episodes = {episode[0]: build_result(*episode) for episode in stored}
    declared_count = metadata.get("total_episodes", len(episodes))
    if len(episodes) < declared_count or not episodes:
        missing_index = min(set(range(len(episodes) + 1)) - episodes.keys())
        raise InputError(
            f"{data_directory}, episode {missing_index}: it is missing, "
            f"and metadata.json counts {declared_count:,} episodes; "
            "download the complete data set"
        )
    return [episodes[episode_index] for episode_index in sorted(episodes)], metadata


def _convert_to_cells(node: Any) -> Any:
    """Convert an HDF5 node or an Arrow column to one cell per step, or a dict of those. A JPEG is bytes."""
    if isinstance(node, pa.Array | pa.ChunkedArray):
        if pa.types.is_struct(node.type):
            return {name: _convert_to_cells(cells) for name, cells in _split_struct_fields(node).items()}
        return node.to_numpy(zero_copy_only=False)
    if isinstance(node, Mapping):
        return {name.removeprefix("_index_"): _convert_to_cells(child) for name, child in node.items()}
    if import_optional("h5py", "minari").check_string_dtype(node.dtype):
        return node.asstr()[()].reshape(len(node), -1)[:, 0]
    cells = node[()]
    return [cell.tobytes() for cell in cells] if cells.size and _is_jpeg(cells[0]) else cells


def _flatten_keys(cells: Any, name: str = "") -> dict[str, Any]:
    if not isinstance(cells, dict):
        return {name: cells}
    return {
        path: leaf
        for key, child in cells.items()
        for path, leaf in _flatten_keys(child, f"{name}.{key}".lstrip(".")).items()
    }


def read_raw_episodes(directory: Path) -> list[tuple[str, dict[str, Any], Any]]:
    """Return each episode's location, its observations (including images) by dotted name, and its actions."""

    def build_episode(
        episode_index: int, path: Path, columns: dict[str, Any], _: Any
    ) -> tuple[str, dict[str, Any], Any]:
        cells = {
            key: _convert_to_cells(column) if isinstance(column, pa.ChunkedArray) else column
            for key, column in columns.items()
        }
        return (
            f"{path}, episode {episode_index}",
            _flatten_keys(cells.get("observations", {})),
            cells.get("actions", ()),
        )

    if not is_dataset(directory):
        raise InputError(
            f"{directory}: there is no data/metadata.json; pass a Minari directory, or a file of steps"
        )
    return _read_episodes(
        directory, lambda node: {} if node.name.endswith("/infos") else _convert_to_cells(node), build_episode
    )[0]


def read(directory: Path) -> RowSource:
    rows, metadata = _read_episodes(directory, _convert_hdf5_to_arrow, _build_row)
    declared_episode_count = metadata.get("total_episodes", len(rows))
    step_count = sum(len(row.get("actions") or row.get("steps") or ()) for row in rows)
    counts = {
        "episodes": (declared_episode_count, len(rows)),
        "steps": (metadata.get("total_steps", step_count), step_count),
    }
    notes = [
        f"metadata.json counts {declared:,} {name}, and the files hold {actual:,}"
        for name, (declared, actual) in counts.items()
        if declared != actual
    ]
    return replace(RowSource.from_rows(rows, str(directory), "row"), notes=notes, directory=directory)
