"""The learned language of one speaker, or of all speakers pooled."""

from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from groundling.data.array_types import Float64Array
from groundling.data.serialization import serializable
from groundling.follow.examples import TransitionExample
from groundling.follow.grounding.command_history import CommandHistory
from groundling.follow.grounding.rule_scorer import RuleScorer, TrainingConfig, TrainingExample
from groundling.follow.grounding.utterance import Words
from groundling.follow.rules.rule import Rule
from groundling.follow.scoring.candidate_set import FeatureMatrix
from groundling.follow.scoring.features import hash_value

STEM_LENGTH = 4  # in characters


class TrainingUpdate(NamedTuple):
    """Everything that `LanguageModel.apply_update` needs from one example."""

    example: TransitionExample
    training_example: TrainingExample
    correct_by_rule: dict[Rule, bool]  # whether each candidate explains `example`
    correct_rules: list[Rule]  # best first
    values_by_hash: dict[int, str]  # the values that its words may refer to


@serializable(
    "follow.language_model", {"scorer": "listener", "command_history": "phrasebook", "words_by_stem": "stems"}
)
@dataclass
class LanguageModel:
    scorer: RuleScorer = field(default_factory=RuleScorer)
    command_history: CommandHistory = field(default_factory=CommandHistory)
    words_by_stem: dict[str, str] = field(default_factory=dict)  # the first word seen with each prefix

    def score_candidates(self, words: Words, matrix: FeatureMatrix) -> Float64Array:
        """Score the rows of `matrix`.

        An unknown word is replaced by a known word with the same stem, which handles inflections and
        typos.
        """
        lexicon = self.scorer.lexicon
        resolved_words = (
            word
            if word in lexicon or not word.isalpha()
            else self.words_by_stem.get(word[:STEM_LENGTH], word)
            for word in words
        )
        return self.scorer.score_candidates(tuple(resolved_words), matrix)

    def apply_update(self, update: TrainingUpdate, config: TrainingConfig, rng: Random) -> None:
        example, training_example, correct_by_rule, correct_rules, values_by_hash = update
        self.command_history.register_command(training_example.words).record_use(
            example, correct_by_rule, correct_rules
        )
        self.scorer.learn_example(training_example.with_zero_duals(), config, rng)
        lexicon_values = {
            hash_value(value): value
            for word in training_example.words
            for value in self.scorer.lexicon.get(word, ())
        }
        self.scorer.update_lexicon(
            training_example.words, training_example.matrix, lexicon_values | values_by_hash
        )
        for word in training_example.words:
            if len(word) >= STEM_LENGTH:
                self.words_by_stem.setdefault(word[:STEM_LENGTH], word)
