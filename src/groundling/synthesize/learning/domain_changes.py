"""Detecting that a domain's functions changed since a checkpoint or a model was written."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

from groundling.synthesize.learning.state import TaskRecord
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.programs.interpreter import open_interpreter

CHECKED_EXAMPLE_COUNT = 20  # for each task


def hash_domain(domain: Domain) -> str:
    """Hash the domain's limits and the source of the modules that define its functions and hooks."""
    digest = sha256(repr([domain.seconds, domain.tolerance]).encode())
    functions = [*domain.functions, *filter(callable, vars(domain).values())]
    for module in filter(None, dict.fromkeys(map(inspect.getmodule, functions))):
        with suppress(OSError, TypeError):  # a built-in or interactive module has no source
            digest.update(inspect.getsource(module).encode())
    return digest.hexdigest()


def find_broken_record(records: Iterable[TaskRecord], domain: Domain) -> TaskRecord | None:
    """Return a record whose best program no longer reproduces its examples. A timeout does not count."""
    with open_interpreter(domain) as interpreter:
        for record in filter(lambda record: record.solutions, records):
            previous_timeout_count = interpreter.timeout_count
            examples = [(domain.read_input(x), y) for x, y in record.task.examples[:CHECKED_EXAMPLE_COUNT]]
            is_satisfied = interpreter.satisfies_examples(record.solutions[0].program, examples)
            if not is_satisfied and interpreter.timeout_count == previous_timeout_count:
                return record
    return None
