"""A digest of Python objects and of the code that they run, which is the same in every process."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

# Attributes of a class that hold its location or the interpreter's caches, not its behavior.
_IGNORED_ATTRIBUTES = ("__classdictcell__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl")


def compute_fingerprint(*values: Any) -> bytes:
    """Return a SHA-256 digest of `values` and everything that they refer to.

    User functions are hashed by their bytecode, closures and referenced globals. Installed code, and any
    file whose path is in a string, are hashed by size and modification time. If an object's state cannot
    be read, the result is random, and so matches no other.
    """
    digest = sha256()
    stack = list(values)
    visited: dict[int, tuple[int, Any]] = {}  # keeps each object alive, so that no id is reused
    while stack:
        value = stack.pop()
        if value is None or type(value) in (bool, int, float, complex):
            content = repr(value).encode()
        elif type(value) is bytes:
            content = value
        elif type(value) is str:
            content = repr((value, _get_file_version(value))).encode()
        elif id(value) in visited:
            content = b"%d" % visited[id(value)][0]
        else:
            visited[id(value)] = len(visited), value
            try:
                children = list(_get_children(value))
            except Exception:  # `__reduce_ex__` is arbitrary code
                return os.urandom(digest.digest_size)
            stack += children
            content = b"%d children" % len(children)
        digest.update(b"%s %d " % (type(value).__name__.encode(), len(content)))
        digest.update(content)
    return digest.digest()


def _get_file_version(text: str) -> tuple[int, int] | None:
    """Return the size and modification time of the file that `text` names, if there is one."""
    with suppress(OSError):
        if (path := Path(text)).is_file():
            return (status := path.stat()).st_size, status.st_mtime_ns
    return None


def _is_installed(module_name: str | None) -> bool:
    package_name = str(module_name).partition(".")[0]
    if package_name == "groundling" or package_name in sys.builtin_module_names:
        return True
    path = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return path.startswith(
        (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    )


def _describe_module(module_name: str) -> list[Any]:
    """Return the module's name, its file path and its package's version."""
    package = sys.modules.get(module_name.partition(".")[0])
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return [module_name, path, str(getattr(package, "__version__", ""))]


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _get_dependencies(function: FunctionType) -> Iterator[Any]:
    """Yield the globals that `function` names, and the attributes that it names in the user's modules."""
    names = sorted(set(_list_names(function.__code__)))
    package_name = function.__globals__.get("__package__")
    # An import inside the function binds no global.
    imports = [
        module for name in names for module in (name, f"{package_name}.{name}") if module in sys.modules
    ]
    namespaces = [function.__globals__]
    namespaces += [vars(sys.modules[name]) for name in imports if not _is_installed(name)]
    for namespace in namespaces:  # extended during the iteration
        for value in (namespace[name] for name in names if name in namespace and not name.startswith("__")):
            yield value
            is_user_module = isinstance(value, ModuleType) and not _is_installed(value.__name__)
            if is_user_module and not any(vars(value) is listed for listed in namespaces):
                namespaces.append(vars(value))


def _get_children(value: Any) -> Iterable[Any]:
    """Return the objects that determine `value`."""
    match value:
        case list() | tuple() if type(value) in (list, tuple):
            return value
        case dict() if type(value) is dict:
            return [item for pair in value.items() for item in pair]
        case set() | frozenset():
            return sorted(value, key=repr)
        case os.PathLike():
            return [os.fspath(value)]
        case np.ndarray() if not value.dtype.hasobject:
            return [str(value.dtype), value.shape, value.tobytes()]
        case torch.Tensor():
            return [
                str(value.dtype),
                [*value.shape],
                value.detach().flatten().view(torch.uint8).cpu().numpy(),
            ]
        case ModuleType():
            return _describe_module(value.__name__) if _is_installed(value.__name__) else [value.__name__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            children = [value.__code__, value.__defaults__, value.__kwdefaults__, closure]
            if _is_installed(module_name := value.__globals__.get("__name__", "")):
                return children + _describe_module(module_name)
            return [*children, vars(value), *_get_dependencies(value)]
        case type() if _is_installed(value.__module__):
            return [value.__qualname__, *_describe_module(value.__module__)]
        case type():
            attributes = {
                name: attribute
                for name, attribute in vars(value).items()
                if name not in _IGNORED_ATTRIBUTES and not name.startswith(("__dataclass_", "__annotat"))
            }
            return [value.__bases__, attributes]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
        case GetSetDescriptorType() | MemberDescriptorType():
            return []
        case _ if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # as `staticmethod`
            return [value.__wrapped__]
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # a global, such as a built-in function
        return [reduced]
    return [type(value), *(list(item) if isinstance(item, Iterator) else item for item in reduced)]
