"""Online evaluation: predict each command's outcome, and then train on it."""

from copy import deepcopy
from functools import partial
from typing import NamedTuple

from groundling import Follower
from groundling.data.schema import Row
from groundling.runtime.parallel import parallel_map, resolve_worker_count


class OnlineResult(NamedTuple):
    is_correct: list[bool]
    confidences: list[float]

    @property
    def accuracy(self) -> float:
        return sum(self.is_correct) / len(self.is_correct)


def evaluate_online(pretrained: Follower, logs: list[list[Row]]) -> list[OnlineResult]:
    """Evaluate each of `logs` online, starting from a separate copy of `pretrained`."""
    results = []
    for log in logs:
        follower = deepcopy(pretrained)
        result = OnlineResult([], [])
        for row in log:
            [prediction] = follower.predict([{key: value for key, value in row.items() if key != "after"}])
            result.is_correct.append(prediction["after"] == row["after"])
            result.confidences.append(prediction["confidence"])
            follower.teach([row])
        results.append(result)
    return results


def evaluate_online_in_parallel(
    pretrained: Follower, logs: list[list[Row]], workers: int | None
) -> list[OnlineResult]:
    shard_count = min(resolve_worker_count(workers), len(logs))
    tasks = {f"part {shard + 1} of the speakers": logs[shard::shard_count] for shard in range(shard_count)}
    results = parallel_map(partial(evaluate_online, pretrained), tasks, workers, "Speakers")
    return [results[index % shard_count][index // shard_count] for index in range(len(logs))]
