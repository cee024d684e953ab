import json
import threading
import time
from email.utils import formatdate
from http.server import ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from mock_lm_server import MockHandler, MockModel

import groundling
from groundling import InputError, Rescorer
from groundling.data.blob_cache import BlobCache
from groundling.rescore.lm import completion_client
from groundling.rescore.lm.prior import PriorEstimator
from groundling.rescore.lm.remote_scoring import MAX_LOG_ODDS

ROWS = [
    {"scores": {"oven": 0.48, "pillow": 0.52}, "context": "kitchen"},
    {"scores": {"oven": 0.52, "pillow": 0.48}, "context": "bedroom"},
]
QUESTIONS = ["An oven: in the", "A pillow: in the"]
ANSWERS = ["kitchen", "bedroom", "living room", "shed"]
EXACT_DIALECTS = ["vllm", "prompt-logprobs", "unbatched-echo", "llama.cpp"]
CHAT_DIALECTS = ["openai", "openai-reasoning", "ollama", "top-20", "shifted-echo"]


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.setattr(completion_client, "BACKOFF_SECONDS", 0)
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(completion_client.KEY_VARIABLE, "sk-secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as http_server:
        http_server.model = MockModel(address=f"http://127.0.0.1:{http_server.server_port}")
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server.model
        http_server.model.released.set()
        http_server.shutdown()


@pytest.fixture
def sleeps(monkeypatch):
    """The durations for which the client would have slept between attempts."""
    durations = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=durations.append, time=time.time))
    return durations


def request_scores(model, questions=QUESTIONS, answers=ANSWERS):
    return PriorEstimator(model.address).compute_log_probs(questions, answers)


def get_exact_scores(model, questions=QUESTIONS, answers=ANSWERS):
    scores = [[model.get_exact_score(question, answer) for answer in answers] for question in questions]
    return pytest.approx(np.array(scores), rel=1e-3)  # the cache holds half precision


def predict_labels(rescorer, rows=ROWS):
    return [row["label"] for row in rescorer.predict(rows)]


@pytest.mark.parametrize("dialect", EXACT_DIALECTS)
def test_scores_are_exact_although_no_answer_is_in_the_top_list(model, dialect):
    model.dialect = dialect
    assert request_scores(model) == get_exact_scores(model)


def test_top_list_is_used_only_if_it_holds_every_word(model):
    model.dialect = "top-5"
    model.filler_logit = -5
    listed_answers = ["garage room", "garage"]
    assert request_scores(model, answers=listed_answers) == get_exact_scores(model, answers=listed_answers)
    # The unlisted answer is outside the sample with which the scorer is chosen.
    answers = [*listed_answers * 2, "shed", *listed_answers * 3]
    with pytest.raises(InputError, match=r"no exact log-probabilities .* status 404"):
        request_scores(model, answers=answers)


@pytest.mark.parametrize("dialect", CHAT_DIALECTS)
def test_chat_scores_are_the_log_odds_of_yes(model, dialect):
    model.dialect = dialect
    scores = request_scores(model, answers=["kitchen", "bedroom"])
    assert scores == pytest.approx(np.array([[2, -2], [-2, 2]]), abs=1e-2)


def test_chat_scores_are_finite_if_yes_or_no_is_unlisted(model):
    model.dialect = "openai"
    model.chat_margin = 30
    scores = request_scores(model, answers=["kitchen", "bedroom"])
    assert scores == pytest.approx(MAX_LOG_ODDS * np.array([[1, -1], [-1, 1]]), abs=1e-2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dialect": "no-logprobs"}, "has no log-probabilities"),
        ({"dialect": "top-5"}, "status 404"),
        ({"dialect": "ollama", "chat_words": ("<think>", "Okay")}, "does not begin with Yes or No"),
    ],
)
def test_server_that_cannot_score_answers_is_rejected(model, changes, cause):
    vars(model).update(changes)
    with pytest.raises(InputError, match=f"{cause}.*to another server"):
        Rescorer(lm=model.address).fit(ROWS)


@pytest.mark.parametrize("dialect", ["vllm", "llama.cpp", "openai"])
def test_command_rescores_and_stores_neither_key_nor_address(model, cli, working_directory, dialect):
    model.dialect = dialect
    groundling.write(ROWS, "rows.jsonl")
    result = cli("rescore", "rows.jsonl", "--lm", model.address, "--save", "model", "--report", "page.html")
    assert [json.loads(line)["label"] for line in result.out.splitlines()] == ["oven", "pillow"]
    assert {authorization for *_, authorization in model.requests} == {"Bearer sk-secret"}
    assert not any(
        b"sk-secret" in path.read_bytes() for path in working_directory.rglob("*") if path.is_file()
    )
    model.requests.clear()
    with pytest.raises(InputError, match="pass --lm again"):
        groundling.load("model").predict([ROWS[0] | {"context": "garage"}])
    assert model.requests == []


@pytest.mark.parametrize("dialect", ["vllm", "llama.cpp", "ollama"])
def test_cache_is_invalidated_when_served_model_changes(model, dialect):
    model.dialect = dialect
    tables = []
    for model.is_swapped in (False, True, False):
        rows = groundling.ask_prior(["kitchen", "bedroom"], ["oven", "pillow"], f"{model.address}#tiny")
        tables.append(np.array([row["probability"] for row in rows]))
    assert [table[0] > 0.5 for table in tables] == [True, False, True]
    assert tables[2] == pytest.approx(tables[0])


def test_rows_whose_sample_was_not_cached_are_not_used_for_another_model(model, monkeypatch):
    write_entries = BlobCache.write_entries

    def drop_first_write(*_):
        monkeypatch.setattr(BlobCache, "write_entries", write_entries)

    monkeypatch.setattr(BlobCache, "write_entries", drop_first_write)
    for model.is_swapped in (False, True):
        assert request_scores(model) == get_exact_scores(model)


def test_new_contexts_are_not_combined_with_another_models_label_bias(model, tmp_path):
    """The first model's scores are on another scale, so its bias would favour one label everywhere."""
    prompts = ["{context} has a {label}"]
    new_rows = [ROWS[0] | {"context": "garage"}]
    rescorer = Rescorer(lm=model.address, prompts=prompts, method="lampp").fit(ROWS)
    rescorer.save(tmp_path / "model")
    model.dialect = "ollama"
    model.chat_margin = 0.0
    loaded = groundling.load(tmp_path / "model")
    loaded.lm = model.address
    assert loaded._estimate_new_contexts(["garage"], ["oven", "pillow"]) == pytest.approx(
        np.full((1, 2), 0.5)
    )
    assert predict_labels(loaded, new_rows) == ["pillow"]


@pytest.mark.parametrize("dialect", ["vllm", "ollama"])
def test_row_order_changes_neither_the_table_nor_the_requests(model, dialect):
    model.dialect = dialect
    rows = [*ROWS, ROWS[0] | {"context": "Kitchen"}, ROWS[0] | {"context": "garage"}]
    expected_table = Rescorer(lm=model.address).fit(rows).table()
    request_logs = []
    for ordered_rows in (rows, rows[::-1]):
        model.requests.clear()
        assert Rescorer(lm=model.address).fit(ordered_rows).table() == expected_table
        request_logs.append([*model.requests])
    assert request_logs[0] == request_logs[1]


def test_failed_run_resumes_from_the_cache(model):
    questions = [f"{index}. {QUESTIONS[index % 2]}" for index in range(12)]
    setup_count = 5
    finished_count = 7  # two requests detect the server, and three score the sample
    model.scripted_errors = [None] * (setup_count + finished_count) + [(401, {})]
    with pytest.raises(InputError, match="status 401"):
        request_scores(model, questions)
    for expected_count in (len(questions) - finished_count, 0):
        model.requests.clear()
        assert request_scores(model, questions) == get_exact_scores(model, questions)
        assert len(model.requests) == setup_count + expected_count


def test_outage_during_a_table_does_not_switch_to_chat(model):
    model.scripted_errors = [None] * 4 + [(500, {})] * completion_client.STATUS_ATTEMPTS
    with pytest.raises(InputError, match="status 500"):
        request_scores(model)


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_parsed_as_seconds_and_as_a_date(model, sleeps, status):
    values = ["7", formatdate(time.time() + 200, usegmt=True), "soon"]
    model.scripted_errors = [(status, {"Retry-After": value}) for value in values]
    assert request_scores(model) == get_exact_scores(model)
    assert sleeps == [7, pytest.approx(170, abs=30)]


def test_long_retry_after_is_reported_without_waiting(model, sleeps):
    model.scripted_errors = [(429, {"Retry-After": "3600"})]
    with pytest.raises(InputError, match="Retry-After is 3,600 s"):
        request_scores(model)
    assert (sleeps, len(model.requests)) == ([], 1)


@pytest.mark.parametrize(
    ("status", "attempt_count"), [(401, 1), (307, 1), (503, completion_client.STATUS_ATTEMPTS)]
)
def test_retries_are_bounded_and_errors_hide_the_key(model, status, attempt_count):
    model.scripted_errors = [(status, {"Location": "/elsewhere"})] * 10
    with pytest.raises(InputError, match=f"status {status}") as error:
        request_scores(model)
    assert "sk-secret" not in str(error.value)
    assert len(model.requests) == attempt_count


def test_slow_server_times_out(model, monkeypatch):
    model.scripted_errors = ["slow"] * completion_client.CONNECTION_ATTEMPTS
    monkeypatch.setattr(completion_client, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(InputError, match="no answer"):
        Rescorer(lm=f"{model.address}#tiny").fit(ROWS)


def test_step_order_prompt_does_not_depend_on_input_order(model):
    steps = ["crack egg", "whisk", "fry", "serve"]
    prompts = ["To {goal}: {steps}. After {context} comes {label}"]
    forward, backward = (
        groundling.ask_step_order("cook", ordered_steps, model.address, prompts)
        for ordered_steps in (steps, steps[::-1])
    )
    assert forward == backward
    assert not any(", ".join(steps) in json.dumps(body) for _, body, _ in model.requests)
