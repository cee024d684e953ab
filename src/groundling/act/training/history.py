"""Training statistics and vocabulary, which are stored in both checkpoints and saved models."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from groundling.act.training.rollout_worker import RolloutStats
from groundling.data.serialization import serializable

MAX_POINTS = 100
POINT_SIZE = 7


@serializable(
    "act.history",
    {
        "methods": "methods",
        "steps": "steps",
        "seconds": "seconds",
        "reward_scale": "scale",
        "words": "words",
        "missions": "missions",
        "curve_points": "points",
        "iterations_per_point": "rounds_a_point",
        "resumed_at": "resumed_at",
        "language_steps": "earlier_steps",
    },
)
@dataclass
class TrainingHistory:
    methods: list[str] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0
    reward_scale: float = 0.0  # the largest absolute discounted return, by which rewards are divided
    words: list[str] = field(default_factory=list)
    missions: list[str] = field(default_factory=list)
    # Each point is the cumulative step count, and then sums over its iterations: episodes, successes at any
    # step, reward, teacher agreement, successes at the last step, and the iteration count.
    curve_points: list[list[float]] = field(default_factory=list)
    iterations_per_point: int = 1
    resumed_at: int = 0  # the step count of the checkpoint that was restored, if any
    language_steps: int = 0  # environment steps taken to learn a task language, before the policy's

    def record_iteration(self, steps: int, worker_stats: Sequence[RolloutStats]) -> None:
        self.steps += steps
        self.reward_scale = max(self.reward_scale, *(stats.max_abs_return for stats in worker_stats))
        *sums, agreement, final_successes = np.sum([stats[:5] for stats in worker_stats], 0).tolist()
        self.curve_points.append([self.steps, *sums, agreement / len(worker_stats), final_successes, 1])
        if len(self.curve_points) > 1 and self.curve_points[-2][-1] < self.iterations_per_point:
            self.curve_points[-2:] = [_merge_points(self.curve_points[-2:])]
        if len(self.curve_points) > MAX_POINTS:
            self.curve_points = [
                _merge_points(self.curve_points[start : start + 2])
                for start in range(0, len(self.curve_points), 2)
            ]
            self.iterations_per_point *= 2

    def format_recent_success(self) -> str:
        """Return the latest success rates for the progress line, or "" if no episode has ended."""
        _, episode_count, successes, _, _, final_successes, _ = _merge_points(self.curve_points[-3:])
        if not episode_count:
            return ""
        text = f", {successes / episode_count:.0%} success"
        if final_successes != successes:
            text += f" ({final_successes / episode_count:.0%} at the last step)"
        return text


def _merge_points(points: Sequence[Sequence[float]]) -> list[float]:
    return [points[-1][0], *np.sum(points, 0)[1:].tolist()]
