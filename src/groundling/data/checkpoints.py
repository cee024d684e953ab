"""Checkpoint files in the cache. A cache that is full, read-only or shared never fails the training."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path

from groundling.data.caches import create_cache_directory
from groundling.data.safe_writes import replace_file

CHECKSUM_SIZE = sha256().digest_size


@cache
def _hash_package_source() -> str:
    digest = sha256()
    root = Path(__file__).parents[1]
    for path in sorted(root.rglob("*.py")):
        digest.update(sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class CheckpointFile:
    """Identical runs share one `name`, so another process may replace or delete the file at any time.

    A file is read only by the code that wrote it, and only if its checksum matches.
    """

    name: str

    def _get_path(self) -> Path:
        return create_cache_directory("training") / f"{_hash_package_source()}-{self.name}"

    def read(self) -> bytes | None:
        with suppress(OSError):
            data = self._get_path().read_bytes()
            content, checksum = data[:-CHECKSUM_SIZE], data[-CHECKSUM_SIZE:]
            return content if sha256(content).digest() == checksum else None
        return None

    def write(self, content: bytes) -> None:
        with suppress(OSError), replace_file(self._get_path()) as file:
            file.write(content)
            file.write(sha256(content).digest())

    def delete(self) -> None:
        with suppress(OSError):
            self._get_path().unlink()
