import json
from copy import deepcopy

import numpy as np
import pytest

import groundling
from groundling import InputError, Translator
from groundling.worlds import signals

WORDS = ["east", "north", "west", "south"]


@pytest.fixture(scope="module")
def symbol_translator():
    return Translator().fit([*signals.messages(400), *signals.texts(400)])


def sample_headings(count, seed=0, arc_fraction=1.0):
    """Return unit vectors, a noisy hidden state for each, and the nearest compass direction's name."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi * arc_fraction, count)
    situations = np.column_stack([np.cos(angles), np.sin(angles)])
    states = np.tanh(situations @ np.random.default_rng(0).normal(size=(2, 12))) + rng.normal(
        0, 0.1, (count, 12)
    )
    return situations, states, [WORDS[round(angle / np.pi * 2) % 4] for angle in angles]


def create_logs(count=400, arc_fraction=1.0):
    situations, states, _ = sample_headings(count)
    human_situations, _, words = sample_headings(count, 1, arc_fraction)
    agent_rows = [
        {"situation": situation, "message": message}
        for situation, message in zip(situations.tolist(), states.tolist(), strict=True)
    ]
    return agent_rows, [
        {"situation": situation, "text": f"Go to the {word}!"}
        for situation, word in zip(human_situations.tolist(), words, strict=True)
    ]


@pytest.fixture(scope="module")
def vector_translator():
    agent_rows, human_rows = create_logs()
    return Translator().fit(agent_rows + human_rows)


def test_symbols_and_free_text_translate_both_ways(symbol_translator):
    from_message, from_text = symbol_translator.predict([{"message": [1, 6]}, {"text": "The BLUE ring."}])
    assert (from_message["text"], from_message["translated"]) == ("red cube", "text")
    assert (from_text["message"], from_text["translated"]) == ([3, 7], "message")


@pytest.mark.parametrize("method", Translator.methods)
def test_every_method_translates_hidden_states(vector_translator, method):
    translator = deepcopy(vector_translator)
    translator.method = method
    translator.top = 3
    _, states, words = sample_headings(200, 2)
    rows = translator.predict({"message": state} for state in states)
    assert np.mean([word in row["text"] for row, word in zip(rows, words, strict=True)]) > 0.8
    assert all(
        len(row["alternatives"]) == 3 and row["alternatives"][0]["text"] == row["text"] for row in rows
    )


def test_prediction_ignores_the_row_situation(symbol_translator):
    situation = {"colour": "blue", "shape": "ball", "size": "small"}
    [without_situation] = symbol_translator.predict([{"message": [1, 6]}])
    [with_situation] = symbol_translator.predict([{"message": [1, 6], "situation": situation}])
    assert with_situation == without_situation | {"situation": situation}


def test_uninformative_and_unknown_utterances_are_unexplained(symbol_translator, vector_translator):
    rows = symbol_translator.predict(
        [{"message": [9, 9]}, {"message": [40, 41]}, {"text": "zebra"}, {"text": "pick"}]
    )
    rows += vector_translator.predict([{"message": [50.5] * 12}])
    assert [(row["unexplained"], row["filled"], row["confidence"]) for row in rows] == [
        (True, False, None)
    ] * 5


@pytest.mark.parametrize("has_text", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_shuffled_codes_are_unexplained(has_text, seed):
    agent_rows, human_rows = create_logs(200) if seed else ([*signals.messages(200)], [*signals.texts(100)])
    shuffled = [
        row | {"message": other["message"]} for row, other in zip(agent_rows, agent_rows[::-1], strict=True)
    ]
    translator = Translator().fit(shuffled + human_rows if has_text else shuffled)
    assert all(row["unexplained"] and row["text"] is None for row in translator.predict(shuffled))
    assert any("message carries nothing" in note for note in translator.notes)


def test_noise_among_meaningful_vectors_is_unexplained():
    agent_rows, human_rows = create_logs(800)
    for row, noise in zip(agent_rows[::4], np.random.default_rng(0).normal(3, 0.2, (200, 12)), strict=True):
        row["message"] = noise.tolist()
    unexplained = np.array(
        [row["unexplained"] for row in Translator().fit(agent_rows + human_rows).predict(agent_rows)]
    )
    assert unexplained[::4].mean() > 0.9
    assert unexplained[1::4].mean() < 0.05


def test_messages_are_glossed_without_a_text_log():
    translator = Translator().fit(signals.messages(400))
    assert translator.predict([{"message": [2, 7]}])[0]["text"] == "colour = green and shape = ring"
    assert "glossed by the situation's attributes" in translator.notes[0]
    report = translator.evaluate(signals.messages(100, 1, babble=0))
    assert report["accuracy"] == 1 > 0.3 > report["baseline"]


def test_one_text_per_word_is_sufficient():
    agent_rows, _ = create_logs()
    human_rows = [
        {"situation": situation, "text": word}
        for situation, word in zip([[1, 0], [0, 1], [-1, 0], [0, -1]], WORDS, strict=True)
    ]
    _, states, words = sample_headings(200, 2)
    rows = Translator().fit(agent_rows + human_rows).predict({"message": state} for state in states)
    assert np.mean([row["text"] == word for row, word in zip(rows, words, strict=True)]) > 0.8


def test_relational_message_is_translated_using_distractor():
    rng = np.random.default_rng(0)
    rows = [
        {"situation": target, "distractor": distractor}
        | (
            {"message": int(target > distractor)}
            if index % 2
            else {"text": "bigger" if target > distractor else "smaller"}
        )
        for index, (target, distractor) in enumerate(rng.random((600, 2)).tolist())
    ]
    predictions = Translator().fit(rows).predict([{"message": 1}, {"message": 0}])
    assert [row["text"] for row in predictions] == ["bigger", "smaller"]
    assert min(row["confidence"] for row in predictions) > 0.9  # against 0.83 by the situation alone


def test_messages_outside_text_log_coverage_are_unexplained():
    agent_rows, human_rows = create_logs(arc_fraction=0.4)
    translator = Translator().fit(agent_rows + human_rows)
    situations, states, _ = sample_headings(300, 2)
    unexplained = np.array(
        [row["unexplained"] for row in translator.predict({"message": state} for state in states)]
    )
    assert unexplained[situations[:, 1] < -0.8].all()
    assert not unexplained[situations[:, 1] > 0.8].any()
    assert any("Only" in note for note in translator.notes)


def test_filled_rows_are_retranslated_in_the_same_direction(symbol_translator):
    rows = symbol_translator.predict([{"message": [1, 6]}, {"text": "blue ring"}])
    stale_text = {"text": "stale", "written": "stale"}
    stale_message = {"message": [0], "written": "[0]"}
    assert symbol_translator.predict([rows[0] | stale_text, rows[1] | stale_message]) == rows


def test_dictionary_lists_example_situations(symbol_translator, vector_translator):
    [entry] = [
        row
        for row in symbol_translator.dictionary()
        if row["message"] == [1, 6] and row["translated"] == "text"
    ]
    assert {(situation["colour"], situation["shape"]) for situation in entry["evokes"]} == {("red", "cube")}
    assert sum(row["translated"] == "text" for row in vector_translator.dictionary()) <= len(
        vector_translator.lexicon
    )


def test_report_escapes_html():
    human_rows = [row | {"text": row["text"].replace("red", "<b>")} for row in signals.texts(30)]
    agent_rows = [row | {"message": f"<script> {row['message'][0]}"} for row in signals.messages(100)]
    page = Translator().fit(agent_rows + human_rows).report(agent_rows).html()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def replace_cells(rows, row_index, **columns):
    """Set `columns` in the row at `row_index`, or in all rows if it is None."""
    return [
        row | columns if index == row_index or row_index is None else row for index, row in enumerate(rows)
    ]


AGENT_ROWS, HUMAN_ROWS = create_logs(60)
SYMBOL_ROWS = [*signals.messages(30)]


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        (HUMAN_ROWS, "only one language is present"),
        (
            AGENT_ROWS + replace_cells(HUMAN_ROWS, None, situation=[1, 2, 3]),
            "row 61: 'situation' is a list of 3, where .* of 2",
        ),
        (AGENT_ROWS + [*signals.texts(9)], "row 61: 'situation' is a record"),
        (
            SYMBOL_ROWS + [{"situation": {"hue": h}, "text": h} for h in "ab"],
            "have .*'colour'.*the same fields",
        ),
        (replace_cells(AGENT_ROWS, 4, situation=[0.5, float("nan")]), "row 5: 'situation' holds NaN"),
        (replace_cells(AGENT_ROWS, 4, message=[None] * 12), "row 5: 'message' holds NaN"),
        (replace_cells(SYMBOL_ROWS, 2, situation={"colour": float("inf")}), "row 3: 'situation' holds NaN"),
        (replace_cells(AGENT_ROWS, 7, message=[0.5]), "row 8: the message .0.5. is not a vector of 12"),
        (replace_cells(SYMBOL_ROWS, 7, message=[{"a": 1}]), "row 8: the message holds a record"),
        (replace_cells(AGENT_ROWS, None, message=[1, 2]) + HUMAN_ROWS, "the message is constant"),
        (
            AGENT_ROWS + [row | {"situation": [9 + x for x in row["situation"]]} for row in HUMAN_ROWS],
            "barely overlap",
        ),
    ],
)
def test_invalid_input_error_gives_location_and_cause(rows, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Translator().fit(rows)


def test_numeric_strings_translate_as_numbers(symbol_translator, vector_translator):
    state = sample_headings(1)[1][0].tolist()
    for translator, message in ((symbol_translator, [1, 6]), (vector_translator, state)):
        from_numbers, from_text = (
            translator.predict([{"message": value}]) for value in (message, " ".join(map(str, message)))
        )
        assert from_numbers[0]["text"] == from_text[0]["text"] is not None


def test_vector_of_wrong_length_is_rejected_with_row_number(vector_translator):
    with pytest.raises(InputError, match=r"row 2: .* not a vector of 12"):
        vector_translator.predict([{"text": "north"}, {"message": [0.5, 0.5]}])


def test_commands_translate_and_measure_npz_file(cli):
    meanings = np.random.default_rng(0).integers(3, size=(300, 2))
    np.savez("agents.npz", situation=meanings, message=meanings[:, ::-1] + [1, 4], seed=7)
    words = np.array(["red", "green", "blue"])[meanings[:, 0]]
    groundling.write(
        [
            {"Situation": meaning, "Text": text}
            for meaning, text in zip(meanings.tolist(), words.tolist(), strict=True)
        ],
        "people.csv",
    )
    result = cli("translate", "agents.npz", "people.csv", "--dictionary", "words.csv", "--save", "model")
    assert [json.loads(line)["text"] for line in result.out.splitlines()[:300]] == words.tolist()
    assert "600 rows read, 600 learned from, 600 filled" in result.err
    entries = {
        tuple(row["message"]): row["text"]
        for row in groundling.read("words.csv")
        if row["translated"] == "text"
    }
    assert entries == {
        (1 + shape, 4 + index): word
        for shape in range(3)
        for index, word in enumerate(["red", "green", "blue"])
    }
    assert "300 messages and 0 texts" in cli("inspect", "agents.npz").out
    assert (
        "overwrite"
        in cli("translate", "people.csv", "--model", "model", "--dictionary", "people.csv", "--force").err
    )
    measures = {
        row["measure"]: row for row in map(json.loads, cli("structure", "agents.npz").out.splitlines())
    }
    assert measures["topographic_similarity"]["value"] == pytest.approx(1)
    assert abs(measures["topographic_similarity"]["shuffled"]) < 0.05


def test_demo_prints_translations(cli):
    result = cli("demo", "translate")
    assert "[1, 6]    red cube" in result.out
    assert "[9, 9]    (unexplained)" in result.out
