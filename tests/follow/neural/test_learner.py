"""The `neural` method, and the selection between it and the `rules` method."""

import json
from collections import Counter
from copy import deepcopy
from random import Random

import pytest
import torch
from helpers import check_missing_tensor, drop_columns

import groundling
from groundling import Follower, InputError, worlds
from groundling.nn import discrete_autoencoder
from groundling.nn.seeding import use_seed
from groundling.text.word_associations import UNEXPLAINED_LABEL

SMALL_SETTINGS = {"method": "neural", "width": 32, "effort": 0.2}
PUSHES = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y]


def generate_pushes(count, seed=0):
    rng = Random(seed)
    for x, y in rng.choices(PUSHES, k=count):
        before = [rng.uniform(-5, 5), rng.uniform(-5, 5)]
        after = [before[0] + x + rng.gauss(0, 0.02), before[1] + y + rng.gauss(0, 0.02)]
        yield {"before": before, "text": f"east {x} north {y}", "after": after}


def generate_experience(count, seed=0):
    return drop_columns(generate_pushes(count, seed), "text")


def get_code_words(follower):
    [table] = [section for section in follower.report().sections if section.title == "Codes found"]
    return [row[2] for row in table.rows]


@pytest.fixture(scope="module")
def pretrained():
    return Follower(**SMALL_SETTINGS | {"effort": 0.6}).fit(generate_experience(500))


@pytest.fixture(scope="module")
def follower(pretrained):
    return deepcopy(pretrained).teach(generate_pushes(80, 1))


@pytest.mark.parametrize("seed", range(5))
def test_eight_actions_get_distinct_codes(seed):
    rows = list(generate_pushes(200, 9))
    follower = Follower(**SMALL_SETTINGS, seed=seed).fit(generate_experience(400, seed))
    pair_counts = Counter(zip(map(tuple, follower.encode(rows)), (row["text"] for row in rows), strict=True))
    assert len(pair_counts) == len({code for code, _ in pair_counts}) >= 8
    assert not any("collapsed" in note for note in follower.report().notes)


def test_code_collapse_is_reported_with_counts(monkeypatch):
    monkeypatch.setattr(
        discrete_autoencoder.VectorAutoencoder,
        "encode",
        lambda self, *states: self.prior_logits + 0 * self._compute_squared_errors(*states[:2]),
    )
    notes = Follower(**SMALL_SETTINGS | {"effort": 0.02}).fit(generate_experience(100)).report().notes
    assert "The codes have collapsed: 100 transitions use 1 of them (100)." in notes


def test_single_action_is_not_reported_as_collapse():
    rows = [{"before": [x / 7], "after": [x / 7 + 1]} for x in range(60)]
    assert "collapsed" not in str(Follower(**SMALL_SETTINGS | {"effort": 0.2}).fit(rows).report())


def test_code_transfers_to_state_with_different_delta():
    """The rover's displacement depends on its heading, so a code of the raw state difference would fail."""
    follower = Follower(method="neural", width=64).fit(worlds.experience("rover", 1500))
    rows = list(worlds.commands("rover", 100, seed=1))
    code_by_text = {row["text"]: code for row, code in zip(rows, follower.encode(rows), strict=True)}
    outcome_pairs = [
        (follower.decode(row["before"], code_by_text[row["text"]]), row["after"]) for row in rows
    ]
    assert (
        sum(
            max(abs(actual[key] - expected[key]) for key in expected) < 0.2
            for actual, expected in outcome_pairs
        )
        >= 90
    )


def test_codes_get_words_only_if_commands_predict_them(pretrained, follower):
    rows = list(generate_pushes(80, 1))
    texts = Random(0).sample([row["text"] for row in rows], len(rows))
    shuffled = deepcopy(pretrained).teach(row | {"text": text} for row, text in zip(rows, texts, strict=True))
    assert {*get_code_words(shuffled)} == {UNEXPLAINED_LABEL}
    assert {*get_code_words(follower)} - {UNEXPLAINED_LABEL}
    scores = shuffled.evaluate(generate_pushes(100, 2))
    assert max(scores["accuracy"], scores["confidence"]) < 0.35


def test_real_valued_states_are_predicted_within_tolerance(follower):
    scores = follower.evaluate(generate_pushes(100, 2))
    assert scores["accuracy"] > 0.9 > 0.1 > scores["baseline"]
    [row] = follower.predict([{"before": [0.5, 0.5], "text": "east 1 north -1"}])
    assert row["after"] == pytest.approx([1.5, -0.5], abs=0.15)
    assert "Codes found" in scores.html()


def test_save_and_resume_equals_uninterrupted_training(pretrained, tmp_path):
    rows = list(generate_pushes(12, 1))
    queries = drop_columns(generate_pushes(10, 2), "after")
    deepcopy(pretrained).teach(rows[:5]).save(tmp_path / "model")
    resumed = groundling.load(tmp_path / "model").teach(rows[5:])
    uninterrupted = deepcopy(pretrained).teach(rows)
    assert resumed.predict(queries) == [
        prediction for row in queries for prediction in uninterrupted.predict([row])
    ]
    check_missing_tensor(uninterrupted, tmp_path / "broken")


def test_auto_method_selects_neural_only_when_rules_fail():
    rows = [*generate_experience(150), *generate_pushes(48, 1)]
    follower = Follower(width=32, effort=0.25).fit([*rows, {"before": [0.5], "after": [0.25, 0.1]}])
    assert follower.chosen == "neural"
    assert "Held-out commands followed: 0% by rules" in str(follower.report())
    assert "The codes answer." in str(follower.report())
    supported, unsupported = follower.predict(
        {"before": state, "text": "east 1 north 0"} for state in ([0.5, 1], [0.5])
    )
    assert "code" in supported["rule"] and "code" not in unsupported["rule"]
    symbolic = Follower().fit(worlds.experience("blocks", 300))
    assert (symbolic.chosen, "codes" in symbolic.report().metrics) == ("rules", False)
    assert Follower(method="rules").fit(rows).chosen == "rules"


def test_unsupported_state_error_includes_row_number(follower):
    unsupported_row = {"before": [0.5, 1, 2], "text": "east 1 north 0", "after": [1.5, 1, 2]}
    learned_count = follower.learned
    for method in (Follower(**SMALL_SETTINGS).fit, follower.teach, follower.evaluate, follower.encode):
        with pytest.raises(
            InputError, match="row 4: a state has 3 values, in a different structure from the 2 values"
        ):
            method([*generate_pushes(3), unsupported_row])
    with pytest.raises(InputError, match="row 1: a state has 3 values"):
        follower.predict(drop_columns([unsupported_row], "after"))
    assert follower.learned == learned_count


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"without": ["matching"]}, "only to the neural method"),
        ({"method": "neural", "without": "matchin"}, "did you mean 'matching'"),
        ({"effort": 0}, "effort must be .* got 0"),
        ({"width": 1}, "width must be .* got 1"),
    ],
)
def test_invalid_settings_raise_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        Follower(**settings)


def generate_edits(state_type, count, seed):
    rng = Random(seed)
    for _ in range(count):
        letters = rng.choices("abc", k=rng.randint(2, 4))
        is_added = rng.random() < 0.5
        states = letters, letters + ["z"] if is_added else letters[:-1]
        before, after = ([state, ["a"]] if state_type == "grid" else "".join(state) for state in states)
        yield {"before": before, "text": "add one" if is_added else "drop the last", "after": after}


@pytest.mark.parametrize("state_type", ["grid", "string"])
def test_grids_and_strings_are_learned(state_type):
    rows = [*drop_columns(generate_edits(state_type, 200, 0), "text"), *generate_edits(state_type, 24, 1)]
    follower = Follower(method="neural", width=48, effort=0.3).fit(rows)
    assert follower.evaluate(generate_edits(state_type, 30, 2))["accuracy"] > 0.8


@pytest.mark.parametrize("components", [["matching", "voting"], ["discrete"], ["pre-learning", "discrete"]])
def test_every_ablation_produces_a_prediction(cli, components):
    groundling.write(
        [*generate_edits("grid", 4, 0), *drop_columns(generate_edits("grid", 1, 1), "after")], "rows.jsonl"
    )
    options = [argument for component in components for argument in ("--without", component)]
    result = cli("follow", "rows.jsonl", "--method", "neural", "--width", 8, "--effort", 0.01, *options)
    assert json.loads(result.out.splitlines()[-1])["rule"] == "its own code"


def test_gumbel_samples_are_one_hot_with_expected_frequencies_and_gradient():
    logits = torch.tensor([0.7, 0.2, 0.1]).log().requires_grad_()
    with use_seed(0):
        samples = discrete_autoencoder.sample_gumbel_softmax(logits.expand(20_000, 3))
    assert set(samples.flatten().tolist()) == {0, 1}
    assert samples.mean(0).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.015)
    samples[:, 0].mean().backward()
    assert logits.grad[0] > 0 > logits.grad[1]
