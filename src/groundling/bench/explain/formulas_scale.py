"""Time and memory of the whole command on large generated probes."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy import sparse

import groundling
from groundling.bench import process_timing
from groundling.reporting.report import Report
from groundling.runtime.progress import track_progress

IMAGE_COUNT = 20_000
CONCEPT_COUNT = 1_000
UNIT_COUNT = 2_048
SEGMENTS_PER_IMAGE = 8
TOKEN_COUNT = 1_000_000
VOCABULARY_SIZE = 30_000
FEATURE_COUNT = 16_384


def build_wide_network() -> Any:
    """Build a cheap network with the output shape of ResNet-50's last stage, to time Groundling alone."""
    import torch

    torch.manual_seed(0)
    layers = (
        torch.nn.AvgPool2d(32),
        torch.nn.Conv2d(3, 16, 1),
        torch.nn.Tanh(),
        torch.nn.Conv2d(16, UNIT_COUNT, 1),
    )
    return torch.nn.Sequential(*layers, torch.nn.ReLU())


def _compute_zipf_probabilities(count: int) -> Any:
    weights = 1 / np.arange(1, count + 1)
    return weights / weights.sum()


def _write_image_probe(directory: Path, count: int) -> list[object]:
    rng = np.random.default_rng(0)
    palette = rng.integers(256, size=(CONCEPT_COUNT + 1, 3))
    probabilities = _compute_zipf_probabilities(CONCEPT_COUNT)
    grid = np.indices((56, 56))[..., None]
    for name in ("photos", "masks"):
        (directory / name).mkdir()
    for index in track_progress(range(count), "Making photos"):
        segment_ids = np.square(grid - rng.integers(56, size=(2, 1, 1, SEGMENTS_PER_IMAGE))).sum(0).argmin(-1)
        labels = 1 + rng.choice(CONCEPT_COUNT, SEGMENTS_PER_IMAGE, p=probabilities)[segment_ids]
        pixels = (palette[labels] + rng.integers(-30, 30, (56, 56, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((224, 224)).save(directory / f"photos/{index}.jpg")
        Image.fromarray(labels.astype(np.uint16)).save(directory / f"masks/{index}.png")
    return [
        directory / "photos",
        "--concepts",
        directory / "masks",
        "--network",
        f"{__name__}:build_wide_network",
        "--layer",
        "4",
    ]


def _write_token_probe(directory: Path, count: int, feature_count: int) -> list[object]:
    """Write a probe in which feature i is active on 80% of the uses of word i, and on 200 other tokens."""
    rng = np.random.default_rng(0)
    words = rng.choice(VOCABULARY_SIZE, count, p=_compute_zipf_probabilities(VOCABULARY_SIZE))
    spellings = np.array(
        ["".join(chr(97 + int(digit)) for digit in str(word)) for word in range(VOCABULARY_SIZE)]
    )
    pq.write_table(
        pa.table({"document": np.arange(count) // 128, "token": spellings[words]}),
        directory / "tokens.parquet",
    )
    planted_rows = np.flatnonzero((words < feature_count // 4) & (rng.random(count) < 0.8))
    rows = np.r_[planted_rows, rng.integers(count, size=count // 5_000 * feature_count)]
    columns = np.r_[words[planted_rows], np.arange(len(rows) - len(planted_rows)) % feature_count]
    values = rng.exponential(size=len(rows)).astype(np.float32)
    values[: len(planted_rows)] += 2
    sparse.save_npz(
        directory / "features.npz", sparse.csr_array((values, (rows, columns)), (count, feature_count))
    )
    return [directory / "tokens.parquet", "--activations", directory / "features.npz"]


def run(quick: bool, workers: int | None) -> Report:
    metrics: dict[str, float] = {}
    divisor = 10 if quick else 1
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        feature_count = FEATURE_COUNT // divisor
        output = ["-o", directory / "units.jsonl", "--force", *(("--workers", workers) if workers else ())]
        arguments_by_probe = {
            "photos": _write_image_probe(directory, IMAGE_COUNT // divisor),
            "tokens": _write_token_probe(directory, TOKEN_COUNT // divisor, feature_count),
        }
        for name, arguments in arguments_by_probe.items():
            cost = process_timing.measure_command("explain", *arguments, *output, cache=directory / "cache")
            metrics |= dict(zip((f"{name}_seconds", f"{name}_gigabytes"), cost, strict=True))
        is_explained = np.array(
            [row["formula"] is not None for row in groundling.read(directory / "units.jsonl")]
        )
    planted, noise = np.split(is_explained, [feature_count // 4])
    metrics |= {
        "planted_features_explained": float(planted.mean()),
        "noise_features_explained": float(noise.mean()),
    }
    notes = [
        f"photos: {IMAGE_COUNT // divisor:,} with label maps of {CONCEPT_COUNT:,} concepts, "
        f"and {UNIT_COUNT:,} units on 7 x 7 from a tiny network.",
        f"tokens: {TOKEN_COUNT // divisor:,}, with {feature_count:,} sparse features, "
        "of which a quarter follow a word.",
    ]
    return Report("formulas-scale", metrics, notes)
