import json
from functools import cache

import numpy as np
import pytest
import torch

from groundling.bench.datasets import driving
from groundling.bench.translate import reference_protocol
from groundling.data.downloads import require_local_directory
from groundling.worlds.driving import agents, game, planner
from groundling.worlds.reference_game import SpeakerListener, add_channel_noise, to_float_tensor


def test_reference_agents_communicate_through_noisy_channel():
    objects = np.random.default_rng(0).normal(size=(400, 3))
    agent_pair = SpeakerListener(objects, 100)
    targets, distractors = to_float_tensor(objects).split(200)
    messages = agent_pair.generate_messages(targets, distractors)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        accuracy, silent_accuracy = (
            reference_protocol.compute_choice_accuracy(
                agent_pair.listener(add_channel_noise(sent_messages), targets, distractors), messages
            )
            for sent_messages in (messages, 0 * messages)
        )
    assert accuracy > 0.85 > 0.65 > silent_accuracy


def test_human_traces_replay_to_logged_poses(public_data):
    public_data("neuralese-driving")
    directory = require_local_directory("neuralese-driving", "", [])
    traces = driving.load_traces()
    for path, trace in zip(sorted(directory.rglob("*.json")), traces, strict=True):
        for logged_state, state in zip(
            json.loads(path.read_bytes())[::2], trace.replay_states(), strict=False
        ):
            poses = [
                game.EXITED_POSE if car["done"] else game.encode_pose(*car["pos"], car["dir"])
                for car in logged_state["cars"]
            ]
            assert state.poses[0].tolist() == poses
    returns = [
        sum(
            state.step(actions[None])[1][0]
            for state, actions in zip(trace.replay_states(), trace.actions, strict=False)
        )
        for trace in traces
    ]
    assert np.mean(returns) == pytest.approx(1.43, abs=0.01)
    assert sum(trace.replay_states()[-1].have_arrived[0] for trace in traces) == 296


def test_planner_completes_games_and_trains_drivers(monkeypatch):
    single_goal_map = game.MAPS[4]._replace(goals=game.MAPS[4].goals[:1])
    for module in (game, planner):
        monkeypatch.setattr(module, "MAPS", (single_goal_map,))
    monkeypatch.setattr(game, "build_transition_tables", cache(game.build_transition_tables.__wrapped__))
    monkeypatch.setattr(planner, "build_transition_tables", game.build_transition_tables)
    monkeypatch.setattr(agents, "GAME_COUNT", 128)
    monkeypatch.setattr(agents, "BATCH_SIZE", 128)
    teacher = planner.Planner()
    initial_games = game.GameBatch.sample_initial(100, np.random.default_rng(0))
    games = initial_games
    for _ in range(game.MAX_STEPS):
        best_actions = teacher.compute_action_values(games, np.zeros(100, bool)).reshape(100, -1).argmax(1)
        games, _, crashed = games.step(np.stack(np.divmod(best_actions, game.ACTION_COUNT), 1))
        assert not crashed.any()
    assert games.have_arrived.all()
    assert agents.run_games(agents.train_drivers(teacher, 100, 0), initial_games).completion_rate > 0.9
