"""Exporting programs as a standalone Python module, with the source of the functions that they call."""

import ast
import inspect
from collections.abc import Iterable, Sequence
from types import ModuleType

from groundling.errors import InputError
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.programs.formatting import OPERATORS, format_expression
from groundling.synthesize.programs.terms import Symbol, Term, flatten_term


def _get_defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    return {
        node.id
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def _collect_statements(module: ModuleType, names: set[str]) -> list[ast.stmt]:
    """Return the statements of `module` that define `names` and their dependencies, without annotations."""
    tree = ast.parse(inspect.getsource(module))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns, node.type_params = None, []
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.Name("object")
    collected: list[ast.stmt] = []
    while definitions := [
        candidate
        for candidate in tree.body
        if candidate not in collected and _get_defined_names(candidate) & names
    ]:
        collected += definitions
        for statement in definitions:
            used_names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            local_names = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
            local_names |= {
                name for child in getattr(statement, "body", ()) for name in _get_defined_names(child)
            }
            names |= used_names - local_names
    return [statement for statement in tree.body if statement in collected]


def collect_source_blocks(domain: Domain, symbols: Iterable[Symbol]) -> list[str]:
    """Return the blocks of source code that define the functions among `symbols`."""
    names_by_module: dict[ModuleType | None, set[str]] = {}
    for symbol in symbols:
        if symbol.kind == "function" and symbol.name not in OPERATORS:
            names_by_module.setdefault(inspect.getmodule(domain.implementations[symbol]), set()).add(
                symbol.name
            )
    blocks = []
    for module, names in names_by_module.items():
        try:
            statements = _collect_statements(module, set(names)) if module else []
        except OSError, TypeError:
            statements = []
        if missing_names := names.difference(*map(_get_defined_names, statements)):
            raise InputError(
                f"the source of {min(missing_names)} was not found; define it at the top level of a module"
            )
        imports = [
            statement for statement in statements if isinstance(statement, ast.Import | ast.ImportFrom)
        ]
        if imports:
            blocks.append("\n".join(map(ast.unparse, imports)))
        blocks += [ast.unparse(statement) for statement in statements if statement not in imports]
    return blocks


def generate_module_source(domain: Domain, programs: Sequence[tuple[str, Term]]) -> str:
    """Return a module that defines `transform(input)` for one program, or a dict `TASKS` for several.

    `programs` holds (task name, program) pairs. `TASKS` is keyed by name, or by number if names repeat.
    """
    if not programs:
        raise InputError("no task was solved, so there is nothing to export; check the examples")
    blocks = ['"""Written by Groundling from examples. Inputs unlike those may raise an error."""']
    blocks += collect_source_blocks(domain, (symbol for _, term in programs for symbol in flatten_term(term)))
    if len(programs) == 1:
        blocks.append(f"def transform(input):\n    return {format_expression(programs[0][1], {})}")
    else:
        task_names = [name for name, _ in programs]
        keys = task_names if len(set(task_names)) == len(programs) else range(1, len(programs) + 1)
        lines = (
            f"    {key!r}: lambda input: {format_expression(term, {})},\n"
            for key, (_, term) in zip(keys, programs, strict=True)
        )
        blocks.append(f"TASKS = {{\n{''.join(lines)}}}")
    return "\n\n\n".join(blocks) + "\n"
