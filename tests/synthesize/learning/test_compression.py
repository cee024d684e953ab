"""Library learning."""

from itertools import product

from lists_domain import lists

from groundling.synthesize.learning.compression import learn_library
from groundling.synthesize.programs.formatting import format_expression
from groundling.synthesize.programs.terms import (
    Term,
    create_constant,
)


def test_learn_library_recovers_function_with_repeated_parameter():
    symbols_by_name = {symbol.name: symbol for symbol in lists.symbols}

    def build_program(a, b):
        a, b = (Term(create_constant(value, "int")) for value in (a, b))
        return Term(
            symbols_by_name["plus"],
            (
                Term(symbols_by_name["times"], (a, a)),
                Term(symbols_by_name["times"], (b, Term(symbols_by_name["5"]))),
            ),
        )

    [(entry, body)] = learn_library(
        [build_program(a, b) for a, b in product(range(4), repeat=2)], [[]] * 16, 1
    ).bodies.items()
    assert format_expression(body, {}) == "plus(times(a, a), times(b, 5))"
    assert len(entry.parameters) == 2
    assert not learn_library([build_program(1, 2)], [[]], 5).bodies  # an entry needs two programs


def test_descriptions_break_ties_between_entries_with_equal_saving():
    symbols_by_name = {symbol.name: symbol for symbol in lists.symbols}

    def build_nested_call(name):
        constant = Term(create_constant(1 + (name == "plus"), "int"))
        return Term(
            symbols_by_name[name],
            (constant, Term(symbols_by_name[name], (constant, Term(symbols_by_name["input"])))),
        )

    corpus = (
        [build_nested_call("plus")] * 4 + [build_nested_call("times")] * 4 + [Term(symbols_by_name["5"])] * 8
    )
    for described_function in ("plus", "times"):
        sentences = [["it"] if term.head.name == described_function else [] for term in corpus]
        [body] = learn_library(corpus, sentences, 1).bodies.values()
        assert body.head.name == described_function
