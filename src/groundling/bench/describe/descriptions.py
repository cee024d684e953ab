"""Descriptions of ResNet-50's last stage, and names for its outputs."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp

from groundling import Describer
from groundling.bench.datasets.probe_corpora import LAST_STAGE_LAYER, OUTPUT_LAYER, RESNET_ID, load_all_images
from groundling.core.metrics import compute_wilson_interval, summarize_mean
from groundling.data.images.sources import FULL_IMAGE_BOX, ImageSource
from groundling.data.schema import Row
from groundling.describe.phrase_regression import (
    compute_phrase_statistics,
    compute_presence,
    standardize_columns,
)
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline
from groundling.text.sentence_encoder import SentenceEncoder
from groundling.units import probe_dataset
from groundling.units.image_text_encoder import DEFAULT_IMAGE_TEXT_MODEL, load_image_text_encoder
from groundling.units.network import Network, open_network

SEED_COUNT = 4
TEST_UNITS = slice(1, None, 2)  # settings were chosen on even units


def compute_clip_dissect_scores(cosines: Any, activations: Any, top: int = 100, scale: float = 10) -> Any:
    """Soft weighted pointwise mutual information, units x phrases (Oikarinen and Weng, 2023)."""
    probabilities = np.exp(log_softmax(scale * cosines, 1))
    membership = np.linspace(0.998, 0.97, top, endpoint=False)
    top_examples = np.argsort(-activations, 0, kind="stable")[:top].T
    log_likelihoods = np.stack(
        [
            np.log(1 + membership[:, None] * (probabilities[examples] - 1) + 1e-7).sum(0)
            for examples in top_examples
        ]
    )
    return log_likelihoods - logsumexp(log_likelihoods, 0) + np.log(len(log_likelihoods))


class CaptionSimulator:
    """A simulator that uses no image: a phrase's presence is its similarity to the image's captions."""

    def __init__(self, captions_by_image: Sequence[Sequence[str]]) -> None:
        self.encoder = SentenceEncoder()
        self.caption_embeddings = self.encoder(
            [caption for captions in captions_by_image for caption in captions]
        )
        self.image_offsets = np.cumsum([0, *map(len, captions_by_image)])[:-1]

    def compute_correlation(
        self, descriptions: Sequence[dict[str, float]], activations: Any, is_held_out: Any
    ) -> float:
        vocabulary = sorted({phrase for description in descriptions for phrase in description})
        phrase_indices = {phrase: index for index, phrase in enumerate(vocabulary)}
        cosines = np.maximum.reduceat(
            self.caption_embeddings @ self.encoder([*phrase_indices]).T, self.image_offsets
        )
        presence = compute_presence(cosines, compute_phrase_statistics(cosines))[is_held_out]
        simulated = np.stack(
            [
                presence[:, [*map(phrase_indices.__getitem__, description)]] @ [*description.values()]
                for description in descriptions
            ],
            1,
        )
        correlations = (standardize_columns(simulated) * standardize_columns(activations[is_held_out])).sum(0)
        return float(correlations[TEST_UNITS].mean())


def _compute_mean_activations(network: Network, images: Sequence[ImageSource], layer: str) -> Any:
    examples = probe_dataset.ProbeDataset.from_input(images).with_geometry(network)
    layers = probe_dataset.capture_layers(examples, network, [layer], Deadline())
    return layers[layer].activations.compute_spatial_means()


def _average_held_out_correlation(rows: Sequence[Row]) -> float:
    return fmean(row["correlation_held_out"] for row in rows[TEST_UNITS])


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    captions_by_image = load_all_images()
    network = open_network(RESNET_ID)
    images = [*captions_by_image]
    simulator = CaptionSimulator([*captions_by_image.values()])
    model = load_image_text_encoder(DEFAULT_IMAGE_TEXT_MODEL)
    activations = _compute_mean_activations(network, images, LAST_STAGE_LAYER)
    phrases = model.list_candidate_phrases(network.class_names)
    image_embeddings = model.encode_images([(image, FULL_IMAGE_BOX) for image in images])
    runs = []
    for seed in range(1 if quick else SEED_COUNT):
        jobs = [
            Describer(network=network, layer=LAST_STAGE_LAYER, length=length, seed=seed, workers=workers)
            for length in (5, 1)
        ]
        rows, single_phrase_rows = (job.fit(images).rows for job in jobs)
        groups = probe_dataset.ProbeDataset.from_input(images).get_group_ids()
        is_held_out, _ = probe_dataset.split_held_out(groups, jobs[0].held_out, seed)
        clip_dissect_indices = compute_clip_dissect_scores(
            image_embeddings[~is_held_out] @ model.encode_phrases(phrases).T, activations[~is_held_out]
        ).argmax(1)
        descriptions = [row["weights"] for row in rows]
        variants = {
            "correlation": descriptions,
            "correlation_single": [row["weights"] for row in single_phrase_rows],
            "correlation_clip_dissect": [{phrases[index]: 1.0} for index in clip_dissect_indices],
            "correlation_other_unit": descriptions[2:] + descriptions[:2],
        }
        scores = {
            name: simulator.compute_correlation(variant, activations, is_held_out)
            for name, variant in variants.items()
        }
        scores |= {
            "own_correlation": _average_held_out_correlation(rows),
            "own_correlation_single": _average_held_out_correlation(single_phrase_rows),
        }
        runs.append(scores | {"hold_on_held_out": fmean(row["holds"] for row in rows[TEST_UNITS])})
    metrics = summarize_mean(
        "correlation_ratio", [run["correlation"] / run["correlation_single"] for run in runs]
    )
    metrics |= {name: fmean(run[name] for run in runs) for name in runs[0]}

    labels = [label.split(",")[0] for label in network.class_names]
    class_describer = Describer(
        network=network, layer=OUTPUT_LAYER, phrases=labels, only_phrases=True, crops=2 if quick else None
    )
    is_correct = [
        (row["name"] or "").lower() == label.lower()
        for row, label in zip(class_describer.fit(images).rows, labels, strict=True)
    ]
    low, high = compute_wilson_interval(sum(is_correct[TEST_UNITS]), len(is_correct[TEST_UNITS]))
    metrics |= {
        "naming_top1": fmean(is_correct[TEST_UNITS]),
        "naming_top1_low": low,
        "naming_top1_high": high,
    }
    cosines = image_embeddings @ model.encode_phrases(labels).T
    outputs = _compute_mean_activations(network, images, OUTPUT_LAYER)
    trials = [
        compute_clip_dissect_scores(cosines, outputs, top, scale).argmax(1)
        for top in (100, 30, 300)
        for scale in (10, 30, 100)
    ]
    hits = [np.array(labels)[names] == labels for names in trials]
    metrics["naming_clip_dissect"] = float(hits[0][TEST_UNITS].mean())
    metrics["naming_clip_dissect_tuned"] = float(
        max(hits, key=lambda trial_hits: trial_hits[::2].mean())[TEST_UNITS].mean()
    )
    metrics |= {"baseline_naming": 1 / len(labels)}
    notes = [
        f"{len(images)} photos, a quarter held out. Odd units are scored; settings were chosen on even ones.",
        "The independent simulator compares phrases with people's labels and captions by MiniLM, "
        "and sees no photo.",
        "own_correlation is the Describer's own score, by its image-text model.",
        "Naming chooses among the 1,000 class names alone (only_phrases=True, not the default). "
        "CLIP-Dissect's score uses the same model and the whole photos.",
    ]
    return Report("descriptions", metrics | {"seconds": time.perf_counter() - start_time}, notes)
