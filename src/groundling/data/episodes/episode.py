"""Episodes: steps and actions as arrays, with their goal, plan and labeled spans."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float32Array
from groundling.data.cell_values import is_missing, to_json
from groundling.data.episodes.span_trimming import TrimReason, trim_spans
from groundling.data.schema import truncate_repr
from groundling.errors import InputError

MAX_CHANNELS = 4096
_COUNTER_WORDS = (
    r"index|idx|ids?|frames?|steps?|timesteps?|t|ts|times?|timestamps?|stamp|date|datetime|elapsed"
)
_UNIT_WORDS = r"s|secs?|seconds|ms|millis|us|ns|no|num|number|count|utc"
_COUNTER_PATTERN = re.compile(
    rf"((.+ )?(index|idx|id|time|timestamp)|{_COUNTER_WORDS})( ({_UNIT_WORDS}))?|unnamed \d+|seconds|row|"
)


def is_counter_column(name: str) -> bool:
    """Whether the column `name` denotes an index or a time, which is not a signal."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return _COUNTER_PATTERN.fullmatch(" ".join(words)) is not None


def matches_any_pattern(name: str, patterns: Iterable[str]) -> bool:
    """Whether the channel `name` matches a glob in `patterns`, or belongs to a vector that one names."""
    names = {name.casefold(), name.casefold().removeprefix("actions.")}
    folded_patterns = [pattern.casefold() for pattern in patterns]
    return any(
        candidate == pattern or fnmatchcase(candidate, pattern) or candidate.startswith(f"{pattern}.")
        for pattern in folded_patterns
        for candidate in names
    )


class Span(NamedTuple):
    """A labeled range of steps, from `start` inclusive to `end` exclusive."""

    start: int
    end: int
    text: str


@dataclass(frozen=True, eq=False, repr=False)
class TimeSeries(Sequence[Any]):
    """One value per step, split into numeric channels and a symbol. As a NumPy array, it is `numbers`."""

    numbers: Float32Array  # steps x channels; NaN is missing
    channels: Sequence[str]  # "" for a bare number, "0" in a vector, "speed" or "pose.0" in a record
    codes: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))  # into `symbols`
    symbols: Sequence[str] = ()  # JSON text
    times: NDArray[np.float64] | None = None  # of each step, where a data set records them

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> TimeSeries: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return TimeSeries(self.numbers[index], self.channels, self.codes[index], self.symbols)
        numbers = self.numbers[index].tolist()
        symbolic_value = get_symbolic_value(self, index)
        if not self.symbols:
            return numbers
        return dict(zip(self.channels, numbers, strict=True)) | symbolic_value if numbers else symbolic_value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numbers, dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self.tolist() == list(other)

    def __repr__(self) -> str:
        suffix = " and words" if self.symbols else ""
        return f"<{len(self):,} steps of {len(self.channels)} numbers{suffix}>"

    def tolist(self) -> list[Any]:
        return list(self) if self.symbols else self.numbers.tolist()

    def decode_symbols(self) -> list[str]:
        return [self.symbols[code] for code in self.codes.tolist()]

    @staticmethod
    def from_symbols(texts: Sequence[str]) -> TimeSeries:
        code_by_text: dict[str, int] = {}
        codes = np.array([code_by_text.setdefault(text, len(code_by_text)) for text in texts], np.int32)
        return TimeSeries(np.zeros((len(texts), 0), np.float32), (), codes, list(code_by_text))

    @staticmethod
    def from_numbers(values: NDArray[Any]) -> TimeSeries:
        if values.ndim > 1 and (width := values[:1].size) > MAX_CHANNELS:
            raise InputError(f"has {width:,} numbers per step, over {MAX_CHANNELS:,}; use fewer features")
        with np.errstate(over="ignore"):
            numbers = np.asarray(values, np.float32).reshape(len(values), -1)
        return TimeSeries(numbers, [*map(str, range(numbers.shape[1]))] if values.ndim > 1 else [""])

    @staticmethod
    def from_steps(steps: Any, is_discrete: bool = False) -> TimeSeries:
        """Convert an array, or a list of vectors, strings or records.

        With `is_discrete`, bare integers become symbols.
        """
        if isinstance(steps, TimeSeries):
            return steps
        if isinstance(steps, str | bytes | Mapping) or not getattr(steps, "shape", hasattr(steps, "__len__")):
            raise InputError(f"is {truncate_repr(steps, 40)}; pass a list with an item for each step")
        steps = steps if isinstance(steps, Sequence) else np.asarray(steps)
        if getattr(steps, "dtype", np.dtype("O")).kind in "fb" and len(steps):
            return TimeSeries.from_numbers(steps)
        first = next((step for step in steps if not is_missing(step)), None)
        if first is None:
            return TimeSeries(np.zeros((len(steps), 0), np.float32), ())
        if isinstance(first, Mapping):
            return _convert_records(steps)
        if _is_symbolic(first) or (is_discrete and all(isinstance(step, Integral) for step in steps)):
            return TimeSeries.from_symbols([_encode_symbol(step) for step in steps])
        return TimeSeries.from_numbers(_stack_steps(steps, np.shape(np.array(first, object))))


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list | tuple) and any(map(_is_symbolic, value)))


def _encode_symbol(value: Any) -> str:
    try:
        return to_json(None if is_missing(value) else value)
    except TypeError, ValueError, RecursionError:
        raise InputError(f"holds {truncate_repr(value, 40)}; use numbers, text, lists and records") from None


def _stack_steps(steps: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    try:
        return np.asarray(steps, np.float64)
    except TypeError, ValueError, OverflowError:
        values = np.full((len(steps), *shape), np.nan)
    for index, step in enumerate(steps):
        try:
            if not is_missing(step):
                values[index] = np.asarray(step, np.float64).reshape(shape)
        except TypeError, ValueError, OverflowError:
            raise InputError(
                f"has {truncate_repr(step, 40)} at step {index}, unlike its first step; "
                "give every step the same count of numbers, with null for a missing one"
            ) from None
    return values


def _flatten_record(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from _flatten_record(value, f"{prefix}{name}.")
        elif not is_missing(value):
            yield f"{prefix}{name}", value


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and (value[0] is None or _is_numeric(value[0]))
    return isinstance(value, Real) or getattr(value, "dtype", np.dtype("O")).kind in "fiub"


def _convert_records(steps: Any) -> TimeSeries:
    columns: dict[str, list[Any]] = {}
    symbol_texts = []
    for index, step in enumerate(steps):
        if not (isinstance(step, Mapping) or is_missing(step)):
            raise InputError(
                f"has {truncate_repr(step, 40)} at step {index}; make every step a record, or none"
            )
        symbolic_fields = {}
        for name, value in _flatten_record(step if isinstance(step, Mapping) else {}):
            if _is_numeric(value):
                if name not in columns:
                    columns[name] = [None] * len(steps)
                columns[name][index] = value
            else:
                symbolic_fields[name] = value
        symbol_texts.append(_encode_symbol(symbolic_fields))
    blocks = {
        name: _stack_steps(values, np.shape(next(value for value in values if value is not None)))
        for name, values in columns.items()
    }
    return concatenate_channels(
        blocks, TimeSeries.from_symbols(symbol_texts) if set(symbol_texts) != {"{}"} else None, len(steps)
    )


def concatenate_channels(
    blocks: Mapping[str, NDArray[Any]], symbolic_series: TimeSeries | None, length: int
) -> TimeSeries:
    """Concatenate the named arrays `blocks`, each of `length` steps, with the symbols of `symbolic_series`.

    Counter columns, and blocks of over `MAX_CHANNELS` numbers per step such as images, are omitted.
    """
    parts = {
        name: TimeSeries.from_numbers(block)
        for name, block in blocks.items()
        if not (name and is_counter_column(name)) and block[:1].size <= MAX_CHANNELS
    }
    channels = [f"{name}.{channel}".strip(".") for name, part in parts.items() for channel in part.channels]
    numbers = np.hstack([np.zeros((length, 0), np.float32), *(part.numbers for part in parts.values())])
    return (
        TimeSeries(numbers, channels, symbolic_series.codes, symbolic_series.symbols)
        if symbolic_series
        else TimeSeries(numbers, channels)
    )


def find_label_spans(codes: NDArray[np.integer], texts: Sequence[str | None]) -> list[Span]:
    """Return a span for each run of equal `texts[code]`. A negative code or a blank text is a gap."""
    first_code_by_text = {text: code for code, text in reversed([*enumerate(texts)])}
    codes = np.array([*(first_code_by_text[text] if text and text.strip() else -1 for text in texts), -1])[
        np.maximum(codes, -1)
    ]
    boundaries = np.flatnonzero(np.diff(codes, prepend=-2, append=-2)).tolist()
    return [
        Span(start, end, texts[codes[start]] or "")
        for start, end in pairwise(boundaries)
        if codes[start] >= 0
    ]


def get_symbolic_value(series: TimeSeries, step: int) -> Any:
    """Return the non-numeric part of `series` at the index `step`, or None if it has no symbols."""
    return json.loads(series.symbols[series.codes[step]]) if series.symbols else None


class EpisodePrediction(NamedTuple):
    """An episode's spans, or else a plan for its goal. Only a user's span has a confidence of 1."""

    spans: Sequence[Span] = ()
    confidences: Sequence[float] = ()
    plan: Sequence[str] = ()
    confidence: float | None = None  # None if nothing was predicted
    alternatives: Sequence[Any] = ()  # ranked texts for each span, or ranked plans


@dataclass(frozen=True, eq=False)
class Episode:
    name: str
    steps: TimeSeries | None = None
    actions: TimeSeries | None = None
    goal: str = ""
    plan: Sequence[str] = ()
    spans: Sequence[Span] = ()  # labeled by the user; sorted, possibly with gaps
    fps: float | None = None
    times: NDArray[np.float64] | None = None  # of each step, in seconds from the first
    location: str = ""  # the file and row, for errors
    trim_reasons: Sequence[TrimReason] = ()  # one for each span that `validate_and_trim` trimmed

    def __len__(self) -> int:
        return len(self.actions or self.steps or ())

    def __deepcopy__(self, memo: dict[int, Any]) -> Episode:
        return self

    @property
    def series(self) -> dict[str, TimeSeries]:
        """The steps and the actions that exist, by name, without any observation after the last action."""
        series_by_name = {"steps": self.steps, "actions": self.actions}
        return {name: series[: len(self)] for name, series in series_by_name.items() if series}

    @property
    def sentences(self) -> list[str]:
        return [span.text for span in self.spans] or list(self.plan)

    @property
    def boundary_times(self) -> NDArray[np.float64] | None:
        """The start time of each step and the end time of the last, in seconds, or None if unknown."""
        if self.times is None or len(self) < 2:
            return np.arange(len(self) + 1) / self.fps if self.fps else None
        return np.append(self.times, self.times[-1] + np.median(np.diff(self.times)))[: len(self) + 1]

    @property
    def is_fully_labeled(self) -> bool:
        return bool(self.spans) and sum(span.end - span.start for span in self.spans) == len(self)

    def build_error(self, message: str) -> InputError:
        prefix = f"{self.location}, " if self.location else ""
        return InputError(f"{prefix}episode {self.name}: {message}")

    def validate_and_trim(self) -> Episode:
        """Validate the episode, and return it with the rounding errors of its spans trimmed."""
        if self.steps and self.actions and len(self.steps) - len(self.actions) not in (0, 1):
            raise self.build_error(
                f"there are {len(self.steps):,} steps and {len(self.actions):,} actions; "
                "provide one action for each step"
            )
        if len(self) and all(
            not series.symbols and np.isnan(series.numbers).all() for series in self.series.values()
        ):
            raise self.build_error("all its values are missing; add values, or remove the episode")
        if len(self) and len(self.plan) > len(self):
            raise self.build_error(
                f"its plan has {len(self.plan):,} sentences, and it has only {len(self):,} steps; "
                "shorten the plan"
            )
        try:
            spans, reasons = trim_spans(self.spans, len(self), self.fps)
        except InputError as error:
            raise self.build_error(str(error)) from None
        return replace(self, spans=spans, trim_reasons=(*self.trim_reasons, *reasons)) if self.spans else self
