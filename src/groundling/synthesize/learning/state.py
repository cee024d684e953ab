"""The Synthesizer's training state: a record per task, the library and the history."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from groundling.data.serialization import serializable
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.programs.library import Library
from groundling.synthesize.programs.terms import Symbol, Term, flatten_term
from groundling.synthesize.search.solver import Solution
from groundling.synthesize.task_parsing import TaskRows
from groundling.synthesize.tasks import Task
from groundling.synthesize.unread_columns import select_columns


@serializable(
    "synthesize.task_record",
    {
        "name": "name",
        "is_single_row": "is_whole",
        "task": "task",
        "solutions": "solutions",
        "training_programs": "lessons",
        "near_misses": "misses",
        "failure_count": "failures",
        "refinement_count": "polishes",
        "queue_position": "due",
        "saved_columns": None,
    },
)
@dataclass
class TaskRecord:
    name: str  # used only for lookup
    is_single_row: bool  # whether the task was given as one row, and not as a row per example
    task: Task
    solutions: Sequence[Solution] = ()
    training_programs: Sequence[Term] = ()
    near_misses: Sequence[Term] = ()  # the best incorrect programs, while the task is unsolved
    failure_count: int = 0  # searches that found no solution
    refinement_count: int = 0  # searches since the first solution
    queue_position: float = 0.0  # the task with the lowest value is searched next
    saved_columns: set[str] | None = None  # the input columns that a saved model keeps; None keeps all

    def to_stored(self) -> dict[str, Any]:
        return {"task": select_columns(self.task, self.saved_columns)}


@serializable(
    "synthesize.state",
    {"records": "records", "library": "library", "history": "history", "stalled_candidate_count": "stalled"},
)
@dataclass
class SynthesisState:
    records: list[TaskRecord] = field(default_factory=list)
    library: Library = field(default_factory=Library)
    # After each round: the elapsed seconds and the number of solved tasks.
    history: list[tuple[float, int]] = field(default_factory=list)
    stalled_candidate_count: int = 0  # candidates generated since a task was last solved

    @property
    def records_by_name(self) -> dict[str, TaskRecord]:
        """The records by task name.

        The empty name refers to an unnamed task that was given as a row per example, or to the only task.
        """
        return {
            record.name: record
            for record in self.records
            if record.name or not record.is_single_row or len(self.records) == 1
        }

    def with_tasks(self, groups: Iterable[TaskRows], domain: Domain) -> SynthesisState:
        """Return a copy with the tasks of `groups` added or extended, and with every failure count reset."""
        records = [
            replace(record, failure_count=0, queue_position=float(bool(record.solutions)), saved_columns=None)
            for record in self.records
        ]
        state = SynthesisState(records, self.library, [*self.history])
        by_name = state.records_by_name
        existing_keys = {(record.name, record.task.key) for record in records}
        for group in groups:
            if not group.is_single_row and (record := by_name.get(group.name)):
                if (task := group.merge_with_task(record.task).to_task(domain)).key != record.task.key:
                    record.task = task
                    record.solutions = record.training_programs = ()
                    record.refinement_count = 0
            elif group.examples and (group.name, (task := group.to_task(domain)).key) not in existing_keys:
                existing_keys.add((group.name, task.key))
                records.append(TaskRecord(group.name, group.is_single_row, task))
        return state

    @property
    def required_symbols(self) -> set[Symbol]:
        """The symbols that the domain must supply."""
        terms = [
            term
            for record in self.records
            for term in (
                *record.training_programs,
                *record.near_misses,
                *(solution.program for solution in record.solutions),
            )
        ]
        return {symbol for term in terms for symbol in flatten_term(term) if symbol.kind != "constant"}

    def to_stored(self) -> dict[str, Any]:
        """Omit unsolved tasks with no saved column, since they would have no input to retry on."""
        return {
            "records": [
                record for record in self.records if record.solutions or record.saved_columns != set()
            ]
        }
