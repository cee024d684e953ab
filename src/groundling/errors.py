"""The error for invalid input, and helpers that compose its messages."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class InputError(ValueError):
    """Invalid input. The message is one line, with the location, the cause and the remedy."""


class NotFittedError(InputError):
    """A method needs a fitted job, and `fit` has not been called."""


def import_optional(module: str, extra: str) -> Any:
    """Import `module`, or raise an `InputError` that names the `extra` that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}; install it with pip install 'groundling[{extra}]'"
        ) from None


def is_torch_installed() -> bool:
    return find_spec("torch") is not None


def require_torch() -> None:
    """Call it before importing a module that needs PyTorch, so that its absence names the extra."""
    import_optional("torch", "torch")


def find_closest_match(name: str, choices: Iterable[str]) -> str | None:
    """The choice that `name` is most likely a misspelling of."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.7)
    return by_folded[matches[0]] if matches else None


def create_unknown_name_error(category: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`."""
    names = sorted(choices)
    suggestion = find_closest_match(name, names)
    remedy = f"did you mean {suggestion!r}?" if suggestion else f"choose from {', '.join(names)}"
    return InputError(f"there is no {category} {name!r}; {remedy}")


def find_similar_names(name: str, choices: Iterable[str], count: int = 3) -> list[str]:
    """The choices most like `name`, with those that end in it first."""

    def compute_similarity(choice: str) -> tuple[bool, float]:
        query, candidate = name.casefold(), choice.casefold()
        return candidate.endswith(query), SequenceMatcher(None, query, candidate).ratio()

    return sorted(choices, key=compute_similarity, reverse=True)[:count]
