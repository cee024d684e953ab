"""A table with a row for each example: texts, tokens, or a 0/1 column for each concept."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from scipy import sparse

from groundling.data.array_types import IntArray
from groundling.data.arrow_columns import factorize_column
from groundling.data.column_table import format_normalized_cell
from groundling.data.reading import read, to_rows
from groundling.data.rows import RowSource, iterate_values
from groundling.data.schema import truncate_repr
from groundling.errors import InputError

TEXT_FIELDS = (("token",), ("premise", "hypothesis"), ("text",))
_DIGIT_BY_WORD = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_BLANK_CODE = -1
_NON_BINARY_CODE = 2


def _parse_binary(text: str) -> int:
    try:
        number = float(_DIGIT_BY_WORD.get(text.strip().casefold(), text).replace(",", "."))
    except ValueError:
        return _NON_BINARY_CODE
    return int(number) if number in (0, 1) else _NON_BINARY_CODE


@dataclass
class ProbeTable:
    source: RowSource

    @staticmethod
    def from_data(data: Any, encoding: str = "utf-8") -> ProbeTable:
        """Build the table from a file path, rows or a data frame."""
        is_file = isinstance(data, str | PathLike)
        rows = read(data, encoding=encoding, job="probe") if is_file else to_rows(data, "probe")
        if len(rows.sources) != 1 or not len(rows):
            raise InputError("the probe must be one table, with at least one row")
        return ProbeTable(rows.sources[0])

    def __len__(self) -> int:
        return len(self.source)

    def __str__(self) -> str:
        return self.source.name or "the table"

    def factorize_column(self, name: str) -> tuple[IntArray, list[str]]:
        """Return each cell's code (-1 for a blank), and the distinct texts of the column `name`."""
        return factorize_column(self.source.get_columns([name])[name])

    def get_texts(self, name: str) -> list[str]:
        return [
            format_normalized_cell(value) for value in iterate_values(self.source.get_columns([name])[name])
        ]

    def find_column(self, *candidates: str) -> str | None:
        """Return the first of `candidates` that is a column, ignoring letter case, or None."""
        names = {str(name).strip().casefold(): name for name in self.source.all_columns}
        return next((names[name] for name in candidates if name in names), None)

    def _is_binary_column(self, name: str) -> bool:
        return _NON_BINARY_CODE not in map(_parse_binary, self.factorize_column(name)[1])

    @cached_property
    def text_columns(self) -> tuple[str, ...]:
        """The columns that hold text. A binary column is a concept, whatever its name."""
        for fields in TEXT_FIELDS:
            if fields[0] in self.source.all_columns and not self._is_binary_column(fields[0]):
                if fields[-1] not in self.source.all_columns:
                    raise InputError(
                        f"{self}: there is a column 'premise' and no 'hypothesis'; "
                        "add it, or rename 'premise' to 'text'"
                    )
                return fields
        return ()

    def compute_group_ids(self) -> IntArray | None:
        """Return each row's group for held-out splits, or None if the rows have no groups.

        Rows are grouped by document, photo or image, or else by equal premise or text.
        """
        name = self.find_column("document", "photo", "image")
        if name is None or self._is_binary_column(name):
            if self.text_columns == ("token",):
                raise InputError(f"{self}: tokens need a column of document ids; name it document")
            return self.factorize_column(self.text_columns[0])[0] if self.text_columns else None
        codes, _ = self.factorize_column(name)
        if codes.min() < 0:
            raise InputError(
                f"{self.source.get_location(int(codes.argmin()))}: the {name} is blank; set it in every row"
            )
        return codes

    def parse_binary_columns(self) -> tuple[list[str], Any, list[str]]:
        """Return the binary columns' names, their sparse (rows, columns) matrix, and the other names."""
        names = []
        columns = []
        other_names = []
        reserved_names = {*self.text_columns, "label"} if self.text_columns else set()
        # Sorted, so that the file's column order cannot break ties between concepts.
        for name in sorted(set(self.source.all_columns) - reserved_names, key=str):
            codes, texts = self.factorize_column(name)
            values = np.array([*map(_parse_binary, texts), _BLANK_CODE], np.int8)[codes]
            is_non_binary = values == _NON_BINARY_CODE
            if not texts or (
                is_non_binary.any() and is_non_binary.sum() > 0.1 * (values != _BLANK_CODE).sum()
            ):
                other_names.append(str(name))
                continue
            # In a column of ones and blanks, a blank is 0. In a column that also has zeros, it is ambiguous.
            if len(invalid_rows := np.flatnonzero(is_non_binary | ((values == _BLANK_CODE) & (0 in values)))):
                row_index = invalid_rows[0]
                cell_text = (
                    truncate_repr(texts[codes[row_index]], 30) if is_non_binary[row_index] else "blank"
                )
                raise InputError(
                    f"{self.source.get_location(row_index)}: the concept {name!r} is {cell_text}; "
                    "write 0 or 1"
                )
            names.append(str(name).strip())
            columns.append(np.flatnonzero(values == 1).astype(np.int32))
        column_offsets = np.cumulative_sum([*map(len, columns)], dtype=np.int64, include_initial=True)
        rows = np.concatenate([np.empty(0, np.int32), *columns])
        return (
            names,
            sparse.csc_array((np.ones(len(rows), bool), rows, column_offsets), (len(self), len(names))),
            other_names,
        )
