"""Driver agents that share weights and learn to communicate through a noisy channel.

A driver acts on its observation and its partner's recent messages, and sends a message after each move. It
is trained towards the planner's best response to its partner, which it can predict only if the messages
are informative. In some games the partner follows the solo policy, which ignores the other car, and its
messages are intermittent and sometimes corrupted, as a human's are.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from groundling.data.array_types import IntArray
from groundling.nn.discrete_autoencoder import build_mlp
from groundling.nn.seeding import use_seed
from groundling.worlds.driving.game import (
    ACTION_COUNT,
    EXITED_POSE,
    MAX_STEPS,
    OBSERVATION_SIZE,
    GameBatch,
    encode_observations,
)
from groundling.worlds.driving.planner import Planner
from groundling.worlds.reference_game import MESSAGE_SIZE, add_channel_noise, train_network

HIDDEN_SIZE = 192
MESSAGE_HISTORY = 3
GAME_COUNT = 512
BATCH_SIZE = 512
SOLO_PARTNER_RATE = 0.4
MESSAGE_RATE = 0.4
CORRUPTION_RATE = 0.5
TEMPERATURE = 0.03
POSE_LOSS_WEIGHT = 0.02


def _encode_states(states: IntArray) -> Tensor:
    """Encode `states`, whose last axis holds the map index, pose and goal cell."""
    return 3 * torch.from_numpy(encode_observations(*np.moveaxis(states, -1, 0)))


def stack_states(games: GameBatch) -> IntArray:
    return np.stack(np.broadcast_arrays(*games), 2)


class DriverNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.message_network = build_mlp(OBSERVATION_SIZE, HIDDEN_SIZE // 2, MESSAGE_SIZE)
        self.observation_layer = nn.Linear(OBSERVATION_SIZE, HIDDEN_SIZE)
        self.message_layer = nn.Linear(MESSAGE_HISTORY * MESSAGE_SIZE, HIDDEN_SIZE)
        self.step_embedding = nn.Embedding(
            MAX_STEPS, HIDDEN_SIZE, _weight=torch.zeros(MAX_STEPS, HIDDEN_SIZE)
        )
        self.hidden_layers = nn.Sequential(
            nn.SiLU(), build_mlp(HIDDEN_SIZE, HIDDEN_SIZE, HIDDEN_SIZE), nn.SiLU()
        )
        self.action_head = nn.Linear(HIDDEN_SIZE, ACTION_COUNT)
        self.pose_head = nn.Linear(HIDDEN_SIZE, EXITED_POSE + 1)

    def generate_messages(self, states: IntArray) -> Tensor:
        return functional.normalize(self.message_network(_encode_states(states)), dim=-1)

    def compute_features(self, states: IntArray, message_history: Tensor, steps: Tensor) -> Tensor:
        inputs = (
            self.observation_layer(_encode_states(states))
            + self.message_layer(2 * message_history.flatten(-2))
            + self.step_embedding(steps)
        )
        return self.hidden_layers(inputs)  # type: ignore[no-any-return]


class TrainingBatch(NamedTuple):
    """Training examples, with one car at one step in each row."""

    states: IntArray
    steps: IntArray
    message_states: IntArray  # the partner's state at each recent message; the last column is 0 for silence
    partner_poses: IntArray
    action_values: Any  # the expected value of each action, given the partner's policy


def _receive_messages(drivers: DriverNetwork, message_states: IntArray) -> Tensor:
    messages = torch.zeros(*message_states.shape[:-1], MESSAGE_SIZE)
    is_sent = message_states[..., 3] > 0
    unique_states, inverse = np.unique(
        np.ravel_multi_index(message_states[is_sent][:, :3].T, (EXITED_POSE + 1,) * 3), return_inverse=True
    )
    messages[torch.from_numpy(is_sent)] = drivers.generate_messages(
        np.stack(np.unravel_index(unique_states, (EXITED_POSE + 1,) * 3), 1)
    )[inverse]
    return add_channel_noise(messages)


def _collect_rollout(
    drivers: DriverNetwork, planner: Planner, rng: np.random.Generator
) -> Iterator[TrainingBatch]:
    games = GameBatch.sample_initial(GAME_COUNT, rng)
    has_solo_partner = rng.random(GAME_COUNT) < SOLO_PARTNER_RATE
    message_states = np.zeros((GAME_COUNT, 2, MESSAGE_HISTORY, 4), int)
    for step in range(MAX_STEPS):
        states = stack_states(games)
        probabilities = (
            drivers.action_head(
                drivers.compute_features(
                    states, _receive_messages(drivers, message_states), torch.tensor(step)
                )
            )
            .softmax(2)
            .numpy()
        )
        probabilities[has_solo_partner, 1] = planner.solo_policy[games.maps, games.goals, games.poses][
            has_solo_partner, 1
        ]
        joint_values = planner.compute_action_values(games, has_solo_partner)
        action_values = np.stack(
            [np.matvec(joint_values, probabilities[:, 1]), np.vecmat(probabilities[:, 0], joint_values)], 1
        )
        is_learner = (games.poses != EXITED_POSE) & ~(has_solo_partner[:, None] & [False, True])
        columns = (
            states,
            np.full(is_learner.shape, step),
            message_states,
            games.poses[:, ::-1],
            action_values,
        )
        yield TrainingBatch(*(array[is_learner] for array in columns))
        games, _, crashed = games.step((probabilities / rng.exponential(size=probabilities.shape)).argmax(2))
        new_states = np.pad(stack_states(games)[:, ::-1], ((0, 0), (0, 0), (0, 1)), constant_values=1)
        uniform_samples = rng.random((2, len(new_states)))
        new_states[:, 0] = np.where(
            (has_solo_partner & (uniform_samples[0] < CORRUPTION_RATE))[:, None],
            np.roll(new_states[:, 0], 1, 0),
            new_states[:, 0],
        )
        new_states[
            has_solo_partner & ((uniform_samples[1] > MESSAGE_RATE) | (games.poses[:, 1] == EXITED_POSE)),
            0,
            3,
        ] = 0
        is_active = ~crashed & ~games.have_arrived & ~(has_solo_partner & (games.poses[:, 0] == EXITED_POSE))
        message_states = np.concatenate([new_states[:, :, None], message_states[:, :, :-1]], 2)[is_active]
        games = GameBatch(*(array[is_active] for array in games))
        has_solo_partner = has_solo_partner[is_active]


def _iterate_losses(drivers: DriverNetwork, planner: Planner, rng: np.random.Generator) -> Iterator[Tensor]:
    """Yield minibatch losses. An auxiliary loss on the partner's pose bootstraps communication."""
    while True:
        with torch.no_grad():
            columns = [*map(np.concatenate, zip(*_collect_rollout(drivers, planner, rng), strict=True))]
        for batch in np.array_split(rng.permutation(len(columns[0])), len(columns[0]) // BATCH_SIZE):
            states, steps, message_states, partner_poses, action_values = (
                column[batch] for column in columns
            )
            features = drivers.compute_features(
                states, _receive_messages(drivers, message_states), torch.from_numpy(steps)
            )
            logits = drivers.action_head(features)
            values = torch.from_numpy(action_values.astype("f"))
            yield (
                -(logits.softmax(1) * values).sum(1).mean()
                + TEMPERATURE * functional.cross_entropy(logits, (values / TEMPERATURE).softmax(1))
                + POSE_LOSS_WEIGHT
                * functional.cross_entropy(drivers.pose_head(features), torch.from_numpy(partner_poses))
            )


def train_drivers(planner: Planner, steps: int, seed: int) -> DriverNetwork:
    with use_seed(seed):
        drivers = DriverNetwork()
        train_network(
            drivers,
            _iterate_losses(drivers, planner, np.random.default_rng(seed)).__next__,
            steps,
            "Learning to drive",
        )
    return drivers.requires_grad_(False)


class DrivingResult(NamedTuple):
    completion_rate: float
    mean_reward: float
    log: list[tuple[GameBatch, Tensor, Any]]  # after each step: games, messages, and mask of active games


def run_games(
    drivers: DriverNetwork,
    games: GameBatch,
    override_actions: Callable[[int, IntArray], object] = lambda step, actions: None,
    override_messages: Callable[[int, Tensor], object] = lambda step, messages: None,
) -> DrivingResult:
    """Play `games`. The two callbacks may modify each step's actions and messages in place."""
    game_count = len(games.maps)
    log = []
    message_history = add_channel_noise(torch.zeros(game_count, 2, MESSAGE_HISTORY, MESSAGE_SIZE))
    is_active = np.ones(game_count, bool)
    completed_count = 0
    total_reward = 0.0
    for step in range(MAX_STEPS):
        actions = (
            drivers.action_head(
                drivers.compute_features(stack_states(games), message_history, torch.tensor(step))
            )
            .argmax(2)
            .numpy()
        )
        override_actions(step, actions)
        games, rewards, crashed = games.step(actions)
        override_messages(step, sent_messages := drivers.generate_messages(stack_states(games)))
        message_history = torch.cat(
            [add_channel_noise(sent_messages.flip(1))[:, :, None], message_history[:, :, :-1]], 2
        )
        completed_count = completed_count + (is_active & games.have_arrived).sum()
        total_reward = total_reward + rewards[is_active].sum()
        is_active = is_active & ~crashed & ~games.have_arrived
        log.append((games, sent_messages, is_active))
    return DrivingResult(completed_count / game_count, float(total_reward) / game_count, log)
