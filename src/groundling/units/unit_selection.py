"""Selection of the units to ablate, by accuracy on validation examples."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Maps sets of ablated units to whether each prediction is correct, with shape (sets, examples).
type AblationEvaluator[Unit] = Callable[[Sequence[Sequence[Unit]]], NDArray[np.bool_]]

CLEAN_LOSS_WEIGHT = 2  # the cost of lost validation accuracy, relative to gained challenge accuracy
MIN_ACCURACY_GAIN = 0.003
MAX_STALLED_ROUNDS = 2
CANDIDATE_POOL_SIZE = 20


class AblationCandidate[Unit](NamedTuple):
    units: list[Unit]
    challenge_accuracy: float
    accuracy_loss: float


def _estimate_accuracy_losses(before: Any, after: Any) -> Any:
    """Return the accuracy lost plus half its standard error, to offset the search's selection bias."""
    changes = before.astype(int) - after
    return changes.mean(1) + changes.std(1) / np.sqrt(changes.shape[1]) / 2


def select_least_harmful[Unit](
    units: Sequence[Unit], evaluate_validation: AblationEvaluator[Unit], max_loss: float
) -> list[Unit]:
    """As published: sort `units` by individual harm, and return the longest prefix within `max_loss`."""
    accuracies = evaluate_validation([[unit] for unit in units]).mean(1)
    order = [units[index] for index in np.argsort(-accuracies, kind="stable")]
    is_correct = evaluate_validation([order[:count] for count in range(len(order) + 1)])
    return order[: np.flatnonzero(_estimate_accuracy_losses(is_correct[0], is_correct) <= max_loss)[-1]]


def select_most_helpful[Unit](
    units: Sequence[Unit],
    evaluate_validation: AblationEvaluator[Unit],
    evaluate_challenge: AblationEvaluator[Unit],
    max_loss: float,
) -> list[Unit]:
    """Beam-search for the set of `units` with the highest challenge accuracy within `max_loss`.

    The beam holds the best set within `max_loss` and the set with the best trade-off, which may exceed it
    for some rounds, since ablating one unit can compensate for ablating another.
    """

    def compute_tradeoff(candidate: AblationCandidate[Unit]) -> float:
        return candidate.challenge_accuracy - CLEAN_LOSS_WEIGHT * candidate.accuracy_loss

    baseline = evaluate_validation([[]])
    best = AblationCandidate[Unit]([], evaluate_challenge([[]]).mean(), 0)
    beam = [best]
    pool = list(units)
    stalled_rounds = 0
    while beam and stalled_rounds < MAX_STALLED_ROUNDS:
        parents = [(parent, unit) for parent in beam for unit in pool if unit not in parent.units]
        unit_sets = [[*parent.units, unit] for parent, unit in parents]
        challenge_accuracies = evaluate_challenge(unit_sets).mean(1)
        improving_indices = [
            index
            for index, (parent, _) in enumerate(parents)
            if challenge_accuracies[index] >= parent.challenge_accuracy + MIN_ACCURACY_GAIN
        ]
        losses = _estimate_accuracy_losses(
            baseline, evaluate_validation([unit_sets[index] for index in improving_indices])
        )
        candidates = (
            AblationCandidate(unit_sets[index], challenge_accuracies[index], loss)
            for index, loss in zip(improving_indices, losses, strict=True)
        )
        ranked = sorted(candidates, key=compute_tradeoff, reverse=True)
        allowed = sorted(
            (candidate for candidate in ranked if candidate.accuracy_loss <= max_loss),
            key=lambda candidate: -candidate.challenge_accuracy,
        )
        beam = ranked[:1] + [candidate for candidate in allowed[:1] if candidate is not ranked[0]]
        stalled_rounds += 1
        if allowed and allowed[0].challenge_accuracy >= best.challenge_accuracy + MIN_ACCURACY_GAIN:
            best = allowed[0]
            stalled_rounds = 0
        if len(pool) > CANDIDATE_POOL_SIZE:
            pool = [candidate.units[-1] for candidate in ranked[:CANDIDATE_POOL_SIZE]]
    return best.units
