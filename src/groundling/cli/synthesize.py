"""`groundling synthesize` and `groundling libraries`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from groundling.cli import terminal
from groundling.cli.command_context import CommandContext
from groundling.cli.options import CommonOptions, InputOptions, SynthesizeOptions, drop_unset
from groundling.cli.row_command import CommandSpec, RowCommand
from groundling.cli.table_reader import read_table
from groundling.core.job import Job
from groundling.data.cell_values import is_missing
from groundling.data.rows import Rows
from groundling.data.safe_writes import check_output, replace_file
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.synthesize.synthesizer import Synthesizer


def _is_unanswered(row: Row) -> bool:
    is_task_row = not (is_missing(row.get("examples")) and is_missing(row.get("inputs")))
    return is_missing(row.get("program" if is_task_row else "output"))


@dataclass(kw_only=True)
class SynthesizeCommand(RowCommand):
    export_path: Path | None

    def _check_paths(self) -> None:
        super()._check_paths()
        options = self.options
        if self.export_path:
            other_paths = (options.model, options.save, options.output, options.report)
            check_output(
                self.export_path, options.force, self._input_paths + [path for path in other_paths if path]
            )

    def _write_extra_outputs(self, job: Job, rows: Rows, exit_stack: ExitStack) -> None:
        if self.export_path and isinstance(job, Synthesizer):
            exit_stack.enter_context(replace_file(self.export_path)).write(job.source(rows).encode())

    def _count_row(self, row: Row) -> None:
        super()._count_row(row)
        self.counts["doubtful"] += bool(row["filled"] and row["doubtful"])

    def _build_report(self, job: Job, rows: Rows) -> Report:
        return job.report(rows)


def run_synthesize(
    data_paths: Sequence[Path],
    synthesize_options: SynthesizeOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    # --column input=first --column input=last, like input=first,last, names several inputs.
    input_aliases = [
        entry for entry in input_options.column if entry.partition("=")[0].strip().lower() == "input"
    ]
    aliased_columns = [name for entry in input_aliases for name in entry.partition("=")[2].split(",")]
    input_columns = [name for entry in synthesize_options.input_columns for name in entry.split(",")]
    if len(aliased_columns) > 1:
        input_options = replace(
            input_options, column=tuple(entry for entry in input_options.column if entry not in input_aliases)
        )
        input_columns += aliased_columns
    settings = {
        "domain": synthesize_options.domain,
        "without": [
            component.strip() for entry in synthesize_options.without for component in entry.split(",")
        ]
        or None,
        "effort": synthesize_options.effort,
        "input_columns": input_columns or None,
    }
    if options.minutes and (options.test or options.folds) and (options.learn or not options.model):
        options = replace(options, minutes=options.minutes / 2)  # half for training, half for evaluation
    display_columns = (
        "task",
        *input_columns,
        "input",
        "text",
        "output",
        "outputs",
        "confidence",
        "doubtful",
        "rivals",
        "program",
    )
    spec = CommandSpec(
        Synthesizer,
        display_columns,
        _is_unanswered,
        "give some `examples`, or type a few outputs in a column `output`",
    )
    command = SynthesizeCommand(
        data_paths, options, input_options, settings, spec=spec, export_path=synthesize_options.export
    )
    command.run_job(*command.load_inputs())
    if doubtful_count := command.counts["doubtful"]:
        print(
            f"{doubtful_count:,} marked doubtful: check those, add one as an example, and run again.",
            file=sys.stderr,
        )


def run_libraries(
    data_paths: Sequence[Path],
    library_columns: Sequence[str],
    folds: int | None,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    from groundling.synthesize.library_ranking import rank_libraries

    CommandContext(data_paths, options, input_options).check_arguments()
    rows = read_table(data_paths, "libraries", input_options)
    ranking = rank_libraries(rows, library_columns, **drop_unset(folds=folds, seed=options.seed))
    with ExitStack() as exit_stack:
        terminal.output_rows(ranking, [*ranking[0]], options.output, exit_stack)
