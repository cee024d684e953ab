"""A table of scores from a server, with a cache that is checked against the model that it serves now."""

import json
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from groundling.data.prior_table import ProbabilityTable
from groundling.errors import InputError
from groundling.nn.pretrained import compute_cached_vectors
from groundling.rescore.lm.completion_client import CompletionClient, UnsupportedError
from groundling.rescore.lm.server_scorers import (
    CHAT_QUESTION,
    ChatScorer,
    Scorer,
    UnlistedTokenError,
    list_scorers,
)

SAMPLE_QUESTION_COUNT = 3
SAMPLE_ANSWER_COUNT = 4
SAMPLE_TOLERANCE = 0.05  # in nats, since a server's batching changes its scores slightly
# Odds of 100 to 1. Beyond them, one answer that is surely plausible would rule out another.
MAX_LOG_ODDS = 4.6


class AnswerScores(NamedTuple):
    scores: ProbabilityTable  # questions x answers, in nats
    is_plausibility: bool  # whether a score is the log-odds of Yes, and not the answer's log-probability


def _sample_evenly(items: Sequence[str], sample_count: int) -> list[str]:
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, sample_count, dtype=int))]


def _score_sample(scorer: Scorer, questions: Sequence[str], answers: Sequence[str]) -> ProbabilityTable:
    sampled_answers = _sample_evenly(answers, SAMPLE_ANSWER_COUNT)
    sampled_questions = _sample_evenly(questions, SAMPLE_QUESTION_COUNT)
    return np.ravel([scorer.score_answers(question, sampled_answers) for question in sampled_questions])


def _find_cache_prefix(table_key: str, sample: ProbabilityTable) -> str:
    """Return the key prefix of the cached table version that matches `sample`, or of a new version.

    A name does not identify the weights behind it, so each version is stored with its own sample.
    """
    version = 0
    while True:
        key = f"{table_key} version {version}".encode()
        [stored] = compute_cached_vectors([key], lambda _: [sample], 1, "Checking the cache")
        if np.allclose(stored, sample.astype(np.float16), rtol=0, atol=SAMPLE_TOLERANCE):
            # A full cache can drop a sample and keep its rows, so the version number would not be unique.
            return f"{table_key} sample {sha256(stored.tobytes()).hexdigest()}"
        version += 1


def _score_with_cache(
    scorer: Scorer, questions: Sequence[str], answers: Sequence[str], sample: ProbabilityTable
) -> AnswerScores:
    request = [scorer.server.base_url, scorer.server.model, type(scorer).__name__, CHAT_QUESTION]
    table_key = sha256(json.dumps([request, questions, answers]).encode()).hexdigest()
    prefix = _find_cache_prefix(table_key, sample)

    def compute_rows(indices: list[int]) -> Iterator[Any]:
        return (np.array(scorer.score_answers(questions[index], answers)) for index in indices)

    keys = [f"{prefix} row {index}".encode() for index in range(len(questions))]
    scores = np.array([*compute_cached_vectors(keys, compute_rows, 1, "Asking the language model")], float)
    if isinstance(scorer, ChatScorer):
        return AnswerScores(scores.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS), is_plausibility=True)
    return AnswerScores(scores, is_plausibility=False)


def request_answer_scores(address: str, questions: Sequence[str], answers: Sequence[str]) -> AnswerScores:
    """Score every answer to every question, all with the first scorer that the server supports."""
    with CompletionClient(address) as server:
        chat_causes = []
        for scorer in list_scorers(server, questions[0]):
            try:
                sample = _score_sample(scorer, questions, answers)
            except UnsupportedError as error:
                if isinstance(scorer, ChatScorer):
                    chat_causes.append(error.cause)
                continue
            try:
                return _score_with_cache(scorer, questions, answers, sample)
            except UnlistedTokenError:
                continue
        chat_cause = ", or ".join(dict.fromkeys(chat_causes))
        raise InputError(
            f"{server.base_url}: the model {server.model!r} gives no exact log-probabilities of a text (echo "
            f"or prompt_logprobs), and its chat endpoint cannot be used ({chat_cause}); "
            "check the model's name, or set lm (--lm) to another server or a Hugging Face id"
        )
