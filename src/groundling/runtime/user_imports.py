"""Importing the objects that a user names as `module:name`."""

import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from groundling.errors import InputError, create_unknown_name_error

REFERENCE_PATTERN = re.compile(r"([^\W\d][\w.]*):(\w[\w.]*)")


def import_user_module(module: str, reference: str, directory: Path | None = None) -> Any:
    """Import `module`, searching `directory` or the current directory first. Errors name `reference`."""
    sys.path.insert(0, search_path := str(directory or Path.cwd()))
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{reference}: there is no module {error.name!r}; install it, or put it here"
        ) from None
    finally:
        sys.path.remove(search_path)


def import_user_object(reference: str, directory: Path | None = None) -> Any:
    """Return the object that `reference`, of the form `module:name`, refers to."""
    module, _, names = reference.partition(":")
    target = import_user_module(module, reference, directory)
    for name in names.split("."):
        if not hasattr(target, name):
            raise create_unknown_name_error(
                f"name in {module} like", name, (n for n in dir(target) if not n.startswith("_"))
            )
        target = getattr(target, name)
    return target
