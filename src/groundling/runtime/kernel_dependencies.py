"""A digest of what Numba compiles into a kernel from outside its file: callees and global constants."""

from collections.abc import Iterator
from hashlib import sha256
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _serialize_value(value: Any, names: list[str], visited: set[object]) -> Iterator[object]:
    """Yield values whose `repr` identifies `value`. `names` are the attributes read from a module."""
    if isinstance(function := getattr(value, "py_func", None), FunctionType):
        yield sorted(value.targetoptions.items())
        yield from _serialize_function(function, visited)
    elif isinstance(value, ModuleType):
        if value.__name__.startswith("groundling.") and (key := (value, *names)) not in visited:
            visited.add(key)
            yield from _serialize_value(tuple(map(vars(value).get, names)), names, visited)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        yield from _serialize_value(value.co_consts, names, visited)
    elif isinstance(value, tuple):
        yield len(value)
        for item in value:
            yield from _serialize_value(item, names, visited)
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, sha256(value.tobytes()).digest()
    elif isinstance(value, type):
        yield value.__qualname__, getattr(value, "_fields", None)
    elif isinstance(value, int | float | complex | str | bytes | np.generic):
        yield value


def _serialize_function(function: Any, visited: set[object]) -> Iterator[object]:
    if function not in visited:
        visited.add(function)
        names = [*_list_names(function.__code__)]
        parts = function.__code__, function.__defaults__, *map(function.__globals__.get, names)
        yield from _serialize_value(parts, names, visited)


def hash_kernel(kernel: Any) -> str:
    """Hash the loaded code, options and constants of a Numba dispatcher and of every kernel that it calls."""
    return sha256(repr([*_serialize_value(kernel, [], set())]).encode()).hexdigest()
