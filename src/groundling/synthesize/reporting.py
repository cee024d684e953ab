"""The Synthesizer's metrics and report sections."""

from collections.abc import Sequence
from statistics import fmean

from groundling.core.metrics import compute_wilson_interval
from groundling.data.schema import truncate_repr
from groundling.reporting.report import Report
from groundling.reporting.sections import (
    Bitmap,
    CodeBlock,
    Graph,
    GraphNode,
    LineChart,
    Section,
    Table,
    TableCell,
)
from groundling.synthesize.evaluation import TaskResult
from groundling.synthesize.learning.state import SynthesisState
from groundling.synthesize.prediction import ProgramPosterior
from groundling.synthesize.programs import formatting
from groundling.synthesize.programs.terms import Symbol, flatten_term
from groundling.synthesize.search.search_prior import SearchPrior

MAX_DISPLAYED_TASKS = 500


def _build_library_sections(search_prior: SearchPrior) -> list[Section]:
    names = search_prior.entry_names
    bodies = search_prior.library.bodies
    if not bodies:
        return []
    programs = [term for term in search_prior.rewritten_programs if term]
    direct_use_counts = {entry: sum(entry in flatten_term(term) for term in programs) for entry in bodies}
    dependencies = {
        entry: [dependency for dependency in bodies if dependency in flatten_term(body)]
        for entry, body in bodies.items()
    }
    transitive_dependencies: dict[Symbol, set[Symbol]] = {}
    for entry in bodies:
        transitive_dependencies[entry] = {entry}.union(
            *(transitive_dependencies[dependency] for dependency in dependencies[entry])
        )
    entry_sets = [
        set().union(*(transitive_dependencies.get(symbol, ()) for symbol in flatten_term(term)))
        for term in programs
    ]
    task_counts = {entry: sum(entry in entries for entries in entry_sets) for entry in bodies}
    nodes = [
        GraphNode(
            names[entry],
            f"{task_counts[entry]:,} tasks",
            [[*bodies].index(dependency) for dependency in dependencies[entry]],
        )
        for entry in bodies
    ]
    definitions = formatting.format_definitions(search_prior.library, names, programs)
    rows: list[list[TableCell]] = [
        [CodeBlock(definitions[names[entry]]), f"{direct_use_counts[entry]:,}"] for entry in bodies
    ]
    caption = "An entry is named by the words that align with it, and joined to those that it is built from."
    return [
        Graph("The library", caption, nodes),
        Table("Its definitions", "", ["entry", "programs that call it"], rows),
    ]


def _build_program_table(
    search_prior: SearchPrior, posteriors: Sequence[tuple[str, ProgramPosterior]]
) -> Table:
    draw = search_prior.domain.draw

    def render_examples(posterior: ProgramPosterior) -> TableCell:
        if draw:
            return Bitmap(draw(posterior.task.examples[0][1]))
        return CodeBlock(
            "\n".join(
                f"{truncate_repr(input_value, 36)} → {truncate_repr(output, 36)}"
                for input_value, output in posterior.task.examples[:3]
            )
        )

    rows: list[list[TableCell]] = [
        [
            name,
            posterior.task.text,
            render_examples(posterior),
            CodeBlock(
                formatting.format_program(
                    posterior.programs[0], search_prior.library, search_prior.entry_names
                )
            )
            if posterior.programs
            else "unsolved",
        ]
        for name, posterior in posteriors[:MAX_DISPLAYED_TASKS]
    ]
    caption = "Each program reproduces all of its task's examples."
    if len(posteriors) > MAX_DISPLAYED_TASKS:
        caption = f"The first {MAX_DISPLAYED_TASKS} of {len(posteriors):,}. {caption}"
    return Table("Programs", caption, ["task", "description", "examples", "program"], rows)


def build_model_report(
    search_prior: SearchPrior, state: SynthesisState, posteriors: Sequence[tuple[str, ProgramPosterior]]
) -> Report:
    unsolved = [name or posterior.task.origin for name, posterior in posteriors if not posterior.programs]
    metrics: dict[str, float] = {
        "tasks": len(posteriors),
        "unsolved": len(unsolved),
        "library_entries": len(state.library.bodies),
    }
    notes = []
    if unsolved:
        notes.append(
            f"No program was found for {truncate_repr(unsolved)}; check the examples for errors, "
            "or raise effort (--effort)."
        )
    sections: list[Section] = [
        *_build_library_sections(search_prior),
        _build_program_table(search_prior, posteriors),
    ]
    if len(state.history) > 1:
        seconds, solved = zip((0, 0), *state.history, strict=True)
        series = {"solved": [count / len(state.records) for count in solved]}
        sections.insert(
            0,
            LineChart(
                "Tasks solved while learning", f"Of {len(state.records):,}.", "seconds", seconds, {**series}
            ),
        )
    return Report("Synthesizer", metrics, notes, sections)


def build_summary_report(state: SynthesisState) -> Report:
    """Return the metrics that need no domain, for a loaded model whose domain is unresolved."""
    unsolved = sum(not record.solutions for record in state.records)
    return Report(
        "Synthesizer",
        {"tasks": len(state.records), "unsolved": unsolved, "library_entries": len(state.library.bodies)},
    )


def build_evaluation_report(
    search_prior: SearchPrior, state: SynthesisState, task_results: Sequence[TaskResult], title: str
) -> Report:
    solved_count = sum(bool(task_result.posterior.programs) for task_result in task_results)
    example_results = [result for task_result in task_results for result in task_result.example_results]
    metrics: dict[str, float] = {"tasks": len(task_results), "solved": solved_count / len(task_results)}
    if example_results:
        correct_count = sum(result.is_correct for result in example_results)
        metrics |= {"withheld": len(example_results), "accuracy": correct_count / len(example_results)}
        metrics["accuracy_low"], metrics["accuracy_high"] = compute_wilson_interval(
            correct_count, len(example_results)
        )
        metrics["baseline"] = fmean(result.is_baseline_correct for result in example_results)
        metrics["confidence"] = fmean(result.confidence for result in example_results)
    metrics["seen_in_training"] = sum(task_result.training_overlap_count for task_result in task_results)
    notes = []
    if example_results:
        notes.append(
            "Accuracy is on withheld examples. The baseline repeats the input or the commonest output."
        )
    return Report(
        title,
        metrics,
        notes,
        build_model_report(search_prior, state, [task_result[:2] for task_result in task_results]).sections,
    )
