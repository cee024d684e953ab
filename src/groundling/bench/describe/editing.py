"""Removing the units that read text from a network that learned to rely on printed labels (MILAN's edit)."""

import time
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import numpy as np
from PIL import Image

from groundling import Describer
from groundling.bench.baselines.small_networks import LAYER_NAMES, train_classifier
from groundling.bench.datasets.probe_corpora import load_panoptic_images
from groundling.core.metrics import summarize_mean
from groundling.data.images.sources import ImageSource
from groundling.reporting.report import Report
from groundling.units.editing import RANDOM_CONTROL_COUNT, UnitEditor
from groundling.worlds import shapes

SEEDS = (4, 5, 6)  # settings were chosen on the seeds below these
TRAIN_SIZE = 6_000
EPOCH_COUNT = 15
PROBE_SIZE = 300
EVALUATION_SIZE = 2_000
QUERIES = ("text", "word", "letter")  # as published


@cache
def load_backgrounds() -> list[Image.Image]:
    return [source.load_crop((128, 128)) for source in load_panoptic_images()]


def generate_images(count: int, seed: int, labels: str) -> list[ImageSource]:
    """Generate shapes with printed `labels`: "none", "half" (correct, on half) or "wrong" (on all)."""
    rng = np.random.default_rng(seed)
    sources = []
    for index, (image, shape, *_) in enumerate(shapes.scenes(count, seed, photos=load_backgrounds())):
        if labels == "wrong" or (labels == "half" and index % 2):
            offset = rng.integers(1, len(shapes.SHAPES))
            printed_shape = shape + offset if labels == "wrong" else shape
            image = shapes.add_text_label(image, shapes.SHAPES[printed_shape % len(shapes.SHAPES)], rng)
        sources.append(ImageSource(f"{shape}/{index}", image))
    return sources


def _evaluate_edit(
    suffix: str, editor: UnitEditor, clean: Sequence[ImageSource], adversarial: Sequence[ImageSource]
) -> dict[str, float]:
    clean_report = editor.evaluate(clean)
    adversarial_report = editor.evaluate(adversarial)
    error_rate = 1 - adversarial_report["before"]
    return {
        f"error_removed{suffix}": (adversarial_report["after"] - adversarial_report["before"]) / error_rate,
        f"error_removed{suffix}_random": (adversarial_report["after_random"] - adversarial_report["before"])
        / error_rate,
        f"clean_lost{suffix}": clean_report["before"] - clean_report["after"],
        f"units_removed{suffix}": len(editor.units),
    }


def run_trial(seed: int, workers: int | None) -> dict[str, float]:
    training = generate_images(TRAIN_SIZE, 100 + seed, "half")
    images = [source.load_crop((shapes.IMAGE_SIZE, shapes.IMAGE_SIZE)) for source in training]
    network = train_classifier(images, [int(source.label) for source in training], EPOCH_COUNT, seed)
    describer = Describer(network=network, layer=LAYER_NAMES, workers=workers).fit(
        generate_images(PROBE_SIZE, 99, "half")
    )
    candidates = describer.editor(describer.find(QUERIES))
    validation, challenge, clean, adversarial = (
        generate_images(EVALUATION_SIZE, 100 * split_index + seed, labels)
        for split_index, labels in enumerate(("none", "wrong") * 2, 2)
    )
    random_candidates = candidates.with_units(candidates.sample_random_units(RANDOM_CONTROL_COUNT))
    scores = _evaluate_edit("", candidates.choose(validation, challenge), clean, adversarial)
    scores |= _evaluate_edit("_clean_validation", candidates.choose(validation), clean, adversarial)
    control_scores = _evaluate_edit("", random_candidates.choose(validation, challenge), clean, adversarial)
    scores["error_removed_random_candidates"] = control_scores["error_removed"]
    accuracies = {
        "clean_accuracy": candidates.compute_ablation_accuracies(clean, [[]])[0],
        "adversarial_accuracy": candidates.compute_ablation_accuracies(adversarial, [[]])[0],
    }
    return (
        scores
        | {name: float(value) for name, value in accuracies.items()}
        | {"units_found": len(candidates.units)}
    )


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    trials = [run_trial(seed, workers) for seed in SEEDS[: 1 if quick else None]]
    metrics = summarize_mean("error_removed", [trial["error_removed"] for trial in trials])
    metrics |= {name: fmean(trial[name] for trial in trials) for name in trials[0]}
    metrics |= {
        "clean_lost_most": max(trial["clean_lost"] for trial in trials),
        "published_error_removed": 0.12,
    }
    notes = [
        "A four-layer network learns five shapes on photos, half of them with their name printed. "
        "Tests print wrong names.",
        "Candidates are the units of any layer whose descriptions match text, word or letter.",
        "Validation pictures, clean and with wrong names, choose among them. "
        "The paper uses clean ones only, as do the clean_validation figures.",
        "error_removed passes a challenge set, which is optional; error_removed_random_candidates is its "
        "control.",
        "random removes as many random units; random_candidates lets validation choose among random units.",
    ]
    return Report("editing", metrics | {"seconds": time.perf_counter() - start_time}, notes)
