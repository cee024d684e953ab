"""The Rescorer, which combines a classifier's scores with a prior."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, Self

import numpy as np

from groundling.core.cross_validation import format_title, split_folds
from groundling.core.job import Job
from groundling.core.metrics import softmax
from groundling.core.model_store import SavedModel
from groundling.data.array_types import Float32Array
from groundling.data.prior_table import (
    ProbabilityTable,
    build_prior_rows,
    build_probability_table,
    find_exclusions,
    load_prior_rows,
    smooth_probabilities,
)
from groundling.data.reading import Data, to_rows
from groundling.data.rows import Rows
from groundling.data.schema import Row
from groundling.errors import InputError, create_unknown_name_error
from groundling.nn.model_names import restore_saved_name
from groundling.reporting.report import Report
from groundling.rescore import bayes, reporting, score_types
from groundling.rescore.bayes import ContextPrior, FusionWeights, ScoreBatch
from groundling.rescore.lm.completion_client import is_server_url
from groundling.rescore.lm.prior import (
    DEFAULT_MODEL,
    PRIOR_PROMPTS,
    PriorEstimator,
    check_prompt,
    compute_label_bias,
)
from groundling.rescore.migration import migrate_state
from groundling.rescore.output import build_output_source
from groundling.rescore.score_table import ScoreTable, read_score_table
from groundling.rescore.training_sample import TrainingSample, deduplicate_names
from groundling.runtime.thread_pools import limit_blas_threads

LAMPP_WEIGHTS = FusionWeights(1 / 9, 1.0, 1.0)
# A saved model never stores a URL, so that loading one sends no request.
SERVER_PLACEHOLDER = "a server"
NEUTRAL_CONTEXT = "anywhere"  # the reference for the label bias if there is only one context


def _add_neutral_context(contexts: list[str]) -> list[str]:
    return [*contexts, NEUTRAL_CONTEXT] if len(contexts) == 1 else contexts


@dataclass(kw_only=True, eq=False)
class Rescorer(Job):
    """Combines a classifier's `scores` with a prior on labels given a `context`, by Bayes' rule.

    It follows Li, Chen, Sharma and Andreas, "LaMPP" (2023), but the prior's weight is fitted, and may be
    zero. A row has `scores`, and optionally a `context`, a `group` and a true `label`.

    Args:
        method: `bayes` fits the weights. `counts` also does, but queries no language model. `lampp` uses
            the paper's fixed weights.
        lm: The language model that gives the prior: a Hugging Face id, a directory, or the URL of an
            OpenAI-compatible server.
        prompts: Prompt templates that contain `{context}` and `{label}` and end with one of them.
        prior: Rows, or a file, of `context`, `label` and `probability`, which replace the language model.
            A probability of 0 excludes a label in that context.
        lookalikes: A table with the same columns, in which `context` is an observed label and `label` is
            one that it may be confused with.
        contexts: Possible contexts of a group, besides those in the rows and in `prior`.
        scores: A column name pattern such as `p_*`, if each label has its own score column.
        logits: Whether the scores are logits or log-probabilities.
        score_type: `exclusive`, `independent` or `relative`. `auto` detects it in the first training rows.
        seed: The random seed.
        top: The number of ranked `alternatives` in each prediction, or 0 for none.
        minutes: A setting of every job, which the Rescorer does not use.
        workers: A setting of every job, which the Rescorer does not use.
    """

    name: ClassVar[str] = "rescore"
    methods: ClassVar[tuple[str, ...]] = ("bayes", "counts", "lampp")
    explanations: ClassVar[tuple[str, ...]] = ("posterior",)
    adjustable: ClassVar[tuple[str, ...]] = ("scores", "logits", "score_type", "lm")

    method: str = "bayes"
    lm: str = DEFAULT_MODEL
    prompts: Sequence[str] = PRIOR_PROMPTS
    prior: Any = None
    lookalikes: Any = None
    contexts: Sequence[str] = ()
    scores: str | None = None
    logits: bool = False
    score_type: str = "auto"

    def __post_init__(self) -> None:
        self.prompts, self.contexts = (
            [value] if isinstance(value, str) else [*value] for value in (self.prompts, self.contexts)
        )
        if self.scores and self.scores.count("*") != 1:
            raise InputError(f"scores must be a pattern with one *, such as 'p_*', got {self.scores!r}")
        if not self.prompts:
            raise InputError("prompts is empty; give at least one prompt, or omit the setting")
        if self.score_type not in score_types.SCORE_TYPES:
            raise create_unknown_name_error("score_type", self.score_type, score_types.SCORE_TYPES)
        for prompt in self.prompts:
            check_prompt(prompt)
        PriorEstimator(self.lm)  # validates a server's URL
        self.prior, self.lookalikes = (
            None if table is None else load_prior_rows(table) for table in (self.prior, self.lookalikes)
        )
        super().__post_init__()

    @property
    def saved_settings(self) -> dict[str, Any]:
        return super().saved_settings | ({"lm": SERVER_PLACEHOLDER} if is_server_url(self.lm) else {})

    def _reset_state(self) -> None:
        self._training_sample = TrainingSample.create_empty()
        self._fusion_weights = FusionWeights()
        self._fitted_score_type = score_types.get_default_score_type(self.logits)
        self._fitted_on_logits = self.logits
        self._revision: str | None = None
        # The model that `_revision` and `_label_bias` belong to, since `lm` may change.
        self._prior_lm = self.lm
        self._contexts: list[str] = []
        self._prior_table = np.zeros((0, 0))
        self._label_bias = np.zeros(0)

    @property
    def resolved_score_type(self) -> str:
        """The `score_type` in use: as it was set, or else as it was detected in the first training rows."""
        if self.score_type != "auto":
            return self.score_type
        if self.logits == self._fitted_on_logits or self._fitted_score_type == "independent":
            return self._fitted_score_type
        return score_types.get_default_score_type(self.logits)

    @property
    def _is_independent(self) -> bool:
        return self.resolved_score_type == "independent"

    def _read_tables_and_type(self, rows: Data, should_detect: bool = False) -> tuple[list[ScoreTable], str]:
        """Return the tables of `rows`, converted to log-probabilities, and the score type that was used."""
        score_tables = [
            read_score_table(source, self.scores, self.logits) for source in to_rows(rows, self.name).sources
        ]
        score_type = (
            score_types.detect_score_type(score_tables, self.logits)
            if should_detect
            else self.resolved_score_type
        )
        for score_table in score_tables:
            score_types.convert_scores(score_table.scores, score_type, self.logits)
        return score_tables, score_type

    def _read_score_tables(self, rows: Data) -> list[ScoreTable]:
        return self._read_tables_and_type(rows)[0]

    @property
    def _uses_lm(self) -> bool:
        return self.prior is None and self.method != "counts"

    def _compute_affinities(
        self, contexts: list[str], labels: list[str]
    ) -> tuple[ProbabilityTable, str | None]:
        """Return the (contexts, labels) affinities, and the revision of the model that computed them."""
        if self.lm == SERVER_PLACEHOLDER:
            raise InputError(
                "new contexts require the server, whose URL is not saved; set lm, or pass --lm again"
            )
        estimator = PriorEstimator(self.lm, self._revision if self.lm == self._prior_lm else None)
        return estimator.compute_affinities(contexts, labels, self.prompts), estimator.revision

    def _estimate_new_contexts(self, new_contexts: list[str], labels: list[str]) -> ProbabilityTable:
        """Return the prior's rows for `new_contexts`, without the current model's label bias."""
        if self._revision and self.lm == self._prior_lm:
            return smooth_probabilities(
                softmax(self._compute_affinities(new_contexts, labels)[0] - self._label_bias)
            )
        # A server or a directory may now hold another model, to which the saved bias does not apply.
        reference_contexts = _add_neutral_context(self._contexts)
        affinities, _ = self._compute_affinities(reference_contexts + new_contexts, labels)
        return smooth_probabilities(
            softmax(
                affinities[len(reference_contexts) :]
                - compute_label_bias(affinities[: len(reference_contexts)])
            )
        )

    def _fit(self, rows: Data) -> None:
        self.teach(rows)

    def teach(self, rows: Data) -> Self:
        """Add `rows` to the training sample, and refit the prior and its weight.

        Args:
            rows: Rows with scores. Those with a `label` fit the weights, if there are at least 20.

        Returns:
            This Rescorer.

        Raises:
            InputError: If a row is invalid, or the language model cannot be used.
        """
        sample = self._training_sample
        score_tables, score_type = self._read_tables_and_type(
            rows, self.score_type == "auto" and not sample.total_row_count
        )
        for score_table in score_tables:
            sample = sample.merge_table(score_table, self.seed)
        if not sample.total_row_count:
            return self
        contexts = deduplicate_names(
            [*sample.contexts, *self.contexts, *(row["context"] for row in self.prior or ())]
        )
        table = self._prior_table
        bias = self._label_bias
        if not (self._uses_lm and contexts):
            table = build_probability_table(self.prior or [], contexts, sample.labels)
        elif (contexts, sample.labels) != (self._contexts, self._training_sample.labels):
            query_contexts = _add_neutral_context(contexts)
            affinities, self._revision = self._compute_affinities(query_contexts, sample.labels)
            self._prior_lm = self.lm
            bias = compute_label_bias(affinities)
            table = smooth_probabilities(softmax(affinities - bias))[: len(contexts)]
        with limit_blas_threads():
            prior = self._build_prior(table / bayes.compute_marginal(table), contexts, sample.labels)
            fusion_weights = self._fit_fusion_weights(sample.batch, table, prior, score_type == "independent")
        self._fitted_score_type = score_type
        self._fitted_on_logits = self.logits
        self._training_sample = sample
        self._contexts = contexts
        self._prior_table = table
        self._label_bias = bias
        self._fusion_weights = fusion_weights
        return self

    def _fit_fusion_weights(
        self, batch: ScoreBatch, table: ProbabilityTable, prior: ContextPrior, is_independent: bool
    ) -> FusionWeights:
        if self.method != "lampp":
            return bayes.fit_fusion_weights(batch, table, prior, is_independent)
        if not is_independent:
            return LAMPP_WEIGHTS
        # The published temperature is for a softmax. It would move every sigmoid score towards 0.5.
        lookalike_weight = LAMPP_WEIGHTS.lookalike_weight if self.lookalikes else 0
        total = LAMPP_WEIGHTS.inverse_temperature + lookalike_weight
        return LAMPP_WEIGHTS._replace(
            inverse_temperature=LAMPP_WEIGHTS.inverse_temperature / total,
            lookalike_weight=lookalike_weight / total,
        )

    def _build_prior(self, ratios: ProbabilityTable, contexts: list[str], labels: list[str]) -> ContextPrior:
        lookalikes = build_probability_table(self.lookalikes, labels, labels) if self.lookalikes else None
        return ContextPrior(ratios, find_exclusions(self.prior or [], contexts, labels), lookalikes)

    @property
    def _fitted_prior(self) -> ContextPrior:
        """The prior over the training labels, before label counts update the table."""
        return self._build_prior(
            self._prior_table / bayes.compute_marginal(self._prior_table),
            self._contexts,
            self._training_sample.labels,
        )

    @property
    def learned(self) -> int:
        return self._training_sample.total_row_count

    @property
    def weight(self) -> float:
        """The prior's weight. At 0, the classifier's choices are unchanged unless the table excludes them."""
        return self._fusion_weights.prior_weight

    @property
    def temperature(self) -> float:
        """The fitted temperature, which divides the classifier's logits."""
        return 1 / self._fusion_weights.inverse_temperature

    def _compute_updated_prior(self, batch: ScoreBatch, fusion_weights: FusionWeights) -> ProbabilityTable:
        return bayes.compute_dirichlet_mean(
            self._prior_table,
            bayes.count_labels_by_context(batch, self._prior_table.shape),
            fusion_weights.concentration,
        )

    def table(self) -> list[Row]:
        """Return the prior table, before label counts update it.

        Returns:
            Rows of `context`, `label` and `probability`, which can be edited and passed as `prior`.
        """
        contexts = self._contexts
        labels = self._training_sample.labels
        table = np.where(find_exclusions(self.prior or [], contexts, labels), 0, self._prior_table)
        return sorted(build_prior_rows(contexts, labels, table), key=itemgetter("context", "label"))

    def _compute_posteriors(self, score_table: ScoreTable) -> Float32Array:
        if not score_table.labels:
            return np.exp(score_table.scores)
        labels = self._training_sample.labels
        contexts = self._contexts
        if labels:
            table = self._compute_updated_prior(self._training_sample.batch, self._fusion_weights)
            ratios = table / bayes.compute_marginal(table)
        else:  # not fitted, so only the exclusions apply
            contexts = deduplicate_names([row["context"] for row in self.prior or ()])
            ratios = np.ones((len(contexts), 0))
        if (
            self._uses_lm
            and self.weight
            and contexts
            and (
                new_contexts := deduplicate_names(contexts + score_table.contexts.categories)[len(contexts) :]
            )
        ):
            new_rows = self._estimate_new_contexts(new_contexts, labels)
            contexts = contexts + new_contexts
            ratios = np.vstack([ratios, new_rows / bayes.compute_marginal(table)])
        label_indices = {label: index for index, label in enumerate(labels)}
        # A label that was not in training gets the last column, with a ratio of 1.
        columns = [label_indices.get(label, -1) for label in score_table.labels]
        ratios = np.pad(ratios, ((0, 0), (0, 1)), constant_values=1)[:, columns]
        context_indices = score_table.contexts.map_to_indices(contexts)
        groups = np.where(
            (context_indices < 0) & (score_table.contexts.codes >= 0), -1, score_table.groups.codes
        )
        batch = ScoreBatch.create_unlabeled(score_table.scores, context_indices, groups)
        prior = self._build_prior(ratios, contexts, score_table.labels)
        with limit_blas_threads():
            return bayes.compute_posteriors(batch, prior, self._fusion_weights, self._is_independent)

    def rescored(self, rows: Data) -> Rows:
        """Predict as `predict` does, but keep the numbers in columns, which suits millions of rows.

        Args:
            rows: Rows with scores.

        Returns:
            The rows, with `label`, `posterior` and `confidence` filled in where the label was missing.
        """
        score_tables = self._read_score_tables(rows)
        self.check_clashes(Rows(score_table.source for score_table in score_tables))
        return Rows(
            build_output_source(score_table, self._compute_posteriors(score_table), self.top)
            for score_table in score_tables
        )

    def fill(self, rows: Data) -> Iterator[Row]:
        return self.rescored(rows).iterate_uncached()

    def _evaluate_table(self, score_table: ScoreTable) -> reporting.TestResults:
        return reporting.TestResults.from_table(
            score_table, self._compute_posteriors(score_table), self._training_sample, self._is_independent
        )

    def evaluate(self, rows: Data) -> Report:
        """Measure accuracy and log loss, with the classifier's own choice as the baseline.

        Args:
            rows: Rows with scores and a true `label`.

        Returns:
            A report with `accuracy`, `baseline` and their difference, `gain`.

        Raises:
            InputError: If no row has both scores and a label.
        """
        results = [*map(self._evaluate_table, self._read_score_tables(rows))]
        return reporting.build_evaluation_report(results, "Rescorer: test", self.report())

    def cross_validate(self, rows: Data, folds: int) -> Report:
        """Measure accuracy by cross-validation, without changing this Rescorer.

        Args:
            rows: Rows with scores. All rows of a group are in the same fold.
            folds: The number of folds, from 2 to the number of labelled rows or groups.

        Returns:
            A report with the metrics of `evaluate`, pooled over the folds.
        """
        fitted = type(self)(**self.settings).fit(rows)
        sample = fitted._training_sample
        results = []
        batch = sample.batch
        group_ids = bayes.get_group_ids(batch)
        labeled_groups = np.unique(group_ids[batch.targets.any(1)])
        masks = split_folds(len(labeled_groups), folds, self.seed, "labelled rows or groups")
        prior = fitted._fitted_prior
        is_independent = fitted._is_independent
        for is_test in (np.isin(group_ids, labeled_groups[mask]) for mask in masks):
            train_batch = batch.select_rows(~is_test)
            test_batch = batch.select_rows(is_test)
            fusion_weights = self._fit_fusion_weights(train_batch, fitted._prior_table, prior, is_independent)
            table = fitted._compute_updated_prior(train_batch, fusion_weights)
            fold_prior = prior._replace(ratios=table / bayes.compute_marginal(table))
            posteriors = bayes.compute_posteriors(test_batch, fold_prior, fusion_weights, is_independent)
            results.append(
                reporting.TestResults.from_batch(sample.labels, test_batch, posteriors, is_independent)
            )
        return reporting.build_evaluation_report(results, format_title(self, folds), self.report())

    @property
    def notes(self) -> list[str]:
        if not self.learned:
            return []
        batch = self._training_sample.batch
        prior_rows = None if self._uses_lm else self.prior or []
        return [
            *reporting.list_prior_warnings(
                self._training_sample, self._contexts, self._prior_table, self._fusion_weights, prior_rows
            ),
            *reporting.describe_exclusions(batch, bayes.find_excluded(batch, self._fitted_prior)),
            *score_types.describe_score_type(self.resolved_score_type, batch.scores, self.logits),
        ]

    def report(self, rows: Data = ()) -> Report:
        changes = [
            reporting.find_label_changes(
                score_table, self._compute_posteriors(score_table), self._fusion_weights, self._is_independent
            )
            for score_table in self._read_score_tables(rows)
        ]
        table = self._compute_updated_prior(self._training_sample.batch, self._fusion_weights)
        return reporting.build_model_report(
            self._training_sample, self._contexts, table, self._fusion_weights, changes, self.notes
        )

    def _get_state(self) -> dict[str, Any]:
        return {
            "sample": self._training_sample,
            "weights": self._fusion_weights,
            "score_type": self.resolved_score_type,
            "contexts": self._contexts,
            "revision": self._revision if self.lm == self._prior_lm else "",  # "" is unknown
            "table": self._prior_table,
            "bias": self._label_bias,
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        self._training_sample = state["sample"]
        self._fusion_weights = state["weights"]
        self._fitted_score_type = state["score_type"] or self._fitted_score_type
        self._contexts = state["contexts"]
        self._revision = state["revision"]
        self._prior_table = state["table"]
        self._label_bias = state["bias"]
        if is_server_url(self.lm):
            self.lm = SERVER_PLACEHOLDER
        elif self.lm != SERVER_PLACEHOLDER:
            was_loaded = bool(self._label_bias.size) and self._revision != ""
            self.lm = restore_saved_name(self.lm, self._revision, was_loaded)

    def _migrate_state(self, model: SavedModel) -> dict[str, Any]:
        return migrate_state(model)
