"""Demonstrations of the generated tasks, as rows for a Segmenter."""

from collections.abc import Callable, Iterator
from typing import Any

from groundling.worlds.household.env import HouseholdEnv
from groundling.worlds.household.navigator import Navigator
from groundling.worlds.household.task_generator import generate_task


def episodes(count: int, first: int = 0) -> Iterator[dict[str, Any]]:
    """Generate expert demonstrations of consecutive tasks.

    Args:
        count: The number of episodes.
        first: The id of the first task, which is also its seed.

    Yields:
        Rows with `episode`, `goal`, the navigator's observations as `steps`, `actions` and the true
            `spans`.
    """
    env = Navigator(HouseholdEnv())
    for task_id in range(first, first + count):
        observation, info = env.reset(options={"task": task_id})
        steps = [observation]
        actions: list[str] = []
        spans = []
        for instruction, subgoal_actions in generate_task(task_id)[1]:
            spans.append([len(actions), len(actions) + len(subgoal_actions), instruction])
            actions += subgoal_actions
            steps += [env.step(action)[0] for action in subgoal_actions]
        yield {
            "episode": task_id,
            "goal": info["mission"],
            "steps": steps,
            "actions": actions,
            "spans": spans,
        }


def run_task_episode(env: Navigator, task_id: int, create_policy: Callable[[str], Any]) -> bool:
    """Return whether the policy that `create_policy` builds from the mission achieves it before reporting
    `done`.
    """
    observation, info = env.reset(options={"task": task_id})
    policy = create_policy(info["mission"])
    while True:
        action = policy(observation)
        if policy.done:
            return False
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            return terminated
