"""Public data sets: a local copy, or else a download from the publisher, pinned by checksum."""

import os
from collections.abc import Sequence
from pathlib import Path

from groundling.data.caches import create_cache_directory, get_preferred_cache_root
from groundling.data.disk_errors import DiskFullError, name_disk_errors
from groundling.errors import InputError

DATA_VARIABLE = "GROUNDLING_DATA"
TIMEOUT_SECONDS = 30


def find_local_file(name: str) -> Path | None:
    """Return the file `name` below `$GROUNDLING_DATA`, such as `strings/dict/american-english`, or None."""
    root = os.environ.get(DATA_VARIABLE)
    return Path(root, name) if root and Path(root, name).is_file() else None


def require_local_directory(name: str, origin: str, required_paths: Sequence[str]) -> Path:
    """Return the directory `$GROUNDLING_DATA/name` of a data set that is never downloaded automatically.

    Raises `InputError`, which names `origin` as the source, unless it contains all of `required_paths`.
    """
    directory = Path(os.environ.get(DATA_VARIABLE) or f"${DATA_VARIABLE}", name)
    if not all((directory / path).exists() for path in required_paths):
        raise InputError(
            f"there is no copy of {name}; download it from {origin}, "
            f"and put {' and '.join(required_paths)} in ${DATA_VARIABLE}/{name}"
        )
    return directory


def fetch_file(name: str, url: str, sha256: str) -> Path:
    """Return the local copy of `name`, or else download `url` into the cache.

    A download that fails, is truncated or does not match `sha256` leaves nothing in the cache.
    """
    if path := find_local_file(name):
        return path
    import pooch

    cache = get_preferred_cache_root()
    if not (cache / sha256).is_file():  # a read-only cache still serves earlier downloads
        cache = create_cache_directory()
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)
    try:
        with name_disk_errors(cache / sha256):
            return Path(pooch.retrieve(url, f"sha256:{sha256}", sha256, cache, downloader=downloader))
    except DiskFullError:
        raise
    except (OSError, ValueError) as error:
        cause = "the download failed" if isinstance(error, OSError) else "the download has the wrong checksum"
        raise InputError(f"{url}: {cause}; put a copy at ${DATA_VARIABLE}/{name}") from error
