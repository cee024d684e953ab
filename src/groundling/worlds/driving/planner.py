"""Value iteration for a driver that observes both cars. Its action values supervise the agents."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.worlds.driving.game import (
    ACTION_COUNT,
    CRASH_COST,
    EXITED_POSE,
    GRID_SIZE,
    MAPS,
    STEP_COST,
    WAIT,
    GameBatch,
    build_transition_tables,
)

DISCOUNT = 0.95
SWEEP_COUNT = 20
WAIT_PROBABILITY = 0.25


def _compute_solo_policy(rewards: Any, next_poses: Any) -> Any:
    """Return (poses, actions) probabilities of a driver that ignores the other car and sometimes waits."""
    values = np.zeros(EXITED_POSE + 1, "f")
    for _ in range(SWEEP_COUNT):
        action_values = rewards + DISCOUNT * values[next_poses]
        values = action_values.max(1)
    weights = np.exp((action_values - values[:, None]) / 0.03) * (np.arange(ACTION_COUNT) != WAIT) + 1e-9
    return (1 - WAIT_PROBABILITY) * weights / weights.sum(1, keepdims=True) + WAIT_PROBABILITY * (
        np.arange(ACTION_COUNT) == WAIT
    )


class Planner:
    """Value tables for a cooperative partner, and for a second car that follows `solo_policy`."""

    def __init__(self) -> None:
        moved_poses, is_crash, next_poses, rewards = build_transition_tables()
        self._table_indices = np.zeros((len(MAPS), GRID_SIZE**2, GRID_SIZE**2), int)
        self.solo_policy = np.zeros((len(MAPS), GRID_SIZE**2, EXITED_POSE + 1, ACTION_COUNT), "f")
        tables: list[Any] = []
        # By the first car's action and pose, and then the second's.
        is_safe = ~is_crash[moved_poses.T][..., moved_poses.T]
        for map_index, road_map in enumerate(MAPS):
            for goal in road_map.goal_cells:
                self.solo_policy[map_index, goal] = _compute_solo_policy(
                    rewards[map_index, goal], next_poses[goal]
                )
            for first_goal, second_goal in product(road_map.goal_cells, repeat=2):
                joint_rewards = (
                    rewards[map_index, first_goal].T[..., None, None]
                    + rewards[map_index, second_goal].T
                    - STEP_COST
                )
                joint_rewards = np.where(is_safe, joint_rewards, -CRASH_COST)
                discounts = np.float32(DISCOUNT) * is_safe
                values = np.zeros((2, EXITED_POSE + 1, EXITED_POSE + 1), "f")
                partner_policy = self.solo_policy[map_index, second_goal].T
                for _, has_solo_partner in product(range(SWEEP_COUNT), (0, 1)):
                    action_values = (
                        joint_rewards
                        + discounts
                        * values[has_solo_partner][:, next_poses[second_goal].T][next_poses[first_goal].T]
                    )
                    best_values = (
                        np.einsum("apbq,bq->apq", action_values, partner_policy).max(0)
                        if has_solo_partner
                        else action_values.max(0).max(1)
                    )
                    values[has_solo_partner] = best_values
                    values[:, EXITED_POSE, EXITED_POSE] = 0
                self._table_indices[map_index, first_goal, second_goal] = len(tables)
                tables.append(values)
        self._values = np.array(tables)

    def compute_action_values(self, games: GameBatch, has_solo_partner: Any) -> NDArray[np.float32]:
        """Return (games, first car's actions, second car's actions) values. A crash has -CRASH_COST."""
        moved_poses, is_crash, next_poses, reward_table = build_transition_tables()
        moves = moved_poses[games.poses]
        poses = next_poses[games.goals, games.poses]
        rewards = reward_table[games.maps, games.goals, games.poses]
        table_indices = self._table_indices[games.maps[:, 0], *games.goals.T]
        next_values = self._values[
            table_indices[:, None, None],
            1 * has_solo_partner[:, None, None],
            poses[:, 0, :, None],
            poses[:, 1, None],
        ]
        action_values = rewards[:, 0, :, None] + rewards[:, 1, None] - STEP_COST + DISCOUNT * next_values
        return np.where(is_crash[moves[:, 0, :, None], moves[:, 1, None]], -CRASH_COST, action_values)
