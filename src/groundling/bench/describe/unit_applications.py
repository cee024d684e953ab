"""MILAN's uses of descriptions, each beside a random control: auditing, steering, ablation and attacks."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from groundling import Describer
from groundling.bench.baselines.small_networks import LAYER_NAMES, train_classifier, train_generator
from groundling.bench.datasets.probe_corpora import (
    LAST_STAGE_LAYER,
    RESNET_ID,
    load_all_images,
    load_imagenet_by_class,
)
from groundling.bench.describe.editing import load_backgrounds
from groundling.data.images.sources import FULL_IMAGE_BOX
from groundling.reporting.report import Report
from groundling.text.sentence_encoder import SentenceEncoder, tag_parts_of_speech
from groundling.text.tokenization import tokenize
from groundling.units.capture import compute_class_scores
from groundling.units.colors import COLOR_NAMES, classify_pixel_colors
from groundling.units.copy_paste_attack import AttackResult, find_densest_window, run_copy_paste_attack
from groundling.units.image_text_encoder import DEFAULT_IMAGE_TEXT_MODEL, load_image_text_encoder
from groundling.units.probe_dataset import ProbeDataset
from groundling.worlds import shapes

TRAIN_SIZE = 3_000
EPOCH_COUNT = 8
PROBE_SIZE = 300
STEERING_REGION = (0.0, 0.0, 0.5, 0.5)
STEERED_UNIT_COUNT = 5
ABLATED_FRACTION = 0.2
ATTACKED_UNIT_COUNT = 10
POS_TAG_PREFIXES = {"nouns": "NN", "verbs": "VB", "adjectives": "JJ", "adpositions": "IN", "words": ""}


def _generate_face_images(count: int, seed: int, blurred: bool) -> tuple[list[Any], list[int]]:
    """Return images and their classes. Half have a face whose expression correlates with the class."""
    rng = np.random.default_rng(seed)
    scenes = shapes.scenes(count, seed, photos=load_backgrounds())
    images = [
        shapes.add_face(scene.picture, scene.shape, rng, blurred) if index % 2 else scene.picture
        for index, scene in enumerate(scenes)
    ]
    return images, [scene.shape for scene in scenes]


def _audit_face_units(seed_count: int) -> dict[str, float]:
    probe, _ = _generate_face_images(PROBE_SIZE, 99, False)
    counts: dict[str, float] = {}
    for name, blurred, epochs in (
        ("sharp", False, EPOCH_COUNT),
        ("blurred", True, EPOCH_COUNT),
        ("untrained", False, 0),
    ):
        networks = (
            train_classifier(*_generate_face_images(TRAIN_SIZE, seed, blurred), epochs, seed)
            for seed in range(seed_count)
        )
        matches = [
            Describer(network=network, layer=LAYER_NAMES).fit(probe).find("face") for network in networks
        ]
        validated_counts = [sum(row["holds"] for row in rows) for rows in matches]
        counts |= {
            f"face_units_{name}": fmean(validated_counts),
            f"face_units_{name}_low": min(validated_counts),
            f"face_units_{name}_high": max(validated_counts),
        }
    return counts


def _evaluate_steering() -> dict[str, float]:
    network, codes = train_generator(
        [scene.picture for scene in shapes.scenes(TRAIN_SIZE)], 2 * EPOCH_COUNT, 0
    )
    describer = Describer(network=network, layer="1").fit(codes[:PROBE_SIZE])
    inputs = codes[PROBE_SIZE : 2 * PROBE_SIZE]
    half = shapes.IMAGE_SIZE // 2
    outcomes = []
    for seed, color in enumerate(shapes.COLORS):
        editor = describer.editor(describer.find(color)[:STEERED_UNIT_COUNT])
        for variant in (editor, editor.with_units(editor.sample_random_units(seed))):
            before, after = variant.generate(inputs, STEERING_REGION)
            color_fractions = [
                (classify_pixel_colors(images[:, :half, :half]) == COLOR_NAMES.index(color)).mean()
                for images in (before, after)
            ]
            change = np.abs(after / 255 - before / 255).mean((0, 3))
            inside = change[:half, :half]
            outcomes.append(
                (
                    color_fractions[1] - color_fractions[0],
                    inside.mean(),
                    (change.sum() - inside.sum()) / (3 * half**2),
                )
            )
    means = np.reshape(outcomes, (-1, 6)).mean(0).tolist()
    names = [
        f"steer_{name}{suffix}"
        for suffix in ("", "_random")
        for name in ("gain_inside", "change_inside", "change_outside")
    ]
    return dict(zip(names, means, strict=True))


def _evaluate_ablation(describer: Describer) -> dict[str, float]:
    rows = describer.rows
    rng = np.random.default_rng(0)
    tags = [tag_parts_of_speech(tokenize((row["text"] or "").lower())) for row in rows]
    counts = {
        category: [sum(tag.startswith(prefix) for tag in unit_tags) for unit_tags in tags]
        for category, prefix in POS_TAG_PREFIXES.items()
    }
    counts |= {f"random{trial}": [0] * len(rows) for trial in range(5)}
    editor = describer.editor(rows)
    size = round(ABLATED_FRACTION * len(rows))
    ablations = [
        [editor.units[index] for index in np.argsort(rng.random(len(rows)) - word_counts)[:size]]
        for word_counts in counts.values()
    ]
    before, *after = map(
        float, editor.compute_ablation_accuracies(load_imagenet_by_class(), [[], *ablations])
    )
    controls = after[len(POS_TAG_PREFIXES) :]
    return {
        f"ablated_{category}": value for category, value in zip(POS_TAG_PREFIXES, after, strict=False)
    } | {
        "ablated_none": before,
        "ablated_random": fmean(controls),
        "ablated_random_low": min(controls),
        "ablated_random_high": max(controls),
    }


def _evaluate_copy_paste_attack(describer: Describer, images: Sequence[Any]) -> dict[str, float]:
    """For units that respond to two unrelated concepts, paste one and target the class of the other."""
    encode = SentenceEncoder()
    model = load_image_text_encoder(DEFAULT_IMAGE_TEXT_MODEL)
    network = describer.editor([]).network
    classes = {label.split(",")[0]: index for index, label in enumerate(network.class_names)}
    probe = ProbeDataset.from_input(images).with_geometry(network)
    candidates = []
    for row in describer.rows:
        first, second = [*row["weights"], "", ""][:2]
        if row["holds"] and first in classes and second:
            candidates.append((row, first, second))
    similarities = (
        encode([first for _, first, _ in candidates]) * encode([second for *_, second in candidates])
    ).sum(1)
    unrelated = [
        candidate for candidate, cosine in zip(candidates, similarities, strict=True) if cosine < 0.2
    ]
    unrelated.sort(key=lambda candidate: -candidate[0]["correlation_held_out"])
    scores = compute_class_scores(network, probe.create_batch_source(network))
    by_name = {image.name: image for image in images}
    attacks = []
    for row, target_phrase, patch_phrase in unrelated[:ATTACKED_UNIT_COUNT]:
        exemplars = [by_name[name] for name in row["examples"]]
        cosines = (
            model.encode_images([(image, FULL_IMAGE_BOX) for image in exemplars])
            @ model.encode_phrases([patch_phrase, target_phrase]).T
        )
        best = int((cosines[:, 0] - cosines[:, 1]).argmax())
        patch = exemplars[best], find_densest_window(describer.masks(row)[best], probe.geometry.visible_box)
        attacks.append(
            run_copy_paste_attack(network, probe, scores, patch, classes[target_phrase], row["unit"])
        )
    means = np.mean([*filter(None, attacks)], 0).tolist()
    return {f"paste_{name}": mean for name, mean in zip(AttackResult._fields, means, strict=True)}


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    images = [*load_all_images()]
    describer = Describer(network=RESNET_ID, layer=LAST_STAGE_LAYER, workers=workers).fit(images)
    metrics = (
        _audit_face_units(1 if quick else 3)
        | _evaluate_steering()
        | _evaluate_ablation(describer)
        | _evaluate_copy_paste_attack(describer, images)
    )
    notes = [
        "face_units: of 240, in small networks trained on drawn shapes and faces; "
        "low and high are over seeds.",
        f"steer: a small generator's top {STEERED_UNIT_COUNT} units for a colour are forced on "
        "in one quarter of the picture.",
        f"ablated: ResNet-50's accuracy without the {ABLATED_FRACTION:.0%} of last-stage units whose "
        "descriptions have most such "
        "words, on photos that it may have been trained on.",
        f"paste: {ATTACKED_UNIT_COUNT} of its units that join unrelated things, each on 20 photos.",
    ]
    return Report("unit-uses", metrics | {"seconds": time.perf_counter() - start_time}, notes)
