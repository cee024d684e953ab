"""The Synthesizer, which finds a program for each task and learns a library from the solved tasks."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from groundling.core.cross_validation import format_title, partition, split_folds
from groundling.core.job import Job
from groundling.core.model_store import SavedModel
from groundling.data.corrections import record_prediction
from groundling.data.reading import Data, to_rows
from groundling.data.rows import RowLocation
from groundling.data.safe_writes import check_output, replace_file
from groundling.data.schema import Row
from groundling.errors import InputError, create_unknown_name_error
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline, track_progress
from groundling.synthesize import evaluation, output, reporting
from groundling.synthesize.domains.registry import BUILT_IN_DOMAINS, UnresolvedDomainName, resolve_domain
from groundling.synthesize.learning.domain_changes import find_broken_record
from groundling.synthesize.learning.state import SynthesisState, TaskRecord
from groundling.synthesize.learning.wake_sleep import WakeSleepLoop
from groundling.synthesize.migration import migrate_state
from groundling.synthesize.prediction import ProgramPosterior
from groundling.synthesize.programs import formatting
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.programs.interpreter import open_interpreter
from groundling.synthesize.programs.terms import Term
from groundling.synthesize.search.recognition import RecognitionModel
from groundling.synthesize.search.search_prior import COMPONENTS, SearchPrior
from groundling.synthesize.search.solver import SearchRequest, Solution, solve_tasks
from groundling.synthesize.task_parsing import (
    JOB_NAME,
    ParsedRow,
    TaskParser,
    TaskRows,
    get_task_key,
    group_rows_by_task,
    is_input_name,
)
from groundling.synthesize.tasks import Task
from groundling.synthesize.unread_columns import (
    find_read_columns,
    has_named_inputs,
    list_columns,
    list_common_columns,
    select_columns,
)

SEARCH_BUDGET = 400_000  # candidates, for a task that is not in the model
REFINEMENT_BUDGET = 12_000  # candidates for finding a cheaper program, once there is a solution
BATCH_SIZE = 2000  # rows filled at once


@dataclass(kw_only=True, eq=False)
class Synthesizer(Job):
    """Synthesizes a program for each task from its examples and optional description.

    A task is one row with `examples` and optional `task`, `text` and `inputs`, or a row per example with
    `input` and an optional `output`. Training follows Wong et al., "Leveraging Language to Learn Program
    Abstractions and Search Heuristics" (2021).

    Args:
        method: The search: `"edits"` mutates the programs with the lowest loss, and `"laps"` enumerates
            programs as in the paper.
        domain: The language of the programs: `"strings"`, `"re2"`, `"logo"`, `"scenes"`, a `module:name`
            reference or a `Domain`.
        without: The components to disable, among `language`, `exclusivity`, `dreams`, `recognition`,
            `library` and `reuse`.
        effort: The factor on every search budget. With `"strings"`, a value above 1 adds a search where
            deduction finds no program.
        input_columns: The columns that form the input of a row per example. The default is the columns
            named like `input`, or else all unreserved columns.
        seed: The random seed.
        top: The number of ranked programs to list in `alternatives`.
        minutes: The time limit of each call that searches, or None for no limit.
        workers: The number of worker processes, or None for one per core.
    """

    name: ClassVar[str] = JOB_NAME
    methods: ClassVar[tuple[str, ...]] = ("edits", "laps")
    explanations: ClassVar[tuple[str, ...]] = ("doubtful", "rivals")
    adjustable: ClassVar[tuple[str, ...]] = ("effort", "input_columns")

    method: str = "edits"
    domain: str | Domain = "strings"
    without: Sequence[str] = ()
    effort: float = 1.0
    input_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.without, self.input_columns = (
            [names] if isinstance(names, str) else list(names) for names in (self.without, self.input_columns)
        )
        if unknown_names := [component for component in self.without if component not in COMPONENTS]:
            raise create_unknown_name_error("part", unknown_names[0], COMPONENTS)
        if not 0 < self.effort < 1e6:
            raise InputError(f"effort must be above 0 and below 1,000,000, got {self.effort}")
        super().__post_init__()

    def _reset_state(self) -> None:
        self._state = SynthesisState()
        self._recognition: RecognitionModel | None = None
        self._cached_prior: SearchPrior | None = None
        self._cached_prior_settings: tuple[Any, ...] = ()  # those that `_cached_prior` was built with
        self._solution_cache: dict[str, Sequence[Solution]] = {}  # for tasks outside the model

    @property
    def _loop(self) -> WakeSleepLoop:
        components = [component for component in COMPONENTS if component not in self.without]
        return WakeSleepLoop(
            resolve_domain(self.domain), self.method, components, self.seed, self.effort, self.workers
        )

    def _get_validated_state(self, domain: Domain) -> SynthesisState:
        if missing_symbols := sorted(self._state.required_symbols - set(domain.symbols)):
            raise InputError(
                f"the model uses {missing_symbols[0].name!r}, which the domain lacks "
                "or defines with another type; train the model again"
            )
        if self.domain not in BUILT_IN_DOMAINS and (
            record := find_broken_record(self._state.records, domain)
        ):
            raise InputError(
                f"the model's program for the task {record.name!r} no longer reproduces its examples, so the "
                "domain has changed; pass the original domain, or train the model again"
            )
        return self._state

    def _get_prior_settings(self) -> tuple[Any, ...]:
        return self.domain, *self.without

    @property
    def _search_prior(self) -> SearchPrior:
        if self._cached_prior is None or self._cached_prior_settings != self._get_prior_settings():
            loop = self._loop
            self._cached_prior = loop.build_search_prior(
                self._get_validated_state(loop.domain), self._recognition
            )
            self._cached_prior_settings = self._get_prior_settings()
            self._solution_cache = {}
            if self._recognition and not self._recognition.has_shape(
                self._cached_prior.production_counts.shape
            ):
                self._cached_prior.recognition = None  # the domain has gained symbols since training
        return self._cached_prior

    def _parse_rows(self, rows: Data) -> Iterator[ParsedRow]:
        return TaskParser(resolve_domain(self.domain), self.input_columns).parse_rows(rows)

    def _fit(self, rows: Data) -> None:
        self.teach(rows)

    def teach(self, rows: Data) -> Self:
        """Add tasks to the model, and search again for those that are unsolved.

        Args:
            rows: Tasks, in either layout. A row with one example extends the model's task of the same
                name.

        Returns:
            This Synthesizer.
        """
        return self._fit_tasks(group_rows_by_task(self._parse_rows(rows)).values())

    def _fit_tasks(self, groups: Iterable[TaskRows]) -> Self:
        deadline = Deadline.from_minutes(self.minutes)
        loop = self._loop
        groups = [*groups]
        self._check_columns_saved(groups, deadline)
        state = self._get_validated_state(loop.domain).with_tasks(groups, loop.domain)
        if loop.domain.suggest:  # retraining is fast, and makes the model independent of the order of calls
            state = SynthesisState(
                [TaskRecord(record.name, record.is_single_row, record.task) for record in state.records]
            )
        self._state, self._cached_prior = loop.run_rounds(state, deadline)
        self._recognition = self._cached_prior.recognition
        self._solution_cache = {}
        self._cached_prior_settings = self._get_prior_settings()
        for record in self._state.records:  # a model keeps the examples, but no query input
            record.task = replace(record.task, inputs=[])
            if not record.is_single_row:
                record.saved_columns = self._find_needed_columns(record.task, record.solutions)
        return self

    def _check_columns_saved(self, groups: Sequence[TaskRows], deadline: Deadline) -> None:
        """Raise InputError if new examples need a column that the model's examples were saved without."""
        records = self._state.records_by_name
        for group in groups:
            record = None if group.is_single_row or not group.examples else records.get(group.name)
            if not (record and record.solutions and has_named_inputs(record.task)):
                continue
            domain = self._search_prior.domain
            task = group.to_task(domain)
            merged_task = group.merge_with_task(record.task).to_task(domain)
            if not (unsaved_columns := list_columns(task) - list_common_columns(merged_task)):
                continue
            with open_interpreter(domain) as interpreter:
                if interpreter.satisfies_examples(record.solutions[0].program, task.decode_examples(domain)):
                    continue
            [posterior] = self._solve_tasks([task], deadline)
            if needed_columns := sorted(
                unsaved_columns & (self._find_needed_columns(task, posterior.solutions) or set())
            ):
                raise InputError(
                    f"{group.origin}: these examples need the column {needed_columns[0]!r}, "
                    "which the model's examples lack; give the earlier examples again too"
                )

    def _find_needed_columns(self, task: Task, solutions: Sequence[Solution]) -> set[str] | None:
        """Return the input columns that a model or a report may hold, or None for all of them.

        These are the columns that the best program reads. With no program, they are those named as inputs.
        """
        if not has_named_inputs(task):
            return None
        if not solutions:
            return None if self.input_columns else set(filter(is_input_name, list_columns(task)))
        with open_interpreter(self._search_prior.domain) as interpreter:
            return find_read_columns(task, solutions[0].program, interpreter)

    def _hide_unread_columns(self, posterior: ProgramPosterior) -> ProgramPosterior:
        names = self._find_needed_columns(posterior.task, posterior.solutions)
        return ProgramPosterior(select_columns(posterior.task, names), posterior.solutions)

    @property
    def learned(self) -> int:
        return sum(
            1 if record.is_single_row else len(record.task.examples)
            for record in self._state.records
            if record.solutions or record.failure_count
        )

    def _solve_tasks(self, tasks: Sequence[Task], deadline: Deadline) -> list[ProgramPosterior]:
        """Return a posterior for each of `tasks`. Each search depends only on its task and the model."""
        budget, refinement_budget = map(self._loop.scale_budget, (SEARCH_BUDGET, REFINEMENT_BUDGET))
        search_prior = self._search_prior
        settings = [self.method, self.seed, self.effort, self.minutes]
        keys = [json.dumps([task.key, task.inputs, settings]) for task in tasks]
        if uncached_tasks := {
            key: task for key, task in zip(keys, tasks, strict=True) if key not in self._solution_cache
        }:
            requests = [
                SearchRequest(task, [self.seed, int(task.key, 16)], budget, refinement_budget)
                for task in uncached_tasks.values()
            ]
            results = solve_tasks(search_prior, self.method, requests, self.workers, deadline, "Searching")
            for key, result in zip(uncached_tasks, results, strict=True):
                # A search that failed at the deadline is not cached, since a later call may have more time.
                if result and (result.solutions or not deadline.is_expired):
                    self._solution_cache[key] = result.solutions
        return [
            ProgramPosterior(task, self._solution_cache.get(key, ()))
            for key, task in zip(keys, tasks, strict=True)
        ]

    def _predict_tasks(
        self, groups: dict[str | RowLocation, TaskRows]
    ) -> dict[str | RowLocation, ProgramPosterior]:
        """Return posteriors by group key. A group with no new example uses the model's task of its name."""
        records, domain = self._state.records, self._search_prior.domain
        by_name = self._state.records_by_name
        by_key = {record.task.key: record for record in records}
        posteriors, tasks = {}, {}
        for key, group in groups.items():
            named_record = by_name.get(group.name)
            if (
                named_record
                and (not group.is_single_row or not group.examples)
                and group.is_subset_of(named_record.task)
            ):
                posteriors[key] = ProgramPosterior(named_record.task, named_record.solutions)
            elif group.examples and (identical_record := by_key.get((task := group.to_task(domain)).key)):
                posteriors[key] = ProgramPosterior(identical_record.task, identical_record.solutions)
            elif group.examples:
                tasks[key] = task
        return posteriors | dict(
            zip(tasks, self._solve_tasks([*tasks.values()], Deadline.from_minutes(self.minutes)), strict=True)
        )

    def fill(self, rows: Data) -> Iterator[Row]:
        """Predict lazily, one row at a time.

        Args:
            rows: Tasks, in either layout.

        Yields:
            Each row, in order, with its `program`, `output` or `outputs`, `confidence`, `doubtful` and
                `rivals`.
        """
        rows = to_rows(rows, JOB_NAME)
        groups = group_rows_by_task(map(self._validate_columns, self._parse_rows(rows)))
        posteriors = self._predict_tasks(
            {key: group for key, group in groups.items() if group.needs_prediction}
        )
        formatted_programs = {
            key: [*map(self._format_program, posterior.programs[: max(self.top, 1)])]
            for key, posterior in posteriors.items()
        }
        for parsed_rows in batched(
            track_progress(self._parse_rows(rows), "Filling rows", len(rows)), BATCH_SIZE, strict=False
        ):
            with (
                open_interpreter(self._search_prior.domain) as interpreter,
                interpreter.watchdog.limit_memory(),
            ):
                output_rows = [
                    output.clear_prediction(parsed_row, self.added_columns) for parsed_row in parsed_rows
                ]
                for parsed_row, row in zip(parsed_rows, output_rows, strict=True):
                    if parsed_row.needs_prediction and (
                        programs := formatted_programs.get(get_task_key(parsed_row))
                    ):
                        row |= output.build_prediction_columns(
                            parsed_row, posteriors[get_task_key(parsed_row)], programs, self.top, interpreter
                        )
            for parsed_row, row in zip(parsed_rows, output_rows, strict=True):
                yield record_prediction(parsed_row.row, row, JOB_NAME)

    def _validate_columns(self, parsed_row: ParsedRow) -> ParsedRow:
        self.check_clash(parsed_row.row, parsed_row.origin)
        if parsed_row.has_program and (parsed_row.query_inputs or not parsed_row.is_single_row):
            raise InputError(
                f"{parsed_row.origin}: your column 'program' clashes with one that {JOB_NAME} adds; rename it"
            )
        return parsed_row

    def _format_program(self, program: Term) -> str:
        return formatting.format_program(program, self._search_prior.library, self._search_prior.entry_names)

    def evaluate(self, rows: Data) -> Report:
        """Measure accuracy on held-out examples.

        A task that the model has is scored with its stored program. Any other task is solved without its
        `inputs` and `outputs`, or else without its last example, and is scored on those.

        Args:
            rows: Tasks that have examples.

        Returns:
            A report with the fraction `solved`, and the held-out `accuracy` and `baseline`.

        Raises:
            InputError: If no row has an example.
        """
        task_results = self._evaluate_rows([*self._parse_rows(rows)])
        return reporting.build_evaluation_report(
            self._search_prior, self._state, task_results, "Synthesizer: test"
        )

    def _evaluate_rows(self, parsed_rows: list[ParsedRow]) -> list[evaluation.TaskResult]:
        task_results = evaluation.evaluate_tasks(
            parsed_rows,
            self._state,
            self._search_prior.domain,
            self._solve_tasks,
            Deadline.from_minutes(self.minutes),
        )
        return [
            task_result._replace(posterior=self._hide_unread_columns(task_result.posterior))
            for task_result in task_results
        ]

    def cross_validate(self, rows: Data, folds: int) -> Report:
        """Evaluate by k-fold cross-validation over rows, each of which is a whole task or one example.

        Args:
            rows: Tasks that have examples.
            folds: The number of folds.

        Returns:
            A report with the metrics of `evaluate`, pooled over the folds.
        """
        parsed_rows = [parsed_row for parsed_row in self._parse_rows(rows) if parsed_row.examples]
        masks = split_folds(len(parsed_rows), folds, self.seed, "rows that have examples")
        results = []
        for is_test in track_progress(masks, "Folds"):
            train_rows, test_rows = partition(parsed_rows, is_test)
            fold_model = replace(self, minutes=self.minutes and self.minutes / folds / 2)
            fold_model._fit_tasks(group_rows_by_task(train_rows).values())
            results += fold_model._evaluate_rows(test_rows)
        return reporting.build_evaluation_report(
            self._search_prior, self._state, results, format_title(self, folds)
        )

    def _predict_named_tasks(self, rows: Data) -> list[tuple[str, ProgramPosterior]]:
        """Return (name, posterior) pairs for the tasks in `rows`, or else for the model's tasks."""
        groups = group_rows_by_task(self._parse_rows(rows))
        posteriors = self._predict_tasks(groups)
        return [(group.name, posteriors[key]) for key, group in groups.items() if key in posteriors] or [
            (record.name, ProgramPosterior(record.task, record.solutions)) for record in self._state.records
        ]

    def report(self, rows: Data = ()) -> Report:
        """Describe the training history, the library and each task's program.

        Args:
            rows: The tasks to show. The default is the model's tasks.

        Returns:
            A report with the metrics `tasks`, `unsolved` and `library_entries`.
        """
        if isinstance(self.domain, UnresolvedDomainName):
            return reporting.build_summary_report(self._state)
        posteriors = [
            (name, self._hide_unread_columns(posterior))
            for name, posterior in self._predict_named_tasks(rows)
        ]
        return reporting.build_model_report(self._search_prior, self._state, posteriors)

    @property
    def library(self) -> dict[str, str]:
        """The definition of each library entry, by name."""
        search_prior = self._search_prior
        return formatting.format_definitions(
            search_prior.library,
            search_prior.entry_names,
            [term for term in search_prior.rewritten_programs if term],
        )

    def source(self, rows: Data = ()) -> str:
        """Return the programs as a Python module that runs without Groundling.

        Args:
            rows: The tasks to export. The default is the model's tasks.

        Returns:
            Source code that defines `transform(input)` for one solved task, or a dict `TASKS` for several.

        Raises:
            InputError: If no task is solved, or the source of a domain function is unavailable.
        """
        from groundling.synthesize.programs.export import generate_module_source

        return generate_module_source(
            self._search_prior.domain,
            [
                (name, posterior.programs[0])
                for name, posterior in self._predict_named_tasks(rows)
                if posterior.programs
            ],
        )

    def export(self, path: str | PathLike[str], rows: Data = (), *, force: bool = False) -> None:
        """Write the module that `source` returns to a file.

        Args:
            path: The output file.
            rows: The tasks to export. The default is the model's tasks.
            force: Whether to replace an existing file.
        """
        check_output(Path(path), force)
        source = self.source(rows)
        with replace_file(Path(path)) as file:
            file.write(source.encode())

    @property
    def saved_settings(self) -> dict[str, Any]:
        return super().saved_settings | {
            "domain": self.domain.name if isinstance(self.domain, Domain) else str(self.domain)
        }

    def _get_state(self) -> dict[str, Any]:
        return {"state": self._state, "recognition": self._recognition}

    def _set_state(self, state: dict[str, Any]) -> None:
        self.domain = self.domain if self.domain in BUILT_IN_DOMAINS else UnresolvedDomainName(self.domain)
        self._state, self._recognition = state["state"], state["recognition"]

    def _migrate_state(self, model: SavedModel) -> dict[str, Any]:
        return migrate_state(model)
