"""Distinct annotated labels remain distinct skills, however similar their signals are."""

from itertools import pairwise
from random import Random

import numpy as np
import pytest
from helpers import POSES, compute_step_accuracy, drop_columns, expand_spans, make_episodes, to_plans

import groundling
from groundling import Segmenter
from groundling.segment.labels.label_templates import get_label_key
from groundling.segment.training import priors

LABEL_PAIRS = [
    ("lift", "lower"),
    ("move left", "move right"),
    ("grasp 1", "grasp 2"),
    ("otwórz", "zamknij"),
    ("打开抽屉", "关上抽屉"),
]


def build_episode(texts, poses, seed, **columns):
    """Return a row whose spans have `texts`, over noisy copies of the `POSES` named by `poses`."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(15, 40, len(texts))
    steps = np.repeat([POSES[name] for name in poses], lengths, axis=0)
    bounds = pairwise([0, *lengths.cumsum().tolist()])
    spans = [[start, end, text] for (start, end), text in zip(bounds, texts, strict=True)]
    return {"steps": steps + rng.normal(0, 0.3, steps.shape), "spans": spans, **columns}


def build_ordered_episodes(first_label, second_label, count):
    """The two labels have the same signals, and only their neighbors distinguish them."""
    texts = ["reach", "grasp", first_label, "reach", second_label, "drop"]
    poses = ["reach", "grasp", "lift", "reach", "lift", "drop"]
    return [build_episode(texts, poses, seed) for seed in range(count)]


def relabel_spans(rows, get_label):
    return [row | {"spans": [[a, b, get_label(text)] for a, b, text in row["spans"]]} for row in rows]


def list_confidences(rows, texts):
    return [
        confidence
        for row in rows
        for (*_, text), confidence in zip(row["spans"], row["span_confidence"], strict=True)
        if text in texts
    ]


@pytest.mark.parametrize("is_timed", [True, False])
@pytest.mark.parametrize("pair", LABEL_PAIRS)
def test_labels_with_identical_signals_are_distinguished_by_order(pair, is_timed):
    rows = build_ordered_episodes(*pair, 16)
    annotated = rows[:6] if is_timed else to_plans(rows[:6])
    unannotated = drop_columns(rows[6:], "spans")
    segmenter = Segmenter().fit(annotated + unannotated)
    assert segmenter.library == {text: [text] for text in ("reach", "grasp", "drop", *pair)}
    assert compute_step_accuracy(segmenter.predict(unannotated), rows[6:]) > 0.95


def test_teach_keeps_new_label_that_never_cooccurs_with_similar_label():
    rows = make_episodes(12)
    segmenter = Segmenter().fit(rows[:6])
    segmenter.teach(relabel_spans(rows[6:], lambda text: text.replace("lift", "lower")))
    assert set(segmenter.library) == {*POSES, "lower"}


def test_indistinguishable_labels_divide_the_confidence(tmp_path):
    rng = Random(0)
    rows = relabel_spans(
        make_episodes(60, seed=1), lambda text: rng.choice(["up", "down"]) if text == "lift" else text
    )
    unannotated = drop_columns(rows[20:], "spans")
    Segmenter().fit(rows[:20] + unannotated).save(tmp_path)
    segmenter = groundling.load(tmp_path)
    predicted = segmenter.predict(unannotated)
    assert 0.3 < np.mean(list_confidences(predicted, {"up", "down"})) < 0.7
    assert np.mean(list_confidences(predicted, POSES)) > 0.9
    assert np.mean(list_confidences(segmenter.predict(to_plans(rows[20:])), {"up", "down"})) > 0.9


def test_symbolic_labels_with_identical_actions_remain_distinct():
    def build_row(label):
        return {"actions": ["walk", "walk", "toggle"], "spans": [[0, 2, "approach"], [2, 3, label]]}

    unannotated = drop_columns([build_row("open")], "spans")
    segmenter = Segmenter(top=2).fit([build_row("open"), build_row("close")] * 6 + unannotated * 50)
    [row] = segmenter.predict(unannotated)
    assert set(segmenter.library) == {"approach", "open", "close"}
    assert {entry["text"] for entry in row["alternatives"][1]} == {"open", "close"}
    assert row["span_confidence"][1] < 0.7


def test_many_rare_labels_are_not_clustered_as_free_text():
    poses = [*POSES]
    rows = [build_episode([f"grasp {4 * seed + i}" for i in range(4)], poses, seed) for seed in range(16)]
    assert len(Segmenter().fit(rows).library) == 64


def test_a_goal_selects_among_labels_with_the_same_signals():
    def build_row(verb, seed):
        return build_episode(["reach", f"{verb} it"], ["reach", "lift"], seed, goal=f"{verb} the top drawer")

    rows = [build_row(verb, seed) for seed, verb in enumerate(["open", "close"] * 5 + ["wipe"])]
    segmenter = Segmenter().fit(rows[:8])
    predicted = segmenter.predict(drop_columns(rows[8:], "spans"))
    assert set(segmenter.library) == {"reach", "open it", "close it"}
    assert compute_step_accuracy(predicted, rows[8:]) > 0.95
    assert min(row["confidence"] for row in predicted) > 0.8
    without_goals = segmenter.predict(drop_columns(drop_columns(rows[8:], "spans"), "goal"))
    assert max(list_confidences(without_goals, {"open it", "close it"})) < 0.6


def test_goal_does_not_override_labels_with_distinct_signals():
    def build_row(first, second, seed):
        goal = f"{first} and then {second}"
        return build_episode([f"do {first}", f"do {second}"], [first, second], seed, goal=goal)

    pairs = [("reach", "grasp"), ("grasp", "lift"), ("lift", "reach")]
    segmenter = Segmenter().fit([build_row(*pair, seed) for seed, pair in enumerate(pairs * 3)])
    reversed_rows = [build_row(second, first, 100) for first, second in pairs]
    assert (
        compute_step_accuracy(segmenter.predict(drop_columns(reversed_rows, "spans")), reversed_rows) > 0.95
    )


def test_free_text_clusters_with_different_neighbors_are_not_merged():
    rng = Random(0)
    prefixes = {"lift": ["lift it up", "raise it"], "lower": ["lower it down", "sink it"]}
    prefixes |= {"reach": ["reach for it", "go to it"], "grasp": ["take hold"], "drop": ["let go"]}

    def generate_description(label):
        choices = ["slowly", "gently", "now"], ["with the"], ["left", "big", "new"], ["arm", "hand", "tool"]
        return " ".join(map(rng.choice, (prefixes[label], *choices)))

    def get_label(text):
        return next(label for label, starts in prefixes.items() if text.startswith(tuple(starts)))

    rows = build_ordered_episodes("lift", "lower", 30)
    segmenter = Segmenter().fit(relabel_spans(rows[:20], generate_description))
    assert 5 <= len(segmenter.library) <= 7
    assert (
        compute_step_accuracy(
            relabel_spans(segmenter.predict(drop_columns(rows[20:], "spans")), get_label), rows[20:]
        )
        > 0.95
    )


def test_case_and_spacing_do_not_make_a_new_label():
    rng = Random(0)
    spellings = ["pick up", "Pick  Up", "pickup", "pick_up", "pick up."]
    rows = relabel_spans(make_episodes(16), lambda text: rng.choice(spellings) if text == "lift" else text)
    segmenter = Segmenter().fit(rows[:12])
    assert len(segmenter.library) == 4
    assert np.mean(list_confidences(segmenter.predict(drop_columns(rows[12:], "spans")), spellings)) > 0.9
    assert segmenter.rename({"pickup": "lift"}).library["lift"] == ["lift"]


@pytest.mark.parametrize("pair", [("go 1 2", "go 12"), ("turn -90", "turn 90"), ("x +", "x -"), ("↑", "↓")])
def test_numbers_and_signs_make_a_new_label(pair):
    assert get_label_key(pair[0]) != get_label_key(pair[1])


def test_rename_merges_synonyms_and_updates_prior():
    rng = Random(0)
    rows = relabel_spans(
        make_episodes(20), lambda text: rng.choice(["lift", "raise"]) if text == "lift" else text
    )
    prior = [{"context": "grasp", "label": label, "probability": 0.5} for label in ("lift", "Raise")]
    segmenter = Segmenter(prior=prior).fit(rows[:12]).rename({"raise": "lift"})
    predicted = segmenter.predict(drop_columns(rows[12:], "spans"))
    assert (
        set(segmenter.library)
        == {text for row in predicted for text in expand_spans(row["spans"])}
        == {*POSES}
    )
    assert np.mean(list_confidences(predicted, {"lift"})) > 0.9
    assert segmenter.prior == [{"context": "grasp", "label": "lift", "probability": 1.0}]


def test_prior_step_does_not_dilute_label_with_common_words():
    lexicon = Segmenter().fit(build_ordered_episodes("move left", "move right", 3))._skill_model.lexicon
    probabilities = {"move left": 0.4, "move right": 0.4, "move left slowly": 0.01, "grasp": 0.19}
    rows = [{"context": "grasp", "label": text, "probability": p} for text, p in probabilities.items()]
    grasp, left, right = lexicon.rank_skills([], ["grasp", "move left", "move right"]).skills[:, 0]
    ratios = priors._compute_prior_ratios(rows, lexicon, 5)
    assert ratios[grasp, left] == pytest.approx(ratios[grasp, right])


@pytest.mark.parametrize("verbs", [["tighten"], ["tighten", "loosen", "inspect", "polish"]])
def test_many_long_labels_that_are_used_once_stay_skills(verbs):
    rng = np.random.default_rng(0)
    texts = [f"{rng.choice(verbs)} screw number {index} on the left panel" for index in range(50)]
    steps = np.repeat(rng.normal(0, 2, (len(texts), 4)), 12, axis=0)
    spans = [[12 * index, 12 * (index + 1), text] for index, text in enumerate(texts)]
    annotated, unannotated = ({"steps": steps + rng.normal(0, 0.3, steps.shape)} for _ in range(2))
    segmenter = Segmenter().fit([annotated | {"spans": spans}])
    [row] = segmenter.predict([unannotated])
    assert segmenter.library.keys() == {*texts}
    assert len({text for *_, text in row["spans"]}) > 45
