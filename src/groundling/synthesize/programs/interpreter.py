"""The reference interpreter, which verifies every program that a search returns. It never calls `eval`."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

from groundling.synthesize.programs.domain import MIN_MISMATCH_LOSS, Domain, Example, if_
from groundling.synthesize.programs.resource_limits import ResourceLimitExceeded, Watchdog, start_watchdog
from groundling.synthesize.programs.terms import Term
from groundling.text.tokenization import count_common_prefix

MAX_ITEMS = 100_000  # in a string or a collection, or bits in a number
MAX_CACHED_TERMS = 50_000

_SIZED_TYPES = str, list, tuple, dict, set, frozenset, bytes, range

type Scope = tuple[Any, ...]  # the input, then a (type, value) pair per variable, innermost last
type CompiledTerm = Callable[[Scope], Any]


class Failure(Enum):
    FAILED = "the program gave no output"


FAILED = Failure.FAILED


def _check_size(value: Any) -> Any:
    if isinstance(value, _SIZED_TYPES):
        if len(value) > MAX_ITEMS:
            raise OverflowError
    elif isinstance(value, int) and value.bit_length() > MAX_ITEMS:
        raise OverflowError
    return value


def copy_json(value: Any) -> Any:
    """Return a deep copy of `value`, so that a primitive cannot mutate an example."""
    if type(value) is list:
        return [*map(copy_json, value)]
    return {key: copy_json(item) for key, item in value.items()} if type(value) is dict else value


def is_same_output(actual: Any, expected: Any) -> bool:
    if isinstance(actual, float) and isinstance(expected, int | float):
        return math.isclose(actual, expected, rel_tol=1e-9)
    if isinstance(actual, list | tuple) and isinstance(expected, list):
        return actual == expected or (
            len(actual) == len(expected) and all(map(is_same_output, actual, expected, strict=True))
        )
    return (actual == expected) is True


def compute_loss(actual: Any, expected: Any) -> float:
    """Return 0 if `actual` equals `expected`, and otherwise MIN_MISMATCH_LOSS to 1, rising with their
    distance.
    """
    if is_same_output(actual, expected):
        return 0.0
    distance = 9.0
    if isinstance(actual, str | list) and type(actual) is type(expected):
        start = count_common_prefix(actual, expected)
        actual, expected = actual[start:][::-1], expected[start:][::-1]
        distance = (
            max(len(actual), len(expected))
            - count_common_prefix(actual, expected)
            + abs(len(actual) - len(expected)) / 2
        )
    elif isinstance(actual, int | float) and isinstance(expected, int | float) and abs(actual) < 1e300:
        distance = math.log1p(abs(actual - expected))
    return MIN_MISMATCH_LOSS + (1 - MIN_MISMATCH_LOSS) * distance / (distance + 3)


class Interpreter:
    """Evaluates terms that contain no library entry. A program that raises or times out gives FAILED."""

    def __init__(self, domain: Domain, watchdog: Watchdog) -> None:
        self.domain = domain
        self.watchdog = watchdog
        self.timeout_count = 0
        self._compiled_terms: dict[Term, CompiledTerm] = {}

    def run_program(self, term: Term, input_value: Any) -> Any:
        return self._run_in_scope(term, (copy_json(input_value),))

    def _run_in_scope(self, term: Term, scope: Scope) -> Any:
        try:
            return self.domain.finish(self.watchdog.call_with_limits(self._get_compiled(term), scope))
        except Exception:
            return FAILED
        except ResourceLimitExceeded:
            self.timeout_count += 1
            return FAILED

    def run_programs(self, terms: Sequence[Term], input_value: Any) -> list[Any]:
        """Return the outputs of `terms` on `input_value`. Shared string subterms are evaluated once."""
        scope = (copy_json(input_value),)
        with self.watchdog.limit_memory():
            return [self._run_in_scope(term, scope) for term in terms]

    def satisfies_examples(self, term: Term, examples: Sequence[Example]) -> bool:
        with self.watchdog.limit_memory():
            return all(
                is_same_output(self.run_program(term, input_value), expected)
                for input_value, expected in examples
            )

    def _get_compiled(self, term: Term) -> CompiledTerm:
        if term not in self._compiled_terms:
            if len(self._compiled_terms) > MAX_CACHED_TERMS:
                self._compiled_terms.clear()
            self._compiled_terms[term] = self._compile_term(term)
        return self._compiled_terms[term]

    def _compile_term(self, term: Term) -> CompiledTerm:
        head = term.head
        if head.kind == "constant":
            value = head.value
            return (lambda _: copy_json(value)) if isinstance(value, list) else lambda _: value
        if head.kind == "input":
            return lambda scope: scope[0]
        if head.kind == "variable":
            index = -1 - int(head.name)
            return lambda scope: [value for type, value in scope[1:] if type == head.type][index]
        function = self.domain.implementations[head]
        arguments = [
            _build_lambda(self._get_compiled(argument), parameter.binds)
            if parameter.binds
            else self._get_compiled(argument)
            for parameter, argument in zip(head.parameters, term.arguments, strict=True)
        ]
        if function is if_:
            condition, true_branch, false_branch = arguments
            return lambda scope: true_branch(scope) if condition(scope) else false_branch(scope)
        memo: list[Any] = [None, None]  # the last scope and its value; only strings are cached

        def evaluate_call(scope: Scope) -> Any:
            if scope is memo[0]:
                return memo[1]
            value = _check_size(function(*[compiled_argument(scope) for compiled_argument in arguments]))
            if type(value) is str:
                memo[:] = scope, value
            return value

        return evaluate_call


def _build_lambda(body: CompiledTerm, binds: tuple[str, ...]) -> CompiledTerm:
    return lambda scope: lambda *values: body((*scope, *zip(binds, values, strict=True)))


@contextmanager
def open_interpreter(domain: Domain) -> Iterator[Interpreter]:
    with start_watchdog(domain.seconds) as watchdog, warnings.catch_warnings(action="ignore"):
        yield Interpreter(domain, watchdog)
