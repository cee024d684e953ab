"""Input features of the controller and the executor: the goal, the observation and the history.

Saved models store the strings of terms and roles, so those must not change.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.data.episodes.episode import Episode, TimeSeries
from groundling.data.schema import truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError
from groundling.segment.features.symbolic_features import (
    ActionVocabulary,
    SymbolicAction,
    split_identifier,
    split_parts,
)
from groundling.segment.labels.label_generation import SkillCall
from groundling.segment.labels.label_templates import find_phrase, list_spellings, split_words
from groundling.segment.policy.action_model import PolicyInput, PolicyOutput

MAX_HEADS = 4096
HISTORY_LENGTH = 3


@serializable(
    "segment.space_spec",
    {
        "observation_channels": "observed",
        "action_channels": "moved",
        "action_bounds": "limits",
        "vocabulary": "grammar",
    },
)
@dataclass(frozen=True)
class SpaceSpec:
    """The channels and vocabulary of the training episodes' observations and actions."""

    observation_channels: list[str]
    action_channels: list[str]
    action_bounds: Float32Array  # 2 x action channels: the demonstrated minimum and maximum
    vocabulary: ActionVocabulary  # has no heads if actions are purely numeric

    @staticmethod
    def from_episodes(episodes: Sequence[Episode]) -> SpaceSpec:
        """Build the spec from the episodes that have actions. It is empty if none has."""
        with_actions = [episode for episode in episodes if episode.actions]
        all_series = [episode.actions for episode in with_actions if episode.actions]
        observation_channels = _list_shared_channels([episode.steps for episode in with_actions])
        action_channels = _list_shared_channels(all_series)
        vocabulary = ActionVocabulary("", {}, [])
        if all_series and all(series.symbols for series in all_series):
            vocabulary = ActionVocabulary.from_time_series(
                all_series, [" ".join([e.goal, *e.sentences]) for e in with_actions], MAX_HEADS
            )
        action_numbers = np.vstack(
            [
                np.full(len(action_channels), np.nan),
                *(select_columns(series, action_channels) for series in all_series),
            ]
        )
        return SpaceSpec(
            observation_channels,
            action_channels,
            np.array([np.fmin.reduce(action_numbers), np.fmax.reduce(action_numbers)], np.float32),
            vocabulary,
        )

    def parse_observation(self, value: Any) -> TimeSeries:
        """Convert one observation to a series of length 1. A plain vector lists `observation_channels` in
        order.
        """
        try:
            series = TimeSeries.from_steps([value])
        except InputError as error:
            raise InputError(f"the observation {error}") from None
        if len(series.channels) == len(self.observation_channels) and not isinstance(value, dict):
            return TimeSeries(series.numbers, self.observation_channels, series.codes, series.symbols)
        if self.observation_channels and not isinstance(value, dict):
            raise InputError(
                f"the observation has {len(series.channels)} numbers; "
                f"expected {len(self.observation_channels)}, as in the training episodes' steps"
            )
        if missing := [name for name in self.observation_channels if name not in series.channels]:
            raise InputError(
                f"the observation lacks {truncate_repr(missing, 60)}; "
                "use the format of the training episodes' steps"
            )
        return series

    def encode_observation(self, steps: TimeSeries | None, step: int) -> PolicyInput:
        if not steps:
            return self.missing_observation
        symbolic_input = _encode_symbol(steps.symbols[steps.codes[step]]) if steps.symbols else PolicyInput()
        return (
            symbolic_input._replace(
                numbers=select_columns(steps[step : step + 1], self.observation_channels)[0]
            )
            if self.observation_channels
            else symbolic_input
        )

    @property
    def missing_observation(self) -> PolicyInput:
        return PolicyInput(["unobserved"], (), np.full(len(self.observation_channels), np.nan, np.float32))

    def decode_action(self, output: PolicyOutput) -> Any:
        """Return `output` in the format of the training episodes' actions, clipped to `action_bounds`."""
        numbers = np.nan_to_num(np.clip(output.numbers, *self.action_bounds))
        symbolic = (
            self.vocabulary.decode_action(SymbolicAction(output.head, output.arguments))
            if self.vocabulary.heads
            else {}
        )
        names = [
            name.rpartition(".")[0] if name.rpartition(".")[2].isdigit() else name
            for name in self.action_channels
        ]
        fields = {name: numbers[[channel_field == name for channel_field in names]] for name in names}
        if (
            not symbolic
            and (len(fields) == 1 or all(name.startswith("action") for name in fields))
            and fields
        ):
            return numbers if self.action_channels != [""] else float(numbers[0])
        return (
            symbolic | {n: float(v[0]) if n in self.action_channels else v for n, v in fields.items()}
            if fields
            else symbolic
        )


def _list_shared_channels(all_series: Sequence[TimeSeries | None]) -> list[str]:
    layouts = [*dict.fromkeys(tuple(series.channels) if series else () for series in all_series)]
    return [name for name in (layouts[0] if layouts else ()) if all(name in layout for layout in layouts[1:])]


def select_columns(series: TimeSeries, names: list[str]) -> Float32Array:
    return (
        series.numbers
        if series.channels == names
        else series.numbers[:, [*map(series.channels.index, names)]]
    )


def iterate_leaves(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    """Yield (field name, text) for each non-null scalar in the JSON `value`."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else ((field, item) for item in value):
            yield from iterate_leaves(item, name)
    elif value is not None:
        yield field, str(value)


@lru_cache(maxsize=1 << 16)
def _encode_symbol(symbol: str) -> PolicyInput:
    """Encode JSON text. The terms are each value, each of its parts, and each bigram of its parts."""
    terms, roles = [], []
    for field, value in iterate_leaves(json.loads(symbol)):
        parts = split_parts(value)
        terms += [
            f"{field}={text}" for text in dict.fromkeys([value, *parts, *map(" ".join, pairwise(parts))])
        ]
        roles += [(f"in {field}", part) for part in dict.fromkeys([value, *parts])]
    return PolicyInput(terms, roles)


def encode_goal(goal: str, values: Sequence[str]) -> PolicyInput:
    """Encode the words and bigrams of `goal` as terms, and the `values` that it mentions as roles."""
    words = split_words(goal)
    word_set = set(words)
    first_positions = {}
    roles = []
    for value in values:
        if not word_set.isdisjoint(split_identifier(value)):
            roles.append(("partly said", value))
        if positions := [
            position
            for name in list_spellings(value)
            if name and name[0] in word_set and (position := find_phrase(name, words)) >= 0
        ]:
            first_positions[value] = min(positions)
    for rank, value in enumerate(sorted(first_positions, key=first_positions.__getitem__)):
        roles += [("said", value), (f"said {min(rank, 3)}", value)]
    return PolicyInput([*dict.fromkeys([*words, *map(" ".join, pairwise(("^", *words, "$")))])], roles)


def encode_history(history: Sequence[SkillCall | SymbolicAction], prefix: str) -> PolicyInput:
    """Encode the last `HISTORY_LENGTH` items of `history` in order, and the last 32 as a bag."""
    count = len(history)
    terms = [f"{prefix} after {count if count < 16 else count.bit_length() + 11}"]
    roles = []
    for lag in range(1, HISTORY_LENGTH + 1):
        terms.append(f"{prefix} {[head for head, _ in history[-lag:]]} of {lag}")
        for position, value in enumerate(history[-lag][1] if lag <= count else ()):
            terms.append(f"{prefix} {lag} {position} {value}")
            roles.append((f"{prefix} {lag} {position}", value))
    run_length = next(
        (lag for lag, (head, _) in enumerate(history[:-33:-1]) if head != history[-1][0]), min(count, 32)
    )
    terms.append(f"{prefix} repeated {run_length}")
    for head, arguments in history[-32:]:
        terms += [f"{prefix} did {head}", *(f"{prefix} did {head} {value}" for value in arguments)]
        roles += [(f"{prefix} of {head} {position}", value) for position, value in enumerate(arguments)]
    return PolicyInput([*dict.fromkeys(terms)], [*dict.fromkeys(roles)])


def encode_skill_call(call: SkillCall) -> PolicyInput:
    terms = [f"do {call.skill} with {len(call.arguments)}", *(f"on {value}" for value in call.arguments)]
    return PolicyInput(
        [f"do {call.skill}", *terms],
        [(f"argument {position}", v) for position, v in enumerate(call.arguments)],
    )
