"""Model directories: a manifest, JSON and safetensors. Loading one runs no code.

The data files are named by their checksums, and the manifest is replaced last. So a save that is
killed at any point leaves the earlier model whole. Saves take a lock. Loads take none, so that a
read-only directory opens; they retry if a save replaces the manifest meanwhile.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import safetensors.numpy

from groundling import __version__
from groundling.data.disk_errors import name_disk_errors
from groundling.data.safe_writes import LOCK_SUFFIX, PARTIAL_SUFFIX, check_writable, lock_file, replace_file
from groundling.data.serialization import Arrays
from groundling.errors import InputError
from groundling.runtime.signals import defer_signals

FORMAT_VERSION = 3
FIRST_SERIALIZED_VERSION = 3  # earlier formats have a layout for each job, which its `migration` module reads
MANIFEST_NAME = "model.json"
_DATA_FILE_PATTERN = re.compile(
    rf"state-[0-9a-f]{{16}}\.json|arrays-[0-9a-f]{{16}}\.safetensors|\.[0-9a-f]+{PARTIAL_SUFFIX}"
)
# File browsers and concurrent saves leave these.
_IGNORED_FILES = {".DS_Store", "Thumbs.db", f".{MANIFEST_NAME}{LOCK_SUFFIX}"}


@dataclass
class SavedModel:
    job: str
    settings: dict[str, Any]  # the job's constructor arguments, with its method
    state: dict[str, Any]
    arrays: Arrays
    format_version: int = FORMAT_VERSION


def _get_file_names(checksums: dict[str, str]) -> dict[str, str]:
    suffixes = {"state": "json", "arrays": "safetensors"}
    return {part: f"{part}-{checksums[part][:16]}.{suffix}" for part, suffix in suffixes.items()}


def _check_manifest_exists(directory: Path) -> None:
    if not (directory / MANIFEST_NAME).is_file():
        raise InputError(f"{directory}: there is no model here; give a folder that --save wrote")


def read_manifest(directory: Path) -> dict[str, Any]:
    _check_manifest_exists(directory)
    try:
        manifest: dict[str, Any] = json.loads((directory / MANIFEST_NAME).read_bytes())
        version = int(manifest["format_version"])
        if version <= FORMAT_VERSION:
            for name in _get_file_names(manifest["sha256"]).values():
                if not (
                    _DATA_FILE_PATTERN.fullmatch(name)
                    and manifest["job"].strip()
                    and manifest["settings"].keys()
                ):
                    raise ValueError(name)
    except ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError:
        raise _create_corruption_error(directory / MANIFEST_NAME) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory}: the model has format version {version}, from a newer release, "
            f"and this one reads up to {FORMAT_VERSION}; upgrade Groundling"
        )
    return manifest


def _create_corruption_error(path: Path) -> InputError:
    return InputError(
        f"{path}: the file is missing, cut short or altered; copy the model again, or retrain it"
    )


def check_destination(directory: Path) -> None:
    """Raise `InputError` unless `directory` is new, empty, or holds only a model."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory}: this is a file, and a model is a folder; choose a new path")
    for entry in sorted(directory.iterdir()) if directory.is_dir() else ():
        if entry.name == MANIFEST_NAME:
            try:
                read_manifest(directory)
                continue
            except InputError:
                pass
        if not (_DATA_FILE_PATTERN.fullmatch(entry.name) or entry.name in _IGNORED_FILES):
            raise InputError(
                f"{directory}: {entry.name} is no part of a model we can replace; choose an empty folder"
            )
    check_writable(directory)


def save_model(model: SavedModel, directory: Path) -> None:
    check_destination(directory)
    contents = {
        "state": json.dumps(model.state, separators=(",", ":")).encode(),
        "arrays": safetensors.numpy.save(model.arrays),
    }
    checksums = {part: sha256(data).hexdigest() for part, data in contents.items()}
    manifest = {
        "format_version": model.format_version,
        "written_by": f"groundling {__version__}",
        "job": model.job,
        "settings": model.settings,
        "sha256": checksums,
    }
    files = {name: contents[part] for part, name in _get_file_names(checksums).items()}
    files[MANIFEST_NAME] = json.dumps(manifest, indent=2).encode() + b"\n"
    is_new = not directory.exists()
    try:
        with name_disk_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
        with lock_file(directory / MANIFEST_NAME), defer_signals():
            try:
                for name, data in files.items():
                    with replace_file(directory / name) as file:
                        file.write(data)
            finally:
                _remove_unreferenced_files(directory)
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()  # it is empty only after a failure


def _remove_unreferenced_files(directory: Path) -> None:
    """Remove the earlier model's files or, after a failure, the new one's. The caller holds the lock."""
    has_manifest = (directory / MANIFEST_NAME).exists()
    referenced = {*_get_file_names(read_manifest(directory)["sha256"]).values()} if has_manifest else set()
    for entry in directory.iterdir():
        if _DATA_FILE_PATTERN.fullmatch(entry.name) and entry.name not in referenced:
            entry.unlink(missing_ok=True)


def _read_model(directory: Path) -> SavedModel:
    manifest = read_manifest(directory)
    contents = {}
    for part, name in _get_file_names(manifest["sha256"]).items():
        try:
            contents[part] = (directory / name).read_bytes()
        except FileNotFoundError, IsADirectoryError:
            raise _create_corruption_error(directory / name) from None
        if sha256(contents[part]).hexdigest() != manifest["sha256"][part]:
            raise _create_corruption_error(directory / name)
    arrays = {name: array.copy() for name, array in safetensors.numpy.load(contents["arrays"]).items()}
    state = json.loads(contents["state"])
    return SavedModel(manifest["job"], manifest["settings"], state, arrays, int(manifest["format_version"]))


def load_model(directory: Path) -> SavedModel:
    path = directory / MANIFEST_NAME
    while True:
        _check_manifest_exists(directory)
        # Two saves can restore the same content. An open file's inode is never reused, so compare that.
        with path.open("rb") as manifest_file:
            try:
                return _read_model(directory)
            except InputError:
                if os.path.samestat(os.fstat(manifest_file.fileno()), path.stat()):
                    raise
