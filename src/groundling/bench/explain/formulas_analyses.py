"""The analyses of Mu and Andreas (2020) in vision and entailment, and what raises held-out IoU."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from groundling import Explainer
from groundling.bench.baselines.small_networks import EntailmentModel, train_network, use_seed
from groundling.bench.datasets.probe_corpora import (
    ENTAILMENT_CLASSES,
    LAST_STAGE_LAYER,
    RESNET_ID,
    get_panoptic_directories,
    load_all_images,
    load_imagenet_by_class,
    load_snli,
)
from groundling.data.images.sources import ImageSource, list_image_sources
from groundling.reporting.report import Report
from groundling.units.network import open_network

TRAIN_PAIR_COUNT = 6_000
EPOCH_COUNT = 6
FORMULA_LENGTHS = (1, 3, 10)
PUBLISHED_RESULTS = {"vision_accuracy_correlation": 0.31, "entailment_accuracy_correlation": -0.6}


def _prefix_metrics(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}_{key}": value for key, value in metrics.items() if key != "units"}


def _summarize_explainer(prefix: str, explainer: Explainer) -> dict[str, float]:
    return _prefix_metrics(prefix, explainer.summary(explainer.rows))


def _run_vision_analyses(quick: bool, workers: int | None) -> dict[str, float]:
    image_directory, mask_directory = get_panoptic_directories()
    network = open_network(RESNET_ID)
    settings: dict[str, Any] = {"network": network, "layer": LAST_STAGE_LAYER, "workers": workers}
    variants: dict[str, dict[str, Any]] = {
        f"compexp_length{length}": {"method": "compexp", "length": length} for length in FORMULA_LENGTHS
    }
    variants |= {
        "optimal_length3": {"method": "optimal", "length": 3, "quantile": 0.995},
        "chosen_length": {"quantile": 0.995},
        "quantile95_length3": {"quantile": 0.95, "length": 3},
        "default": {},
    }
    metrics: dict[str, float] = {}
    for name, variant in variants.items():
        explainer = Explainer(**settings, **variant).fit(image_directory, mask_directory)
        metrics |= _summarize_explainer(name, explainer)
    metrics |= _prefix_metrics("vision", explainer.analyse(image_directory, mask_directory).metrics)
    metrics |= _summarize_explainer(
        "half_the_photos", Explainer(**settings).fit(list_image_sources(image_directory)[::2], mask_directory)
    )
    if not quick:
        # Drop the subdirectory names, which would be concepts too.
        unlabeled = [ImageSource(image.name.rpartition("/")[2], image.source) for image in load_all_images()]
        metrics |= _summarize_explainer("no_masks", Explainer(**settings).fit(unlabeled[380:580]))
        explainer = Explainer(**settings).fit(unlabeled)
        metrics |= _summarize_explainer("no_masks_all_photos", explainer)
        labeled_metrics = explainer.analyse(load_imagenet_by_class()).metrics
        metrics |= _prefix_metrics(
            "vision", {key: value for key, value in labeled_metrics.items() if "correlation" in key}
        )
    return metrics


def _run_entailment_analyses(workers: int | None) -> dict[str, float]:
    rows = load_snli()
    training, probe = rows[:TRAIN_PAIR_COUNT], rows[TRAIN_PAIR_COUNT:]
    text_columns = [[row[name] for row in training] for name in ("premise", "hypothesis")]
    words, counts = np.unique(" ".join(text_columns[0] + text_columns[1]).lower().split(), return_counts=True)
    with use_seed(0):
        model = EntailmentModel(words[counts > 3].tolist())
        classes = torch.tensor([ENTAILMENT_CLASSES.index(row["label"]) for row in training])
        data = (*model.tokenize(*text_columns), classes)
        train_network(
            model,
            lambda premises, hypotheses, labels: functional.cross_entropy(
                model(premises, hypotheses), labels
            ),
            data,
            EPOCH_COUNT,
            3e-3,
        )
    settings: dict[str, Any] = {"network": (model, model.tokenize), "layer": "hidden", "workers": workers}
    metrics: dict[str, float] = {}
    for length in FORMULA_LENGTHS:
        metrics |= _summarize_explainer(
            f"entailment_length{length}", Explainer(**settings, method="compexp", length=length).fit(probe)
        )
    explainer = Explainer(**settings).fit(probe)
    metrics |= _summarize_explainer("entailment", explainer)
    metrics |= _prefix_metrics("entailment", explainer.analyse(probe).metrics)
    return metrics | {
        "entailment_accuracy": float(explainer.editor([]).compute_ablation_accuracies(probe, [[]])[0])
    }


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    metrics = (
        _run_vision_analyses(quick, workers)
        | _run_entailment_analyses(workers)
        | _prefix_metrics("published", PUBLISHED_RESULTS)
    )
    notes = [
        "Vision: ResNet-50's last stage on 200 COCO photos; "
        "accuracy is on 380 ImageNet photos that it may have been trained on.",
        f"Entailment: a narrow copy of the paper's model learns {TRAIN_PAIR_COUNT:,} SNLI development pairs, "
        "and the rest probe it.",
        "The published correlations are unverified, and come from other networks and far larger probes.",
    ]
    return Report("formulas-analyses", metrics | {"seconds": time.perf_counter() - start_time}, notes)
