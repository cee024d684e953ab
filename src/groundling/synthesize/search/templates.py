"""Solutions grouped into templates. Programs that differ only in their constants share a template."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.synthesize.programs.grammar import MAX_SIZE, Grammar
from groundling.synthesize.programs.terms import Term, deduplicate

MAX_TEMPLATES = 400
MAX_EXEMPLARS = 12
ALTERNATIVE_WEIGHT = 0.85  # scales the relevance of a template that is no task's best solution
COST_WEIGHT = 0.004  # relevance subtracted per nat of cost


@dataclass
class ProgramTemplates:
    programs: IntArray  # packed exemplars
    template_ids: IntArray  # [exemplar]: the index of its template
    # [template, word]: the bag of words of its tasks, scaled to a norm of 1 or ALTERNATIVE_WEIGHT
    word_vectors: Float64Array
    relevance: Float64Array  # [template]: cosine similarity with the current task's description

    @staticmethod
    def from_programs(
        grammar: Grammar, occurrences: Sequence[tuple[Term, Sequence[int], bool]], vocabulary_size: int
    ) -> ProgramTemplates:
        """Group `occurrences`, each a program, its task's word ids and whether it is that task's best."""
        groups: dict[tuple[int, ...], list[tuple[Term, Sequence[int], bool]]] = {}
        for occurrence in occurrences:
            if len(code := grammar.encode_term(occurrence[0])) <= MAX_SIZE:
                skeleton = (
                    *(-1 - code.index(symbol) if grammar.is_constant[symbol] else symbol for symbol in code),
                )
                groups.setdefault(skeleton, []).append(occurrence)
        top_groups = sorted(
            groups.values(), key=lambda group: (-sum(occurrence[2] for occurrence in group), -len(group))
        )[:MAX_TEMPLATES]
        exemplars = [
            deduplicate(occurrence[0] for occurrence in group)[:MAX_EXEMPLARS] for group in top_groups
        ]
        word_vectors = np.zeros((len(top_groups), vocabulary_size))
        for row, group in zip(word_vectors, top_groups, strict=True):
            np.add.at(row, [word for occurrence in group for word in set(occurrence[1])], 1)
            row *= (1 if any(occurrence[2] for occurrence in group) else ALTERNATIVE_WEIGHT) / max(
                np.linalg.norm(row), 1
            )
        template_ids = np.arange(len(top_groups)).repeat([*map(len, exemplars)])
        return ProgramTemplates(
            grammar.pack_terms([term for terms in exemplars for term in terms]),
            template_ids,
            word_vectors,
            np.zeros(len(top_groups)),
        )

    def score_against_words(self, words: Sequence[int]) -> ProgramTemplates:
        """Return a copy whose `relevance` is computed for the description `words`."""
        return replace(
            self,
            relevance=self.word_vectors[:, deduplicate(words)].sum(axis=1) / np.sqrt(max(len(set(words)), 1)),
        )

    def rank_exemplars(self, costs: Float64Array) -> IntArray:
        """Return the cheapest exemplar of each template, most relevant first. `costs` is per exemplar."""
        by_cost = np.argsort(costs, kind="stable")
        best = by_cost[np.unique(self.template_ids[by_cost], return_index=True)[1]]
        return self.programs[best[np.argsort(COST_WEIGHT * costs[best] - self.relevance, kind="stable")]]
