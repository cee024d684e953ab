"""Reservoir sampling of a stream of transitions, and the schedule for refitting on the sample."""

from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from typing import Any

from groundling.data.serialization import serializable
from groundling.follow.examples import TransitionExample
from groundling.follow.scoring.transition_model import RESERVOIR_LIMIT

MIN_NEW_TRANSITIONS = 4
REFIT_GROWTH_FRACTION = 0.25  # the relative growth in unlabeled transitions that triggers a refit
SMALL_SAMPLE_SIZE = 256  # a model of fewer transitions is also refitted when their total doubles

_UINT64_MASK = (1 << 64) - 1


@serializable(
    "follow.reservoir",
    {
        "seed": "seed",
        "heap": "heap",
        "priority_threshold": "floor",
        "character_count": "characters",
        "unlabeled_count": "experience",
        "command_count": "commands",
        "counts_at_last_fit": "taken_at",
        "capacity_factor": "scale",
    },
)
@dataclass
class TransitionReservoir:
    """Retains the transitions with the highest random priorities, with or without commands."""

    seed: int
    heap: list[tuple[int, str, str]] = field(default_factory=list)
    priority_threshold: int = -1  # the highest evicted priority
    character_count: int = 0
    unlabeled_count: int = 0
    command_count: int = 0
    counts_at_last_fit: tuple[int, int] = (0, 0)  # (unlabeled_count, command_count)
    capacity_factor: int = 1  # a multiplier of `RESERVOIR_LIMIT`

    def __deepcopy__(self, memo: dict[int, Any]) -> TransitionReservoir:
        return replace(self, heap=list(self.heap))

    def add_example(self, example: TransitionExample) -> None:
        self.command_count += bool(example.text)
        self.unlabeled_count += not example.text
        priority = _hash_splitmix64(self.seed << 40, self.command_count + self.unlabeled_count) >> 16
        if priority <= self.priority_threshold:
            return
        heappush(self.heap, (priority, example.before, example.after))
        self.character_count += len(example.before)
        while len(self.heap) > self.capacity_factor * RESERVOIR_LIMIT.max_count or (
            len(self.heap) > RESERVOIR_LIMIT.min_count
            and self.character_count > self.capacity_factor * RESERVOIR_LIMIT.max_characters
        ):
            self.priority_threshold, before, _ = heappop(self.heap)
            self.character_count -= len(before)

    @property
    def needs_refit(self) -> bool:
        fitted_unlabeled_count = self.counts_at_last_fit[0]
        min_growth = REFIT_GROWTH_FRACTION * (fitted_unlabeled_count + self.command_count)
        if self.unlabeled_count - fitted_unlabeled_count >= max(MIN_NEW_TRANSITIONS, min_growth):
            return True
        fitted_count = sum(self.counts_at_last_fit)
        total_count = self.unlabeled_count + self.command_count
        return fitted_count < SMALL_SAMPLE_SIZE and total_count >= max(MIN_NEW_TRANSITIONS, 2 * fitted_count)

    def take_snapshot(self) -> list[tuple[str, str]]:
        """Return the sampled (before, after) pairs in random order, and update `counts_at_last_fit`."""
        self.counts_at_last_fit = self.unlabeled_count, self.command_count
        return [(before, after) for _, before, after in sorted(self.heap, reverse=True)]


def _hash_splitmix64(seed: int, count: int) -> int:
    """Return the SplitMix64 output for `seed + count`. It is stateless, so no generator is saved."""
    bits = (seed + count) * 0x9E3779B97F4A7C15 & _UINT64_MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _UINT64_MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _UINT64_MASK
    return bits ^ bits >> 31
