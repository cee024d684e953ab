"""String encodings of the values that rules contain and words refer to.

A *symbol* is the canonical JSON text of a cell or a key, such as `"red"` or `3`.
A *position* starts with `#`: `#2` is the second item or a count of two, `#-1` is the last item, and `#odd`
is every other item.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import Any

FIRST = "#1"
LAST = "#-1"
EMPTY = "#empty"  # the symbol of an empty line's single site

_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_symbol(value: Any) -> str:
    """Return the canonical JSON of `value`: keys are sorted, `1.0` becomes `1`, and `true` stays `true`."""
    if type(value) is str:
        return _encode_scalar(value)
    if isinstance(value, list):
        return f"[{','.join(map(to_symbol, value))}]"
    if isinstance(value, dict):
        fields = (f"{_encode_scalar(key)}:{to_symbol(value[key])}" for key in sorted(value))
        return f"{{{','.join(fields)}}}"
    return _encode_scalar(value)


@lru_cache(maxsize=1 << 16, typed=True)
def _encode_scalar(value: str | float | None) -> str:
    return _encode_json(int(value) if isinstance(value, float) and value.is_integer() else value)


def iter_leaves(value: Any) -> Iterator[Any]:
    """Yield every scalar in `value`, depth first."""
    if isinstance(value, list | dict):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_leaves(child)
    else:
        yield value


def has_real_numbers(value: Any) -> bool:
    return any(type(leaf) is float and not leaf.is_integer() for leaf in iter_leaves(value))


@lru_cache(maxsize=1 << 12)
def extract_strings(symbol: str) -> list[str]:
    """Return up to three string leaves of a small list or record, which a command is likely to quote."""
    leaves = iter_leaves(json.loads(symbol)) if is_container(symbol) and len(symbol) < 200 else ()
    return list(dict.fromkeys(to_symbol(leaf) for leaf in leaves if isinstance(leaf, str) and leaf))[:3]


def substitute_symbol(value: Any, old: str, new: str) -> Any:
    if isinstance(value, list):
        return [substitute_symbol(child, old, new) for child in value]
    if isinstance(value, dict):
        return {key: substitute_symbol(child, old, new) for key, child in value.items()}
    return json.loads(new) if to_symbol(value) == old else value


@lru_cache(maxsize=1 << 14)
def to_position(number: int) -> str:
    return f"#{number}"


def is_position(value: str) -> bool:
    return value[0] == "#"


def is_number(value: str) -> bool:
    return value[0] in "-0123456789"


def is_container(value: str) -> bool:
    return value[0] in "[{"


def is_ordinal(value: str) -> bool:
    """Return whether `value` is a position that counts from the start, such as `#2`."""
    return value[0] == "#" and value[1].isdigit()


def resolve_position(position: str, length: int) -> int | None:
    """Return the zero-based index of `position` among `length` items, or None if it has none."""
    if not (is_position(position) and is_number(position[1:])):
        return None
    number = int(position[1:])
    index = number - 1 if number > 0 else length + number
    return index if 0 <= index < length else None


@lru_cache(maxsize=1 << 16)
def get_surface_form(value: str) -> str:
    """Return `value` as it would be typed in a command, case-folded; `""` for a non-ordinal position."""
    if is_position(value):
        return value[1:] if is_ordinal(value) else ""
    return (json.loads(value) if value[0] == '"' else value).casefold()


def format_value(value: str) -> str:
    """Return `value` as it is displayed in a rule's description."""
    if not is_position(value):
        return value
    if value == LAST:
        return "last"
    return f"{value[2:]} from the end" if value[1] == "-" else value[1:]


@lru_cache(maxsize=1 << 18)
def compute_stable_hash(*parts: str) -> int:
    """Return a 62-bit hash of `parts` that is the same in every process. Saved models depend on it."""
    digest = blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2
