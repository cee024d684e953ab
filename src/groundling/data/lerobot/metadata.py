"""The metadata of a LeRobot data set, in `meta/`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from groundling.data.rows import RowSource
from groundling.data.schema import Row
from groundling.errors import InputError

INFO_PATH = "meta/info.json"
SUBTASKS_PATH = "meta/subtasks.parquet"
# In a labelled copy: each span, its confidence, and whether it was predicted.
RECORD_PATH = "meta/groundling_spans.jsonl"
RECORD_FIELD = "groundling_spans"  # of a v2 copy's meta/episodes: the same as JSON, which conversion keeps
# Identifies the column of a v2 copy that holds each frame's text, which conversion to v3 also keeps.
TEXT_DESCRIPTION = "The sub-task's text, written by Groundling"
SUPPORTED_VERSIONS = ("v2.0", "v2.1", "v3.0")


def is_dataset(directory: Path) -> bool:
    return (directory / INFO_PATH).is_file()


def open_parquet(path: Path) -> Any:
    try:
        return pq.ParquetFile(path)
    except pa.ArrowException, OSError:
        raise InputError(f"{path}: this is not a complete Parquet file; copy or download it again") from None


def read_parquet_table(path: Path, excluded_prefixes: Sequence[str] = ()) -> Any:
    """Read `path`, without the columns whose names start with any of `excluded_prefixes`."""
    with open_parquet(path) as file:
        try:
            return file.read(
                [name for name in file.schema_arrow.names if not name.startswith(tuple(excluded_prefixes))]
            )
        except pa.ArrowException, OSError:
            raise InputError(f"{path}: this Parquet file is damaged; copy or download it again") from None


def read_json(path: Path, lines: bool = False) -> Any:
    try:
        text = path.read_text("utf-8-sig")
        return [json.loads(line) for line in text.split("\n") if line.strip()] if lines else json.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: this is not valid JSON ({error}); correct it, or copy it again") from None


def read_metadata_rows(
    directory: Path, name: str, excluded_prefixes: Sequence[str] = ("stats/", "videos/")
) -> list[Row]:
    """Read the table `name` of `meta/`, from Parquet (v3) or JSON Lines (v2). A missing table has no rows."""
    paths = sorted(directory.glob(f"meta/{name}/*/*.parquet")) or sorted(
        directory.glob(f"meta/{name}.parquet")
    )
    if paths:
        return [row for path in paths for row in read_parquet_table(path, excluded_prefixes).to_pylist()]
    jsonl_path = directory / f"meta/{name}.jsonl"
    return read_json(jsonl_path, lines=True) if jsonl_path.is_file() else []


def read_task_texts(directory: Path, name: str) -> dict[int, str]:
    """Return the texts by index, where `name` is `task` or `subtask`.

    The text may be a pandas index, whose column has no fixed name.
    """
    texts = {}
    for position, row in enumerate(read_metadata_rows(directory, f"{name}s")):
        candidates = [row.get(name), *row.values()]
        if (text := next((cell for cell in candidates if isinstance(cell, str)), None)) is not None:
            texts[row.get(f"{name}_index", position)] = text
    return texts


def read_tasks(directory: Path) -> RowSource:
    """Return a row for each task, with its text as both `text` and `label`. Only `meta/` is read."""
    tasks = [text for text in DatasetMetadata.from_directory(directory).tasks.values() if text.strip()]
    if not tasks:
        raise InputError(f"{directory / 'meta'}: it lists no task; restore tasks.parquet or tasks.jsonl")
    return RowSource.from_rows([{"text": text, "label": text} for text in tasks], str(directory), "task")


def format_episode_path(
    info: dict[str, Any], episode_index: int, row: Row, camera: str | None = None
) -> Path:
    """Return the relative path of an episode's data file, or of its video from `camera`.

    `info` is the content of `INFO_PATH`, which has the path templates, and `row` is the episode's row of
    meta/episodes.
    """
    if camera is None:
        template, prefix, fields = info["data_path"], "data", {}
    else:
        template, prefix, fields = info["video_path"], f"videos/{camera}", {"video_key": camera}
    return Path(
        template.format(
            episode_index=episode_index,
            episode_chunk=episode_index // info.get("chunks_size", 1000),
            chunk_index=row.get(f"{prefix}/chunk_index"),
            file_index=row.get(f"{prefix}/file_index"),
            **fields,
        )
    )


def _read_record(directory: Path, episodes: dict[int, Row]) -> dict[int, list[Row]]:
    """Return a labelled copy's spans by episode, from `RECORD_PATH` or, after conversion, `episodes`."""
    if not (directory / RECORD_PATH).is_file():
        return {
            index: json.loads(row[RECORD_FIELD]) for index, row in episodes.items() if row.get(RECORD_FIELD)
        }
    record: dict[int, list[Row]] = {}
    for row in read_json(directory / RECORD_PATH, lines=True):
        record.setdefault(int(row["episode"]), []).append(row)
    return record


@dataclass(frozen=True)
class DatasetMetadata:
    directory: Path
    info: dict[str, Any]
    episodes: dict[int, Row]
    tasks: dict[int, str]
    subtasks: dict[int, str]
    recorded_spans: dict[int, list[Row]]

    @staticmethod
    def from_directory(directory: Path) -> DatasetMetadata:
        info = read_json(directory / INFO_PATH)
        version = info.get("codebase_version") if isinstance(info, dict) else None
        if version not in SUPPORTED_VERSIONS:
            raise InputError(
                f"{directory / INFO_PATH}: its codebase_version is {version!r}; "
                f"convert it to one of {', '.join(SUPPORTED_VERSIONS)}"
            )
        if (fps := info.get("fps")) is not None and not (isinstance(fps, int | float) and 0 < fps <= 1e9):
            raise InputError(
                f"{directory / INFO_PATH}: fps must be a positive number, got {fps!r}; correct it"
            )
        try:
            episodes = {int(row["episode_index"]): row for row in read_metadata_rows(directory, "episodes")}
            record = _read_record(directory, episodes if version == "v3.0" else {})
            return DatasetMetadata(
                directory,
                info,
                episodes,
                read_task_texts(directory, "task"),
                read_task_texts(directory, "subtask"),
                record,
            )
        except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
            raise InputError(
                f"{directory / 'meta'}: a table is not in LeRobot's format ({error!r}); restore it"
            ) from None

    @property
    def shards(self) -> list[Path]:
        return sorted(
            path for path in self.directory.glob("data/**/*.parquet") if not path.name.startswith(".")
        )

    @property
    def text_column(self) -> str | None:
        """The column of sub-task texts that a labelled copy has, if any."""
        features = self.info.get("features", {})
        return next(
            (name for name in features if features[name].get("description") == TEXT_DESCRIPTION), None
        )

    def check_storage(self) -> None:
        """Raise `InputError` unless the frames are stored as Parquet."""
        storage = self.info.get("storage_format") or "lerobot"
        if storage == "lerobot" and not self.shards and any(self.directory.glob("*.lance")):
            storage = "lance"
        if storage != "lerobot":
            name = "Lance storage" if storage == "lance" else f"the storage_format {storage!r}"
            raise InputError(
                f"{self.directory}: this LeRobot data set uses {name}, "
                "and only Parquet storage is supported; pass the Parquet data set that it was converted from"
            )

    def get_shard_path(self, episode: int) -> Path | None:
        """Return the data file that the metadata specifies for `episode`, or None if it specifies none."""
        row = self.episodes.get(episode, {})
        try:
            return self.directory / format_episode_path(self.info, episode, row)
        except LookupError, TypeError, ValueError, AttributeError:
            return None
