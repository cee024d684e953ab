"""A sequence-to-sequence codec for strings, and for any other state tokenized as JSON.

The paper's decoder receives the previous state only as one vector, and needs millions of transitions to
learn to copy it. This decoder also attends to that state, and has a copy mechanism (See et al., 2017).
"""

import json
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from groundling.follow.examples import UnsupportedStateError
from groundling.follow.neural.state_codec import StateCodec, StatePair, find_most_common
from groundling.follow.state.values import to_symbol
from groundling.nn.discrete_autoencoder import BATCH_SIZE

# Reserved token IDs. Vocabulary tokens follow them, then each state's out-of-vocabulary tokens.
PAD = 0
START = 1
END = 2
UNKNOWN = 3
FIRST_SYMBOL_ID = 4

EMBEDDING_SIZE = 50
MAX_LENGTH = 200
LENGTH_PADDING = 8
_JSON_TOKEN_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*":?|[\[\]{},]|[^\[\]{},]+')


def _tokenize_state(state: Any, is_text: bool) -> list[str]:
    return list(state) if is_text else _JSON_TOKEN_PATTERN.findall(to_symbol(state))


def _tokenize_and_validate(state: Any, is_text: bool) -> list[str]:
    if is_text and not isinstance(state, str):
        raise UnsupportedStateError("is not a string, as the other states are")
    tokens = _tokenize_state(state, is_text)
    if len(tokens) > MAX_LENGTH:
        raise UnsupportedStateError(f"has over {MAX_LENGTH} symbols and brackets")
    return tokens


def _trim_padding(states: Tensor) -> Tensor:
    return states[:, : int((states != PAD).sum(1).max())].long()


class SequenceCodec(StateCodec):
    fine_tuned_keys = ("reading", "hearing", "keys", "writer", "queries", "writing")

    weight_keys: ClassVar[dict[str, str]] = {
        "embedding": "embedding",
        "encoder_conv": "seeing",
        "decoder_conv": "reading",
        "encoder_head": "encoder",
        "code_projection": "hearing",
        "key_projection": "keys",
        "decoder_lstm": "writer",
        "query_projection": "queries",
        "output_head": "writing",
    }

    def __init__(self, spec: dict[str, Any], width: int) -> None:
        super().__init__()
        self.spec = spec
        self._symbol_ids = {symbol: index for index, symbol in enumerate(spec["symbols"], FIRST_SYMBOL_ID)}
        self._vocabulary_size = len(self._symbol_ids) + FIRST_SYMBOL_ID
        code_size = self.code_shape[0] * self.code_shape[1]
        key_size = width // 3
        self.embedding = nn.Embedding(self._vocabulary_size, EMBEDDING_SIZE, PAD)
        self.encoder_conv = nn.Conv1d(EMBEDDING_SIZE, width, 5, padding=2)
        self.decoder_conv = nn.Conv1d(EMBEDDING_SIZE, width, 5, padding=2)
        self.encoder_head = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, code_size))
        self.code_projection = nn.Linear(code_size, width + key_size)
        self.key_projection = nn.Linear(width, key_size)
        self.decoder_lstm = nn.LSTM(EMBEDDING_SIZE + key_size, 2 * key_size, batch_first=True)
        self.query_projection = nn.Linear(2 * key_size, key_size)
        self.output_head = nn.Sequential(
            nn.Linear(3 * key_size, width), nn.ReLU(), nn.Linear(width, self._vocabulary_size + 1)
        )

    @staticmethod
    def infer_spec(pairs: Sequence[StatePair]) -> dict[str, Any]:
        is_text = all(isinstance(state, str) for pair in pairs for state in pair)
        symbols = find_most_common(
            token for pair in pairs for state in pair for token in _tokenize_state(state, is_text)
        )
        return {"symbols": symbols, "is_text": is_text}

    def _list_unknown_tokens(self, tokens: Sequence[str]) -> list[str]:
        return [token for token in dict.fromkeys(tokens) if token not in self._symbol_ids]

    def to_tensors(self, pairs: Sequence[StatePair]) -> tuple[Tensor, Tensor]:
        tokenized_pairs = [
            [_tokenize_and_validate(state, self.spec["is_text"]) for state in pair] for pair in pairs
        ]
        length = LENGTH_PADDING + max(len(tokens) for pair in tokenized_pairs for tokens in pair)
        padded_ids = np.zeros((2, len(pairs), length), np.int16)
        for pair_index, pair in enumerate(tokenized_pairs):
            unknown_ids = {
                token: token_id
                for token_id, token in enumerate(self._list_unknown_tokens(pair[0]), self._vocabulary_size)
            }
            for side, tokens in enumerate(pair):
                token_ids = [
                    self._symbol_ids.get(token) or unknown_ids.get(token, UNKNOWN) for token in tokens
                ]
                padded_ids[side, pair_index, : len(tokens) + 2] = [START, *token_ids, END]
        return torch.from_numpy(padded_ids[0]), torch.from_numpy(padded_ids[1])

    def to_state(self, decoded: Tensor, before: Any) -> Any:
        symbols = self.spec["symbols"] + self._list_unknown_tokens(
            _tokenize_and_validate(before, self.spec["is_text"])
        )
        text = "".join(
            symbols[token_id - FIRST_SYMBOL_ID] for token_id in decoded.tolist() if token_id > UNKNOWN
        )
        try:
            return text if self.spec["is_text"] else json.loads(text)
        except ValueError:
            return None

    def estimate_cost(self, states: Tensor) -> float:
        return 1.6 * super().estimate_cost(states)

    def sample_batch_indices(self, before: Tensor) -> Tensor:
        """Sample a batch of states of similar length, to minimize padding."""
        rows = torch.randint(len(before), (8, BATCH_SIZE))
        lengths = before[rows.ravel()].count_nonzero(1)
        return rows.ravel()[lengths.argsort(stable=True)].view_as(rows)[int(torch.randint(len(rows), ()))]

    def _embed_tokens(self, states: Tensor) -> Tensor:
        return torch.as_tensor(self.embedding(states.masked_fill(states >= self._vocabulary_size, UNKNOWN)))

    def _apply_conv(self, layer: nn.Conv1d, states: Tensor) -> Tensor:
        return torch.as_tensor(layer(self._embed_tokens(states).mT).mT)

    def encode(self, before: Tensor, after: Tensor) -> Tensor:
        before_features, after_features = (
            (self._apply_conv(self.encoder_conv, states).relu() * (states != PAD)[..., None]).sum(1)
            for states in map(_trim_padding, (before, after))
        )
        differences = torch.cat(
            [(after_features - before_features).relu(), (before_features - after_features).relu()], 1
        )
        return torch.as_tensor(self.encoder_head(differences)).view(-1, *self.code_shape)

    def _encode_context(self, before: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return an attention key for each token of `before`, and the code's input to the decoder LSTM."""
        projected = self.code_projection(codes.flatten(1))[:, None]
        bias, conditioning = projected.tensor_split([self.key_projection.in_features], 2)
        return self.key_projection((self._apply_conv(self.decoder_conv, before) + bias).relu()), conditioning

    def _predict_next_tokens(
        self, before: Tensor, keys: Tensor, conditioning: Tensor, input_ids: Tensor, lstm_state: Any = None
    ) -> tuple[Tensor, Any]:
        """Return next-token probabilities of shape (batch, steps, token IDs), and the new `lstm_state`."""
        inputs = torch.cat(
            [self._embed_tokens(input_ids), conditioning.expand(-1, input_ids.shape[1], -1)], 2
        )
        hidden, lstm_state = self.decoder_lstm(inputs, lstm_state)
        attention = (
            (self.query_projection(hidden) @ keys.mT)
            .masked_fill(before[:, None] == PAD, -torch.inf)
            .softmax(2)
        )
        output_probs = self.output_head(torch.cat([hidden, attention @ keys], 2)).softmax(2)
        token_probs = nn.functional.pad(
            output_probs[..., :-1], (0, max(0, int(before.max()) + 1 - self._vocabulary_size))
        )
        copy_probs = attention * output_probs[..., -1:]  # the last output is the copy gate
        return token_probs.scatter_add(2, before[:, None].expand_as(attention), copy_probs), lstm_state

    def compute_decoder_loss(self, before: Tensor, after: Tensor, codes: Tensor) -> Tensor:
        before, after = _trim_padding(before), _trim_padding(after)
        token_probs, _ = self._predict_next_tokens(
            before, *self._encode_context(before, codes), after[:, :-1]
        )
        log_probs = (token_probs.gather(2, after[:, 1:, None])[..., 0] + 1e-9).log()
        return -log_probs[after[:, 1:] != PAD].sum() / len(before)

    def decode(self, before: Tensor, codes: Tensor) -> Tensor:
        after = torch.zeros_like(before)
        before = _trim_padding(before)
        keys, conditioning = self._encode_context(before, codes)
        last_ids = torch.full((len(before), 1), START)
        lstm_state = None
        for position in range(after.shape[1]):
            after[:, position] = last_ids[:, 0]
            if (has_ended := (last_ids == END) | (last_ids == PAD)).all():
                break
            token_probs, lstm_state = self._predict_next_tokens(
                before, keys, conditioning, last_ids, lstm_state
            )
            token_probs[..., [PAD, START, UNKNOWN]] = -1
            last_ids = token_probs.argmax(2).masked_fill(has_ended, PAD)
        return after
