"""Derivations: trees of primitives, as nested lists or as text such as `(and red (not cube))`."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import regex

from groundling.data.array_types import BoolArray
from groundling.data.column_table import format_normalized_cell
from groundling.data.schema import truncate_repr
from groundling.errors import InputError

type Tree = str | tuple[Tree, ...]

OPERATORS = ("not", "or", "and")
MAX_DEPTH = 64


def _parse_s_expression(text: str) -> Any:
    stack: list[list[Any]] = [[]]
    for token in regex.findall(r"[()]|[^\s()]+", text):
        if token == "(":
            stack.append([])
        elif token == ")" and len(stack) > 1:
            stack[-2].append(stack.pop())
        else:
            stack[-1].append(token)
    if len(stack) > 1 or text.count("(") != text.count(")"):
        raise InputError(
            f"the derivation {truncate_repr(text, 40)} has unmatched brackets; balance its parentheses"
        )
    return stack[0]


def parse_derivation(value: Any, depth: int = 0) -> Tree:
    if depth > MAX_DEPTH:
        raise InputError(f"a derivation is nested over {MAX_DEPTH} deep; flatten it")
    if isinstance(value, str) and not depth:
        value = _parse_s_expression(value)
    if not isinstance(value, list | tuple):
        return format_normalized_cell(value)
    parts = tuple(parse_derivation(part, depth + 1) for part in value)
    if len(parts) > 1 and str(parts[0]).lower() in OPERATORS:
        return (str(parts[0]).lower(), *parts[1:])
    return parts[0] if len(parts) == 1 else parts


def iterate_leaves(tree: Tree) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    else:
        for part in tree:
            yield from iterate_leaves(part)


def evaluate_derivation(tree: Tree, primitives: Mapping[str, BoolArray]) -> BoolArray:
    """Return the truth table of `tree`, given that of each of its `primitives`.

    Subtrees without an operator are a conjunction. An unknown primitive raises KeyError.
    """
    if isinstance(tree, str):
        return primitives[tree]
    operator, parts = (tree[0], tree[1:]) if tree and tree[0] in OPERATORS else ("and", tree)
    if not parts:
        raise KeyError(tree)
    mask: BoolArray = reduce(
        np.logical_or if operator == "or" else np.logical_and,
        (evaluate_derivation(part, primitives) for part in parts),
    )
    return ~mask if operator == "not" else mask


def format_derivation(tree: Tree) -> str:
    return tree if isinstance(tree, str) else f"({' '.join(map(format_derivation, tree))})"
