"""(SL)^3: Sharma, Torralba and Andreas, "Skill Induction and Planning with Latent Language" (2022).

Instructions are free text throughout. A labeler learns from the annotated segments and generates instructions
for the others; a controller and an executor then learn from them all. To fit two cores, one T5 has all
three roles, there is one round, the executor receives one observation for each instruction, and segments come
from the lattice, not from the executor's scores.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.data.episodes.episode import Episode, TimeSeries
from groundling.data.serialization import serializable
from groundling.errors import InputError, require_torch
from groundling.nn.model_names import get_saved_name
from groundling.runtime.progress import Deadline, track_progress
from groundling.segment.features.symbolic_features import split_identifier
from groundling.segment.labels.label_templates import get_label_key
from groundling.segment.policy.policy_inputs import iterate_leaves
from groundling.segment.policy.runner import PolicyStep, Rollout
from groundling.segment.skill_model import Segmentation

if TYPE_CHECKING:
    from groundling.segment.policy.t5 import RestrictedT5

DEFAULT_PRETRAINED = "google-t5/t5-small"
LABELER_TOKEN_BUDGET = 100_000
POLICY_TOKEN_BUDGET = 500_000
MAX_EPOCHS = 40  # limits training when there are few examples
MAX_LABELED_SEGMENTS = 4000  # distinct segments
MAX_OBSERVATION_WORDS = 10
MAX_INSTRUCTION_TOKENS = 24
BATCH_SIZE = 128
SEPARATOR = "; "


@lru_cache(maxsize=1 << 16)
def _verbalize_symbol(symbol: str) -> str:
    return " ".join(
        word for _, value in iterate_leaves(json.loads(symbol)) for word in split_identifier(value)
    )


def _verbalize_segments(segmentation: Segmentation) -> list[list[str]]:
    actions = segmentation.encoded.episode.actions
    if not (actions and actions.symbols):
        raise segmentation.encoded.episode.build_error(
            "method 'sl3' requires `actions` that are strings or records; use the default method"
        )
    texts = [*map(_verbalize_symbol, actions.decode_symbols())]
    return [texts[start:end] for start, end in pairwise(segmentation.bounds)]


def _build_labeler_prompts(segmentation: Segmentation) -> list[str]:
    """Return a prompt for each segment: its actions without consecutive repeats, then its arguments."""
    texts = (
        SEPARATOR.join(text for text, _ in groupby(actions)) for actions in _verbalize_segments(segmentation)
    )
    arguments = (" ".join(split_identifier(" ".join(call.arguments))) for call in segmentation.calls)
    return [f"label: {text}: {argument_text}" for text, argument_text in zip(texts, arguments, strict=True)]


def _build_executor_prompt(instruction: str, steps: TimeSeries | None, step: int) -> str:
    observation_words = (
        _verbalize_symbol(steps.symbols[steps.codes[step]]).split() if steps and steps.symbols else []
    )
    return f"do: {instruction} see: {' '.join(observation_words[:MAX_OBSERVATION_WORDS])}"


def _normalize_sentence(sentence: str) -> str:
    return " ".join(sentence.replace(SEPARATOR.strip(), ",").split())


def _map_respelled_labels(
    model: RestrictedT5, segmentations: Sequence[Segmentation], is_free_text: bool
) -> dict[str, str]:
    """Return the annotated sentences that the tokenizer changes, by the text that the model writes."""
    labels: dict[str, str] = {}
    for text in dict.fromkeys(
        segment.text for segmentation in segmentations for segment in segmentation.segments if segment.text
    ):
        label = labels.setdefault(model.round_trip(_normalize_sentence(text)), text)
        if not is_free_text and get_label_key(label) != get_label_key(text):
            raise InputError(
                f"the pretrained model's tokenizer cannot tell the labels {label!r} and {text!r} apart; "
                "set pretrained (--pretrained) to a model for their language, or use the default method"
            )
    return {generated: label for generated, label in labels.items() if generated != label}


def _estimate_token_count(pairs: Sequence[tuple[str, str]]) -> int:
    return sum(len(source) + len(target) for source, target in pairs) // 4


@serializable(
    "segment.sl3",
    {
        "pretrained": "pretrained",
        "revision": "revision",
        "actions": "actions",
        "config": "config",
        "tokenizer": "tokenizer",
        "output_token_ids": "writable",
        "weights": "weights",
        "respelled_labels": "respelled_labels",
    },
)
@dataclass(frozen=True)
class Sl3Policy:
    pretrained: str
    revision: str
    actions: dict[str, str]  # each action's JSON text, by its verbalization
    config: str
    tokenizer: str
    output_token_ids: list[int]
    weights: dict[str, Float32Array]
    respelled_labels: dict[str, str] = field(default_factory=dict)  # by the text that the model writes

    @staticmethod
    def fit(
        segmentations: Sequence[Segmentation],
        is_free_text: bool,
        pretrained: str,
        seed: int,
        deadline: Deadline,
    ) -> Sl3Policy:
        require_torch()
        from groundling.segment.policy.t5 import RestrictedT5

        prompts = [*map(_build_labeler_prompts, segmentations)]
        rng = np.random.default_rng(seed)
        annotations = [
            [_normalize_sentence(segment.text) for segment in segmentation.segments]
            for segmentation in segmentations
        ]
        labeler_pairs = [
            pair
            for episode_pair in zip(prompts, annotations, strict=True)
            for pair in zip(*episode_pair, strict=True)
            if pair[1]
        ]
        if not labeler_pairs:
            raise InputError("method 'sl3' requires annotated episodes; add a plan or spans to some")
        episodes: list[Episode] = [segmentation.encoded.episode for segmentation in segmentations]
        actions = {
            _verbalize_symbol(s): s
            for episode in episodes
            if episode.actions
            for s in episode.actions.symbols
        }
        model, revision = RestrictedT5.from_pretrained(
            pretrained, [*{text for _, text in labeler_pairs}, *actions, f"a{SEPARATOR}a"]
        )
        respelled_labels = _map_respelled_labels(model, segmentations, is_free_text)
        model.fine_tune(
            labeler_pairs,
            min(LABELER_TOKEN_BUDGET, MAX_EPOCHS * _estimate_token_count(labeler_pairs)),
            seed,
            deadline.take_fraction(0.15),
        )

        unlabeled_prompts = (
            prompt
            for index in rng.permutation(len(segmentations))
            for prompt, text in zip(prompts[index], annotations[index], strict=True)
            if not text
        )
        pending = [*dict.fromkeys(unlabeled_prompts)][:MAX_LABELED_SEGMENTS]
        batches = [pending[start : start + BATCH_SIZE] for start in range(0, len(pending), BATCH_SIZE)]
        generated_labels: dict[str, str] = {}
        for batch in deadline.take_fraction(0.2).iter_until_expired(track_progress(batches, "Labelling")):
            outputs = model.generate_texts(batch, MAX_INSTRUCTION_TOKENS)
            generated_labels |= {
                prompt: _normalize_sentence(text) for prompt, (text, _) in zip(batch, outputs, strict=True)
            }

        pairs = []
        for segmentation, episode, episode_prompts, texts in zip(
            segmentations, episodes, prompts, annotations, strict=True
        ):
            plan = [
                text or generated_labels.get(prompt, "")
                for prompt, text in zip(episode_prompts, texts, strict=True)
            ]
            if all(plan):
                pairs.append((f"plan: {episode.goal}", SEPARATOR.join(plan)))
                # With many episodes, the executor gets one example from each, as the controller does.
                sampled_index = int(rng.integers(len(plan)))
                for index in (
                    range(len(plan)) if len(segmentations) < MAX_LABELED_SEGMENTS else [sampled_index]
                ):
                    text = _build_executor_prompt(plan[index], episode.steps, segmentation.bounds[index])
                    pairs.append((text, SEPARATOR.join(_verbalize_segments(segmentation)[index])))
        pairs += [labeler_pairs[i] for i in rng.permutation(len(labeler_pairs))[: len(pairs) // 8 + 1]]
        model.fine_tune(
            pairs, min(POLICY_TOKEN_BUDGET, MAX_EPOCHS * _estimate_token_count(pairs)), seed, deadline
        )
        return Sl3Policy(
            get_saved_name(pretrained), revision, actions, *model.export_state(), respelled_labels
        )

    @cached_property
    def _model(self) -> RestrictedT5:
        require_torch()
        from groundling.segment.policy.t5 import RestrictedT5

        return RestrictedT5.from_state(self.config, self.tokenizer, self.output_token_ids, self.weights)

    def rename_labels(self, names: Mapping[str, str]) -> Sl3Policy:
        labels = {
            self._model.round_trip(_normalize_sentence(old)): old for old in names
        } | self.respelled_labels
        return replace(self, respelled_labels={text: names.get(old, old) for text, old in labels.items()})

    def _restore_label(self, text: str) -> str:
        return self.respelled_labels.get(text.strip(), text)

    def generate_labels(self, segmentation: Segmentation) -> list[str]:
        outputs = self._model.generate_texts(_build_labeler_prompts(segmentation), MAX_INSTRUCTION_TOKENS)
        return [self._restore_label(text) for text, _ in outputs]

    def generate_plan(self, goal: str) -> tuple[list[str], float]:
        instructions, probability = self._generate_raw_plan(goal)
        return [*map(self._restore_label, instructions)], probability

    def _generate_raw_plan(self, goal: str) -> tuple[list[str], float]:
        [(text, probability)] = self._model.generate_texts([f"plan: {goal}"])
        return [part.strip() for part in text.split(SEPARATOR.strip()) if part.strip()], probability

    def execute_goal(self, goal: str, observation: Any) -> Rollout:
        step = PolicyStep(json.loads(next(iter(self.actions.values()))), "")
        for instruction in self._generate_raw_plan(goal)[0]:
            steps = None if observation is None else TimeSeries.from_steps([observation])
            [(output, _)] = self._model.generate_texts([_build_executor_prompt(instruction, steps, 0)])
            for words in output.split(SEPARATOR.strip()):
                [closest_action] = get_close_matches(words.strip(), self.actions, n=1, cutoff=0)
                step = PolicyStep(json.loads(self.actions[closest_action]), self._restore_label(instruction))
                observation = yield step
        while True:
            yield step._replace(done=True)
