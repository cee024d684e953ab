"""Each job's column schemas, and the mapping of a user's column names to them."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from enum import Enum, auto
from typing import Any

from groundling.errors import InputError, create_unknown_name_error

Row = dict[str, Any]


class ColumnType(Enum):
    TEXT = auto()  # in a workbook, as the sheet displays it
    VALUE = auto()  # as it is stored, for the job to interpret
    STATE = auto()  # JSON if any cell of any such column looks like it, and otherwise text
    STEPS = auto()  # JSON if any of its own cells looks like it
    JSON = auto()
    NUMBER = auto()
    BOOLEAN = auto()


# Columns that jobs add. These names are reserved only in a table that has the column `filled`.
OUTPUT_COLUMNS = {
    "rule": ColumnType.TEXT,
    "best": ColumnType.TEXT,
    "doubtful": ColumnType.BOOLEAN,
    "translated": ColumnType.TEXT,
    "unexplained": ColumnType.BOOLEAN,
    "rivals": ColumnType.JSON,
    "posterior": ColumnType.JSON,
    "span_confidence": ColumnType.JSON,
    "confidence": ColumnType.NUMBER,
    "alternatives": ColumnType.JSON,
    "filled": ColumnType.BOOLEAN,
    "written": ColumnType.TEXT,
}


@dataclass(frozen=True)
class RowSchema:
    """One accepted set of columns for a job's rows. The first, `key_column`, is required."""

    columns: Mapping[str, ColumnType]
    # Names that resemble common ones, as `steps` does `step`, so that a near match is not a typo.
    typo_exempt_columns: Collection[str] = ()
    allows_mixed_states: bool = False  # one column of states may be plain text while another is JSON

    @property
    def key_column(self) -> str:
        return next(iter(self.columns))


_COMMAND_COLUMNS = {"text": ColumnType.TEXT, "after": ColumnType.STATE, "speaker": ColumnType.TEXT}
_EPISODE_COLUMNS = {
    "episode": ColumnType.TEXT,
    "steps": ColumnType.STEPS,
    "actions": ColumnType.STEPS,
    "goal": ColumnType.TEXT,
    "plan": ColumnType.JSON,
    "spans": ColumnType.JSON,
    "subtask": ColumnType.TEXT,
    "fps": ColumnType.NUMBER,
}
_SPAN_COLUMNS = dict.fromkeys(["text", "episode", "written"], ColumnType.TEXT) | dict.fromkeys(
    ["start", "end", "start_s", "end_s"], ColumnType.VALUE
)
_TASK_COLUMNS = dict.fromkeys(["examples", "inputs", "outputs"], ColumnType.JSON) | dict.fromkeys(
    ["input", "output", "task", "text", "program"], ColumnType.TEXT
)
_MESSAGE_COLUMNS = {"text": ColumnType.TEXT} | dict.fromkeys(
    ["situation", "message", "distractor", "candidates", "chosen", "derivation"], ColumnType.STATE
)
_SCORE_COLUMNS = {"scores": ColumnType.JSON} | dict.fromkeys(["context", "group", "label"], ColumnType.TEXT)
JOB_SCHEMAS = {
    "follow": (
        RowSchema({"before": ColumnType.STATE, **_COMMAND_COLUMNS}),
        RowSchema({"state": ColumnType.STATE, **_COMMAND_COLUMNS, "episode": ColumnType.TEXT}),
    ),
    "segment": tuple(
        RowSchema(
            {key: _EPISODE_COLUMNS[key], **_EPISODE_COLUMNS}, _EPISODE_COLUMNS.keys() - {"spans", "subtask"}
        )
        for key in ("episode", "steps", "actions", "goal")
    ),
    "synthesize": tuple(
        RowSchema({key: _TASK_COLUMNS[key], **_TASK_COLUMNS}, _TASK_COLUMNS.keys() - {"examples"})
        for key in ("examples", "input", "output", "inputs", "task")
    ),
    "match": (RowSchema({"text": ColumnType.TEXT, "label": ColumnType.TEXT}, ("label",)),),
    "translate": tuple(
        RowSchema(
            {key: _MESSAGE_COLUMNS[key], **_MESSAGE_COLUMNS},
            ("text", "candidates", "chosen", "derivation"),
            allows_mixed_states=True,
        )
        for key in ("message", "situation", "text")
    ),
    "rescore": tuple(
        RowSchema(
            {key: _SCORE_COLUMNS[key], **_SCORE_COLUMNS},
            _SCORE_COLUMNS.keys() - ({"context"} if key == "scores" else set()),
        )
        for key in _SCORE_COLUMNS
    ),
}
_PROBE_COLUMNS = dict.fromkeys(
    ["token", "premise", "text", "hypothesis", "document", "label"], ColumnType.TEXT
)
_DESCRIPTION_COLUMNS = dict.fromkeys(["text", "unit", "layer"], ColumnType.TEXT)
_STEP_COLUMNS = {
    "action": ColumnType.VALUE,
    "episode": ColumnType.TEXT,
    "mission": ColumnType.TEXT,
    "step": ColumnType.VALUE,
    "observation": ColumnType.STEPS,
}
AUXILIARY_SCHEMAS = {
    "annotations": (RowSchema(_SPAN_COLUMNS, _SPAN_COLUMNS),),
    "probe": tuple(
        RowSchema({key: ColumnType.TEXT, **_PROBE_COLUMNS}, _PROBE_COLUMNS)
        for key in ("token", "premise", "text")
    ),
    "libraries": (RowSchema({"text": ColumnType.TEXT, "task": ColumnType.TEXT}, ("task",)),),
    "triples": (
        RowSchema(
            {
                "before": ColumnType.JSON,
                "after": ColumnType.JSON,
                "text": ColumnType.TEXT,
                "goal": ColumnType.TEXT,
            }
        ),
    ),
    "demos": tuple(
        RowSchema({key: _STEP_COLUMNS[key], **_STEP_COLUMNS}, _STEP_COLUMNS) for key in ("action", "episode")
    ),
    "prior": (
        RowSchema({"probability": ColumnType.NUMBER, "context": ColumnType.TEXT, "label": ColumnType.TEXT}),
    ),
    "descriptions": (RowSchema(_DESCRIPTION_COLUMNS, _DESCRIPTION_COLUMNS),),
}
# Tables of concepts, inputs or scores may consist entirely of user-defined columns.
SCHEMA_OPTIONAL_JOBS = (None, "probe", "synthesize", "rescore")


def normalize_column_name(name: object) -> str:
    return str(name).strip().casefold()


def _is_similar_name(name: str, column: str) -> bool:
    return sorted(name) == sorted(column) or SequenceMatcher(None, name, column).ratio() >= 0.8


@dataclass(frozen=True)
class ColumnMapper:
    """Maps a user's column names to those of `job`, or of any job if `job` is None."""

    job: str | None = None
    # For each of the job's names, the user's candidates. The first that a table has is used; "" means none.
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if unknown_names := sorted(self.aliases.keys() - self.schema_columns):
            raise create_unknown_name_error("column", unknown_names[0], self.schema_columns)

    @property
    def schemas(self) -> tuple[RowSchema, ...]:
        return (JOB_SCHEMAS | AUXILIARY_SCHEMAS)[self.job] if self.job else sum(JOB_SCHEMAS.values(), ())

    @property
    def schema_columns(self) -> set[str]:
        return {name for schema in self.schemas for name in schema.columns}

    def resolve_aliases(self, names: Iterable[object]) -> dict[str, str]:
        """Return the user's name, among `names`, for each of the job's aliased columns.

        `map_names` exchanges the two names, so that a user's column that has the job's name is preserved.
        """
        original_by_normalized = {normalize_column_name(name): str(name) for name in names}
        resolved_aliases = {}
        for job_name, candidates in self.aliases.items():
            present = [
                original_by_normalized[normalize_column_name(name)]
                for name in candidates
                if name and normalize_column_name(name) in original_by_normalized
            ]
            if present or (candidates[0] and job_name not in original_by_normalized):
                resolved_aliases[job_name] = present[0] if present else candidates[0]
        return resolved_aliases

    def find_schema(self, names: Collection[str]) -> RowSchema | None:
        """Return the first schema whose key is in `names`. With no job, prefer the most matching names."""
        candidates = [schema for schema in self.schemas if schema.key_column in names]
        match_counts = [0 if self.job else len(schema.columns.keys() & names) for schema in candidates]
        return candidates[match_counts.index(max(match_counts))] if candidates else None

    def map_names(self, names: Collection[Any], resolved_aliases: Mapping[str, str]) -> list[Any]:
        """Return `names` with the job's columns under their canonical names, and the others unchanged."""
        renames = dict(resolved_aliases) | {
            normalize_column_name(user_name): job_name for job_name, user_name in resolved_aliases.items()
        }
        names = [renames.get(normalize_column_name(name), name) for name in names]
        # A suffix for seconds is normalized too: "Start (s)" becomes "start_s".
        normalized_names = [
            re.sub(r"(?<=\w)[ (\[-]+s[)\]]?$", "_s", normalize_column_name(name)) for name in names
        ]
        schema = self.find_schema(normalized_names)
        reserved_names = {
            *(schema.columns if schema else ()),
            *(OUTPUT_COLUMNS if "filled" in normalized_names else ()),
        }
        return [
            normalized if normalized in reserved_names else name
            for name, normalized in zip(names, normalized_names, strict=True)
        ]

    def count_schema_columns(self, names: Collection[Any]) -> int:
        """Count the schema columns in the candidate header `names`."""
        mapped_names = self.map_names(names, self.resolve_aliases(names))
        schema = self.find_schema(mapped_names)
        return len(schema.columns.keys() & mapped_names) if schema else 0

    def get_column_types(self, names: Collection[str]) -> dict[str, ColumnType]:
        schema = self.find_schema(names)
        column_types = {**(schema.columns if schema else {}), **(OUTPUT_COLUMNS if "filled" in names else {})}
        return {name: column_type for name, column_type in column_types.items() if name in names}

    def find_state_columns(self, names: Collection[Any]) -> list[Any]:
        """Return those of the user's `names` that map to state columns."""
        mapped_names = self.map_names(names, self.resolve_aliases(names))
        column_types = self.get_column_types(mapped_names)
        return [
            name
            for name, mapped_name in zip(names, mapped_names, strict=True)
            if column_types.get(mapped_name) is ColumnType.STATE
        ]

    def check_names(self, names: Collection[Any], location: object) -> None:
        """Raise `InputError` if the mapped `names` repeat, or lack or misspell a schema column."""
        visited_names = set()
        for name in names:
            if name in visited_names:
                raise InputError(f"{location}: two columns are called {name!r}; rename one")
            visited_names.add(name)
        schema = self.find_schema(names)
        if schema is None and self.job in SCHEMA_OPTIONAL_JOBS:
            return
        expected = schema.columns if schema else [candidate.key_column for candidate in self.schemas]
        exempt_names = {*names, *self.aliases, *(schema.typo_exempt_columns if schema else ())}
        missing_columns = [column for column in expected if column not in exempt_names]
        for column in missing_columns:
            for name in names:
                if name not in expected and _is_similar_name(normalize_column_name(name), column):
                    opt_out_hint = f", or --column {column}= if it is something else" if schema else ""
                    raise InputError(
                        f"{location}: there is no column {column!r}, but there is {name!r}; rename it, "
                        f"or map it with columns= or --column {shlex.quote(f'{column}={name}')}{opt_out_hint}"
                    )
        if schema is None:
            expected_names = " or ".join(repr(self.aliases.get(key, [key])[0] or key) for key in expected)
            raise InputError(
                f"{location}: there is no column {expected_names} among {truncate_repr(list(names))}; "
                f"map one with columns= or --column {self.schemas[0].key_column}=NAME"
            )


def truncate_repr(value: object, length: int = 80) -> str:
    """Return `repr(value)`, truncated to `length` characters for an error message."""
    text = repr(value)
    return text if len(text) <= length else f"{text[: length - 3]}..."
