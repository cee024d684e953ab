import json
from copy import deepcopy
from random import Random

import numpy as np
import pytest
from helpers import drop_columns, states
from hypothesis import given
from hypothesis import strategies as st

from groundling import Follower, InputError, worlds
from groundling.follow import follower as follower_module


@pytest.fixture(scope="module")
def pretrained():
    return Follower().fit(worlds.experience("blocks", 1000, named=True))


@pytest.fixture
def blocks_follower(pretrained):
    return deepcopy(pretrained)


def generate_commands(count, seed=0, language=1, **columns):
    return [row | columns for row in worlds.commands("blocks", count, seed, language, named=True)]


def predict_state(follower, before, text, **columns):
    return follower.predict([{"before": before, "text": text, **columns}])[0]["after"]


def test_teach_learns_command_from_one_example():
    follower = Follower().teach(
        [{"before": [["red"], ["blue"]], "text": "usuń czerwone", "after": [[], ["blue"]]}]
    )
    assert predict_state(follower, [["blue"], ["red"]], "Usuń czerwone!") == [["blue"], []]


def test_known_words_generalize_to_unseen_sentences(blocks_follower):
    training_rows = generate_commands(80)
    unseen_rows = [
        row
        for row in generate_commands(3000, seed=1)
        if row["text"] not in {training_row["text"] for training_row in training_rows}
    ]
    assert blocks_follower.teach(training_rows).evaluate(unseen_rows[:100])["accuracy"] > 0.6
    assert next(iter(blocks_follower.vocabulary()[worlds.to_invented_language("orange", 1)])) == '"orange"'


def test_pre_learning_improves_few_shot_accuracy(blocks_follower):
    scores = [
        follower.teach(generate_commands(10)).evaluate(generate_commands(200, seed=1))["accuracy"]
        for follower in (blocks_follower, Follower())
    ]
    assert scores[0] > scores[1] + 0.05


def test_confidence_is_calibrated(blocks_follower):
    """A quarter of the outcomes are corrupted, so ignoring the noise gives a calibration error above 0.25."""
    noisy = [
        row | {"after": row["before"][::-1]} if i % 4 == 0 else row
        for i, row in enumerate(generate_commands(1200))
    ]
    assert blocks_follower.teach(noisy[:200]).evaluate(noisy[200:])["calibration_error"] < 0.14


def test_commands_without_spaces_are_learned(blocks_follower):
    english = "remove put on not first last blue brown red orange".split()
    translations = "删除 放 在 不是 第一 最后 蓝色 棕色 红色 橙色".split()
    chinese = dict(zip(english, translations, strict=True))
    rows = [
        row | {"text": "".join(map(chinese.get, row["text"].split()))}
        for row in generate_commands(220, language=None)
    ]
    assert blocks_follower.teach(rows[:120]).evaluate(rows[120:])["accuracy"] > 0.8


def test_new_speaker_starts_from_shared_model_and_adapts(blocks_follower):
    blocks_follower.teach(
        generate_commands(60, language=None, speaker="ann")
        + generate_commands(60, 1, language=None, speaker="bob")
    )
    state = [["red"], ["blue"], ["brown"], ["red"]]
    assert predict_state(blocks_follower, state, "remove red", speaker="cy") == [[], ["blue"], ["brown"], []]
    for before in (
        [["blue"], ["red"], ["red"]],
        [["red"], ["blue"], ["orange"]],
        [["red"], ["brown"], ["blue"]],
    ):
        after = [[] if stack == ["blue"] else stack for stack in before]
        blocks_follower.teach([{"before": before, "text": "remove red", "after": after, "speaker": "cy"}])
    assert predict_state(blocks_follower, state, "remove red", speaker="cy") == [
        ["red"],
        [],
        ["brown"],
        ["red"],
    ]
    assert predict_state(blocks_follower, state, "remove red", speaker="ann") == [[], ["blue"], ["brown"], []]
    assert blocks_follower.speakers == ["ann", "bob", "cy"]


def test_shared_model_pools_speakers_with_one_command_each(blocks_follower):
    blocks_follower.teach([row | {"speaker": index} for index, row in enumerate(generate_commands(150))])
    assert blocks_follower.evaluate(generate_commands(100, seed=1, speaker="new"))["accuracy"] > 0.7


def test_unseen_symbol_is_matched_by_surface_form(blocks_follower):
    blocks_follower.teach(generate_commands(60, language=None))
    assert predict_state(blocks_follower, [["teal"], ["red"], ["teal"]], "remove teal") == [[], ["red"], []]
    assert predict_state(blocks_follower, [["blue"], ["red"]], "put pink on red") == [
        ["blue"],
        ["red", "pink"],
    ]


def sample_letters(rng):
    return rng.sample("abcdefghijk", rng.randint(4, 8))


def sample_stacks(rng):
    return [sample_letters(rng)[: rng.randint(1, 4)] for _ in range(rng.randint(3, 5))]


def sample_todo_list(rng):
    return {
        "items": [{"name": name, "done": rng.random() < 0.5} for name in sample_letters(rng)],
        "page": rng.randrange(50),
    }


CHANGES = {
    "swap": (sample_letters, lambda state: [state[-1], *state[1:-1], state[0]]),
    "reverse": (sample_letters, lambda state: state[::-1]),
    "sort": (sample_letters, sorted),
    "clear": (sample_letters, lambda state: []),
    "move": (sample_stacks, lambda state: [state[0][:-1], *state[1:-1], state[-1] + state[0][-1:]]),
    "one more list": (sample_stacks, lambda state: [*state, []]),
    "one list fewer": (sample_stacks, lambda state: state[1:]),
    "transpose": (
        lambda rng: [sample_letters(rng)[:4] for _ in "abc"],
        lambda state: [*map(list, zip(*state, strict=True))],
    ),
    "upper case": (lambda rng: "".join(sample_letters(rng)), str.upper),
    "drop a word": (
        lambda rng: " ".join(2 * letter for letter in sample_letters(rng)),
        lambda state: state.rpartition(" ")[0],
    ),
    "count": (sample_todo_list, lambda state: state | {"page": state["page"] + 1}),
    "filter": (
        sample_todo_list,
        lambda state: state | {"items": [item for item in state["items"] if not item["done"]]},
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_edit_types_are_learned_without_unlabeled_transitions(name):
    sample_state, apply_change = CHANGES[name]
    rng = Random(0)
    rows = [
        {"before": (state := sample_state(rng)), "text": "zrób to", "after": apply_change(state)}
        for _ in range(26)
    ]
    assert Follower().fit(rows[:6]).evaluate(rows[6:])["accuracy"] == 1


def test_move_onto_mentioned_symbol_is_learned():
    def sample_row(rng):
        colors = rng.sample(["red", "green", "blue", "pink", "black", "white"], 6)
        before = [colors[:1], colors[1:3], colors[3:]]
        source, target = rng.sample(range(3), 2)
        after = deepcopy(before)
        after[target].append(after[source].pop())
        return {"before": before, "text": f"put {before[source][-1]} on {before[target][-1]}", "after": after}

    rows = [sample_row(Random(seed)) for seed in range(400)]
    assert (
        Follower().fit(drop_columns(rows[:300], "text") + rows[300:350]).evaluate(rows[350:])["accuracy"]
        > 0.8
    )


def test_command_effect_can_depend_on_record_field():
    def sample_row(rng):
        before = {"x": rng.randrange(99), "y": rng.randrange(99), "facing": rng.choice("NESW")}
        axis, delta = {"N": ("y", 1), "E": ("x", 1), "S": ("y", -1), "W": ("x", -1)}[before["facing"]]
        return {"before": before, "text": "forward", "after": before | {axis: before[axis] + delta}}

    rows = [sample_row(Random(seed)) for seed in range(50)]
    assert Follower().fit(rows[:25]).evaluate(rows[25:])["accuracy"] == 1


def test_states_of_thousand_cells_are_learned():
    follower = Follower().fit(
        [*worlds.experience("tiles", 40, size=32), *worlds.commands("tiles", 30, size=32)]
    )
    assert follower.evaluate(worlds.commands("tiles", 30, seed=1, size=32))["accuracy"] > 0.3


@given(st.lists(st.tuples(states, st.text(max_size=12), states), max_size=6), states)
def test_alternatives_are_ranked_and_distinct_for_arbitrary_input(examples, state):
    rows = [{"before": before, "text": text, "after": after} for before, text, after in examples]
    follower = Follower(top=3).fit(rows)
    [row] = follower.predict([{"before": state, "text": examples[0][1] if examples else ""}])
    confidences = [alternative["confidence"] for alternative in row["alternatives"]]
    assert confidences == sorted(confidences, reverse=True)
    assert 0 < sum(confidences) <= 1 + 1e-9
    assert len({json.dumps(alternative["after"]) for alternative in row["alternatives"]}) == len(confidences)


def test_predict_ranks_both_outcomes_of_conflicting_examples():
    rows = [{"before": "ab", "text": "go", "after": after} for after in "ab" * 10]
    [row] = Follower(top=2).fit(rows).predict([{"before": "ab", "text": "go"}])
    assert {alternative["after"] for alternative in row["alternatives"]} == {"a", "b"}
    assert row["confidence"] < 0.7


def test_state_log_is_equivalent_to_its_transitions():
    rows = [*worlds.experience("records", 20), *worlds.commands("records", 20)]
    log = []
    for episode, row in enumerate(rows):
        log += [
            {"state": row["before"], "text": row.get("text"), "episode": episode},
            {"state": row["after"], "episode": episode},
        ]
    query = {"text": rows[-1]["text"], "episode": "new"}
    from_log = Follower().fit(log).predict([*log, {"state": rows[0]["before"], **query}])
    assert [row["filled"] for row in from_log] == [False] * len(log) + [True]
    [from_rows] = Follower().fit(rows).predict([{"before": rows[0]["before"], **query}])
    assert drop_columns(from_log[-1:], "state") == drop_columns([from_rows], "before")


def test_teach_row_by_row_equals_single_call():
    rows = Random(0).sample([*worlds.experience("records", 30), *worlds.commands("records", 30)], 60)
    incremental = Follower()
    queries = drop_columns(rows, "after")
    for row in rows:
        incremental.predict(drop_columns([row], "after"))
        incremental.teach([row])
    assert incremental.predict(queries) == Follower().teach(rows).predict(queries)


def test_vocabulary_is_unaffected_by_row_order_and_predict(blocks_follower):
    rows = generate_commands(30)
    reversed_follower = deepcopy(blocks_follower).teach(rows[::-1])
    vocabulary = blocks_follower.teach(rows).vocabulary()
    blocks_follower.predict(
        {"before": [["red"]], "text": text} for text in ("żółte klocki", "删除红色", "🙂", "", "?")
    )
    assert blocks_follower.vocabulary() == vocabulary
    assert list(reversed_follower.vocabulary()) == list(vocabulary)


def test_parallel_predictions_equal_serial_predictions(blocks_follower, monkeypatch):
    queries = drop_columns(generate_commands(20, seed=1), "after")
    expected = blocks_follower.teach(generate_commands(20)).predict(queries)
    monkeypatch.setattr(follower_module, "MIN_PARALLEL_QUERIES", 2)
    blocks_follower.workers = 2
    assert blocks_follower.predict(queries) == expected


def test_states_accept_arrays_and_tuples_and_are_copied():
    state = [1, 2, 3]
    follower = Follower().teach([{"before": state, "text": "flip", "after": (3, 2, 1)}])
    state.clear()
    assert predict_state(follower, np.array([1, 2, 3]), "flip") == [3, 2, 1]


def test_report_warns_of_low_rule_coverage(pretrained):
    rng = Random(0)
    random_rows = [
        {name: [rng.random() for _ in range(3)] for name in ("before", "after")} for _ in range(60)
    ]
    report = Follower(method="rules").fit(random_rows).report()
    assert "beyond the rules" in report.notes[0]
    assert "Transitions that no rule explains" in report.html()
    assert pretrained.report()["explained"] > 0.99


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"before": [0] * 10_001}, "more than 10,000 cells"),
        ({"before": "a" * 10_001}, "more than 10,000 cells"),
        ({"before": json.loads("[" * 40 + "1" + "]" * 40)}, "more than 32 levels"),
        ({"before": ["a" * 2_000_000]}, "more than 1,000,000 characters"),
        ({"before": [float("nan")]}, "not a JSON value"),
        ({"after": {1, 2}}, "not a JSON value"),
        ({"before": None}, "is blank"),
        ({"text": ["go", "on"]}, "one string"),
    ],
)
def test_invalid_row_error_includes_row_number(columns, message):
    valid_row = {"before": [1], "text": "go", "after": []}
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        Follower().fit([valid_row, valid_row | columns])


def test_fit_teaches_incremental_rows_after_the_others():
    batch_rows = [*worlds.experience("blocks", 60), *generate_commands(5, seed=2)]
    rows = generate_commands(12)
    incremental_rows = [row | {"incremental": True} for row in rows]
    queries = drop_columns(generate_commands(20, seed=1), "after")
    expected = Follower().fit(batch_rows).teach(rows).predict(queries)
    assert Follower().fit(incremental_rows + batch_rows).predict(queries) == expected
