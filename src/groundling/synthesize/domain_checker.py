"""`check_domain`: running random programs to find the defects of a domain that would hinder a search."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from groundling.data.cell_values import to_json
from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.runtime.progress import Deadline
from groundling.synthesize.domains.registry import resolve_domain
from groundling.synthesize.learning.synthetic_tasks import sample_programs
from groundling.synthesize.programs import type_annotations
from groundling.synthesize.programs.domain import Domain, if_
from groundling.synthesize.programs.formatting import format_expression
from groundling.synthesize.programs.interpreter import FAILED, open_interpreter
from groundling.synthesize.programs.library import Library
from groundling.synthesize.programs.terms import Symbol, Term, deduplicate
from groundling.synthesize.search.program_search import ProgramSearch
from groundling.synthesize.search.search_prior import SearchPrior
from groundling.synthesize.tasks import Task

SAMPLED_PROGRAM_COUNT = 2000
MAX_COMPARED_PROGRAMS = 40
MAX_TIMEOUTS = 20
MIN_CALL_COUNT = 20


def _check_types_inhabited(domain: Domain) -> list[str]:
    inhabited_types = {symbol.type for symbol in domain.symbols if not symbol.parameters}
    for _ in domain.types:
        inhabited_types |= {
            symbol.type
            for symbol in domain.symbols
            if all(parameter.type in inhabited_types for parameter in symbol.parameters)
        }
    parameter_types = [parameter.type for symbol in domain.symbols for parameter in symbol.parameters]
    required_types = [
        *([] if domain.suggest else parameter_types),
        *map(type_annotations.get_type_name, domain.outputs),
    ]
    return [
        f"no program has the type {type}; add a constant or a function that returns it"
        for type in deduplicate(required_types)
        if type not in inhabited_types
    ]


class _CallRecorder:
    """A copy of a domain whose functions count their calls and check their arguments and results."""

    def __init__(self, domain: Domain) -> None:
        self.errors: dict[tuple[str, str], str] = {}  # the first message for each (function name, error)
        self.call_counts, self.return_counts = Counter[str](), Counter[str]()
        self.domain = replace(domain)
        self.domain.implementations = {
            symbol: function if function is if_ else self._wrap_function(symbol, function)
            for symbol, function in domain.implementations.items()
        }

    def _wrap_function(self, symbol: Symbol, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_and_check(*arguments: Any) -> Any:
            self.call_counts[symbol.name] += 1
            original_arguments = copy.deepcopy(arguments)
            result = function(*arguments)
            self.return_counts[symbol.name] += 1
            if error := self._check_call(symbol, function, original_arguments, arguments, result):
                arguments_text = ", ".join(truncate_repr(argument, 30) for argument in original_arguments)
                call_text = f"{symbol.name}({arguments_text})"
                self.errors.setdefault((symbol.name, error), f"{call_text} {error}")
            return result

        return call_and_check

    def _check_call(
        self,
        symbol: Symbol,
        function: Callable[..., Any],
        original_arguments: Any,
        arguments: Any,
        result: Any,
    ) -> str | None:
        if _snapshot_value(original_arguments) != _snapshot_value(arguments):
            return "mutates its argument; copy it first"
        if not (
            type_annotations.matches_type(result, self.domain.types[symbol.type])
            or (result is None and self.domain.compiled)
        ):
            return f"does not return {symbol.type}; correct the function or its annotation"
        if not any(map(callable, arguments)) and _snapshot_value(function(*arguments)) != _snapshot_value(
            result
        ):
            return "is not deterministic; remove its state or randomness"
        return None


def _snapshot_value(value: Any) -> str:
    """Return the `repr` of `value` without memory addresses, so that any two values can be compared."""
    return re.sub(r" at 0x\w+", "", repr(value))


def _is_valid_output(domain: Domain, value: Any) -> bool:
    try:
        return value is not FAILED and domain.infer_output_type([domain.read_output(value)]) is not None
    except ValueError:
        return False


def _check_compiled_evaluator(
    search_prior: SearchPrior, programs: list[Term], inputs: Sequence[Any]
) -> list[str]:
    """Check that the compiled evaluator accepts most `programs` when their own outputs are the examples."""
    domain, grammar = search_prior.domain, search_prior.grammar
    acceptance: dict[Term, bool] = {}
    task_prior = search_prior.build_task_prior(Task([], "", "", []), grammar)
    with open_interpreter(domain) as interpreter:
        for program in takewhile(lambda _: len(acceptance) < MAX_COMPARED_PROGRAMS, programs):
            examples = [
                (input_value, interpreter.run_program(program, input_value)) for input_value in inputs
            ]
            if all(_is_valid_output(domain, output) for _, output in examples):
                search = ProgramSearch(
                    grammar, task_prior, program.head.type, examples, interpreter, Deadline()
                )
                acceptance[program] = bool([*search.find_accepted_indices([grammar.encode_term(program)])])
    rejected = [
        format_expression(program, {}) for program, is_accepted in acceptance.items() if not is_accepted
    ]
    if len(rejected) <= len(acceptance) / 2:
        return []
    return [
        f"the compiled evaluator rejects {len(rejected)} of {len(acceptance)} correct programs, "
        f"such as {rejected[0]}"
    ]


def check_domain(domain: str | Domain, inputs: Sequence[Any] = ()) -> list[str]:
    """Run random programs of a domain, and report the defects that would hinder a search.

    It detects types that no program has; functions that mutate their arguments, return the wrong type, are
    not deterministic or always fail; outputs that are not JSON; frequent timeouts; and a compiled
    evaluator that rejects correct programs.

    Args:
        domain: A `Domain`, the name of a built-in domain, or a `module:name` reference.
        inputs: JSON inputs to run programs on. The first 8 of these and the domain's `samples` are used.

    Returns:
        A message for each defect, with its remedy. The list is empty if none was found.

    Raises:
        InputError: If there is no input, or `read_input` rejects one.
    """
    domain = resolve_domain(domain)
    try:
        inputs = [*map(domain.read_input, [*inputs, *domain.samples][:8])]
    except ValueError as error:
        raise InputError(f"{domain.name}: a sample input {error}") from None
    if not inputs:
        raise InputError(
            f"{domain.name}: there is no input to check it on; "
            "set its `samples`, or pass `inputs` (on the command line, a file of tasks)"
        )
    if errors := _check_types_inhabited(domain):
        return errors
    search_prior = SearchPrior(domain, (), [], [], Library())
    recorder = _CallRecorder(domain)
    rng = np.random.default_rng(0)
    types = [*map(type_annotations.get_type_name, domain.outputs)]
    programs = [
        term
        for type in types
        for term in sample_programs(search_prior, type, SAMPLED_PROGRAM_COUNT // len(types), rng)
    ]
    with open_interpreter(recorder.domain) as interpreter:
        for program in (program for program in programs if interpreter.timeout_count < MAX_TIMEOUTS):
            for output in (interpreter.run_program(program, input_value) for input_value in inputs):
                try:
                    to_json(None if output is FAILED else output)
                except TypeError:
                    recorder.errors["", "JSON"] = (
                        f"the output {truncate_repr(output, 40)} is not JSON; convert it in `finish`"
                    )
                except ValueError:  # NaN or infinity, which matches no example
                    continue
    errors = [*recorder.errors.values()]
    errors += [
        f"{name} failed in all {count} calls; check that it works on its annotated types"
        for name, count in recorder.call_counts.items()
        if count >= MIN_CALL_COUNT and not recorder.return_counts[name]
    ]
    if interpreter.timeout_count >= MAX_TIMEOUTS:
        errors.append("programs often time out, which slows a search; bound the loops, or raise `seconds`")
    if domain.compiled:
        errors += _check_compiled_evaluator(search_prior, programs, inputs)
    return errors
