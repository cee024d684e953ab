"""Rewards, termination flags and annotations: numeric columns that are signals only on request.

They describe an episode's outcome or labels, so a model that reads them fails on episodes without them.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from groundling.data.episodes.episode import Episode, TimeSeries, matches_any_pattern

# The column of a data set's rows that holds these channels, separately from `steps`.
AUXILIARY_COLUMN = "auxiliary"

_FLAG_PATTERN = r"dones?|success(es|ful)?|terminated|terminations?|truncated|truncations?"
_AUXILIARY_FIELD = re.compile(
    rf"(.+ )?(rewards?|annotations?)( .+)?|(.+ )?({_FLAG_PATTERN})( flag)?|"
    r"(next |is )?(terminals?|discounts?|timeouts?)|is (first|last)|subtask"
)


@lru_cache(maxsize=1 << 14)
def is_auxiliary(name: str) -> bool:
    """Return whether a column or channel name, such as `next.done` or `info.isSuccess`, is auxiliary."""
    fields = re.split(r"[./]", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return (fields[0] == "next" and len(fields) > 1) or any(
        _AUXILIARY_FIELD.fullmatch(" ".join(re.findall(r"[^\W_]+", field))) for field in fields
    )


def append_auxiliary(episode: Episode, auxiliary: TimeSeries) -> Episode:
    """Return `episode` with the channels of `auxiliary` after those of its steps."""
    steps = episode.series.get("steps")
    if len(auxiliary) != len(episode):  # the caller has edited the row's steps
        return episode
    if steps is None:
        return replace(episode, steps=auxiliary)
    numbers = np.hstack([steps.numbers, auxiliary.numbers])
    steps = replace(steps, numbers=numbers, channels=[*steps.channels, *auxiliary.channels])
    return replace(episode, steps=steps)


def drop_auxiliary(episode: Episode, patterns: Sequence[str]) -> Episode:
    """Return `episode` without the auxiliary channels that no pattern names. `*` names none of them."""
    steps = episode.steps
    patterns = [pattern for pattern in patterns if pattern.strip("*")]
    if not (steps and any(map(is_auxiliary, steps.channels))):
        return episode
    indices = [
        index
        for index, name in enumerate(steps.channels)
        if not is_auxiliary(name) or matches_any_pattern(name, patterns)
    ]
    if not (indices or steps.symbols) and episode.actions:
        return replace(episode, steps=None)
    steps = replace(
        steps, numbers=steps.numbers[:, indices], channels=[steps.channels[index] for index in indices]
    )
    return replace(episode, steps=steps)
