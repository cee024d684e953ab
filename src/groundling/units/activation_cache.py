"""Activation files on disk: cached under a key, or anonymous and deleted with their memory map."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

from groundling.data.activations import MappedChunk
from groundling.data.array_types import Float32Array
from groundling.data.caches import create_cache_directory
from groundling.data.disk_errors import name_disk_errors
from groundling.data.safe_writes import replace_file
from groundling.errors import InputError

MAX_CACHE_BYTES = 20_000_000_000


class ActivationCache:
    """The cache directory, for one capture. It never evicts a file that this capture uses."""

    def __init__(self) -> None:
        self._directory = create_cache_directory("activations")
        self._used_paths: set[Path] = set()

    def check_capacity(self, byte_count: int) -> None:
        """Raise `InputError` if `byte_count` exceeds the free disk space plus the size of the cache."""
        cached_bytes = sum(status.st_size for status, _ in self._list_files())
        if shutil.disk_usage(self._directory).free + cached_bytes < byte_count:
            raise InputError(
                f"the activations need {ceil(byte_count / 1e6):,} MB in {self._directory}, and the disk has "
                "less; give fewer examples or a later layer, or set GROUNDLING_CACHE to a larger disk"
            )

    def read_chunk(self, key: str) -> MappedChunk | None:
        """The chunk stored under `key`, if its file exists and is complete."""
        path = self._directory / f"{key}.npy"
        with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
            chunk = MappedChunk(file)
            os.utime(path)
            self._used_paths.add(path)
            return chunk
        return None

    def write_chunk(self, key: str | None, values: Float32Array) -> MappedChunk:
        """Store `values` under `key`, or in an anonymous temporary file if `key` is None."""
        self._evict_files(values.nbytes)
        if key is not None:
            with replace_file(self._directory / f"{key}.npy") as file:
                MappedChunk.write_array(values, file)
            if chunk := self.read_chunk(key):  # unless another process has already evicted it
                return chunk
        with name_disk_errors(self._directory), tempfile.TemporaryFile(dir=self._directory) as file:
            MappedChunk.write_array(values, file)
            file.seek(0)
            return MappedChunk(file)

    def _list_files(self) -> Iterator[tuple[os.stat_result, Path]]:
        for path in self._directory.glob("*.npy"):
            with suppress(FileNotFoundError):  # another process has evicted it
                yield path.stat(), path

    def _evict_files(self, required_bytes: int) -> None:
        """Delete the least recently used files until `required_bytes` fit in the cache and on the disk."""
        files = sorted(self._list_files(), key=lambda file: file[0].st_mtime)
        excess_bytes = sum(status.st_size for status, _ in files) + required_bytes - MAX_CACHE_BYTES
        for status, path in files:
            if excess_bytes <= 0 and shutil.disk_usage(self._directory).free > 2 * required_bytes:
                break
            if path not in self._used_paths:
                with suppress(OSError):
                    path.unlink()
                excess_bytes -= status.st_size
