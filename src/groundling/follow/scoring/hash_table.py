"""An open-addressing hash table from int64 keys to float32 weights, usable from compiled kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.data.serialization import serializable
from groundling.runtime.jit import jit

KeyArray = NDArray[np.int64]
WeightArray = NDArray[np.float32]


@jit
def combine_hashes(first: int, second: int) -> int:
    """Mix two hashes into one nonzero key."""
    key = (first * 0x2545F4914F6CDD1D + second) * 0x5851F42D4C957F2D
    return (key ^ key >> 29) | 1


@jit
def find_slot(keys: KeyArray, key: int) -> int:
    """Return the index of `key`, or of the empty slot for it. An empty slot's key and weight are zero."""
    index_mask = len(keys) - 1
    index = key >> 16 & index_mask
    while keys[index] != key and keys[index] != 0:
        index = index + 1 & index_mask
    return index


@jit
def add_to_entry(keys: KeyArray, weights: WeightArray, key: int, amount: float) -> int:
    """Add `amount` to the weight of `key`. Return 1 if the key is new, and otherwise 0."""
    index = find_slot(keys, key)
    is_new = keys[index] == 0
    keys[index] = key
    weights[index] += amount
    return 1 if is_new else 0


@jit
def _insert_entries(keys: KeyArray, weights: WeightArray, new_keys: KeyArray, amounts: WeightArray) -> None:
    for index in range(len(new_keys)):
        add_to_entry(keys, weights, new_keys[index], np.float64(amounts[index]))


@serializable("follow.hash_table", {"keys": "keys", "weights": "numbers"})
class HashTable:
    def __init__(self, keys: KeyArray | None = None, weights: WeightArray | None = None) -> None:
        self.entry_count = 0
        self.keys: KeyArray = np.zeros(1, np.int64)
        self.weights: WeightArray = np.zeros(1, np.float32)
        if keys is not None and weights is not None:
            self._rehash_entries(keys, weights, 0)

    def __reduce__(self) -> tuple[type[HashTable], tuple[KeyArray, WeightArray]]:
        return HashTable, self.get_entries()

    def get_entries(self) -> tuple[KeyArray, WeightArray]:
        is_occupied = self.keys != 0
        return self.keys[is_occupied], self.weights[is_occupied]

    def reserve_capacity(self, extra_count: int) -> None:
        """Ensure capacity for `extra_count` more keys. Most lookups miss, so the load factor is kept low."""
        if 3 * self.entry_count + 2 * extra_count >= len(self.keys):
            self._rehash_entries(*self.get_entries(), extra_count)

    def _rehash_entries(self, keys: KeyArray, weights: WeightArray, extra_count: int) -> None:
        self.entry_count = len(keys)
        size = 1 << (4 * self.entry_count + 3 * extra_count).bit_length()
        self.keys, self.weights = np.zeros(size, np.int64), np.zeros(size, np.float32)
        _insert_entries(self.keys, self.weights, keys, weights)

    def to_stored(self) -> dict[str, NDArray[Any]]:
        keys, weights = self.get_entries()
        return {"keys": keys, "weights": weights}
