"""Parsing rows into tasks. A row holds either a whole task (`is_single_row`) or one example."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from groundling.data.cell_values import format_json_error, is_missing, to_json
from groundling.data.column_table import format_normalized_cell
from groundling.data.display_text import get_stored_value
from groundling.data.reading import Data, to_rows
from groundling.data.rows import RowLocation, RowSource
from groundling.data.schema import JOB_SCHEMAS, OUTPUT_COLUMNS, Row, normalize_column_name, truncate_repr
from groundling.errors import InputError, create_unknown_name_error
from groundling.synthesize.programs import type_annotations
from groundling.synthesize.programs.domain import Domain, Example, identity
from groundling.synthesize.tasks import Task
from groundling.synthesize.unread_columns import select_columns

JOB_NAME = "synthesize"
MAX_TASKS = 20_000
MAX_EXAMPLES = 10_000
MAX_JSON_LENGTH = 1_000_000
MAX_DEPTH = 30
MAX_SAMPLED_INPUTS = 60  # query inputs per task, on which its programs are checked for failures
RESERVED_COLUMNS = {*JOB_SCHEMAS[JOB_NAME][0].columns, *OUTPUT_COLUMNS}


class ParsedRow(NamedTuple):
    """An input row, with its parsed examples and query inputs."""

    row: Row
    origin: RowLocation
    task_name: str
    text: str
    is_single_row: bool
    examples: list[Example]
    extra_examples: list[Example]  # from `inputs` and user-provided `outputs`
    query_inputs: list[Any]

    @property
    def has_program(self) -> bool:
        """Whether the row has a user-provided `program`, which is never parsed or run."""
        filled = self.row.get("filled")
        is_predicted = filled is True or (filled is False and not self.is_single_row)
        return not (is_predicted or is_missing(self.row.get("program")))

    @property
    def needs_prediction(self) -> bool:
        return not self.has_program if self.is_single_row else bool(self.query_inputs)


@dataclass
class TaskRows:
    """The examples, descriptions and query inputs of one task, accumulated over its rows."""

    name: str
    origin: str
    is_single_row: bool = False
    needs_prediction: bool = False
    texts: dict[str, None] = field(default_factory=dict)
    # (example, origin) pairs, keyed by the input's JSON.
    examples: dict[str, tuple[Example, str]] = field(default_factory=dict)
    inputs: list[Any] = field(default_factory=list)

    def list_examples(self) -> list[Example]:
        return [example for example, _ in self.examples.values()]

    def add_example(self, example: Example, origin: str) -> None:
        (_, output), first_origin = self.examples.setdefault(
            json.dumps(example[0], sort_keys=True), (example, origin)
        )
        if output != example[1]:
            raise InputError(
                f"{origin}: {truncate_repr(example[0], 40)} gives {truncate_repr(example[1], 40)} here, but "
                f"{truncate_repr(output, 40)} in {first_origin}; correct one, or put them in different tasks"
            )
        if len(self.examples) > MAX_EXAMPLES:
            raise InputError(
                f"{origin}: a task may have at most {MAX_EXAMPLES:,} examples; leave the other outputs blank"
            )

    def merge_with_task(self, previous: Task) -> TaskRows:
        """Return a group with the examples and description of `previous`, followed by those of this one."""
        texts = {previous.text: None} if previous.text else {}
        texts |= {text: None for text in self.texts if text not in previous.text}
        group = TaskRows(self.name, self.origin, texts=texts, inputs=self.inputs)
        new_examples = self.list_examples()
        # An example that is given again with more columns replaces the earlier one.
        superseded = {*map(_get_key, restrict_inputs(new_examples, previous))} - {
            *map(_get_key, new_examples)
        }
        for example in previous.examples:
            if _get_key(example) not in superseded:
                group.add_example(example, "the model")
        for example, origin in self.examples.values():
            group.add_example(example, origin)
        return group

    def is_subset_of(self, task: Task) -> bool:
        task_keys = {*map(_get_key, task.examples)}
        examples = self.list_examples()
        pairs = zip(examples, restrict_inputs(examples, task), strict=True)
        return all(
            _get_key(example) in task_keys or _get_key(restricted) in task_keys
            for example, restricted in pairs
        )

    def to_task(self, domain: Domain) -> Task:
        examples = self.list_examples()
        type = domain.infer_output_type([output for _, output in examples])
        if type is None:
            type_names = " or ".join(map(type_annotations.get_type_name, domain.outputs))
            mismatches = (
                pair
                for pair in self.examples.values()
                if not domain.infer_output_type([examples[0][1], pair[0][1]])
            )
            (_, output), origin = next(mismatches, next(iter(self.examples.values())))
            raise InputError(
                f"{origin}: the output {truncate_repr(output, 40)} has the wrong type; "
                f"a task's outputs must all be {type_names}"
            )
        return Task(examples, " ".join(self.texts), type, self.inputs, self.origin)


def _get_key(example: Example) -> str:
    return json.dumps(example, sort_keys=True)


def restrict_inputs(examples: list[Example], task: Task) -> list[Example]:
    """Return `examples` with only the input columns of `task`, since a saved model lacks the unread ones."""
    names = task.examples[0][0] if task.examples else None
    return select_columns(
        replace(task, examples=examples), names if isinstance(names, dict) else None
    ).examples


def is_input_name(name: str) -> bool:
    return re.fullmatch(r"(?i)\s*input([ _-]?\d+|[ _-].+)?\s*", name) is not None


def _measure_depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [
        item
        for container in level
        if isinstance(container, list | dict)
        for item in (container.values() if isinstance(container, dict) else container)
    ]:
        depth += 1
    return depth


def _normalize_json(value: Any) -> Any:
    if isinstance(value, str) and len(value) <= MAX_JSON_LENGTH:
        return str(value)
    try:
        text = to_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({format_json_error(error)}); convert it") from None
    if len(text) > MAX_JSON_LENGTH or _measure_depth(value := json.loads(text)) > MAX_DEPTH:
        raise ValueError(
            f"is over {MAX_JSON_LENGTH:,} characters or {MAX_DEPTH} levels of JSON; make it smaller"
        )
    return value


@dataclass
class TaskParser:
    domain: Domain
    input_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        self._takes_text = type_annotations.matches_type("", self.domain.input)
        self._returns_text = all(type_annotations.matches_type("", type) for type in self.domain.outputs)

    def _parse_input(self, value: Any) -> Any:
        value = _normalize_json(value)
        domain = self.domain
        if domain.read_input is identity and not type_annotations.matches_type(value, domain.input):
            raise ValueError(f"is not of the type {type_annotations.get_type_name(domain.input)}; correct it")
        decoded = domain.read_input(value)
        return decoded if self._takes_text or decoded is None else value

    def _parse_output(self, value: Any) -> Any:
        return self.domain.read_output(_normalize_json(value))

    def _parse_with_location(
        self, parse_value: Callable[[Any], Any], value: Any, label: str, origin: object
    ) -> Any:
        try:
            return parse_value(value)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{origin}: the {label} {truncate_repr(value, 40)} {error}") from None

    def _parse_example(self, input_value: Any, expected: Any, origin: object) -> Example:
        input_value = self._parse_with_location(self._parse_input, input_value, "input", origin)
        return input_value, self._parse_with_location(self._parse_output, expected, "output", origin)

    def _parse_cell(self, cell: Any, is_text: bool) -> Any:
        """Parse a string cell as JSON, unless `is_text` or it is invalid JSON."""
        cell = cell if is_text else get_stored_value(cell)
        try:
            return json.loads(cell) if isinstance(cell, str) and not is_text else cell
        except ValueError, RecursionError:
            return cell

    def select_input_columns(self, source: RowSource) -> list[str]:
        """Return the columns of `source` that form the input of a row with one example."""
        names = [name for name in source.all_columns if isinstance(name, str)]
        if self.input_columns:
            by_normalized_name = {normalize_column_name(name): name for name in names}
            if unknown_names := [
                name for name in self.input_columns if normalize_column_name(name) not in by_normalized_name
            ]:
                raise create_unknown_name_error("column", unknown_names[0], names)
            return [
                name if name in names else by_normalized_name[normalize_column_name(name)]
                for name in self.input_columns
            ]
        return [*filter(is_input_name, names)] or [name for name in names if name not in RESERVED_COLUMNS]

    def parse_rows(self, data: Data) -> Iterator[ParsedRow]:
        for source in to_rows(data, JOB_NAME).sources:
            is_table = "examples" not in source.all_columns and "inputs" not in source.all_columns
            columns = self.select_input_columns(source) if is_table or "input" in source.all_columns else []
            source.check_computed(name for name in columns if self.input_columns or is_input_name(name))
            read_inputs = _build_input_reader(source, columns)
            for index, (row, origin) in enumerate(source.stream_rows()):
                name, text = (format_normalized_cell(row.get(key)).strip() for key in ("task", "text"))
                if any(not is_missing(row.get(key)) for key in ("examples", "inputs")):
                    yield ParsedRow(row, origin, name, text, True, *self._parse_task_row(row, origin))
                else:
                    yield ParsedRow(
                        row,
                        origin,
                        name,
                        text,
                        False,
                        *self._parse_example_row(row, origin, read_inputs(row, index), is_table),
                    )

    def _parse_task_row(
        self, row: Row, origin: RowLocation
    ) -> tuple[list[Example], list[Example], list[Any]]:
        """Return the `examples`, `extra_examples` and `query_inputs` of a row that holds a whole task."""
        pairs, inputs, outputs = (
            _parse_list(row.get(key), key, origin) for key in ("examples", "inputs", "outputs")
        )
        examples = []
        for number, pair in enumerate(pairs, 1):
            pair = (
                [pair["input"], pair["output"]]
                if isinstance(pair, dict) and pair.keys() == {"input", "output"}
                else pair
            )
            location = f"{origin}, example {number}"
            if len(pair := _parse_list(pair, "an example", location)) != 2:
                raise InputError(
                    f"{location}: {truncate_repr(pair, 40)} is not a pair; write it as [input, output]"
                )
            examples.append(self._parse_example(pair[0], pair[1], location))
        if not outputs or row.get("filled") is True:
            return (
                examples,
                [],
                [
                    self._parse_with_location(self._parse_input, query_input, "input", origin)
                    for query_input in inputs
                ],
            )
        if len(inputs) != len(outputs):
            raise InputError(
                f"{origin}: there are {len(inputs)} inputs and {len(outputs)} outputs; give one for each"
            )
        return (
            examples,
            [
                self._parse_example(input_value, output, origin)
                for input_value, output in zip(inputs, outputs, strict=True)
            ],
            [],
        )

    def _parse_example_row(
        self, row: Row, origin: RowLocation, inputs: Row, is_table: bool
    ) -> tuple[list[Example], list[Example], list[Any]]:
        """Return the `examples`, `extra_examples` and `query_inputs` of a row with one example or query."""
        expected = None if row.get("filled") is True else row.get("output")
        cells = {
            name: None if is_missing(cell) else self._parse_cell(cell, self._takes_text)
            for name, cell in inputs.items()
        }
        is_blank = all(cell is None for cell in cells.values())
        has_only_unknown_columns = (
            is_blank and is_missing(expected) and not row.keys() & (RESERVED_COLUMNS | set(inputs))
        )
        if has_only_unknown_columns or (is_table and not inputs and self.domain.input is not None):
            raise InputError(
                f"{origin}: there is no column 'input' or 'examples' among {truncate_repr(list(row))}; "
                "select yours with input_columns (--column input=NAME)"
            )
        input_value: Any = next(iter(cells.values()), None)
        if len(cells) > 1:
            input_value = cells if self._takes_text else [*cells.values()]
        if not is_missing(expected):
            return (
                [self._parse_example(input_value, self._parse_cell(expected, self._returns_text), origin)],
                [],
                [],
            )
        return (
            [],
            [],
            [] if is_blank else [self._parse_with_location(self._parse_input, input_value, "input", origin)],
        )


def _build_input_reader(source: RowSource, columns: list[str]) -> Callable[[Row, int], Row]:
    """Return a function from a row and its index to its cells in `columns`, as its table displays them."""
    stored = source.stored_table
    if stored is None or columns == ["input"]:  # the file's reader has already formatted `input`
        return lambda row, _: {name: row.get(name) for name in columns}
    displayed = {
        name: stored.format_column(stored.indices[name])
        for name in columns
        if stored.format_column and name in stored.indices
    }

    def read_cell(cell: Any, name: str, index: int) -> Any:
        if name in displayed and get_stored_value(displayed[name][index]) == cell:
            cell = displayed[name][index]
        is_blank = name in stored.uncomputed_rows or (isinstance(cell, str) and cell.isspace())
        return None if is_blank else cell

    return lambda row, index: {name: read_cell(row.get(name), name, index) for name in columns}


def _parse_list(value: Any, label: str, origin: object) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not (is_missing(value) or isinstance(value, list | tuple)):
        raise InputError(f"{origin}: {label} is {truncate_repr(value, 40)}; give a list")
    return [] if is_missing(value) else list(value)


def get_task_key(parsed_row: ParsedRow) -> str | RowLocation:
    """Return the grouping key: the location of a single-row task, and otherwise the task's name."""
    return parsed_row.origin if parsed_row.is_single_row else parsed_row.task_name


def group_rows_by_task(
    parsed_rows: Iterable[ParsedRow], with_extras: bool = True
) -> dict[str | RowLocation, TaskRows]:
    groups: dict[str | RowLocation, TaskRows] = {}
    for parsed_row in parsed_rows:
        if get_task_key(parsed_row) not in groups:
            if len(groups) == MAX_TASKS:
                raise InputError(
                    f"{parsed_row.origin}: a run may have at most {MAX_TASKS:,} tasks; split the file"
                )
            groups[get_task_key(parsed_row)] = TaskRows(
                parsed_row.task_name, str(parsed_row.origin), parsed_row.is_single_row
            )
        group = groups[get_task_key(parsed_row)]
        group.needs_prediction |= parsed_row.needs_prediction
        if parsed_row.text and len(group.texts) < 5:
            group.texts[parsed_row.text] = None
        examples = parsed_row.examples + parsed_row.extra_examples if with_extras else parsed_row.examples
        for number, example in enumerate(examples, 1):
            group.add_example(
                example,
                f"{parsed_row.origin}, example {number}"
                if parsed_row.is_single_row
                else str(parsed_row.origin),
            )
        group.inputs += parsed_row.query_inputs[: MAX_SAMPLED_INPUTS - len(group.inputs)]
    return groups
