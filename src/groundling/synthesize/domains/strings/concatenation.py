"""Finding outputs as concatenations of input substrings and constants, as FlashFill does (Gulwani 2011).

Substring terms are built bottom-up, and are grouped in a `TermBank` by their values on the examples. A
shortest-path search then covers all outputs simultaneously.
"""

import heapq
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from groundling.synthesize.domains.strings import functions as f
from groundling.synthesize.domains.strings.language import (
    FUNCTION_COSTS,
    CostedTerm,
    build_call,
    build_literal,
    select_cheapest,
)
from groundling.synthesize.programs.domain import join_
from groundling.synthesize.programs.terms import deduplicate, iter_subterms
from groundling.synthesize.programs.type_annotations import get_literal_values
from groundling.text.tokenization import count_common_prefix

MAX_ALTERNATIVES = 10  # terms kept for each tuple of values
MAX_PATHS = 6
MAX_STEPS = 4000
MAX_DELIMITERS = 10
MAX_INNER_TERMS = 150
MAX_SUBSTRINGS = 24
MATCH_INDICES = (0, -1, 1, -2, 2, -3, 3, 4, 5)

type Texts = tuple[str, ...]  # one for each example
type Operation = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and its arguments after the text
type TermBank = dict[Texts, list[CostedTerm]]


def find_delimiters(texts: Sequence[str]) -> list[str]:
    """Return the non-alphanumeric characters and runs of them in `texts`, most frequent first."""
    delimiters = (
        delimiter
        for text in texts
        for delimiter in deduplicate(re.findall(r"[\W_]+", text) + re.findall(r"[\W_]", text))
    )
    return [delimiter for delimiter, _ in Counter(delimiters).most_common(MAX_DELIMITERS)]


def _generate_extractions(
    texts: Texts, outputs: Texts, mentioned_literals: Sequence[str]
) -> Iterator[Operation]:
    for token_type in get_literal_values(f.Kind):
        count = min(len(f.find_spans(text, token_type)) for text in texts)
        for index in (index for index in MATCH_INDICES if -count <= index < count):
            yield from (
                (function, (token_type, index))
                for function in (f.part, f.up_to, f.through, f.onward, f.beyond)
            )
        if any(len(f.find_spans(text, token_type)) > 1 for text in texts):
            yield from (
                (f.every, (token_type, delimiter)) for delimiter in ["", *find_delimiters(outputs)[:4]]
            )
    for delimiter in find_delimiters(texts) + [
        delimiter for delimiter in mentioned_literals if delimiter in texts[0]
    ]:
        count = min(text.count(delimiter) for text in texts)
        yield from ((f.field, (delimiter, index)) for index in range(-min(count, 2) - 1, min(count, 30) + 1))
        yield from (
            (slicer, (delimiter, index))
            for slicer in (f.before, f.after)
            for index in MATCH_INDICES
            if -count <= index < count
        )
        yield from (
            (f.replace, (delimiter, new)) for new in ["", *find_delimiters(outputs)[:4]] if new != delimiter
        )
    for count in range(1, min(max(map(len, texts)), 13)):
        yield from ((slicer, (signed,)) for slicer in (f.head, f.tail) for signed in (count, -count))


def _generate_conversions(texts: Texts) -> Iterator[Operation]:
    yield from ((function, ()) for function in (f.trim, f.squeeze, f.unaccented, f.month_number))
    if "0" in f.classify_characters(texts[0]):
        yield from ((f.unpad, ()), (f.month_name, ()))
        yield from ((f.pad, (width,)) for width in range(2, 11) if width > min(map(len, texts)))
        yield from ((f.number, (style,)) for style in get_literal_values(f.Style))
        yield from ((f.time, (code,)) for code in get_literal_values(f.TimePart) if ":" in texts[0])
        for order in get_literal_values(f.Order):
            if apply_operation((f.date, (order, "%Y")), texts):
                yield from ((f.date, (order, code)) for code in get_literal_values(f.DatePart))


def apply_operation(operation: Operation, texts: Sequence[Any]) -> Texts | None:
    """Return the result of `operation` on each of `texts`, or None if it raises on any."""
    function, arguments = operation
    try:
        return tuple([function(text, *arguments) for text in texts])
    except ArithmeticError, LookupError, TypeError, ValueError:
        return None


def _expand_bank(
    bank: TermBank,
    generate_operations: Callable[[Texts], Iterator[Operation]],
    is_useful: Callable[[str], bool],
) -> TermBank:
    """Apply one more operation to each term of `bank`.

    For speed, `is_useful` filters the operations by their result on the first example alone.
    """
    expanded: TermBank = {}
    for texts, programs in bank.items():
        for operation in generate_operations(texts):
            first_result = apply_operation(operation, texts[:1])
            if (
                first_result
                and is_useful(first_result[0])
                and (results := apply_operation(operation, texts))
                and results != texts
                and any(results)
            ):
                expanded.setdefault(results, []).extend(
                    build_call(operation[0], program, *operation[1]) for program in programs[:4]
                )
    return {texts: select_cheapest(programs, MAX_ALTERNATIVES) for texts, programs in expanded.items()}


def _merge_banks(*banks: TermBank) -> TermBank:
    return {
        texts: select_cheapest(
            [program for bank in banks for program in bank.get(texts, ())], MAX_ALTERNATIVES
        )
        for texts in deduplicate(texts for bank in banks for texts in bank)
    }


def _build_substring_bank(sources: TermBank, outputs: Texts, mentioned_literals: Sequence[str]) -> TermBank:
    """Return the terms whose value on every example is a substring of its output."""
    normalized_output = f.unaccented(outputs[0]).casefold()

    def is_normalized_substring(text: str) -> bool:
        return f.unaccented(f.squeeze(text)).casefold() in normalized_output

    def generate_operations(texts: Texts) -> Iterator[Operation]:
        yield from _generate_extractions(texts, outputs, mentioned_literals)
        yield from _generate_conversions(texts)

    def generate_case_changes(_: Texts) -> Iterator[Operation]:
        return ((function, ()) for function in (f.upper, f.lower, f.title, f.sentence))

    def generate_cleanups(_: Texts) -> Iterator[Operation]:
        return ((function, ()) for function in (f.trim, f.squeeze, f.unaccented))

    first_level = _expand_bank(sources, generate_operations, lambda _: True)
    cheapest_terms = dict(sorted(first_level.items(), key=lambda item: item[1][0].cost)[:MAX_INNER_TERMS])
    candidates = _merge_banks(
        sources, first_level, _expand_bank(cheapest_terms, generate_operations, is_normalized_substring)
    )
    candidates = {
        texts: programs for texts, programs in candidates.items() if is_normalized_substring(texts[0])
    }
    candidates = _merge_banks(
        candidates, _expand_bank(candidates, generate_cleanups, is_normalized_substring)
    )
    candidates = _merge_banks(
        candidates, _expand_bank(candidates, generate_case_changes, outputs[0].__contains__)
    )
    return {
        texts: programs
        for texts, programs in candidates.items()
        if all(map(str.__contains__, outputs, texts, strict=True))
    }


def _find_cheapest_paths(bank: TermBank, outputs: Texts) -> Iterator[list[list[CostedTerm]]]:
    """Yield the cheapest segmentations of `outputs`, each as the alternative terms for each segment."""
    texts_by_offset: dict[int, list[Texts]] = {}
    visits: Counter[tuple[tuple[int, ...], bool]] = Counter()
    ends = (*map(len, outputs),)
    tie_breaker = itertools.count(1)
    queue: list[tuple[float, int, tuple[int, ...], bool, list[list[CostedTerm]]]] = [
        (0.0, 0, (0,) * len(outputs), False, [])
    ]
    while queue and len(visits) < MAX_STEPS:
        cost, _, offsets, was_literal, path = heapq.heappop(queue)
        visits[offsets, was_literal] += 1
        if offsets == ends:
            yield path or [[build_literal("")]]
        elif visits[offsets, was_literal] <= MAX_PATHS // 2:
            if offsets[0] not in texts_by_offset:
                texts_by_offset[offsets[0]] = [
                    texts for texts in bank if outputs[0].startswith(texts[0], offsets[0])
                ]
            suffixes = [output[offset:] for output, offset in zip(outputs, offsets, strict=True)]
            options = [
                (texts, bank[texts], False)
                for texts in texts_by_offset[offsets[0]]
                if all(map(str.startswith, suffixes, texts, strict=True))
            ]
            common_prefix = "" if was_literal else suffixes[0][: count_common_prefix(*suffixes)]
            options += [
                ((common_prefix[:length],) * len(suffixes), [build_literal(common_prefix[:length])], True)
                for length in range(1, len(common_prefix) + 1)
            ]
            for texts, programs, is_literal in options:
                next_offsets = (*(offset + len(text) for offset, text in zip(offsets, texts, strict=True)),)
                entry = (
                    cost + programs[0].cost + FUNCTION_COSTS[join_],
                    next(tie_breaker),
                    next_offsets,
                    is_literal,
                )
                heapq.heappush(queue, (*entry, [*path, programs]))


def find_concatenations(
    sources: TermBank, outputs: Texts, mentioned_literals: Sequence[str]
) -> list[CostedTerm]:
    """Return the cheapest concatenations that give `outputs`, and their variants in one segment."""
    concatenations = []
    bank = _build_substring_bank(sources, outputs, mentioned_literals)
    for path in itertools.islice(_find_cheapest_paths(bank, outputs), MAX_PATHS):
        best = [programs[0] for programs in path]
        variants = [
            [*best[:index], alternative, *best[index + 1 :]]
            for index, programs in enumerate(path)
            for alternative in programs
        ]
        # All parts of a date must be parsed with the same field order, so they are varied together.
        variants += [
            [
                next((candidate for candidate in programs if _uses_date_order(candidate, order)), programs[0])
                for programs in path
            ]
            for order in get_literal_values(f.Order)
        ]
        concatenations += [
            reduce(lambda left, right: build_call(join_, left, right), segments)
            for segments in variants
            if len(segments) <= MAX_SUBSTRINGS
            and sum(
                any(_uses_date_order(candidate, order) for candidate in segments)
                for order in get_literal_values(f.Order)
            )
            < 2
        ]
    return concatenations


def _uses_date_order(program: CostedTerm, order: str) -> bool:
    return build_literal(order, "Order").term in iter_subterms(program.term)
