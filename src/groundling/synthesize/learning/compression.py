"""Library learning: the top-down search of Stitch (Bowers et al. 2023), with the language score of LAPS.

A pattern is expanded from its root, one open slot at a time, and tracks the subterms that it still
matches. Their size is an upper bound on its saving, which prunes the search. Unlike Stitch, the search
stops after MAX_SEARCH_STEPS steps.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import IntArray
from groundling.runtime.progress import Deadline
from groundling.synthesize.programs.domain import MAX_PARAMETERS
from groundling.synthesize.programs.library import Library
from groundling.synthesize.programs.terms import (
    Parameter,
    Symbol,
    Term,
    build_term,
    deduplicate,
    find_free_variables,
    flatten_term,
    iter_subterms,
)

MAX_ARITY = 3
MAX_SEARCH_STEPS = 200
MAX_CANDIDATES = 4
MIN_RELATIVE_SAVING = 0.75  # fraction of the best saving that a pattern needs to be a candidate
LANGUAGE_WEIGHT = 0.2
MIN_SAVING = 3
MAX_PROGRAMS = 160
MAX_SHARED_CONSTANTS = 3
MIN_SHARED_CONSTANT_SIZE = 5


class _Pattern(NamedTuple):
    symbols: tuple[Symbol, ...]  # in prefix order, up to the first open slot
    open_slots: tuple[Parameter, ...]  # the next one is last
    parameters: tuple[Parameter, ...]
    matches: IntArray  # subterm ids, a row per match: the root, then the holes, then the open slots


class _Corpus:
    """The distinct subterms of a set of programs, with their properties in arrays indexed by subterm id."""

    def __init__(self, terms: Sequence[Term]) -> None:
        counts = Counter(subterm for term in terms for subterm in iter_subterms(term))
        term_ids = {term: index for index, term in enumerate(counts)}
        head_ids = {head: index for index, head in enumerate(dict.fromkeys(term.head for term in counts))}
        self.terms, self.symbols = [*counts], [*head_ids]
        self.use_counts = np.array([*counts.values()])
        self.heads = np.array([head_ids[term.head] for term in counts])
        self.sizes = np.array([len(flatten_term(term)) for term in counts])
        self.is_closed = np.array([not find_free_variables(term) for term in counts])
        self.arguments = np.zeros((len(counts), MAX_PARAMETERS), np.int64)
        for index, term in enumerate(counts):
            self.arguments[index, : len(term.arguments)] = [term_ids[subterm] for subterm in term.arguments]

    def compute_saving_bound(self, pattern: _Pattern) -> int:
        """Return an upper bound on the symbols that `pattern` saves.

        The bound is exact for a complete pattern whose matches do not overlap.
        """
        roots, holes = pattern.matches[:, 0], pattern.matches[:, 1 : 1 + len(pattern.parameters)]
        use_counts = self.use_counts[roots]
        if use_counts.sum() < 2:
            return 0
        savings = self.sizes[roots] - self.sizes[holes].sum(axis=1) - 1
        return int(use_counts @ savings) - len(pattern.symbols)

    def expand_pattern(self, pattern: _Pattern) -> Iterator[_Pattern]:
        """Yield the patterns that fill the next open slot with a symbol, an existing hole or a new hole."""
        symbols, (*remaining_slots, slot), parameters, matches = pattern
        slot_terms, other_columns = matches[:, -1], matches[:, :-1]
        arity = len(parameters)
        heads = self.heads[slot_terms]
        for head in np.flatnonzero(np.bincount(heads, self.use_counts[matches[:, 0]]) >= 2):
            symbol, is_match = self.symbols[head], heads == head
            if symbol.kind != "variable" or int(symbol.name) < slot.binds.count(symbol.type):
                child_slots = [
                    child_slot
                    if child_slot.is_closed
                    else slot._replace(type=child_slot.type, binds=slot.binds + child_slot.binds)
                    for child_slot in symbol.parameters
                ]
                arguments = self.arguments[slot_terms[is_match], : len(child_slots)][:, ::-1]
                yield _Pattern(
                    (*symbols, symbol),
                    (*remaining_slots, *child_slots[::-1]),
                    parameters,
                    np.hstack([other_columns[is_match], arguments]),
                )
        for index, parameter in enumerate(parameters):
            is_match = slot_terms == matches[:, 1 + index]
            if parameter != slot:  # under different binders, equal indices denote different variables
                is_match = is_match & self.is_closed[slot_terms]
                parameter = Parameter(slot.type, (), is_closed=True)
            if is_match.any():
                merged_parameters = (*parameters[:index], parameter, *parameters[index + 1 :])
                yield _Pattern(
                    (*symbols, Symbol("hole", str(index), slot.type)),
                    (*remaining_slots,),
                    merged_parameters,
                    other_columns[is_match],
                )
        is_fixed = slot_terms.min() == slot_terms.max() and self.is_closed[slot_terms[0]]
        equals_hole = (matches[:, 1 : 1 + arity] == slot_terms[:, None]).all(axis=0).any()
        is_repeat = equals_hole and self.is_closed[slot_terms].all()
        if symbols and arity < MAX_ARITY and not (is_fixed or is_repeat):
            hole = Symbol("hole", str(arity), slot.type)
            yield _Pattern(
                (*symbols, hole),
                (*remaining_slots,),
                (*parameters, slot),
                np.insert(other_columns, 1 + arity, slot_terms, axis=1),
            )


def find_best_abstractions(
    terms: Sequence[Term], name: str, max_steps: int = MAX_SEARCH_STEPS
) -> list[Library]:
    """Return the entries that save the most symbols in `terms`, each as a library of one entry, `name`."""
    corpus = _Corpus(terms)
    initial_matches = np.arange(len(corpus.terms)).repeat(2).reshape(-1, 2)
    queue = [(0, 0, _Pattern((), (Parameter(""),), (), initial_matches))]
    complete_patterns: list[tuple[int, _Pattern]] = []
    min_saving = float(MIN_SAVING)
    push_count = 0
    # Until a child is pushed, the queue holds only the initial pattern, which has no bound.
    while queue and (not push_count or -queue[0][0] >= min_saving) and (max_steps := max_steps - 1) >= 0:
        pattern: _Pattern | None = heapq.heappop(queue)[2]
        while pattern:  # descend greedily to a complete pattern, to raise `min_saving` early
            children = [
                (corpus.compute_saving_bound(child), child) for child in corpus.expand_pattern(pattern)
            ]
            max_steps -= 1
            pattern = None
            for bound, child in sorted(children, key=lambda pair: -pair[0]):
                if bound < min_saving:
                    break
                if not child.open_slots:
                    complete_patterns.append((bound, child))
                    min_saving = max(min_saving, MIN_RELATIVE_SAVING * bound)
                elif pattern is None:
                    pattern = child
                else:
                    heapq.heappush(queue, (-bound, push_count := push_count + 1, child))
    best = [
        pattern
        for bound, pattern in sorted(complete_patterns, key=lambda match: -match[0])
        if bound >= min_saving
    ]
    libraries = []
    for candidate in best[:MAX_CANDIDATES]:
        entry = Symbol("entry", name, candidate.symbols[0].type, candidate.parameters)
        libraries.append(Library({entry: build_term(candidate.symbols)}))
    return libraries


def _compute_word_information(is_used: NDArray[np.bool_], has_word: NDArray[np.bool_]) -> float:
    """Return the mutual information between using an entry and its most associated word.

    The result is in nats, summed over tasks. `is_used` has shape (tasks,), and `has_word` (tasks, words).
    """
    from scipy.special import xlogy  # slow to import, and not needed for a single task

    def compute_log_likelihood(positive_counts: NDArray[np.int64], count: int) -> NDArray[np.float64]:
        return np.asarray(
            xlogy(positive_counts, positive_counts)
            + xlogy(count - positive_counts, count - positive_counts)
            - xlogy(count, count)
        )

    joint_counts = has_word[is_used].sum(axis=0)
    word_counts = has_word.sum(axis=0)
    use_count = int(is_used.sum())
    gains = (
        compute_log_likelihood(joint_counts, use_count)
        + compute_log_likelihood(word_counts - joint_counts, len(has_word) - use_count)
        - compute_log_likelihood(word_counts, len(has_word))
    )
    return float(np.max(gains, where=joint_counts * len(has_word) > word_counts * use_count, initial=0))


def _find_shared_constants(programs: Sequence[Term]) -> dict[Symbol, Term]:
    """Return entries for the large constant subterms that several `programs` share.

    These are added first, because a search rarely builds the same large constant twice.
    """

    def iter_maximal_constants(term: Term) -> Iterator[Term]:
        symbols = flatten_term(term)
        if all(
            symbol.kind == "constant"
            or (symbol.kind == "function" and symbol.type == term.head.type and symbol.parameters)
            for symbol in symbols
        ):
            if len(symbols) >= MIN_SHARED_CONSTANT_SIZE:
                yield term
        else:
            yield from (
                subterm for argument in term.arguments for subterm in iter_maximal_constants(argument)
            )

    task_counts = Counter(
        subterm for program in programs for subterm in deduplicate(iter_maximal_constants(program))
    )
    frequent_constants = [
        (term, count)
        for term, count in task_counts.most_common(MAX_SHARED_CONSTANTS)
        if count >= max(2, max(task_counts.values()) / 4)
    ]
    frequent_constants.sort(key=lambda pair: len(flatten_term(pair[0])))
    bodies: dict[Symbol, Term] = {}
    for term, _ in frequent_constants:
        bodies[Symbol("entry", str(len(bodies)), term.head.type)] = Library(dict(bodies)).rewrite_term(term)
    return bodies


def learn_library(
    programs: Sequence[Term],
    sentences: Sequence[Collection[str]],
    max_entries: int,
    deadline: Deadline = Deadline(),
) -> Library:
    """Learn a library from `programs`, one per task in random order, and their descriptions `sentences`.

    Each entry must be used by at least two programs.
    """
    bodies = _find_shared_constants(programs)
    programs = [*map(Library(dict(bodies)).rewrite_term, programs[:MAX_PROGRAMS])]
    sentences = sentences[:MAX_PROGRAMS]
    words = [
        word for word, _ in Counter(word for sentence in sentences for word in sentence).most_common(500)
    ]
    has_word = np.array([[word in sentence for word in words] for sentence in sentences], bool)
    while len(programs) > 1 and len(bodies) < max_entries and not deadline.is_expired:
        sizes = np.array([len(flatten_term(program)) for program in programs])
        candidates = []
        for library in find_best_abstractions(programs, str(len(bodies))):
            [body] = library.bodies.values()
            savings = sizes - [library.find_shortest_rewrite(program)[0] for program in programs]
            saving = savings.sum() - len(flatten_term(body))
            if np.count_nonzero(savings) >= 2 and saving >= MIN_SAVING:
                information = _compute_word_information(savings > 0, has_word)
                score = (1 - LANGUAGE_WEIGHT) * saving + LANGUAGE_WEIGHT * information
                candidates.append((score, library))
        if not candidates:
            break
        _, library = max(candidates, key=lambda candidate: candidate[0])
        programs = [*map(library.rewrite_term, programs)]
        bodies |= library.bodies
    return Library(bodies)
