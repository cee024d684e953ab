"""The beam of low-loss programs that the evolutionary search uses as parents."""

from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.synthesize.programs.grammar import MAX_SIZE, ROW_WIDTH, SIZE_COLUMN

# A program's score is cost + weight * mean loss, in nats. It stays if it ranks high under any weight.
LOSS_WEIGHTS = np.array([15.0, 100.0, 1200.0])[:, None]
BEAM_WIDTH = 8  # for each loss weight
COST_NOISE_SCALE = 2.5  # scale of the Gumbel noise, in nats
MIN_RELATIVE_GAIN = 0.03  # the smallest relative decrease in loss that counts as an improvement
CONDITIONAL_PAIR_COUNT = 2


class ScoredPrograms(NamedTuple):
    programs: IntArray
    costs: Float64Array
    losses: Float64Array  # [program, example]

    def select_rows(self, selection: Any) -> ScoredPrograms:
        return ScoredPrograms(self.programs[selection], self.costs[selection], self.losses[selection])


class Beam:
    """The best distinct vectors of per-example losses, with two programs for each.

    One is the cheapest. The other is the cheapest under noisy costs, which lets the search drift among
    programs of equal behavior.
    """

    def __init__(self, example_count: int, rng: np.random.Generator) -> None:
        self.members = ScoredPrograms(
            np.zeros((0, ROW_WIDTH), np.int64), np.zeros(0), np.zeros((0, example_count))
        )
        self.generation_count = 0
        self.stale_generations = 0  # generations since the last improvement
        self._admission_thresholds = self._best_scores = np.full((len(LOSS_WEIGHTS), 1), np.inf)
        self._best_loss = 0.0
        self._rng = rng
        self._hash_weights = rng.uniform(1, 2, example_count)

    def compute_loss_limits(self, costs: Float64Array) -> Float64Array:
        """Return the highest mean loss with which a program of each of `costs` would enter the beam."""
        return np.asarray(np.minimum(((self._admission_thresholds - costs) / LOSS_WEIGHTS).max(axis=0), 1))

    def add_candidates(self, candidates: ScoredPrograms) -> None:
        self.generation_count += 1
        self.stale_generations += 1
        candidates = candidates.select_rows(
            candidates.losses.mean(axis=1) <= np.maximum(self.compute_loss_limits(candidates.costs), 0)
        )
        if not len(candidates.costs):
            return
        columns: list[Any] = [np.concatenate(pair) for pair in zip(self.members, candidates, strict=True)]
        combined = ScoredPrograms(*columns)
        _, costs, losses = combined
        loss_hashes = (losses @ self._hash_weights).round(4)
        cost_order, noisy_order = (
            np.lexsort((key, loss_hashes))
            for key in (costs, costs - COST_NOISE_SCALE * self._rng.gumbel(size=len(costs)))
        )
        group_starts = np.flatnonzero(np.diff(loss_hashes[cost_order], prepend=-1))
        scores = costs[cost_order[group_starts]] + LOSS_WEIGHTS * losses[cost_order[group_starts]].mean(
            axis=1
        )
        order = np.argsort(scores, axis=1, kind="stable")[:, :BEAM_WIDTH]
        scores = np.take_along_axis(scores, order, axis=1)
        retained = group_starts[order[::-1].T]
        self.members = combined.select_rows(
            [*dict.fromkeys(np.hstack([cost_order[retained], noisy_order[retained]]).ravel().tolist())]
        )
        targets = self._best_scores - 0.5 - MIN_RELATIVE_GAIN * LOSS_WEIGHTS * self._best_loss
        if (scores[:, :1] < targets).any():
            self.stale_generations = 0
        self._best_scores, self._best_loss = scores[:, :1], self.members.losses[0].mean()
        if order.shape[1] == BEAM_WIDTH:
            self._admission_thresholds = scores[:, -1:]

    def propose_conditionals(self, if_symbol: int) -> IntArray:
        """Return `if_symbol` programs that lack a condition, on the pairs with the fewest shared errors."""
        programs, costs, losses = self.members
        conditionals = np.zeros((2 * CONDITIONAL_PAIR_COUNT, ROW_WIDTH), np.int64)
        if if_symbol < 0 or not len(costs):
            return conditionals[:0]
        errors = (losses > 0) / np.sqrt(losses.shape[1])
        joint_error_rates = errors @ errors.T
        scores = costs[:, None] + costs + LOSS_WEIGHTS[-1] * joint_error_rates
        pairs = np.argwhere(
            (joint_error_rates < joint_error_rates.diagonal().min() / 2)
            & (programs[:, SIZE_COLUMN, None] + programs[:, SIZE_COLUMN] < MAX_SIZE)
        )
        pairs = pairs[np.argsort(scores[*pairs.T], kind="stable")[: len(conditionals)]]
        for conditional_row, pair in zip(conditionals, pairs, strict=False):
            code = np.concatenate([[if_symbol], *(row[: row[SIZE_COLUMN]] for row in programs[pair])])
            conditional_row[: len(code)], conditional_row[SIZE_COLUMN] = code, len(code)
        return conditionals[: len(pairs)]
