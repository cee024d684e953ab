"""Mapping of sentences to skills. Sentences that differ only in their arguments have the same template."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from warnings import catch_warnings

import numpy as np
from scipy.sparse import csr_array

from groundling.data.array_types import Float64Array, IntArray
from groundling.data.serialization import serializable
from groundling.segment.features.featurizer import EpisodeFeatures
from groundling.segment.features.symbolic_features import SLOT, SymbolicAction, split_identifier
from groundling.segment.hsmm.graphs import SkillCandidates
from groundling.text.tokenization import tokenize

Words = tuple[str, ...]

MAX_SKILLS = 256
# Up to this many templates are always labels. Symbolic steps are noise-free, so their threshold is lower.
NUMERIC_LABEL_COUNT = 48
SYMBOLIC_LABEL_COUNT = 24
FREE_TEXT_SINGLETON_FRACTION = 0.3  # free text has a larger fraction of sentences that are used once
FREE_TEXT_WORD_COUNT = 5  # and at least this median length
CLUSTER_COUNT = 24
MAX_CLUSTERING_TERMS = 400
MAX_SKILL_CANDIDATES = 4
TEXT_WEIGHT = 0.5  # scales the naive Bayes log-likelihood, as words are correlated
MAX_ANALOGIES = 20_000


@lru_cache(maxsize=1 << 14)
def split_words(sentence: str) -> Words:
    return tuple(token.casefold() for token in tokenize(sentence))


def normalize_label(words: Words) -> str:
    """Return a key that ignores spaces and underscores, except where they separate two numbers."""
    key = ""
    for word in words:
        if word != "_":
            key += f" {word}" if key[-1:].isdigit() and word[0].isdigit() else word
    return key


def get_label_key(text: str) -> str:
    """Return the key shared by the texts that differ only in case, spacing or final punctuation."""
    return normalize_label(split_words(text))


def is_free_text(templates: Sequence[Words], counts: Float64Array) -> bool:
    """Return whether `templates`, used `counts` times each, are descriptions and not a set of labels.

    Annotators repeat a label, and compose a description anew. A token of one character counts as half a
    word, because scripts without spaces have a token for each character.
    """
    if np.sum(counts < 1.5) <= FREE_TEXT_SINGLETON_FRACTION * counts.sum():
        return False
    word_counts = [sum(min(len(word), 2) / 2 for word in words if word[0].isalpha()) for words in templates]
    return bool(np.median(word_counts) >= FREE_TEXT_WORD_COUNT)


def find_phrase(phrase: Words, words: Sequence[str]) -> int:
    """Return the index of the first occurrence of `phrase` in `words`, or -1."""
    return next(
        (start for start in range(len(words)) if tuple(words[start : start + len(phrase)]) == phrase), -1
    )


def replace_phrase(words: Words, phrase: Words, replacement: Words) -> Words:
    if not phrase or phrase[0] not in words or (start := find_phrase(phrase, words)) < 0:
        return words
    return (*words[:start], *replacement, *replace_phrase(words[start + len(phrase) :], phrase, replacement))


def list_spellings(value: str) -> list[Words]:
    """Return the literal spellings of an argument: "CounterTop" gives "counter top" and "countertop"."""
    return [*dict.fromkeys([split_identifier(value), ("".join(split_identifier(value)),)])]


@lru_cache(maxsize=1 << 14)
def diff_goals(goal: Words, new_goal: Words) -> list[tuple[Words, Words]]:
    """Return the (old, new) phrases in which two goals differ; none if their similarity is below 0.5."""
    matcher = SequenceMatcher(None, goal, new_goal, autojunk=False)
    if matcher.ratio() < 0.5:
        return []
    return [
        (goal[a:b], new_goal[c:d])
        for operation, a, b, c, d in matcher.get_opcodes()
        if operation == "replace"
    ]


def adapt_words_to_goal(sentence: Words, goal: Words, new_goal: Words) -> Words:
    """Replace the phrases of `sentence` in which `goal` differs from `new_goal` with their counterparts."""
    changes = diff_goals(goal, new_goal)
    for index, (old, _) in enumerate(changes):
        sentence = replace_phrase(sentence, old, (SLOT * (index + 2),))
    for index, (_, new) in enumerate(changes):
        sentence = replace_phrase(sentence, (SLOT * (index + 2),), new)
    return sentence


def _mask_arguments(actions: Sequence[SymbolicAction], sentences: Iterable[str]) -> list[Words]:
    values = dict.fromkeys(value for action in actions for value in action.arguments)
    names = sorted((name for value in values for name in list_spellings(value)), key=lambda name: -len(name))
    results = []
    for words in map(split_words, sentences):
        for name in names:
            words = replace_phrase(words, name, (SLOT,))
        results.append(words)
    return results


def _find_analogous_templates(templates_with_goals: Sequence[tuple[Words, Words]]) -> dict[Words, Words]:
    """Map each template to the earliest one from which `adapt_words_to_goal` derives it, or to itself.

    Two templates that occur under one goal are unrelated, because the goal cannot select between them.
    """
    roots: dict[Words, Words] = {}
    first_occurrences: list[tuple[Words, Words]] = []
    pairs = dict.fromkeys(templates_with_goals)
    for words, goal in pairs:
        if words not in roots:
            overlaps_goal = not set(goal).isdisjoint(words)
            candidates = first_occurrences[: MAX_ANALOGIES // len(pairs)] if overlaps_goal else []
            matches = (
                roots[candidate]
                for candidate, candidate_goal in candidates
                if adapt_words_to_goal(candidate, candidate_goal, goal) == words
                and (candidate, goal) not in pairs
                and (words, candidate_goal) not in pairs
            )
            roots[words] = next(matches, words)
            if overlaps_goal:
                first_occurrences.append((words, goal))
    return roots


def _extract_terms(words: Words) -> set[str]:
    """Return the words, and the prefixes of one and two words, which tend to contain the verb."""
    return {*words, *(" ".join(("^", *words[:length])) for length in (1, 2))}


@serializable(
    "segment.template_lexicon", {"templates": "wordings", "skill_counts": "uses", "is_free_text": "is_free"}
)
@dataclass(frozen=True)
class TemplateLexicon:
    """The templates of all annotated sentences, and how often each denotes each skill."""

    templates: list[Words]
    skill_counts: Float64Array  # templates x skills
    is_free_text: bool  # templates are clustered by their words; otherwise each has one skill

    @cached_property
    def _template_indices(self) -> dict[Words | str, int]:
        """Each template's index, by its words and by its normalized key."""
        return {key: i for i, words in enumerate(self.templates) for key in (words, normalize_label(words))}

    def _get_index(self, words: Words) -> int | None:
        return self._template_indices.get(words, self._template_indices.get(normalize_label(words)))

    @cached_property
    def _term_indices(self) -> dict[str, int]:
        counts = Counter(term for template in self.templates for term in _extract_terms(template))
        return {
            term: index for index, term in enumerate(sorted(counts, key=lambda term: (-counts[term], term)))
        }

    def _build_term_matrix(self, templates: Sequence[Words]) -> csr_array:
        rows = [
            sorted(self._term_indices[t] for t in _extract_terms(words) if t in self._term_indices)
            for words in templates
        ]
        columns = np.array([c for row in rows for c in row], int)
        starts = np.cumsum([0, *map(len, rows)])
        return csr_array((np.ones(len(columns)), columns, starts), (len(rows), len(self._term_indices)))

    @cached_property
    def term_matrix(self) -> csr_array:
        return self._build_term_matrix(self.templates)

    def with_skill_counts(self, skill_counts: Float64Array) -> TemplateLexicon:
        lexicon = TemplateLexicon(self.templates, skill_counts, self.is_free_text)
        vars(lexicon).update(term_matrix=self.term_matrix, _term_indices=self._term_indices)
        return lexicon

    @cached_property
    def _term_skill_counts(self) -> Float64Array:
        return np.asarray(self.term_matrix.T @ self.skill_counts)

    def _predict_log_probs(self, term_matrix: csr_array, held_out_counts: Float64Array) -> Float64Array:
        """Return rows x skills by naive Bayes, subtracting each row's `held_out_counts` from the counts."""
        counts = self._term_skill_counts
        sizes = np.diff(term_matrix.indptr)
        prior_counts = 100 * (counts.sum(axis=1, keepdims=True) + 0.1) / counts.sum()
        rows = np.repeat(np.arange(len(sizes)), sizes)
        log_counts = np.log(
            np.maximum(counts[term_matrix.indices] - held_out_counts[rows], 0)
            + prior_counts[term_matrix.indices]
        )
        row_sum_matrix = csr_array(
            (term_matrix.data, np.arange(len(rows)), term_matrix.indptr), (len(sizes), len(rows))
        )
        logits = row_sum_matrix @ log_counts - sizes[:, None] * np.log(
            counts.sum(axis=0) - held_out_counts * sizes[:, None] + 100
        )
        logits = TEXT_WEIGHT * logits + np.log(self.skill_counts.sum(axis=0) + 0.01)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    @cached_property
    def candidates(self) -> SkillCandidates:
        """The candidate skills of each known template."""
        totals = self.skill_counts.sum(axis=1, keepdims=True)
        if not self.is_free_text:
            return SkillCandidates(self.skill_counts.argmax(axis=1)[:, None], np.zeros_like(totals))
        held_out_counts = self.skill_counts / np.maximum(totals, 1)
        text_probs = np.exp(self._predict_log_probs(self.term_matrix, held_out_counts))
        return _select_top_skills(
            np.log((text_probs + self.skill_counts - held_out_counts) / np.maximum(totals, 1) + 1e-9)
        )

    def rank_skills(self, actions: Sequence[SymbolicAction], sentences: Sequence[str]) -> SkillCandidates:
        """Return the candidate skills of any `sentences` about `actions`. A known label keeps its skill."""
        templates = _mask_arguments(actions, sentences)
        weights = self._predict_log_probs(
            self._build_term_matrix(templates), np.zeros((len(templates), self.skill_counts.shape[1]))
        )
        for row, template in enumerate(templates):
            if (index := self._get_index(template)) is not None:
                text_probs = np.exp(weights[row]) if self.is_free_text else 0
                weights[row] = np.log(text_probs + self.skill_counts[index] + 1e-300)
        return _select_top_skills(weights - weights.max(axis=1, keepdims=True))

    def get_skill(self, actions: Sequence[SymbolicAction], sentence: str) -> int | None:
        """Return the skill of a known label, or None for any other sentence and for clustered text."""
        index = self._get_index(_mask_arguments(actions, [sentence])[0])
        return None if index is None or self.is_free_text else int(self.candidates.skills[index, 0])

    def has_known_word(self, sentence: str) -> bool:
        """Return whether `sentence` is a known template or contains an annotated word."""
        words = split_words(sentence)
        return self._get_index(words) is not None or any(
            term in self._term_indices for term in _extract_terms(words)
        )


def _select_top_skills(weights: Float64Array) -> SkillCandidates:
    skills = np.argsort(-weights, axis=1, kind="stable")[:, :MAX_SKILL_CANDIDATES]
    return SkillCandidates(skills, np.take_along_axis(weights, skills, axis=1))


def build_initial_lexicon(
    annotated: Sequence[EpisodeFeatures], is_symbolic: bool, seed: int, allows_free_text: bool = True
) -> tuple[TemplateLexicon, list[IntArray]]:
    """Return a lexicon whose skills come from the text alone, and each episode's template indices."""
    episode_templates = [_mask_arguments(encoded.actions, encoded.episode.sentences) for encoded in annotated]
    counts = Counter(words for sentences in episode_templates for words in sentences)
    by_key: dict[str, Words] = {}
    canonical = {words: by_key.setdefault(normalize_label(words), words) for words in counts}
    goals = [split_words(encoded.episode.goal) for encoded in annotated]
    root_by_template = _find_analogous_templates(
        [
            (canonical[w], goal)
            for goal, sentences in zip(goals, episode_templates, strict=True)
            for w in sentences
        ]
    )
    index_by_template = {words: index for index, words in enumerate(counts)}
    roots, families = np.unique(
        [index_by_template[root_by_template[canonical[w]]] for w in counts], return_inverse=True
    )
    totals = np.array([*counts.values()], np.float64)
    templates = list(counts)
    sizes = np.bincount(families, totals).astype(np.float64)
    has_free_text = len(roots) > MAX_SKILLS or (
        allows_free_text
        and len(roots) > (SYMBOLIC_LABEL_COUNT if is_symbolic else NUMERIC_LABEL_COUNT)
        and is_free_text([templates[root] for root in roots], sizes)
    )
    lexicon = TemplateLexicon(templates, totals[:, None], has_free_text)
    skills = _cluster_templates(lexicon.term_matrix, seed) if has_free_text else families
    skill_counts = np.eye(skills.max() + 1)[skills] * totals[:, None]
    template_ids = [
        np.array([index_by_template[words] for words in sentences]) for sentences in episode_templates
    ]
    return lexicon.with_skill_counts(skill_counts), template_ids


def _cluster_templates(term_matrix: csr_array, seed: int) -> IntArray:
    points = term_matrix[:, :MAX_CLUSTERING_TERMS].toarray()
    points *= np.sqrt(np.log(len(points) / points.sum(axis=0)) + 0.1)
    points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-9
    rng = np.random.default_rng(seed)
    initial_centers = rng.permutation(np.unique(points[:4000], axis=0))[:CLUSTER_COUNT]
    with catch_warnings(action="ignore"):  # kmeans2 warns about empty clusters, which are dropped
        from scipy.cluster.vq import kmeans2

        labels = kmeans2(points, initial_centers, minit="matrix")[1]
    return np.unique(labels, return_inverse=True)[1]
