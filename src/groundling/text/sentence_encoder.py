"""Sentence embeddings, whose dot product is semantic similarity, and part-of-speech tags."""

import warnings
from collections.abc import Sequence
from http import HTTPStatus
from itertools import batched
from typing import Any
from zlib import crc32

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.errors import import_optional
from groundling.nn.model_names import is_local_name
from groundling.nn.pretrained import guard_model_loading, l2_normalize, resolve_revision
from groundling.runtime.hardware import get_hardware
from groundling.runtime.progress import track_progress
from groundling.text.tokenization import tokenize

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BAG_OF_WORDS = "words"  # selects hashed bag-of-words features, which need no download
HASH_BUCKET_COUNT = 4096
PROGRESS_TEXT_COUNT = 1024
MEAN_POOLED_MAX_TOKENS = 128


def extract_stems(text: str) -> set[str]:
    """Return the case-folded words of `text`, without English articles and plural endings."""
    return {word.removesuffix("s") for word in tokenize(text.casefold()) if word not in ("a", "an", "the")}


def _download_module_list(name: str, revision: str) -> None:
    """Raise OSError unless `modules.json` is downloaded or known not to exist.

    Offline, sentence-transformers takes a file that is not in the cache as absent, and uses mean pooling.
    """
    hub = import_optional("huggingface_hub", "language")
    if hub.try_to_load_from_cache(name, "modules.json", revision=revision) is not None:
        return
    try:
        hub.hf_hub_download(name, "modules.json", revision=revision)
    except hub.errors.EntryNotFoundError as error:
        # A mirror's plain 404 is the cause of the same error that a failed connection raises.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) != HTTPStatus.NOT_FOUND:
            raise


class SentenceEncoder:
    """The vectors of `SentenceTransformer(name).encode`, scaled to unit length.

    `mean_pooled` ignores the model's own pooling, dense layers and prompt, and averages its last hidden
    states. Groundling 0.1.0 did so, and its saved models hold such vectors and weights fitted on them.
    """

    def __init__(
        self, name: str = DEFAULT_ENCODER, revision: str | None = None, mean_pooled: bool = False
    ) -> None:
        self.name, self.revision, self.mean_pooled = name, revision, mean_pooled
        self._loaded_name: str | None = None
        self._model: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the model, which a worker loads on first use."""
        return SentenceEncoder, (self.name, self.revision, self.mean_pooled)

    def __deepcopy__(self, memo: dict[int, Any]) -> SentenceEncoder:
        return self

    def _load_model(self) -> Any:
        name = str(self.name)
        with guard_model_loading(name, "language", "encoder"):
            library = import_optional("sentence_transformers", "language")
            revision = resolve_revision(name, self.revision)
            # Without local_files_only, the library looks up a directory's name on the hub for its model card.
            options = {"revision": revision, "local_files_only": is_local_name(name)}
            if self.mean_pooled:
                modules = library.sentence_transformer.modules
                transformer = modules.Transformer(
                    name,
                    max_seq_length=MEAN_POOLED_MAX_TOKENS,
                    **{f"{part}_kwargs": dict(options) for part in ("config", "model", "processor")},
                )
                pooling = modules.Pooling(transformer.get_embedding_dimension(), "mean")
                model = library.SentenceTransformer(
                    modules=[transformer, pooling], device=get_hardware().device
                )
            else:
                if revision:
                    _download_module_list(name, revision)
                model = library.SentenceTransformer(name, device=get_hardware().device, **options)
        self.revision = revision
        return model.float()

    def __call__(self, texts: Sequence[str]) -> Float32Array:
        if self.name == BAG_OF_WORDS:
            counts = np.zeros((len(texts), HASH_BUCKET_COUNT), np.float32)
            for row, text in zip(counts, texts, strict=True):
                hashes = (crc32(stem.encode(errors="replace")) for stem in extract_stems(text))
                row[[value % HASH_BUCKET_COUNT for value in hashes]] = 1
            return l2_normalize(counts)
        if not texts:
            return np.zeros((0, self([""]).shape[1]), np.float32)
        if self._loaded_name != self.name:
            self._model = self._load_model()
            self._loaded_name = self.name
        batches = track_progress([*batched(texts, PROGRESS_TEXT_COUNT, strict=False)], "Batches of texts")
        return l2_normalize(
            np.concatenate([self._model.encode([*batch], show_progress_bar=False) for batch in batches])
        )


def tag_parts_of_speech(words: Sequence[str]) -> list[str]:
    """Return each English word's most frequent Penn Treebank tag."""
    from textblob.en import parser

    with warnings.catch_warnings(action="ignore", category=ResourceWarning):  # it leaves its lexicon open
        return [parser.find_tags([word])[0][1] if word.strip() else "SYM" for word in words]
