"""`groundling translate` and `groundling structure`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from groundling.cli import terminal
from groundling.cli.options import ColumnTypeOptions, CommonOptions, InputOptions, drop_unset
from groundling.cli.row_command import CommandSpec, RowCommand
from groundling.core.job import Job
from groundling.data.formats.egg import find_interaction_files
from groundling.data.rows import Rows
from groundling.data.safe_writes import replace_file
from groundling.errors import InputError
from groundling.runtime.progress import track_progress
from groundling.runtime.user_imports import import_user_object
from groundling.translate.translation_model import ConstantColumnError
from groundling.translate.translator import Translator

COMMAND_SPEC = CommandSpec(
    Translator,
    display_columns=("message", "text", "confidence"),
    is_unanswered=lambda row: bool(row["unexplained"]),
    training_data_hint="give rows with a `situation` and a `message`",
)


@dataclass(kw_only=True)
class _TranslateCommand(RowCommand):
    extra_output_path: Path | None  # the dictionary, or the meanings
    phrases_path: Path | None = None

    @property
    def _input_paths(self) -> list[Path]:
        return [*super()._input_paths, *filter(None, [self.phrases_path])]

    @property
    def _extra_output_paths(self) -> list[Path]:
        return [self.extra_output_path] if self.extra_output_path else []

    def _write_extra_outputs(self, job: Job, rows: Rows, exit_stack: ExitStack) -> None:
        if self.extra_output_path and isinstance(job, Translator):
            terminal.output_rows(job.dictionary(), (), self.extra_output_path, exit_stack)


def _parse_types(type_options: ColumnTypeOptions) -> dict[str, Any]:
    """Return the `message_type` and `situation_type` keyword arguments for the options that are set."""
    settings: dict[str, Any] = (
        {"message_type": type_options.message_type} if type_options.message_type else {}
    )
    pairs = [option.rpartition("=")[::2] for option in type_options.situation_type]
    if pairs and all(name for name, _ in pairs):
        settings["situation_type"] = dict(pairs)
    elif len(pairs) > 1:
        raise InputError("--situation-type is repeated; name an attribute in each, as in angle=numbers")
    elif pairs:
        settings["situation_type"] = type_options.situation_type[0]
    return settings


def run_translate(
    data_paths: Sequence[Path],
    dictionary_path: Path | None,
    phrases_path: Path | None,
    type_options: ColumnTypeOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    command = _TranslateCommand(
        data_paths,
        options,
        input_options,
        spec=COMMAND_SPEC,
        extra_output_path=dictionary_path,
        phrases_path=phrases_path,
    )
    command.settings = {
        "phrases": command.table_reader.read_phrases(phrases_path),
        **_parse_types(type_options),
    }
    command.run_job(*command.load_inputs())


def run_structure(
    data_paths: Sequence[Path],
    listener: str | None,
    meanings_path: Path | None,
    type_options: ColumnTypeOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    from groundling.translate.structure.analysis import StructureReport, combine_epoch_reports, structure

    command = _TranslateCommand(
        data_paths, options, input_options, spec=COMMAND_SPEC, extra_output_path=meanings_path
    )
    command.check_arguments()
    listener_function = import_user_object(listener) if listener else None

    settings = _parse_types(type_options)

    def measure_files(paths: Sequence[Path], type_settings: dict[str, Any]) -> StructureReport:
        rows = command._read_rows(paths)
        command.table_reader.check_aliases_used()
        return structure(
            rows, listener_function, workers=options.workers, **drop_unset(seed=options.seed), **type_settings
        )

    def measure_epochs(paths_by_epoch: dict[tuple[str, int], list[Path]]) -> StructureReport:
        """Measure each epoch with the column types of its split's last epoch, so results are comparable."""
        results: dict[tuple[str, int], StructureReport | InputError] = {}
        split_settings: dict[str, dict[str, Any]] = {}
        for split, epoch in track_progress([*reversed(paths_by_epoch)], "Epochs"):
            try:
                result = measure_files(paths_by_epoch[split, epoch], split_settings.get(split, settings))
            except ConstantColumnError as error:
                results[split, epoch] = error
                continue
            results[split, epoch] = result
            split_settings.setdefault(
                split, {"message_type": result.message_type, "situation_type": result.situation_types}
            )
        return combine_epoch_reports({key: results[key] for key in paths_by_epoch})

    paths_by_epoch = (
        find_interaction_files(data_paths[0]) if len(data_paths) == 1 and data_paths[0].is_dir() else {}
    )
    report = measure_epochs(paths_by_epoch) if paths_by_epoch else measure_files(data_paths, settings)
    with ExitStack() as exit_stack:
        if meanings_path:
            meaning_rows = report.meanings()
            if not meaning_rows:
                raise InputError("--meanings needs candidates, with chosen or --listener; add them")
            terminal.output_rows(meaning_rows, (), meanings_path, exit_stack)
        if options.report:
            report.write(exit_stack.enter_context(replace_file(options.report)))
        terminal.output_rows(
            report.rows, ("split", "epoch", "measure", "value", "shuffled"), options.output, exit_stack
        )
    for note in report.notes:
        print(note, file=sys.stderr)
