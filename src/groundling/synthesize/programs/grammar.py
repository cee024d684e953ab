"""The probabilistic grammar: symbol ids, and each symbol's probability in each slot.

A slot is a parameter of a symbol, or the root of a program of one type. A `code` is a program as symbol
ids in prefix order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float64Array, IntArray
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.programs.library import Library
from groundling.synthesize.programs.terms import (
    Parameter,
    Symbol,
    Term,
    build_term,
    flatten_term,
    iter_subterms,
)

SLOT_PRIOR = 4.0  # pseudo-count that smooths a slot's distribution toward that of its type
TYPE_PRIOR = 20.0  # pseudo-count that smooths a type's distribution toward `base_probabilities`
MAX_SIZE = 100  # symbols in a program, counting each library entry as one
SIZE_COLUMN = MAX_SIZE  # a packed program is a row of symbol ids, with its size in the last column
ROW_WIDTH = MAX_SIZE + 1
# Proposal modes: the learned grammar; the description alone; uniform over symbols; uniform over leaves.
GUIDED, WORDS_ONLY, UNIFORM, UNIFORM_LEAVES = range(4)
SCOPE_BITS = 8  # a scope is an integer with one bit field of this width per type, which counts its variables
UNALIGNED_WORD_WEIGHT = 0.15  # probability of a word that aligns with no symbol, relative to its frequency


class GrammarTables(NamedTuple):
    """A grammar as arrays, for the compiled kernels."""

    types: IntArray
    arities: IntArray
    first_slots: IntArray
    scope_shifts: IntArray  # [symbol]: offset of the scope's bit field for a variable's type, otherwise -1
    variable_indices: IntArray  # [symbol]: a variable's index, or -1 for the input
    slot_types: IntArray
    slot_binds: IntArray  # [slot]: added to the scope on entering the slot
    slot_scope_masks: IntArray  # [slot]: bit mask applied to the enclosing scope
    conditionals: IntArray  # [type]: the id of `if_`, or -1
    default_arguments: IntArray  # [type]: the id of the innermost variable or the input, or -1
    bodies: IntArray  # the concatenated codes of the library entries; hole n is -1 - n
    body_spans: IntArray  # [symbol, 0 as defined or 1 fully inlined]: an entry's start and end in `bodies`


def pack_programs(codes: Sequence[Sequence[int]]) -> IntArray:
    """Return an array of shape (len(codes), ROW_WIDTH), with each program's size in SIZE_COLUMN."""
    rows = np.zeros((len(codes), ROW_WIDTH), np.int64)
    for row, code in zip(rows, codes, strict=True):
        row[: len(code)], row[SIZE_COLUMN] = code, len(code)
    return rows


@dataclass
class Grammar:
    """The symbols and slots of a domain and a library, numbered by their indices in `symbols` and `slots`."""

    domain: Domain
    library: Library
    literals: Sequence[Symbol] = ()  # constants that the domain does not list; they get the last ids

    def __post_init__(self) -> None:
        self.symbols = [*self.domain.symbols, *self.library.bodies, *self.literals]
        self.symbol_ids = {symbol: index for index, symbol in enumerate(self.symbols)}
        self.type_ids = {name: index for index, name in enumerate(self.domain.types)}
        self.slots = [
            *map(Parameter, self.domain.types),
            *(parameter for symbol in self.symbols for parameter in symbol.parameters),
        ]
        self.types = np.array([self.type_ids[symbol.type] for symbol in self.symbols])
        self.slot_types = np.array([self.type_ids[slot.type] for slot in self.slots])
        self.arities = np.array([len(symbol.parameters) for symbol in self.symbols])
        self.first_slots = len(self.type_ids) + self.arities.cumsum() - self.arities

    @cached_property
    def _expansions(self) -> list[list[Symbol]]:
        """Each symbol in primitives: a library entry's flattened body, or else the symbol itself."""
        return [
            flatten_term(self.library.expanded_bodies.get(symbol, Term(symbol))) for symbol in self.symbols
        ]

    @cached_property
    def is_constant(self) -> NDArray[np.bool_]:
        """Whether each symbol is a constant, or a library entry that uses no parameter and no input."""
        category_sets = [{symbol.kind for symbol in expansion} for expansion in self._expansions]
        is_fixed = np.array(
            [
                "constant" in categories and categories <= {"constant", "function"}
                for categories in category_sets
            ]
        )
        return np.asarray(is_fixed & (self.arities == 0))

    @cached_property
    def hidden_sizes(self) -> IntArray:
        """The size of each symbol's expansion into primitives, minus one."""
        return np.array([len(expansion) - 1 for expansion in self._expansions])

    @cached_property
    def conditionals(self) -> IntArray:
        """The id of `if_` for each type, or -1."""
        ids_by_type = {
            symbol.type: self.symbol_ids[symbol]
            for symbol in self.domain.implementations
            if symbol.name == "if_"
        }
        return np.array([ids_by_type.get(type, -1) for type in self.type_ids])

    def encode_term(self, term: Term) -> list[int]:
        return [self.symbol_ids[symbol] for symbol in flatten_term(term)]

    def pack_terms(self, terms: Sequence[Term]) -> IntArray:
        """Pack the `terms` that have at most MAX_SIZE symbols, and omit the others."""
        return pack_programs([code for code in map(self.encode_term, terms) if len(code) <= MAX_SIZE])

    def decode_term(self, code: Sequence[int] | IntArray) -> Term:
        return build_term([self.symbols[symbol_id] for symbol_id in code])

    def list_productions(self, term: Term) -> tuple[list[int], list[int]]:
        """Return the slots of `term`, and the symbol id in each. Constants that have no id are omitted."""
        slots, heads = [self.type_ids[term.head.type]], [term.head]
        for subterm in iter_subterms(term):
            if subterm.arguments:
                first_slot = int(self.first_slots[self.symbol_ids[subterm.head]])
                slots += range(first_slot, first_slot + len(subterm.arguments))
                heads += [argument.head for argument in subterm.arguments]
        pairs = [
            (slot, self.symbol_ids[symbol])
            for slot, symbol in zip(slots, heads, strict=True)
            if symbol in self.symbol_ids
        ]
        return [slot for slot, _ in pairs], [symbol_id for _, symbol_id in pairs]

    def count_productions(self, terms: Sequence[Term]) -> Float64Array:
        """Return the [slot, symbol] counts over `terms`."""
        flat_indices = [
            slot * len(self.symbols) + symbol
            for term in terms
            for slot, symbol in zip(*self.list_productions(term), strict=True)
        ]
        return (
            np.bincount(flat_indices, minlength=self.type_mask.size)
            .reshape(self.type_mask.shape)
            .astype(float)
        )

    @cached_property
    def type_mask(self) -> NDArray[np.bool_]:
        """[slot, symbol]: whether the symbol has the slot's type."""
        return np.asarray(self.slot_types[:, None] == self.types)

    @cached_property
    def is_default_argument(self) -> NDArray[np.bool_]:
        """Whether each symbol is the input or an innermost variable, which most programs need."""
        return np.array(
            [symbol.kind == "input" or symbol[:2] == ("variable", "0") for symbol in self.symbols]
        )

    @cached_property
    def proposal_weights(self) -> Float64Array:
        """Each symbol's weight in proposals. `if_` has its own mutation, and is seldom useful if sampled."""
        return np.where([symbol[:2] == ("function", "if_") for symbol in self.symbols], 0.1, 1.0)

    @cached_property
    def uniform_proposals(self) -> Float64Array:
        """[mode, slot, symbol]: cumulative weights for the modes UNIFORM and UNIFORM_LEAVES."""
        weights = self.type_mask * self.proposal_weights
        leaf_weights = weights * np.where(self.arities, 1e-9, 1)
        leaf_weights[:, self.is_default_argument] *= np.maximum(
            leaf_weights.sum(axis=1, keepdims=True) / 2, 3
        )
        return np.cumsum([weights, leaf_weights], axis=2)

    @cached_property
    def base_probabilities(self) -> Float64Array:
        """Each symbol's probability among those of its type, before any training."""
        if price := self.domain.price:
            return np.exp(
                [
                    -sum(price(symbol) for symbol in expansion if symbol.kind != "hole")
                    for expansion in self._expansions
                ]
            )
        categories = np.array([symbol.kind for symbol in self.symbols])
        constant_counts = np.bincount(self.types, categories == "constant")[self.types]
        weights = np.where(categories == "constant", 1.5 / np.sqrt(np.maximum(constant_counts, 1)), 1.0)
        weights[(categories == "function") & (self.arities == 0)] = 3.0
        weights[categories == "variable"] = 0.5
        default_weights = np.maximum(np.bincount(self.types, weights)[self.types] / 2, 4)
        weights[self.is_default_argument] = default_weights[self.is_default_argument]
        return np.asarray(weights / np.bincount(self.types, weights)[self.types])

    def estimate_probabilities(self, counts: Float64Array) -> Float64Array:
        """Return smoothed [slot, symbol] probabilities from the production `counts`, of the same shape."""
        symbol_counts = counts.sum(axis=0)
        backoff = (symbol_counts + TYPE_PRIOR * self.base_probabilities) / (
            np.bincount(self.types, symbol_counts)[self.types] + TYPE_PRIOR
        )
        backoff = (backoff + self.base_probabilities) / 2  # keeps every symbol's probability away from zero
        return np.asarray(
            (counts + SLOT_PRIOR * backoff * self.type_mask) / (counts.sum(axis=1)[:, None] + SLOT_PRIOR)
        )

    @cached_property
    def tables(self) -> GrammarTables:
        shift_by_type = {name: SCOPE_BITS * index for index, name in enumerate(self.domain.bound_types)}
        bodies: list[int] = []
        spans = np.zeros((len(self.symbols), 2, 2), np.int64)
        versions: Sequence[Mapping[Symbol, Term]] = self.library.bodies, self.library.expanded_bodies
        for version, terms in enumerate(versions):
            for entry, body in terms.items():
                code = [
                    -1 - int(symbol.name) if symbol.kind == "hole" else self.symbol_ids[symbol]
                    for symbol in flatten_term(body)
                ]
                spans[self.symbol_ids[entry], version] = len(bodies), len(bodies) + len(code)
                bodies += code
        return GrammarTables(
            self.types,
            self.arities,
            self.first_slots,
            np.array(
                [shift_by_type[symbol.type] if symbol.kind == "variable" else -1 for symbol in self.symbols]
            ),
            np.array(
                [
                    int(symbol.name) if symbol.kind == "variable" else -(symbol.kind == "input")
                    for symbol in self.symbols
                ]
            ),
            self.slot_types,
            np.array([sum(1 << shift_by_type[name] for name in slot.binds) for slot in self.slots]),
            np.array([0 if slot.is_closed else -1 for slot in self.slots]),
            self.conditionals,
            np.array(
                [
                    next(iter(np.flatnonzero(self.is_default_argument & has_type)), -1)
                    for has_type in self.type_mask[: len(self.type_ids)]
                ]
            ),
            np.array(bodies, np.int64),
            spans,
        )


class TaskPrior(NamedTuple):
    """The prior over programs, and the proposal distributions, conditioned on one task."""

    costs: Float64Array  # [slot, symbol]: negative log-probability, in nats
    # [symbol, word]: the word's likelihood ratio given the symbol. A program uses its symbols' maximum.
    word_lifts: Float64Array
    language_weight: float  # of the description's log-likelihood ratio in a program's cost
    proposal_cdfs: Float64Array  # [proposal mode, slot, symbol]: cumulative weights
    resample_probabilities: Float64Array  # [symbol]: probability of resampling that constant in a template

    def compute_cost(self, grammar: Grammar, term: Term) -> float:
        """Return -log P(`term`) minus the weighted log-likelihood ratio of the description, in nats."""
        slots, symbols = grammar.list_productions(term)
        log_lift = np.log(UNALIGNED_WORD_WEIGHT + self.word_lifts[symbols].max(axis=0)).sum()
        return float(self.costs[slots, symbols].sum() - self.language_weight * log_lift)
