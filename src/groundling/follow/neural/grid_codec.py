"""The paper's convolutional codec, for lists of lists of symbols such as block stacks or grid rows."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from groundling.follow.examples import UnsupportedStateError
from groundling.follow.neural.state_codec import StateCodec, StatePair, find_most_common
from groundling.follow.state.values import has_real_numbers, iter_leaves, to_symbol

# Reserved cell IDs. The IDs of symbols follow them.
OUTSIDE = 0
EMPTY = 1
UNKNOWN = 2
FIRST_SYMBOL_ID = 3

DROPOUT = 0.5
MIN_LINE_PADDING = 2  # empty cells after the longest line
MAX_CELLS = 2_500  # per state, including padding


def _is_grid(state: Any) -> bool:
    return (
        isinstance(state, list)
        and bool(state)
        and all(isinstance(line, list) for line in state)
        and not any(isinstance(cell, list | dict) for line in state for cell in line)
    )


def _are_grids(pair: StatePair) -> bool:
    return all(map(_is_grid, pair)) and len(pair[0]) == len(pair[1])


class GridCodec(StateCodec):
    weight_keys: ClassVar[dict[str, str]] = {
        "encoder_conv": "seeing",
        "decoder_conv": "reading",
        "encoder_head": "encoder",
        "code_projection": "hearing",
        "output_head": "writing",
    }

    def __init__(self, spec: dict[str, Any], width: int) -> None:
        super().__init__()
        self.spec = spec
        self._symbol_ids = {symbol: index for index, symbol in enumerate(spec["symbols"], FIRST_SYMBOL_ID)}
        self._vocabulary_size = len(self._symbol_ids) + FIRST_SYMBOL_ID
        code_size = self.code_shape[0] * self.code_shape[1]
        self.encoder_conv = nn.Linear(9 * self._vocabulary_size, width)
        self.decoder_conv = nn.Linear(9 * self._vocabulary_size, width)
        self.encoder_head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, code_size))
        self.code_projection = nn.Linear(code_size, width, bias=False)
        self.output_head = nn.Linear(width, self._vocabulary_size)

    @staticmethod
    def infer_spec(pairs: Sequence[StatePair]) -> dict[str, Any] | None:
        if not all(map(_are_grids, pairs)) or has_real_numbers([*map(list, pairs)]):
            return None
        max_growth = max(max(map(len, after)) - max(map(len, before)) for before, after in pairs)
        symbols = find_most_common(to_symbol(cell) for pair in pairs for cell in iter_leaves(list(pair)))
        return {"symbols": symbols, "room": max(MIN_LINE_PADDING, max_growth)}

    def to_tensors(self, pairs: Sequence[StatePair]) -> tuple[Tensor, Tensor]:
        if not all(map(_are_grids, pairs)):
            raise UnsupportedStateError(
                "is not a list of lists of scalars, with the same number of lists before and after"
            )
        heights = [max(map(len, before)) + self.spec["room"] for before, _ in pairs]
        if any(len(before) * height > MAX_CELLS for (before, _), height in zip(pairs, heights, strict=True)):
            raise UnsupportedStateError(f"has over {MAX_CELLS:,} cells")
        cells = np.zeros((2, len(pairs), max(len(before) for before, _ in pairs), max(heights)), np.uint8)
        for pair_index, (pair, height) in enumerate(zip(pairs, heights, strict=True)):
            for side, state in enumerate(pair):
                cells[side, pair_index, : len(state), :height] = [
                    [self._symbol_ids.get(to_symbol(cell), UNKNOWN) for cell in line[:height]]
                    + [EMPTY] * (height - len(line))
                    for line in state
                ]
        return torch.from_numpy(cells[0]), torch.from_numpy(cells[1])

    def to_state(self, decoded: Tensor, before: Any) -> Any:
        symbols = self.spec["symbols"]
        return [
            [
                line[index] if cell == UNKNOWN else json.loads(symbols[cell - FIRST_SYMBOL_ID])
                for index, cell in enumerate(cells)
                if cell > EMPTY
            ]
            for line, cells in zip(before, decoded.tolist(), strict=False)
        ]

    def _extract_patches(self, cells: Tensor) -> Tensor:
        """Return the 3x3 neighborhood of each cell, of shape (batch, lines, height, 9)."""
        return functional.pad(cells, (1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).flatten(3)

    def _apply_conv(self, layer: nn.Linear, patches: Tensor) -> Tensor:
        """Apply `layer` to one-hot `patches`. Callers gather the patches, so padding costs no computation."""
        return torch.as_tensor(layer(torch.eye(self._vocabulary_size)[patches.long()].flatten(1)))

    def encode(self, before: Tensor, after: Tensor) -> Tensor:
        before_patches, after_patches = self._extract_patches(before), self._extract_patches(after)
        is_changed = (before_patches != after_patches).any(3) & (before != OUTSIDE)  # equal patches cancel
        before_features, after_features = (
            self._apply_conv(self.encoder_conv, patches[is_changed]).relu()
            for patches in (before_patches, after_patches)
        )
        pooled = torch.zeros(len(before), after_features.shape[1]).index_add(
            0, is_changed.nonzero()[:, 0], after_features - before_features
        )
        return torch.as_tensor(self.encoder_head(pooled)).view(-1, *self.code_shape)

    def _compute_logits(self, before: Tensor, codes: Tensor, is_training: bool = False) -> Tensor:
        is_inside = before != OUTSIDE
        batch_indices = is_inside.nonzero()[:, 0]
        code_features = self.code_projection(codes.flatten(1)).index_select(0, batch_indices)
        hidden = (
            self._apply_conv(self.decoder_conv, self._extract_patches(before)[is_inside]) + code_features
        ).relu()
        if is_training:  # one dropout mask per state is cheaper than one per cell
            hidden = (
                hidden * functional.dropout(torch.ones(len(before), hidden.shape[1]), DROPOUT)[batch_indices]
            )
        return torch.as_tensor(self.output_head(hidden))

    def compute_decoder_loss(self, before: Tensor, after: Tensor, codes: Tensor) -> Tensor:
        targets = after[before != OUTSIDE].long()
        logits = self._compute_logits(before, codes, is_training=True)
        return functional.cross_entropy(logits, targets, reduction="sum") / len(before)

    def decode(self, before: Tensor, codes: Tensor) -> Tensor:
        """Decode greedily. Each line ends at its first `EMPTY` cell, and `UNKNOWN` cells are preserved."""
        logits = self._compute_logits(before, codes)
        logits[:, [OUTSIDE, UNKNOWN]] = -torch.inf
        after = before.masked_scatter(before != OUTSIDE, logits.argmax(1).to(before.dtype))
        after[before == UNKNOWN] = UNKNOWN
        return after.masked_fill(((after == EMPTY).cumsum(2) > 0) & (before != OUTSIDE), EMPTY)
