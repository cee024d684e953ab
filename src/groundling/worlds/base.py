"""The element type of every world's infinite stream."""

from typing import Any, NamedTuple


class Event(NamedTuple):
    """A state transition, with the words of the command that describes it."""

    before: Any
    words: list[str]
    after: Any
