"""Finding outputs as the result of search-and-replace rules on the input."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import product

from groundling.synthesize.domains.strings import functions as f
from groundling.synthesize.domains.strings.concatenation import Operation, Texts, apply_operation
from groundling.synthesize.domains.strings.language import CostedTerm, build_call, select_cheapest
from groundling.synthesize.programs.terms import deduplicate
from groundling.text.tokenization import count_common_prefix

MAX_RULES = 4
MAX_HUNKS = 12
BEAM_WIDTH = 3
CHARACTER_CLASSES = (".", "[aeiou]", r"[^\W\d_aeiou]", r"\d")
_TOKEN_PATTERN = re.compile(r"[^\W\d_]+|\d+|\s+|.", re.DOTALL)


def _diff_tokens(text: str, output: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield each token-level change as (previous token, old text, new text, next token)."""
    old, new = _TOKEN_PATTERN.findall(text), _TOKEN_PATTERN.findall(output)
    for tag, old_start, old_end, new_start, new_end in SequenceMatcher(
        None, old, new, autojunk=False
    ).get_opcodes():
        if tag != "equal":
            yield (
                "".join(old[old_start - 1 : old_start] if old_start else ()),
                "".join(old[old_start:old_end]),
                "".join(new[new_start:new_end]),
                "".join(old[old_end : old_end + 1]),
            )


def _compute_diff_size(texts: Texts, outputs: Texts) -> int:
    pairs = zip(texts, outputs, strict=True)
    return sum(
        len(old) + len(new) for pair in pairs if pair[0] != pair[1] for _, old, new, _ in _diff_tokens(*pair)
    )


def _generate_replacements(old: str, new: str) -> Iterator[Operation]:
    """Yield operations that replace `old` with `new`, with patterns of varying generality."""
    exact = re.escape(old)
    escaped_replacement = new.replace("\\", r"\\")
    general = re.sub(r"\d+", r"\\d+", re.sub(r"(\\\s)+", r"\\s+", exact))
    yield f.replace, (old, new)
    prefix = r"\b" if old[0].isalnum() else ""
    suffix = r"\b" if old[-1].isalnum() else ""
    word_pattern = prefix + exact + suffix
    patterns = [
        word_pattern,
        f"(?i){word_pattern}",
        general,
        f"^{exact}",
        f"{exact}$",
        f"^{general}",
        f"{general}$",
        r"\d+",
        r"\s+",
    ]
    for opening, closing in "()", "[]", "<>", "{}":
        if opening in old and closing in old:
            patterns += [rf"{space}\{opening}[^\{closing}]*\{closing}" for space in ("", r"\s*")]
    if not any(map(str.isalnum, old)):
        patterns += [r"[^\w\s]", r"\W+"]
    for pattern in (pattern for pattern in deduplicate(patterns) if pattern != exact or old in new):
        yield f.substitute, (pattern, escaped_replacement)
        if old in new:
            yield f.substitute, (pattern, r"\g<0>".join(side.replace("\\", r"\\") for side in new.split(old)))


def _list_token_rules(texts: Texts, outputs: Texts, mentioned_literals: Sequence[str]) -> list[Operation]:
    changes = [
        change
        for pair in zip(texts, outputs, strict=True)
        for left, old, new, right in _diff_tokens(*pair)
        for change in (
            (old, new),
            (left + old, left + new),
            (old + right, new + right),
            (left + old + right, left + new + right),
        )
    ]
    changes = deduplicate(changes)[: 4 * MAX_HUNKS] + [
        (old, new) for old in mentioned_literals for new in ("", *mentioned_literals) if old != new
    ]
    return deduplicate(
        operation for old, new in changes if old for operation in _generate_replacements(old, new)
    )


def _generate_letter_rules(texts: Texts, outputs: Texts) -> Iterator[Operation]:
    """Yield substitutions of one or two characters or character classes, near the first difference."""
    text, output = next(pair for pair in zip(texts, outputs, strict=True) if pair[0] != pair[1])
    first_difference = count_common_prefix(text, output)
    for start, width in product(range(max(first_difference - 4, 0), first_difference + 1), (1, 2)):
        if len(old := text[start : start + width]) < width:
            continue
        atom_choices = [
            [re.escape(letter), *(pattern for pattern in CHARACTER_CLASSES if re.fullmatch(pattern, letter))]
            for letter in old
        ]
        anchor_formats = ["{}"]
        if start == 0:
            anchor_formats.append("^{}")
        if start + width == len(text):
            anchor_formats.append("{}$")
        replacements = [
            output[start : start + length].replace("\\", r"\\") for length in range(2 * width + 3)
        ]
        replacements += [
            new.replace(old, r"\g<0>", count)
            for new in replacements
            for count in (1, 2)
            if old in new and "\\" not in new
        ]
        for atoms, anchor_format, new in product(
            product(*atom_choices), anchor_formats, deduplicate(replacements)
        ):
            yield f.substitute, (anchor_format.format("".join(atoms)), new)


def _is_overfitted(
    operation: Operation, texts: Texts, results: Texts, mentioned_literals: Sequence[str]
) -> bool:
    """Return whether `operation` matches a literal number or a whole input, in just one of the examples."""
    changed = [text for text, result in zip(texts, results, strict=True) if text != result]
    old = operation[1][0].replace(r"\b", "").removeprefix("(?i)").strip("^$")
    is_specific = any(map(str.isdigit, old)) or old in (changed[0], re.escape(changed[0]))
    return len(changed) == 1 < len(texts) and is_specific and old not in mentioned_literals


def find_rewrites(
    source: CostedTerm,
    texts: Texts,
    outputs: Texts,
    mentioned_literals: Sequence[str],
    max_rules: int = MAX_RULES,
) -> list[CostedTerm]:
    """Return programs that turn `texts` (from `source`) into `outputs` in `max_rules` steps or fewer."""
    if texts == outputs:
        return [source]
    operations = _list_token_rules(texts, outputs, mentioned_literals)
    by_result: dict[Texts, list[CostedTerm]] = {}
    for operation in operations:
        if (
            (results := apply_operation(operation, texts))
            and results != texts
            and not _is_overfitted(operation, texts, results, mentioned_literals)
        ):
            by_result.setdefault(results, []).append(build_call(operation[0], source, *operation[1]))
    programs = by_result.pop(outputs, [])
    if max_rules == MAX_RULES:
        programs += [
            build_call(operation[0], source, *operation[1])
            for operation in _generate_letter_rules(texts, outputs)
            if apply_operation(operation, texts[:1]) == outputs[:1]
            and apply_operation(operation, texts) == outputs
            and not _is_overfitted(operation, texts, outputs, mentioned_literals)
        ]
    if not programs and max_rules > 1 and by_result:
        distances = {results: _compute_diff_size(results, outputs) for results in by_result}
        best = min(
            by_result, key=lambda results: distances[results] + select_cheapest(by_result[results], 1)[0].cost
        )
        if distances[best] < _compute_diff_size(texts, outputs):
            for first_rule in select_cheapest(by_result[best], BEAM_WIDTH if max_rules == MAX_RULES else 1):
                programs += find_rewrites(first_rule, best, outputs, mentioned_literals, max_rules - 1)
    return programs
