"""Numba's disk cache, made safe for read-only installs, full disks, concurrent processes and upgrades."""
# mypy: disallow-untyped-calls=False

from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba.core import caching

from groundling.data.caches import create_cache_directory
from groundling.data.safe_writes import replace_file
from groundling.runtime.kernel_dependencies import hash_kernel


class _FallbackLocator(caching.InTreeCacheLocator):
    """Our own cache directory, for a source directory that is read-only."""

    def get_cache_path(self) -> str:
        return str(create_cache_directory("kernels") / self.get_suitable_cache_subpath(self._py_file))


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = [caching.UserProvidedCacheLocator, caching.InTreeCacheLocator, _FallbackLocator]  # noqa: RUF012


class _ContentAddressedFiles(caching.IndexDataCacheFile):
    """Names each data file by its checksum, and writes it before the index.

    Numba numbers the files and writes the index first. Its index then points at the wrong machine code
    if two processes save different signatures at once, or if the second write fails.
    """

    def save(self, key: Any, data: Any) -> None:
        content, directory = self._dump(data), Path(self._cache_path)
        prefix = self._index_name.removesuffix("nbi")
        if not self._load_index():  # any data files are of an earlier source or Numba
            for path in directory.iterdir():
                if path.name.startswith(prefix) and path.suffix == ".nbc":
                    path.unlink(missing_ok=True)
        name = f"{prefix}{sha256(content).hexdigest()[:16]}.nbc"
        with replace_file(directory / name) as file:
            file.write(content)
        self._save_index(self._load_index() | {key: name})

    def _open_for_write(self, filepath: str) -> Any:
        return replace_file(Path(filepath))


class KernelCache(caching.FunctionCache):
    """Raises `RuntimeError` on creation if no directory is writable. Later disk errors are cache misses."""

    _impl_class = _CacheImplementation

    def __init__(self, kernel: Any) -> None:
        super().__init__(kernel.py_func)
        self._kernel, self._source_stamp = kernel, self._impl.locator.get_source_stamp()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Extend Numba's stamp, which covers one file, to the callees. They are all defined by now."""
        stamp = self._source_stamp, hash_kernel(self._kernel)
        self._cache_file = _ContentAddressedFiles(self._cache_path, self._impl.filename_base, stamp)
        return super().load_overload(sig, target_context)

    def _guard_against_spurious_io_errors(self) -> Any:
        return suppress(OSError)
