"""A toy language model behind a loopback server that imitates one of several real servers.

The requests that each dialect accepts, and its responses, follow:

- vLLM: `vllm/entrypoints/openai/completion/serving.py` and `protocol.py`
- llama.cpp: `tools/server/server-task.cpp` and `server-context.cpp`
- llama-cpp-python (`unbatched-echo` and `shifted-echo`): `llama_cpp/llama.py`
- Ollama: `openai/openai.go` and `server/routes.go`
- OpenAI: `openapi.yaml` in openai/openai-openapi
"""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

import numpy as np
from scipy.special import log_softmax

FILLER_COUNT = 300  # each is more probable than any word, so no short top list holds an answer
WORDS = [" some", " kitchen", " bed", "room", " living", " room", " garage", " oven", " pillow"]
TOKEN_PATTERN = re.compile("|".join(map(re.escape, WORDS)) + "|.", re.DOTALL)
VOCABULARY = ["<s>", *WORDS, *map(chr, range(32, 127)), *(f"<{index}>" for index in range(FILLER_COUNT))]


class StatusError(Exception):
    pass


def tokenize_text(text):
    return [0, *map(VOCABULARY.index, TOKEN_PATTERN.findall(text))]


@dataclass
class MockModel:
    """A model that associates ovens with kitchens and pillows with bedrooms; `is_swapped` reverses that."""

    dialect: str = "vllm"
    is_swapped: bool = False
    filler_logit: float = 5.0
    chat_margin: float = 2.0  # the log-odds of the correct one of Yes and No
    chat_words: tuple = ("Yes", "No")
    address: str = ""
    requests: list = field(default_factory=list)  # of path, body and Authorization header
    scripted_errors: list = field(default_factory=list)  # per POST: None, "slow", or (status, headers)
    released: threading.Event = field(default_factory=threading.Event)

    def get_next_logprobs(self, token_ids):
        text = "".join(VOCABULARY[token_id] for token_id in token_ids)
        logits = np.zeros(len(VOCABULARY))
        logits[1 : len(WORDS) + 1] = np.linspace(1, 2, len(WORDS))
        logits[-FILLER_COUNT:] = self.filler_logit
        logits[VOCABULARY.index(" some")] = 0 if text.endswith(" some") else self.filler_logit + 1
        logits[VOCABULARY.index(" kitchen" if ("oven" in text) != self.is_swapped else " bed")] += 2
        return log_softmax(logits)

    def get_text_logprobs(self, token_ids):
        """Return the log-probability of each token, with None for the first."""
        shift = int(self.dialect == "shifted-echo")
        indices = range(1, len(token_ids))
        return [
            None,
            *(self.get_next_logprobs(token_ids[: index + shift])[token_ids[index]] for index in indices),
        ]

    def get_exact_score(self, question, answer):
        return sum(
            self.get_text_logprobs(tokenize_text(f"{question} {answer}"))[len(tokenize_text(question)) :]
        )

    def list_top_tokens(self, token_ids, top_count):
        logprobs = self.get_next_logprobs(token_ids)
        return [
            {"id": int(index), "token": VOCABULARY[index], "logprob": logprobs[index]}
            for index in np.argsort(-logprobs, kind="stable")[:top_count]
        ]

    def create_completion_choice(self, prompt, body):
        token_ids = tokenize_text(prompt) if isinstance(prompt, str) else prompt
        top_tokens = self.list_top_tokens(token_ids, body.get("logprobs") or 1)
        best = top_tokens[0]
        choice = {"text": best["token"], "logprobs": None}
        if self.dialect == "ollama":
            return {"text": best["token"]}
        if self.dialect == "llama.cpp":
            return choice | {"logprobs": {"content": [best | {"top_logprobs": top_tokens}]}}
        if "logprobs" in body and self.dialect != "no-logprobs":
            choice["logprobs"] = {
                "tokens": [best["token"]],
                "token_logprobs": [best["logprob"]],
                "top_logprobs": [{entry["token"]: entry["logprob"] for entry in top_tokens}],
            }
        if body.get("echo") and self.dialect in ("vllm", "unbatched-echo", "shifted-echo"):
            choice["text"] = prompt + best["token"]
            choice["logprobs"]["tokens"][:0] = [VOCABULARY[token_id] for token_id in token_ids]
            choice["logprobs"]["token_logprobs"][:0] = self.get_text_logprobs(token_ids)
        if "prompt_logprobs" in body and self.dialect in ("vllm", "prompt-logprobs"):
            choice["prompt_logprobs"] = [
                logprob and {str(token_id): {"logprob": logprob, "decoded_token": VOCABULARY[token_id]}}
                for token_id, logprob in zip(token_ids, self.get_text_logprobs(token_ids), strict=True)
            ]
        return choice

    def create_completion(self, body):
        prompt = body["prompt"]
        is_batch = isinstance(prompt, list) and isinstance(prompt[0], str)
        if self.dialect.startswith("openai"):
            raise StatusError(404)
        if is_batch and self.dialect in ("ollama", "unbatched-echo"):
            raise StatusError(400)
        if body.get("logprobs", 0) > {"llama.cpp": np.inf, "top-5": 5}.get(self.dialect, 20):
            raise StatusError(400)
        choices = [self.create_completion_choice(text, body) for text in (prompt if is_batch else [prompt])]
        return {"choices": [choice | {"index": index} for index, choice in enumerate(choices)]}

    def create_chat_completion(self, body):
        if self.dialect == "top-5":
            raise StatusError(404)
        rejected_option = {"openai": "reasoning_effort", "openai-reasoning": "max_tokens"}.get(self.dialect)
        if rejected_option in body or body["top_logprobs"] > 20:
            raise StatusError(400)
        if self.dialect == "no-logprobs":
            return {"choices": [{"message": {"content": "Yes"}, "logprobs": None}]}
        text = body["messages"][0]["content"]
        is_true = (("oven" in text) == ("kitchen" in text)) != self.is_swapped
        tokens = [*self.chat_words[:: 1 if is_true else -1], *VOCABULARY[-FILLER_COUNT:]]
        logprobs = log_softmax([0, -self.chat_margin, *[-12] * FILLER_COUNT])
        top_tokens = [
            {"token": tokens[index], "logprob": logprobs[index]}
            for index in np.argsort(-logprobs, kind="stable")[: body["top_logprobs"]]
        ]
        return {"choices": [{"logprobs": {"content": [top_tokens[0] | {"top_logprobs": top_tokens}]}}]}

    def create_response(self, path, body):
        if path == "/v1/completions":
            return self.create_completion(body)
        if path == "/v1/chat/completions":
            return self.create_chat_completion(body)
        if path == "/tokenize" and self.dialect == "llama.cpp":
            return {"tokens": tokenize_text(body["content"])[0 if body.get("add_special") else 1 :]}
        raise StatusError(404)


class MockHandler(BaseHTTPRequestHandler):
    """An HTTP handler that delegates to `self.server.model`."""

    def send_json(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.send_json(200, {"data": [{"id": "tiny"}]})

    def do_POST(self):
        model = self.server.model
        authorization = self.headers["Authorization"]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model.requests.append((self.path, body, authorization))
        scripted_error = model.scripted_errors.pop(0) if model.scripted_errors else None
        if scripted_error == "slow":
            model.released.wait()
        elif scripted_error:
            self.send_json(scripted_error[0], {"error": f"incorrect key: {authorization}"}, scripted_error[1])
        else:
            try:
                self.send_json(200, model.create_response(self.path, body))
            except StatusError as error:
                self.send_json(error.args[0], {"error": "unsupported"})

    def log_message(self, *_):
        pass
