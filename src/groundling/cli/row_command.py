"""The command flow of the jobs that fill in rows: validate, read, train, evaluate, write."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from groundling.cli import terminal
from groundling.cli.command_context import CommandContext
from groundling.core.job import Job
from groundling.data.corrections import PREDICTION_COLUMNS
from groundling.data.output import Output, SourceOutput
from groundling.data.rows import Rows, RowSource
from groundling.data.safe_writes import replace_file
from groundling.data.schema import OUTPUT_COLUMNS, Row
from groundling.errors import InputError
from groundling.reporting.report import Report


@dataclass(frozen=True)
class CommandSpec:
    """The job-specific parts of a `RowCommand`."""

    job_class: type[Job]
    display_columns: Sequence[str]  # the columns printed to a terminal
    is_unanswered: Callable[[Row], bool]  # whether an output row has no prediction
    training_data_hint: str  # the remedy shown when there are no training rows
    side_tables: Sequence[str] = ()  # the other table types that the command reads


@dataclass(kw_only=True)
class RowCommand(CommandContext):
    """One run of a row job. `counts` accumulates the totals of the summary line as rows are filled."""

    spec: CommandSpec
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def _table_types(self) -> tuple[str, ...]:
        return (self.spec.job_class.name, *self.spec.side_tables)

    def load_inputs(self) -> tuple[Job, Rows]:
        """Validate the arguments, and return the job and its input rows. No training happens here."""
        self.check_arguments()
        job = self._create_or_load_job(self.spec.job_class)
        rows = self._read_rows(self.data_paths)
        job.check_clashes(rows)
        return job, rows

    def run_job(self, job: Job, rows: Rows) -> None:
        """Train and evaluate `job` as the options specify, write the outputs, and print a summary."""
        options = self.options
        test_rows = self._read_rows([options.test]) if options.test else None
        self.table_reader.check_aliases_used()
        previous_row_count = job.learned
        self._train_job(job, rows)
        if test_rows is not None:
            report = job.evaluate(test_rows)
        elif options.folds is not None:
            report = job.cross_validate(rows, options.folds)
        else:
            report = self._build_report(job, rows)
        self._write_results(job, rows, report)
        print(
            f"{self._format_input_size(rows)} {max(job.learned - previous_row_count, 0):,} learned from, "
            f"{self.counts['filled']:,} filled, {self.counts['unanswered']:,} left unanswered",
            *([report] if options.test or options.folds else report.notes),
            sep="\n",
            file=sys.stderr,
        )

    def _train_job(self, job: Job, rows: Rows) -> None:
        if not self.options.model:
            if not job.fit(rows).learned:
                raise InputError(
                    f"{self.data_paths[0]}: there is no row to learn from; "
                    f"{self.spec.training_data_hint}, or pass --model"
                )
        elif self.options.learn:
            job.teach(rows)

    def _build_report(self, job: Job, rows: Rows) -> Report:
        return job.report(rows) if self.options.report else Report("", {}, job.notes)

    def _count_row(self, row: Row) -> None:
        self.counts["filled"] += row["filled"]
        self.counts["unanswered"] += self.spec.is_unanswered(row)

    def _format_input_size(self, rows: Rows) -> str:
        return f"{len(rows):,} rows read,"

    def _read_rows(self, paths: Sequence[Path]) -> Rows:
        return self.table_reader.read_rows(paths, self.spec.job_class.name)

    def _fill_source(self, job: Job, source: RowSource) -> Iterator[Row]:
        for row in job.fill(Rows([source])):
            self._count_row(row)
            yield row

    def _fill_sources(self, job: Job, rows: Rows) -> list[SourceOutput]:
        """Return each source's filled rows. `counts` is complete once they have been consumed."""
        predicted_columns = {*PREDICTION_COLUMNS[job.name], *OUTPUT_COLUMNS}
        return [
            SourceOutput(source, self._fill_source(job, source), predicted_columns) for source in rows.sources
        ]

    def _list_display_rows(self, job: Job, rows: Rows) -> Iterable[Row]:
        return (
            row
            for source_output in self._fill_sources(job, rows)
            for row in source_output.iterate_rows()
            if row["filled"]
        )

    def _build_output(self, job: Job, rows: Rows) -> Output:
        source_outputs = [
            replace(source_output, only_filled=self.options.only_filled, restores_names=True)
            for source_output in self._fill_sources(job, rows)
        ]
        return Output(
            source_outputs,
            column_mapper=self.table_reader.get_column_mapper(job.name),
            report_loss=partial(print, file=sys.stderr),
        )

    def _write_output(self, job: Job, rows: Rows, path: Path, exit_stack: ExitStack) -> None:
        self._build_output(job, rows).write_file(exit_stack.enter_context(replace_file(path)), path)

    def _write_extra_outputs(self, job: Job, rows: Rows, exit_stack: ExitStack) -> None:
        """Write the command's additional outputs, if it has any."""

    def _write_results(self, job: Job, rows: Rows, report: Report) -> None:
        """Write all outputs. Each file is moved to its destination only after all are complete."""
        options = self.options
        with ExitStack() as exit_stack:
            if options.output:
                self._write_output(job, rows, options.output, exit_stack)
            self._write_extra_outputs(job, rows, exit_stack)
            if options.report:
                report.write(exit_stack.enter_context(replace_file(options.report)))
            if options.save:
                job.save(options.save)
        if options.output:
            return
        if sys.stdout.isatty():
            terminal.print_table(self._list_display_rows(job, rows), self.spec.display_columns)
        else:
            terminal.write_to_pipe(self._build_output(job, rows))
