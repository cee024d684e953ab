"""The names of pretrained models in saved settings: a hub id, or a directory that starts with a dot.

No hub id starts with a dot, so a saved directory is never mistaken for one, even if it no longer exists.
"""

from os import PathLike
from pathlib import Path

from groundling.errors import InputError

PRETRAINED_SETTINGS = ("backbone", "encoder", "lm", "pretrained")
_BUILT_IN_NAMES = ("colours", "words")  # they take precedence over a directory of the same name

type ModelName = str | PathLike[str]


def is_local_name(name: ModelName) -> bool:
    """Whether `name` refers to a directory, which may be missing."""
    if name in _BUILT_IN_NAMES:
        return False
    return str(name).startswith(".") or Path(name).is_absolute() or Path(name).is_dir()


def get_saved_name(name: ModelName) -> str:
    """`name` as a model records it. An absolute path is reduced to its last component."""
    if not is_local_name(name):
        return str(name)
    path = Path(name)
    return f"./{path.name if path.is_absolute() else path.as_posix()}"


def restore_saved_name(name: str, revision: str | None, was_loaded: bool) -> str:
    """Add the dot to a directory's name that was saved without one, as Groundling 0.1.0 did.

    A model that was loaded from the hub has a `revision`. If it was never loaded, only a name of the form
    `owner/model` counts as a hub id.
    """
    if revision or name.startswith("."):
        return name
    if not was_loaded and (name.count("/") == 1 or name in _BUILT_IN_NAMES):
        return name
    return f"./{name}"


def check_directory_exists(name: ModelName, setting: str) -> None:
    """Raise if `name`, the value of the job's `setting`, is a missing directory."""
    if is_local_name(name) and not Path(name).is_dir():
        raise InputError(
            f"{name}: the directory of the pretrained model does not exist; "
            f"pass its path with --{setting}, or in Python set job.{setting} to it"
        )
