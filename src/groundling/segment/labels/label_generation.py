"""Generation of labels for new segments: an annotated sentence of the same skill, with new arguments.

A role is one argument position of a segment or of one of its neighbors.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from typing import NamedTuple

import regex

from groundling.data.serialization import serializable
from groundling.segment.features.symbolic_features import SymbolicAction, split_identifier
from groundling.segment.labels.label_templates import (
    Words,
    diff_goals,
    find_phrase,
    get_label_key,
    list_spellings,
    split_words,
)

MAX_ARGUMENTS = 3
NEIGHBOR_OFFSETS = (0, 1, -1, -2)  # of the segments whose arguments a sentence may name
MIN_ROLE_FRACTION = 0.3  # a role is expected if this fraction of a skill's sentences mention it
MISSING_ROLE_WEIGHT = 0.2  # the weight factor of a sentence for each expected role that it omits
MAX_CANDIDATES = 24
FIRST_PLACEHOLDER = 0xF0000  # Unicode private-use characters are the placeholders of roles


NeighborSignature = tuple[int, int, int]  # a segment's offset, skill and count of arguments


@serializable("segment.skill_call", {"skill": "skill", "arguments": "arguments"})
class SkillCall(NamedTuple):
    skill: int
    arguments: tuple[str, ...] = ()


@serializable(
    "segment.sentence_template",
    {
        "call": "call",
        "template": "template",
        "goal": "goal",
        "episode_index": "episode",
        "neighbors": "beside",
    },
)
class SentenceTemplate(NamedTuple):
    """An annotated sentence, with a placeholder character for each argument."""

    call: SkillCall
    template: str
    goal: str
    episode_index: int
    neighbors: tuple[NeighborSignature, ...] = ()  # of the other segments whose arguments it names


class GeneratedLabel(NamedTuple):
    text: str
    probability: float  # given the skill


def extract_skill_calls(
    skills: Sequence[int], bounds: Sequence[int], actions: Sequence[SymbolicAction]
) -> list[SkillCall]:
    """Return a call for each segment. One with no arguments, such as a walk, takes the next one's."""
    segment_arguments = [
        tuple(dict.fromkeys(value for action in actions[start:end] for value in action.arguments))[
            :MAX_ARGUMENTS
        ]
        for start, end in pairwise(bounds)
    ]
    return [
        SkillCall(skill, arguments or next_arguments)
        for skill, arguments, next_arguments in zip(
            skills, segment_arguments, [*segment_arguments[1:], ()], strict=True
        )
    ]


def _get_role_values(calls: Sequence[SkillCall], index: int) -> dict[str, str]:
    """Return the arguments of `calls[index]` and its neighbors, by placeholder."""
    return {
        chr(FIRST_PLACEHOLDER + rank * MAX_ARGUMENTS + position): value
        for rank, offset in enumerate(NEIGHBOR_OFFSETS)
        if 0 <= index + offset < len(calls)
        for position, value in enumerate(calls[index + offset].arguments)
    }


def _get_neighbors(
    calls: Sequence[SkillCall], index: int, roles: Iterable[str]
) -> tuple[NeighborSignature, ...]:
    offsets = {NEIGHBOR_OFFSETS[(ord(role) - FIRST_PLACEHOLDER) // MAX_ARGUMENTS] for role in roles} - {0}
    return tuple(
        (offset, calls[index + offset].skill, len(calls[index + offset].arguments))
        for offset in sorted(offsets)
    )


@lru_cache(maxsize=4096)
def _compile_phrase_pattern(*phrases: Words) -> regex.Pattern[str]:
    alternatives = "|".join(r"[\s_]*".join(map(regex.escape, phrase)) for phrase in phrases)
    return regex.compile(rf"(?<![\p{{Cased}}\d])(?:{alternatives})(?![\p{{Cased}}\d])", regex.IGNORECASE)


@lru_cache(maxsize=4096)
def _compile_mention_pattern(value: str, is_loose: bool) -> regex.Pattern[str]:
    """Match the spellings of `value`. If `is_loose`, "DiningTable" also matches "table"."""
    parts = [(word,) for word in split_identifier(value) if is_loose and len(word) > 3]
    return _compile_phrase_pattern(
        *(name for name in list_spellings(value) if name and name[0]), *parts, ("\0",)
    )


def _build_template(text: str, roles: dict[str, str], mention_counts: Counter[str]) -> str:
    for is_loose in (False, True):
        for role in sorted(
            roles, key=lambda role: (-len(split_identifier(roles[role])), -mention_counts[role])
        ):
            if not (is_loose and role in text):
                text = _compile_mention_pattern(roles[role], is_loose).sub(role, text)
    return text


def _find_placeholders(template: str) -> set[str]:
    return {
        c
        for c in template
        if FIRST_PLACEHOLDER <= ord(c) < FIRST_PLACEHOLDER + len(NEIGHBOR_OFFSETS) * MAX_ARGUMENTS
    }


def adapt_text_to_goal(text: str, goal: str, new_goal: str) -> str:
    """Replace the phrases of `text` in which `goal` differs from `new_goal` with their counterparts."""
    changes = dict(diff_goals(split_words(goal), split_words(new_goal)))

    def replace_match(match: regex.Match[str]) -> str:
        new = next(new for old, new in changes.items() if _compile_phrase_pattern(old).fullmatch(match[0]))
        occurrence = _compile_phrase_pattern(new).search(new_goal)
        return occurrence[0] if occurrence else " ".join(new)

    return _compile_phrase_pattern(*changes).sub(replace_match, text) if changes else text


class _TemplateCandidate(NamedTuple):
    template: str
    goal: str
    weight: float
    contexts: frozenset[tuple[NeighborSignature, ...]]  # the neighbors with which it was annotated


def _rank_templates(sentences: Sequence[SentenceTemplate], by_goal: bool) -> list[_TemplateCandidate]:
    """Rank templates by frequency, word overlap with the others, and coverage of the expected roles."""
    sentences_by_key: dict[tuple[str, str], list[SentenceTemplate]] = {}
    for sentence in sentences:
        sentences_by_key.setdefault((sentence.template, sentence.goal if by_goal else ""), []).append(
            sentence
        )
    word_sets = {template: set(split_words(template)) for template, _ in sentences_by_key}
    counts = Counter(word for sentence in sentences for word in word_sets[sentence.template])
    expected_roles = _find_placeholders(
        "".join(word for word in counts if counts[word] >= MIN_ROLE_FRACTION * len(sentences))
    )
    candidates = []
    for (template, goal), occurrences in sentences_by_key.items():
        overlap = (1 + sum(counts[word] for word in word_sets[template])) / (
            1 + len(sentences) * len(word_sets[template]) + counts.total()
        )
        weight = (
            len(occurrences)
            * overlap
            * MISSING_ROLE_WEIGHT ** len(expected_roles - _find_placeholders(template))
        )
        candidates.append(
            _TemplateCandidate(
                template, goal, weight, frozenset(sentence.neighbors for sentence in occurrences)
            )
        )
    return sorted(candidates, key=lambda candidate: -candidate.weight)


def _filter_applicable(
    candidates: Sequence[_TemplateCandidate], roles: Set[str], neighbors: set[NeighborSignature]
) -> Iterator[_TemplateCandidate]:
    """Yield the `candidates` whose placeholders are in `roles`, preferring those annotated with the same
    `neighbors`.

    The neighbors matter because the held object is the first argument of one skill and the second of
    another.
    """

    def matches_context(candidate: _TemplateCandidate) -> bool:
        return any(map(neighbors.issuperset, candidate.contexts))

    usable = (candidate for candidate in candidates if _find_placeholders(candidate.template) <= roles)
    if not (best := next(usable, None)):
        return iter(())
    if matches_context(best):
        return chain([best], filter(matches_context, usable))
    in_context = (
        candidate for candidate in candidates if any(candidate.contexts) and matches_context(candidate)
    )
    return chain([first], in_context) if (first := next(in_context, None)) else chain([best], usable)


@serializable("segment.label_generator", {"sentences": "sentences", "is_free_text": "is_free"})
@dataclass(frozen=True)
class LabelGenerator:
    sentences: list[SentenceTemplate]
    is_free_text: bool

    @staticmethod
    def from_annotations(
        episodes: Iterable[tuple[str, Sequence[SkillCall], Sequence[str]]], is_free_text: bool
    ) -> LabelGenerator:
        """Fit on `episodes`, which holds each annotated episode's goal, calls and sentences."""
        annotations = [
            (SentenceTemplate(call, text, goal, episode_index), _get_role_values(calls, index), calls, index)
            for episode_index, (goal, calls, texts) in enumerate(episodes)
            for index, (call, text) in enumerate(zip(calls, texts, strict=True))
        ]
        mention_counts: dict[int, Counter[str]] = {}
        for sentence, roles, _, _ in annotations:
            mentioned_roles = (
                role
                for role, value in roles.items()
                if _compile_mention_pattern(value, True).search(sentence.template)
            )
            mention_counts.setdefault(sentence.call.skill, Counter()).update(mentioned_roles)
        sentences = []
        for sentence, roles, calls, index in annotations:
            template = _build_template(sentence.template, roles, mention_counts[sentence.call.skill])
            sentences.append(
                sentence._replace(
                    template=template, neighbors=_get_neighbors(calls, index, _find_placeholders(template))
                )
            )
        return LabelGenerator(sentences, is_free_text)

    @cached_property
    def sentences_by_skill(self) -> dict[int, list[SentenceTemplate]]:
        groups: dict[int, list[SentenceTemplate]] = {}
        for sentence in self.sentences:
            groups.setdefault(sentence.call.skill, []).append(sentence)
        return groups

    @cached_property
    def _uses_goal_arguments(self) -> bool:
        """Whether the actions have no arguments, so that only the goal can supply them."""
        return not any(sentence.call.arguments for sentence in self.sentences)

    @cached_property
    def _candidates_by_key(self) -> dict[object, list[_TemplateCandidate]]:
        """Ranked templates by skill, and also by (skill, arguments or goal) if few have placeholders."""
        groups: dict[object, list[SentenceTemplate]] = {}
        for skill, sentences in self.sentences_by_skill.items():
            groups[skill] = sentences
            is_literal = sum(
                bool(_find_placeholders(sentence.template)) for sentence in sentences
            ) < MIN_ROLE_FRACTION * len(sentences)
            for sentence in sentences if is_literal else ():
                groups.setdefault(
                    (skill, sentence.goal if self._uses_goal_arguments else sentence.call.arguments), []
                ).append(sentence)
        return {
            key: _rank_templates(sentences, self._uses_goal_arguments) for key, sentences in groups.items()
        }

    @cached_property
    def _label_keys(self) -> dict[int, set[str]]:
        return {
            skill: {get_label_key(s.template) for s in group}
            for skill, group in self.sentences_by_skill.items()
        }

    def _adapt_to_goal(self, candidate: _TemplateCandidate, skill: int, goal: str) -> str:
        """Exchange the phrases in which the goals differ, unless that would override the HSMM.

        It would if the result is another skill's label and `goal` still has the exchanged phrases.
        """
        text = (
            adapt_text_to_goal(candidate.template, candidate.goal, goal)
            if candidate.goal
            else candidate.template
        )
        if text == candidate.template or (key := get_label_key(text)) in self._label_keys[skill]:
            return text
        words, goal_words = split_words(candidate.template), split_words(goal)
        phrases = [
            old
            for old, _ in diff_goals(split_words(candidate.goal), goal_words)
            if find_phrase(old, words) >= 0
        ]
        is_ambiguous = all(find_phrase(phrase, goal_words) >= 0 for phrase in phrases)
        is_taken = any(key in keys for keys in self._label_keys.values())
        return candidate.template if is_ambiguous and is_taken else text

    def generate_label(self, calls: Sequence[SkillCall], index: int, goal: str) -> GeneratedLabel:
        """Return the most probable label of `calls[index]` under `goal`."""
        call = calls[index]
        roles = _get_role_values(calls, index)
        candidates = self._candidates_by_key.get(
            (call.skill, goal if self._uses_goal_arguments else call.arguments)
        ) or self._candidates_by_key.get(call.skill)
        if not candidates:
            return GeneratedLabel(f"skill {call.skill + 1}", 0.0)
        applicable = _filter_applicable(candidates, roles.keys(), {*_get_neighbors(calls, index, roles)})
        count = 1 if self.is_free_text and not self._uses_goal_arguments else MAX_CANDIDATES
        words = {ord(role): " ".join(split_identifier(value)) for role, value in roles.items()}
        weights: dict[str, dict[str, float]] = {}  # by label key, then by spelling
        for candidate in [*islice(applicable, count)] or candidates[:1]:
            text = format_template(self._adapt_to_goal(candidate, call.skill, goal).translate(words))
            spellings = weights.setdefault(get_label_key(text), {})
            spellings[text] = spellings.get(text, 0) + candidate.weight
        best = max(weights.values(), key=lambda spellings: sum(spellings.values()))
        total = sum(sum(spellings.values()) for spellings in weights.values())
        return GeneratedLabel(
            max(best, key=best.__getitem__), 1.0 if self.is_free_text else sum(best.values()) / total
        )

    def list_paraphrases(self, skill: int) -> list[str]:
        """Return the templates of `skill`, best first, with "…" for each argument."""
        return [
            *dict.fromkeys(
                format_template(candidate.template) for candidate in self._candidates_by_key.get(skill, ())
            )
        ]

    def group_paraphrases(self, skill: int) -> list[list[str]]:
        """Return the paraphrases of each label of `skill`. It has several if goals select among them."""
        if self.is_free_text or not (
            self._uses_goal_arguments and any(sentence.goal for sentence in self.sentences_by_skill[skill])
        ):
            return [self.list_paraphrases(skill)]
        groups: dict[str, list[str]] = {}
        for paraphrase in self.list_paraphrases(skill):
            groups.setdefault(get_label_key(paraphrase), []).append(paraphrase)
        return [*groups.values()]


def format_template(template: str) -> str:
    return template.translate(dict.fromkeys(map(ord, _find_placeholders(template)), "…"))
