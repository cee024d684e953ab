"""Deducing candidate programs of the `strings` domain from a task's examples."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from groundling.synthesize.domains.strings import functions as f
from groundling.synthesize.domains.strings.concatenation import (
    Operation,
    TermBank,
    Texts,
    apply_operation,
    find_concatenations,
    find_delimiters,
)
from groundling.synthesize.domains.strings.language import (
    INPUT,
    WHOLE_MATCH,
    CostedTerm,
    build_call,
    build_literal,
    select_cheapest,
)
from groundling.synthesize.domains.strings.rewrites import find_rewrites
from groundling.synthesize.programs.domain import Example, if_
from groundling.synthesize.programs.terms import Term, deduplicate, iter_subterms
from groundling.synthesize.programs.type_annotations import get_literal_values

MAX_SUGGESTIONS = 80
MAX_EXAMPLES = 40
MAX_BRANCHES = 3
MAX_SUBPROBLEMS = 24
MAX_EXCESS_COST = 12.0  # nats by which a program may exceed the cost of its outputs as literals
MAX_SINGLE_EXAMPLE_COST = 15.0  # nats
_QUOTED_PATTERN = re.compile(r"""(?<!\w)["'`“‘«„](.+?)["'`”’»“](?!\w)""")


def _build_input_bank(inputs: Sequence[Any]) -> TermBank:
    if all(isinstance(input_value, str) for input_value in inputs):
        return {(*inputs,): [INPUT]}
    bank: TermBank = {}
    for key in inputs[0] if isinstance(inputs[0], dict) else range(len(inputs[0])):
        if texts := apply_operation((f.column, (key,)), inputs):
            bank.setdefault(texts, []).append(build_call(f.column, INPUT, key))
    return bank


def _find_shared_words(texts: Sequence[str]) -> list[str]:
    """Return the words that occur in several `texts`, with and without their trailing delimiters."""
    counts = Counter(
        word
        for text in texts
        for word in deduplicate(re.findall(r"[^\W\d]{2,}\W+", text) + re.findall(r"[^\W\d]{2,}", text))
    )
    return [word for word, count in counts.most_common(8) if count > 1]


def _generate_predicates(texts: Texts, mentioned_literals: Sequence[str]) -> Iterator[Operation]:
    for substring in deduplicate(
        [
            *find_delimiters(texts),
            *mentioned_literals,
            *_find_shared_words(texts),
            *(text[:1] for text in texts if text),
        ]
    ):
        yield from ((predicate, (substring,)) for predicate in (f.contains, f.starts, f.ends))
    yield from (
        (f.has, (token_type, len(f.find_spans(text, token_type))))
        for token_type in get_literal_values(f.Kind)
        for text in texts
    )
    yield from ((f.longer, (len(text),)) for text in texts)


def _list_literals(program: CostedTerm) -> list[str]:
    """Return the alphanumeric runs in the string literals of `program`."""
    texts = (
        subterm.head.value
        for subterm in iter_subterms(program.term)
        if subterm.head[::2] == ("constant", "str")
    )
    return [run for text in texts for run in re.findall(r"[^\W_]+", text.replace(WHOLE_MATCH, " "))]


class _Deducer:
    """Solves subsets of the examples, each given as a tuple of `indices`, and joins them by conditionals."""

    def __init__(self, examples: Sequence[Example], mentioned_literals: Sequence[str]) -> None:
        self.examples = examples
        self.mentioned_literals = mentioned_literals
        self.solve_unconditional = cache(self._solve_unconditional)

    def _select_examples(self, indices: tuple[int, ...]) -> tuple[TermBank, Texts]:
        inputs = [self.examples[index][0] for index in indices]
        outputs = tuple(self.examples[index][1] for index in indices)
        return _build_input_bank(inputs), outputs

    def _solve_unconditional(self, indices: tuple[int, ...]) -> list[CostedTerm]:
        sources, outputs = self._select_examples(indices)
        separators = deduplicate(
            [
                *self.mentioned_literals,
                *(
                    word
                    for texts in sources
                    for word in _find_shared_words(texts)
                    if all(word in text for text in texts)
                ),
            ]
        )
        programs = find_concatenations(sources, outputs, separators)
        for texts, (source, *_) in sources.items():
            programs += find_rewrites(source, texts, outputs, self.mentioned_literals)
        return select_cheapest(programs, MAX_SUGGESTIONS)

    def _solve_branch(self, indices: tuple[int, ...], max_branches: int) -> list[CostedTerm]:
        """Solve one branch of a conditional.

        A branch with a single example must be cheap, and its literals must occur in all other outputs.
        """
        programs = self.solve_subset(indices, max_branches)
        if len(indices) > 1:
            return programs
        other_outputs = [output for index, (_, output) in enumerate(self.examples) if index not in indices]
        return [
            program
            for program in programs
            if program.cost < MAX_SINGLE_EXAMPLE_COST
            and all(text in output for text in _list_literals(program) for output in other_outputs)
        ]

    def solve_subset(self, indices: tuple[int, ...], max_branches: int) -> list[CostedTerm]:
        if self.solve_unconditional.cache_info().currsize >= MAX_SUBPROBLEMS:
            return []
        if (programs := self.solve_unconditional(indices)) or max_branches == 1:
            return programs
        splits: dict[tuple[Any, ...], list[CostedTerm]] = {}
        for texts, (source, *_) in self._select_examples(indices)[0].items():
            for predicate in deduplicate(_generate_predicates(texts, self.mentioned_literals)):
                if (truth_values := apply_operation(predicate, texts)) and len(set(truth_values)) == 2:
                    splits.setdefault(truth_values, []).append(
                        build_call(predicate[0], source, *predicate[1])
                    )
        ranked_splits = sorted(
            splits, key=lambda truth_values: select_cheapest(splits[truth_values], 1)[0].cost
        )
        for depth in range(1, max_branches):
            for truth_values in ranked_splits[: MAX_SUBPROBLEMS // 3]:
                partitions = [
                    (
                        *(
                            index
                            for index, truth_value in zip(indices, truth_values, strict=True)
                            if bool(truth_value) is branch_value
                        ),
                    )
                    for branch_value in (True, False)
                ]
                if (true_programs := self._solve_branch(partitions[0], depth)) and (
                    false_programs := self._solve_branch(partitions[1], depth)
                ):
                    predicates = select_cheapest(splits[truth_values], 6)
                    programs += [
                        build_call(if_, predicate, true_programs[0], false_programs[0])
                        for predicate in predicates
                    ]
                    programs += [
                        build_call(if_, predicates[0], alternative, false_programs[0])
                        for alternative in true_programs[:12]
                    ]
                    programs += [
                        build_call(if_, predicates[0], true_programs[0], alternative)
                        for alternative in false_programs[:12]
                    ]
            if programs:
                break
        return select_cheapest(programs, MAX_SUGGESTIONS)


def select_diverse_indices(values: Sequence[Any], count: int) -> list[int]:
    """Return `count` indices into `values`, covering every character-class pattern before any repeats."""
    shape_counts: Counter[str] = Counter()
    ranks = []
    for value in values:
        shape = re.sub(r"(.)\1+", r"\1", f.classify_characters(str(value)))
        ranks.append(shape_counts[shape])
        shape_counts[shape] += 1
    return sorted(range(len(values)), key=ranks.__getitem__)[:count]


def suggest_programs(examples: Sequence[Example], description: str) -> list[Term]:
    """Return programs that do not memorize the outputs, followed by constants for a search to use."""
    examples = [examples[index] for index in select_diverse_indices(examples, MAX_EXAMPLES)]
    outputs = [output for _, output in examples]
    example_text = "\n".join(str(value) for example in examples for value in example)
    mentioned_literals = deduplicate(
        [
            *_QUOTED_PATTERN.findall(description),
            *(word for word in description.split() if len(word) > 2 and word in example_text),
        ]
    )[:6]
    lookup_cost = sum(build_literal(output).cost for output in outputs)
    alphanumeric_count = max(sum(character.isalnum() for output in outputs for character in output), 1)

    def is_memorized(program: CostedTerm) -> bool:
        literal_fraction = len("".join(_list_literals(program))) / alphanumeric_count
        return literal_fraction >= 1 or program.cost > lookup_cost + (
            MAX_EXCESS_COST if literal_fraction < 1 - 0.6 / len(examples) else 1
        )

    candidates = _Deducer(examples, mentioned_literals).solve_subset((*range(len(examples)),), MAX_BRANCHES)
    programs = [program for program in candidates if not is_memorized(program)]
    words = [
        word
        for word in (*mentioned_literals, *_find_shared_words(outputs), *find_delimiters(outputs))
        if word not in outputs
    ]
    constants = [build_literal(word, type) for word in words for type in ("str", "Mark")]
    constants += [
        program
        for programs in _build_input_bank([input_value for input_value, _ in examples]).values()
        for program in programs
    ]
    return [program.term for program in programs + constants]
