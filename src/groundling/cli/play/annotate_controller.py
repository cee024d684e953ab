"""The Annotate page's controller. Each edit is saved immediately, and trained on in a background thread."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from groundling.cli.play.session_file import SessionFile
from groundling.data.episodes.annotations import apply_annotations, diff_annotations, is_unnamed
from groundling.data.episodes.demonstrations import Demonstrations
from groundling.data.episodes.episode import Episode, EpisodePrediction, Span
from groundling.data.lerobot.videos import EpisodeVideo
from groundling.data.schema import Row
from groundling.errors import InputError
from groundling.segment.segmenter import Segmenter

EPISODES_PER_PAGE = 40
SESSION_COLUMNS = {"episode", "text", "start", "end", "filled", "written", "unnamed"}
UNNAMED = ""  # the text of a span whose bounds the user has set, and which has no label
PLACEHOLDER_PATTERN = re.compile(r"skill \d+")

type SpanList = list[tuple[int, int, str]]


class ModelSnapshot(NamedTuple):
    """The model and its predictions after `revision` edits."""

    revision: int
    segmenter: Segmenter
    predictions: Sequence[EpisodePrediction]
    suggested_indices: Sequence[int]  # the episodes to annotate next
    changed_indices: frozenset[int]
    labels: frozenset[str]  # the labels that `segmenter` was trained on
    error: str = ""


class DisplayedSpan(NamedTuple):
    start: int
    end: int
    text: str
    confidence: float
    source: Literal["user", "prediction", "placeholder"]  # a placeholder's text is never a label


def _fill_gaps(
    user_spans: Sequence[Span], prediction: EpisodePrediction, labels: frozenset[str]
) -> Iterator[DisplayedSpan]:
    """Yield `user_spans`, and the parts between them of `prediction`, which may predate the last edit."""
    yield from (DisplayedSpan(*span, 1.0, "user") for span in user_spans)
    edges = [0, *(edge for span in user_spans for edge in span[:2]), prediction.spans[-1].end]
    for gap_start, gap_end in zip(edges[::2], edges[1::2], strict=True):
        for span, confidence in zip(prediction.spans, prediction.confidences, strict=True):
            if (start := max(span.start, gap_start)) < (end := min(span.end, gap_end)):
                # The Segmenter numbers its skills without labels, or at confidence 0 if one has no sentence.
                is_placeholder = not labels or (confidence == 0 and span.text not in labels)
                source: Literal["prediction", "placeholder"] = (
                    "placeholder" if is_placeholder else "prediction"
                )
                yield DisplayedSpan(start, end, span.text, confidence if confidence < 1 else 0.0, source)


class AnnotateController:
    page_name = "annotate"
    endpoints = ("get_overview", "get_episode", "replace_spans", "clear_suspect_names")

    def __init__(
        self,
        segmenter: Segmenter,
        demonstrations: Demonstrations,
        annotations: Sequence[Row],
        session_file: SessionFile,
        find_video: Callable[[str], EpisodeVideo | None],
    ) -> None:
        self._demonstrations = demonstrations
        self._session_file = session_file
        self._find_video = find_video
        self._original_episodes = [episode for episode in demonstrations.episodes if len(episode)]
        self._index_by_name = {episode.name: index for index, episode in enumerate(self._original_episodes)}
        if not self._original_episodes:
            raise InputError("no episode has steps; give some to annotate")
        if len(self._index_by_name) < len(self._original_episodes):
            raise InputError("several episodes have the same name; give one data set at a time")
        if any(row.keys() - SESSION_COLUMNS for row in session_file.initial_rows):
            raise InputError(
                f"{session_file.path}: saving would lose some of its columns; give it as --annotations"
            )
        saved_episodes = apply_annotations(
            self._original_episodes, [row for row in session_file.initial_rows if not is_unnamed(row)]
        )
        # For each episode that it changes, the session file takes precedence over `annotations`.
        versions = zip(
            self._original_episodes,
            apply_annotations(self._original_episodes, annotations),
            saved_episodes,
            strict=True,
        )
        self._episodes = [
            annotated if saved is original else saved for original, annotated, saved in versions
        ]
        for note in demonstrations.with_episodes(self._episodes).trim_notes:
            print(note, file=sys.stderr)
        self._unnamed_spans = self._read_unnamed_spans()
        # An older session file may hold placeholders, which only the user can tell from typed names.
        saved_texts = (str(row.get("text")) for row in session_file.initial_rows)
        self._suspect_names = {*filter(PLACEHOLDER_PATTERN.fullmatch, saved_texts)}
        # The session file must also hold whatever `annotations` adds to it.
        if session_file.is_written and [*diff_annotations(saved_episodes, self._episodes)]:
            self._write_session_file(self._episodes, self._unnamed_spans)
        self._revision = 0
        self._executor = ThreadPoolExecutor(1)
        self._snapshot = self._train_snapshot(segmenter, None)

    def _read_unnamed_spans(self) -> dict[int, list[Span]]:
        """Return the session file's unnamed spans by episode index, except those that a label overlaps."""
        rows = [row | {"text": "?"} for row in self._session_file.initial_rows if is_unnamed(row)]
        episodes = apply_annotations(
            [replace(episode, spans=()) for episode in self._original_episodes], rows
        )
        return {
            index: [
                span._replace(text=UNNAMED)
                for span in episode.spans
                if all(
                    label.end <= span.start or span.end <= label.start
                    for label in self._episodes[index].spans
                )
            ]
            for index, episode in enumerate(episodes)
            if episode.spans
        }

    def _train_snapshot(self, segmenter: Segmenter, previous: ModelSnapshot | None) -> ModelSnapshot:
        """Fit a new Segmenter with the settings of `segmenter`, and predict all episodes."""
        revision = self._revision
        episodes = self._episodes
        rows = train_rows = self._demonstrations.with_episodes(episodes)
        labels = frozenset(text for episode in episodes for text in episode.sentences)
        if len(labels) < 2:  # one label would cover all steps
            labels = frozenset()
            train_rows = self._demonstrations.with_episodes(
                [replace(episode, spans=(), plan=()) for episode in episodes]
            )
        segmenter = Segmenter(**segmenter.settings).fit(train_rows)
        predictions = segmenter.predict_episodes(train_rows)
        suggested_indices = [self._index_by_name[row["episode"]] for row in segmenter.suggest(rows, 2)]
        # Add the two least confident episodes that are not fully labeled.
        suggested_indices += [
            index
            for index in np.argsort([prediction.confidence or 1 for prediction in predictions]).tolist()
            if not episodes[index].is_fully_labeled
        ][:2]
        previous_predictions = previous.predictions if previous else predictions
        changed_indices = frozenset(
            index
            for index, prediction in enumerate(predictions)
            if prediction.spans != previous_predictions[index].spans
        )
        return ModelSnapshot(revision, segmenter, predictions, suggested_indices, changed_indices, labels)

    def _refresh_snapshot(self) -> None:
        snapshot = self._snapshot
        revision = self._revision
        if snapshot.revision == revision:
            return
        try:
            self._snapshot = self._train_snapshot(snapshot.segmenter, snapshot)
        except Exception as error:  # the page displays the error, and editing continues
            self._snapshot = snapshot._replace(revision=revision, error=f"Learning failed: {error}")

    def _get_user_spans(self, index: int) -> list[Span]:
        return sorted([*self._episodes[index].spans, *self._unnamed_spans.get(index, ())])

    def _get_suspect_spans(self) -> list[tuple[int, Span]]:
        """Return each span that has a suspect name and is not in the data, with its episode's index."""
        return [
            (index, span)
            for index, episode in enumerate(self._episodes)
            for span in episode.spans
            if span.text in self._suspect_names and span not in self._original_episodes[index].spans
        ]

    def _get_displayed_spans(self, index: int) -> list[DisplayedSpan]:
        snapshot = self._snapshot
        return sorted(_fill_gaps(self._get_user_spans(index), snapshot.predictions[index], snapshot.labels))

    def get_overview(self, page_index: int) -> Row:
        snapshot = self._snapshot
        indices = range(len(self._episodes))
        return {
            "file": self._session_file.path.name,
            "is_written": self._session_file.is_written,
            "has_labels": bool(snapshot.labels),
            "suspect_names": [span.text for _, span in self._get_suspect_spans()],
            "revision": snapshot.revision,
            "is_training": snapshot.revision < self._revision,
            "training_error": snapshot.error,
            "changed_count": len(snapshot.changed_indices),
            "suggestions": [
                (index, self._episodes[index].name) for index in dict.fromkeys(snapshot.suggested_indices)
            ],
            "names": sorted({text for episode in self._episodes for text in episode.sentences}),
            "page_count": -(-len(indices) // EPISODES_PER_PAGE),
            "episodes": [
                {
                    "index": index,
                    "name": self._episodes[index].name,
                    "spans": self._get_displayed_spans(index),
                    "is_changed": index in snapshot.changed_indices,
                }
                for index in indices[page_index * EPISODES_PER_PAGE : (page_index + 1) * EPISODES_PER_PAGE]
            ],
        }

    def _get_episode_by_index(self, index: int) -> Episode:
        if not 0 <= index < len(self._episodes):
            raise InputError(f"there is no episode at index {index}; reload the page")
        return self._episodes[index]

    def get_episode(self, index: int) -> Row:
        episode = self._get_episode_by_index(index)
        boundary_times = episode.boundary_times
        video = self._find_video(episode.name)
        return {
            "name": episode.name,
            "goal": episode.goal,
            "spans": self._get_displayed_spans(index),
            "user_spans": self._get_user_spans(index),
            "signals": self._snapshot.segmenter.compute_signal_preview(episode),
            "symbols": [series.decode_symbols() for series in episode.series.values() if series.symbols],
            "boundary_times": None if boundary_times is None else boundary_times.round(4).tolist(),
            "video": video and {"offset": video.offset_seconds},
        }

    def replace_spans(self, name: str, spans: SpanList, expected: list[SpanList]) -> None:
        """Replace the user's spans of the episode `name`, provided that they equal one of `expected`.

        `expected` holds the last spans that the page saw confirmed and all that it has sent since, because
        a response can be lost.
        """
        if (index := self._index_by_name.get(name)) is None:
            raise InputError(f"there is no episode called {name!r}; reload the page")
        if self._get_user_spans(index) not in [spans, *expected]:
            raise InputError("another tab has changed this episode; reload the page")
        self._save_spans({index: [Span(start, end, text.strip()) for start, end, text in spans]})

    def clear_suspect_names(self) -> None:
        """Remove the placeholder-like names that came from the session file, and keep those spans' bounds."""
        suspects = {*self._get_suspect_spans()}
        self._save_spans(
            {
                index: [
                    span._replace(text=UNNAMED) if (index, span) in suspects else span
                    for span in self._get_user_spans(index)
                ]
                for index, _ in suspects
            }
        )
        self._suspect_names = set()

    def _save_spans(self, spans_by_index: Mapping[int, Sequence[Span]]) -> None:
        """Replace the user's spans of these episodes in the session file, and schedule retraining."""
        episodes = [*self._episodes]
        unnamed_spans = dict(self._unnamed_spans)
        for index, spans in spans_by_index.items():
            episode = replace(episodes[index], spans=spans).validate_and_trim()
            episodes[index] = replace(episode, spans=[span for span in episode.spans if span.text != UNNAMED])
            unnamed_spans[index] = [span for span in episode.spans if span.text == UNNAMED]
        self._write_session_file(episodes, unnamed_spans)
        self._episodes, self._unnamed_spans = episodes, unnamed_spans
        self._revision += 1
        self._executor.submit(copy_context().run, self._refresh_snapshot)

    def _write_session_file(
        self, episodes: Sequence[Episode], unnamed_spans: Mapping[int, Sequence[Span]]
    ) -> None:
        unnamed_rows = (
            {"episode": episodes[index].name, "text": None, "start": start, "end": end, "unnamed": True}
            for index in sorted(unnamed_spans)
            for start, end, _ in unnamed_spans[index]
        )
        self._session_file.save_rows([*diff_annotations(self._original_episodes, episodes), *unnamed_rows])

    def get_video_path(self, index: int) -> Path | None:
        video = self._find_video(self._get_episode_by_index(index).name)
        return video and video.path
