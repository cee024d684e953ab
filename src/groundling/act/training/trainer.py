"""The training loop: workers collect rollouts and compute gradients, which one optimizer averages."""

import time
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from groundling.act.envs.factory import EnvFactory
from groundling.act.networks.base import PolicyNetwork
from groundling.act.networks.vocabulary import Vocabulary
from groundling.act.training.config import TrainingConfig
from groundling.act.training.fingerprints import compute_fingerprint
from groundling.act.training.history import TrainingHistory
from groundling.act.training.objectives import ALGORITHMS
from groundling.act.training.rollout_worker import open_rollout_worker
from groundling.act.training.soap import SoapOptimizer
from groundling.act.training.source import TrainingSource
from groundling.errors import InputError
from groundling.nn.checkpoint import Checkpoint
from groundling.runtime.hardware import get_hardware
from groundling.runtime.progress import open_status_line
from groundling.runtime.worker_pool import BroadcastCall, open_worker_pool

WARMUP_ITERATIONS = 8
DECAY_FRACTION = 0.8  # the final fraction of the run, over which the learning rate decays to zero
FINAL_ENTROPY_FACTOR = 0.2  # the final entropy weight, relative to the initial one
GAUSSIAN_ENTROPY_FACTOR = 0.1  # scales the entropy weight, since a Gaussian's entropy is unbounded
MIN_ENVS_PER_MINIBATCH = 8  # in each worker
TEACHER_DECAY_FRACTION = 0.5  # the fraction of the run after which DAgger's teacher controls no episode
# Sampling escapes a loop by chance, so only greedy rollouts reveal where a deterministic policy is stuck.
GREEDY_ENV_FRACTION = 0.25
GREEDY_START_PROGRESS = 0.4
MAX_MISSIONS = 20_000


def compute_warmup_factor(iteration_index: float, progress: float) -> float:
    """Return the learning rate's warm-up multiplier, where `progress` runs from 0 to 1.

    Warm-up takes `WARMUP_ITERATIONS` iterations, but ends no later than the decay begins. Otherwise the
    two overlap in a short run, which then never reaches its learning rate.
    """
    return min(1.0, max((iteration_index + 1) / WARMUP_ITERATIONS, progress / (1 - DECAY_FRACTION)))


class PolicyTrainer:
    def __init__(
        self,
        env_factory: EnvFactory,
        training_source: TrainingSource,
        network: PolicyNetwork,
        config: TrainingConfig,
        history: TrainingHistory,
    ) -> None:
        self.env_factory = env_factory
        self.training_source = training_source
        self.network = network
        self.config = config
        algorithm = ALGORITHMS[config.method]
        self._optimizer = SoapOptimizer(network)
        self._algorithm = algorithm._replace(
            minibatch_count=max(
                1, min(algorithm.minibatch_count, config.envs_per_worker // MIN_ENVS_PER_MINIBATCH)
            )
        )
        self._initial_steps = history.steps
        self._initial_seconds = history.seconds
        settings_fingerprint = compute_fingerprint(config, self._algorithm, history, network.get_definition())
        self._checkpoint = Checkpoint(self._optimizer, [settings_fingerprint, training_source.fingerprint])
        self.history = replace(history, resumed_at=0)
        if saved_history := self._checkpoint.restore():
            self.history = TrainingHistory(**saved_history | {"resumed_at": saved_history["steps"]})
        self._missions = set(self.history.missions)
        self._steps_per_env = 0  # since this run started or resumed

    @property
    def progress(self) -> float:
        """The fraction used of the step budget or of the time budget, whichever is larger."""
        steps = self.history.steps - self._initial_steps
        seconds = self.history.seconds - self._initial_seconds
        return max(steps / self.config.max_steps, seconds / self.config.max_seconds)

    def train_policy(self, workers: int | None, start_time: float) -> TrainingHistory:
        """Train `network` in place. The time budget counts from `start_time`, a `time.monotonic` value."""
        config = self.config
        history = self.history
        rng = np.random.default_rng([config.seed, history.steps])
        create_vector_env = partial(self.training_source.create_vector_env, config.envs_per_worker)
        network = deepcopy(self.network)
        worker_factories = [
            partial(
                open_rollout_worker,
                self.env_factory,
                create_vector_env,
                network,
                self._algorithm,
                config.discount,
                get_hardware().device,
                seed,
            )
            for seed in rng.integers(2**31, size=config.worker_count).tolist()
        ]
        start_time -= history.seconds
        first_iteration: tuple[int, float, float] | None = None
        with (
            open_worker_pool(worker_factories, workers, self.env_factory.name) as call_workers,
            open_status_line() as show_status,
        ):
            while self.progress < 1 or history.steps == self._initial_steps:
                self._run_iteration(call_workers)
                history.seconds = time.monotonic() - start_time
                first_iteration = first_iteration or (history.steps, history.seconds, self.progress)
                if history.steps > first_iteration[0]:
                    show_status(partial(self._format_progress, *first_iteration))
                if self._checkpoint.is_due:
                    self._checkpoint.save(asdict(history))
        self._checkpoint.discard()
        if history.methods[-1:] != [config.method]:
            history.methods.append(config.method)
        self.network.vocabulary = Vocabulary(history.words)
        return history

    def _run_iteration(self, call_workers: BroadcastCall) -> None:
        config = self.config
        history = self.history
        algorithm = self._algorithm
        weights = self._optimizer.weights.numpy()
        is_discrete = self.network.config.action_spec.is_discrete
        steps = config.worker_count * config.envs_per_worker * algorithm.rollout_length
        warmup_factor = compute_warmup_factor((history.steps - self._initial_steps) / steps, self.progress)
        decay_factor = min(1.0, (1 - self.progress) / DECAY_FRACTION)
        teacher_fraction = float(
            np.interp(self.progress, (0, TEACHER_DECAY_FRACTION), algorithm.teacher_schedule or (0, 0))
        )
        # A Gaussian's log-probability has no gradient at its mean, so greedy steps would not train it.
        has_greedy_envs = config.method == "ppo" and is_discrete and self.progress > GREEDY_START_PROGRESS
        worker_stats = call_workers(
            "collect_rollout",
            weights,
            history.words,
            teacher_fraction,
            GREEDY_ENV_FRACTION if has_greedy_envs else 0.0,
        )
        self._steps_per_env += algorithm.rollout_length
        if self._steps_per_env < config.horizon:  # only short episodes have ended, which is a biased sample
            worker_stats = [
                stats._replace(episode_count=0, success_count=0, total_reward=0.0, final_success_count=0)
                for stats in worker_stats
            ]
        history.record_iteration(steps, worker_stats)
        self._extend_vocabulary(
            sorted(set().union(*(stats.missions for stats in worker_stats)) - self._missions)
        )
        call_workers("estimate_advantages", history.reward_scale or 1.0)
        entropy_weight = algorithm.entropy_weight * max(decay_factor, FINAL_ENTROPY_FACTOR)
        entropy_weight *= 1 if is_discrete else GAUSSIAN_ENTROPY_FACTOR
        for update_index in range(config.epochs * algorithm.minibatch_count):
            gradients = call_workers("compute_gradient", weights, update_index, entropy_weight)
            gradient = sum(gradients[1:], gradients[0]) / config.worker_count
            if not np.isfinite(gradient).all():
                raise InputError(
                    f"{self.env_factory.name}: training diverged; lower learning_rate (--learning-rate)"
                )
            self._optimizer.apply_gradient(
                torch.from_numpy(gradient), config.learning_rate * warmup_factor * decay_factor
            )

    def _extend_vocabulary(self, missions: list[str]) -> None:
        """Record new `missions`, and assign spare embeddings to their new words."""
        history = self.history
        spare_capacity = self.network.config.vocabulary_capacity - len(history.words)
        history.words += Vocabulary(history.words).find_unknown_words(missions)[:spare_capacity]
        history.missions += (recorded_missions := missions[: MAX_MISSIONS - len(history.missions)])
        self._missions.update(recorded_missions)

    def _format_progress(self, first_steps: int, first_seconds: float, first_progress: float) -> str:
        """Format the status line. Rates exclude the first iteration, which starts workers and compiles."""
        history = self.history
        elapsed_seconds = max(self.history.seconds - first_seconds, 1e-9)
        success = history.format_recent_success()
        steps_per_second = (history.steps - first_steps) / elapsed_seconds
        remaining_seconds = elapsed_seconds * max(0, 1 - self.progress) / (self.progress - first_progress)
        return (
            f"Training: {history.steps:,} steps{success}, "
            f"{steps_per_second:,.0f} a second, {remaining_seconds:,.0f} s left"
        )
