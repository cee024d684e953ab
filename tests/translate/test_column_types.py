import json
from itertools import product
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import groundling
from groundling import InputError, Translator, structure, topographic_similarity
from groundling.translate.column_types import detect_message_format
from groundling.worlds import signals

MEANINGS = [*product(range(4), range(3), range(2))]
WORDS = [
    ["ba", "ki", "mo", "zu"][first] + ["-l", "-r", "-n"][second] + "aeo"[third]
    for first, second, third in MEANINGS
]
MEASURES = [
    topographic_similarity,
    groundling.positional_disentanglement,
    groundling.bag_of_symbols_disentanglement,
]


def create_rows(situations, messages):
    return [
        {"situation": situation, "message": message}
        for situation, message in zip(situations, messages, strict=True)
    ]


def join_symbols(delimiter):
    return [delimiter.join(map(str, [first + 8, second + 20, third])) for first, second, third in MEANINGS]


DIGITS = ["".join(str(value + 1) for value in meaning) for meaning in MEANINGS]


@given(st.sampled_from([WORDS, DIGITS, join_symbols(" "), join_symbols(","), join_symbols("-")]), st.data())
def test_one_changed_message_does_not_change_the_format(messages, data):
    index = data.draw(st.integers(0, len(messages) - 1))
    position = data.draw(st.integers(0, 3))
    changed = [*messages]
    changed[index] = (
        messages[index][:position] + data.draw(st.sampled_from(" \t,-.;|0")) + messages[index][position:]
    )
    assert detect_message_format(changed) == detect_message_format(messages)


@pytest.mark.parametrize("messages", [WORDS, DIGITS])
@pytest.mark.parametrize("character", " \t,.")
def test_one_stray_character_has_small_effect_on_topographic_similarity(messages, character):
    changed = [messages[0][0] + character + messages[0][1:], *messages[1:]]
    expected = pytest.approx(
        topographic_similarity(MEANINGS, messages), abs=1e-9 if character.isspace() else 0.1
    )
    assert topographic_similarity(MEANINGS, changed) == expected


@pytest.mark.parametrize("delimiter", [" ", ",", ", ", "-", "|", "\t"])
def test_delimited_numbers_are_tokens(delimiter):
    assert topographic_similarity(MEANINGS, join_symbols(delimiter)) == pytest.approx(1)


def test_recurring_words_are_tokens_even_if_most_messages_have_one():
    assert detect_message_format(["ba", "ki", "mo"] * 7 + ["ba ki", "mo ki", "ba mo"]).type == "tokens"
    assert detect_message_format([*WORDS, "q rst", "uv w", "x yz"]).type == "characters"


@pytest.mark.parametrize("measure", MEASURES)
def test_one_fraction_leaves_integers_discrete(measure):
    meanings = np.random.default_rng(0).integers(6, size=(300, 3))
    messages = np.random.default_rng(1).permutation(6)[meanings] + [1, 7, 13]
    changed_meanings = meanings.astype(float)
    changed_messages = messages.astype(float)
    changed_meanings[0, 0] = changed_messages[1, 1] = 2.5
    assert measure(changed_meanings, changed_messages) == pytest.approx(measure(meanings, messages), abs=0.07)


@pytest.mark.parametrize(("shape", "level_count"), [((3, 6, 6), 256), ((8, 8), 17), ((3,), 256), ((2,), 80)])
def test_integer_measurements_score_as_real_numbers(shape, level_count):
    rng = np.random.default_rng(0)
    brightness = rng.random((300, 2))
    pixels = np.resize(brightness.T, (np.prod(shape), 300)).T + rng.normal(0, 0.02, (300, np.prod(shape)))
    integer_pixels = (pixels.clip(0, 1) * (level_count - 1)).astype(np.uint8).reshape(300, *shape)
    messages = (4 * brightness).astype(int) + np.array([1, 5])
    integer_report, real_report = (
        structure(create_rows(situations, messages))
        for situations in (integer_pixels, integer_pixels / (level_count - 1))
    )
    assert {*integer_report.situation_types.values()} == {"numbers"}
    assert integer_report.metrics == pytest.approx(real_report.metrics, abs=0.01)


@pytest.mark.parametrize("id_count", [60, 300])
def test_ids_are_categories_beside_angles_that_are_numbers(id_count):
    rng = np.random.default_rng(0)
    ids, angles = rng.integers([id_count, 360], size=(1200, 2)).T.tolist()
    names = rng.permutation(id_count) + 10
    situations = [{"object": id_, "angle": angle} for id_, angle in zip(ids, angles, strict=True)]
    messages = np.column_stack([names[ids], np.array(angles) // 45])
    assert structure(create_rows(situations, messages)).situation_types == {
        "angle": "numbers",
        "object": "categories",
    }


@pytest.mark.parametrize("offset", [0, 128])
def test_quantized_messages_are_vectors(offset):
    rng = np.random.default_rng(0)
    situations = rng.normal(size=(200, 3))
    vectors = situations @ np.linalg.qr(rng.normal(size=(8, 3)))[0].T
    report = structure(create_rows(situations, (40 * vectors).round().astype(int) + offset))
    assert (report.message_type, report["topographic_similarity"]) == ("vector", pytest.approx(1, abs=0.01))


@pytest.mark.parametrize(("delimiter", "mark"), [(" ", "."), (",", "."), (", ", "."), (" ", ",")])
def test_real_numbers_as_text_are_vectors(delimiter, mark):
    situations = np.random.default_rng(0).normal(size=(30, 3))
    messages = [delimiter.join(map(str, row)).replace(".", mark) for row in situations.tolist()]
    assert topographic_similarity(situations, messages) == pytest.approx(1, abs=1e-4)


def test_types_are_reported_and_can_be_set(cli):
    rows = create_rows([{"size": size, "shape": shape} for size, shape, _ in MEANINGS], WORDS)
    groundling.write(rows, "log.jsonl")
    assert "read as characters. Attributes read as categories" in cli("structure", "log.jsonl").err
    result = cli("structure", "log.jsonl", "--message-type", "tokens", "--situation-type", "size=numbers")
    report = structure(rows, message_type="tokens", situation_type={"size": "numbers"})
    assert [*map(json.loads, result.out.splitlines())] == report.rows != structure(rows).rows
    assert "read as numbers: ['size']" in result.err
    assert "Messages are read as tokens" in report.html()
    assert topographic_similarity(
        MEANINGS, MEANINGS, message_type="vector", situation_type="numbers"
    ) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"message_type": "letters"}, "message_type"),
        ({"situation_type": "real"}, "situation_type"),
        ({"situation_type": {"color": "numbers"}}, "colour"),
        ({"situation_type": {"colour": "numbers"}}, "holds words"),
    ],
)
def test_invalid_types_are_rejected(settings, cause):
    for run_with_settings in (
        lambda rows: structure(rows, **settings),
        lambda rows: Translator(**settings).fit(rows),
    ):
        with pytest.raises(InputError, match=cause):
            run_with_settings([*signals.messages(30)])


def test_saved_translator_parses_messages_with_its_training_format(cli):
    rows = [row | {"message": "".join(map(str, row["message"]))} for row in signals.messages(300)]
    rows[0]["message"] = " ".join(rows[0]["message"])
    groundling.write(rows, "log.jsonl")
    assert "read as characters" in cli("translate", "log.jsonl", "--save", "model").err
    translator = groundling.load("model")
    assert translator.resolved_message_type == "characters"
    for message in ("27", "2 7", 27, [2, 7]):
        assert translator.predict([{"message": message}])[0]["text"] == "colour = green and shape = ring"


def test_translator_keeps_the_types_that_were_set(cli):
    levels = np.random.default_rng(0).integers(9, size=300).tolist()
    groundling.write(
        create_rows([{"level": level} for level in levels], [f"{level} {level}" for level in levels]),
        "log.csv",
    )
    cli("translate", "log.csv", "--message-type", "vector", "--situation-type", "numbers", "--save", "model")
    translator = groundling.load("model")
    assert (translator.resolved_message_type, translator.resolved_situation_types) == (
        "vector",
        {"level": "numbers"},
    )
    assert translator.predict([{"message": "8 8"}])[0]["text"] == "level is high"


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_few_texts_are_used_only_if_permutation_test_passes(is_shuffled):
    text_rows = [*signals.texts(30)]
    texts = [row["text"] for row in text_rows]
    if is_shuffled:
        Random(0).shuffle(texts)
    text_rows = [row | {"text": text} for row, text in zip(text_rows, texts, strict=True)]
    rows = (
        Translator().fit([*signals.messages(200), *text_rows]).predict([{"message": [1, 6]}, {"text": "red"}])
    )
    assert [row["unexplained"] for row in rows] == [is_shuffled] * 2


def test_stray_spaces_between_recurring_syllables_leave_characters():
    spaced_words = [f"{word[:2]} {word[2:]}" for word in (WORDS[0], WORDS[1], WORDS[6])]
    assert detect_message_format([*WORDS, *spaced_words]).type == "characters"


@pytest.mark.parametrize(("level_count", "step"), [(16, 1), (21, 1), (24, 15)])
def test_few_ordered_levels_are_numbers_beside_ids(level_count, step):
    rng = np.random.default_rng(0)
    levels = rng.integers(level_count, size=(300, 3))
    names = rng.permutation(level_count) + 10
    messages = np.column_stack([4 * levels[:, 0] // level_count, names[levels[:, 1]]])
    types = structure(create_rows(step * levels, messages)).situation_types
    assert types == {"x[0]": "numbers", "x[1]": "categories", "x[2]": "numbers"}


def test_digit_codes_are_characters_in_every_file_format(tmp_path):
    rows = create_rows([*map(list, MEANINGS)], DIGITS)
    groundling.write(rows, tmp_path / "log.csv")
    assert structure(groundling.read(tmp_path / "log.csv")).metrics == structure(rows).metrics
    assert detect_message_format([*map(int, DIGITS)]).type == "characters"
    assert detect_message_format([*range(100, 124)]).type == "tokens"
