"""The language module: an LSTM that maps a command to the logits of a code."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from groundling.follow.grounding.utterance import tokenize_command

DROPOUT = 0.3
EMBEDDING_INIT_STD = 0.5
# With this initial bias, the cell state starts as a sum over words, which is fast to learn.
FORGET_GATE_BIAS = 3.0
BOUNDARY_ID = 1  # 0 is padding or an unknown word

type TokenIds = list[tuple[int, int]]  # each word's shared ID and speaker-specific ID


class CommandEncoder(nn.Module):
    weight_keys: ClassVar[dict[str, str]] = {"embeddings": "embeddings", "lstm": "lstm", "output": "output"}

    def __init__(
        self, code_shape: tuple[int, int], width: int, words: Sequence[Sequence[str | None]] = ()
    ) -> None:
        super().__init__()
        self.code_shape = code_shape
        self.word_ids = {tuple(word): word_id for word_id, word in enumerate(words, 2)}
        self.embeddings = nn.Parameter(EMBEDDING_INIT_STD * torch.randn(len(words) + 2, width // 2))
        self.lstm = nn.LSTM(width // 2 + 1, width, batch_first=True, bias=False)
        self.output = nn.Linear(width, prod(code_shape))
        self.lstm.get_parameter("weight_ih_l0").data[width : 2 * width, -1] = FORGET_GATE_BIAS

    def to_token_ids(self, text: str, speaker: str) -> TokenIds:
        words = [
            (self.word_ids.get((word, None), 0), self.word_ids.get((word, speaker), 0))
            for word in tokenize_command(text)
        ]
        return [(BOUNDARY_ID, 0), *(word for word in words if word[0]), (BOUNDARY_ID, 0)]

    def extend_vocabulary(self, text: str, speaker: str) -> None:
        """Add a shared and a speaker-specific embedding for each new word in `text`."""
        for word in tokenize_command(text):
            for key in ((word, None), (word, speaker)):
                self.word_ids.setdefault(key, len(self.word_ids) + 2)
        new_embeddings = EMBEDDING_INIT_STD * torch.randn(
            len(self.word_ids) + 2 - len(self.embeddings), self.embeddings.shape[1]
        )
        self.embeddings = nn.Parameter(torch.cat([self.embeddings.detach(), new_embeddings]))

    def forward(self, commands: Sequence[TokenIds], is_training: bool = False) -> Tensor:
        """Return logits of shape (commands, *code_shape). `is_training` enables dropout."""
        max_length = max(map(len, commands))
        token_ids = torch.tensor([[(0, 0)] * (max_length - len(command)) + command for command in commands])
        is_word = (token_ids > 0)[..., None]
        embedded = functional.dropout(
            (functional.embedding(token_ids, self.embeddings) * is_word).sum(2), DROPOUT, is_training
        )
        # The bias is an extra input that is zero at padding, so left padding keeps the state at zero.
        _, (_, cell) = self.lstm(torch.cat([embedded, is_word[:, :, 0]], 2))
        logits = self.output(functional.dropout(cell[0], DROPOUT, is_training))
        return torch.as_tensor(logits).view(-1, *self.code_shape)
