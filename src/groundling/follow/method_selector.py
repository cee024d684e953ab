"""Selection between the `rules` and `neural` methods: which are trained, and which one predicts."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

from groundling.data.serialization import register_lazy_tags, serializable
from groundling.errors import is_torch_installed, require_torch
from groundling.follow.examples import Prediction, TransitionExample, UnsupportedStateError
from groundling.follow.grounding.rule_learner import RuleLearner
from groundling.follow.neural.config import NeuralConfig
from groundling.follow.scoring.transition_model import fit_transition_model
from groundling.follow.state.values import has_real_numbers, to_symbol
from groundling.runtime.progress import Deadline

if TYPE_CHECKING:
    from groundling.follow.neural.learner import NeuralLearner

MIN_CHANGES_FOR_NEURAL = 200  # with fewer changes, a network cannot outperform rules on symbolic states
MIN_COMMANDS_TO_COMPARE = 16


register_lazy_tags("follow.neural", "groundling.follow.neural.learner")


@serializable(
    "follow.method_selector",
    {"rule_learner": "rules", "neural_learner": "codes", "rule_was_correct": "by_rules"},
)
@dataclass
class MethodSelector:
    rule_learner: RuleLearner  # untrained if the method is "neural"
    neural_learner: NeuralLearner | None = None
    # The rules' online results on the commands of `neural_learner`, scored with its tolerance.
    rule_was_correct: list[bool] = field(default_factory=list)

    @staticmethod
    def pretrain(
        method: str, json_pairs: Sequence[tuple[str, str]], config: NeuralConfig, deadline: Deadline
    ) -> MethodSelector:
        pairs = [(json.loads(before), json.loads(after)) for before, after in json_pairs]
        rule_pairs = [] if method == "neural" else pairs
        selector = MethodSelector(
            RuleLearner(fit_transition_model(rule_pairs, deadline.take_fraction(0.5)), config.seed)
        )
        coverage = selector.rule_learner.transition_model.coverage
        should_try_neural = coverage.has_low_coverage and (
            coverage.change_count >= MIN_CHANGES_FOR_NEURAL
            or has_real_numbers([*map(list, coverage.unexplained_examples)])
        )
        if pairs and (
            method == "neural" or (method == "auto" and should_try_neural and is_torch_installed())
        ):
            require_torch()
            from groundling.follow.neural.learner import pretrain_neural_learner

            try:
                selector.neural_learner = pretrain_neural_learner(
                    pairs, config, deadline.take_fraction(0.5), is_strict=method == "neural"
                )
            except UnsupportedStateError:
                if method == "neural":
                    raise
        return selector

    @property
    def uses_rules(self) -> bool:
        return bool(self.rule_learner.transition_model.coverage.sample_count) or not self.neural_learner

    @property
    def examples(self) -> list[TransitionExample]:
        if self.neural_learner and not self.uses_rules:
            return self.neural_learner.examples
        return self.rule_learner.examples

    def _compare_methods(self) -> tuple[float, float, str]:
        """Return the held-out score of the rules, that of the codes, and the name of the metric."""
        assert self.neural_learner
        if len(self.rule_was_correct) < MIN_COMMANDS_TO_COMPARE:
            return (
                self.rule_learner.transition_model.coverage.explained_fraction,
                self.neural_learner.stats.explained_fraction,
                "transitions explained",
            )
        rule_accuracy, neural_accuracy = (
            fmean(history[len(history) // 2 :])
            for history in (self.rule_was_correct, self.neural_learner.stats.correct_history)
        )
        return rule_accuracy, neural_accuracy, "commands followed"

    @property
    def selected_method(self) -> str:
        if not self.neural_learner or not self.uses_rules:
            return "neural" if self.neural_learner else "rules"
        rule_score, neural_score, _ = self._compare_methods()
        return "neural" if neural_score > rule_score else "rules"

    def iter_selection_notes(self) -> Iterator[str]:
        if self.neural_learner and self.uses_rules:
            rule_score, neural_score, metric_name = self._compare_methods()
            selected = "codes" if neural_score > rule_score else "rules"
            yield (
                f"Rules explain too few transitions, so neural codes were tried too. Held-out {metric_name}: "
                f"{rule_score:.0%} by rules, {neural_score:.0%} by codes. The {selected} answer."
            )

    def _get_neural_learner(self, example: TransitionExample) -> NeuralLearner | None:
        """Return `neural_learner`, or None if `example` must fall back to the rules."""
        if self.neural_learner and self.uses_rules and self.neural_learner.get_validation_error(example):
            return None
        return self.neural_learner

    def validate_examples(self, examples: Sequence[TransitionExample]) -> None:
        """Raise `UnsupportedStateError` for an example that no trained method supports."""
        if self.neural_learner and not self.uses_rules:
            for example in examples:
                self.neural_learner.validate_example(example)

    def learn_example(self, example: TransitionExample) -> None:
        if neural_learner := self._get_neural_learner(example):
            neural_learner.learn_example(example)
            if self.uses_rules:
                [prediction] = self.rule_learner.predict_outcomes(example._replace(after=""))
                self.rule_was_correct.append(neural_learner.is_correct(example, prediction.after))
        if self.uses_rules:
            self.rule_learner.learn_example(example)

    def predict_batch(self, examples: Iterator[TransitionExample], top: int) -> list[list[Prediction]]:
        prefers_neural = self.selected_method == "neural"
        predictions = []
        for example in examples:
            neural_learner = self._get_neural_learner(example) if prefers_neural else None
            predictions.append((neural_learner or self.rule_learner).predict_outcomes(example, top))
        return predictions

    def is_correct(self, example: TransitionExample, predicted: Any) -> bool:
        if self.neural_learner:
            return self.neural_learner.is_correct(example, predicted)
        return to_symbol(predicted) == to_symbol(json.loads(example.after))
