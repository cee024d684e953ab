import json
import os
from pathlib import Path
from random import Random

import numpy as np
import pytest

import groundling
from groundling import InputError, Matcher
from groundling.bench.datasets import synthetic_paraphrases
from groundling.bench.match import paraphrases
from groundling.text import contrast_words
from groundling.text.contrast_words import parse_sentence
from groundling.text.embedding_cache import EmbeddingCache
from groundling.text.sentence_classifier import RIDGE_PENALTY, SentenceClassifier

TASKS = [
    "put the bowl on the plate",
    "put the plate on the bowl",
    "turn on the lamp",
    "turn off the lamp",
    "open the left drawer",
    "open the right drawer",
    "put the pillow on the sofa",
]


def build_rows(tasks):
    return [{"text": task, "label": task} for task in tasks]


def predict_label(matcher, text):
    return matcher.predict([{"text": text}])[0]["label"]


@pytest.fixture(scope="module")
def matcher():
    return Matcher().fit(build_rows(TASKS))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Put the bowl on the plate.", 0),
        ("could you set the plate onto the bowl?", 1),
        ("On the plate, put the bowl", 0),
        ("switch the light on", 2),
        ("switch the light off", 3),
        ("pull the drawer on the right open", 5),
        ("lay the cushion on the couch", 6),
    ],
)
def test_predict_handles_synonyms_word_order_and_function_words(matcher, text, expected):
    assert predict_label(matcher, text) == TASKS[expected]


@pytest.mark.parametrize(
    "text",
    [
        "what is the capital of France?",
        "asdf qwer",
        "?!",
        "close the left drawer",
        "put the sofa on the pillow",
        "take the pillow off the sofa",
        "don't turn on the lamp",
    ],
)
def test_unrelated_or_contradicting_command_is_rejected(matcher, text):
    [row] = matcher.predict([{"text": text}])
    assert (row["label"], row["best"] in TASKS) == (None, True)


@pytest.mark.parametrize(
    "text",
    [
        "the lamp is still off",
        "the lamp is still on",
        "the door is still open",
        "the door is still closed",
        "the door is still shut",
        "go ahead and open it right now",
    ],
)
def test_parse_does_not_rewrite_statements_or_idioms(text):
    assert parse_sentence(text).normalized_text == text


@pytest.mark.parametrize("is_local", [False, True])
def test_model_saved_with_removed_rewrite_loads_and_predicts(matcher, tmp_path, monkeypatch, is_local):
    """Older models hold the vector of "the lamp is turn on" for "the lamp is still off"."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    encoder = snapshot_download(matcher.encoder, allow_patterns=patterns) if is_local else matcher.encoder
    rows = build_rows(["the lamp is still off", *TASKS[4:]])
    queries = [{"text": "the light is still off"}]
    with monkeypatch.context() as patch:
        patch.setitem(contrast_words._CANONICAL_FORMS, "still off", "turn on")
        parse_sentence.cache_clear()
        Matcher(encoder=encoder).fit(rows).save(tmp_path / "model")
    parse_sentence.cache_clear()

    loaded = groundling.load(tmp_path / "model")
    loaded.encoder = encoder
    [actual], [expected] = loaded.predict(queries), Matcher().fit(rows).predict(queries)
    assert actual["label"] == "the lamp is still off"
    assert actual["confidence"] == pytest.approx(expected["confidence"], abs=0.005)


def test_classifier_outperforms_nearest_neighbor_on_development_paraphrases(matcher):
    encoder = matcher._embeddings.encoder
    correct_counts = np.zeros(2)
    for training_pairs, queries in synthetic_paraphrases.generate_paraphrase_trials(2, Random(1)):
        texts, labels = zip(*training_pairs, strict=True)
        expected = [label for _, label in queries]
        query_texts = [text for text, _ in queries]
        actual = np.argmax(
            [*SentenceClassifier(texts, labels, matcher._embeddings).predict_proba(query_texts)], 1
        )
        correct_counts += [
            (predicted == expected).sum()
            for predicted in (actual, (encoder(query_texts) @ encoder(texts).T).argmax(1))
        ]
    assert correct_counts[0] > 1.05 * correct_counts[1]


def test_saved_model_records_encoder_revision_and_is_batch_invariant(matcher, tmp_path):
    matcher.save(tmp_path)
    queries = [{"text": f"please {task} now"} for task in TASKS]
    loaded = groundling.load(tmp_path)
    assert len(loaded._embeddings.encoder.revision) == 40
    assert loaded.predict(queries) == [prediction for row in queries for prediction in matcher.predict([row])]


def test_colliding_labels_are_reported_and_rejected(matcher):
    assert matcher.collisions() == []
    rows = [*build_rows(TASKS[2:5]), {"text": "Turn on the lamp.", "label": "light"}]
    rows.append({"text": "please open the left drawer", "label": "drawer"})
    colliding_matcher = Matcher(encoder="words").fit(rows)
    assert {frozenset(pair) for pair in colliding_matcher.collisions()} == {
        frozenset(["light", TASKS[2]]),
        frozenset(["drawer", TASKS[4]]),
    }
    [row] = colliding_matcher.predict([{"text": "turn on the lamp"}])
    assert (row["label"], row["confidence"]) == (None, 0.5)
    assert "collide" in colliding_matcher.report().notes[0]


def test_commands_with_different_numbers_do_not_match():
    floor_matcher = Matcher(encoder="words").fit(build_rows(["go to floor 7", "go to floor 12"]))
    texts = ("please go to floor 12", "go to floor seven", "go to floor 13")
    assert [predict_label(floor_matcher, text) for text in texts] == ["go to floor 12", "go to floor 7", None]


def test_single_label_is_matched_or_rejected():
    single_label_matcher = Matcher(encoder="words").fit(build_rows(["turn on the lamp"]))
    assert [
        predict_label(single_label_matcher, text)
        for text in ("turn the lamp on", "turn off the lamp", "fetch a spoon")
    ] == [
        "turn on the lamp",
        None,
        None,
    ]


def test_blank_text_is_skipped_in_predict_and_invalid_in_fit(matcher):
    for row in matcher.predict([{"text": ""}, {"text": "  "}, {"text": None}]):
        assert (row["label"], row["best"], row["filled"]) == (None, None, False)
    with pytest.raises(InputError, match="row 2: 'text' is blank in a labeled row"):
        Matcher(encoder="words").fit([*build_rows(TASKS[:1]), {"text": " ", "label": "a"}])


def test_predicted_labels_preserve_json_type():
    labels = [0, [1, 0, 3], "007", False]
    texts = ["拿起杯子", "放下盘子", "open it", "wait"]
    word_matcher = Matcher(encoder="words").fit(
        {"text": text, "label": label} for text, label in zip(texts, labels, strict=True)
    )
    assert json.dumps(
        [predict_label(word_matcher, text) for text in ["请拿起杯子", *texts[1:]]]
    ) == json.dumps(labels)


def test_unloadable_encoder_is_an_error_without_fallback(cli, working_directory):
    groundling.write(build_rows(TASKS), "tasks.csv")
    (working_directory / "empty_model").mkdir()
    result = cli("match", "tasks.csv", "--encoder", "empty_model")
    assert (result.status, result.out) == (2, "")
    assert "empty_model: the model cannot be loaded" in result.err


def test_rejecting_unknown_label_counts_as_correct(matcher):
    test_rows = [{"text": "feed the cat", "label": "feed"}, {"text": "switch the lamp on", "label": TASKS[2]}]
    scores = matcher.evaluate(test_rows)
    assert [scores[key] for key in ("accuracy", "refused_without_label", "coverage")] == [1, 1, 1]
    assert "Accuracy against coverage" in scores.html()


@pytest.mark.parametrize("name", ["lerobot-v2", "lerobot-v3"])
def test_lerobot_tasks_are_used_as_labels(cli, working_directory, public_data, name):
    public_data(name)
    directory = next(Path(os.environ["GROUNDLING_DATA"], name).glob("**/meta/info.json")).parent.parent
    episodes = groundling.read(directory)
    task = episodes[0]["goal"]
    groundling.write([{"text": f"Please, {task}"}, {"text": "sing a song"}], "commands.csv")
    result = cli("match", directory, "commands.csv", "--encoder", "words", "--only-filled")
    assert [json.loads(line)["label"] for line in result.out.splitlines()] == [task, None]
    assert Matcher(encoder="words").fit(episodes).labels == [task]


def test_load_paraphrases_returns_all_rows(public_data):
    public_data("talar-instructions")
    rows = paraphrases.load_paraphrases()
    assert (len(rows), len({row["label"] for row in rows})) == (4092, 10)


@pytest.mark.parametrize("embedding_size", [3, 30])
def test_primal_and_dual_ridge_match_scikit_learn(embedding_size):
    from sklearn.linear_model import Ridge

    labels = np.array([0, 0, 0, 1, 2, 2, 1])
    classifier = SentenceClassifier(TASKS, labels, EmbeddingCache("words"))
    classifier._sentence_embeddings = np.random.default_rng(0).normal(size=(len(TASKS), embedding_size))
    reference = Ridge(RIDGE_PENALTY, fit_intercept=False).fit(
        classifier._sentence_embeddings, np.eye(3)[labels], np.bincount(labels)[labels] ** -0.75
    )
    assert classifier._ridge_coefficients == pytest.approx(reference.coef_.T, abs=1e-5)
