"""Texts as batches in which each text has the activations that it would have alone.

Only texts of one length share a batch, so a text is padded only if the network cannot run it otherwise.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, cast

import torch
from torch import Tensor

from groundling.errors import InputError
from groundling.units.batch_sources import (
    NETWORK_ERRORS,
    BatchSource,
    is_from_transformers,
    wrap_network_errors,
)
from groundling.units.network import Network, find_first_tensor
from groundling.units.token_decoding import TokenDecoder, Tokens, TransformersDecoder, find_decoder

SAMPLED_EXAMPLES = 64
DEFAULT_MAX_TOKENS = 512  # where the network's configuration sets no limit
LONG_TEXT_CHARACTERS = 100_000  # more than any truncating preprocessing keeps


def get_token_ids(batch: Any) -> Tensor | None:
    """Texts x positions, if the batch has such a tensor."""
    token_ids = find_first_tensor(batch.get("input_ids", batch) if isinstance(batch, Mapping) else batch)
    if token_ids is None or token_ids.ndim != 2 or (token_ids.is_floating_point() and token_ids.numel()):
        return None
    return token_ids


def _map_tensors(batch: Any, function: Callable[[Tensor, str | None], Any], key: str | None = None) -> Any:
    """The batch with each tensor replaced by `function(tensor, its key)`."""
    if isinstance(batch, Mapping):
        return {name: _map_tensors(value, function, name) for name, value in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(_map_tensors(value, function) for value in batch)
    return function(batch, key) if isinstance(batch, Tensor) else batch


def _count_leading_padding(token_ids: Sequence[int], pad_id: int | None) -> int:
    return len([*takewhile(lambda token_id: token_id == pad_id, token_ids)])


@dataclass
class TextBatchSource(BatchSource):
    network: Network
    text_columns: Sequence[Sequence[str]]  # the texts, or the premises and the hypotheses
    decoder: TokenDecoder | None = field(init=False, default=None)
    _is_length_accepted: dict[int, bool] = field(init=False, default_factory=dict)
    _bos_id: int | None = field(init=False, default=None)
    _max_length: int | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        preprocess = self.network.preprocess
        if preprocess is None or hasattr(preprocess, "fetch_images"):
            raise InputError(
                "the probe is text, and the network has no tokenizer; give it as its preprocessing"
            )
        config = getattr(self.network.module, "config", None)
        max_length = getattr(config, "max_position_embeddings", None) or 0
        self._max_length = max_length if max_length > 0 else None  # XLNet gives -1 for no limit
        sample = self.choose_sample()
        with self.network.inference_mode(), wrap_network_errors(self, sample):
            self.decoder = find_decoder(self._encode_row, self._get_row(sample))
            if isinstance(self.decoder, TransformersDecoder):
                self._configure_bos(self.decoder.tokenizer.bos_token_id, sample)

    def __len__(self) -> int:
        return len(self.text_columns[0])

    def get_example_name(self, index: int) -> str:
        return f"row {index + 1}"

    @cached_property
    def sample_rows(self) -> list[int]:
        """The first rows that are not blank, for trial forward passes."""
        rows = (row for row in range(len(self)) if "".join(self._get_row(row)).strip())
        return [*islice(rows, SAMPLED_EXAMPLES)] or [0]

    def choose_sample(self) -> int:
        return max(self.sample_rows, key=lambda row: len("".join(self._get_row(row))))

    def split_indices(self, subset: Sequence[int] | None = None) -> list[Sequence[int]]:
        """Rows whose tensors have equal shapes and equal padding. The largest batch comes first."""
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for row in range(len(self)) if subset is None else subset:
            groups[self._describe_shapes(row)].append(row)
        starts = ((rows, start) for rows in groups.values() for start in range(0, len(rows), self.batch_size))
        return sorted(
            (rows[start : start + self.batch_size] for rows, start in starts), key=len, reverse=True
        )

    def load_batch(self, indices: Sequence[int]) -> Any:
        batch = self._build_unpadded_batch(indices)
        return self._build_padded_batch(indices) if self._is_too_short(batch) else batch

    def _is_too_short(self, batch: Any) -> bool:
        """Whether the network fails on this length, as a convolution does below its kernel size."""
        if (token_ids := get_token_ids(batch)) is None:
            return False
        length = token_ids.shape[1]
        results = self._is_length_accepted
        if length not in results:
            accepts_shorter = any(
                is_accepted and tested_length < length for tested_length, is_accepted in results.items()
            )
            results[length] = accepts_shorter or (length > 0 and self._is_valid_input(batch))
        return not results[length]

    def _build_padded_batch(self, indices: Sequence[int]) -> Any:
        """The texts as the preprocessing pads them in a batch with the sample, which is a long one."""
        rows = [*indices, self.choose_sample()]
        batch = self._preprocess([[texts[row] for row in rows] for texts in self.text_columns], padding=True)
        return _map_tensors(
            batch, lambda tensor, _: tensor[:-1] if tensor.shape[:1] == (len(rows),) else tensor
        )

    def _build_unpadded_batch(self, indices: Sequence[int]) -> Any:
        batch = self._preprocess([[texts[row] for row in indices] for texts in self.text_columns])
        if (token_ids := get_token_ids(batch)) is None or len(token_ids) != len(indices):
            return batch
        columns = self._find_unpadded_columns(batch, token_ids, indices[0])
        first_ids = token_ids[0, columns][:1].tolist()
        adds_bos = self._bos_id is not None and first_ids != [self._bos_id]

        def adjust_tensor(tensor: Tensor, key: str | None) -> Tensor:
            if tensor.shape != token_ids.shape:
                return tensor
            values = tensor[:, columns]
            if adds_bos:
                first = self._bos_id if tensor is token_ids else int(key == "attention_mask")
                has_neighbor = first_ids and tensor is not token_ids
                start = values[:, :1] if has_neighbor else torch.tensor([[first]] * len(indices))
                retained = values[:, :-1] if values.shape[1] == self._max_length else values
                values = torch.cat([start, retained.to(start.dtype)], 1)
            if key == "position_ids" and values.shape != tensor.shape:
                return torch.arange(values.shape[1]).repeat(len(indices), 1)
            return values

        return _map_tensors(batch, adjust_tensor)

    def decode_tokens(self, batch: Any, indices: Sequence[int]) -> list[Tokens]:
        """The tokens of each row of `batch`. It requires a `decoder`."""
        token_ids = get_token_ids(batch)
        assert self.decoder is not None and token_ids is not None
        rows = zip(token_ids.tolist(), indices, strict=True)
        decoded_rows = [self.decoder.decode_tokens(row_ids, self._get_row(row)) for row_ids, row in rows]
        if not self._is_too_short(self._build_unpadded_batch(indices[:1])):
            return decoded_rows
        # A decoder need not know the id that `_build_padded_batch` added.
        text_ids = self._encode_row(self._get_row(indices[0]))
        padding = [None] * (token_ids.shape[1] - len(text_ids))
        if token_ids[0, : len(text_ids)].tolist() == text_ids:
            return [[*tokens[: len(text_ids)], *padding] for tokens in decoded_rows]
        return [[*padding, *tokens[len(padding) :]] for tokens in decoded_rows]

    def _get_row(self, row: int) -> list[str]:
        return [texts[row] for texts in self.text_columns]

    def _preprocess(self, fields: Sequence[list[str]], padding: bool = False) -> Any:
        preprocess: Any = self.network.preprocess
        if not is_from_transformers(preprocess):
            return preprocess(*fields)
        max_length = min(self._max_length or DEFAULT_MAX_TOKENS, preprocess.model_max_length)
        return preprocess(
            *fields,
            padding=padding,
            padding_side="right",
            truncation=True,
            max_length=max_length,
            return_tensors="pt",
        )

    def _encode_row(self, texts: Sequence[str]) -> list[int]:
        token_ids = get_token_ids(self._preprocess([[text] for text in texts]))
        return [] if token_ids is None or len(token_ids) != 1 else token_ids[0].tolist()

    def _describe_shapes(self, row: int) -> Hashable:
        batch = self._preprocess([[text] for text in self._get_row(row)])
        shapes = []
        _map_tensors(batch, lambda tensor, _key: shapes.append(tensor.shape))
        if (token_ids := get_token_ids(batch)) is None or len(token_ids) != 1:
            return tuple(shapes) or row  # without tensors, the network may pad the texts itself
        columns = self._find_unpadded_columns(batch, token_ids, row)
        return tuple(shapes), columns, token_ids[0, columns][:1].tolist() == [self._bos_id]

    def _find_unpadded_columns(self, batch: Any, token_ids: Tensor, row: int) -> slice:
        """The positions of the batch's first text, which is `row`, without padding to a fixed length."""
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if isinstance(mask, Tensor) and mask.shape == token_ids.shape:
            flags = mask[0].tolist()
            return slice(
                _count_leading_padding(flags, 0), len(flags) - _count_leading_padding(flags[::-1], 0)
            )
        decoder = self.decoder if isinstance(self.decoder, TransformersDecoder) else None
        # A model whose tokenizer gives no mask, such as SigLIP, was trained to read its padding.
        if decoder is None or "attention_mask" not in decoder.tokenizer.model_input_names:
            return slice(None)
        pad_id = decoder.tokenizer.pad_token_id
        padded = token_ids[0].tolist()
        unpadded = decoder.encode_row(self._get_row(row))["input_ids"]
        leading, trailing = (
            max(
                _count_leading_padding(padded[::step], pad_id)
                - _count_leading_padding(unpadded[::step], pad_id),
                0,
            )
            for step in (1, -1)
        )
        return slice(leading, len(padded) - trailing)

    def _is_valid_input(self, batch: Any) -> bool:
        try:
            with self.network.inference_mode():
                self.network(batch)
        except NETWORK_ERRORS:
            return False
        return True

    def _configure_bos(self, bos_id: int | None, row: int) -> None:
        """Start every text with `bos_id` if the network is causal: no output depends on a later token."""
        batch = self._build_unpadded_batch([row])
        token_ids = get_token_ids(batch)
        if bos_id is None or token_ids is None or token_ids[0, :1].tolist() in ([], [bos_id]):
            return
        arguments = batch.values() if isinstance(batch, Mapping) else batch if type(batch) is tuple else ()
        shapes = {getattr(value, "shape", None) for value in arguments if isinstance(value, Tensor | list)}
        if shapes - {token_ids.shape}:
            return  # another argument, such as the lengths, would not count the added token
        if token_ids.shape[1] == 1:  # the test needs a later token
            batch = _map_tensors(batch, lambda tensor, _key: tensor.repeat(1, 2))
            token_ids = cast(Tensor, get_token_ids(batch))
        if not self._is_valid_input(batch):
            return
        expected = self.network(batch)
        token_ids[0, -1] = token_ids[0, 0] if token_ids[0, -1] == bos_id else bos_id
        if expected is None or expected.shape[:2] != token_ids.shape or not self._is_valid_input(batch):
            return
        actual: Any = self.network(batch)
        if expected.ndim == 3 and torch.allclose(actual[:, :-1], expected[:, :-1], 1e-4, 1e-5):
            if self._max_length is None:  # the preprocessing may truncate at the network's limit
                repeats = LONG_TEXT_CHARACTERS // len("".join(self._get_row(row))) + 1
                self._max_length = len(self._encode_row([text * repeats for text in self._get_row(row)]))
            self._bos_id = bos_id
