"""Atomic output: each destination is validated, written under a temporary name, and then renamed."""

import atexit
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from groundling.data.disk_errors import name_disk_errors
from groundling.errors import InputError

PARTIAL_SUFFIX = ".partial"
LOCK_SUFFIX = ".lock"


def is_within(path: Path, other: Path) -> bool:
    """Whether `path` is `other` or is inside it, allowing for symbolic and hard links."""
    path, other = path.resolve(), other.resolve()
    if not other.exists():
        return path.is_relative_to(other)
    return any(ancestor.exists() and ancestor.samefile(other) for ancestor in (path, *path.parents))


def check_writable(path: Path) -> None:
    """Raise `InputError` unless `path`, or its nearest existing ancestor, is a writable directory."""
    directory = next(ancestor for ancestor in (path.resolve(), *path.resolve().parents) if ancestor.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise InputError(f"{path}: {directory.name} is not a writable directory; choose another path")


def check_no_overlap(path: Path, protected: Iterable[Path]) -> None:
    for other in protected:
        if is_within(path, other):
            raise InputError(
                f"{path}: this would overwrite or alter {other}, which this run uses; choose another path"
            )


def check_output(path: Path, force: bool, protected: Iterable[Path] = ()) -> None:
    """Raise `InputError` unless a file may be written at `path` without altering any of `protected`."""
    check_no_overlap(path, protected)
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: this is not a regular file; pass a file path")
    if path.exists() and not force:
        raise InputError(
            f"{path}: the file exists; choose another path, or set force (--force) to replace it"
        )
    check_writable(path.parent)


@contextmanager
def _ensure_cleanup(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` after the block, or at process exit if a signal prevents that."""
    atexit.register(cleanup)
    try:
        yield
    finally:
        cleanup()
        atexit.unregister(cleanup)


def _get_temporary_sibling(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")


@contextmanager
def replace_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the block succeeds."""
    target = path.resolve()
    temporary_path = _get_temporary_sibling(target)
    with name_disk_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with _ensure_cleanup(lambda: temporary_path.unlink(missing_ok=True)):
            with temporary_path.open("xb") as file:
                with suppress(FileNotFoundError):
                    temporary_path.chmod(stat.S_IMODE(target.stat().st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)


@contextmanager
def replace_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `path`, and all it holds, only if the block succeeds."""
    target = path.resolve()
    temporary_path, previous = _get_temporary_sibling(target), _get_temporary_sibling(target)

    def remove_temporary_directories() -> None:
        if previous.exists() and not target.exists():
            previous.rename(target)
        for directory in (temporary_path, previous):
            shutil.rmtree(directory, ignore_errors=True)

    with name_disk_errors(path), _ensure_cleanup(remove_temporary_directories):
        temporary_path.mkdir(parents=True)
        yield temporary_path
        with lock_file(target):
            if target.exists():
                target.rename(previous)
            temporary_path.rename(target)


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Exclude other threads and processes that lock `path`. A killed process leaves it unlocked."""
    from filelock import FileLock

    lock_path = path.with_name(f".{path.name}{LOCK_SUFFIX}")
    lock = FileLock(lock_path)

    def remove_lock_file() -> None:
        # Only the holder may unlink it. A waiter that had opened it detects that, and opens a new one.
        with suppress(OSError), lock.acquire(blocking=False):
            lock_path.unlink()

    with name_disk_errors(path), _ensure_cleanup(remove_lock_file), lock:
        yield
