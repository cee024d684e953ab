"""The rollout loop of all algorithms. A worker steps its environments, and computes gradients from them."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from groundling.act.envs.factory import EnvFactory
from groundling.act.envs.observations import get_missions
from groundling.act.networks.base import NetworkInput, PolicyNetwork
from groundling.act.networks.vocabulary import Vocabulary
from groundling.act.training.objectives import VALUE_LOSS_WEIGHT, Algorithm, compute_advantages
from groundling.act.training.soap import flatten_parameters
from groundling.core.batch import Batch, Observations, Outcome
from groundling.nn.seeding import limit_torch_threads

REPLAY_BATCH_SIZE = 128
REPLAY_CAPACITY = 30_000  # steps

type ParameterVector = NDArray[np.float32]


class RolloutStats(NamedTuple):
    """Statistics of one rollout. Teacher-controlled and curriculum episodes are not counted."""

    episode_count: int
    success_count: int  # episodes with success at any step
    total_reward: float
    teacher_agreement: float  # the mean fraction of greedy actions that match the teacher's
    final_success_count: int  # episodes with success at their last step
    max_abs_return: float  # the largest absolute discounted return so far
    missions: set[str]


class RolloutStep(NamedTuple):
    """One step of every environment or, stacked along axis 0, a whole rollout."""

    target_actions: Tensor  # the teacher's actions for imitation, and otherwise those taken
    action_params: Tensor
    values: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor


class RolloutWorker:
    def __init__(
        self,
        env_factory: EnvFactory,
        vector_env: Batch,
        network: PolicyNetwork,
        algorithm: Algorithm,
        discount: float,
        seed: int,
    ) -> None:
        self.env_factory = env_factory
        self.vector_env = vector_env
        self.network = network
        self.algorithm = algorithm
        self.discount = discount
        self._weights, self._gradient = flatten_parameters(network)
        self._generator = torch.Generator().manual_seed(seed)
        with env_factory.wrap_user_errors():
            self._observations: Observations = vector_env.reset(seed)
        self.env_count = env_count = len(get_missions(self._observations, network.config.mission_key))
        self._episode_steps = torch.zeros(env_count, dtype=torch.int64)
        self._previous_actions = torch.zeros(env_count, network.config.action_spec.output_size)
        self._hidden_state = torch.zeros(env_count, network.hidden_state_size)
        self._is_teacher_controlled = torch.zeros(env_count, dtype=torch.bool)
        self._has_succeeded = np.zeros(env_count, bool)
        self._replay_buffer: tuple[NetworkInput, Tensor] | None = None
        self._episode_returns = np.zeros(env_count)
        self._discounted_returns = np.zeros(env_count)
        self._max_abs_return = 0.0

    @torch.no_grad()
    def collect_rollout(
        self, weights: ParameterVector, words: list[str], teacher_fraction: float, greedy_fraction: float
    ) -> RolloutStats:
        """Take `rollout_length` steps in every environment, with the parameters `weights`.

        The teacher controls `teacher_fraction` of the new episodes. `greedy_fraction` of the environments
        take the most probable action, and the others sample.
        """
        self._weights.copy_(torch.from_numpy(weights))
        self.network.vocabulary = Vocabulary(words)
        self._initial_hidden_state = self._hidden_state
        self._truncated_states: list[tuple[NetworkInput, Tensor]] = []
        self._stat_totals = np.zeros(5)  # sums for the first five fields of `RolloutStats`
        self._missions: set[str] = set()
        greedy_count = int(self.env_count * greedy_fraction)
        inputs, rollout_steps = zip(
            *(self._step_envs(teacher_fraction, greedy_count) for _ in range(self.algorithm.rollout_length)),
            strict=True,
        )
        self._inputs = NetworkInput.concatenate(inputs)
        self._rollout = RolloutStep(*map(torch.stack, zip(*rollout_steps, strict=True)))
        if self.algorithm.teacher_schedule and not self.network.hidden_state_size:
            self._update_replay_buffer()
        episode_count, successes, total_reward, total_agreement, final_successes = self._stat_totals.tolist()
        agreement = total_agreement / self.algorithm.rollout_length
        return RolloutStats(
            int(episode_count),
            int(successes),
            total_reward,
            agreement,
            int(final_successes),
            self._max_abs_return,
            self._missions,
        )

    def _update_replay_buffer(self) -> None:
        """Keep the latest `REPLAY_CAPACITY` steps, which a non-recurrent network can imitate in any order."""
        new_examples = self._inputs, self._rollout.target_actions.flatten(0, 1)
        inputs, targets = zip(*filter(None, [new_examples, self._replay_buffer]), strict=True)
        retained_rows = torch.arange(min(sum(map(len, targets)), REPLAY_CAPACITY))
        self._replay_buffer = (
            NetworkInput.concatenate(inputs).select_rows(retained_rows),
            torch.cat(targets)[retained_rows],
        )

    def _step_envs(self, teacher_fraction: float, greedy_count: int) -> tuple[NetworkInput, RolloutStep]:
        network = self.network
        action_spec = self.network.config.action_spec
        self._missions.update(get_missions(self._observations, network.config.mission_key))
        inputs = network.build_inputs(self._observations, self._episode_steps, self._previous_actions)
        action_params, values, self._hidden_state = network(inputs, self._hidden_state)
        targets = actions = action_spec.select_actions(action_params, self._generator)
        if greedy_count:
            actions[:greedy_count] = action_spec.select_actions(action_params[:greedy_count], None)
        if self.algorithm.teacher_schedule:
            targets = action_spec.encode_actions(self.vector_env.advice(), "the teacher's")
            is_teacher_sampled = torch.rand(self.env_count, generator=self._generator) < teacher_fraction
            self._is_teacher_controlled = torch.where(
                self._episode_steps == 0, is_teacher_sampled, self._is_teacher_controlled
            )
            self._stat_totals[3] += float(
                ((action_spec.select_actions(action_params, None) - targets).abs() < 0.1).float().mean()
            )
            actions = torch.where(self._is_teacher_controlled[:, None], targets, actions)
        with self.env_factory.wrap_user_errors():
            outcome = self.vector_env.step(action_spec.to_env_actions(actions))
        terminated, truncated = torch.from_numpy(outcome.terminated), torch.from_numpy(outcome.truncated)
        episode_steps = self._episode_steps + 1
        action_features = action_spec.to_features(actions)
        continues = ~(terminated | truncated)
        if outcome.last:
            final_inputs = network.build_inputs(
                outcome.last, episode_steps[truncated], action_features[truncated]
            )
            self._truncated_states.append((final_inputs, self._hidden_state[truncated]))
        self._observations = outcome.observations
        self._episode_steps = episode_steps * continues
        self._previous_actions = action_features * continues[:, None]
        self._update_stats(outcome)
        return inputs, RolloutStep(
            targets, action_params, values, torch.from_numpy(outcome.rewards), terminated, truncated
        )

    def _update_stats(self, outcome: Outcome) -> None:
        rewards = outcome.rewards
        continues = ~(outcome.terminated | outcome.truncated)
        is_scored = outcome.scored & ~self._is_teacher_controlled.numpy()
        episode_returns = self._episode_returns + rewards
        discounted_returns = self.discount * self._discounted_returns + rewards
        has_succeeded = self._has_succeeded | outcome.succeeded
        self._stat_totals[:3] += (
            is_scored.sum(),
            has_succeeded[is_scored].sum(),
            episode_returns[is_scored].sum(),
        )
        self._stat_totals[4] += outcome.succeeded[is_scored].sum()
        self._has_succeeded = has_succeeded & continues
        self._max_abs_return = max(self._max_abs_return, float(np.abs(discounted_returns).max()))
        self._episode_returns = episode_returns * continues
        self._discounted_returns = discounted_returns * continues

    @torch.no_grad()
    def estimate_advantages(self, reward_scale: float) -> None:
        """Compute the rollout's returns and normalized advantages, with rewards divided by `reward_scale`."""
        if self._replay_buffer:  # imitation from the buffer uses no advantages
            return
        network = self.network
        rollout = self._rollout
        bootstrap_states = [
            (
                network.build_inputs(self._observations, self._episode_steps, self._previous_actions),
                self._hidden_state,
            ),
            *self._truncated_states,
        ]
        inputs, hidden_states = zip(*bootstrap_states, strict=True)
        bootstrap_values = network(NetworkInput.concatenate(inputs), torch.cat(hidden_states)).values
        next_values = torch.cat([rollout.values[1:], bootstrap_values[None, : self.env_count]])
        next_values[rollout.truncated] = bootstrap_values[self.env_count :]
        rewards = (rollout.rewards / reward_scale).float()
        advantages = compute_advantages(
            rewards,
            rollout.values,
            next_values,
            rollout.terminated,
            rollout.truncated,
            self.discount,
            self.algorithm.gae_lambda,
        )
        self._returns = (advantages + rollout.values).ravel()
        self._advantages = (advantages - advantages.mean()).ravel()
        self._advantages /= advantages.std() + 1e-8
        self._old_log_probs, _ = network.config.action_spec.evaluate_actions(
            rollout.action_params.flatten(0, 1), rollout.target_actions.flatten(0, 1)
        )

    def compute_gradient(
        self, weights: ParameterVector, update_index: int, entropy_weight: float
    ) -> ParameterVector:
        """Return the flat gradient of the loss on minibatch `update_index`.

        A minibatch holds the whole rollouts of some environments, or else steps from the replay buffer.
        """
        algorithm = self.algorithm
        network = self.network
        self._weights.copy_(torch.from_numpy(weights))
        self._gradient.zero_()
        if self._replay_buffer:
            inputs, targets = self._replay_buffer
            row_indices = torch.randint(len(targets), (REPLAY_BATCH_SIZE,), generator=self._generator)
            action_params = network(
                inputs.select_rows(row_indices), torch.zeros(REPLAY_BATCH_SIZE, 0)
            ).action_params
            torch.autograd.backward(
                -network.config.action_spec.evaluate_actions(action_params, targets[row_indices])[0].mean()
            )
            return self._gradient.numpy(force=True)
        if update_index % algorithm.minibatch_count == 0:
            self._minibatch_indices = torch.randperm(self.env_count, generator=self._generator).tensor_split(
                algorithm.minibatch_count
            )
        env_indices = self._minibatch_indices[update_index % algorithm.minibatch_count]
        row_indices = (self.env_count * torch.arange(algorithm.rollout_length)[:, None] + env_indices).ravel()
        action_params, values, _ = network(
            self._inputs.select_rows(row_indices), self._initial_hidden_state[env_indices]
        )
        log_probs, entropies = network.config.action_spec.evaluate_actions(
            action_params, self._rollout.target_actions.flatten(0, 1)[row_indices]
        )
        losses = (
            algorithm.loss_function(
                log_probs, self._old_log_probs[row_indices], self._advantages[row_indices]
            )
            - entropy_weight * entropies
        )
        if not algorithm.teacher_schedule:
            losses = losses + VALUE_LOSS_WEIGHT * (values - self._returns[row_indices]) ** 2
        losses.mean().backward()  # type: ignore[no-untyped-call]
        return self._gradient.numpy(force=True)


@contextmanager
def open_rollout_worker(
    env_factory: EnvFactory,
    create_vector_env: Callable[[], Batch],
    network: PolicyNetwork,
    algorithm: Algorithm,
    discount: float,
    device: str,
    seed: int,
) -> Iterator[RolloutWorker]:
    with limit_torch_threads(), closing(create_vector_env()) as vector_env:
        yield RolloutWorker(env_factory, vector_env, deepcopy(network).to(device), algorithm, discount, seed)
