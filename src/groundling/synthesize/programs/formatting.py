"""Formatting terms as Python expressions. Constants are written with `repr`, so they cannot inject code."""

from collections.abc import Collection, Mapping, Sequence
from itertools import count

from groundling.synthesize.programs.library import Library
from groundling.synthesize.programs.terms import (
    Parameter,
    Symbol,
    Term,
    find_free_variables,
    flatten_term,
    iter_subterms,
)

HOLE_NAMES = "abc"
MAX_INLINE_SIZE = 12  # symbols
OPERATORS = {"if_": "{1} if {0} else {2}", "join_": "{} + {}"}

type Scope = tuple[tuple[str, str], ...]  # each variable's type and name, innermost last


def uses_bound_variable(parameter: Parameter, argument: Term) -> bool:
    """Return whether `argument` uses a variable that `parameter` binds."""
    return any(index < parameter.binds.count(type) for type, index in find_free_variables(argument))


def _get_variable_name(depth: int) -> str:
    return "xyz"[depth % 3] + str(depth // 3 or "")


def format_expression(
    term: Term, names: Mapping[Symbol, str], scope: Scope = (), called_holes: Collection[int] = ()
) -> str:
    """Format `term`, with the library entries named by `names`.

    The holes whose indices are in `called_holes` are formatted as calls on the variables in `scope`.
    """
    head = term.head
    if head.kind == "constant":
        return repr(head.value)
    if head.kind == "input":
        return "input"
    if head.kind == "variable":
        return [name for type, name in scope if type == head.type][-1 - int(head.name)]
    if head.kind == "hole":
        hole = HOLE_NAMES[int(head.name)]
        return f"{hole}({', '.join(name for _, name in scope)})" if int(head.name) in called_holes else hole
    argument_texts = []
    for parameter, argument in zip(head.parameters, term.arguments, strict=True):
        bound_variables = (*zip(parameter.binds, map(_get_variable_name, count(len(scope))), strict=False),)
        text = format_expression(argument, names, scope + bound_variables, called_holes)
        # A library entry binds every variable in scope at a hole, but most arguments use none of them.
        has_call = any(
            symbol.kind == "hole" and int(symbol.name) in called_holes for symbol in flatten_term(argument)
        )
        if bound_variables and (
            head.kind == "function" or has_call or uses_bound_variable(parameter, argument)
        ):
            text = f"lambda {', '.join(name for _, name in bound_variables)}: {text}"
        argument_texts.append(text)
    if head.kind == "function" and head.name in OPERATORS:
        pairs = zip(argument_texts, term.arguments, strict=True)
        return OPERATORS[head.name].format(
            *(
                f"({source})" if subterm.head[:2] == ("function", "if_") else source
                for source, subterm in pairs
            )
        )
    name = names.get(head, head.name)
    return f"{name}({', '.join(argument_texts)})" if argument_texts or head.kind == "function" else name


def format_program(program: Term, library: Library, names: Mapping[Symbol, str]) -> str:
    """Format `program`, rewritten with `library` if it has more than MAX_INLINE_SIZE symbols."""
    return format_expression(
        library.rewrite_term(program) if len(flatten_term(program)) > MAX_INLINE_SIZE else program, names
    )


def format_definitions(
    library: Library, names: Mapping[Symbol, str], programs: Sequence[Term]
) -> dict[str, str]:
    """Return each library entry's definition, by name.

    A parameter is formatted as a function if any call in `programs` or in another entry passes a function.
    """
    called_holes: dict[Symbol, set[int]] = {entry: set() for entry in library.bodies}

    def record_called_holes(term: Term, outer_called_holes: Collection[int]) -> None:
        for subterm in iter_subterms(term):
            for index, (parameter, argument) in enumerate(
                zip(subterm.head.parameters, subterm.arguments, strict=True)
            ):
                has_call = any(
                    symbol.kind == "hole" and int(symbol.name) in outer_called_holes
                    for symbol in flatten_term(argument)
                )
                if (
                    subterm.head in called_holes
                    and parameter.binds
                    and (has_call or uses_bound_variable(parameter, argument))
                ):
                    called_holes[subterm.head].add(index)

    for term in programs:
        record_called_holes(term, ())
    for entry, body in reversed([*library.bodies.items()]):
        record_called_holes(body, called_holes[entry])
    definitions = {}
    for entry, body in library.bodies.items():
        signature = names[entry]
        if entry.parameters:
            signature += f"({', '.join(HOLE_NAMES[: len(entry.parameters)])})"
        definitions[names[entry]] = f"{signature} = {format_expression(body, names, (), called_holes[entry])}"
    return definitions
