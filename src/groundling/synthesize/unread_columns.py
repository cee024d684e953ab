"""Keeping the columns that a program does not read out of models and reports."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from groundling.synthesize.programs.interpreter import Interpreter
from groundling.synthesize.programs.terms import Term
from groundling.synthesize.tasks import Task


class _RecordingRow(dict[str, Any]):
    """A row that adds each key that is looked up to `read_keys`."""

    def __init__(self, cells: dict[str, Any], read_keys: set[str]) -> None:
        super().__init__(cells)
        self._read_keys = read_keys

    def __getitem__(self, key: str) -> Any:
        self._read_keys.add(key)
        return super().__getitem__(key)


def has_named_inputs(task: Task) -> bool:
    return any(isinstance(input_value, dict) for input_value, _ in task.examples)


def list_columns(task: Task) -> set[str]:
    """Return the input columns that any example has."""
    return {name for input_value, _ in task.examples if isinstance(input_value, dict) for name in input_value}


def list_common_columns(task: Task) -> set[str]:
    """Return the input columns that every example has."""
    return list_columns(task).intersection(
        *(input_value for input_value, _ in task.examples if isinstance(input_value, dict))
    )


def select_columns(task: Task, names: Collection[str] | None) -> Task:
    """Return `task` with only the input columns `names`, or with all of them if `names` is None."""

    def select_cells(input_value: Any) -> Any:
        is_selected = names is not None and isinstance(input_value, dict)
        return (
            {name: cell for name, cell in input_value.items() if name in (names or ())}
            if is_selected
            else input_value
        )

    return replace(
        task, examples=[(select_cells(input_value), output) for input_value, output in task.examples]
    )


def find_read_columns(task: Task, program: Term, interpreter: Interpreter) -> set[str] | None:
    """Return the input columns that `program` needs to reproduce the examples, or None for all of them."""
    read_keys: set[str] = set()
    with interpreter.watchdog.limit_memory():
        for input_value, _ in task.decode_examples(interpreter.domain):
            if isinstance(input_value, dict):
                interpreter.run_program(program, _RecordingRow(input_value, read_keys))
    try:
        examples = select_columns(task, read_keys).decode_examples(interpreter.domain)
    except LookupError, ValueError:  # from a user's `read_input` that needs other columns
        return None
    return read_keys if interpreter.satisfies_examples(program, examples) else None
