"""The two-car driving benchmark: self-play, and play with replayed humans through the Translator."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from groundling import Translator
from groundling.bench.datasets.driving import TEST_TRACE_COUNT, DrivingTrace, load_traces
from groundling.bench.translate.reference_protocol import (
    SUFFIX_BY_METHOD,
    TEST_ROUND_COUNT,
    EvaluationSpeaker,
    SeedResult,
    encode_phrase_bags,
    run_seeds,
    translate_to_messages,
    translate_to_phrases,
)
from groundling.data.array_types import IntArray
from groundling.data.schema import Row
from groundling.nn.seeding import use_seed
from groundling.reporting.report import Report
from groundling.worlds.driving.agents import (
    DriverNetwork,
    DrivingResult,
    run_games,
    stack_states,
    train_drivers,
)
from groundling.worlds.driving.game import (
    EXITED_POSE,
    MAPS,
    MAX_STEPS,
    WAIT,
    GameBatch,
    build_situation,
    encode_observations,
)
from groundling.worlds.driving.planner import Planner
from groundling.worlds.reference_game import MESSAGE_SIZE, to_float_tensor

GAME_COUNT = 2000
ROLLOUT_COUNT = 5
TOP_MESSAGE_COUNT = 10
HEADLINE_METRICS = ("self_play_completion", "with_people_completion")


class UtteranceLog(NamedTuple):
    states: IntArray  # (rows, 3): map index, pose and goal cell
    utterances: Any


def _collect_agent_messages(drivers: DriverNetwork, rng: np.random.Generator) -> UtteranceLog:
    states = []
    messages = []
    for games, step_messages, is_active in run_games(
        drivers, GameBatch.sample_initial(GAME_COUNT // 2, rng)
    ).log:
        is_speaking = is_active[:, None] & (games.poses != EXITED_POSE)
        states.append(stack_states(games)[is_speaking])
        messages.append(step_messages[torch.from_numpy(is_speaking)])
    return UtteranceLog(np.concatenate(states), torch.cat(messages))


def _collect_human_texts(traces: Sequence[DrivingTrace]) -> UtteranceLog:
    rows = [
        ((state.maps[0, 0], state.poses[0, car], state.goals[0, car]), text)
        for trace in traces
        for state, texts in zip(trace.replay_states(), trace.texts, strict=False)
        for car, text in enumerate(texts)
        if text.strip() and state.poses[0, car] != EXITED_POSE
    ]
    return UtteranceLog(np.array([state for state, _ in rows]), [text for _, text in rows])


def _sample_distractors(states: IntArray, rng: np.random.Generator) -> IntArray:
    """Sample a road cell, heading and goal on the map of each of `states`."""
    road_cells = [np.flatnonzero(road_map.road_mask) for road_map in MAPS]
    return np.array(
        [
            (
                map_index,
                4 * rng.choice(road_cells[map_index]) + rng.integers(4),
                rng.choice(MAPS[map_index].goal_cells),
            )
            for map_index in states[:, 0]
        ]
    )


def _build_rows(log: UtteranceLog, column: str, rng: np.random.Generator) -> list[Row]:
    """Build training rows. The listener knows the map, so a distractor is a situation on the same map."""
    distractor_indices = np.arange(len(log.states))
    for map_index in range(len(MAPS)):
        is_on_map = log.states[:, 0] == map_index
        distractor_indices[is_on_map] = rng.permutation(distractor_indices[is_on_map])
    records = [build_situation(*state) for state in log.states.tolist()]
    utterances = log.utterances.numpy() if column == "message" else log.utterances
    return [
        {"situation": records[index], "distractor": records[distractor_index], column: utterances[index]}
        for index, distractor_index in enumerate(distractor_indices)
    ]


def _encode_states(states: IntArray) -> Tensor:
    return to_float_tensor(encode_observations(*states.T))


def drive_with_humans(
    drivers: DriverNetwork,
    traces: Sequence[DrivingTrace],
    messages_by_text: dict[str, Any],
    rng: np.random.Generator,
) -> DrivingResult:
    """Play each of `traces` with the agent in each car, and the human's actions replayed in the other.

    A human's text is replaced by a random one of `messages_by_text[text]`, or by silence if there is none.
    """
    episodes = [(trace, human_car) for trace in traces for human_car in (0, 1)] * ROLLOUT_COUNT
    starts = [
        (
            trace.initial_state.maps[0],
            trace.initial_state.poses[0, [1 - human_car, human_car]],
            trace.initial_state.goals[0, [1 - human_car, human_car]],
        )
        for trace, human_car in episodes
    ]

    def replay_human_actions(step: int, actions: IntArray) -> None:
        actions[:, 1] = [
            trace.actions[step, human_car] if step < len(trace.actions) else WAIT
            for trace, human_car in episodes
        ]

    def translate_human_texts(step: int, messages: Tensor) -> None:
        messages[:, 1] = 0
        for index, (trace, human_car) in enumerate(episodes):
            if step < len(trace.texts) and (choices := messages_by_text.get(trace.texts[step][human_car])):
                messages[index, 1] = to_float_tensor(choices[rng.integers(len(choices))])

    return run_games(
        drivers,
        GameBatch(*map(np.array, zip(*starts, strict=True))),
        replay_human_actions,
        translate_human_texts,
    )


def _compute_arrivals(traces: Sequence[DrivingTrace]) -> Any:
    return np.array([trace.replay_states()[: MAX_STEPS + 1][-1].poses[0] == EXITED_POSE for trace in traces])


def evaluate_drivers(
    drivers: DriverNetwork,
    train_traces: Sequence[DrivingTrace],
    test_traces: Sequence[DrivingTrace],
    seed: int,
) -> SeedResult:
    rng = np.random.default_rng(seed)
    games = GameBatch.sample_initial(GAME_COUNT, rng)
    results = {"self_play": run_games(drivers, games)}
    results["channel_cut"] = run_games(drivers, games, override_messages=lambda _, messages: messages.zero_())
    agent_train_log, agent_evaluator_log, agent_test_log = (
        _collect_agent_messages(drivers, rng) for _ in range(3)
    )
    human_train_log, human_evaluator_log, human_test_log = (
        _collect_human_texts(part) for part in (train_traces[::2], train_traces[1::2], test_traces)
    )
    translator = Translator(seed=seed, workers=1).fit(
        _build_rows(agent_train_log, "message", rng) + _build_rows(human_train_log, "text", rng)
    )
    agent_evaluator = EvaluationSpeaker(
        _encode_states(agent_evaluator_log.states), agent_evaluator_log.utterances, False, 1000
    )
    human_evaluator = EvaluationSpeaker(
        _encode_states(human_evaluator_log.states),
        encode_phrase_bags(human_evaluator_log.utterances, translator.lexicon),
        True,
        100,
    )
    message_indices = rng.permutation(len(agent_test_log.states))[:TEST_ROUND_COUNT]
    text_indices = np.tile(
        np.flatnonzero(encode_phrase_bags(human_test_log.utterances, translator.lexicon).any(1)), 4
    )
    messages = agent_test_log.utterances[message_indices]
    texts = [human_test_log.utterances[index] for index in text_indices]
    agent_pairs, human_pairs = (
        (_encode_states(states), _encode_states(_sample_distractors(states, rng)))
        for states in (agent_test_log.states[message_indices], human_test_log.states[text_indices])
    )
    metrics = {
        "agent_to_agent": agent_evaluator.compute_accuracy(messages, *agent_pairs),
        "human_to_human": human_evaluator.compute_accuracy(
            encode_phrase_bags(texts, translator.lexicon), *human_pairs
        ),
        "people_completion": _compute_arrivals(test_traces).all(1).mean(),
        "with_people_ceiling": _compute_arrivals(test_traces).mean(),
    }
    metrics["texts_unexplained"] = (
        1 - translate_to_messages(translator, texts, MESSAGE_SIZE).any(1).float().mean().item()
    )
    sections = translator.report().sections
    for translator.method, suffix in SUFFIX_BY_METHOD.items():
        metrics[f"agent_to_human{suffix}"] = human_evaluator.compute_accuracy(
            translate_to_phrases(translator, messages), *agent_pairs
        )
        metrics[f"human_to_agent{suffix}"] = agent_evaluator.compute_accuracy(
            translate_to_messages(translator, texts, MESSAGE_SIZE), *human_pairs
        )
        translator.top = TOP_MESSAGE_COUNT
        rows = translator.predict({"text": text} for text in dict.fromkeys(human_test_log.utterances))
        messages_by_text = {
            row["text"]: [alternative["message"] for alternative in row["alternatives"] or ()] for row in rows
        }
        results[f"with_people{suffix}"] = drive_with_humans(drivers, test_traces, messages_by_text, rng)
    results["with_people_random"] = drive_with_humans(
        drivers, test_traces, dict.fromkeys(human_test_log.utterances, messages.tolist()), rng
    )
    results["with_people_silent"] = drive_with_humans(drivers, test_traces, {}, rng)
    for name, (completion, reward, _) in results.items():
        metrics |= {f"{name}_completion": completion, f"{name}_reward": reward}
    return metrics, sections


def _run_seed(steps: int, seed: int) -> SeedResult:
    traces = load_traces()
    drivers = train_drivers(Planner(), steps, seed)
    with use_seed(seed):
        return evaluate_drivers(drivers, traces[:-TEST_TRACE_COUNT], traces[-TEST_TRACE_COUNT:], seed)


def run(quick: bool, workers: int | None) -> Report:
    report = run_seeds(
        "driving", partial(_run_seed, 600 if quick else 7000), 1 if quick else 2, workers, HEADLINE_METRICS
    )
    report.metrics |= {
        "chance": 0.5,
        "published_self_play_completion": 0.71,
        "published_with_people_completion": 0.67,
    }
    report.notes += [
        "The published figures are unverified. Our agents learn from a planner's values, not by Q-learning.",
        "A replayed person never reacts, and stops where the trace does: with_people_ceiling is how often "
        "they arrive.",
    ]
    return report
