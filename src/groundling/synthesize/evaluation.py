"""Evaluating programs on held-out examples."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from groundling.data.cell_values import to_json
from groundling.errors import InputError
from groundling.runtime.progress import Deadline
from groundling.synthesize.learning.state import SynthesisState
from groundling.synthesize.prediction import ProgramPosterior
from groundling.synthesize.programs.domain import Domain, Example
from groundling.synthesize.programs.interpreter import is_same_output, open_interpreter
from groundling.synthesize.task_parsing import ParsedRow, group_rows_by_task, restrict_inputs
from groundling.synthesize.tasks import Task


class ExampleResult(NamedTuple):
    """The result for one held-out example."""

    is_correct: bool
    confidence: float
    is_baseline_correct: bool


class TaskResult(NamedTuple):
    name: str
    posterior: ProgramPosterior
    example_results: list[ExampleResult]
    training_overlap_count: int  # how many of its rows occur in the training data


def _predict_baseline(task: Task, input_value: Any) -> Any:
    """Return `input_value` itself or the most frequent output, whichever rule fits more examples."""
    counts = Counter(to_json(expected) for _, expected in task.examples)
    unchanged_count = sum(example_input == output for example_input, output in task.examples)
    if unchanged_count >= max(counts.values()):
        return input_value
    return max((expected for _, expected in task.examples), key=lambda expected: counts[to_json(expected)])


def _evaluate_examples(
    domain: Domain, posterior: ProgramPosterior, held_out: Sequence[Example]
) -> list[ExampleResult]:
    with open_interpreter(domain) as interpreter:
        outputs = [posterior.predict_output(interpreter, input_value) for input_value, _ in held_out]
    return [
        ExampleResult(
            is_same_output(output.value, expected),
            output.confidence,
            is_same_output(_predict_baseline(posterior.task, input_value), expected),
        )
        for output, (input_value, expected) in zip(outputs, held_out, strict=True)
    ]


class _PendingTask(NamedTuple):
    """A test task that the model has no program for."""

    name: str
    full_task: Task
    training_task: Task
    held_out_examples: list[Example]
    training_overlap_count: int


def evaluate_tasks(
    parsed_rows: list[ParsedRow],
    state: SynthesisState,
    domain: Domain,
    solve_tasks: Callable[[Sequence[Task], Deadline], list[ProgramPosterior]],
    deadline: Deadline,
) -> list[TaskResult]:
    """Evaluate the stored program of each task in `state`, and solve the others with examples held out."""
    by_name = state.records_by_name
    results, pending_tasks = [], []
    training_keys = {to_json(example) for record in state.records for example in record.task.examples}
    extra_examples: dict[object, list[Example]] = {
        parsed_row.origin: parsed_row.extra_examples for parsed_row in parsed_rows
    }
    for key, group in group_rows_by_task(parsed_rows, with_extras=False).items():
        examples = group.list_examples()
        held_out = extra_examples.get(key, [])
        overlap_flags = [to_json(example) in training_keys for example in examples or held_out]
        if (record := by_name.get(group.name)) and overlap_flags and not (group.is_single_row and examples):
            restricted = restrict_inputs(examples or held_out, record.task)
            overlap_flags = [
                is_overlap or to_json(restricted_example) in training_keys
                for is_overlap, restricted_example in zip(overlap_flags, restricted, strict=True)
            ]
            posterior = ProgramPosterior(record.task, record.solutions)
            results.append(
                TaskResult(
                    group.name,
                    posterior,
                    _evaluate_examples(domain, posterior, examples or held_out),
                    sum(overlap_flags),
                )
            )
        elif examples:
            task = training_task = group.to_task(domain)
            if not held_out and len(examples) > 1:
                training_task, held_out = replace(task, examples=examples[:-1]), examples[-1:]
            pending_tasks.append(
                _PendingTask(
                    group.name,
                    task,
                    training_task,
                    held_out,
                    int(all(overlap_flags)) if group.is_single_row else sum(overlap_flags),
                )
            )
    if not (results or pending_tasks):
        raise InputError(
            "no test row has an example; give rows with `examples`, or with `input` and `output`"
        )
    posteriors = solve_tasks(
        [pending.training_task for pending in pending_tasks], deadline.take_fraction(0.85)
    )
    example_results = [
        _evaluate_examples(domain, posterior, pending.held_out_examples)
        for posterior, pending in zip(posteriors, pending_tasks, strict=True)
    ]
    # A program that is correct on its held-out example fits all examples. Solve the others again in full.
    retry_indices = [
        index
        for index, pending in enumerate(pending_tasks)
        if pending.full_task is not pending.training_task and not example_results[index][0].is_correct
    ]
    for index, posterior in zip(
        retry_indices,
        solve_tasks([pending_tasks[index].full_task for index in retry_indices], deadline),
        strict=True,
    ):
        posteriors[index] = posterior
    return results + [
        TaskResult(pending.name, posteriors[index], example_results[index], pending.training_overlap_count)
        for index, pending in enumerate(pending_tasks)
    ]
