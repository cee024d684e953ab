"""Bayes' rule on a classifier's scores, and the fitting of each term's weight.

    log posterior = inverse_temperature * log scores + prior_weight * lift
                    + lookalike_weight * log (mixture of the scores and their lookalikes)

The lift is log p(y | context) / p(y), because the scores already include each label's base rate. For
independent scores, the same sum gives each label's log-odds. A label that the user's table excludes gets
probability 0.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from groundling.core.metrics import softmax
from groundling.data.array_types import BoolArray, Float32Array, IntArray
from groundling.data.prior_table import ProbabilityTable
from groundling.data.serialization import serializable
from groundling.rescore.score_table import MIN_LOG_SCORE
from groundling.rescore.score_types import compute_remainders, convert_to_logits

MAX_GROUP_WEIGHT = 10  # rows in a group are correlated, so their weights sum to at most this
MIN_LABELED_ROWS = 20
MIN_LIKELIHOOD_GAIN = 2.0
MIN_ALLOWED_BELIEF = 0.01  # minimum probability that a group's context allows a label, relative to uniform
PRIOR_CONCENTRATIONS = (np.inf, 100.0, 20.0, 5.0)  # Dirichlet pseudo-counts per context
BLOCK_SIZE = 8192


@serializable(
    "rescore.fusion_weights",
    {
        "inverse_temperature": "sharpness",
        "prior_weight": "weight",
        "lookalike_weight": "likeness",
        "concentration": "strength",
        "included_weight": "included_weight",
    },
)
class FusionWeights(NamedTuple):
    """The weights of the terms of the log posterior, and the prior table's Dirichlet concentration."""

    inverse_temperature: float = 1.0
    prior_weight: float = 0.0
    lookalike_weight: float = 0.0
    concentration: float = np.inf
    included_weight: float = 0.0  # the prior's weight in the input scores; estimated only without labels


class ContextPrior(NamedTuple):
    ratios: ProbabilityTable  # contexts x labels: p(y | context) / p(y)
    exclusions: BoolArray  # contexts x labels: where the user's table has probability 0
    lookalikes: ProbabilityTable | None


@serializable(
    "rescore.score_batch",
    {
        "scores": "scores",
        "contexts": "contexts",
        "groups": "groups",
        "targets": "targets",
        "is_labeled": "is_labelled",
    },
)
class ScoreBatch(NamedTuple):
    scores: Float32Array  # log-probabilities; -inf where a row does not list a label
    contexts: IntArray  # -1 where unknown
    groups: IntArray  # -1 where none
    targets: BoolArray  # rows x labels: the true labels
    is_labeled: BoolArray  # a labelled row has no target if its list of labels is empty

    @staticmethod
    def create_unlabeled(scores: Float32Array, contexts: IntArray, groups: IntArray) -> ScoreBatch:
        return ScoreBatch(scores, contexts, groups, np.zeros(scores.shape, bool), np.zeros(len(scores), bool))

    def reindex_labels(self, columns: Sequence[int], label_count: int) -> ScoreBatch:
        """Move the labels to `columns` of a batch with `label_count` labels. The others get no score."""
        scores = np.full((len(self.scores), label_count), -np.inf, "f")
        targets = np.zeros(scores.shape, bool)
        scores[:, columns] = self.scores
        targets[:, columns] = self.targets
        return self._replace(scores=scores, targets=targets)

    def select_rows(self, rows: Any) -> ScoreBatch:
        return ScoreBatch(*(column[rows] for column in self))


def compute_marginal(table: ProbabilityTable) -> ProbabilityTable:
    """Return p(y), the mean over the contexts of `table`. For a single context, it is uniform."""
    return table.mean(0) if len(table) > 1 else np.full(table.shape[1], 1 / table.shape[1])


def sum_by_group(group_ids: IntArray, values: Any, group_count: int) -> Any:
    from scipy import sparse

    return (
        sparse.csr_array(
            (np.ones(len(group_ids), "f"), (group_ids, np.arange(len(group_ids)))),
            (group_count, len(group_ids)),
        )
        @ values
    )


def infer_contexts(batch: ScoreBatch, ratios: ProbabilityTable) -> tuple[IntArray, Float32Array]:
    """Infer the context of each row that has a group but no context, from the group's other rows.

    Returns the indices of those rows, and their (rows, contexts) probabilities.
    """
    scores, contexts, groups, *_ = batch
    rows = np.flatnonzero((contexts < 0) & (groups >= 0) & (len(ratios) > 0))
    if not len(rows):
        return rows, np.zeros((0, len(ratios)), "f")
    likelihoods = [
        np.exp(scores[block]) @ ratios.T.astype("f") + compute_remainders(scores[block])[:, None]
        for block in np.array_split(rows, -(-len(rows) // BLOCK_SIZE))
    ]
    log_likelihoods = np.log(np.concatenate(likelihoods).clip(1e-9))
    group_count = int(groups.max()) + 1
    other_row_counts = np.bincount(groups[rows], minlength=group_count)[groups[rows], None] - 1
    context_probabilities = softmax(
        (sum_by_group(groups[rows], log_likelihoods, group_count)[groups[rows]] - log_likelihoods)
        * np.minimum(1, MAX_GROUP_WEIGHT / other_row_counts.clip(1))
    )
    has_group_and_context = (contexts >= 0) & (groups >= 0)
    votes = np.zeros((group_count, len(ratios)), "f")
    np.add.at(votes, (groups[has_group_and_context], contexts[has_group_and_context]), 1)
    has_votes = votes.any(1)[groups[rows]]
    group_votes = votes[groups[rows[has_votes]]]
    context_probabilities[has_votes] = group_votes / group_votes.sum(1, keepdims=True)
    return rows, context_probabilities.astype("f")


def compute_lifts(batch: ScoreBatch, ratios: ProbabilityTable) -> Float32Array:
    """Return the (rows, labels) log of `ratios` in each row's context; 0 without a context or a group."""
    lifts = np.vstack([np.log(ratios), np.zeros(ratios.shape[1])]).astype("f")[batch.contexts]
    rows, context_probabilities = infer_contexts(batch, ratios)
    lifts[rows] = np.log(context_probabilities @ ratios.astype("f"))
    return lifts


def find_excluded(batch: ScoreBatch, prior: ContextPrior) -> BoolArray:
    """Return a (rows, labels) mask of the labels that every possible context of a row excludes."""
    exclusions = prior.exclusions
    if not exclusions.any():
        return np.zeros(batch.scores.shape, bool)
    is_excluded = np.pad(exclusions, ((0, 1), (0, 0)))[batch.contexts]
    rows, context_probabilities = infer_contexts(batch, prior.ratios)
    is_excluded[rows] = context_probabilities @ (~exclusions).astype("f") <= MIN_ALLOWED_BELIEF * (
        ~exclusions
    ).mean(0)
    return is_excluded


def compute_lookalike_logits(
    scores: Float32Array, lookalikes: ProbabilityTable, is_independent: bool
) -> Float32Array:
    """Return the logits after moving half of each score to the labels that it may be confused with."""
    probabilities = np.exp(scores)
    mixture = (probabilities + probabilities @ lookalikes.astype("f")).clip(1e-12, 2) / 2
    return convert_to_logits(np.log(mixture), is_independent)


def _apply_link(logits: Float32Array, is_independent: bool) -> Float32Array:
    logits = logits.clip(-1e30)
    return np.exp(-np.logaddexp(0, -logits)) if is_independent else softmax(logits)


def compute_posteriors(
    batch: ScoreBatch, prior: ContextPrior, fusion_weights: FusionWeights, is_independent: bool
) -> Float32Array:
    """Return (rows, labels) posteriors. A row is all zeros if no allowed label has a score above 0."""
    result = compute_lifts(batch, prior.ratios)
    is_excluded = find_excluded(batch, prior)
    for rows in (slice(start, start + BLOCK_SIZE) for start in range(0, len(result), BLOCK_SIZE)):
        scores = batch.scores[rows]
        weighted_lifts = fusion_weights.prior_weight * result[rows]
        allowed_scores = np.where(is_excluded[rows], -np.inf, scores)
        logits = (
            fusion_weights.inverse_temperature * convert_to_logits(allowed_scores, is_independent)
            + weighted_lifts
        )
        if prior.lookalikes is not None and fusion_weights.lookalike_weight:
            logits += fusion_weights.lookalike_weight * compute_lookalike_logits(
                scores, prior.lookalikes, is_independent
            )
        listed_fractions = (allowed_scores.max(1) > MIN_LOG_SCORE).astype("f")
        if not is_independent and (remainders := compute_remainders(scores)).any():
            listed_totals = np.exp(allowed_scores + weighted_lifts).sum(1)
            listed_fractions *= listed_totals / (listed_totals + remainders).clip(1e-30)
        result[rows] = _apply_link(logits, is_independent) * listed_fractions[:, None]
    return result


def get_group_ids(batch: ScoreBatch) -> IntArray:
    """Return each row's group id. A row without a group gets a unique negative id."""
    return np.where(batch.groups < 0, -1 - np.arange(len(batch.groups)), batch.groups)


def compute_row_weights(batch: ScoreBatch) -> ProbabilityTable:
    """Return each row's weight, at most 1, such that a group's total is at most `MAX_GROUP_WEIGHT`."""
    group_sizes = np.bincount(batch.groups + 1)[batch.groups + 1]
    return np.where(batch.groups < 0, 1, np.minimum(1, MAX_GROUP_WEIGHT / group_sizes))


def count_labels_by_context(batch: ScoreBatch, shape: tuple[int, ...]) -> ProbabilityTable:
    """Return the weighted count of labelled rows, as (contexts, labels)."""
    rows, labels = np.nonzero(batch.targets & (batch.contexts >= 0)[:, None])
    counts = np.zeros(shape)
    np.add.at(counts, (batch.contexts[rows], labels), compute_row_weights(batch)[rows])
    return counts


def compute_dirichlet_mean(
    table: ProbabilityTable, counts: ProbabilityTable, concentration: float
) -> ProbabilityTable:
    """Return the posterior mean given `counts`, under a Dirichlet prior with mean `table`."""
    return (
        table
        if concentration == np.inf
        else (counts + concentration * table) / (counts.sum(1, keepdims=True) + concentration)
    )


def _compute_held_out_lifts(batch: ScoreBatch, table: ProbabilityTable, concentration: float) -> Float32Array:
    """Return each row's lifts from `table`, updated without the counts of that row and its group."""
    contexts = batch.contexts
    counts = count_labels_by_context(batch, table.shape)
    row_weights = compute_row_weights(batch)
    updated_table = compute_dirichlet_mean(table, counts, concentration)
    lifts = compute_lifts(batch, updated_table / compute_marginal(updated_table))
    rows = np.flatnonzero((contexts >= 0) & batch.is_labeled)
    if concentration < np.inf and len(rows):
        unit_keys = get_group_ids(batch)[rows] * len(table) + contexts[rows]
        _, unit_ids = np.unique(unit_keys, return_inverse=True)
        unit_counts = sum_by_group(
            unit_ids, batch.targets[rows] * row_weights[rows, None], unit_ids.max() + 1
        )
        held_out_table = compute_dirichlet_mean(
            table[contexts[rows]], (counts[contexts[rows]] - unit_counts[unit_ids]).clip(0), concentration
        )
        marginals = compute_marginal(updated_table)
        if len(table) > 1:
            marginals = marginals + (held_out_table - updated_table[contexts[rows]]) / len(table)
        lifts[rows] = np.log(held_out_table / marginals)
    return lifts


class _Objective(NamedTuple):
    """The labelled rows to which the weights are fitted."""

    targets: Float32Array
    is_candidate: BoolArray  # false for a label that the row does not list, or that the prior excludes
    row_weights: ProbabilityTable
    is_independent: bool

    def fit_weights(self, features: list[Float32Array]) -> tuple[ProbabilityTable, float]:
        """Return the non-negative maximum-likelihood weights of `features`, and the log-likelihood."""
        from scipy.optimize import minimize

        stacked_features = np.where(self.is_candidate, features, 0)
        initial_weights = np.eye(len(features))[0]

        def compute_loss(weights: ProbabilityTable) -> tuple[float, ProbabilityTable]:
            logits = np.tensordot(weights.astype("f"), stacked_features, 1)
            masked_logits = np.where(self.is_candidate, logits, -1e30)
            probabilities = _apply_link(masked_logits, self.is_independent)
            log_partitions = (
                np.logaddexp(0, masked_logits).sum(1)
                if self.is_independent
                else masked_logits.max(1) - np.log(probabilities.max(1))
            )
            loss = self.row_weights @ (log_partitions - np.vecdot(logits, self.targets))
            gradient = np.vecdot(stacked_features, probabilities - self.targets) @ self.row_weights
            return float(
                loss + (weights - initial_weights) @ (weights - initial_weights) / 2
            ), gradient + weights - initial_weights

        result = minimize(
            compute_loss,
            initial_weights,
            jac=True,
            method="L-BFGS-B",
            bounds=[(0.01, 10)] + [(0, 3)] * (len(initial_weights) - 1),
            options={"ftol": 1e-6},
        )
        return result.x, -float(result.fun)


def _estimate_without_labels(batch: ScoreBatch, prior: ContextPrior, is_independent: bool) -> FusionWeights:
    from groundling.rescore.unlabeled_weight import estimate_included_weight, estimate_missing_weight

    # A row in which every score is low carries little information about the context.
    totals = 1 - compute_remainders(batch.scores)
    rows = np.flatnonzero((batch.scores > MIN_LOG_SCORE).any(1) & (totals > 0))
    if not (len(rows) and len(prior.ratios)):
        return FusionWeights()
    logits = convert_to_logits(batch.scores[rows], is_independent)
    row_lifts = compute_lifts(batch, prior.ratios)[rows]
    row_weights = compute_row_weights(batch)[rows]
    included_weight = estimate_included_weight(logits, row_lifts, row_weights)
    weight = estimate_missing_weight(
        logits, row_lifts, batch.targets[rows], row_weights * totals[rows], included_weight
    )
    return FusionWeights(prior_weight=weight, included_weight=included_weight)


def fit_fusion_weights(
    batch: ScoreBatch, table: ProbabilityTable, prior: ContextPrior, is_independent: bool
) -> FusionWeights:
    """Fit the weights on the labelled rows of `batch`, or estimate them if there are too few.

    A term is used only if it raises the held-out log-likelihood by `MIN_LIKELIHOOD_GAIN`. `prior.ratios`
    must be those of `table`.
    """
    if batch.is_labeled.sum() < MIN_LABELED_ROWS:
        return _estimate_without_labels(batch, prior, is_independent)
    is_candidate = (batch.scores > -np.inf) & ~find_excluded(batch, prior)
    targets = (batch.targets & is_candidate).astype("f")
    rows = np.flatnonzero(batch.is_labeled & (is_independent | targets.any(1)))
    if not is_independent:
        targets /= targets.sum(1, keepdims=True).clip(1)
    objective = _Objective(
        targets[rows], is_candidate[rows], compute_row_weights(batch)[rows], is_independent
    )
    logits = convert_to_logits(batch.scores[rows], is_independent)
    [inverse_temperature], best_log_likelihood = objective.fit_weights([logits])
    best_weights = FusionWeights(float(inverse_temperature))
    features = [logits]
    threshold = best_log_likelihood + MIN_LIKELIHOOD_GAIN
    concentrations: Sequence[float] = ()
    if len(table):
        has_contexts = (batch.contexts[rows] >= 0).any()
        concentrations = PRIOR_CONCENTRATIONS if has_contexts else PRIOR_CONCENTRATIONS[:1]
    for concentration in concentrations:
        candidate_features = [logits, _compute_held_out_lifts(batch, table, concentration)[rows]]
        (inverse_temperature, prior_weight), log_likelihood = objective.fit_weights(candidate_features)
        penalty = 1 if concentration < np.inf else 0  # in nats, for updating the table with counts
        if log_likelihood > threshold + penalty:
            best_weights = FusionWeights(float(inverse_temperature), float(prior_weight), 0, concentration)
            features = candidate_features
            best_log_likelihood = threshold = log_likelihood
    if prior.lookalikes is not None:
        lookalike_logits = compute_lookalike_logits(batch.scores[rows], prior.lookalikes, is_independent)
        weights, log_likelihood = objective.fit_weights([*features, lookalike_logits])
        if log_likelihood > best_log_likelihood + MIN_LIKELIHOOD_GAIN:
            best_weights = FusionWeights(
                float(weights[0]), float(weights[1:-1].sum()), float(weights[-1]), best_weights.concentration
            )
    return best_weights
