"""`groundling segment` and `groundling suggest`."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from groundling.cli import terminal
from groundling.cli.options import CommonOptions, InputOptions, SegmentOptions, drop_unset
from groundling.cli.row_command import CommandSpec, RowCommand
from groundling.core.job import Job
from groundling.data.episodes.annotations import build_span_rows
from groundling.data.episodes.demonstrations import Demonstrations
from groundling.data.episodes.episode import EpisodePrediction
from groundling.data.lerobot.dataset_writer import check_copy, write_lerobot
from groundling.data.output import SourceOutput
from groundling.data.rows import Rows
from groundling.data.safe_writes import check_no_overlap
from groundling.data.schema import Row
from groundling.errors import InputError
from groundling.segment.segmenter import Segmenter

COMMAND_SPEC = CommandSpec(
    Segmenter,
    display_columns=("episode", "start", "end", "text", "goal", "plan", "confidence"),
    is_unanswered=lambda row: False,
    training_data_hint="give episodes with steps, or goals with plans",
    side_tables=("annotations", "prior"),
)


@dataclass
class SegmentCommand(RowCommand):
    """A `RowCommand` that counts episodes, and writes a data set's spans as a table or a labeled copy."""

    segment_options: SegmentOptions = field(default_factory=SegmentOptions)
    skill_renames: dict[str, str] = field(default_factory=dict)

    def load_inputs(self) -> tuple[Segmenter, Demonstrations]:
        if self.segment_options.convention and not (
            self.options.output and _is_directory_path(self.options.output)
        ):
            raise InputError("--convention is for a labelled LeRobot copy; pass -o FOLDER/ too")
        job, rows = super().load_inputs()
        assert isinstance(job, Segmenter)
        annotations = self.table_reader.read_optional(self.segment_options.annotations, "annotations")
        demonstrations = Demonstrations(rows, job.features, annotations)
        for note in demonstrations.trim_notes:
            print(note, file=sys.stderr)
        return job, demonstrations

    @property
    def _input_paths(self) -> list[Path]:
        return [
            *super()._input_paths,
            *filter(None, [self.segment_options.annotations, self.segment_options.prior]),
        ]

    def _check_output(self, path: Path, used_paths: Sequence[Path]) -> None:
        if not _is_directory_path(path):
            return super()._check_output(path, used_paths)
        if len(self.data_paths) != 1:
            raise InputError(
                f"{path}: an output directory holds a copy of one data set; give one, or a file name"
            )
        check_copy(self.data_paths[0], path, self.options.force, self.segment_options.convention)
        for other_path in filter(None, (*used_paths, self.options.report)):
            check_no_overlap(path, [other_path])
            check_no_overlap(other_path, [path])

    def _train_job(self, job: Job, rows: Rows) -> None:
        assert isinstance(job, Segmenter)
        if self.options.model:
            job.rename(self.skill_renames)
        super()._train_job(job, rows)
        if not self.options.model:
            job.rename(self.skill_renames)

    def _format_input_size(self, rows: Rows) -> str:
        assert isinstance(rows, Demonstrations)
        size = super()._format_input_size(rows)
        return size if len(rows.episodes) == len(rows) else f"{size} in {len(rows.episodes):,} episodes:"

    def _predict_episodes(self, job: Job, rows: Rows) -> tuple[Demonstrations, list[EpisodePrediction]]:
        assert isinstance(job, Segmenter) and isinstance(rows, Demonstrations)
        predictions = job.predict_episodes(rows)
        for episode, prediction in zip(rows.episodes, predictions, strict=True):
            self.counts["filled"] += prediction.confidence is not None
            self.counts["unanswered"] += not (prediction.spans or prediction.plan or episode.plan)
        return rows, predictions

    def _list_display_rows(self, job: Job, rows: Rows) -> Iterable[Row]:
        demonstrations, predictions = self._predict_episodes(job, rows)
        plans = [
            {"goal": episode.goal, "plan": prediction.plan, "confidence": prediction.confidence}
            for episode, prediction in zip(demonstrations.episodes, predictions, strict=True)
            if prediction.plan
        ]
        return [
            *plans,
            *(row for row in build_span_rows(demonstrations.episodes, predictions) if row["filled"]),
        ]

    def _fill_sources(self, job: Job, rows: Rows) -> list[SourceOutput]:
        demonstrations, predictions = self._predict_episodes(job, rows)
        return [
            *map(
                SourceOutput,
                demonstrations.build_output_sources(predictions, job.top, datasets_as_spans=True),
            )
        ]

    def _write_output(self, job: Job, rows: Rows, path: Path, exit_stack: ExitStack) -> None:
        if not _is_directory_path(path):
            return super()._write_output(job, rows, path, exit_stack)
        demonstrations, predictions = self._predict_episodes(job, rows)
        filled_rows = list(Rows(demonstrations.build_output_sources(predictions, 0)))
        write_lerobot(
            filled_rows,
            self.data_paths[0],
            path,
            convention=self.segment_options.convention,
            force=self.options.force,
        )


def _is_directory_path(path: Path) -> bool:
    return path.is_dir() or not path.suffix


def _create_command(
    data_paths: Sequence[Path],
    segment_options: SegmentOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> SegmentCommand:
    command = SegmentCommand(
        data_paths,
        options,
        input_options,
        spec=COMMAND_SPEC,
        segment_options=segment_options,
        skill_renames=segment_options.skill_renames,
    )
    command.settings = {
        "features": segment_options.feature_patterns or None,
        "skills": segment_options.skills,
        "pretrained": segment_options.pretrained,
        "prior": command.table_reader.read_optional(segment_options.prior, "prior"),
    }
    return command


def run_segment(
    data_paths: Sequence[Path],
    segment_options: SegmentOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    command = _create_command(data_paths, segment_options, options, input_options)
    command.run_job(*command.load_inputs())


def run_suggest(
    data_paths: Sequence[Path],
    count: int | None,
    segment_options: SegmentOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    command = _create_command(data_paths, segment_options, options, input_options)
    segmenter, rows = command.load_inputs()
    command.table_reader.check_aliases_used()
    suggestions = segmenter.suggest(rows, **drop_unset(count=count))
    if not suggestions:
        print("Every episode is annotated already.", file=sys.stderr)
    with ExitStack() as exit_stack:
        terminal.output_rows(suggestions, ("episode", "gain", "length"), options.output, exit_stack)
