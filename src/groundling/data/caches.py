"""The cache directory, with a fallback for a home directory that is read-only or absent."""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

CACHE_VARIABLE = "GROUNDLING_CACHE"


def _is_writable(directory: Path) -> bool:
    """Whether `directory` accepts new files, or can be created."""
    if not directory.is_absolute():  # without a home directory, `~` stays unexpanded
        return False
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def get_preferred_cache_root() -> Path:
    """Return `$GROUNDLING_CACHE`, or else the platform's cache directory. It may be read-only."""
    if directory := os.environ.get(CACHE_VARIABLE):
        return Path(directory).absolute()
    import platformdirs

    try:
        return platformdirs.user_cache_path("groundling")
    except RuntimeError:  # there is no home directory
        return _create_fallback_root()


@cache
def _create_process_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="groundling-")


def _create_fallback_root() -> Path:
    """Create a private directory in the temporary directory, which this user's later runs reuse."""
    if hasattr(os, "geteuid"):
        root = Path(tempfile.gettempdir(), f"groundling-{os.geteuid()}")
        with suppress(FileExistsError):
            root.mkdir(0o700)
        # The name is predictable and cached kernels are code, so no other user may control it.
        status = root.lstat()
        if status.st_uid == os.geteuid() and status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700:
            return root
    return Path(_create_process_directory().name)


def create_cache_directory(name: str = "") -> Path:
    """Create the writable subdirectory `name` of the cache, or its root, accessible only to this user."""
    root = get_preferred_cache_root()
    if not _is_writable(root / name):
        try:
            root = _create_fallback_root()
        except FileNotFoundError:
            raise PermissionError(
                f"{root}: neither the cache directory nor a temporary directory is writable; "
                f"set {CACHE_VARIABLE} to a writable directory"
            ) from None
    for directory in (root, root / name):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    return root / name


def redirect_library_caches() -> None:
    """Point matplotlib and Hugging Face at our cache where their defaults cannot be written.

    Both read their variable on import, so call this first. Existing Hugging Face models stay in use.
    """
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (`Path.home` raises without a home directory)
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    models = cache_home / "huggingface"
    with suppress(OSError):  # with nothing writable, each library reports its own remedy
        if not os.environ.get("MPLCONFIGDIR") and not all(
            _is_writable(directory / "matplotlib") for directory in (cache_home, config_home)
        ):
            os.environ["MPLCONFIGDIR"] = str(create_cache_directory("matplotlib"))
        if not os.environ.get("HF_HOME") and not _is_writable(models) and not os.access(models, os.R_OK):
            os.environ["HF_HOME"] = str(create_cache_directory("huggingface"))
