"""Label patches of COCO images with a linear probe on DINOv2, with and without LaMPP's priors."""

import json
import time
from collections import Counter
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from groundling import Rescorer, ask_lookalikes, ask_prior
from groundling.bench.datasets.probe_corpora import get_panoptic_directories, normalize_category_name
from groundling.data.prior_table import ProbabilityTable, build_prior_rows, build_probability_table
from groundling.nn.pretrained import compute_cached_vectors, guard_model_loading, hash_weights
from groundling.nn.seeding import use_seed
from groundling.reporting.report import Report
from groundling.worlds.reference_game import train_network

NETWORK_ID = "facebook/dinov2-small"
GRID_SIZE = 20
PATCH_SIZE = 14
MAX_RARE_LABEL_IMAGES = 3
SCENES = [
    *("kitchen", "bathroom", "bedroom", "living room", "office", "restaurant", "street", "airport"),
    *("train station", "beach", "ski slope", "stadium", "park", "farm", "zoo", "harbor"),
]


class PatchDataset(NamedTuple):
    features: Any  # images x patches x features
    labels: Any  # images x patches; -1 if unlabelled

    def select_images(self, indices: Any) -> PatchDataset:
        return PatchDataset(self.features[indices], self.labels[indices])


def load_patch_datasets() -> tuple[list[str], list[PatchDataset]]:
    image_directory, annotation_directory = get_panoptic_directories()
    splits = []
    names = list[str]()
    with guard_model_loading(NETWORK_ID, "vision") as transformers:
        network = transformers.AutoModel.from_pretrained(NETWORK_ID).eval()
    key_prefix = hash_weights(network).encode()
    for split in ("train2017", "val2017"):
        content = json.loads((annotation_directory / f"panoptic_{split}.json").read_bytes())
        name_by_category = {
            category["id"]: normalize_category_name(category["name"]) for category in content["categories"]
        }
        names = sorted({*name_by_category.values()})
        paths = []
        labels = []
        for annotation in content["annotations"]:
            paths.append((image_directory / split / annotation["file_name"]).with_suffix(".jpg"))
            with Image.open(annotation_directory / f"panoptic_{split}" / annotation["file_name"]) as mask:
                rgb = np.asarray(mask.resize((GRID_SIZE, GRID_SIZE), Image.Resampling.NEAREST))
            segment_ids = rgb @ [1, 256, 65536]
            label_by_segment = {
                segment["id"]: names.index(name_by_category[segment["category_id"]])
                for segment in annotation["segments_info"]
            }
            labels.append([label_by_segment.get(segment, -1) for segment in segment_ids.ravel().tolist()])

        @torch.inference_mode()
        def encode_images(indices: list[int], paths: Any = paths) -> Any:
            pixels = (
                np.array(
                    [
                        Image.open(paths[index]).convert("RGB").resize((GRID_SIZE * PATCH_SIZE,) * 2)
                        for index in indices
                    ]
                )
                / 255
            )
            pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            return (
                network(torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2))[0][:, 1:]
                .flatten(1)
                .numpy()
            )

        features = compute_cached_vectors(
            [key_prefix + path.read_bytes() for path in paths], encode_images, 4, "Photos"
        )
        splits.append(
            PatchDataset(np.array([*features]).reshape(len(paths), GRID_SIZE**2, -1), np.array(labels))
        )
    return names, splits


def _compute_probe_logits(train_set: PatchDataset, test_set: PatchDataset, label_count: int) -> Any:
    features, labels = (torch.from_numpy(array[train_set.labels >= 0]) for array in train_set)

    def compute_loss() -> torch.Tensor:
        batch = torch.randint(len(labels), (512,))
        return torch.nn.functional.cross_entropy(
            probe(torch.dropout(features[batch], 0.3, True)), labels[batch]
        )

    with use_seed(0):
        probe = torch.nn.Linear(features.shape[1], label_count)
        train_network(probe, compute_loss, 300, "A probe")
    return probe(torch.from_numpy(test_set.features)).detach().numpy()


def _build_patch_table(logits: Any, names: list[str], labels: Any = None) -> Any:
    """Build a table with a row for each patch, and a group for each image."""
    columns = dict(
        zip(
            (f"p_{name}" for name in names),
            np.ascontiguousarray(logits.reshape(-1, len(names)).T),
            strict=True,
        )
    )
    columns["group"] = np.repeat(np.arange(len(logits)), logits.shape[1])
    return pa.table(
        columns | ({} if labels is None else {"label": pa.array(np.array([*names, None])[labels.ravel()])})
    )


def _predict_labels(rescorer: Rescorer, logits: Any, names: list[str]) -> Any:
    label_ids = {name: index for index, name in enumerate(names)}
    [source] = rescorer.rescored(_build_patch_table(logits, names)).sources
    return np.array([label_ids[name] for name in source.get_columns(["label"])["label"]]).reshape(
        logits.shape[:2]
    )


def _infer_scene(labels: Any, table: ProbabilityTable) -> int:
    return int(np.log(table[:, np.unique(labels[labels >= 0])]).sum(1).argmax())


def _predict_by_chaining(logits: Any, table: ProbabilityTable) -> Any:
    """Infer each image's scene, and choose the more probable of each patch's top two labels in it."""
    top_labels = np.argsort(-logits, 2)[..., :2]
    return np.array(
        [
            np.take_along_axis(
                top_two, table[_infer_scene(top_two[:, 0], table)][top_two].argmax(1)[:, None], 1
            )[:, 0]
            for top_two in top_labels
        ]
    )


def _count_overlaps(predicted: Any, expected: Any, label_count: int) -> Any:
    """Return the intersection, union and ground-truth patch counts, as (3, images, labels)."""
    intersections, predicted_counts, expected_counts = (
        np.array(
            [
                np.bincount(row[row_mask], minlength=label_count)
                for row, row_mask in zip(labels, mask, strict=True)
            ]
        )
        for labels, mask in (
            (expected, (predicted == expected) & (expected >= 0)),
            (predicted, expected >= 0),
            (expected, expected >= 0),
        )
    )
    return np.array([intersections, predicted_counts + expected_counts - intersections, expected_counts])


def _compute_miou(overlap_counts: Any, label_mask: Any = True) -> float:
    intersections, unions, expected_counts = overlap_counts.sum(1)
    return float((intersections / unions.clip(1))[(expected_counts > 0) & label_mask].mean())


def _drop_common_label_pairs(train_set: PatchDataset) -> PatchDataset:
    """Shift the distribution: drop the images that contain one of the three most frequent label pairs."""
    label_sets = [{*row} - {-1} for row in train_set.labels.tolist()]
    pairs = [
        {*pair}
        for pair, _ in Counter(
            label_pair for labels in label_sets for label_pair in combinations(sorted(labels), 2)
        ).most_common(3)
    ]
    return train_set.select_images([not any(pair <= labels for pair in pairs) for labels in label_sets])


def _run_experiment(
    train_set: PatchDataset,
    test_set: PatchDataset,
    names: list[str],
    table: ProbabilityTable,
    lookalikes: Any,
) -> dict[str, Any]:
    logits = _compute_probe_logits(train_set, test_set, len(names))
    held_out_logits = np.zeros((*train_set.labels.shape, len(names)), "f")
    for is_test in (np.arange(len(held_out_logits)) % 3 == fold for fold in range(3)):
        held_out_logits[is_test] = _compute_probe_logits(
            train_set.select_images(~is_test), train_set.select_images(is_test), len(names)
        )
    counts = np.ones_like(table)
    for labels in train_set.labels:
        counts[_infer_scene(labels, table), np.unique(labels[labels >= 0])] += 1
    prior = build_prior_rows(SCENES, names, table)
    train_table = _build_patch_table(held_out_logits, names, train_set.labels)
    settings: dict[str, dict[str, Any]] = {
        "": {"prior": prior},
        "_with_lookalikes": {"prior": prior, "lookalikes": lookalikes},
        "_published_weights": {"prior": prior, "lookalikes": lookalikes, "method": "lampp"},
        "_uniform": {"prior": build_prior_rows(SCENES, names, np.ones_like(table))},
        "_counts": {"prior": build_prior_rows(SCENES, names, counts)},
    }
    predictions = {
        key: _predict_labels(Rescorer(scores="p_*", logits=True, **arguments).fit(train_table), logits, names)
        for key, arguments in settings.items()
    }
    predictions |= {"_no_prior": logits.argmax(2), "_chaining": _predict_by_chaining(logits, table)}
    return {
        key: _count_overlaps(predicted, test_set.labels, len(names)) for key, predicted in predictions.items()
    }


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    names, splits = load_patch_datasets()
    table = build_probability_table(ask_prior(SCENES, names), SCENES, names)
    lookalikes = ask_lookalikes(names)
    metrics = dict[str, Any]()
    rng = np.random.default_rng(0)
    for shift, filter_images in {
        "": lambda train_set: train_set,
        "_shifted": _drop_common_label_pairs,
    }.items():
        split_pairs = [
            (filter_images(train_set), test_set) for train_set, test_set in (splits, splits[::-1])
        ][: 1 if quick else 2]
        results = [
            _run_experiment(train_set, test_set, names, table, lookalikes)
            for train_set, test_set in split_pairs
        ]
        rare_masks = [
            np.isin(
                _count_overlaps(train_set.labels, train_set.labels, len(names))[2].astype(bool).sum(0),
                range(1, MAX_RARE_LABEL_IMAGES + 1),
            )
            for train_set, _ in split_pairs
        ]
        metrics[f"miou{shift}_no_prior"] = np.mean([_compute_miou(result["_no_prior"]) for result in results])
        for key in results[0].keys() - {"_no_prior"}:
            metrics[f"miou_gain{shift}{key}"] = np.mean(
                [_compute_miou(result[key]) - _compute_miou(result["_no_prior"]) for result in results]
            )
        metrics[f"rare_miou_gain{shift}"] = np.mean(
            [
                _compute_miou(result[""], is_rare) - _compute_miou(result["_no_prior"], is_rare)
                for result, is_rare in zip(results, rare_masks, strict=True)
            ]
        )
        gains = [
            np.mean(
                [
                    _compute_miou(result[""][:, indices]) - _compute_miou(result["_no_prior"][:, indices])
                    for result in results
                ]
            )
            for indices in rng.integers(len(splits[0].labels), size=(500, len(splits[0].labels)))
        ]
        metrics[f"miou_gain{shift}_low"], metrics[f"miou_gain{shift}_high"] = np.quantile(
            gains, [0.025, 0.975]
        )
    metrics |= {"published_miou_gain": 0.005, "seconds": time.perf_counter() - start_time}
    notes = [
        "Each split of 100 photos trains a probe that is tested on the other, at the centres of 400 "
        "patches a photo.",
        "Weights are fitted on held-out training photos. The paper has RedNet on SUN RGB-D.",
        "miou_gain uses the defaults. with_lookalikes adds ask_lookalikes' table, and published_weights is "
        "method='lampp' with both tables.",
    ]
    return Report("segmentation", {key: float(metrics[key]) for key in sorted(metrics)}, notes)
