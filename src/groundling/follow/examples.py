"""Parsing and validation of rows, given as transitions or as a log of states."""

import json
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from groundling.data.cell_values import is_missing, to_json
from groundling.data.reading import Data, ensure_reiterable, stream_rows
from groundling.data.rows import RowLocation
from groundling.data.schema import Row, truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError
from groundling.follow.state.views import MAX_CELLS, ViewCache

MAX_DEPTH = 32
MAX_STATE_CHARACTERS = 1_000_000
MAX_COMMAND_CHARACTERS = 5_000
INCREMENTAL_COLUMN = "incremental"  # the column that marks a row which `fit` passes to `teach`


@serializable(
    "follow.example",
    {"before": "before", "text": "text", "after": "after", "speaker": "speaker"},
    intern=True,
)
class TransitionExample(NamedTuple):
    """A transition. The states are JSON text, which is compact and unaffected by mutation of the input."""

    before: str
    text: str  # empty in an unlabeled transition
    after: str  # empty in a query
    speaker: str

    def __deepcopy__(self, memo: dict[int, Any]) -> TransitionExample:
        return self

    def create_views(self) -> tuple[ViewCache, ViewCache]:
        return ViewCache(json.loads(self.before)), ViewCache(json.loads(self.after))


class Prediction(NamedTuple):
    """A predicted next state. The field names are output columns."""

    after: Any
    rule: str
    confidence: float


class UnsupportedStateError(InputError):
    """The `neural` method cannot represent a state. `pair` is the state's transition, if known."""

    def __init__(self, reason: str, pair: tuple[Any, Any] | None = None) -> None:
        super().__init__(reason)
        self.pair = pair


def _parse_state(row: Row, column: str, location: RowLocation) -> str:
    if is_missing(row.get(column)):
        raise InputError(f"{location}: {column!r} is blank; give the state, or remove the row")
    try:
        text = to_json(row[column])
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{location}: {column!r} is not a JSON value ({error}); use lists, dicts, text and finite numbers"
        ) from None
    might_be_large = len(text) > MAX_CELLS or text.count("[") + text.count("{") > MAX_DEPTH
    if might_be_large and (exceeded_limit := _find_exceeded_limit(text)):
        raise InputError(
            f"{location}: {column!r} has more than {exceeded_limit}; keep only the part that commands change"
        )
    return text


def _find_exceeded_limit(state_json: str) -> str | None:
    """Return a description of the size limit that `state_json` exceeds, or None."""
    if len(state_json) > MAX_STATE_CHARACTERS:
        return f"{MAX_STATE_CHARACTERS:,} characters"
    nodes = [json.loads(state_json)]
    cell_count = len(nodes[0]) if isinstance(nodes[0], str) else 0
    for _ in range(MAX_DEPTH + 1):
        containers = [node for node in nodes if isinstance(node, list | dict) and node]
        cell_count += len(nodes) - len(containers) if state_json[0] != '"' else 0
        if cell_count > MAX_CELLS:
            return f"{MAX_CELLS:,} cells"
        if not containers:
            return None
        nodes = [
            child for node in containers for child in (node.values() if isinstance(node, dict) else node)
        ]
    return f"{MAX_DEPTH} levels of nesting"


def _parse_text(row: Row, column: str, location: RowLocation) -> str:
    """Return `row[column]` as normalized text. It may be a number, as spreadsheets convert digits."""
    value = row.get(column)
    if is_missing(value):
        return ""
    if isinstance(value, list | tuple | dict | bytes):
        raise InputError(f"{location}: {column!r} is {truncate_repr(value, 40)}; give it as one string")
    raw_text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    text = " ".join(unicodedata.normalize("NFKC", raw_text).split())
    if len(text) > MAX_COMMAND_CHARACTERS:
        raise InputError(
            f"{location}: {column!r} has more than {MAX_COMMAND_CHARACTERS:,} characters; shorten it"
        )
    return text


def _parse_example(row: Row, location: RowLocation, after: str = "") -> TransitionExample:
    before = _parse_state(row, "before" if "before" in row else "state", location)
    return TransitionExample(
        before, _parse_text(row, "text", location), after, _parse_text(row, "speaker", location)
    )


def _has_outcome(row: Row) -> bool:
    return not is_missing(row.get("after")) and row.get("filled") is not True


def is_incremental(row: Row) -> bool:
    return str(row.get(INCREMENTAL_COLUMN)).casefold() == "true"  # a CSV cell is text


def _get_episode_key(row: Row, location: RowLocation) -> tuple[str, str] | None:
    """Return the (source, episode) of a log row, or None for a transition row."""
    return None if "before" in row else (location.source_name, _parse_text(row, "episode", location))


def iter_transitions(data: Data) -> Iterator[TransitionExample]:
    """Yield every transition whose outcome is given. In a log, the outcome is the episode's next state."""
    return (example for example, _, _ in iter_located_transitions(data))


def iter_located_transitions(data: Data) -> Iterator[tuple[TransitionExample, Row, RowLocation]]:
    """Yield the results of `iter_transitions`, each with the row that gave its outcome and its location."""
    pending_by_episode: dict[tuple[str, str], TransitionExample] = {}
    for row, location in stream_rows(data, "follow"):
        example = _parse_example(
            row, location, _parse_state(row, "after", location) if _has_outcome(row) else ""
        )
        episode = _get_episode_key(row, location)
        if episode in pending_by_episode:
            yield pending_by_episode.pop(episode)._replace(after=example.before), row, location
        if example.after:
            yield example, row, location
        elif episode:
            pending_by_episode[episode] = example


def iter_queries(data: Data) -> Iterator[tuple[Row, RowLocation, TransitionExample | None]]:
    """Yield (row, location, query) for every row. The query is None unless a command lacks its outcome."""
    data = ensure_reiterable(data, "follow")

    @cache
    def get_last_locations() -> set[RowLocation]:
        last_by_episode = {
            _get_episode_key(row, location): location for row, location in stream_rows(data, "follow")
        }
        return set(last_by_episode.values())

    for row, location in stream_rows(data, "follow"):
        lacks_outcome = not (_has_outcome(row) or is_missing(row.get("text")))
        is_query = lacks_outcome and ("before" in row or location in get_last_locations())
        yield row, location, _parse_example(row, location) if is_query else None
