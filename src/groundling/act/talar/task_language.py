"""The encoding of missions for a TALAR policy: a task language with its translator, or a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from groundling.data.array_types import Float32Array
from groundling.data.serialization import serializable
from groundling.errors import InputError
from groundling.text.embedding_cache import EmbeddingCache
from groundling.text.sentence_classifier import SentenceClassifier

EMBEDDING_CODE_TYPES = ("frozen", "trained")
CODE_TYPES = ("auto", "pointer", "predicates", "autoencoder", "one-hot", *EMBEDDING_CODE_TYPES)
MAX_CACHED_MISSIONS = 50_000


def _check_missions(missions: Sequence[str]) -> None:
    if not all(map(str.strip, missions)):
        raise InputError("a mission is blank, and so has no code; give a sentence")


@serializable(
    "act.task_language",
    {
        "code_type": "kind",
        "sentences": "sentences",
        "goals": "goals",
        "codes": "codes",
        "variable_sizes": "sizes",
        "variable_names": "names",
        "embeddings": "vectors",
        "object_spec_index": "objects",
        "has_object_actions": "moves_objects",
    },
)
@dataclass
class TaskLanguage:
    code_type: str
    sentences: list[str]
    goals: list[str]  # one per sentence, or "" if the triples name none; used only in reports
    codes: list[list[int]]  # one per sentence
    variable_sizes: list[int]  # how many values each variable has
    variable_names: list[str]
    embeddings: EmbeddingCache
    object_spec_index: int | None = None  # the observation array whose rows the arguments index
    has_object_actions: bool = False  # whether the actions come in a block for each object

    @cached_property
    def sentence_indices_by_code(self) -> dict[tuple[int, ...], list[int]]:
        """The indices of each code's sentences, sorted by code."""
        indices_by_code: dict[tuple[int, ...], list[int]] = {}
        for index, code in enumerate(self.codes):
            indices_by_code.setdefault(tuple(code), []).append(index)
        return dict(sorted(indices_by_code.items()))

    @cached_property
    def translator(self) -> SentenceClassifier:
        """A classifier over whole codes, since per-variable predictions might not form a valid code."""
        label_by_code = {code: label for label, code in enumerate(self.sentence_indices_by_code)}
        labels = [label_by_code[tuple(code)] for code in self.codes]
        return SentenceClassifier(self.sentences, labels, self.embeddings)

    @cached_property
    def _feature_cache(self) -> dict[str, Tensor]:
        return {}

    @cached_property
    def _code_by_sentence(self) -> dict[str, list[int]]:
        return dict(zip(self.sentences, self.codes, strict=True))

    @cached_property
    def _mean_embedding(self) -> Float32Array:
        return np.asarray(self.translator.embeddings.embed_sentences(self.sentences).mean(0))

    @property
    def feature_size(self) -> int:
        return (
            len(self._mean_embedding) if self.code_type in EMBEDDING_CODE_TYPES else sum(self.variable_sizes)
        )

    def translate_missions(self, missions: Sequence[str]) -> list[list[int] | None]:
        """Return each mission's code. The "one-hot" type has no translator, so a new sentence gives None."""
        _check_missions(missions)
        new_missions = [mission for mission in missions if mission not in self._code_by_sentence]
        predicted_codes: dict[str, list[int]] = {}
        if new_missions and self.code_type != "one-hot":
            codes = list(self.sentence_indices_by_code)
            for mission, probabilities in zip(
                new_missions, self.translator.predict_proba(new_missions), strict=True
            ):
                predicted_codes[mission] = list(codes[probabilities.argmax()])
        return [self._code_by_sentence.get(mission) or predicted_codes.get(mission) for mission in missions]

    def _compute_features(self, missions: list[str]) -> Tensor:
        if self.code_type in EMBEDDING_CODE_TYPES:
            _check_missions(missions)
            return torch.from_numpy(4 * (self.embeddings.embed_sentences(missions) - self._mean_embedding))
        features = torch.zeros(len(missions), self.feature_size)
        offsets = np.cumsum([0, *self.variable_sizes[:-1]])
        for row, code in zip(features, self.translate_missions(missions), strict=True):
            row[offsets + code if code else []] = 1
        return features

    def encode_missions(self, missions: Sequence[str]) -> Tensor:
        """Return the policy's input, of shape (missions, `feature_size`)."""
        if len(self._feature_cache) > MAX_CACHED_MISSIONS:
            self._feature_cache.clear()
        if new_missions := sorted({*missions} - self._feature_cache.keys()):
            self._feature_cache.update(zip(new_missions, self._compute_features(new_missions), strict=True))
        return torch.stack([self._feature_cache[mission] for mission in missions])
