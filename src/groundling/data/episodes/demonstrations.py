"""Episodes from tables with a row per episode or per step, and predictions written back in that form."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import islice
from os import PathLike

from groundling.data.episodes import episode_rows
from groundling.data.episodes.annotations import apply_annotations, build_span_rows
from groundling.data.episodes.auxiliary_signals import AUXILIARY_COLUMN, append_auxiliary
from groundling.data.episodes.episode import Episode, EpisodePrediction, TimeSeries
from groundling.data.episodes.span_trimming import format_trim_notes
from groundling.data.episodes.step_tables import StepTable, is_step_table
from groundling.data.reading import Data, read, to_rows
from groundling.data.rows import Rows, RowSource

PredictionWriter = Callable[[Sequence[Episode], Sequence[EpisodePrediction], int], RowSource]


def _read_episode_rows(source: RowSource) -> list[Episode]:
    episodes = episode_rows.read_episodes(source)
    cells = source.get_columns([AUXILIARY_COLUMN]).get(AUXILIARY_COLUMN, [None] * len(episodes))
    return [
        append_auxiliary(episode, cell) if isinstance(cell, TimeSeries) else episode
        for episode, cell in zip(episodes, cells, strict=True)
    ]


class Demonstrations(Rows):
    """Rows with their episodes, which are parsed once."""

    def __init__(self, data: Data, features: Sequence[str] = (), annotations: Data = None) -> None:
        super().__init__(to_rows(data, "segment").sources)
        self.features = tuple(features)
        self.annotations = annotations
        self.episodes: list[Episode] = []
        self._writers: list[tuple[PredictionWriter, int]] = []
        for source in self.sources:
            if is_step_table(source):
                table = StepTable.from_source(source, features)
                episodes = table.episodes
                self._writers.append((table.attach_predictions, len(episodes)))
            else:
                episodes = _read_episode_rows(source)
                self._writers.append((partial(episode_rows.attach_predictions, source), len(episodes)))
            self.episodes += episodes
        if annotations is not None:
            self.episodes = apply_annotations(self.episodes, annotations)

    @property
    def trim_notes(self) -> list[str]:
        """The count of trimmed spans, except those that a data set's reader has counted in `notes`."""
        return format_trim_notes([reason for episode in self.episodes for reason in episode.trim_reasons])

    @staticmethod
    def from_data(data: Data, features: Sequence[str]) -> Demonstrations:
        """Return `data` if it is already parsed with `features` and unedited, and otherwise parse it."""
        if not isinstance(data, Demonstrations):
            return Demonstrations(data, features)
        is_current = data.features == tuple(features) and not any(
            source.materialized_rows for source in data.sources
        )
        return data if is_current else Demonstrations(data, features, data.annotations)

    def with_episodes(self, episodes: Sequence[Episode]) -> Demonstrations:
        """Return a copy with `episodes`, for fitting and prediction but not for writing back."""
        other = copy(self)
        other.episodes = [*episodes]
        return other

    def build_output_sources(
        self, predictions: Sequence[EpisodePrediction], top: int, datasets_as_spans: bool = False
    ) -> Iterator[RowSource]:
        """Yield each source with its episodes' `predictions` attached, and alternatives if `top` is positive.

        With `datasets_as_spans`, a LeRobot or Minari data set gives a row for each span.
        """
        remaining_episodes = iter(self.episodes)
        remaining_predictions = iter(predictions)
        for source, (attach_predictions, episode_count) in zip(self.sources, self._writers, strict=True):
            source_episodes = list(islice(remaining_episodes, episode_count))
            source_predictions = list(islice(remaining_predictions, episode_count))
            if source.directory and datasets_as_spans:
                dataset_fields = (
                    {"data_set": source.directory.resolve().name} if len(self.sources) > 1 else {}
                )
                span_rows = build_span_rows(source_episodes, source_predictions)
                yield RowSource.from_rows([dataset_fields | row for row in span_rows])
            else:
                yield attach_predictions(source_episodes, source_predictions, top)


def annotate(rows: Data, annotations: Data | str | PathLike[str]) -> Rows:
    """Attach the labels of an annotation table to episodes, for a `Segmenter`.

    Args:
        rows: The episodes, with a row for each episode or for each step.
        annotations: Rows or a file path, with a row for each span. The columns are `episode`, `text`, and
            `start` and `end` in steps or `start_s` and `end_s` in seconds.

    Returns:
        `rows`, carrying the labels, to pass to a `Segmenter`.

    Raises:
        InputError: If an annotation is malformed, names an unknown episode or conflicts with another.
    """
    if isinstance(annotations, str | PathLike):
        annotations = read(annotations, job="annotations")
    return Demonstrations(rows, (), to_rows(annotations, "annotations"))
