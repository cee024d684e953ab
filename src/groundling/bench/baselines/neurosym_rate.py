"""Measure neurosym's candidates per second. This script runs standalone, in a Python that has neurosym.

Its standard input is JSON: the source and types of the `re2` domain's functions, and the tasks.
"""

import json
import sys
import time
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any


def main() -> None:
    neurosym = import_module("neurosym")
    payload = json.load(sys.stdin)
    functions: dict[str, Any] = {}
    exec(payload["source"], functions)
    factory = neurosym.DSLFactory()
    # Each term is a function of the word and the mapped substring, which is neurosym's fastest form.
    factory.production("input", "() -> Word", lambda: lambda word, _: word)
    factory.production("x", "() -> Piece", lambda: lambda _, substring: substring)
    for index, value in enumerate(payload["constants"]):
        factory.production(f"c{index}", "() -> Piece", lambda value=value: lambda _, __: value)
    for index, (name, signature) in enumerate(payload["functions"]):

        def build_semantics(*arguments: Any, name: str = name) -> Any:
            if name == "if_":
                return lambda *scope: arguments[1 if arguments[0](*scope) else 2](*scope)
            if name == "each":
                return lambda word, substring: [
                    arguments[0](word, element) for element in arguments[1](word, substring)
                ]
            return lambda *scope: functions[name](*[argument(*scope) for argument in arguments])

        factory.production(f"f{index}", signature, build_semantics)
    factory.prune_to("Word")
    dsl = factory.finalize()
    family = neurosym.BigramProgramDistributionFamily(dsl)
    count = 0
    start_time = time.perf_counter()
    warnings.simplefilter("ignore")
    for examples in payload["tasks"]:
        deadline = time.perf_counter() + payload["seconds"]
        for program, _ in family.enumerate(family.uniform()):
            run_program = dsl.compute(dsl.initialize(program))
            count += 1
            with suppress(LookupError, ValueError):
                all(run_program(word, "") == expected for word, expected in examples)
            if time.perf_counter() > deadline:
                break
    print(count / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main()
