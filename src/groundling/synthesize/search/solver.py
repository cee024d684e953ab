"""Solving tasks under a search prior, in parallel."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from groundling.data.serialization import serializable
from groundling.runtime.parallel import parallel_map, resolve_worker_count, wrap_task_errors
from groundling.runtime.progress import Deadline, track_progress
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.programs.interpreter import FAILED, Interpreter, open_interpreter
from groundling.synthesize.programs.terms import Term, deduplicate
from groundling.synthesize.search.search_prior import SearchPrior
from groundling.synthesize.tasks import Task

if TYPE_CHECKING:
    from groundling.synthesize.search.program_search import ProgramSearch

MAX_SOLUTIONS = 60  # per task
COST_MARGIN = 10.0  # nats by which a retained solution may exceed the best cost
MAX_TRAINING_SOLUTIONS = 2  # for a training task with no query inputs
UNSOLVED_LANGUAGE_WEIGHT = 0.7  # lower for an unsolved training task, whose words may not be learned yet
FAILURE_PENALTY = 12.0  # nats, for a program that fails on all of the task's query inputs
INTERPRETER_SLOWDOWN = 10  # budget charged for each candidate that the interpreter evaluates
MIN_PARALLEL_BUDGET = 200_000  # total candidates below which tasks are solved in this process
SUGGESTION_COST = 10_000  # candidates that take as long as one call of `Domain.suggest`


@serializable("synthesize.solution", {"program": "program", "cost": "cost"})
class Solution(NamedTuple):
    program: Term  # in primitives
    cost: float


class SearchRequest(NamedTuple):
    task: Task
    seed: Sequence[int]
    budget: int  # in candidates
    refinement_budget: int  # candidates for finding a cheaper program, once there is a solution
    previous_solutions: Sequence[Term] = ()
    task_index: int | None = None  # the index among the training tasks, if it is one
    near_misses: Sequence[Term] = ()


class SearchResult(NamedTuple):
    solutions: list[Solution]  # cheapest first
    training_programs: Sequence[Term] = ()  # forms of the best solution, simplest first
    candidate_count: int = 0
    near_misses: Sequence[Term] = ()


def _get_slowdown(domain: Domain) -> int:
    return 1 if domain.compiled else INTERPRETER_SLOWDOWN


def _run_search(
    search_prior: SearchPrior,
    method: str,
    request: SearchRequest,
    suggestions: Sequence[Term],
    interpreter: Interpreter,
    deadline: Deadline,
) -> ProgramSearch:
    from groundling.synthesize.search.program_search import ProgramSearch

    task, domain = request.task, search_prior.domain
    initial_terms = [*request.previous_solutions, *request.near_misses, *suggestions]
    grammar = search_prior.extend_grammar(initial_terms)
    slowdown = _get_slowdown(domain)
    task_prior = search_prior.build_task_prior(task, grammar, request.task_index)
    if request.task_index is not None and not request.previous_solutions:
        task_prior = task_prior._replace(language_weight=UNSOLVED_LANGUAGE_WEIGHT)
    search = ProgramSearch(
        grammar, task_prior, task.type, task.decode_examples(domain), interpreter, deadline
    )
    budget, refinement_budget = request.budget // slowdown, request.refinement_budget // slowdown
    if method == "laps":
        search.run_enumeration(budget, refinement_budget)
    else:
        initial_programs = grammar.pack_terms([*map(search_prior.library.rewrite_term, initial_terms)])
        templates = search_prior.templates.score_against_words(search_prior.encode_description(task))
        search.run_evolution(initial_programs, templates, budget, refinement_budget, request.seed)
    return search


def solve_task(
    search_prior: SearchPrior, method: str, request: SearchRequest, deadline: Deadline
) -> SearchResult:
    """Solve one task. The interpreter has verified every returned solution on the examples."""
    task, domain, library = request.task, search_prior.domain, search_prior.library
    search = None
    examples = task.decode_examples(domain)
    consistent_programs = [*request.previous_solutions]
    with open_interpreter(domain) as interpreter:
        suggestions = (
            domain.suggest(examples, task.text) if domain.suggest and not consistent_programs else []
        )
        if domain.suggest and method != "laps":
            reused = [library.expand_term(term) for term in search_prior.reusable_programs]
            candidates = (term for term in (*suggestions, *reused) if term.head.type == task.type)
            consistent_programs += [
                term for term in candidates if interpreter.satisfies_examples(term, examples)
            ]
        if request.budget and not (domain.suggest and consistent_programs) and not deadline.is_expired:
            search = _run_search(search_prior, method, request, suggestions, interpreter, deadline)
            verified = (
                term
                for term in search.get_solutions()
                if term in consistent_programs or interpreter.satisfies_examples(term, examples)
            )
            max_count = None if task.inputs or request.task_index is None else MAX_TRAINING_SOLUTIONS
            consistent_programs += [*islice(verified, max_count)]
        grammar = search_prior.extend_grammar(consistent_programs)
        inputs = [*map(domain.read_input, task.inputs)]
        task_prior = search_prior.build_task_prior(task, grammar, request.task_index)
        solutions = []
        consistent_programs = deduplicate(consistent_programs)
        outputs = [interpreter.run_programs(consistent_programs, input_value) for input_value in inputs]
        for index, term in enumerate(consistent_programs):
            failure_count = sum(row[index] is FAILED for row in outputs)
            cost = min(
                task_prior.compute_cost(grammar, term),
                task_prior.compute_cost(grammar, library.rewrite_term(term)),
            )
            solutions.append(Solution(term, cost + FAILURE_PENALTY * failure_count / max(len(inputs), 1)))
        solutions.sort(key=lambda solution: solution.cost)
        solutions = [
            solution
            for solution in solutions[:MAX_SOLUTIONS]
            if solution.cost <= solutions[0].cost + COST_MARGIN
        ]
        training_programs = [solution.program for solution in solutions[:1]]
        if search and training_programs and request.task_index is not None:
            from groundling.synthesize.search.simplification import simplify_program

            training_programs = simplify_program(training_programs[0], search)
    if not search:
        return SearchResult(solutions, training_programs)
    return SearchResult(
        solutions, training_programs, search.candidate_count * _get_slowdown(domain), search.get_near_misses()
    )


def _solve_sequentially(
    search_prior: SearchPrior, method: str, deadline: Deadline, requests: Sequence[SearchRequest]
) -> list[SearchResult | None]:
    results: list[SearchResult | None] = []
    for index, request in enumerate(track_progress(requests, "Tasks")):
        task_deadline = deadline.take_fraction(min(3 / (len(requests) - index), 1))
        if index and deadline.is_expired:
            results.append(None)
            continue
        with wrap_task_errors(f"the task at {request.task.origin}"):
            results.append(solve_task(search_prior, method, request, task_deadline))
    return results


def solve_tasks(
    search_prior: SearchPrior,
    method: str,
    requests: Sequence[SearchRequest],
    workers: int | None,
    deadline: Deadline,
    progress_label: str,
) -> list[SearchResult | None]:
    """Return a result for each of `requests`, or None where `deadline` expired before its search began."""
    total_budget = sum(
        SUGGESTION_COST if search_prior.domain.suggest else request.budget for request in requests
    )
    shard_count = (
        1 if total_budget < MIN_PARALLEL_BUDGET else min(resolve_worker_count(workers), len(requests))
    )
    _ = search_prior.templates  # fills the cached property once, and not in each worker
    if shard_count == 1:
        return _solve_sequentially(search_prior, method, deadline, requests)
    shards = {f"shard {index + 1} of the tasks": requests[index::shard_count] for index in range(shard_count)}
    results = parallel_map(
        partial(_solve_sequentially, search_prior, method, deadline), shards, workers, progress_label
    )
    return [results[index % shard_count][index // shard_count] for index in range(len(requests))]
