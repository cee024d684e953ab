"""From a job's objects to JSON and arrays, and back, under keys that do not depend on Python names.

A class declares its type tag and the stored key of each attribute with `serializable`, so a rename in the
code changes no saved model. Changing a tag or a key needs a new format version and a migration.
Only declared classes are ever constructed, so loading runs no code that a file names.
"""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.errors import import_optional

type Arrays = dict[str, NDArray[Any]]

_SCALAR_TYPES = {type(None), bool, int, float, str}


class PlainJson(NamedTuple):
    """Wraps a large JSON value, which is then stored without being traversed. It loads as `value` itself."""

    value: Any


class _Schema(NamedTuple):
    cls: Any
    tag: str
    keys: dict[str, str]  # by attribute
    is_interned: bool


_schemas_by_class: dict[type, _Schema] = {}
_schemas_by_tag: dict[str, _Schema] = {}
_modules_by_prefix: dict[str, str] = {}


def serializable[Class: type](
    tag: str, keys: Mapping[str, str | None], *, intern: bool = False
) -> Callable[[Class], Class]:
    """Declare how a class is stored.

    An instance is rebuilt by passing the stored attributes, by name, to its class method `from_stored` if it
    has one, and otherwise to its constructor. A method `to_stored` may return values that replace attributes.

    Args:
        tag: The stored name of the type, as `package.type`.
        keys: The stored key of each attribute, or None for a field that is not stored. Every public field of
            a dataclass or named tuple must be listed, unless the class has `from_stored`.
        intern: Whether equal instances, which must be hashable, are stored once.
    """

    def register_class(cls: Any) -> Any:
        names = [field.name for field in fields(cls)] if is_dataclass(cls) else getattr(cls, "_fields", keys)
        public_names = {name for name in names if not name.startswith("_")}
        if not hasattr(cls, "from_stored") and (mismatches := public_names ^ keys.keys()):
            raise TypeError(f"the fields and stored keys of {cls.__name__} differ in {sorted(mismatches)}")
        if tag in _schemas_by_tag:
            raise TypeError(
                f"{cls.__name__} and {_schemas_by_tag[tag].cls.__name__} both have the tag {tag!r}"
            )
        schema = _Schema(cls, tag, {name: key for name, key in keys.items() if key is not None}, intern)
        _schemas_by_class[cls] = _schemas_by_tag[tag] = schema
        return cls

    return register_class


def register_lazy_tags(prefix: str, module_name: str) -> None:
    """Import `module_name`, which needs PyTorch, only for a model that holds a tag `prefix.type`."""
    _modules_by_prefix[prefix] = module_name


def build_object(tag: str, /, **stored_values: Any) -> Any:
    """Construct the class that has `tag` from values under their stored keys. Migrations use it too."""
    if tag not in _schemas_by_tag:
        import_optional(_modules_by_prefix[tag.rpartition(".")[0]], "torch")
    schema = _schemas_by_tag[tag]
    attributes = {key: name for name, key in schema.keys.items()}
    constructor = getattr(schema.cls, "from_stored", schema.cls)
    return constructor(**{attributes[key]: value for key, value in stored_values.items()})


def read_pooled_array(arrays: Arrays, reference: list[Any]) -> NDArray[Any]:
    """Return a view of a pooled array. `reference` is `[pool_name, offset, *shape]`."""
    name, start, *shape = reference
    return arrays[name][start : start + prod(shape)].reshape(shape)


@dataclass
class _Encoder:
    """Encodes lists and scalars as themselves, and any other value as an object whose one key is its type."""

    keys_by_tag: dict[str, list[str]] = field(default_factory=dict)
    interned: list[Any] = field(default_factory=list)
    pools: dict[str, list[NDArray[Any]]] = field(default_factory=dict)  # arrays, by dtype
    _pool_sizes: Counter[str] = field(default_factory=Counter)
    _interned_indices: dict[tuple[type, Any], int] = field(default_factory=dict)

    def encode(self, value: Any) -> Any:
        if type(value) in _SCALAR_TYPES:
            return value
        if schema := _schemas_by_class.get(type(value)):
            return (
                self._intern_object(schema, value)
                if schema.is_interned
                else self._encode_object(schema, value)
            )
        match value:
            case list():
                return self._encode_items(value)
            case PlainJson():
                return {"json": value.value}
            case tuple() if type(value) is tuple:
                return {"tuple": self._encode_items(value)}
            case frozenset():  # the iteration order differs between processes
                return {"frozenset": self._encode_items(sorted(value))}
            case dict():
                container = "counter" if isinstance(value, Counter) else "dict"
                return {container: [self._encode_items(value.keys()), self._encode_items(value.values())]}
            case np.ndarray():
                return {"array": self._pool_array(value)}
            case np.generic():
                return value.item()
            case bytes():
                return {"bytes": self._pool_array(np.frombuffer(value, np.uint8))}
            case _ if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
                return {"tensor": self._pool_array(value.numpy(force=True))}
        raise TypeError(f"{type(value).__qualname__} cannot be stored; declare it with @serializable")

    def _encode_items(self, items: Any) -> list[Any]:
        return [*items] if {*map(type, items)} <= _SCALAR_TYPES else [*map(self.encode, items)]

    def _encode_object(self, schema: _Schema, value: Any) -> Any:
        self.keys_by_tag.setdefault(schema.tag, [*schema.keys.values()])
        overrides = value.to_stored() if hasattr(value, "to_stored") else {}
        attributes = [overrides[name] if name in overrides else getattr(value, name) for name in schema.keys]
        return {schema.tag: self._encode_items(attributes)}

    def _intern_object(self, schema: _Schema, value: Any) -> Any:
        if (key := (schema.cls, value)) not in self._interned_indices:
            self.interned.append(self._encode_object(schema, value))
            self._interned_indices[key] = len(self.interned) - 1
        return {"ref": self._interned_indices[key]}

    def _pool_array(self, array: NDArray[Any]) -> list[Any]:
        name = array.dtype.name
        self.pools.setdefault(name, []).append(array.ravel())
        self._pool_sizes[name] += array.size
        return [name, self._pool_sizes[name] - array.size, *array.shape]


@dataclass
class _Decoder:
    keys_by_tag: dict[str, list[str]]
    arrays: Arrays
    interned: list[Any] = field(default_factory=list)

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return node if {*map(type, node)} <= _SCALAR_TYPES else [*map(self.decode, node)]
        if not isinstance(node, dict):
            return node
        [(tag, content)] = node.items()
        match tag:
            case "ref":
                return self.interned[content]
            case "json":
                return content
            case "tuple":
                return tuple(self.decode(content))
            case "frozenset":
                return frozenset(self.decode(content))
            case "dict" | "counter":
                mapping = dict(zip(*self.decode(content), strict=True))
                return Counter(mapping) if tag == "counter" else mapping
            case "array":
                return read_pooled_array(self.arrays, content)
            case "bytes":
                return read_pooled_array(self.arrays, content).tobytes()
            case "tensor":
                return import_optional("torch", "torch").tensor(read_pooled_array(self.arrays, content))
        return build_object(tag, **dict(zip(self.keys_by_tag[tag], self.decode(content), strict=True)))


def serialize(value: Any) -> tuple[dict[str, Any], Arrays]:
    """Return `value` as JSON, and its arrays concatenated into one flat array for each dtype."""
    encoder = _Encoder()
    root = encoder.encode(value)
    document = {"keys": encoder.keys_by_tag, "interned": encoder.interned, "root": root}
    return document, {name: np.concatenate(pool) for name, pool in encoder.pools.items()}


def deserialize(document: dict[str, Any], arrays: Arrays) -> Any:
    """The inverse of `serialize`. The result's arrays are views into `arrays`."""
    decoder = _Decoder(document["keys"], arrays)
    for node in document["interned"]:
        decoder.interned.append(decoder.decode(node))
    return decoder.decode(document["root"])
