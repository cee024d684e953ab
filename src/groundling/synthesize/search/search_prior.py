"""The prior that solved tasks give a search: a library, a grammar, word alignments and templates."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from keyword import kwlist

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.synthesize.ibm_model1 import IbmModel1, Vocabulary
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.programs.grammar import UNALIGNED_WORD_WEIGHT, Grammar, TaskPrior
from groundling.synthesize.programs.library import Library
from groundling.synthesize.programs.terms import Symbol, Term, deduplicate, flatten_term
from groundling.synthesize.search.recognition import RecognitionModel
from groundling.synthesize.search.templates import ProgramTemplates
from groundling.synthesize.tasks import Task

COMPONENTS = ("language", "exclusivity", "dreams", "recognition", "library", "reuse")
MAX_REUSED_PROGRAMS = 2000
MIN_WORD_BOOST = 0.15  # factor on a symbol's probability if the description has none of its aligned words
EXPLORATION_RATE = 0.15  # fraction of proposals that ignore the learned production counts
HIDDEN_SYMBOL_COST = 0.08  # nats per symbol inside an entry, which keeps redundant code out of the library
QUOTED_LITERAL_PROBABILITY = 0.3  # minimum probability of a string constant that occurs in the description
PRIMITIVE_COUNT_WEIGHT = 0.25  # weight of the production counts of programs with all entries inlined
LANGUAGE_WEIGHT = 2.0  # above 1, because a bag of words understates the information in a sentence


@dataclass
class SearchPrior:
    domain: Domain
    components: Collection[str]  # the enabled members of COMPONENTS
    sentences: Sequence[Sequence[str]]  # each task's description
    solutions: Sequence[Sequence[Term]]  # each task's reliable programs, in primitives
    library: Library
    recognition: RecognitionModel | None = None

    def __post_init__(self) -> None:
        self.programs = [programs[0] if programs else None for programs in self.solutions]
        self.rewritten_programs = [
            program and self.library.rewrite_term(program) for program in self.programs
        ]
        task_counts = Counter(
            symbol for program in self.programs if program for symbol in deduplicate(flatten_term(program))
        )
        domain_symbols = set(self.domain.symbols)
        # A constant that only one task uses is not informative about other tasks.
        self.grammar = Grammar(
            self.domain,
            self.library,
            [symbol for symbol in task_counts if task_counts[symbol] > 1 and symbol not in domain_symbols],
        )
        self.vocabulary = Vocabulary(self.sentences)
        symbol_ids = self.grammar.symbol_ids
        self._encoded_programs = [
            [symbol_ids[symbol] for symbol in flatten_term(term) if symbol in symbol_ids] if term else []
            for term in self.rewritten_programs
        ]
        self.production_counts = self._count_productions(range(len(self.programs)))
        encoded_sentences = [*map(self.vocabulary.encode_words, self.sentences)]
        pairs = [
            (code, words)
            for code, words in zip(self._encoded_programs, encoded_sentences, strict=True)
            if code
        ]
        self.alignment_model = IbmModel1.fit(pairs, len(symbol_ids), self.vocabulary.frequencies)
        self._search_alignment_model = self.alignment_model
        if "exclusivity" in self.components:
            unsolved = [
                words
                for code, words in zip(self._encoded_programs, encoded_sentences, strict=True)
                if not code
            ]
            self._search_alignment_model = self.alignment_model.with_exclusivity(unsolved)
        self._mean_program_size = max(np.mean([len(code) for code, _ in pairs] or [0]), 1)

    def _count_productions(self, task_indices: Sequence[int]) -> Float64Array:
        """Return the [slot, symbol] counts of the programs of `task_indices`.

        Their inlined forms count too, so that a mutation inside a library entry does not cost too much.
        """
        rewritten, inlined = (
            [term for index in task_indices if (term := terms[index])]
            for terms in (self.rewritten_programs, self.programs)
        )
        rewritten_counts = self.grammar.count_productions(rewritten)
        primitive_counts = self.grammar.count_productions(inlined)
        return (1 - PRIMITIVE_COUNT_WEIGHT) * rewritten_counts + PRIMITIVE_COUNT_WEIGHT * primitive_counts

    @cached_property
    def reusable_programs(self) -> list[Term]:
        """The most frequent solutions, rewritten with the library."""
        terms = Counter(term for term in self.rewritten_programs if term and "reuse" in self.components)
        symbol_ids = self.grammar.symbol_ids.keys()
        return [
            term
            for term, _ in terms.most_common(MAX_REUSED_PROGRAMS)
            if symbol_ids >= set(flatten_term(term))
        ]

    @cached_property
    def templates(self) -> ProgramTemplates:
        symbol_ids = self.grammar.symbol_ids.keys()
        occurrences = [
            (term, self.vocabulary.encode_words(words), rank == 0)
            for programs, words in zip(self.solutions, self.sentences, strict=True)
            for rank, term in enumerate(
                map(self.library.rewrite_term, programs if "reuse" in self.components else ())
            )
            if symbol_ids >= set(flatten_term(term))
        ]
        return ProgramTemplates.from_programs(self.grammar, occurrences, len(self.vocabulary.frequencies))

    @cached_property
    def entry_names(self) -> dict[Symbol, str]:
        """A name for each library entry: its aligned words, ordered by median position in a description."""
        word_positions: dict[str, list[float]] = {}
        for sentence in self.sentences:
            for index, word in enumerate(sentence):
                word_positions.setdefault(word, []).append(index)
        used_names = {"input", *(symbol.name for symbol in self.domain.symbols), *kwlist, *"abcxyz"}
        names = {}
        for entry in self.library.bodies:
            words = [
                self.vocabulary.words[index]
                for index in self.alignment_model.find_top_words(self.grammar.symbol_ids[entry], 3)
            ]
            words = sorted(
                (word for word in words if f"_{word}".isidentifier()),
                key=lambda word: np.median(word_positions[word]),
            )
            stem = "_".join(words) or "entry"
            stem = stem if stem.isidentifier() else f"_{stem}"
            candidates = chain([stem], (f"{stem}_{suffix}" for suffix in count(2)))
            names[entry] = next(name for name in candidates if name not in used_names)
            used_names.add(names[entry])
        return names

    def extend_grammar(self, programs: Sequence[Term]) -> Grammar:
        """Return the grammar with the constants of `programs` added."""
        new_literals = deduplicate(
            symbol
            for term in programs
            for symbol in flatten_term(term)
            if symbol not in self.grammar.symbol_ids
        )
        return (
            Grammar(self.domain, self.library, [*self.grammar.literals, *new_literals])
            if new_literals
            else self.grammar
        )

    def encode_description(self, task: Task) -> list[int]:
        """Return the word ids of the task's description, or none if `language` is disabled."""
        return self.vocabulary.encode_words(task.words if "language" in self.components else ())

    def build_task_prior(self, task: Task, grammar: Grammar, task_index: int | None = None) -> TaskPrior:
        """Condition the prior on `task`. `grammar` is `self.grammar` or a result of `extend_grammar`.

        For a training task, `task_index` excludes its own program from the counts (leave-one-out).
        """
        new_symbol_count = len(grammar.symbols) - len(self.grammar.symbols)
        counts = (
            self.production_counts
            if task_index is None
            else np.maximum(self.production_counts - self._count_productions([task_index]), 0)
        )
        probabilities = grammar.estimate_probabilities(np.pad(counts, [(0, 0), (0, new_symbol_count)]))
        words = self.encode_description(task)
        if "exclusivity" not in self.components:
            words = [word for word in words if self.alignment_model.counts[:, word].any()]
        lifts = self._search_alignment_model.compute_lifts(
            words, () if task_index is None else self._encoded_programs[task_index]
        )
        lifts = np.ascontiguousarray(np.pad(lifts, [(0, new_symbol_count), (0, 0)], constant_values=1))
        boosts = MIN_WORD_BOOST + lifts.mean(axis=1) if words else np.ones(len(lifts))
        if self.recognition:
            logit_offsets = self.recognition.predict_logit_offsets(task, words)
            probabilities = _reweight_probabilities(
                probabilities, np.exp(np.pad(logit_offsets, [(0, 0), (0, new_symbol_count)]))
            )
        if quoted_ids := [
            grammar.symbol_ids[symbol]
            for symbol in grammar.literals
            if words and _is_quoted(symbol, task.text)
        ]:
            probabilities[:, quoted_ids] = np.maximum(
                probabilities[:, quoted_ids], QUOTED_LITERAL_PROBABILITY * grammar.type_mask[:, quoted_ids]
            )
        probabilities = _reweight_probabilities(probabilities, boosts)
        base_probabilities = _reweight_probabilities(grammar.type_mask * grammar.base_probabilities, boosts)
        guided = (
            1 - EXPLORATION_RATE
        ) * probabilities + EXPLORATION_RATE * base_probabilities * grammar.proposal_weights
        proposal_cdfs = np.vstack(
            [
                np.cumsum([guided, base_probabilities * grammar.proposal_weights], axis=2),
                grammar.uniform_proposals,
            ]
        )
        costs = -np.log(probabilities, where=probabilities > 0, out=np.full(probabilities.shape, -np.inf))
        resample_probabilities = grammar.is_constant * np.clip(0.4 / boosts, 0.25, 0.95)
        return TaskPrior(
            costs + HIDDEN_SYMBOL_COST * grammar.hidden_sizes,
            (1 - UNALIGNED_WORD_WEIGHT) / self._mean_program_size * lifts,
            LANGUAGE_WEIGHT,
            proposal_cdfs,
            resample_probabilities,
        )


def _is_quoted(constant: Symbol, text: str) -> bool:
    value = constant.value
    is_substring = isinstance(value, str) and len(value) > 1 and value in text
    return is_substring and re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text) is not None


def _reweight_probabilities(probabilities: Float64Array, factors: Float64Array) -> Float64Array:
    """Multiply the [slot, symbol] `probabilities` by `factors`, preserving each slot's sum."""
    weighted = probabilities * factors
    return np.asarray(
        weighted * (probabilities.sum(axis=1) / np.maximum(weighted.sum(axis=1), 1e-300))[:, None]
    )
