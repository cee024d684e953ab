"""Parsing of symbolic steps into a head and arguments: "pick up mug" is the head "pick up _" with "mug"."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import IntArray
from groundling.data.episodes.episode import TimeSeries, is_counter_column
from groundling.data.serialization import serializable
from groundling.text.tokenization import tokenize

MAX_HEADS = 128
# A position in a symbol is an argument if this fraction of its values occur in their episode's sentences,
MIN_MENTION_FRACTION = 0.3
# or if this many of its values also occur at another position.
MIN_SHARED_VALUES = 3
ARGUMENT_CHANGE_TYPES = 3  # a step's first argument is absent (0), unchanged (1) or changed (2)
SLOT = "\0"

_PART_PATTERN = re.compile(r"[^\s_()\[\]{},:;|=/]+")
_WORD_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])|_")


class SymbolParts(NamedTuple):
    family: str  # the first part, with a slot for each later part
    values: tuple[str, ...]


class SymbolicAction(NamedTuple):
    head: int
    arguments: tuple[str, ...]


class SymbolSequence(NamedTuple):
    """The symbolic actions of an episode, as arrays with one entry for each step."""

    heads: IntArray
    previous_heads: IntArray  # the first step repeats its own head
    argument_changes: IntArray  # see `ARGUMENT_CHANGE_TYPES`

    @staticmethod
    def from_actions(actions: Sequence[SymbolicAction]) -> SymbolSequence:
        changes = [
            1 + (action.arguments[0] != previous.arguments[0])
            if action.arguments and previous.arguments
            else 0
            for previous, action in zip([*actions[:1], *actions], actions, strict=False)
        ]
        heads = np.array([action.head for action in actions], np.int64)
        return SymbolSequence(heads, np.append(heads[:1], heads[:-1]), np.array(changes, np.int64))


@lru_cache(maxsize=4096)
def split_identifier(value: str) -> tuple[str, ...]:
    """Split `value` into lowercase words: "CounterTop" gives ("counter", "top")."""
    return tuple(token.casefold() for token in tokenize(_WORD_BOUNDARY_PATTERN.sub(" ", value)))


def split_parts(text: str) -> list[str]:
    return _PART_PATTERN.findall(text)


def _map_parts(value: Any, transform: Any) -> Any:
    """Apply `transform` to each part of `value`, in order. A record field or list item is one part."""
    if isinstance(value, str):
        return _PART_PATTERN.sub(lambda match: transform(match[0]), value)
    if isinstance(value, dict):
        return {key: transform(item) if isinstance(item, str) else item for key, item in value.items()}
    if isinstance(value, list):
        return [transform(item) if isinstance(item, str) else item for item in value]
    return value


@lru_cache(maxsize=1 << 16)
def _parse_symbol(symbol: str, head_field: str) -> SymbolParts:
    """Parse the JSON text `symbol`. In a record, `head_field` comes first and the others follow by name."""
    value = json.loads(symbol)
    parts = []
    if isinstance(value, dict):
        keys = sorted(
            (key for key in value if not is_counter_column(key)), key=lambda key: (key != head_field, key)
        )
        value = {key: value[key] for key in keys}

    def mask_part(part: str) -> str:
        parts.append(part)
        return SLOT if len(parts) > 1 else part

    return SymbolParts(json.dumps(_map_parts(value, mask_part)), tuple(parts[1:]))


def _fill_slots(pattern: str, values: Iterable[str]) -> Any:
    remaining = iter(values)
    return _map_parts(json.loads(pattern), lambda part: next(remaining) if part == SLOT else part)


@serializable(
    "segment.action_vocabulary", {"head_field": "lead", "argument_slots": "slots", "heads": "heads"}
)
@dataclass(frozen=True)
class ActionVocabulary:
    head_field: str
    argument_slots: dict[str, list[int]]  # for each family, the indices of the values that are arguments
    heads: list[str]  # JSON with slots; an unknown head has the index `len(heads)`

    @cached_property
    def _head_indices(self) -> dict[str, int]:
        return {head: index for index, head in enumerate(self.heads)}

    @cached_property
    def _split_cache(self) -> dict[str, tuple[str, tuple[str, ...]]]:
        return {}

    def split_symbol(self, symbol: str) -> tuple[str, tuple[str, ...]]:
        if symbol not in self._split_cache:
            family, values = _parse_symbol(symbol, self.head_field)
            slots = self.argument_slots.get(family, [])
            head = _fill_slots(
                family, (SLOT if position in slots else value for position, value in enumerate(values))
            )
            self._split_cache[symbol] = json.dumps(head), tuple(values[position] for position in slots)
        return self._split_cache[symbol]

    def encode_actions(self, series: TimeSeries) -> list[SymbolicAction]:
        codes = series.codes.tolist()
        action_by_code = {}
        for code in set(codes):
            head, arguments = self.split_symbol(series.symbols[code])
            action_by_code[code] = SymbolicAction(self._head_indices.get(head, len(self.heads)), arguments)
        return [action_by_code[code] for code in codes]

    def get_arity(self, head: int) -> int:
        return self.heads[head].count(json.dumps(SLOT)[1:-1])

    def decode_action(self, action: SymbolicAction) -> Any:
        """Return `action` in the format of the training episodes."""
        return _fill_slots(self.heads[action.head], action.arguments)

    @staticmethod
    def from_time_series(
        all_series: Sequence[TimeSeries], sentences: Sequence[str], max_heads: int = MAX_HEADS
    ) -> ActionVocabulary:
        """Fit a vocabulary. `sentences[i]` is the concatenated goal and annotations of `all_series[i]`."""
        symbol_counts = [Counter(series.decode_symbols()) for series in all_series]
        head_field = _select_head_field(symbol for counts in symbol_counts[:100] for symbol in counts)
        values: dict[tuple[str, int], set[str]] = {}
        mentions: dict[tuple[str, int], list[bool]] = {}
        for counts, text in zip(symbol_counts, sentences, strict=True):
            words = set(split_identifier(text))
            for family, parts in (_parse_symbol(symbol, head_field) for symbol in counts):
                for position, part in enumerate(parts):
                    values.setdefault((family, position), set()).add(part)
                    if words and (name := split_identifier(part)) and not name[-1].isdigit():
                        mentions.setdefault((family, position), []).append(name[-1] in words)
        position_counts = Counter(part for parts in values.values() for part in parts)
        slots: dict[str, list[int]] = {}
        for (family, position), distinct_values in values.items():
            is_mentioned = mentions.get((family, position), [False])
            is_variable = len(distinct_values) > 1 or (family, position + 1) not in values
            shared_count = sum(position_counts[part] > 1 and not part.isdigit() for part in distinct_values)
            if (
                is_variable and sum(is_mentioned) >= MIN_MENTION_FRACTION * len(is_mentioned)
            ) or shared_count >= MIN_SHARED_VALUES:
                slots.setdefault(family, []).append(position)
        splitter = ActionVocabulary(head_field, slots, [])
        head_counts = Counter[str]()
        for counts in symbol_counts:
            for symbol, count in counts.items():
                head_counts[splitter.split_symbol(symbol)[0]] += count
        return ActionVocabulary(
            head_field, slots, sorted(head_counts, key=lambda head: (-head_counts[head], head))[:max_heads]
        )


def _select_head_field(symbols: Iterable[str]) -> str:
    """Return the most frequent string field whose value varies; the first one in a tie."""
    fields: dict[str, list[str]] = {}
    for record in map(json.loads, symbols):
        for key, value in record.items() if isinstance(record, dict) else ():
            if isinstance(value, str) and value and not is_counter_column(key):
                fields.setdefault(key, []).append(value)
    return max(fields, key=lambda key: (len(set(fields[key])) > 1, len(fields[key])), default="")
