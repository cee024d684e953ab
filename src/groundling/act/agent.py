"""The `Agent` class, which trains and evaluates a policy that follows missions."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray

from groundling.act import reporting
from groundling.act.envs.factory import EnvFactory
from groundling.act.evaluation import EPISODES_PER_TASK, PolicyEvaluator
from groundling.act.migration import migrate_state
from groundling.act.networks.base import NetworkConfig, PolicyNetwork
from groundling.act.networks.compact import CompactNetwork
from groundling.act.networks.gated_attention import GatedAttentionNetwork
from groundling.act.networks.vocabulary import Vocabulary, estimate_vocabulary_capacity
from groundling.act.policy import Policy
from groundling.act.reporting import EvaluationReport
from groundling.act.talar import reporting as talar_reporting
from groundling.act.talar.language_trainer import LanguageTrainer, resolve_code_type
from groundling.act.talar.network import CodeConditionedNetwork
from groundling.act.talar.task_language import CODE_TYPES, TaskLanguage
from groundling.act.training.config import build_training_config, resolve_method
from groundling.act.training.env_profile import EnvProfile, check_env_compatible, profile_env
from groundling.act.training.history import TrainingHistory
from groundling.act.training.objectives import ALGORITHMS
from groundling.act.training.source import build_training_source
from groundling.act.training.trainer import PolicyTrainer
from groundling.core.batch import Teacher
from groundling.core.job import Learner
from groundling.core.model_store import SavedModel
from groundling.data.reading import Data
from groundling.data.schema import Row
from groundling.errors import InputError, NotFittedError, create_unknown_name_error
from groundling.nn.seeding import limit_torch_threads, use_seed
from groundling.nn.weights import get_weights, load_weights
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline
from groundling.text.embedding_cache import EmbeddingCache
from groundling.text.sentence_encoder import DEFAULT_ENCODER

NETWORKS: dict[str, Callable[[NetworkConfig], PolicyNetwork]] = {
    "compact": CompactNetwork,
    "paper": GatedAttentionNetwork,
}
FUSIONS = ("spatial", "gated", "concat")
MAX_TRIPLE_STEPS = 20_000  # environment steps that talar may take to collect triples
SETTING_MAXIMA = {"steps": math.inf, "environments": 8192, "epochs": 100, "discount": 1, "learning_rate": 1}

type EnvArguments = Mapping[str, Any] | None


@dataclass(kw_only=True, eq=False)
class Agent(Learner):
    """Learn to follow the missions of a Gymnasium environment, after Chaplot et al. (2018).

    A mission is the instruction text in each observation. A setting left at None is chosen to suit the
    environment. `seed`, `minutes` and `workers` are described under `Learner`.

    Args:
        method: The training algorithm: "ppo", "a2c", "clone" (behavior cloning), "dagger" or "talar".
            "auto" selects "dagger" with a teacher, "clone" with demonstrations, and otherwise "ppo".
            "talar" first learns a task language of discrete codes, and then selects as "auto" does.
        network: "compact", or "paper" for the published network, which takes a single image.
        fusion: How the mission is combined with the observation: "spatial", "gated" or "concat". The
            default is "spatial", or "gated" with the paper's network.
        mission: The key of the mission in an observation.
        steps: The number of environment steps in one call of `fit` or `teach`. If None, training uses all
            of `minutes`; with neither, 500,000 steps, or fewer on few demonstrations.
        environments: The number of environment instances that are stepped in parallel.
        epochs: The number of optimization passes over each rollout.
        discount: The discount factor of future rewards.
        learning_rate: The peak learning rate.
        sample: Whether the trained policy samples its actions, instead of taking the most probable one.
        code: With "talar", the representation of a mission that the policy receives: "pointer",
            "predicates", or one of the baselines "autoencoder", "one-hot", "frozen" and "trained". "auto"
            selects "pointer" if the state has a row per object, and otherwise "predicates".
        encoder: With "talar", the sentence encoder with which missions are translated into codes.
    """

    name: ClassVar[str] = "act"
    methods: ClassVar[tuple[str, ...]] = ("auto", *ALGORITHMS, "talar")
    adjustable: ClassVar[tuple[str, ...]] = ("method", "seed", "sample", *SETTING_MAXIMA)

    method: str = "auto"
    network: str = "compact"
    fusion: str | None = None
    mission: str = "mission"
    steps: int | None = None
    environments: int | None = None
    epochs: int | None = None
    discount: float | None = None
    learning_rate: float | None = None
    sample: bool = False
    code: str = "auto"
    encoder: str = DEFAULT_ENCODER

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fusion = self.fusion or ("gated" if self.network == "paper" else FUSIONS[0])
        for name, choices in (("network", NETWORKS), ("fusion", FUSIONS), ("code", CODE_TYPES)):
            if (choice := getattr(self, name)) not in choices:
                raise create_unknown_name_error(name, choice, choices)
        for name, maximum in SETTING_MAXIMA.items():
            if (value := getattr(self, name)) is not None and not 0 < value <= maximum:
                upper_bound = f" and at most {maximum}" if maximum < math.inf else ""
                raise InputError(f"{name} must be greater than 0{upper_bound}, got {value}")
        if self.network == "paper" and self.fusion == "spatial":
            raise InputError("network 'paper' does not support fusion 'spatial'; choose gated or concat")
        if self.method == "talar" and (self.network, self.fusion) != ("compact", FUSIONS[0]):
            raise InputError("method 'talar' has its own network; omit network and fusion")

    @property
    def saved_settings(self) -> dict[str, Any]:
        """The settings to save. They exclude `steps`, which like `minutes` limits a single run."""
        return {name: value for name, value in super().saved_settings.items() if name != "steps"}

    def _reset_state(self) -> None:
        self._network: PolicyNetwork | None = None
        self._history = TrainingHistory()

    def fit(
        self,
        env: Any,
        arguments: EnvArguments = None,
        *,
        teacher: Teacher | str | None = None,
        demos: Data = None,
        triples: Data = None,
    ) -> Self:
        """Train a new policy, discarding any earlier one. An interrupted run resumes from its checkpoint.

        Args:
            env: A Gymnasium id, `module:Id`, a function that creates an environment or its `module:name`,
                or an environment instance to copy.
            arguments: Keyword arguments for creating the environment.
            teacher: A function `(env, observation)` that returns the correct action, or its `module:name`.
            demos: Demonstrations to clone: a table with one row per step, or a Minari directory.
            triples: For "talar", the data for the task language: rows of `before`, `after` and `text`, or
                a teacher that is used only to collect them.

        Returns:
            The agent itself.

        Raises:
            InputError: If the environment is unsupported or fails, or the inputs do not suit `method`. The
                agent is then unchanged.
        """
        new_agent = type(self)(**self.settings).teach(
            env, arguments, teacher=teacher, demos=demos, triples=triples
        )
        vars(self).update(vars(new_agent))
        return self

    def teach(
        self,
        env: Any,
        arguments: EnvArguments = None,
        *,
        teacher: Teacher | str | None = None,
        demos: Data = None,
        triples: Data = None,
    ) -> Self:
        """Continue training, in the same environment or another with the same spaces.

        Args:
            env: The environment, as for `fit`.
            arguments: Keyword arguments for creating the environment.
            teacher: A function that returns the correct action, as for `fit`.
            demos: Demonstrations to clone, as for `fit`.
            triples: Data for the task language, as for `fit`. It is accepted only in the first training.

        Returns:
            The agent itself.

        Raises:
            InputError: As for `fit`, or if the spaces differ. The agent is then unchanged.
        """
        start_time = time.monotonic()
        env_factory = EnvFactory.from_target(env, arguments)
        method = resolve_method(self.method, teacher is not None, demos is not None)
        language = self._task_language
        learns_language = self.method == "talar" and not language
        if learns_language and self._network:
            raise InputError("this agent was trained on words, not codes; fit a new one with method 'talar'")
        has_unused_settings = not language and (self.code, self.encoder) != ("auto", DEFAULT_ENCODER)
        if not learns_language and (triples is not None or has_unused_settings):
            raise InputError(
                "encoder, code and triples apply only when a task language is first learned; "
                "omit them, or choose talar as the method of a new agent"
            )
        self._apply_encoder_setting()
        with closing(env_factory.make_env()) as env_instance:
            if self._network:
                check_env_compatible(env_factory, env_instance, self._network.config)
            deadline = Deadline.from_minutes(self.minutes).take_fraction(0.2)
            profile = profile_env(env_factory, env_instance, self.mission, deadline)
            specs = self._network.config.observation_specs if self._network else profile.observation_specs
            training_source = build_training_source(
                env_factory,
                env_instance,
                profile._replace(observation_specs=specs),
                self.mission,
                teacher,
                demos,
            )
        training_config = build_training_config(self.settings, method, training_source, profile.horizon)
        history = deepcopy(self._history)
        history.words += Vocabulary(history.words).find_unknown_words(training_source.missions)
        network_config = self._resolve_network_config(
            profile, estimate_vocabulary_capacity(len(history.words))
        )
        sample_states = None
        if learns_language:
            code_type = resolve_code_type(self.code, specs)
            deadline = Deadline.from_minutes(self.minutes).take_fraction(0.4)
            language_trainer = LanguageTrainer(
                env_factory,
                network_config,
                code_type,
                EmbeddingCache(self.encoder),
                self.seed,
                self.workers,
                deadline,
            )
            max_steps = int(min(MAX_TRIPLE_STEPS, max(training_config.max_steps / 4, MAX_TRIPLE_STEPS / 10)))
            language, step_count, sample_states = language_trainer.train_language(
                teacher if triples is None else triples, training_source.demonstrations, max_steps
            )
            history.methods = [f"{code_type} codes"]
            history.language_steps = profile.step_count + step_count
        with limit_torch_threads():
            network = self._initialize_network(profile, network_config, language, sample_states)
            trainer = PolicyTrainer(env_factory, training_source, network, training_config, history)
            self._history = trainer.train_policy(self.workers, start_time)
            self._network = deepcopy(network)
        return self

    def policy(self) -> Policy:
        """Create a policy, which needs no environment and is unaffected by later training.

        Returns:
            A callable from an observation to an action. Call its `reset` at the start of each episode.
        """
        return Policy(self._fitted_network, self.sample, self.seed)

    @torch.no_grad()
    def maps(self, observations: Sequence[Any]) -> NDArray[np.float32]:
        """Compute the mission-gated feature maps, which an Explainer can analyze.

        Args:
            observations: Observations as the environment returns them.

        Returns:
            An array of shape (observations, units, height, width).

        Raises:
            InputError: If the agent has no image or grid input, or uses "concat" fusion.
        """
        network = self._fitted_network
        observation_count = len(observations)
        if not observation_count:
            raise InputError("observations is empty; pass a list of at least one observation")
        episode_steps = torch.zeros(observation_count, dtype=torch.int64)
        previous_actions = torch.zeros(observation_count, network.config.action_spec.output_size)
        inputs = network.build_inputs([*observations], episode_steps, previous_actions)
        return network.compute_feature_maps(inputs).numpy()

    def without(self, units: Sequence[int]) -> Self:
        """Ablate feature maps in a copy of the agent.

        Args:
            units: The indices of the maps, along axis 1 of the result of `maps`.

        Returns:
            A copy whose policy ignores those maps.
        """
        ablated_agent = deepcopy(self)
        try:
            ablated_agent._fitted_network.ablate_units(units)
        except IndexError:
            raise InputError(
                f"units must be indices of the feature maps that maps() returns, got {[*units]}"
            ) from None
        return ablated_agent

    def translate(self, missions: Sequence[str]) -> list[list[int] | None]:
        """Translate missions into the task language of a "talar" agent.

        Args:
            missions: The sentences to translate.

        Returns:
            For each mission, the value of each predicate and argument. With `code="one-hot"`, a sentence
                that was not in training gives None.
        """
        return self._code_network.language.translate_missions(
            [missions] if isinstance(missions, str) else missions
        )

    def manager(
        self, env: Any, arguments: EnvArguments = None, *, picks: str = "codes", patience: int = 10
    ) -> Callable[[], Any]:
        """Wrap an environment for a high-level Agent, whose actions are instructions to this "talar" agent.

        Args:
            env: The environment, as for `fit`.
            arguments: Keyword arguments for creating the environment.
            picks: "codes" for one high-level action per code, or "sentences" for one per training
                sentence.
            patience: The timeout of an instruction, in steps. It also ends at a nonzero reward or a new
                success flag.

        Returns:
            A function that creates the wrapped environment, to pass to another Agent's `fit`.
        """
        from groundling.act.talar.hierarchical_env import HierarchicalEnv

        network = self._code_network
        env_factory = EnvFactory.from_target(env, arguments)
        sentences = network.language.sentences
        instruction_sets = {
            "codes": [
                sentences[indices[0]] for indices in network.language.sentence_indices_by_code.values()
            ],
            "sentences": sentences,
        }
        if picks not in instruction_sets:
            raise create_unknown_name_error("value of picks", picks, instruction_sets)
        if patience < 1:
            raise InputError(f"patience must be at least 1 step, got {patience}")
        with closing(env_factory.make_env()) as env_instance:
            check_env_compatible(env_factory, env_instance, network.config)

        def make_hierarchical_env() -> Any:
            return HierarchicalEnv(env_factory, network, instruction_sets[picks], patience)

        make_hierarchical_env.__name__ = f"{env_factory.name}, by {picks}"
        return make_hierarchical_env

    def evaluate(
        self,
        env: Any,
        arguments: EnvArguments = None,
        *,
        episodes: int = 500,
        clips: int = 0,
        control: bool = True,
    ) -> EvaluationReport:
        """Measure the success rate on episodes whose seeds are disjoint from the training seeds.

        Args:
            env: The environment, as for `fit`.
            arguments: Keyword arguments for creating the environment.
            episodes: The number of episodes.
            clips: The number of episodes to record as video clips.
            control: Whether to repeat up to 500 episodes with shuffled missions, as a baseline.

        Returns:
            A report with the overall metrics, whose `rows` has one row per mission.
        """
        network = self._fitted_network
        env_factory = EnvFactory.from_target(env, arguments)
        if not 0 < episodes <= 10**6:
            raise InputError(f"episodes must be between 1 and 1,000,000, got {episodes}")
        with closing(env_factory.make_env()) as env_instance:
            check_env_compatible(env_factory, env_instance, network.config)
        evaluator = PolicyEvaluator(env_factory, network, self.sample, self.environments or EPISODES_PER_TASK)
        results, shuffled_results = evaluator.evaluate_policy(episodes, control, self.seed, self.workers)
        clip_frames = evaluator.record_clips(reporting.select_clip_episodes(results, clips)) if clips else {}
        return reporting.build_evaluation_report(
            env_factory.name, network, set(self._history.missions), results, shuffled_results, clip_frames
        )

    def predict(self, env: Any, arguments: EnvArguments = None, *, episodes: int = 500) -> list[Row]:
        """Evaluate the policy, without the shuffled-mission baseline.

        Args:
            env: The environment, as for `fit`.
            arguments: Keyword arguments for creating the environment.
            episodes: The number of episodes.

        Returns:
            One row per mission, with its episode count and success rate.
        """
        return self.evaluate(env, arguments, episodes=episodes, control=False).rows

    @property
    def summary(self) -> Report:
        """A report of the training metrics and notes, without plots."""
        history = self._history
        metrics: dict[str, float] = {
            "steps": history.steps,
            "seconds": round(history.seconds),
            "steps_per_second": round(history.steps / max(history.seconds, 1e-9)),
            "weights": sum(weights.numel() for weights in self._fitted_network.parameters()),
            "words": len(history.words),
        }
        notes = []
        if history.resumed_at:
            notes.append(f"Training went on from a checkpoint at step {history.resumed_at:,}.")
        if language := self._task_language:
            metrics |= {"steps_for_triples": history.language_steps}
            metrics |= talar_reporting.compute_language_metrics(language)
            notes += talar_reporting.list_language_warnings(language)
        return Report(f"Agent, by {' and then '.join(history.methods)}", metrics, notes)

    def report(self, *scores: EvaluationReport) -> Report:
        """Build a report with learning curves and plots of the gates or the task language.

        Args:
            *scores: Results of `evaluate` to include.

        Returns:
            The report.
        """
        summary = self.summary
        missions = [row["mission"] for report in scores for row in report.rows]
        sections = [reporting.build_success_table(scores)] if scores else []
        sections += reporting.build_learning_curves(self._history)
        if self._task_language:
            sections += talar_reporting.build_language_sections(self._code_network)
        else:
            sections += reporting.build_gate_plots(self._fitted_network, self._history.missions, missions)
        notes = [note for report in (summary, *scores) for note in report.notes]
        sections += [section for report in scores for section in report.sections]
        return replace(summary, notes=notes, sections=sections)

    @property
    def _fitted_network(self) -> PolicyNetwork:
        if self._network is None:
            raise NotFittedError("Agent is not fitted; call fit() with an environment first")
        self._apply_encoder_setting()
        return self._network

    def _apply_encoder_setting(self) -> None:
        """Apply `encoder`, which may have been set to the model's directory since loading."""
        if self._task_language:
            self._task_language.embeddings.encoder.name = self.encoder

    @property
    def _task_language(self) -> TaskLanguage | None:
        return self._network.language if isinstance(self._network, CodeConditionedNetwork) else None

    @property
    def _code_network(self) -> CodeConditionedNetwork:
        if not isinstance(network := self._fitted_network, CodeConditionedNetwork):
            raise InputError("this agent has no task language; fit one with method='talar' (--method talar)")
        return network

    def _resolve_network_config(self, profile: EnvProfile, vocabulary_capacity: int) -> NetworkConfig:
        """Return a new config, or the current one with a capacity of at least `vocabulary_capacity` words."""
        if self._network:
            return replace(
                self._network.config,
                vocabulary_capacity=max(vocabulary_capacity, self._network.config.vocabulary_capacity),
            )
        return NetworkConfig(
            self.network,
            str(self.fusion),
            self.mission,
            profile.observation_specs,
            profile.action_spec,
            vocabulary_capacity,
        )

    def _initialize_network(
        self,
        profile: EnvProfile,
        network_config: NetworkConfig,
        language: TaskLanguage | None,
        sample_states: torch.Tensor | None,
    ) -> PolicyNetwork:
        """Build a network with the current weights or, if there are none, fit its input normalization."""
        previous_network = self._network
        network = _build_network(network_config, language, self.seed)
        if sample_states is not None:
            network.fit_input_scale([sample_states])
        elif not previous_network:
            network.fit_input_scale(
                network.preprocess_observations(
                    [
                        spec.encode_observations(profile.observations)
                        for spec in network_config.observation_specs
                    ]
                )
            )
        elif language:
            network.load_state_dict(previous_network.state_dict())
        else:
            network.embedding.weight.data[: previous_network.config.vocabulary_capacity + 1] = (
                previous_network.embedding.weight.data
            )
            network.load_state_dict(
                previous_network.state_dict() | {"embedding.weight": network.embedding.weight}
            )
        return network

    def _get_state(self) -> dict[str, Any]:
        network = self._fitted_network
        return {
            "config": network.config,
            "language": self._task_language,
            "weights": get_weights(network),
            "history": self._history,
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        if language := state["language"]:
            self.encoder = language.embeddings.restore_encoder_name(self.encoder)
        self._network = _build_network(state["config"], language, 0)
        self._history = state["history"]
        load_weights(self._network, state["weights"])
        self._network.vocabulary = Vocabulary(self._history.words)

    def _migrate_state(self, model: SavedModel) -> dict[str, Any]:
        return migrate_state(model)


def _build_network(network_config: NetworkConfig, language: TaskLanguage | None, seed: int) -> PolicyNetwork:
    with use_seed(seed):
        return (
            CodeConditionedNetwork(network_config, language)
            if language
            else NETWORKS[network_config.architecture](network_config)
        )
