"""A controller that selects the next skill and its arguments, and an executor that performs that skill.

Both are trained on every parsed demonstration, annotated or not, because the actions contain the
arguments.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.data.episodes.episode import Episode, TimeSeries
from groundling.data.serialization import serializable
from groundling.runtime.progress import Deadline
from groundling.segment.features.symbolic_features import SymbolicAction
from groundling.segment.labels.label_generation import LabelGenerator, SkillCall
from groundling.segment.policy.action_model import ActionModel, PolicyInput, PolicyOutput
from groundling.segment.policy.policy_inputs import (
    SpaceSpec,
    encode_goal,
    encode_history,
    encode_skill_call,
    select_columns,
)
from groundling.segment.policy.runner import PolicyStep, Rollout

# The fraction of the controller's examples with no observation, as when planning from a goal alone.
OBSERVATION_DROPOUT = 0.2
MAX_EXAMPLES = 250_000
BEAM_WIDTH = 3
MAX_LENGTH_FACTOR = 2  # times the longest plan or segment that was demonstrated


class ParsedDemonstration(NamedTuple):
    episode: Episode
    bounds: list[int]
    calls: list[SkillCall]


@serializable(
    "segment.hierarchical_policy",
    {
        "space_spec": "body",
        "skill_signatures": "kinds",
        "controller": "controller",
        "executor": "executor",
        "argument_values": "values",
        "max_call_count": "most_calls",
        "max_step_count": "most_steps",
    },
)
@dataclass(frozen=True)
class HierarchicalPolicy:
    space_spec: SpaceSpec
    # The controller's heads, as (skill, argument count). One additional head ends the plan.
    skill_signatures: list[tuple[int, int]]
    controller: ActionModel
    executor: ActionModel | None  # its last head ends the skill
    argument_values: list[str]  # if empty, the executor also receives the goal
    max_call_count: int
    max_step_count: int

    @staticmethod
    def fit(
        demonstrations: Sequence[ParsedDemonstration], seed: int, deadline: Deadline
    ) -> HierarchicalPolicy:
        space_spec = SpaceSpec.from_episodes([demo.episode for demo in demonstrations])
        calls = [call for demo in demonstrations for call in demo.calls]
        signatures = sorted({(call.skill, len(call.arguments)) for call in calls})
        argument_values = sorted({value for call in calls for value in call.arguments})
        rng = np.random.default_rng(seed)
        executor = None
        examples = [
            example
            for demo in demonstrations
            for example in _generate_controller_examples(demo, space_spec, signatures, argument_values, rng)
        ]
        controller = ActionModel.fit(
            examples, [*(arity for _, arity in signatures), 0], seed, deadline.take_fraction(0.6)
        )
        if with_actions := [demo for demo in demonstrations if demo.episode.actions]:
            sample_fraction = MAX_EXAMPLES / sum(len(demo.episode) for demo in with_actions)
            examples = [
                example
                for demo in with_actions
                for example in _generate_executor_examples(
                    demo, space_spec, not argument_values, sample_fraction, rng
                )
            ]
            arities = [*map(space_spec.vocabulary.get_arity, range(len(space_spec.vocabulary.heads)))] or [0]
            executor = ActionModel.fit(examples, [*arities, 0], seed, deadline)
        max_step_count = max(int(np.diff(demo.bounds).max()) for demo in demonstrations)
        return HierarchicalPolicy(
            space_spec,
            signatures,
            controller,
            executor,
            argument_values,
            max(len(d.calls) for d in demonstrations),
            max_step_count,
        )

    def _rank_next_calls(
        self, goal_input: PolicyInput, calls: list[SkillCall], count: int
    ) -> list[tuple[SkillCall | None, float]]:
        """Return candidates to follow `calls`, with probabilities. None ends a nonempty plan."""
        if len(calls) >= MAX_LENGTH_FACTOR * self.max_call_count:
            return [(None, 0.0)]
        ranked: list[tuple[SkillCall | None, float]] = []
        for output, probability in self.controller.rank_outputs(
            goal_input.merge_with(encode_history(calls, "call")), count
        ):
            if output.head < len(self.skill_signatures):
                ranked.append(
                    (SkillCall(self.skill_signatures[output.head][0], output.arguments), probability)
                )
            elif calls:
                ranked.append((None, probability))
        return ranked

    def generate_plans(
        self, goal: str, label_generator: LabelGenerator, count: int
    ) -> list[tuple[list[str], float]]:
        """Return up to `count` plans with their confidences, best first, by beam search."""
        goal_input = encode_goal(goal, self.argument_values).merge_with(self.space_spec.missing_observation)
        beam_width = max(count, BEAM_WIDTH)
        beams: list[tuple[list[SkillCall], float, bool]] = [([], 1.0, False)]
        while not all(is_complete for *_, is_complete in beams):
            extended_beams = [beam for beam in beams if beam[2]]
            for calls, prefix_probability, _ in (beam for beam in beams if not beam[2]):
                for call, probability in self._rank_next_calls(goal_input, calls, beam_width):
                    extended_beams.append(
                        ([*calls, call] if call else calls, prefix_probability * probability, not call)
                    )
            beams = sorted(extended_beams, key=lambda beam: -beam[1])[:beam_width]
        goal_terms = set(encode_goal(goal, ()).terms)
        # Unknown terms lower the confidence.
        known_fraction = len(goal_terms.intersection(self.controller.terms)) / len(goal_terms)
        return [
            (
                [label_generator.generate_label(calls, index, goal).text for index in range(len(calls))],
                probability * known_fraction,
            )
            for calls, probability, _ in beams[:count]
        ]

    def execute_goal(self, goal: str, label_generator: LabelGenerator, observation: Any) -> Rollout:
        """Yield actions for `goal` indefinitely, receiving each later observation through `send`."""
        assert self.executor
        goal_input = encode_goal(goal, self.argument_values)
        stop_head = len(self.executor.arities) - 1
        calls: list[SkillCall] = []
        done = False
        observation_input = self._encode_observation(observation)
        previous_numbers = np.full(len(self.space_spec.action_channels), np.nan, np.float32)
        while True:
            if not done:
                ranked_calls = self._rank_next_calls(
                    goal_input.merge_with(observation_input), calls, BEAM_WIDTH
                )
                call, _ = max(ranked_calls, key=lambda pair: pair[1])
                if call:
                    calls.append(call)
                else:
                    done = True
            instruction = label_generator.generate_label(calls, len(calls) - 1, goal).text
            task = encode_skill_call(calls[-1])
            if not self.argument_values:
                task = task.merge_with(goal_input)
            actions: list[SymbolicAction] = []
            survival = 1.0  # the probability that the skill has not ended yet
            while len(actions) < MAX_LENGTH_FACTOR * self.max_step_count:
                executor_input = _build_executor_input(
                    task, observation_input, actions, previous_numbers, self.space_spec
                )
                ranked = self.executor.rank_outputs(executor_input, 2)
                if actions:
                    survival *= 1 - sum(
                        probability for output, probability in ranked if output.head == stop_head
                    )
                if survival < 0.5:
                    break
                output, _ = max(
                    (pair for pair in ranked if pair[0].head != stop_head), key=lambda pair: pair[1]
                )
                actions.append(SymbolicAction(output.head, output.arguments))
                previous_numbers = output.numbers
                observation = yield PolicyStep(self.space_spec.decode_action(output), instruction, done)
                observation_input = self._encode_observation(observation)

    def _encode_observation(self, observation: Any) -> PolicyInput:
        return self.space_spec.encode_observation(
            None if observation is None else self.space_spec.parse_observation(observation), 0
        )


def _build_executor_input(
    task: PolicyInput,
    observation_input: PolicyInput,
    actions: Sequence[SymbolicAction],
    previous_numbers: Float32Array,
    space_spec: SpaceSpec,
) -> PolicyInput:
    """With numeric observations, `previous_numbers` is omitted, as the network would learn to copy it."""
    merged = task.merge_with(observation_input).merge_with(
        encode_history(actions, "act") if space_spec.vocabulary.heads else PolicyInput()
    )
    if space_spec.observation_channels or not space_spec.action_channels:
        return merged
    return merged.merge_with(
        PolicyInput(numbers=np.append(previous_numbers, len(actions)).astype(np.float32))
    )


def _generate_controller_examples(
    demonstration: ParsedDemonstration,
    space_spec: SpaceSpec,
    signatures: list[tuple[int, int]],
    argument_values: list[str],
    rng: np.random.Generator,
) -> Iterator[tuple[PolicyInput, PolicyOutput]]:
    episode, bounds, calls = demonstration
    goal_input = encode_goal(episode.goal, argument_values)
    steps = episode.steps if episode.actions else None
    for index, start in enumerate(bounds):
        observation_input = space_spec.encode_observation(
            steps if rng.random() > OBSERVATION_DROPOUT else None, min(start, len(steps or ()) - 1)
        )
        output = PolicyOutput(len(signatures))
        if index < len(calls):
            output = PolicyOutput(
                signatures.index((calls[index].skill, len(calls[index].arguments))), calls[index].arguments
            )
        yield (
            goal_input.merge_with(observation_input).merge_with(encode_history(calls[:index], "call")),
            output,
        )


def _generate_executor_examples(
    demonstration: ParsedDemonstration,
    space_spec: SpaceSpec,
    with_goal: bool,
    sample_fraction: float,
    rng: np.random.Generator,
) -> Iterator[tuple[PolicyInput, PolicyOutput]]:
    episode, bounds, calls = demonstration
    assert isinstance(episode.actions, TimeSeries)
    stop_head = max(len(space_spec.vocabulary.heads), 1)
    goal_input = encode_goal(episode.goal, ()) if with_goal else PolicyInput()
    actions = (
        space_spec.vocabulary.encode_actions(episode.actions)
        if space_spec.vocabulary.heads
        else [SymbolicAction(0, ())] * len(episode)
    )
    missing_numbers = np.full((1, len(space_spec.action_channels)), np.nan, np.float32)
    action_numbers = np.vstack([missing_numbers, select_columns(episode.actions, space_spec.action_channels)])
    for call, (start, end) in zip(calls, pairwise(bounds), strict=True):
        task = encode_skill_call(call).merge_with(goal_input)
        for step in (start + np.flatnonzero(rng.random(end + 1 - start) < sample_fraction)).tolist():
            observation_input = space_spec.encode_observation(
                episode.steps, min(step, len(episode.steps or ()) - 1)
            )
            output = (
                PolicyOutput(*actions[step], action_numbers[step + 1])
                if step < end
                else PolicyOutput(stop_head, (), missing_numbers[0])
            )
            yield (
                _build_executor_input(
                    task, observation_input, actions[start:step], action_numbers[step], space_spec
                ),
                output,
            )
