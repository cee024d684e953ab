"""The training episodes that a model retains, so that `teach` can refit it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256

import numpy as np

from groundling.data.episodes.auxiliary_signals import drop_auxiliary, is_auxiliary
from groundling.data.episodes.episode import Episode, TimeSeries, matches_any_pattern
from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.segment.features.featurizer import list_channel_names, map_symbolic_fields

MAX_UNANNOTATED_SIZE = 16_000_000  # total values retained from unannotated episodes
SYMBOLIC_STEP_SIZE = 16  # the number of values that one symbolic step counts as


def check_features(episodes: Sequence[Episode], patterns: Sequence[str]) -> None:
    """Raise InputError if one of `patterns` matches no channel or symbolic field of `episodes`."""
    if patterns and any(map(len, episodes)):
        names = [
            *dict.fromkeys(
                name for e in episodes for name in (*list_channel_names(e), *map_symbolic_fields(e))
            )
        ]
        for pattern in patterns:
            if not any(matches_any_pattern(name, [pattern]) for name in (*names, "steps")):
                raise InputError(
                    f"no signal matches the feature {pattern!r}; choose from {truncate_repr(names, 200)}"
                )


def get_auxiliary_names(episodes: Sequence[Episode]) -> list[str]:
    """Return the auxiliary channels of the first nonempty episode."""
    steps = next((episode.steps for episode in episodes if len(episode)), None)
    return [*filter(is_auxiliary, steps.channels)] if steps else []


def select_channels(
    episode: Episode, patterns: Sequence[str], auxiliary_names: Sequence[str] = ()
) -> Episode:
    """Return `episode` with only the channels of `steps` that match `patterns`.

    If none matches and the episode has actions, all are retained, because a policy needs them. An
    auxiliary channel also needs a pattern that names it, or an entry in `auxiliary_names`.
    """
    episode = drop_auxiliary(episode, [*patterns, *auxiliary_names])
    steps = episode.steps
    if not (patterns and steps) or "steps" in patterns:
        return episode
    columns = [
        column
        for column, name in enumerate(list_channel_names(episode)[: len(steps.channels)])
        if matches_any_pattern(name, patterns)
    ]
    if not columns and episode.actions:
        return episode
    steps = replace(
        steps, numbers=steps.numbers[:, columns], channels=[steps.channels[column] for column in columns]
    )
    return replace(episode, steps=steps)


def hash_episode(episode: Episode) -> bytes:
    """Return a digest of the steps and actions, ignoring annotations, or of the goal if there are none."""
    hasher = sha256(b"" if len(episode) else episode.goal.encode(errors="replace"))
    for series in episode.series.values():
        numbers = series.numbers
        auxiliary_mask = [*map(is_auxiliary, series.channels)]
        if any(auxiliary_mask):  # a saved model may hold these channels in the file's order, and not last
            numbers = numbers[:, np.argsort(auxiliary_mask, kind="stable")]
        hasher.update(np.ascontiguousarray(numbers).data.cast("B") if numbers.size else b"")
        hasher.update("\n".join(series.decode_symbols()).encode(errors="replace"))
    return hasher.digest()


def _copy_time_series(series: TimeSeries | None) -> TimeSeries | None:
    """Return a copy that shares no memory with the caller's arrays or with other episodes."""
    if not series:
        return None
    symbolic = TimeSeries.from_symbols(series.decode_symbols())
    return TimeSeries(series.numbers.copy(), list(series.channels), symbolic.codes, symbolic.symbols)


def _estimate_size(episode: Episode) -> int:
    return sum(
        series.numbers.size + SYMBOLIC_STEP_SIZE * len(series.codes) for series in episode.series.values()
    )


def select_retained_episodes(
    previous: Sequence[Episode], new: Sequence[Episode], patterns: Sequence[str], seed: int
) -> list[Episode]:
    """Return every annotated episode of `previous` and `new`, and a random sample of the unannotated ones.

    An annotated episode in `new` replaces its copy in `previous`.
    """
    episodes = [*previous, *(episode for episode in new if len(episode) or (episode.goal and episode.plan))]
    keys = [(e.name if len(e) else "", e.goal, hash_episode(select_channels(e, patterns))) for e in episodes]
    previous_keys = set(keys[: len(previous)])
    relabeled_keys = {
        key for key, e in zip(keys[len(previous) :], episodes[len(previous) :], strict=True) if e.sentences
    }
    selected = {
        index
        for index, (key, episode) in enumerate(zip(keys, episodes, strict=True))
        if (
            key not in relabeled_keys
            if index < len(previous)
            else episode.sentences or key not in previous_keys
        )
    }
    unannotated = [index for index in sorted(selected) if not episodes[index].sentences]
    unannotated.sort(key=lambda index: sha256(b"%d" % seed + keys[index][2]).digest())
    cumulative_sizes = np.cumsum([_estimate_size(episodes[index]) for index in unannotated])
    sample_count = int(np.searchsorted(cumulative_sizes, MAX_UNANNOTATED_SIZE)) + 1
    retained = []
    for index in sorted(selected - set(unannotated[sample_count:])):
        episode = select_channels(episodes[index], patterns)
        if index >= len(previous):
            episode = replace(
                episode, steps=_copy_time_series(episode.steps), actions=_copy_time_series(episode.actions)
            )
        retained.append(episode)
    return retained


def relabel_episode(episode: Episode, names: Mapping[str, str]) -> Episode:
    spans = [span._replace(text=names.get(span.text, span.text)) for span in episode.spans]
    return replace(episode, spans=spans, plan=[names.get(text, text) for text in episode.plan])
