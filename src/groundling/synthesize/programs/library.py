"""The library of abstractions: each entry is a term with holes. It inlines entries and rewrites with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from groundling.data.serialization import serializable
from groundling.synthesize.programs.terms import Symbol, Term, find_free_variables


def fill_holes(body: Term, arguments: Sequence[Term]) -> Term:
    """Substitute `arguments` for the holes of `body`.

    A hole binds every variable that is in scope at its position, so no variable index shifts.
    """
    if body.head.kind == "hole":
        return arguments[int(body.head.name)]
    return (
        Term(body.head, (*(fill_holes(child, arguments) for child in body.arguments),))
        if body.arguments
        else body
    )


def _match_pattern(body: Term, term: Term, bindings: dict[str, Term]) -> bool:
    """Return whether `term` matches `body`, and record each hole's subterm in `bindings`."""
    if body.head.kind == "hole":
        return bindings.setdefault(body.head.name, term) == term
    return body.head == term.head and all(
        _match_pattern(child, argument, bindings)
        for child, argument in zip(body.arguments, term.arguments, strict=True)
    )


@serializable("synthesize.library", {"bodies": "bodies"})
@dataclass
class Library:
    bodies: Mapping[Symbol, Term] = field(default_factory=dict)  # each may use the entries before it
    _rewrite_cache: dict[Term, tuple[int, Term]] = field(default_factory=dict, repr=False, compare=False)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return Library, (self.bodies,)

    @cached_property
    def expanded_bodies(self) -> dict[Symbol, Term]:
        return {entry: self.expand_term(body) for entry, body in self.bodies.items()}

    def expand_term(self, term: Term) -> Term:
        """Return `term` with every library entry inlined."""
        if term.head in self.bodies:
            return fill_holes(
                self.expand_term(self.bodies[term.head]), [*map(self.expand_term, term.arguments)]
            )
        return Term(term.head, (*map(self.expand_term, term.arguments),)) if term.arguments else term

    @cached_property
    def _entries_by_head(self) -> dict[Symbol, list[Symbol]]:
        entries: dict[Symbol, list[Symbol]] = {}
        for entry, body in self.expanded_bodies.items():
            entries.setdefault(body.head, []).append(entry)
        return entries

    def rewrite_term(self, term: Term) -> Term:
        """Return the smallest equivalent of `term` that uses the library's entries."""
        return self.find_shortest_rewrite(term)[1] if self.bodies else term

    def find_shortest_rewrite(self, term: Term) -> tuple[int, Term]:
        """Return the size of the smallest rewrite of `term`, and that rewrite."""
        if term not in self._rewrite_cache:
            candidates = [self._rewrite_application(term.head, term.arguments)]
            for entry in self._entries_by_head.get(term.head, ()):
                bindings: dict[str, Term] = {}
                if _match_pattern(self.expanded_bodies[entry], term, bindings):
                    arguments = [bindings[str(index)] for index in range(len(bindings))]
                    pairs = zip(entry.parameters, arguments, strict=True)
                    if not any(
                        parameter.is_closed and _has_unbound_variable(argument, parameter.binds)
                        for parameter, argument in pairs
                    ):
                        candidates.append(self._rewrite_application(entry, arguments))
            self._rewrite_cache[term] = min(candidates, key=lambda candidate: candidate[0])
        return self._rewrite_cache[term]

    def _rewrite_application(self, head: Symbol, arguments: Sequence[Term]) -> tuple[int, Term]:
        rewrites = [*map(self.find_shortest_rewrite, arguments)]
        return 1 + sum(size for size, _ in rewrites), Term(head, (*(child for _, child in rewrites),))


def _has_unbound_variable(term: Term, binds: tuple[str, ...]) -> bool:
    return any(index >= binds.count(type) for type, index in find_free_variables(term))
