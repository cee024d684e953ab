"""Task languages, and the policies that are conditioned on them."""

import json

import numpy as np
import pytest
import torch
from helpers import check_missing_tensor
from toy_envs import Levers, lever_teacher

import groundling
from groundling import Agent, InputError
from groundling.act.talar import language_trainer
from groundling.text.word_associations import UNEXPLAINED_LABEL
from groundling.worlds import tabletop

SETTINGS = {"method": "talar", "encoder": "words", "environments": 16, "epochs": 3, "workers": 1}
TABLETOP = "groundling/Tabletop-v0"


@pytest.fixture(scope="module", autouse=True)
def single_game():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(language_trainer, "RESTART_COUNT", 1)
        yield


def generate_triples(count=90, shuffled=False):
    env = Levers()
    rows = []
    for seed in range(count):
        before, info = env.reset(seed=seed)
        after = env.step(lever_teacher(env, before))[0]
        mission_observation = env.reset(seed=seed + count)[0] if shuffled else before
        rows.append(
            {"before": before, "after": after["levers"], "text": mission_observation["mission"], **info}
        )
    return rows


def evaluate_success(agent, arguments=None):
    return agent.evaluate(Levers, arguments, episodes=60, control=False)["success"]


def get_variable_words(agent):
    [table] = [section for section in agent.report().sections if section.title == "Predicates and arguments"]
    return {row[3] for row in table.rows}


@pytest.fixture(scope="module")
def agent():
    return Agent(**SETTINGS, steps=4000).fit(Levers, triples=generate_triples())


def test_policy_on_learned_codes_follows_new_paraphrases(agent):
    assert evaluate_success(agent) == evaluate_success(agent, {"reworded": True}) == 1
    assert (agent.summary["goals"], agent.summary["collisions"]) == (3, 0)
    assert agent.summary["codes"] in (3, 4)  # for 12 sentences; a game may give one goal a second code
    red_code, paraphrase_code, blue_code = agent.translate(
        ["pull the red lever", "kindly yank red", "pull the blue lever"]
    )
    assert red_code == paraphrase_code != blue_code
    with pytest.raises(InputError, match="a mission is blank"):
        agent.translate([" "])
    assert agent.evaluate(Levers, {"reworded": True}, episodes=20).rows[0]["unknown_words"] is None
    assert "Sentences by their predicates codes" in agent.report().html()


def test_goal_names_do_not_affect_codes(agent):
    unnamed_triples = [row | {"goal": None} for row in generate_triples()]
    assert (
        Agent(**SETTINGS, steps=1).fit(Levers, triples=unnamed_triples)._task_language.codes
        == agent._task_language.codes
    )


def test_shuffled_sentences_give_colliding_codes_with_no_associated_words():
    rows = [row | {"goal": row["text"].split()[2]} for row in generate_triples(shuffled=True)]
    shuffled_agent = Agent(**SETTINGS, steps=1).fit(Levers, triples=rows)
    assert get_variable_words(shuffled_agent) <= {UNEXPLAINED_LABEL}
    assert "stand for more than one goal" in str(shuffled_agent.summary)


def test_loaded_agent_predicts_the_same_and_continues_training(agent, tmp_path):
    agent.save(tmp_path / "model")
    loaded = groundling.load(tmp_path / "model")
    assert loaded.predict(Levers, {"reworded": True}, episodes=20) == agent.predict(
        Levers, {"reworded": True}, episodes=20
    )
    loaded.steps = 1
    assert evaluate_success(loaded.teach(Levers)) == 1
    assert loaded._task_language.codes == agent._task_language.codes
    check_missing_tensor(agent, tmp_path / "broken")


def test_a_high_level_policy_issues_codes_or_sentences(agent):
    by_codes, by_sentences = (agent.manager(Levers, picks=picks) for picks in ("codes", "sentences"))
    assert (by_codes().action_space.n, by_sentences().action_space.n) == (agent.summary["codes"], 12)
    manager = Agent(steps=1500, environments=8, workers=1).fit(by_codes)
    assert manager.evaluate(by_codes, episodes=40, control=False)["success"] == 1


@pytest.mark.parametrize("code", ["one-hot", "frozen", "trained", "autoencoder"])
def test_baseline_codes_learn_the_training_sentences(code):
    baseline = Agent(**SETTINGS, code=code, steps=5000).fit(
        Levers, teacher=lever_teacher, triples=generate_triples(200)
    )
    assert evaluate_success(baseline) == 1
    assert (evaluate_success(baseline, {"reworded": True}) < 0.6) == (code == "one-hot")


def test_triples_come_from_a_file_or_from_random_actions(cli):
    rows = [
        row | {"before": row["before"]["levers"].tolist(), "after": row["after"].tolist()}
        for row in generate_triples(20)
    ]
    groundling.write(rows, "triples.csv")
    arguments = ["act", "toy_envs:Levers", "--method", "talar", "--encoder", "words", "--code", "one-hot"]
    for source, min_steps, max_steps in ((["--triples", "triples.csv"], 1, 100), ([], 2000, 2100)):
        result = cli(*arguments, "--steps", 1, "--episodes", 5, "--workers", 1, *source)
        assert "mission" in json.loads(result.out.splitlines()[0])
        assert (
            min_steps
            <= int(result.err.split("steps_for_triples")[1].split()[0].replace(",", ""))
            <= max_steps
        )


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({}, {"after": [1, 2]}, r"row 2: after is \[1, 2\]; give an observation, or its 3 finite numbers"),
        ({}, {"before": {"levers": [0, 0]}}, "row 2: before: the observation's 'levers'"),
        ({}, {"text": " "}, "row 2: it has no text"),
        ({}, {"text": "same"}, "two sentences or more, and there are 1"),
        ({"code": "pointer"}, {}, "a row for each of 2 to 24 objects"),
        ({"encoder": "."}, {}, "the model cannot be loaded"),
        ({"method": "ppo"}, {}, "choose talar"),
    ],
)
def test_invalid_triples_and_settings_are_rejected(working_directory, settings, change, message):
    first, second = (row | {"text": "same"} for row in generate_triples(2))
    with pytest.raises(InputError, match=message):
        Agent(**SETTINGS | settings).fit(Levers, triples=[first, second | change])


def test_spatial_observations_are_rejected():
    with pytest.raises(InputError, match="needs vector observations"):
        Agent(**SETTINGS).fit("groundling/Errands-v0")


@pytest.mark.parametrize("seed", [0, 3000])
def test_pointer_codes_index_the_true_balls_and_policy_is_permutation_equivariant(seed, monkeypatch):
    monkeypatch.setattr("groundling.act.agent.MAX_TRIPLE_STEPS", 50_000)
    arguments = {"patterns": tabletop.PATTERNS[:1]}
    agent = Agent(**SETTINGS, steps=1, seed=seed).fit(TABLETOP, arguments, triples=tabletop.teacher)
    texts = [
        f"get {tabletop.COLORS[a]} {tabletop.RELATIONS[r]} {tabletop.COLORS[b]}" for a, b, r in tabletop.GOALS
    ]
    codes = agent.translate(texts)
    assert np.mean([code[1:] == [*goal[:2]] for code, goal in zip(codes, tabletop.GOALS, strict=True)]) > 0.95
    assert {*tabletop.COLORS} <= get_variable_words(agent)

    network = agent._code_network
    balls = np.random.default_rng(0).normal(size=(5, 2))
    inputs = network.build_inputs([{"balls": balls, "mission": texts[0]}], torch.zeros(1), torch.zeros(1, 40))
    order = torch.tensor([3, 0, 4, 1, 2])
    permuted_code = inputs.mission_encoding.clone()
    permuted_code[:, -10:] = permuted_code[:, -10:].view(2, 5)[:, order].flatten()
    permuted_inputs = inputs._replace(
        mission_encoding=permuted_code, observations=[inputs.observations[0].view(5, 2)[order].view(1, -1)]
    )
    logits, permuted_logits = (
        network(network_inputs, torch.zeros(1, 0)).action_params.view(5, 8)
        for network_inputs in (inputs, permuted_inputs)
    )
    assert torch.allclose(logits[order], permuted_logits, atol=1e-6)
