"""The JSON Lines file that stores the user's examples or annotations."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from groundling.data.output import write
from groundling.data.reading import read
from groundling.data.rows import Rows
from groundling.data.safe_writes import check_output, lock_file
from groundling.data.schema import Row
from groundling.errors import InputError


class GeneratedData(NamedTuple):
    """A built-in world's rows. They are written next to the session file, because training needs both."""

    path: Path
    rows: Rows


class SessionFile:
    """A file that each save replaces atomically, so a killed process leaves the old or the new content."""

    def __init__(
        self, path: Path, job: str, input_paths: Sequence[Path], generated_data: GeneratedData | None = None
    ) -> None:
        if path.suffix.lower() != ".jsonl":
            raise InputError(f"{path}: the session file is JSON Lines; give a name that ends in .jsonl")
        check_output(path, True, input_paths)
        self.path = path
        self._generated_data = generated_data
        self._file_version = self._read_file_version()
        self.initial_rows: Sequence[Row] = (
            read(path, job=job) if self._file_version and path.read_bytes().strip() else []
        )
        if self.initial_rows:
            self._write_generated_data()

    @property
    def is_written(self) -> bool:
        return self._file_version is not None

    def _write_generated_data(self) -> None:
        if self._generated_data and not self._generated_data.path.exists():
            write(self._generated_data.rows, self._generated_data.path)

    def _read_file_version(self) -> tuple[int, ...] | None:
        if not self.path.exists():
            return None
        stat = self.path.stat()
        return stat.st_ino, stat.st_mtime_ns, stat.st_size

    def save_rows(self, rows: Sequence[Row]) -> None:
        """Replace the file's content by `rows`. Raise `InputError` if another process has modified it."""
        with lock_file(self.path.resolve()):
            if self._read_file_version() not in (None, self._file_version):
                raise InputError(f"{self.path}: another program has changed it; start groundling play again")
            self._write_generated_data()
            write(rows, self.path, force=True)
            self._file_version = self._read_file_version()
