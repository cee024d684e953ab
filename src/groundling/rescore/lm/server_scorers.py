"""The ways to score answers with a server, and the detection of those that a server supports.

A scorer gives one number for each answer to a question. None estimates the probability of a token that the
server did not report: it raises `UnsupportedError`, and the caller moves to the next scorer.
"""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import batched, product, takewhile
from typing import Any

import numpy as np

from groundling.errors import InputError
from groundling.rescore.lm.completion_client import CompletionClient, UnsupportedError

PROMPT_BATCH_SIZE = 32
TOP_COUNTS = (20, 5)  # the limits of vLLM, Ollama and OpenAI's chat endpoint; and of OpenAI's completions
LLAMA_CPP_TOP_COUNTS = (256, 4096, 1 << 20)  # the last covers any vocabulary
MIN_LOGPROB = -100.0  # servers write minus infinity as -9999, or as the lowest float
AGREEMENT_TOLERANCE = 0.3  # in nats, between two requests for one token's log-probability
CHAT_QUESTION = "Reply Yes or No. Is the following plausible?\n\n{question} {answer}"
MIN_YES_NO_PROBABILITY = 0.1
# Each is rejected by some model. Reasoning must be off, so that the first token is the answer.
CHAT_OPTIONS: tuple[dict[str, Any], ...] = (
    {"max_tokens": 1, "reasoning_effort": "none"},
    {"max_tokens": 1},
    {"max_completion_tokens": 16, "reasoning_effort": "none"},
)


class UnlistedTokenError(UnsupportedError):
    """An answer has a token that is not in the server's top list."""


@contextmanager
def _validate_response(server: CompletionClient) -> Iterator[None]:
    """Raise `UnsupportedError` if a response that is parsed in this block lacks the expected fields."""
    try:
        yield
    except InputError:
        raise
    except AttributeError, LookupError, TypeError, ValueError:
        raise UnsupportedError(server.base_url, "the response has no log-probabilities") from None


def _parse_logprob(value: Any) -> float:
    if not float(value) < 0.001:  # also rejects NaN
        raise ValueError(value)
    return max(float(value), MIN_LOGPROB)


def _parse_top_tokens(choices: Any) -> list[tuple[str, float]]:
    """The listed tokens at the first generated position, in the chat format or the completions format."""
    logprobs = choices[0]["logprobs"]
    if "content" in logprobs:
        pairs = [(entry["token"], entry["logprob"]) for entry in logprobs["content"][0]["top_logprobs"]]
    else:
        pairs = [*logprobs["top_logprobs"][0].items()]
    return [(str(token), _parse_logprob(value)) for token, value in pairs if value is not None]


def _count_shared_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(
        takewhile(
            bool, (first_item == second_item for first_item, second_item in zip(first, second, strict=False))
        )
    )


@dataclass
class Scorer(ABC):
    server: CompletionClient

    def score_answers(self, question: str, answers: Sequence[str]) -> list[float]:
        """Each answer's log-probability after `question` and a space, or for `ChatScorer` its log-odds."""
        with _validate_response(self.server):
            return self._score_answers(question, answers)

    @abstractmethod
    def _score_answers(self, question: str, answers: Sequence[str]) -> list[float]: ...


@dataclass
class EchoScorer(Scorer):
    """Exact. With `echo`, the server reports the log-probability of each token of the prompt."""

    batch_size: int = PROMPT_BATCH_SIZE

    def _get_options(self) -> dict[str, Any]:
        return {"echo": True, "logprobs": 1}

    def _parse_prompt_tokens(self, prompt: str, choice: Any) -> list[tuple[str, Any]]:
        tokens = choice["logprobs"]["tokens"]
        logprobs = choice["logprobs"]["token_logprobs"]
        if not choice["text"].strip().startswith(prompt.strip()):
            raise ValueError("the server ignored echo")
        # The generated token is last, unless it ended the text and the server left it out.
        ends_with_prompt = choice["text"] == prompt and tokens[-1] and prompt.endswith(tokens[-1])
        return [*zip(tokens, logprobs, strict=True)][: None if ends_with_prompt else -1]

    def _request_prompt_tokens(self, prompts: Sequence[str]) -> Iterator[list[tuple[str, Any]]]:
        for batch in batched(prompts, self.batch_size, strict=False):
            # For some servers a max_tokens of 0 means no limit.
            body = {"prompt": batch[0] if len(batch) == 1 else batch, "max_tokens": 1, **self._get_options()}
            choices = sorted(
                self.server.request_choices("completions", body), key=lambda choice: choice["index"]
            )
            yield from map(self._parse_prompt_tokens, batch, choices, strict=True)

    def _score_answers(self, question: str, answers: Sequence[str]) -> list[float]:
        """Tokens are aligned by position, since `text_offset` is wrong after a special or partial token."""
        prefix, *texts = self._request_prompt_tokens(
            [question, *(f"{question} {answer}" for answer in answers)]
        )
        scores = []
        for text in texts:
            start = _count_shared_prefix(*([token for token, _ in tokens] for tokens in (prefix, text)))
            if start == 0:
                raise ValueError("the server reported no token of the prompt")
            added, removed = (
                sum(_parse_logprob(logprob) for _, logprob in tokens[start:]) for tokens in (text, prefix)
            )
            scores.append(added - removed)
        return scores


@dataclass
class PromptLogprobsScorer(EchoScorer):
    """Exact. With vLLM's `prompt_logprobs` at 0, each position lists only the prompt's own token."""

    def _get_options(self) -> dict[str, Any]:
        return {"prompt_logprobs": 0}

    def _parse_prompt_tokens(self, prompt: str, choice: Any) -> list[tuple[str, Any]]:
        tokens: list[tuple[str, Any]] = [("", None)]  # the first position is null
        for position in choice["prompt_logprobs"][1:]:
            [(token_id, entry)] = position.items()
            tokens.append((token_id, entry["logprob"]))
        return tokens


@dataclass
class LlamaCppScorer(Scorer):
    """Exact. llama.cpp has no `echo`, but it tokenizes a text and lists any number of next tokens by id."""

    def _tokenize(self, text: str) -> tuple[int, ...]:
        url = f"{self.server.base_url.removesuffix('/v1')}/tokenize"
        return tuple(self.server.request_json(url, {"content": text, "add_special": True})["tokens"])

    def _request_next_logprobs(
        self, prefix: Sequence[int], token_ids: set[int], forced_id: int
    ) -> dict[int, float]:
        """The list is from before sampling, so forcing `forced_id` does not change it."""
        for top_count in LLAMA_CPP_TOP_COUNTS:
            body = {"prompt": prefix, "max_tokens": 1, "logprobs": top_count, "logit_bias": {forced_id: 100}}
            first_position = self.server.request_choices("completions", body)[0]["logprobs"]["content"][0]
            logprobs = {entry["id"]: entry["logprob"] for entry in first_position["top_logprobs"]}
            if token_ids <= logprobs.keys():
                break
        return {token_id: _parse_logprob(logprobs[token_id]) for token_id in token_ids}

    def _score_answers(self, question: str, answers: Sequence[str]) -> list[float]:
        # The server reports no list if the token that it generates is an incomplete UTF-8 sequence.
        forced_id = self._tokenize("a")[-1]
        prefix = self._tokenize(question)
        texts = [self._tokenize(f"{question} {answer}") for answer in answers]
        spans = [range(_count_shared_prefix(prefix, text), len(text)) for text in texts]
        next_ids = defaultdict[tuple[int, ...], set[int]](set)
        for text, span in zip(texts, spans, strict=True):
            for index in span:
                next_ids[text[:index]].add(text[index])
        logprobs = {key: self._request_next_logprobs(key, ids, forced_id) for key, ids in next_ids.items()}
        return [
            sum(logprobs[text[:index]][text[index]] for index in span)
            for text, span in zip(texts, spans, strict=True)
        ]


@dataclass
class TopTokensScorer(Scorer):
    """Exact, but only if every word of every answer is a token in the server's top list."""

    top_count: int

    def _score_answers(self, question: str, answers: Sequence[str]) -> list[float]:
        @cache
        def request_top_tokens(prompt: str) -> dict[str, float]:
            body = {"prompt": prompt, "max_tokens": 1, "logprobs": self.top_count}
            return dict(reversed(_parse_top_tokens(self.server.request_choices("completions", body))))

        def score_word(preceding_words: list[str], word: str) -> float:
            top_tokens = request_top_tokens(" ".join([question, *preceding_words]))
            if f" {word}" not in top_tokens:
                raise UnlistedTokenError(self.server.base_url, f"{word!r} is not in the top list")
            return top_tokens[f" {word}"]

        return [
            sum(score_word(words[:index], word) for index, word in enumerate(words))
            for words in map(str.split, answers)
        ]


@dataclass
class ChatScorer(Scorer):
    """The log-odds that a chat model calls the answer plausible, since Yes and No fit in any top list.

    If only one of the two is listed, the other is less probable than every listed token, which bounds the
    odds.
    """

    options: dict[str, Any]

    def _score_answer(self, question: str, answer: str) -> float:
        message = {"role": "user", "content": CHAT_QUESTION.format(question=question, answer=answer)}
        body = {"messages": [message], "logprobs": True, **self.options}
        top_tokens = _parse_top_tokens(self.server.request_choices("chat/completions", body))
        if len(top_tokens) < 2:
            raise ValueError("the server ignored top_logprobs")
        yes, no = (
            np.logaddexp.reduce([value for token, value in top_tokens if token.strip().lower() == word])
            for word in ("yes", "no")
        )
        if np.logaddexp(yes, no) < math.log(MIN_YES_NO_PROBABILITY):
            raise UnsupportedError(self.server.base_url, "the reply does not begin with Yes or No")
        bound = min(value for _, value in top_tokens)
        return float(max(yes, bound) - max(no, bound))

    def _score_answers(self, question: str, answers: Sequence[str]) -> list[float]:
        return [self._score_answer(question, answer) for answer in answers]


def _agrees_with_top_list(scorer: Scorer, question: str, top_tokens: list[tuple[str, float]]) -> bool:
    """Whether `scorer` works, and gives the first word in `top_tokens` its listed log-probability.

    For a model with no start token, llama-cpp-python 0.3.16 shifts the values of `echo` by one position.
    """
    for token, logprob in top_tokens:
        if re.fullmatch(r" [A-Za-z]+", token):
            try:
                return abs(scorer.score_answers(question, [token[1:]])[0] - logprob) < AGREEMENT_TOLERANCE
            except UnsupportedError:
                return False
    return True


def _list_completion_scorers(server: CompletionClient, question: str) -> Iterator[Scorer]:
    try:
        with _validate_response(server):
            body = {"prompt": question, "max_tokens": 1, "logprobs": TOP_COUNTS[-1]}
            choices = server.request_choices("completions", body)
            logprobs = choices[0].get("logprobs")
            top_tokens = _parse_top_tokens(choices) if logprobs else []
            is_llama_cpp = logprobs and "content" in logprobs and "id" in logprobs["content"][0]
    except UnsupportedError:  # OpenAI rejects a chat model here
        return
    if not top_tokens:  # Ollama
        yield PromptLogprobsScorer(server)
        return
    exact_scorers: list[Scorer] = [
        EchoScorer(server),
        PromptLogprobsScorer(server),
        EchoScorer(server, batch_size=1),
    ]
    for scorer in [LlamaCppScorer(server)] if is_llama_cpp else exact_scorers:
        if _agrees_with_top_list(scorer, question, top_tokens):
            yield scorer
    yield from (TopTokensScorer(server, top_count) for top_count in TOP_COUNTS)


def list_scorers(server: CompletionClient, question: str) -> Iterator[Scorer]:
    """Yield the scorers to try, exact ones first. `question` is sent to detect the server type."""
    yield from _list_completion_scorers(server, question)
    for top_count, options in product(TOP_COUNTS, CHAT_OPTIONS):
        yield ChatScorer(server, {**options, "top_logprobs": top_count})
