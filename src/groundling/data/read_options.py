"""Options for reading files, and the hints that a file gives about its decimal mark."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from groundling.errors import InputError

DECIMAL_MARKS = (".", ",")


@dataclass(frozen=True)
class ReadOptions:
    """`decimal` is the decimal mark of number columns that fit both marks, or None to reject those."""

    encoding: str = "utf-8"
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise InputError(f"decimal must be '.' or ',', got {self.decimal!r}; pass one of those")


@dataclass(frozen=True)
class DecimalHints:
    """Evidence from outside a number column about its decimal mark."""

    explicit_mark: str | None = None  # from the `decimal` option
    # The file format's usual mark, or None where both are common. Rows from Python use a point.
    default_mark: str | None = "."
    get_table_columns: Callable[[], Iterable[Any]] = field(default=tuple, repr=False, compare=False)
