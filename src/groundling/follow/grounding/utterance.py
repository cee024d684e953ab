"""Tokenization of commands, and their encoding as the arrays that the kernels read."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.follow.scoring.features import hash_word
from groundling.follow.scoring.hash_table import KeyArray
from groundling.follow.scoring.kernels import MENTION_TYPE_COUNT
from groundling.follow.state.values import compute_stable_hash
from groundling.text.tokenization import tokenize

PREFIX_LENGTH = 3
PREFIX_WEIGHT = 0.7
BIGRAM_WEIGHT = 0.5
CHAR_NGRAM_LENGTH = 3
MAX_TOKENS = 256

Words = tuple[str, ...]


class EncodedUtterance(NamedTuple):
    word_hashes: KeyArray  # of the distinct words
    token_indices: KeyArray  # indices into `word_hashes`
    ngram_hashes: KeyArray
    ngram_weights: Float64Array  # of unit L2 norm
    context_hashes: KeyArray  # one per mention type, then four per token


@lru_cache(maxsize=1 << 12)
def tokenize_command(text: str) -> Words:
    """Return case-folded tokens. In a one-word command, the word is followed by its character n-grams.

    Such a word may be several words typed without spaces.
    """
    words = [token.casefold() for token in tokenize(text)]
    if sum(word.isalpha() and len(word) > 1 for word in words) == 1 and " " not in text.strip():
        expansions = (
            [word, *(word[i : i + CHAR_NGRAM_LENGTH] for i in range(len(word) - CHAR_NGRAM_LENGTH + 1))]
            if len(word) > CHAR_NGRAM_LENGTH and word.isalpha()
            else [word]
            for word in words
        )
        words = [token for expansion in expansions for token in expansion]
    return tuple(words[:MAX_TOKENS])


@lru_cache(maxsize=1 << 14)
def encode_utterance(words: Words) -> EncodedUtterance:
    index_by_word = {word: index for index, word in enumerate(dict.fromkeys(words))}
    padded = ["<", "<", *words, ">"]
    weight_by_ngram = {compute_stable_hash("word", word): 1.0 for word in index_by_word}
    weight_by_ngram |= {
        compute_stable_hash("prefix", word[:PREFIX_LENGTH]): PREFIX_WEIGHT for word in index_by_word
    }
    weight_by_ngram |= {
        compute_stable_hash("bigram", *bigram): BIGRAM_WEIGHT for bigram in pairwise(padded[1:])
    }
    weights = np.array(list(weight_by_ngram.values()))
    contexts = [
        compute_stable_hash("mention", str(mention_type)) for mention_type in range(MENTION_TYPE_COUNT)
    ]
    for i in range(len(words)):
        context_words = {
            "previous": padded[i + 1],
            "next": padded[i + 3],
            "earlier": padded[i],
            "opening": words[0],
        }
        contexts += [compute_stable_hash(*context) for context in context_words.items()]
    return EncodedUtterance(
        np.array([hash_word(word) for word in index_by_word], np.int64),
        np.array([index_by_word[word] for word in words], np.int64),
        np.array(list(weight_by_ngram), np.int64),
        weights / np.sqrt(weights @ weights),
        np.array(contexts, np.int64),
    )
