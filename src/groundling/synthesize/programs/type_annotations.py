"""Interpreting Python type annotations as the types of a synthesis domain."""

from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, NewType, TypeAliasType, TypeVar, get_args, get_origin


def get_type_name(annotation: Any) -> str:
    """Return the type's unique name. An alias or a `NewType` is distinct from its underlying type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        return "..." if annotation is Ellipsis else str(getattr(annotation, "__name__", repr(annotation)))
    return f"{get_type_name(origin)}[{', '.join(map(get_type_name, arguments))}]"


def is_callable_type(annotation: Any) -> bool:
    return get_origin(annotation) is Callable


def get_type_variables(annotation: Any) -> tuple[TypeVar, ...]:
    if isinstance(annotation, TypeVar):
        return (annotation,)
    return annotation.__parameters__ if get_origin(annotation) else ()


def substitute_type_variables(annotation: Any, assignment: Mapping[TypeVar, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return assignment[annotation]
    variables = get_type_variables(annotation)
    return annotation[*(assignment[variable] for variable in variables)] if variables else annotation


def _resolve_alias(annotation: Any) -> Any:
    while isinstance(annotation, TypeAliasType | NewType):
        annotation = annotation.__supertype__ if isinstance(annotation, NewType) else annotation.__value__
    return annotation


def get_literal_values(annotation: Any) -> tuple[Any, ...]:
    """Return the values of a `Literal` type, or () for any other type."""
    annotation = _resolve_alias(annotation)
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def matches_type(value: Any, annotation: Any) -> bool:
    annotation = _resolve_alias(annotation)
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        return any(type(value) is type(argument) and value == argument for argument in arguments)
    if origin is UnionType:
        return any(matches_type(value, argument) for argument in arguments)
    if origin in (int, float):
        return isinstance(value, int | origin) and not isinstance(value, bool)
    if origin is Any or not isinstance(origin, type | NoneType):
        return True
    if not isinstance(value, origin or NoneType):
        return False
    items: Any = value
    is_uniform = (origin in (list, set, frozenset) and arguments) or arguments[1:] == (Ellipsis,)
    return not is_uniform or all(matches_type(item, arguments[0]) for item in items)
