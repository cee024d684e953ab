"""Removing redundant code from a solution, so that the library does not learn it.

A program is encoded as a string with one character per symbol id, so that `str.replace` replaces every
occurrence of a subterm.
"""

from collections.abc import Iterator
from itertools import chain, combinations, islice, permutations

from groundling.synthesize.programs.grammar import Grammar
from groundling.synthesize.programs.terms import Term, deduplicate
from groundling.synthesize.search.program_search import ProgramSearch

MAX_STEPS = 12
MAX_SWAPPED_FORMS = 2


def _list_subterms(grammar: Grammar, code: str) -> dict[str, list[str]]:
    """Return each distinct subterm of `code`, with its arguments."""
    subterms = {}
    stack: list[str] = []
    for head in reversed(code):
        arguments = [stack.pop() for _ in grammar.symbols[ord(head)].parameters]
        stack.append(head + "".join(arguments))
        subterms[stack[-1]] = arguments
    return subterms


def _list_simplifications(grammar: Grammar, code: str, required_symbols: set[str]) -> list[str]:
    """Return the variants of `code` that keep `required_symbols`, shortest first.

    A variant replaces a subterm by one of its descendants, or a constant by another constant.
    """
    subterms = _list_subterms(grammar, code)
    symbols = {subterm: grammar.symbols[ord(subterm[0])] for subterm in subterms}
    constants = [subterm for subterm in subterms if symbols[subterm].kind == "constant"]
    replacements = [
        *((old, new) for old, new in permutations(subterms, 2) if new in old),
        *permutations(constants, 2),
    ]
    forms = deduplicate(
        code.replace(old, new) for old, new in replacements if symbols[old].type == symbols[new].type
    )
    return sorted(
        (form for form in forms if required_symbols.issubset(form)),
        key=lambda form: (len(form), len(set(form))),
    )


def _generate_argument_swaps(grammar: Grammar, code: str) -> Iterator[str]:
    for subterm, arguments in _list_subterms(grammar, code).items():
        parameters = grammar.symbols[ord(subterm[0])].parameters
        for first, second in combinations(range(len(arguments)), 2):
            if parameters[first] == parameters[second] and arguments[first] != arguments[second]:
                swapped = [*arguments]
                swapped[first], swapped[second] = arguments[second], arguments[first]
                yield code.replace(subterm, subterm[0] + "".join(swapped))


def simplify_program(program: Term, search: ProgramSearch) -> list[Term]:
    """Return the simplest form of `program`, followed by a few forms with swapped arguments.

    Each satisfies the examples according to `search`, and keeps the constants that the description
    mentions.
    """
    grammar = search.grammar

    def iter_accepted(forms: list[str]) -> Iterator[str]:
        return (forms[index] for index in search.find_accepted_indices([[*map(ord, form)] for form in forms]))

    code = "".join(map(chr, grammar.encode_term(program)))
    is_mentioned = (search.task_prior.word_lifts.max(axis=1, initial=0) > 1) & grammar.is_constant
    required_symbols = {symbol for symbol in code if is_mentioned[ord(symbol)]}
    for _ in range(MAX_STEPS):
        # Swapping two arguments may make a subterm redundant, such as the negation of a condition.
        sources = [code], _generate_argument_swaps(grammar, code)
        accepted_groups = (
            iter_accepted(
                [
                    form
                    for source in group
                    for form in _list_simplifications(grammar, source, required_symbols)
                ]
            )
            for group in sources
        )
        if not (simpler_code := next(chain.from_iterable(accepted_groups), None)):
            break
        code = simpler_code
    forms = [
        grammar.decode_term([*map(ord, form)])
        for form in (
            code,
            *islice(iter_accepted([*_generate_argument_swaps(grammar, code)]), MAX_SWAPPED_FORMS),
        )
    ]
    return (
        forms
        if forms[0] == program or search.interpreter.satisfies_examples(forms[0], search.examples)
        else [program]
    )
