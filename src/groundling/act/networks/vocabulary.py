"""Tokenization of missions, and their encoding as token ids."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from groundling.errors import InputError
from groundling.text.tokenization import tokenize

MAX_MISSION_WORDS = 256
MAX_SPARE_EMBEDDINGS = 20_000


@lru_cache(maxsize=2**14)
def tokenize_mission(mission: str) -> tuple[str, ...]:
    words = tuple(tokenize(mission.casefold()[: 100 * MAX_MISSION_WORDS]))
    if len(words) > MAX_MISSION_WORDS:
        raise InputError(f"the mission {mission[:40]!r}... has over {MAX_MISSION_WORDS} words; shorten it")
    return words


def estimate_vocabulary_capacity(sampled_word_count: int) -> int:
    """Add spare capacity for later words. A larger sampled vocabulary implies more unsampled words."""
    return sampled_word_count + min(max(64, sampled_word_count**2 // 50), MAX_SPARE_EMBEDDINGS)


class Vocabulary:
    """Maps words to token ids from 1, with 0 for padding. Out-of-vocabulary words are dropped."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        self._token_ids = {word: token_id for token_id, word in enumerate(words, 1)}

    @property
    def words(self) -> list[str]:
        return list(self._token_ids)

    def find_unknown_words(self, missions: Iterable[str]) -> list[str]:
        return sorted(
            {word for mission in missions for word in tokenize_mission(mission)} - self._token_ids.keys()
        )

    def encode_missions(self, missions: Sequence[str]) -> Tensor:
        """Return padded token ids, of shape (missions, maximum length)."""
        mission_indices = {mission: index for index, mission in enumerate(dict.fromkeys(missions))}
        token_id_lists = [
            [*filter(None, map(self._token_ids.get, tokenize_mission(mission)))]
            for mission in mission_indices
        ]
        length = max(1, *map(len, token_id_lists))
        padded_ids = np.array([token_ids + [0] * (length - len(token_ids)) for token_ids in token_id_lists])
        return torch.from_numpy(padded_ids[[mission_indices[mission] for mission in missions]])
