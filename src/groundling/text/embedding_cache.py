"""A cache of the embeddings of sentences and of their words."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float32Array
from groundling.data.serialization import build_object, serializable
from groundling.errors import InputError
from groundling.nn.model_names import restore_saved_name
from groundling.nn.pretrained import l2_normalize
from groundling.text.contrast_words import parse_sentence
from groundling.text.sentence_encoder import BAG_OF_WORDS, SentenceEncoder

MAX_TRANSIENT_ENTRIES = 20_000
CHECKED_TEXT_COUNT = 8
MAX_VECTOR_DISTANCE = 0.01  # half precision and another device each move a unit vector by under 0.002
# Vectors are centered on these words' mean, which puts unrelated texts near a cosine of 0 in any encoder.
_BACKGROUND_WORDS = (
    "apple river seven quickly doctor green engine although music carry window honest planet rice"
)


@serializable(
    "text.embeddings",
    {"revision": "revision", "mean_pooled": "mean_pooled", "texts": "texts", "table": "table"},
)
class EmbeddingCache:
    """Stores half precision, which halves a saved model and hides rounding differences between batches."""

    def __init__(self, encoder: str, revision: str | None = None, mean_pooled: bool = False) -> None:
        self.encoder = SentenceEncoder(encoder, revision, mean_pooled)
        self._checked_name: str | None = None
        self._persistent: dict[str, NDArray[np.float16]] = {}  # these are saved
        self._transient: dict[str, NDArray[np.float16]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads its own encoder, from files that may differ, so it must check again."""
        return vars(self) | {"_checked_name": None}

    def prefetch(self, sentences: Iterable[str], keep: bool = False) -> None:
        """Encode `sentences` and their words in batches. With `keep`, they are saved with the model."""
        has_encoder_changed = self._checked_name not in (None, self.encoder.name)
        if len(self._transient) > MAX_TRANSIENT_ENTRIES or has_encoder_changed:
            self._transient.clear()
        parses = [*map(parse_sentence, [*sentences, _BACKGROUND_WORDS] if keep else sentences)]
        texts = dict.fromkeys(text for parsed in parses for text in (parsed.normalized_text, *parsed.words))
        if missing := [
            text for text in texts if text not in self._persistent and text not in self._transient
        ]:
            self._check_encoder()
            self._transient.update(zip(missing, self.encoder(missing).astype(np.float16), strict=True))
        if keep:
            self._persistent.update(
                {text: self._transient.pop(text) for text in texts if text in self._transient}
            )

    def _check_encoder(self) -> None:
        """Raise `InputError` unless the encoder reproduces a sample of the persistent embeddings."""
        if self._checked_name != self.encoder.name and self._persistent:
            texts = sorted(self._persistent)[:: max(len(self._persistent) // CHECKED_TEXT_COUNT, 1)]
            texts.append(max(self._persistent, key=len))  # the longest text detects a change of truncation
            actual = self.encoder(texts)
            expected = np.array([self._persistent[text] for text in texts])
            if (
                actual.shape != expected.shape
                or np.linalg.norm(actual - expected, axis=1).max() > MAX_VECTOR_DISTANCE
            ):
                raise InputError(
                    f"{self.encoder.name}: this encoder does not reproduce the model's saved vectors; pass "
                    "the original with --encoder, or in Python set job.encoder to it, or fit the model again"
                )
        self._checked_name = self.encoder.name

    @cached_property
    def _background_mean(self) -> Float32Array:
        return np.asarray(
            np.mean([self._persistent[word] for word in _BACKGROUND_WORDS.split()], 0, np.float32)
        )

    def __getitem__(self, texts: Sequence[str]) -> Float32Array:
        """Return the centered unit embeddings of prefetched words and normalized sentences."""
        raw = np.array([self._persistent.get(text, self._transient.get(text)) for text in texts], np.float32)
        return l2_normalize(raw - self._background_mean)

    def embed_sentences(self, sentences: Sequence[str]) -> Float32Array:
        self.prefetch(sentences)
        return self[[parse_sentence(sentence).normalized_text for sentence in sentences]]

    def to_stored(self) -> dict[str, Any]:
        texts = [] if self.encoder.name == BAG_OF_WORDS else sorted(self._persistent)
        table = np.array([self._persistent[text] for text in texts], np.float16)
        return {
            "revision": self.encoder.revision,
            "mean_pooled": self.encoder.mean_pooled,
            "texts": texts,
            "table": table,
        }

    @classmethod
    def from_stored(
        cls, revision: str | None, mean_pooled: bool, texts: list[str], table: NDArray[np.float16]
    ) -> Self:
        """The encoder's name is a setting of the job, which must pass it to `restore_encoder_name`."""
        cache = cls("", revision, mean_pooled)
        cache._persistent.update(zip(texts, table, strict=True))
        return cache

    def restore_encoder_name(self, saved_name: str) -> str:
        """Set the encoder's name from a loaded job's setting, and return the value for that setting."""
        self.encoder.name = restore_saved_name(
            saved_name, self.encoder.revision, was_loaded=bool(self._persistent)
        )
        return self.encoder.name


def migrate_embeddings(data: dict[str, Any], table: NDArray[np.float16]) -> Any:
    """From format 1 or 2. Format 1 has no `mean_pooled`, and pooled every encoder by the mean."""
    return build_object("text.embeddings", table=table, **{"mean_pooled": bool(data["texts"])} | data)
