"""Row output: a truncated table for a terminal, JSON Lines for a pipe, or a file."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from groundling.data.column_table import format_cell
from groundling.data.output import Output
from groundling.data.safe_writes import replace_file
from groundling.data.schema import Row

MAX_DISPLAY_ROWS = 20
MAX_CELL_LENGTH = 200
_SCORE_PREFIXES = ("iou", "correlation", "match", "value", "shuffled")  # of columns shown to 3 decimals


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters other than ZWJ and ZWNJ, so that data cannot control the terminal."""
    return "".join(
        char if char.isprintable() or char in "\u200c\u200d" else ascii(char)[1:-1] for char in text
    )


def _format_cell(column: str, value: Any) -> str:
    if isinstance(value, float) and column.startswith(_SCORE_PREFIXES):
        text = format_cell(f"{value:.3f}")
    elif isinstance(value, int | float) and (column == "confidence" or column.startswith("success")):
        text = f"{value:.0%}"
    else:
        text = format_cell(value)
    return escape_control_characters(text if len(text) <= MAX_CELL_LENGTH else f"{text[:MAX_CELL_LENGTH]}...")


def print_table(rows: Iterable[Row], columns: Sequence[str]) -> None:
    """Print the first `MAX_DISPLAY_ROWS` rows, with those of `columns` that have a value in them."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = iter(rows)
    displayed_rows = list(islice(rows, MAX_DISPLAY_ROWS))
    omitted_count = sum(1 for _ in rows)
    nonempty_columns = [name for name in columns if any(row.get(name) is not None for row in displayed_rows)]
    table = Table(
        box=box.SIMPLE_HEAD,
        caption=f"and {omitted_count:,} more; pass -o to keep them all" if omitted_count else None,
    )
    for name in nonempty_columns:
        table.add_column(name, overflow="fold")
    for row in displayed_rows:
        table.add_row(*(Text(_format_cell(name, row.get(name))) for name in nonempty_columns))
    if displayed_rows:
        Console().print(table)


def write_to_pipe(output: Output) -> None:
    """Write JSON Lines to standard output, without the warning about lost formatting."""
    replace(output, report_loss=lambda message: None).write_file(sys.stdout.buffer, Path("rows.jsonl"))


def output_rows(
    rows: Iterable[Row], columns: Sequence[str], output_path: Path | None, exit_stack: ExitStack
) -> None:
    """Write `rows` to `output_path`, which is replaced when `exit_stack` closes, or else to standard output.

    `columns` selects the columns only if standard output is a terminal.
    """
    if output_path:
        Output.from_rows(rows).write_file(exit_stack.enter_context(replace_file(output_path)), output_path)
    elif sys.stdout.isatty():
        print_table(rows, columns)
    else:
        write_to_pipe(Output.from_rows(rows))
