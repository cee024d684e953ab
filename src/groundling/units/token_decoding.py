"""From the token ids that a preprocessing function returns, back to the text of each token."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rapidfuzz.distance import Indel

from groundling.runtime.call_tracing import trace_calls

type Tokens = list[str | None]  # the text at each position; None for padding and special tokens


@dataclass
class TokenDecoder(ABC):
    tokenizer: Any

    @abstractmethod
    def decode_tokens(self, token_ids: Sequence[int], texts: Sequence[str]) -> Tokens:
        """The tokens of one row. `texts` is its text, or its premise and hypothesis."""


@dataclass
class TransformersDecoder(TokenDecoder):
    """For a Hugging Face tokenizer. A token keeps its spelling in the row, where offsets give that."""

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added_tokens = self.tokenizer.added_tokens_decoder
        token_ids = {*self.tokenizer.all_special_ids, *(i for i in added_tokens if added_tokens[i].special)}
        return {token_id: self.tokenizer.convert_ids_to_tokens(token_id) for token_id in token_ids}

    def encode_row(self, texts: Sequence[str]) -> Any:
        return self.tokenizer(*texts, padding=False, truncation=False, verbose=False)

    def decode_tokens(self, token_ids: Sequence[int], texts: Sequence[str]) -> Tokens:
        # The preprocessing may have truncated the row or added a prompt, so positions are aligned by id.
        spellings: dict[int, str] = {}
        for encoding in self.encode_row(texts).encodings or ():
            fields, offsets = encoding.sequence_ids, encoding.offsets
            for source, start, size in Indel.editops(encoding.ids, token_ids).as_matching_blocks():
                for step in range(size):
                    if (field := fields[source + step]) is not None:
                        spellings[start + step] = texts[field][slice(*offsets[source + step])]
        return [self._decode_token(token_id, spellings.get(i)) for i, token_id in enumerate(token_ids)]

    def _decode_token(self, token_id: int, spelling: str | None) -> str | None:
        if token_id not in self._special_tokens:
            return spelling or str(self.tokenizer.decode([token_id]))
        # A word that is missing from the vocabulary is still the user's word.
        is_unknown_word = token_id == self.tokenizer.unk_token_id and (
            (spelling or "").strip() not in ("", self._special_tokens[token_id])
        )
        return spelling if is_unknown_word else None


@dataclass
class GenericDecoder(TokenDecoder):
    """For any tokenizer with a `decode` method, as in tiktoken, SentencePiece and `tokenizers`."""

    special_ids: frozenset[int]

    def decode_tokens(self, token_ids: Sequence[int], texts: Sequence[str]) -> Tokens:
        return [
            None if token_id in self.special_ids else self.tokenizer.decode([token_id]) or None
            for token_id in token_ids
        ]


def _reproduces_text(decoder: TokenDecoder, token_ids: Sequence[int], texts: Sequence[str]) -> bool:
    """Whether the ids are this tokenizer's, and not those of a vocabulary that the function maps them to."""
    decoded = "".join(filter(None, decoder.decode_tokens(token_ids, texts)))
    actual, expected = ("".join(text.casefold().split()) for text in (decoded, "".join(texts)))
    matches = Indel.editops(actual, expected).as_matching_blocks()
    matched_length = sum(size for *_, size in matches if size > 2 or size == len(expected))
    return 2 * matched_length >= min(len(actual), len(expected)) > 0


def find_decoder(encode: Callable[[Sequence[str]], list[int]], texts: Sequence[str]) -> TokenDecoder | None:
    """A decoder for the tokenizer that `encode` calls on the row `texts`, wherever the function keeps it."""
    receivers: dict[int, Any] = {}

    def record_receiver(_frame: Any, receiver: Any) -> None:
        receivers.setdefault(id(receiver), receiver)

    with trace_calls(record_receiver):
        token_ids = encode(texts)
    tokenizers = [receiver for receiver in receivers.values() if hasattr(type(receiver), "decode")]
    for tokenizer in sorted(tokenizers, key=lambda tokenizer: not hasattr(tokenizer, "all_special_ids")):
        with suppress(Exception):  # an unrelated object's `decode` may raise anything
            decoder = (
                TransformersDecoder(tokenizer)
                if hasattr(tokenizer, "all_special_ids")
                else GenericDecoder(tokenizer, frozenset(encode([""] * len(texts))))
            )
            if _reproduces_text(decoder, token_ids, texts):
                return decoder
    return None
