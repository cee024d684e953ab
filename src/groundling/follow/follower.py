"""The Follower, which grounds commands in any language in rules or codes learned from transitions."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, ClassVar, Self

from groundling.core.cross_validation import format_title, partition, split_folds
from groundling.core.job import Job, interleave_groups
from groundling.core.model_store import SavedModel
from groundling.data.corrections import record_prediction
from groundling.data.reading import Data, ensure_reiterable
from groundling.data.schema import Row
from groundling.errors import InputError, create_unknown_name_error
from groundling.follow import reporting
from groundling.follow.examples import (
    Prediction,
    TransitionExample,
    UnsupportedStateError,
    is_incremental,
    iter_located_transitions,
    iter_queries,
    iter_transitions,
)
from groundling.follow.method_selector import MethodSelector
from groundling.follow.migration import migrate_state
from groundling.follow.neural.config import OPTIONAL_COMPONENTS, NeuralConfig
from groundling.follow.reporting import EvaluationResult
from groundling.follow.reservoir import TransitionReservoir
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map, resolve_worker_count
from groundling.runtime.progress import Deadline, track_progress

if TYPE_CHECKING:
    from groundling.follow.neural.learner import NeuralLearner

MAX_COMMANDS = 500_000  # every command is learned online and stored
NEURAL_RESERVOIR_FACTOR = 20  # relative to the reservoir capacity of the `rules` method
PREDICTION_BATCH_SIZE = 20_000  # rows buffered by `fill`
MIN_PARALLEL_QUERIES = 3_000  # fewer queries take less time than starting a worker process


@dataclass(kw_only=True, eq=False)
class Follower(Job):
    """Predicts the state that results from a command, given rows of `before`, `text`, `after` and `speaker`.

    Only `before` is required. Rows without `text` are unlabeled transitions (experience). Following Gaddy
    and Klein, "Pre-Learning Environment Representations for Data-Efficient Neural Instruction Following"
    (2019), the Follower first learns how the environment changes, and then maps words to those changes.

    Args:
        method: `"rules"` learns readable rules. `"neural"` learns discrete codes, as in the paper.
            `"auto"` also trains codes if the rules explain too few transitions, and predicts with the more
            accurate of the two.
        seed: The random seed.
        top: The number of ranked `alternatives` to add to each prediction; 0 omits the column.
        minutes: The time limit of each call that learns, or None for no limit.
        workers: The number of worker processes, or None for one per CPU core.
        width: The hidden size of the neural method's layers, from 8 to 2,048.
        effort: A multiplier of the neural method's training steps, above 0 and at most 1,000.
        without: The components to disable under `method="neural"`: any of `"pre-learning"`, `"discrete"`,
            `"matching"` and `"voting"`.

    Raises:
        InputError: If a setting is out of range.
    """

    name: ClassVar[str] = "follow"
    methods: ClassVar[tuple[str, ...]] = ("auto", "rules", "neural")
    explanations: ClassVar[tuple[str, ...]] = ("rule",)

    method: str = "auto"
    width: int = 200
    effort: float = 1.0
    without: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.without = sorted({self.without} if isinstance(self.without, str) else {*self.without})
        for component in self.without:
            if component not in OPTIONAL_COMPONENTS:
                raise create_unknown_name_error("component", component, OPTIONAL_COMPONENTS)
        if not 8 <= self.width <= 2048:
            raise InputError(f"width must be between 8 and 2,048, got {self.width}")
        if not 0 < self.effort <= 1000:
            raise InputError(f"effort must be above 0 and at most 1,000, got {self.effort}")
        if self.without and self.method != "neural":
            raise InputError(
                f"without (--without) applies only to the neural method, got method {self.method!r}; "
                "set method (--method) to 'neural'"
            )
        super().__post_init__()

    @property
    def _neural_config(self) -> NeuralConfig:
        return NeuralConfig(self.seed, self.width, self.effort, self.without)

    def _create_reservoir(self) -> TransitionReservoir:
        return TransitionReservoir(
            self.seed, capacity_factor=NEURAL_RESERVOIR_FACTOR if self.method == "neural" else 1
        )

    def _reset_state(self) -> None:
        self._reservoir = self._create_reservoir()
        self._selector = MethodSelector.pretrain(self.method, [], self._neural_config, Deadline())

    @contextmanager
    def _locate_state_errors(self, rows: Data) -> Iterator[Data]:
        """Yield `rows`, and add the row's location to any `UnsupportedStateError` raised in the block."""
        rows = ensure_reiterable(rows, "follow") if self.method == "neural" else rows
        try:
            yield rows
        except UnsupportedStateError as error:
            located_pairs = (
                ((json.loads(example.before), json.loads(example.after)), location)
                for example, _, location in iter_located_transitions(rows)
            )
            locations = (location for pair, location in located_pairs if error.pair in (pair, None))
            raise _create_state_error(next(locations, "an earlier row"), error) from None

    def _fit(self, rows: Data) -> None:
        """Fit the rows that are not incremental, and then teach the others in order.

        So `fit(rows + incremental_rows)` gives the same model as `fit(rows).teach(incremental_rows)`.
        """
        deadline = Deadline.from_minutes(self.minutes)
        incremental_examples: list[TransitionExample] = []

        def iter_batch_examples(rows: Data) -> Iterator[TransitionExample]:
            for example, row, _ in iter_located_transitions(rows):
                if is_incremental(row):
                    incremental_examples.append(example)
                else:
                    yield example

        with self._locate_state_errors(rows) as rows:
            self._fit_examples(track_progress(iter_batch_examples(rows), "Reading transitions"), deadline)
            self._teach_examples(incremental_examples, deadline)

    def _fit_examples(self, examples: Iterable[TransitionExample], deadline: Deadline) -> None:
        commands = []
        for example in examples:
            self._reservoir.add_example(example)
            if example.text:
                commands.append(example)
            _check_command_count(len(commands))
        # Interleaving prevents the last speaker from dominating the shared language model.
        commands = interleave_groups(commands, lambda example: example.speaker)
        self._selector = self._train_from_scratch(
            self._reservoir.take_snapshot(), commands, deadline, min_command_count=1
        )

    def teach(self, rows: Data) -> Self:
        """Learn online from more rows. The model does not depend on how the rows are split among calls.

        Args:
            rows: Transitions or a log of states, with or without commands.

        Returns:
            This Follower.

        Raises:
            InputError: If a row is invalid. The model is then unchanged.
        """
        deadline = Deadline.from_minutes(self.minutes)
        with self._locate_state_errors(rows) as rows:
            self._teach_examples(list(iter_transitions(rows)), deadline)
        return self

    def _teach_examples(self, examples: Sequence[TransitionExample], deadline: Deadline) -> None:
        """Learn `examples` online, retraining only at the last point where the reservoir needs a refit."""
        reservoir = deepcopy(self._reservoir)
        selector = self._selector
        commands = []
        last_refit = None
        for example in examples:
            reservoir.add_example(example)
            if example.text:
                commands.append(example)
            _check_command_count(reservoir.command_count)
            if reservoir.needs_refit or (self.method == "neural" and not any(reservoir.counts_at_last_fit)):
                last_refit = reservoir.take_snapshot(), len(commands)
        if last_refit:
            pairs, refit_command_count = last_refit
            previous_commands = selector.examples
            selector = self._train_from_scratch(
                pairs, previous_commands + commands[:refit_command_count], deadline, len(previous_commands)
            )
            del commands[:refit_command_count]
        _learn_commands(selector, commands, deadline)
        self._reservoir, self._selector = reservoir, selector

    def _train_from_scratch(
        self,
        pairs: list[tuple[str, str]],
        commands: list[TransitionExample],
        deadline: Deadline,
        min_command_count: int,
    ) -> MethodSelector:
        selector = MethodSelector.pretrain(self.method, pairs, self._neural_config, deadline)
        _learn_commands(selector, commands, deadline, min_command_count)
        if not deadline.is_expired:
            selector.rule_learner.replay_examples()
        return selector

    @property
    def learned(self) -> int:
        """The number of transitions that have been learned from, with or without commands."""
        return self._reservoir.unlabeled_count + len(self._selector.examples)

    @property
    def chosen(self) -> str:
        """The method that makes the predictions: `"rules"` or `"neural"`."""
        return "neural" if self.method == "neural" else self._selector.selected_method

    def fill(self, rows: Data) -> Iterator[Row]:
        """Predict lazily, as a stream of rows.

        Args:
            rows: Any rows. Those with a command and no outcome receive a prediction.

        Yields:
            Each row, in order, with `after`, `rule`, `confidence` and `filled`, and `alternatives` if
                `top` is set.
        """
        queries = iter_queries(rows)
        for first_query in queries:
            batch = [first_query, *islice(queries, PREDICTION_BATCH_SIZE if first_query[2] else 0)]
            for row, location, example in batch:
                self.check_clash(row, location)
                if (
                    example
                    and self.method == "neural"
                    and (reason := self._neural_learner.get_validation_error(example))
                ):
                    raise _create_state_error(location, reason)
            predictions = iter(
                self._predict_examples([example for _, _, example in batch if example], max(self.top, 1))
            )
            for row, _, example in batch:
                yield record_prediction(
                    row, self._build_output_row(row, next(predictions) if example else []), self.name
                )

    def _build_output_row(self, row: Row, predictions: list[Prediction]) -> Row:
        row = dict(row)
        if row.get("filled") is True:  # clear the previous prediction
            row |= dict.fromkeys(row.keys() & {"after", "alternatives"})
        if predictions:
            row |= predictions[0]._asdict()
        else:
            row |= {"rule": None, "confidence": None}
        if self.top:
            row["alternatives"] = [prediction._asdict() for prediction in predictions] or None
        return row | {"filled": bool(predictions)}

    def _predict_examples(self, examples: list[TransitionExample], top: int) -> list[list[Prediction]]:
        predict_chunk = partial(_predict_batch, self._selector, top)
        if len(examples) < MIN_PARALLEL_QUERIES:
            return predict_chunk(examples)
        chunk_size = -(-len(examples) // resolve_worker_count(self.workers))
        chunks = {
            f"commands from {start + 1}": examples[start : start + chunk_size]
            for start in range(0, len(examples), chunk_size)
        }
        return list(chain.from_iterable(parallel_map(predict_chunk, chunks, self.workers, "Following")))

    def evaluate(self, rows: Data) -> Report:
        """Score the predictions on test rows, without learning from them.

        Args:
            rows: Test rows. Those with both a command and its outcome are scored.

        Returns:
            A report of accuracy with its 95% interval, calibration error, and a memorization baseline.

        Raises:
            InputError: If no row has both a command and its outcome.
        """
        with self._locate_state_errors(rows) as rows:
            test_examples = [example for example in iter_transitions(rows) if example.text]
            self._selector.validate_examples(test_examples)
        if not test_examples:
            raise InputError(
                "no test row has both a command and its outcome; provide rows with `text` and `after`"
            )
        return reporting.build_evaluation_report(
            self._selector, self._evaluate_examples(test_examples), "Follower: test"
        )

    def _evaluate_examples(self, test_examples: list[TransitionExample]) -> list[EvaluationResult]:
        predictions = self._predict_examples([example._replace(after="") for example in test_examples], 1)
        return reporting.evaluate_predictions(
            self._selector, test_examples, [best for best, *_ in predictions]
        )

    def cross_validate(self, rows: Data, folds: int) -> Report:
        """Score new Followers with these settings by k-fold cross-validation over the commands.

        Args:
            rows: Transitions. Those without a command are in the training set of every fold.
            folds: The number of folds, from 2 to the number of commands.

        Returns:
            The report of `evaluate`, pooled over the folds.
        """
        with self._locate_state_errors(rows) as rows:
            return self._cross_validate(rows, folds)

    def _cross_validate(self, rows: Data, folds: int) -> Report:
        reservoir = self._create_reservoir()
        commands = []
        for example in iter_transitions(rows):
            if example.text:
                commands.append(example)
            else:
                reservoir.add_example(example)
        unlabeled = [TransitionExample(before, "", after, "") for before, after in reservoir.take_snapshot()]
        tasks = {}
        for fold, is_test in enumerate(split_folds(len(commands), folds, self.seed, "answered commands"), 1):
            train_commands, test_commands = partition(commands, is_test)
            tasks[f"fold {fold}"] = (unlabeled + train_commands, test_commands)
        settings = self.settings | {"workers": 1, "minutes": self.minutes and self.minutes / folds}
        fold_results = parallel_map(partial(_run_fold, settings), tasks, self.workers, "Folds")
        return reporting.build_evaluation_report(
            self._selector, [*chain(*fold_results)], format_title(self, folds)
        )

    def report(self, rows: Data = ()) -> Report:
        """Describe the learned rules or codes, the vocabulary, and the online accuracy.

        Args:
            rows: Optional queries. The report displays the predictions for the first 24.

        Returns:
            The report.
        """
        queries = list(
            islice(
                (example for _, _, example in iter_queries(rows) if example), reporting.MAX_REPORTED_COMMANDS
            )
        )
        return reporting.build_model_report(
            self._selector, queries, [best for best, *_ in self._predict_examples(queries, 1)]
        )

    @property
    def speakers(self) -> list[str]:
        """The sorted names of the speakers. Rows without a `speaker` belong to the speaker `""`."""
        return sorted({example.speaker for example in self._selector.examples})

    def vocabulary(self, speaker: str | None = None) -> dict[str, dict[str, float]]:
        """Return the lexicon that the `rules` method has learned.

        Args:
            speaker: One of `speakers`, or None to average over the speakers who use each word.

        Returns:
            For each word, the probability of each meaning that it may have, in descending order.

        Raises:
            InputError: If `speaker` is unknown.
        """
        if speaker is not None and speaker not in self.speakers:
            raise create_unknown_name_error("speaker", speaker, self.speakers)
        return reporting.build_vocabulary(self._selector.rule_learner, speaker)

    @property
    def _neural_learner(self) -> NeuralLearner:
        if not self._selector.neural_learner:
            raise InputError("Follower has no learned codes; fit it on transitions with method='neural'")
        return self._selector.neural_learner

    def encode(self, rows: Data) -> list[list[int]]:
        """Encode transitions as the neural method's discrete codes.

        Args:
            rows: Transitions with outcomes.

        Returns:
            One code per transition: a list with an integer value for each code variable.

        Raises:
            InputError: If no discrete codes have been learned, or a state is unsupported.
        """
        with self._locate_state_errors(rows) as rows:
            return [self._neural_learner.encode_example(example) for example in iter_transitions(rows)]

    def decode(self, before: Any, code: Sequence[int]) -> Any:
        """Apply a neural code to a state.

        Args:
            before: The initial state, as a JSON value.
            code: A code, as returned by `encode`.

        Returns:
            The predicted next state, or None if the decoder's output is not valid JSON.

        Raises:
            InputError: If no codes have been learned, or `before` or `code` is invalid.
        """
        return self._neural_learner.apply_code(before, code)

    def _get_state(self) -> dict[str, Any]:
        return {"sample": self._reservoir, "learners": self._selector}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._reservoir, self._selector = state["sample"], state["learners"]

    def _migrate_state(self, model: SavedModel) -> dict[str, Any]:
        return migrate_state(model, self._neural_config)


def _check_command_count(command_count: int) -> None:
    if command_count > MAX_COMMANDS:
        raise InputError(
            f"there are over {MAX_COMMANDS:,} answered commands; provide a sample of each speaker's commands"
        )


def _create_state_error(location: object, reason: object) -> InputError:
    return InputError(f"{location}: a state {reason}; correct the state, or set method (--method) to 'rules'")


def _learn_commands(
    selector: MethodSelector,
    commands: Sequence[TransitionExample],
    deadline: Deadline,
    min_command_count: int = 0,
) -> None:
    """Learn `commands` in order until `deadline`, but at least `min_command_count` of them."""
    selector.validate_examples(commands)
    for example in deadline.iter_until_expired(track_progress(commands, "Learning words"), min_command_count):
        selector.learn_example(example)


def _predict_batch(
    selector: MethodSelector, top: int, examples: list[TransitionExample]
) -> list[list[Prediction]]:
    return selector.predict_batch(track_progress(examples, "Following"), top)


def _run_fold(
    settings: dict[str, Any], fold: tuple[list[TransitionExample], list[TransitionExample]]
) -> list[EvaluationResult]:
    follower = Follower(**settings)
    follower._fit_examples(fold[0], Deadline.from_minutes(follower.minutes))
    return follower._evaluate_examples(fold[1])
