"""The Segmenter: segmentation of episodes into labeled skills from a few annotations, and planning."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np

from groundling.core.cross_validation import format_title, partition, split_folds
from groundling.core.job import Job
from groundling.core.model_store import SavedModel
from groundling.data.episodes.annotations import build_span_rows
from groundling.data.episodes.demonstrations import Demonstrations
from groundling.data.episodes.episode import Episode, EpisodePrediction, Span, TimeSeries
from groundling.data.prior_table import load_prior_rows
from groundling.data.reading import Data
from groundling.data.schema import Row, truncate_repr
from groundling.data.serialization import serializable
from groundling.errors import InputError, create_unknown_name_error
from groundling.nn.model_names import restore_saved_name
from groundling.reporting.report import Report
from groundling.runtime.parallel import parallel_map
from groundling.runtime.progress import Deadline, track_progress
from groundling.segment import active_learning, episode_buffer, reporting
from groundling.segment.features.featurizer import fit_featurizer
from groundling.segment.labels.label_templates import MAX_SKILLS, get_label_key
from groundling.segment.migration import migrate_state
from groundling.segment.policy import plan_retrieval
from groundling.segment.policy.hierarchical_policy import HierarchicalPolicy, ParsedDemonstration
from groundling.segment.policy.runner import Policy
from groundling.segment.policy.sl3 import DEFAULT_PRETRAINED, Sl3Policy
from groundling.segment.reporting import EpisodeResult
from groundling.segment.skill_model import MAX_CONFIDENCE, Segmentation, SkillModel
from groundling.segment.training import priors

STEPS_PER_TASK = 25_000  # episode steps in one task of the parallel map
PSEUDO_LABELED_EPISODE_COUNT = 24

# `data` does not depend on jobs, so its classes are registered here. Input file details are not saved.
serializable("segment.span", {"start": "start", "end": "end", "text": "text"})(Span)
serializable(
    "segment.time_series",
    {"numbers": "numbers", "channels": "channels", "codes": "codes", "symbols": "symbols", "times": "times"},
)(TimeSeries)
serializable(
    "segment.episode",
    {
        "name": "name",
        "steps": "steps",
        "actions": "actions",
        "goal": "goal",
        "plan": "plan",
        "spans": "spans",
        "fps": "fps",
        "times": "times",
        "location": None,
        "trim_reasons": None,
    },
)(Episode)


@dataclass(kw_only=True, eq=False)
class Segmenter(Job):
    """Segments demonstrations into labeled skills, and plans and executes goals with those skills.

    Each row is an episode, with the column `episode` and, optionally, `steps`, `actions`, `goal`, `plan`,
    `spans` and `fps`. Training alternates alignment, labeling and refitting on a semi-Markov lattice, as
    in Sharma, Torralba and Andreas, "Skill Induction and Planning with Latent Language" (2022).

    Args:
        method: `"lattice"` labels segments from annotated sentences, and acts with two small networks.
            `"sl3"` is the published design, in which a T5 labels, plans and acts; it needs symbolic
            `actions`.
        features: Names or glob patterns of the signals to use. Empty selects all but the auxiliary ones,
            such as rewards and done flags.
        skills: The number of skills to discover when no episode is annotated, from 1 to 256. None selects
            up to 12 automatically.
        pretrained: The T5 model of `method="sl3"`, as a Hugging Face id or a directory.
        prior: Rows, or the path of a table, with the columns `context`, `label` and `probability`: the
            probability that the step `label` follows the step `context`.
        seed: The random seed.
        top: The number of ranked `alternatives` for each span or plan; 0 lists none.
        minutes: The time limit of each training call, or None for no limit.
        workers: The number of parallel workers, or None for one per core.
    """

    name: ClassVar[str] = "segment"
    methods: ClassVar[tuple[str, ...]] = ("lattice", "sl3")
    explanations: ClassVar[tuple[str, ...]] = ("span_confidence",)

    method: str = "lattice"
    features: Sequence[str] = ()
    skills: int | None = None
    pretrained: str = DEFAULT_PRETRAINED
    prior: Any = None

    def __post_init__(self) -> None:
        self.features = (self.features,) if isinstance(self.features, str) else tuple(self.features or ())
        if self.skills is not None and not 1 <= self.skills <= MAX_SKILLS:
            raise InputError(f"skills must be between 1 and {MAX_SKILLS}, got {self.skills}")
        self.prior = None if self.prior is None else load_prior_rows(self.prior)
        super().__post_init__()

    def _reset_state(self) -> None:
        self._episodes: list[Episode] = []
        self._skill_model: SkillModel | None = None
        self._policy_model: HierarchicalPolicy | Sl3Policy | None = None

    def _read_episodes(self, rows: Data) -> list[Episode]:
        episodes = Demonstrations.from_data(rows, self.features).episodes
        episode_buffer.check_features(episodes, self.features)
        return episodes

    def _select_signals(self, episode: Episode) -> Episode:
        """Keep the channels that the model was trained on, which an older model's `features` may not name."""
        return episode_buffer.select_channels(
            episode, self.features, episode_buffer.get_auxiliary_names(self._episodes)
        )

    def _fit(self, rows: Data) -> None:
        self.teach(rows)

    def teach(self, rows: Data) -> Self:
        """Refit on the retained episodes and `rows`. New annotations of an episode replace its old ones.

        Args:
            rows: Episodes, with or without annotations.

        Returns:
            This Segmenter.
        """
        return self._fit_episodes(self._read_episodes(rows))

    def _fit_episodes(self, new_episodes: Sequence[Episode]) -> Self:
        deadline = Deadline.from_minutes(self.minutes)
        skill_model = policy_model = None
        episodes = episode_buffer.select_retained_episodes(
            self._episodes, new_episodes, self.features, self.seed
        )
        if demonstrations := [episode for episode in episodes if len(episode)]:
            skill_deadline = deadline.take_fraction(0.2 if self.method == "sl3" else 1)
            skill_model = SkillModel.fit(
                demonstrations,
                self.features,
                self.skills,
                self.seed,
                skill_deadline,
                self.workers,
                self.prior or (),
            )
            if not self.features and (
                names := episode_buffer.get_auxiliary_names([*new_episodes, *self._episodes])
            ):
                skill_model.featurizer.notes.append(
                    f"Left out {truncate_repr(names)}, which are outcomes or annotations; "
                    "name them in --features to use them."
                )
            if self.method == "sl3":
                policy_model = Sl3Policy.fit(
                    [*_segment_episodes(skill_model, demonstrations)],
                    skill_model.label_generator.is_free_text,
                    self.pretrained,
                    self.seed,
                    deadline,
                )
        self._episodes = episodes
        self._skill_model = skill_model
        self._policy_model = policy_model
        return self

    @property
    def learned(self) -> int:
        """The number of training episodes."""
        plan_only_count = sum(not len(episode) for episode in self._episodes)
        return plan_only_count + (self._skill_model.episode_count if self._skill_model else 0)

    def _get_or_fit_policy_model(self) -> HierarchicalPolicy | Sl3Policy | None:
        """Return the policy model. That of `method="lattice"` is trained on first use."""
        if (
            self._skill_model
            and not self._policy_model
            and any(e.actions or (e.goal and len(e)) for e in self._episodes)
        ):
            segmentations = _segment_episodes(
                self._skill_model, [episode for episode in self._episodes if len(episode)]
            )
            demonstrations = [
                ParsedDemonstration(s.encoded.episode, s.bounds, s.calls) for s in segmentations
            ]
            self._policy_model = HierarchicalPolicy.fit(
                demonstrations, self.seed, Deadline.from_minutes(self.minutes)
            )
        return self._policy_model

    def policy(self, goal: str = "") -> Policy:
        """Return a policy that executes `goal`.

        Args:
            goal: A sentence like those in the training episodes' `goal`.

        Returns:
            A callable that maps an observation, in the format of `steps`, to an action, in the format of
                `actions`. Its `instruction` is the current subgoal, `done` is true after the last subgoal,
                and `reset()` restarts it.

        Raises:
            InputError: No training episode has `actions`.
        """
        if not any(episode.actions for episode in self._episodes):
            raise InputError("no training episode has `actions`; fit or teach episodes that have them")
        policy_model = self._get_or_fit_policy_model()
        assert policy_model and self._skill_model
        return Policy(
            partial(policy_model.execute_goal, goal)
            if isinstance(policy_model, Sl3Policy)
            else partial(policy_model.execute_goal, goal, self._skill_model.label_generator)
        )

    def _predict_plan(self, goal: str) -> EpisodePrediction:
        count = max(self.top, 1)
        plans = plan_retrieval.retrieve_plans(
            goal, [episode for episode in self._episodes if not len(episode)], count
        )
        if (
            self._skill_model
            and any(e.goal and len(e) for e in self._episodes)
            and (policy_model := self._get_or_fit_policy_model())
        ):
            plans += (
                [policy_model.generate_plan(goal)]
                if isinstance(policy_model, Sl3Policy)
                else policy_model.generate_plans(goal, self._skill_model.label_generator, count)
            )
        confidences = {
            tuple(plan): round(min(confidence, MAX_CONFIDENCE), 4)
            for plan, confidence in sorted(plans, key=lambda p: p[1])
            if plan
        }
        ranked = sorted(confidences, key=lambda plan: -confidences[plan])
        alternatives = [{"plan": list(plan), "confidence": confidences[plan]} for plan in ranked[: self.top]]
        if not ranked:
            return EpisodePrediction()
        return EpisodePrediction((), (), ranked[0], confidences[ranked[0]], alternatives)

    def _predict_episode(self, episode: Episode) -> tuple[EpisodePrediction, list[int]]:
        """Return the prediction for `episode`, and the skill of each predicted span."""
        if not len(episode):
            needs_plan = episode.goal and not episode.plan
            return self._predict_plan(episode.goal) if needs_plan else EpisodePrediction(), []
        if episode.is_fully_labeled or not self._skill_model:
            return EpisodePrediction(episode.spans, [1.0] * len(episode.spans)), []
        segmentation = self._skill_model.segment_episode(self._select_signals(episode))
        if isinstance(self._policy_model, Sl3Policy):
            segmentation = self._skill_model.apply_labels(
                segmentation, self._policy_model.generate_labels(segmentation)
            )
        return self._skill_model.build_prediction(segmentation, self.top), [
            segment.skill for segment in segmentation.segments
        ]

    def _predict_in_parallel(self, episodes: Sequence[Episode]) -> list[tuple[EpisodePrediction, list[int]]]:
        if any(not len(episode) and episode.goal and not episode.plan for episode in episodes):
            self._get_or_fit_policy_model()
        tasks: dict[str, list[Episode]] = {}
        task: list[Episode] = []
        step_count = STEPS_PER_TASK
        for index, episode in enumerate(episodes):
            if step_count >= STEPS_PER_TASK:
                task = tasks.setdefault(f"episodes from {index + 1}", [])
                step_count = 0
            task.append(episode)
            step_count += len(episode) + 100
        batches = parallel_map(
            lambda batch: [*map(self._predict_episode, batch)], tasks, self.workers, "Cutting", threads=True
        )
        return [output for batch in batches for output in batch]

    def predict_episodes(self, rows: Demonstrations) -> list[EpisodePrediction]:
        """Predict without building output rows, for a caller that writes the results itself.

        Args:
            rows: The demonstrations to segment.

        Returns:
            One prediction for each episode, in order.
        """
        return [prediction for prediction, _ in self._predict_in_parallel(self._read_episodes(rows))]

    def fill(self, rows: Data) -> Iterator[Row]:
        demonstrations = Demonstrations.from_data(rows, self.features)
        self.check_clashes(demonstrations)
        for source in demonstrations.build_output_sources(self.predict_episodes(demonstrations), self.top):
            yield from source.iterate_rows()

    def span_table(self, rows: Data) -> list[Row]:
        """Predict the spans of `rows`, as a table to correct and pass to `groundling.annotate`.

        Args:
            rows: The episodes to segment.

        Returns:
            One row for each span.
        """
        demonstrations = Demonstrations.from_data(rows, self.features)
        return list(build_span_rows(demonstrations.episodes, self.predict_episodes(demonstrations)))

    def _evaluate_episodes(self, tests: Sequence[Episode]) -> list[EpisodeResult]:
        annotated = [episode for episode in self._episodes if episode.sentences]
        training_hashes = {*map(episode_buffer.hash_episode, annotated)}
        plans = sorted((episode.sentences for episode in annotated), key=len)
        baseline_plan = plans[len(plans) // 2] if plans else []
        results = []
        outputs = self._predict_in_parallel([replace(test, spans=(), plan=()) for test in tests])
        for test, (prediction, predicted_skills) in zip(
            map(self._select_signals, tests), outputs, strict=True
        ):
            expected_skills = [-1] * len(test.sentences)
            if self._skill_model:
                expected_skills = self._skill_model.classify_sentences(test, test.sentences)
                if prediction.plan:
                    predicted_skills = self._skill_model.classify_sentences(test, prediction.plan)
            is_in_training = episode_buffer.hash_episode(test) in training_hashes
            results.append(
                EpisodeResult(
                    test, prediction, expected_skills, predicted_skills, baseline_plan, is_in_training
                )
            )
        return results

    def evaluate(self, rows: Data) -> Report:
        """Predict the annotated episodes of `rows` with their spans and plans hidden, and score the result.

        Args:
            rows: Test episodes. Those with neither `spans` nor `plan` are not scored.

        Returns:
            A report with step accuracy, span and boundary F1, plan accuracy and their baselines.

        Raises:
            InputError: No episode is annotated.
        """
        demonstrations = Demonstrations.from_data(rows, self.features)
        if not (tests := [episode for episode in self._read_episodes(demonstrations) if episode.sentences]):
            raise InputError("no test episode has spans or a plan; annotate at least one")
        report = reporting.build_evaluation_report(
            self._skill_model, self._evaluate_episodes(tests), "Segmenter: test"
        )
        report.notes.extend(demonstrations.trim_notes)
        return report

    def cross_validate(self, rows: Data, folds: int) -> Report:
        """Hold out each fold of annotated episodes, with their duplicates, and train on all other episodes.

        Args:
            rows: Episodes, with or without annotations.
            folds: The number of folds, from 2 to the number of distinct annotated episodes.

        Returns:
            A report with the metrics of `evaluate`, pooled over the folds.
        """
        episodes = self._read_episodes(rows)
        keys = [episode_buffer.hash_episode(episode) for episode in episodes]
        annotated_keys = [
            *dict.fromkeys(key for key, episode in zip(keys, episodes, strict=True) if episode.sentences)
        ]
        masks = split_folds(len(annotated_keys), folds, self.seed, "annotated episodes")
        settings: dict[str, Any] = self.settings | {"minutes": self.minutes and self.minutes / folds}
        results = []
        for is_test in track_progress(masks, "Folds"):
            test_keys = set(partition(annotated_keys, is_test)[1])
            train_episodes, test_episodes = partition(episodes, np.array([key in test_keys for key in keys]))
            segmenter = Segmenter(**settings)._fit_episodes(train_episodes)
            results += segmenter._evaluate_episodes(
                [episode for episode in test_episodes if episode.sentences]
            )
        return reporting.build_evaluation_report(self._skill_model, results, format_title(self, folds))

    def report(self, rows: Data = ()) -> Report:
        """Describe the learned skills and the predictions for `rows`.

        Args:
            rows: Episodes to predict and display.

        Returns:
            A report with timelines, the table of skills and the least confident episodes.
        """
        episodes = self._read_episodes(rows)
        predictions = [
            (self._select_signals(episode), prediction)
            for episode, (prediction, _) in zip(episodes, self._predict_in_parallel(episodes), strict=True)
        ]
        return reporting.build_model_report(self._skill_model, self._episodes, predictions)

    def suggest(self, rows: Data, count: int = 5) -> list[Row]:
        """Select the episodes to annotate next. The Segmenter need not be fitted.

        Args:
            rows: Episodes, with or without annotations.
            count: The maximum number of episodes to select.

        Returns:
            Rows, best first, with the `episode` name, its `length` in steps, and its `gain`: the fraction
                by which it reduces the distance from uncertain frames to the nearest annotated frame.
        """
        if count < 1:
            raise InputError(f"count must be at least 1, got {count}")
        episodes = [self._select_signals(episode) for episode in self._read_episodes(rows) if len(episode)]
        annotated = [
            episode for episode in (*self._episodes, *episodes) if episode.sentences and len(episode)
        ]
        annotated_hashes = {*map(episode_buffer.hash_episode, annotated)}
        unannotated = [
            episode for episode in episodes if episode_buffer.hash_episode(episode) not in annotated_hashes
        ]
        if not unannotated:
            return []
        sample = episode_buffer.select_retained_episodes(
            [], [*annotated, *unannotated], self.features, self.seed
        )
        skill_model = self._skill_model if annotated else None
        training_keys = {(episode_buffer.hash_episode(e), *e.spans, *e.plan) for e in self._episodes}
        if any((episode_buffer.hash_episode(e), *e.spans, *e.plan) not in training_keys for e in annotated):
            deadline = Deadline.from_minutes(self.minutes)
            skill_model = SkillModel.fit(sample, self.features, None, self.seed, deadline, self.workers)
        featurizer = skill_model.featurizer if skill_model else fit_featurizer(sample, self.features)
        return [
            {"episode": unannotated[index].name, "gain": round(gain, 4), "length": len(unannotated[index])}
            for index, gain in active_learning.rank_episodes(
                unannotated, annotated, featurizer, skill_model, count, self.seed
            )
        ]

    def compute_signal_preview(self, episode: Episode) -> list[list[float]]:
        """Return a few signals of an episode, for plotting.

        Args:
            episode: An episode that has steps.

        Returns:
            One list of values in [0, 1] for each signal; no list if the Segmenter is not fitted.
        """
        return (
            reporting.compute_signal_preview(self._skill_model, self._select_signals(episode))
            if self._skill_model
            else []
        )

    @property
    def library(self) -> dict[str, list[str]]:
        """The paraphrases of each skill, by skill name. "…" stands for an argument."""
        if not self._skill_model:
            return {}
        label_generator = self._skill_model.label_generator
        library: dict[str, list[str]] = {}
        for paraphrases in chain.from_iterable(
            map(label_generator.group_paraphrases, sorted(label_generator.sentences_by_skill))
        ):
            library[paraphrases[0]] = [*dict.fromkeys(library.get(paraphrases[0], []) + paraphrases)]
        return library

    def rename(self, names: Mapping[str, str]) -> Self:
        """Rename skills. Labels that get the same name become one skill.

        The names persist through `teach`: if no retained episode is annotated, a few of them take their
        predicted spans as annotations.

        Args:
            names: The new name by current name, such as `{"skill 1": "reach"}`.

        Returns:
            This Segmenter.

        Raises:
            InputError: A current name is not in `library`, or a new name is blank.
        """
        labels = {label for paraphrases in self.library.values() for label in paraphrases if "…" not in label}
        for old, new in names.items():
            if old not in labels:
                raise create_unknown_name_error("skill", old, labels)
            if not new.strip():
                raise InputError(f"the new name of {old!r} is blank; pass a nonempty label")
        if self._skill_model and names:
            names = _add_spellings(names, [*labels, *priors.list_steps(self.prior or ())])
            episodes = self._episodes
            if not any(episode.sentences for episode in episodes if len(episode)):
                spans = [
                    self._predict_episode(episode)[0].spans
                    for episode in episodes[:PSEUDO_LABELED_EPISODE_COUNT]
                ]
                pseudo_labeled = [replace(e, spans=s) for e, s in zip(episodes, spans, strict=False)]
                episodes = pseudo_labeled + episodes[len(spans) :]
            self._episodes = [episode_buffer.relabel_episode(episode, names) for episode in episodes]
            self._skill_model = self._skill_model.rename_labels(names)
            self.prior = self.prior and priors.rename_steps(self.prior, names)
            if isinstance(self._policy_model, Sl3Policy):
                self._policy_model = self._policy_model.rename_labels(names)
            new_keys = {get_label_key(names.get(text, text)) for text in labels}
            if len(new_keys) < len({*map(get_label_key, labels)}):  # some labels were merged
                self._fit_episodes([])
        return self

    def _get_state(self) -> dict[str, Any]:
        return {
            "actor": self._policy_model,
            "library": self._skill_model,
            "episodes": self._episodes,
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        self._episodes = state["episodes"]
        self._skill_model = state["library"]
        self._policy_model = state["actor"]
        revision = self._policy_model.revision if isinstance(self._policy_model, Sl3Policy) else None
        self.pretrained = restore_saved_name(self.pretrained, revision, was_loaded=revision is not None)

    def _migrate_state(self, model: SavedModel) -> dict[str, Any]:
        return migrate_state(model)


def _add_spellings(names: Mapping[str, str], texts: Iterable[str]) -> dict[str, str]:
    """Extend `names` to those `texts` that differ from one of its keys only in case or spacing."""
    by_key = {get_label_key(old): new for old, new in names.items()}
    return {text: by_key[key] for text in texts if (key := get_label_key(text)) in by_key} | dict(names)


def _segment_episodes(skill_model: SkillModel, episodes: Sequence[Episode]) -> Iterator[Segmentation]:
    return (
        skill_model.segment_episode(episode, with_probabilities=False)
        for episode in track_progress(episodes, "Parsing")
    )
