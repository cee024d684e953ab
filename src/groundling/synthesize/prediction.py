"""Predicting an output from a task's programs, with its confidence and the alternative outputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from groundling.synthesize.programs.interpreter import FAILED, Interpreter, is_same_output
from groundling.synthesize.programs.terms import Term
from groundling.synthesize.search.solver import Solution
from groundling.synthesize.tasks import Task

MIN_AGREEMENT = 0.9  # a prediction with less posterior probability is ambiguous
MIN_ALTERNATIVE_PROBABILITY = 0.02  # an alternative output with less is not listed
MIN_RELATIVE_WEIGHT = 0.003  # a program with less, relative to the most probable one, is dropped


class OutputPrediction(NamedTuple):
    value: Any  # None if the most probable program fails, or there is no program
    confidence: float
    is_ambiguous: bool
    alternatives: list[Any]


class ProgramPosterior:
    """The programs that satisfy a task's examples, with probabilities proportional to exp(-cost)."""

    def __init__(self, task: Task, solutions: Sequence[Solution]) -> None:
        self.task, self.solutions = task, solutions
        weights = [math.exp(solutions[0].cost - cost) for _, cost in solutions]
        weights = [weight for weight in weights if weight >= MIN_RELATIVE_WEIGHT]
        self.programs: list[Term] = [program for program, _ in solutions[: len(weights)]]
        self.probabilities = [weight / sum(weights) for weight in weights]
        # 1 - reliability estimates the probability that the search did not find the intended program.
        margin = task.output_information - solutions[0].cost if solutions else -math.inf
        has_input = any(input_value is not None for input_value, _ in task.examples)
        self.reliability = (1 + math.tanh(margin / 8)) / 2 * (1 - 0.3 * has_input / len(task.examples) ** 1.5)

    def predict_output(self, interpreter: Interpreter, input_value: Any) -> OutputPrediction:
        """Return the output of the most probable program on `input_value`, which is JSON."""
        distribution: list[list[Any]] = []
        outputs = interpreter.run_programs(self.programs, interpreter.domain.read_input(input_value))
        for output, probability in zip(outputs, self.probabilities, strict=True):
            if entry := next((entry for entry in distribution if is_same_output(output, entry[0])), None):
                entry[1] += probability
            else:
                distribution.append([output, probability])
        (best_output, probability), *other_entries = distribution or [[FAILED, 0.0]]
        other_entries.sort(key=lambda entry: -entry[1])
        alternatives = [
            output
            for output, weight in other_entries
            if output is not FAILED and weight >= MIN_ALTERNATIVE_PROBABILITY
        ]
        if best_output is FAILED:
            return OutputPrediction(None, 0.0, True, alternatives)
        return OutputPrediction(
            best_output,
            round(probability * self.reliability, 4),
            probability < MIN_AGREEMENT,
            alternatives if probability < MIN_AGREEMENT else [],
        )
