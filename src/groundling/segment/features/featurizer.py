"""Featurization of episodes: channel and symbol selection, scaling, and grouping of steps into frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float32Array, IntArray
from groundling.data.episodes.episode import Episode, TimeSeries, get_symbolic_value, matches_any_pattern
from groundling.data.schema import truncate_repr
from groundling.data.serialization import serializable
from groundling.segment.features import numeric_features
from groundling.segment.features.symbolic_features import (
    MAX_HEADS,
    ActionVocabulary,
    SymbolicAction,
    SymbolSequence,
)

FRAMES_PER_SKILL = 36  # in a skill of median duration
DEFAULT_SKILLS_PER_EPISODE = 10  # assumed when no episode is annotated
PHASE_COUNT = 3
MAX_COMPONENTS = 96  # more channels are reduced to their principal components
MIN_COMPONENT_VARIANCE = 0.01  # of a channel's variance; a component below it is dropped
MAX_ONE_HOT_HEADS = 24  # action heads that are appended to numeric signals as one-hot channels
MAX_SAMPLE_SIZE = 4_000_000  # values from which the channel statistics are estimated
MAX_Z_SCORE = 6.0
MIN_UNIX_TIMESTAMP = 1e8


class EpisodeFeatures(NamedTuple):
    """An episode with the inputs that the HSMM needs."""

    episode: Episode
    frame_edges: IntArray  # the frame boundaries, in steps
    features: Float32Array  # frames x features; no columns for purely symbolic input
    actions: list[SymbolicAction]
    symbols: SymbolSequence

    @property
    def frame_count(self) -> int:
        return len(self.frame_edges) - 1

    def steps_to_frames(self, steps: Sequence[int]) -> IntArray:
        return np.rint(np.interp(steps, self.frame_edges, np.arange(len(self.frame_edges)))).astype(np.int64)


def list_channel_names(episode: Episode) -> list[str]:
    """Return the names of all numeric channels: `steps.0` or `actions.0` in a vector, the field name in a
    record.
    """
    return [
        name
        if series_name == "steps" and name and not name.isdigit()
        else f"{series_name}.{name}".rstrip(".")
        for series_name, series in episode.series.items()
        for name in series.channels
    ]


def map_symbolic_fields(episode: Episode) -> dict[str, str]:
    """Map each name that selects symbols (a series name or a record field) to the name of its series."""
    symbolic_series = {name: series for name, series in episode.series.items() if series.symbols}
    records = {name: get_symbolic_value(series, 0) for name, series in symbolic_series.items()}
    fields = {field: name for name, record in records.items() if isinstance(record, dict) for field in record}
    return (
        fields
        | {name: name for name in symbolic_series}
        | ({"action": "actions"} if "actions" in symbolic_series else {})
    )


def _get_vector_widths(episode: Episode) -> dict[str, int]:
    return {
        name: len(series.channels) for name, series in episode.series.items() if "0" in series.channels[:1]
    }


def extract_channels(episode: Episode, names: Sequence[str]) -> Float32Array:
    """Return steps x `names`. Missing values are interpolated in time, unless a channel has no value."""
    column_by_name = {name: index for index, name in enumerate(list_channel_names(episode))}
    if missing := [name for name in names if name not in column_by_name]:
        raise episode.build_error(
            f"it lacks the signals {truncate_repr(missing, 60)}, which the model uses; "
            "give the same signals in every episode"
        )
    values = np.hstack([series.numbers for series in episode.series.values()])[
        :, [column_by_name[name] for name in names]
    ]
    for column in np.flatnonzero(~np.isfinite(values).all(axis=0)):
        finite_steps = np.flatnonzero(np.isfinite(values[:, column]))
        steps = np.arange(len(values))
        values[:, column] = (
            np.interp(steps, finite_steps, values[finite_steps, column]) if len(finite_steps) else np.nan
        )
    return np.ascontiguousarray(values)


@serializable(
    "segment.featurizer",
    {
        "channels": "channels",
        "vector_widths": "widths",
        "channel_stats": "limits",
        "projection": "mixing",
        "symbolic_series": "worded",
        "vocabulary": "grammar",
        "stride": "stride",
        "fps": "fps",
        "phase_count": "phases",
        "feature_mean": "centre",
        "feature_scale": "scale",
        "notes": "notes",
    },
)
@dataclass(frozen=True)
class Featurizer:
    channels: list[str]
    vector_widths: dict[str, int]  # of the time series that are plain vectors
    channel_stats: Float32Array  # 3 x channels: lower clipping bound, mean, upper clipping bound
    projection: Float32Array  # channels x signals; also scales to unit variance
    symbolic_series: str  # the series whose symbols are used: "actions", "steps" or ""
    vocabulary: ActionVocabulary
    stride: float  # steps per frame, at `fps`
    fps: float | None
    phase_count: int
    feature_mean: Float32Array
    feature_scale: Float32Array
    notes: list[str]

    @property
    def is_symbolic(self) -> bool:
        return not self.channels

    @property
    def signal_count(self) -> int:
        """The number of columns that `extract_signals` returns."""
        return int(self.projection.shape[1]) + len(self.vocabulary.heads)

    def extract_actions(self, episode: Episode) -> list[SymbolicAction]:
        if not self.symbolic_series:
            return []
        series = episode.series.get(self.symbolic_series) or episode.series.get("steps")
        if series is None or not series.symbols:
            raise episode.build_error(
                f"its {self.symbolic_series} must be strings or records, as in the training episodes"
            )
        return self.vocabulary.encode_actions(series)

    def extract_signals(self, episode: Episode) -> Float32Array:
        """Return steps x signals: the standardized channels, then the one-hot action heads, if any."""
        for series_name, width in _get_vector_widths(episode).items():
            if self.vector_widths.get(series_name, width) != width:
                raise episode.build_error(
                    f"its {series_name} have {width} numbers, and other episodes' have "
                    f"{self.vector_widths[series_name]}; give the same signals in every episode"
                )
        low, mean, high = self.channel_stats
        values = np.nan_to_num(
            np.clip(extract_channels(episode, self.channels), low, high) - mean, copy=False
        )
        is_diagonal = len(self.channels) <= MAX_COMPONENTS
        values = values * self.projection.diagonal() if is_diagonal else values @ self.projection
        if not self.symbolic_series:
            return np.asarray(values)
        one_hot = np.eye(len(self.vocabulary.heads) + 1, len(self.vocabulary.heads), dtype=np.float32) * 2
        return np.hstack([values, one_hot[[action.head for action in self.extract_actions(episode)]]])

    def compute_frame_edges(self, episode: Episode) -> IntArray:
        """Return the frame boundaries in steps, with the same frame duration at any sampling rate."""
        step_count = len(episode)
        stride = self.stride
        times = np.arange(step_count, dtype=np.float64)
        if self.fps and episode.fps and not self.is_symbolic:
            intervals = (
                np.full(step_count - 1, 1 / episode.fps) if episode.times is None else np.diff(episode.times)
            )
            times[1:] = np.cumsum(np.clip(intervals * self.fps, 0, 4 * stride))
        frames = np.floor((times + 0.4 * min(1, times[min(1, step_count - 1)])) / stride)
        return np.append(np.flatnonzero(np.diff(frames, prepend=-1)), step_count)

    def compute_features(self, values: Float32Array, edges: IntArray) -> Float32Array:
        features = numeric_features.compute_frame_features(values, edges)
        features -= self.feature_mean
        features /= self.feature_scale
        return np.clip(features, -MAX_Z_SCORE, MAX_Z_SCORE, out=features)

    def encode_episode(self, episode: Episode) -> EpisodeFeatures:
        edges = self.compute_frame_edges(episode)
        actions = self.extract_actions(episode)
        if self.is_symbolic:
            return EpisodeFeatures(
                episode,
                edges,
                np.zeros((len(episode), 0), np.float32),
                actions,
                SymbolSequence.from_actions(actions),
            )
        return EpisodeFeatures(
            episode,
            edges,
            self.compute_features(self.extract_signals(episode), edges),
            actions,
            SymbolSequence.from_actions([]),
        )


def _is_clock(values: Float32Array) -> bool:
    """Return whether `values` increase at a constant rate, as an index or a timestamp does."""
    increments = np.diff(values)
    median = np.median(increments)
    if values[0] > MIN_UNIX_TIMESTAMP and increments.min() >= 0:  # a timestamp, quantized by float32
        return True
    return bool(
        median > 0 and increments.min() >= 0 and np.mean(np.abs(increments - median) < median / 2) > 0.9
    )


def _select_shared_channels(
    episodes: Sequence[Episode], patterns: Sequence[str], notes: list[str]
) -> list[str]:
    """Return the channels that match `patterns` and are in every episode. Omissions go in `notes`."""
    layouts = dict.fromkeys(tuple(list_channel_names(episode)) for episode in episodes)
    all_names = list(dict.fromkeys(name for layout in layouts for name in layout))
    step_channels = {
        name
        for e in episodes[:1]
        if e.steps and "steps" in patterns
        for name in list_channel_names(e)[: len(e.steps.channels)]
    }
    selected = [
        name
        for name in all_names
        if not patterns or name in step_channels or matches_any_pattern(name, patterns)
    ]
    shared = set(selected).intersection(*layouts)
    if incomplete := [name for name in selected if name not in shared]:
        notes.append(f"Left out {truncate_repr(incomplete)}, which some episodes lack.")
    return [name for name in selected if name in shared]


def _select_symbolic_series(episodes: Sequence[Episode], patterns: Sequence[str]) -> str:
    selected = {
        series_name
        for e in episodes[:100]
        for name, series_name in map_symbolic_fields(e).items()
        if matches_any_pattern(name, patterns)
    }
    for series_name in ("actions", "steps"):
        all_series = (episode.series.get(series_name) for episode in episodes)
        if (not patterns or series_name in selected) and all(
            series and series.symbols for series in all_series
        ):
            return series_name
    return ""


def _estimate_skill_duration(episodes: Sequence[Episode], fps: float | None) -> float:
    """Return the median duration of a skill, in steps at `fps`."""
    span_durations, plan_durations, default_durations = [], [], []
    for episode in episodes:
        rate_ratio = fps / episode.fps if fps and episode.fps else 1
        span_durations += [rate_ratio * (span.end - span.start) for span in episode.spans]
        if episode.plan and not episode.spans:
            plan_durations += [rate_ratio * len(episode) / len(episode.plan)] * len(episode.plan)
        default_durations.append(rate_ratio * len(episode) / DEFAULT_SKILLS_PER_EPISODE)
    return float(np.median(span_durations + plan_durations or default_durations))


def _fit_channel_scaling(
    episodes: Sequence[Episode], names: list[str], notes: list[str]
) -> tuple[list[str], Float32Array, Float32Array]:
    """Return the informative channels among `names`, their statistics and their projection matrix.

    The reasons for dropping other channels are appended to `notes`.
    """
    if not names:
        return [], np.zeros((3, 0), np.float32), np.zeros((0, 0), np.float32)
    stride = -(-sum(map(len, episodes)) * len(names) // MAX_SAMPLE_SIZE) or 1
    samples = []
    is_clock = np.full(len(names), any(len(episode) > 8 for episode in episodes))
    is_varying = np.zeros(len(names), bool)
    for episode in episodes:
        values = extract_channels(episode, names)
        is_varying |= values.min(axis=0) < values.max(axis=0)
        samples.append(values[::stride].astype(np.float64))
        for column in np.flatnonzero(is_clock) if len(values) > 8 else ():
            is_clock[column] = _is_clock(values[:, column])
    sample = np.vstack(samples)
    sample[:, np.isnan(sample).all(axis=0)] = 0
    low, high = (np.nanquantile(sample, quantile, axis=0, method="nearest") for quantile in (0.001, 0.999))
    is_constant = ((low == high) | (~is_varying & (is_varying & ~is_clock).any())) & ~is_clock
    for reason, dropped in (
        ("never change within an episode", is_constant),
        ("count steps or time", is_clock),
    ):
        if dropped.any():
            notes.append(f"Left out {truncate_repr(np.array(names)[dropped].tolist())}, which {reason}.")
    is_retained = ~is_constant & ~is_clock
    low, high = (2 * low - high)[is_retained], (2 * high - low)[is_retained]  # only outliers exceed these
    sample = np.clip(sample[:, is_retained], low, high)
    mean = np.nanmean(sample, axis=0)
    sample = np.nan_to_num(sample - mean)
    projection = np.diag(1 / sample.std(axis=0))
    if len(projection) > MAX_COMPONENTS:
        variances, components = np.linalg.eigh(projection @ (sample.T @ sample / len(sample)) @ projection)
        component_count = min(MAX_COMPONENTS, int(np.count_nonzero(variances > MIN_COMPONENT_VARIANCE)))
        projection = projection @ components[:, -component_count:] / np.sqrt(variances[-component_count:])
    channel_stats = np.array([low, mean, high], np.float32)
    return np.array(names, str)[is_retained].tolist(), channel_stats, projection.astype(np.float32)


def fit_featurizer(episodes: Sequence[Episode], patterns: Sequence[str]) -> Featurizer:
    notes: list[str] = []
    names, channel_stats, projection = _fit_channel_scaling(
        episodes, _select_shared_channels(episodes, patterns, notes), notes
    )
    symbolic_series = _select_symbolic_series(episodes, patterns)
    vocabulary = ActionVocabulary("", {}, [])
    if symbolic_series:
        all_series: list[TimeSeries] = [episode.series[symbolic_series] for episode in episodes]
        texts = [" ".join([episode.goal, *episode.sentences]) for episode in episodes]
        vocabulary = ActionVocabulary.from_time_series(
            all_series, texts, MAX_ONE_HOT_HEADS if names else MAX_HEADS
        )
    elif not names:
        raise episodes[0].build_error(
            f"no signal both varies and is present in every episode. {' '.join(notes)} "
            "Provide at least one such signal"
        )
    rates = [episode.fps for episode in episodes if episode.fps]
    fps = float(np.median(rates)) if rates else None
    skill_duration = _estimate_skill_duration(episodes, fps)
    stride = max(1, round(skill_duration / FRAMES_PER_SKILL)) if names else 1
    phase_count = (
        PHASE_COUNT
        if names and skill_duration >= 4 * PHASE_COUNT and any(e.sentences for e in episodes)
        else 1
    )
    empty = np.zeros(0, np.float32)
    featurizer = Featurizer(
        names,
        _get_vector_widths(episodes[0]),
        channel_stats,
        projection,
        symbolic_series,
        vocabulary,
        stride,
        fps,
        phase_count,
        empty,
        empty,
        notes,
    )
    if not names:
        return featurizer
    sampled_episodes = episodes[:: -(-len(episodes) // 24)]
    sample = np.vstack(
        [
            numeric_features.compute_frame_features(
                featurizer.extract_signals(e), featurizer.compute_frame_edges(e)
            )
            for e in sampled_episodes
        ]
    )
    return replace(
        featurizer, feature_mean=sample.mean(axis=0), feature_scale=sample.std(axis=0) + np.float32(0.02)
    )
