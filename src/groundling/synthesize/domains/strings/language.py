"""Building terms of the `strings` domain, and the cost of each symbol before any training."""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from groundling.synthesize.domains.strings import functions as f
from groundling.synthesize.programs.domain import Domain, if_, join_
from groundling.synthesize.programs.terms import Symbol, Term, create_constant

# In nats. An operation that has a shorter natural-language description costs less.
FUNCTION_COSTS: dict[Callable[..., Any], float] = {
    **{f.column: 0.2, join_: 0.7, if_: 3.0},
    **{f.part: 1.5, f.field: 1.6, f.before: 1.7, f.after: 1.7, f.every: 2.5, f.head: 2.5, f.tail: 2.8},
    **{f.up_to: 2.8, f.through: 2.8, f.onward: 2.6, f.beyond: 2.8},
    **{f.upper: 1.5, f.lower: 1.5, f.title: 1.5, f.sentence: 2.2, f.trim: 1.5, f.squeeze: 1.6},
    **{f.unaccented: 2.5, f.pad: 1.5, f.unpad: 2.5, f.replace: 1.0, f.substitute: 1.2, f.number: 2.5},
    **{f.date: 0.5, f.time: 2.0, f.month_name: 3.5, f.month_number: 3.5},
    **{f.contains: 1.0, f.starts: 1.5, f.ends: 1.5, f.has: 1.0, f.longer: 2.5},
}
_KIND_COSTS = {
    "chunk": 0.5,
    "name": 0.4,
    "word": 0.8,
    "digits": 0.5,
    "number": 0.6,
    "token": 0.9,
    "initial": 1.0,
}
WHOLE_MATCH = r"\g<0>"
_REGEX_ATOM_PATTERN = re.compile(r"\(\?i\)|\[.*?\]\+?|\\.\+?|.", re.DOTALL)


@lru_cache(maxsize=1 << 16)
def compute_symbol_cost(symbol: Symbol) -> float:
    if symbol.kind != "constant":
        return next(
            (cost for function, cost in FUNCTION_COSTS.items() if function.__name__ == symbol.name), 0.0
        )
    value = symbol.value
    if symbol.type == "int":
        return 0.2 + 0.6 * math.log(value + 1 if value >= 0 else -1.1 * value) * 1.5
    if symbol.type == "Pattern":
        atoms = _REGEX_ATOM_PATTERN.findall(value)
        return 1.5 + sum(0.7 if atom.isalnum() else -0.3 if atom == r"\b" else 0.8 for atom in atoms)
    if symbol.type in ("str", "Mark"):
        value = value.replace(WHOLE_MATCH, "&")
        letter_count = sum(map(str.isalnum, value))
        cost_per_letter = 0.7 if symbol.type == "Mark" else 1.5
        return 0.4 * (len(value) - letter_count) + (
            1.5 + cost_per_letter * letter_count if letter_count else 0.2
        )
    if symbol.type == "Kind":
        return _KIND_COSTS.get(value, 1.6)
    return 0.5 + (0.1 if value == "ymd" else 0.0) + (0.2 if "-" in str(value) else 0.0)


BASE_DOMAIN = Domain(
    [*FUNCTION_COSTS],
    {int: [0, 1, 2, 3, 4, -1, -2, -3, -4], str: ["", " "], f.Mark: [*" ,.-_/@:"]},
    input=str,
    output=str,
)
_SYMBOLS_BY_FUNCTION = {
    function: symbol
    for symbol, function in BASE_DOMAIN.implementations.items()
    if symbol.type in ("str", "bool") and (function is not if_ or symbol.type == "str")
}


class CostedTerm(NamedTuple):
    cost: float
    term: Term


INPUT = CostedTerm(0.0, Term(Symbol("input", "input", "str")))


@lru_cache(maxsize=1 << 16)
def build_literal(value: Any, type: str = "str") -> CostedTerm:
    symbol = create_constant(value, type)
    return CostedTerm(compute_symbol_cost(symbol), Term(symbol))


def build_call(function: Callable[..., Any], *arguments: Any) -> CostedTerm:
    """Build a call of `function`. Each of `arguments` that is not a CostedTerm becomes a literal."""
    symbol = _SYMBOLS_BY_FUNCTION[function]
    costed_arguments = [
        argument if isinstance(argument, CostedTerm) else build_literal(argument, parameter.type)
        for argument, parameter in zip(arguments, symbol.parameters, strict=True)
    ]
    return CostedTerm(
        FUNCTION_COSTS[function] + sum(cost for cost, _ in costed_arguments),
        Term(symbol, (*(term for _, term in costed_arguments),)),
    )


def select_cheapest(programs: list[CostedTerm], count: int) -> list[CostedTerm]:
    return sorted(dict.fromkeys(programs), key=lambda program: program.cost)[:count]
