"""MILAN's captioner, trained on unit descriptions that a rule derives from COCO's masks and captions."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from groundling import Describer
from groundling.bench.datasets.probe_corpora import (
    LAST_STAGE_LAYER,
    get_panoptic_directories,
    load_captioned_images,
    load_imagenet_images,
    load_panoptic_images,
    normalize_category_name,
)
from groundling.core.metrics import summarize_mean
from groundling.data.images.masks import read_masks
from groundling.data.images.sources import Box, ImageSource
from groundling.describe.describer import MILAN_EXEMPLAR_COUNT
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline
from groundling.text.sentence_encoder import SentenceEncoder, tag_parts_of_speech
from groundling.text.tokenization import tokenize
from groundling.units.exemplars import MASK_SIZE, find_exemplars, unpack_masks
from groundling.units.network import open_network
from groundling.units.probe_dataset import ProbeDataset, capture_layers

SOURCE_NETWORK = "microsoft/resnet-18"
TRANSFER_TARGETS = {
    "architecture": ("google/vit-base-patch16-224", "vit.layers.11"),
    "task": ("facebook/dinov2-small", "encoder.layer.11"),
}


def _build_concept_masks(
    captions_by_image: Mapping[ImageSource, Sequence[str]], box: Box
) -> list[dict[str, Any]]:
    """Return each image's segments by name, or else its captions' nouns or its class as uniform masks."""
    panoptic_images = load_panoptic_images()
    segmented_images = [image for image in captions_by_image if image in panoptic_images]
    loaders = (
        read_masks([get_panoptic_directories()[1]], segmented_images, "utf-8") if segmented_images else []
    )
    loaders_by_image = dict(zip(segmented_images, loaders, strict=True))
    masks_by_image = []
    for image, texts in captions_by_image.items():
        concept_masks: dict[str, Any] = Counter()
        if image in loaders_by_image:
            [(label_ids, concepts)] = loaders_by_image[image][0]((MASK_SIZE, MASK_SIZE), box)
            for label_id, names in concepts.items():
                concept_masks[normalize_category_name(names[0])] += label_ids == label_id
        elif len(texts) == 1:
            concept_masks[texts[0].lower()] = 1
        else:
            words = [word for text in texts for word in set(tokenize(text.lower()))]
            for word, tag in zip(words, tag_parts_of_speech(words), strict=True):
                concept_masks[word] += tag.startswith("NN") / len(texts)
        masks_by_image.append(concept_masks)
    return masks_by_image


def build_reference_descriptions(
    network: Any, layer: str, captions_by_image: Mapping[ImageSource, Sequence[str]]
) -> list[str]:
    """Describe each unit by the one or two concepts most overrepresented under its exemplar masks."""
    probe = ProbeDataset.from_input([*captions_by_image]).with_geometry(network)
    exemplars = find_exemplars(
        capture_layers(probe, network, [layer], Deadline())[layer].activations, MILAN_EXEMPLAR_COUNT, None
    )
    masks_by_image = _build_concept_masks(captions_by_image, probe.geometry.visible_box)
    base_rates = Counter[str]()
    texts = []
    for concept_masks in masks_by_image:
        base_rates.update({name: np.mean(mask) / len(masks_by_image) for name, mask in concept_masks.items()})
    for image_indices, masks in zip(
        exemplars.example_indices, unpack_masks(exemplars.packed_masks), strict=True
    ):
        coverage: Any = Counter()
        for image_index, mask in zip(image_indices, masks, strict=True):
            coverage.update(
                {
                    name: (region * mask).sum() / max(masks.sum(), 1)
                    for name, region in masks_by_image[image_index].items()
                }
            )
        lifts = Counter(
            {
                name: fraction * np.log(fraction / base_rates[name])
                for name, fraction in coverage.items()
                if fraction
            }
        )
        best = lifts.most_common(2)
        texts.append(" and ".join(name for name, lift in best if lift >= best[0][1] / 2) or "nothing")
    return texts


def _evaluate_descriptions(name: str, rows: Sequence[Any], references: Sequence[str]) -> dict[str, float]:
    """How often a unit's description is nearer to its own reference than to another unit's."""
    encode = SentenceEncoder()
    cosines = (encode([row["text"] or "" for row in rows]) @ encode(references).T).round(5)
    win_rates = (np.sign(cosines.diagonal()[:, None] - cosines).sum(1) / (len(rows) - 1) + 1) / 2
    correlation = float(np.mean([row["correlation_held_out"] for row in rows]))
    return summarize_mean(name, win_rates.tolist()) | {f"{name}_correlation": correlation}


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    coco = load_panoptic_images() | load_captioned_images()
    source = open_network(SOURCE_NETWORK)
    references = build_reference_descriptions(source, LAST_STAGE_LAYER, coco)
    training_rows = [{"unit": unit, "text": text} for unit, text in enumerate(references) if unit % 5]
    settings: dict[str, Any] = {"network": source, "layer": LAST_STAGE_LAYER, "workers": workers}
    trained_describer = Describer(**settings, method="milan").fit([*coco], descriptions=training_rows)
    metrics = _evaluate_descriptions("within", trained_describer.rows[::5], references[::5])
    metrics |= _evaluate_descriptions(
        "within_phrases", Describer(**settings).fit([*coco]).rows[::5], references[::5]
    )
    targets = {"data_set": (source, LAST_STAGE_LAYER, load_imagenet_images())}
    targets |= {
        name: (open_network(model_id), layer, coco)
        for name, (model_id, layer) in TRANSFER_TARGETS.items()
        if not quick
    }
    for name, (network, layer, captions_by_image) in targets.items():
        settings |= {"network": network, "layer": layer}
        references = build_reference_descriptions(network, layer, captions_by_image)
        metrics |= _evaluate_descriptions(
            name,
            Describer(**settings, method="milan").fit([*captions_by_image], captioner=trained_describer).rows,
            references,
        )
        metrics |= _evaluate_descriptions(
            f"{name}_phrases", Describer(**settings).fit([*captions_by_image]).rows, references
        )
    notes = [
        "MILAN's own training images are unavailable. "
        "Here a rule describes units from COCO's masks and captions.",
        "It learns four fifths of ResNet-18's last stage on 280 COCO photos; within is the other fifth.",
        "architecture is ViT-B, task is self-supervised DINOv2, "
        "and data_set is ResNet-18 on ImageNet photos.",
        "A score is how often a description is nearer to its unit's reference than to another's. "
        "The paper's BERTScore is not comparable.",
        "phrases is the default method, which saw no reference.",
    ]
    return Report("milan", metrics | {"baseline": 0.5, "seconds": time.perf_counter() - start_time}, notes)
