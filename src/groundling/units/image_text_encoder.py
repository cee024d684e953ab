"""Encoders that embed images and phrases in one vector space."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.data.images.sources import FULL_IMAGE_BOX, Box, ImageSource, allow_large_images
from groundling.errors import InputError
from groundling.nn.pretrained import (
    compute_cached_vectors,
    guard_model_loading,
    hash_model_directory,
    l2_normalize,
    resolve_revision,
)
from groundling.runtime.hardware import get_hardware
from groundling.runtime.progress import Deadline
from groundling.text.sentence_encoder import extract_stems
from groundling.units.colors import COLOR_NAMES, classify_pixel_colors

DEFAULT_IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
COLOR_ENCODER_NAME = "colours"  # selects `ColorEncoder`, which needs no download
REGION_GRID_SIZE = 7  # the number of regions along each side of an image
MAX_PHRASES = 50_000

type ImageCrop = tuple[ImageSource, Box]


def deduplicate_phrases(phrases: Iterable[str]) -> list[str]:
    """Keep the first of any `phrases` that differ only in case, articles or plurals."""
    phrase_by_stems: dict[tuple[str, ...], str] = {}
    for phrase in filter(None, (" ".join(phrase.split()) for phrase in phrases)):
        phrase_by_stems.setdefault(
            tuple(stem for word in phrase.split() for stem in sorted(extract_stems(word))), phrase
        )
    if len(phrase_by_stems) > MAX_PHRASES:
        raise InputError(f"there are {len(phrase_by_stems):,} phrases; give at most {MAX_PHRASES:,}")
    return list(phrase_by_stems.values())


class ImageTextEncoder(ABC):
    revision: str | None = None
    fingerprint = COLOR_ENCODER_NAME  # the hub's commit, or the digest of a directory
    recognizes_objects = True  # False if it only detects colors, which are always concepts

    @abstractmethod
    def list_candidate_phrases(self, labels: Iterable[str]) -> list[str]:
        """Return the built-in phrase bank, for a network whose class names are `labels`."""

    @abstractmethod
    def encode_phrases(self, phrases: Sequence[str], deadline: Deadline = Deadline()) -> Float32Array: ...

    @abstractmethod
    def encode_regions(
        self, crops: Sequence[ImageCrop], deadline: Deadline = Deadline()
    ) -> Iterator[Float32Array]:
        """Yield an array for each of `crops` until `deadline`.

        Row 0 is the crop's embedding. For an uncropped image, any further rows are those of its regions.
        """

    def encode_images(self, crops: Sequence[ImageCrop], deadline: Deadline = Deadline()) -> Float32Array:
        return np.stack([vectors[0].copy() for vectors in self.encode_regions(crops, deadline)])


class ColorEncoder(ImageTextEncoder):
    """Encodes an image by the fraction of each basic color, and a phrase by the colors that it names."""

    recognizes_objects = False

    def list_candidate_phrases(self, labels: Iterable[str]) -> list[str]:
        return list(COLOR_NAMES)

    def encode_phrases(self, phrases: Sequence[str], deadline: Deadline = Deadline()) -> Float32Array:
        return l2_normalize(
            np.array(
                [[color in extract_stems(phrase) for color in COLOR_NAMES] for phrase in phrases], np.float32
            )
        )

    def encode_regions(
        self, crops: Sequence[ImageCrop], deadline: Deadline = Deadline()
    ) -> Iterator[Float32Array]:
        for source, box in deadline.iter_until_expired(crops, min_count=32):
            with allow_large_images():
                image = source.load_crop((8 * REGION_GRID_SIZE, 8 * REGION_GRID_SIZE), box)
            pixels = np.eye(len(COLOR_NAMES), dtype=np.float32)[classify_pixel_colors(image)]
            fractions = (
                pixels.reshape(REGION_GRID_SIZE, 8, REGION_GRID_SIZE, 8, -1)
                .mean((1, 3))
                .reshape(REGION_GRID_SIZE**2, -1)
            )
            yield np.sqrt(np.vstack([fractions.mean(0), fractions]))


class PretrainedImageTextEncoder(ImageTextEncoder):
    """A SigLIP or CLIP model. SigLIP also embeds regions, by pooling only their patches."""

    def __init__(self, name: str, revision: str | None) -> None:
        with guard_model_loading(name, "vision", "pretrained") as transformers:
            self.revision = resolve_revision(name, revision)
            auto_classes = (
                transformers.AutoModel,
                transformers.AutoTokenizer,
                transformers.AutoImageProcessor,
            )
            self.model, self.tokenizer, self.processor = (
                auto_class.from_pretrained(name, revision=self.revision, trust_remote_code=False)
                for auto_class in auto_classes
            )
        if not hasattr(self.model, "get_image_features") or not hasattr(self.model, "get_text_features"):
            raise InputError(
                f"{name}: this is not an image-text model; give one such as {DEFAULT_IMAGE_TEXT_MODEL}"
            )
        self.model.to(get_hardware().device).float().eval().requires_grad_(False)
        self.fingerprint = self.revision or hash_model_directory(name)
        self._cache_key_prefix = f"{self.fingerprint} {self.processor.to_json_string()}".encode()

    def list_candidate_phrases(self, labels: Iterable[str]) -> list[str]:
        lines = files("groundling.units").joinpath("phrases.txt").read_text("utf-8").splitlines()
        builtin_phrases = (phrase for line in lines if not line.startswith("#") for phrase in line.split(","))
        return deduplicate_phrases([*(label.split(",")[0] for label in labels), *builtin_phrases])

    def encode_phrases(self, phrases: Sequence[str], deadline: Deadline = Deadline()) -> Float32Array:
        length = self.model.config.text_config.max_position_embeddings  # SigLIP attends to its padding

        def embed_batch(indices: list[int]) -> Float32Array:
            texts = [phrases[index].lower() for index in indices]
            batch = self.tokenizer(
                texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
            )
            return l2_normalize(
                self.model.get_text_features(**batch.to(self.model.device)).pooler_output.numpy(force=True)
            )

        keys = [self._cache_key_prefix + phrase.lower().encode(errors="replace") for phrase in phrases]
        return np.stack([*compute_cached_vectors(keys, embed_batch, 16, "Batches of phrases", deadline)])

    def _pool_regions(self, patches: Any) -> Any:
        import torch

        head = self.model.vision_model.head
        side = round(patches.shape[1] ** 0.5)
        # Each region attends to the patches up to half its width beyond its edges.
        patch_centers = (torch.arange(side) + 0.5) * REGION_GRID_SIZE / side
        is_near = (patch_centers - torch.arange(REGION_GRID_SIZE)[:, None] - 0.5).abs() < 1
        attention_mask = (is_near[:, None, :, None] & is_near[None, :, None, :]).reshape(
            REGION_GRID_SIZE**2, -1
        )
        probes = head.probe.expand(len(patches), REGION_GRID_SIZE**2, -1)
        pooled = head.attention(
            probes, patches, patches, attn_mask=~attention_mask.to(patches.device), need_weights=False
        )[0]
        return pooled + head.mlp(head.layernorm(pooled))

    def encode_regions(
        self, crops: Sequence[ImageCrop], deadline: Deadline = Deadline()
    ) -> Iterator[Float32Array]:
        config = self.model.config
        side = config.vision_config.image_size
        has_regions = config.model_type == "siglip"
        width = getattr(config, "projection_dim", None) or config.vision_config.hidden_size

        def embed_batch(indices: list[int]) -> list[Float32Array]:
            with allow_large_images():
                images = [crops[index][0].load_crop((side, side), crops[index][1]) for index in indices]
            batch = self.processor(images, return_tensors="pt").to(self.model.device)
            output = self.model.get_image_features(**batch)
            vectors = output.pooler_output[:, None].numpy(force=True)
            if has_regions:
                vectors = np.hstack([vectors, self._pool_regions(output.last_hidden_state).numpy(force=True)])
            return [
                embeddings[: None if crops[index][1] == FULL_IMAGE_BOX else 1]
                for index, embeddings in zip(indices, l2_normalize(vectors), strict=True)
            ]

        keys = [self._cache_key_prefix + source.digest + repr(box).encode() for source, box in crops]
        return (
            flat.reshape(-1, width)
            for flat in compute_cached_vectors(keys, embed_batch, 8, "Batches of photos", deadline)
        )


def load_image_text_encoder(name: str, revision: str | None = None) -> ImageTextEncoder:
    return ColorEncoder() if name == COLOR_ENCODER_NAME else PretrainedImageTextEncoder(name, revision)
