"""The speed of the search for formulas, on ResNet-50's last stage and 200 COCO images."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from groundling import Explainer
from groundling.bench import process_timing
from groundling.bench.datasets.probe_corpora import LAST_STAGE_LAYER, RESNET_ID, get_panoptic_directories
from groundling.core.metrics import bootstrap_mean_interval
from groundling.explain.concept_sources import ConceptSources
from groundling.explain.formula_selection import ConceptFolds, FormulaSelector
from groundling.explain.thresholding import propose_thresholds
from groundling.reporting.report import Report
from groundling.runtime.progress import Deadline, track_progress
from groundling.units.exemplars import resize_bilinear
from groundling.units.formula_search import beam_search, optimal_search
from groundling.units.formulas import list_formula_cells
from groundling.units.network import open_network
from groundling.units.probe_dataset import ProbeDataset, capture_layers

FORMULA_LENGTH = 3
BEAM_WIDTH = 5


def run_reference_search(masks: Sequence[Any], unit_mask: Any, length: int, width: int) -> float:
    """The published beam search, on a Boolean mask for each concept. It returns the best IoU."""
    active_pixels = np.flatnonzero(unit_mask)

    def compute_iou(mask: Any) -> float:
        intersection = np.count_nonzero(mask[active_pixels])
        return int(intersection) / max(int(np.count_nonzero(mask) + len(active_pixels) - intersection), 1)

    def select_best(entries: Sequence[tuple[float, Any]]) -> list[tuple[float, Any]]:
        return sorted((entry for entry in entries if entry[0]), key=lambda entry: -entry[0])[:width]

    beam = select_best([(compute_iou(mask), mask) for mask in masks])
    for _ in range(length - 1):
        for _, formula in list(beam):
            for mask in masks:
                beam = select_best(
                    [
                        *beam,
                        *(
                            (compute_iou(candidate), candidate)
                            for candidate in (formula | mask, formula & mask, formula > mask)
                        ),
                    ]
                )
    return beam[0][0] if beam else 0.0


def _compare_searches(unit_count: int, reference_count: int, workers: int | None) -> dict[str, float]:
    network = open_network(RESNET_ID)
    image_directory, annotations = get_panoptic_directories()
    probe = ProbeDataset.from_input(image_directory).with_geometry(network)
    layer = capture_layers(probe, network, [LAST_STAGE_LAYER], Deadline())[LAST_STAGE_LAYER]
    concepts = ConceptSources(annotations, "utf-8", workers, None).get_concepts(layer)
    example_folds = np.zeros(len(layer.probe), int)
    folds = ConceptFolds(
        concepts, example_folds, layer.activations.map_shape, np.arange(len(example_folds)), 0
    )
    selector = FormulaSelector(folds)
    cells = folds.cell_index
    areas = folds.train_areas
    pixels = (concepts.region_starts[:-1, None, None] + concepts.region_maps).ravel()
    masks = [column[pixels] for column in concepts.matrix.toarray().T if column.any()]
    beam_seconds, optimal_seconds, reference_seconds, differences, gains = (list[float]() for _ in range(5))
    for unit in track_progress([*layer.activations.iterate_units(range(unit_count))], "Units"):
        for threshold in propose_thresholds(unit, folds.train_mask, None, True):
            active_cells, counts, _ = selector.find_active_cells(unit, threshold)
            hits = np.bincount(active_cells, counts[0], len(areas.cell_areas)).astype(np.int64)
            for _ in range(1 if beam_seconds else 2):  # the first call loads the kernels
                start = time.perf_counter()
                formula = beam_search(cells, areas, active_cells, hits, FORMULA_LENGTH, BEAM_WIDTH, False)[-1]
                beam_end = time.perf_counter()
                optimal_formula = optimal_search(cells, areas, hits, formula[formula >= 0], FORMULA_LENGTH)
            beam_seconds.append(beam_end - start)
            optimal_seconds.append(time.perf_counter() - start)
            cell_sets = (
                list_formula_cells(cells, terms) for terms in (formula[formula >= 0], optimal_formula)
            )
            beam_iou, best_iou = (
                hits[indices].sum() / ((areas.cell_areas - hits)[indices].sum() + hits.sum())
                for indices in cell_sets
            )
            gains.append(float(best_iou / beam_iou - 1))
            if len(reference_seconds) < reference_count:
                upsampled = resize_bilinear(unit.maps, *concepts.region_maps.shape[1:])
                mask = upsampled.ravel() > np.float32(threshold)
                start = time.perf_counter()
                reference_iou = run_reference_search(masks, mask, FORMULA_LENGTH, BEAM_WIDTH)
                differences.append(float(abs(reference_iou - beam_iou)))
                reference_seconds.append(time.perf_counter() - start)
    return {
        "speedup": fmean(reference_seconds) / fmean(beam_seconds),
        "search_unit_microseconds": 1e6 * fmean(beam_seconds),
        "plain_unit_seconds": fmean(reference_seconds),
        "largest_score_difference": max(differences),
        "optimal_unit_seconds": median(optimal_seconds),
        "optimal_slowest_unit_seconds": max(optimal_seconds),
        "beam_is_optimal": fmean(gain < 1e-12 for gain in gains),
        "optimal_gain": fmean(gains),
        "concepts": len(masks),
        "cells": len(areas.cell_areas),
    }


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    image_directory, annotations = get_panoptic_directories()
    metrics = _compare_searches(64 if quick else 512, 2 if quick else 8, workers)
    explainer = Explainer(network=RESNET_ID, layer=LAST_STAGE_LAYER, workers=workers).fit(
        image_directory, annotations
    )
    metrics |= explainer.summary(explainer.rows)
    interval = bootstrap_mean_interval([row["iou_held_out"] for row in explainer.rows])
    metrics |= dict(zip(("iou_held_out_low", "iou_held_out_high"), interval, strict=True))
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["explain", image_directory, "--concepts", annotations]
        arguments += ["--network", RESNET_ID, "--layer", LAST_STAGE_LAYER]
        arguments += [
            "-o",
            Path(directory, "units.csv"),
            "--force",
            *(("--workers", workers) if workers else ()),
        ]
        for key in ("layer_seconds", "layer_again_seconds"):
            metrics[key], _ = process_timing.measure_command(*arguments, cache=Path(directory, "cache"))
    notes = [
        "Both searches have length 3, beam 5 and the published threshold, "
        "and are timed without upsampling, on one core.",
        "layer_seconds is the whole command with no cached activations, "
        "once weights and kernels are on disk.",
    ]
    return Report("formulas", metrics | {"seconds": time.perf_counter() - start_time}, notes)
