"""Typed terms: programs as immutable trees of symbols, which the interpreter evaluates.

There is no lambda node: a function-typed parameter binds variables, and its argument is the function's
body. A variable is identified by its type and its de Bruijn index, which counts only binders of that type.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from groundling.data.serialization import serializable

type SymbolKind = Literal["function", "constant", "input", "variable", "entry", "hole"]


@serializable("synthesize.parameter", {"type": "type", "binds": "binds", "is_closed": "is_closed"})
class Parameter(NamedTuple):
    type: str
    binds: tuple[str, ...] = ()  # the types of its own parameters, if it is a function
    is_closed: bool = False  # whether enclosing variables are out of scope in its argument


@serializable(
    "synthesize.symbol",
    {"kind": "kind", "name": "name", "type": "type", "parameters": "parameters"},
    intern=True,
)
class Symbol(NamedTuple):
    """A node label. `name` is the JSON value of a constant, and the index of a variable or a hole."""

    kind: SymbolKind
    name: str
    type: str
    parameters: tuple[Parameter, ...] = ()

    @property
    def value(self) -> Any:
        return json.loads(self.name)


@serializable("synthesize.term", {"symbols": "symbols"}, intern=True)
class Term(NamedTuple):
    head: Symbol
    arguments: tuple[Term, ...] = ()

    def to_stored(self) -> dict[str, Any]:
        """Store a flat list of symbols, so that serializing a deep term needs no recursion."""
        return {"symbols": flatten_term(self)}

    @staticmethod
    def from_stored(symbols: Sequence[Symbol]) -> Term:
        return build_term(symbols)


def create_constant(value: Any, type: str) -> Symbol:
    return Symbol("constant", json.dumps(value), type)


def iter_subterms(term: Term) -> Iterator[Term]:
    """Yield `term` and all its subterms, in prefix order."""
    pending = [term]
    while pending:
        yield (term := pending.pop())
        pending += reversed(term.arguments)


def flatten_term(term: Term) -> list[Symbol]:
    return [subterm.head for subterm in iter_subterms(term)]


def build_term(symbols: Sequence[Symbol]) -> Term:
    """Build a term from `symbols` in prefix order. This is the inverse of `flatten_term`."""
    stack: list[Term] = []
    for symbol in reversed(symbols):
        stack.append(Term(symbol, tuple(stack.pop() for _ in symbol.parameters)))
    [term] = stack
    return term


def find_free_variables(term: Term) -> set[tuple[str, int]]:
    """Return the (type, index) of each variable that `term` uses but does not bind."""
    if term.head.kind == "variable":
        return {(term.head.type, int(term.head.name))}
    return {
        (type, index - parameter.binds.count(type))
        for parameter, argument in zip(term.head.parameters, term.arguments, strict=True)
        for type, index in find_free_variables(argument)
        if index >= parameter.binds.count(type)
    }


def deduplicate[Item](items: Iterable[Item]) -> list[Item]:
    """Return the distinct `items` in order of first appearance. A set's order would vary by hash seed."""
    return list(dict.fromkeys(items))
