"""Examples with their target classes and a network's scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.units.batch_sources import BatchSource
from groundling.units.capture import compute_class_scores
from groundling.units.network import Network, find_first_tensor
from groundling.units.probe_dataset import ProbeDataset

MAX_CACHED_BYTES = 1 << 28  # of input batches, so that a small dataset is preprocessed once


@dataclass
class LabeledDataset:
    batch_source: BatchSource
    targets: Tensor  # -1 for an unlabeled example
    scores: Tensor
    has_labels: bool
    notes: list[str]
    _cached_batches: list[Any] = field(default_factory=list)

    @property
    def predictions(self) -> Tensor:
        return self.scores.argmax(1)

    @cached_property
    def batch_indices(self) -> list[Sequence[int]]:
        return self.batch_source.split_indices()

    def iter_batches(self) -> Iterator[tuple[list[int], Any]]:
        for index, indices in enumerate(self.batch_indices):
            batch = (
                self._cached_batches[index]
                if index < len(self._cached_batches)
                else self.batch_source.load_batch(indices)
            )
            tensor = find_first_tensor(batch)
            if (
                index == len(self._cached_batches)
                and tensor is not None
                and index * tensor.nbytes < MAX_CACHED_BYTES
            ):
                self._cached_batches.append(batch)
            yield list(indices), batch


def _normalize_label(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _list_label_mappings(
    labels: Sequence[str], class_names: Sequence[str], class_count: int
) -> list[dict[str, int]]:
    """List the plausible mappings from `labels` to class indices: by name, sorted order or number."""
    index_by_name = {
        _normalize_label(synonym): index
        for index, name in reversed([*enumerate(class_names)])
        for synonym in name.split(",")
    }
    index_by_name |= {_normalize_label(name): index for index, name in enumerate(class_names)}
    if all(_normalize_label(label) in index_by_name for label in labels):
        return [{label: index_by_name[_normalize_label(label)] for label in labels}]
    mappings = []
    if len(labels) == class_count:  # sorted order, as in torchvision's ImageFolder
        mappings.append({label: index for index, label in enumerate(labels)})
    if all(label.isdecimal() and int(label) < class_count for label in labels):
        mappings.append({label: int(label) for label in labels})
    return mappings


def build_labeled_dataset(network: Network, probe: ProbeDataset, strict: bool = True) -> LabeledDataset:
    """Score `probe`, and map its labels to classes in the way that best agrees with the predictions.

    Without labels, the predictions are the targets. Labels that match no class raise `InputError` if
    `strict`, and are otherwise ignored.
    """
    batch_source = probe.create_batch_source(network)
    labels = probe.get_labels() or []
    scores = compute_class_scores(network, batch_source)
    distinct_labels = sorted(set(labels) - {""})
    predicted = scores.argmax(1)
    mappings = (
        _list_label_mappings(distinct_labels, network.class_names, scores.shape[1]) if distinct_labels else []
    )
    if distinct_labels and not mappings and strict:
        raise InputError(
            f"the labels {truncate_repr(distinct_labels)} are not among the network's "
            f"{scores.shape[1]:,} classes; use its class names or numbers"
        )
    if not mappings:
        note = "These examples have no labels, so accuracy is agreement with the unedited network."
        return LabeledDataset(batch_source, predicted, scores, False, [note])
    candidates = (torch.tensor([mapping.get(label, -1) for label in labels]) for mapping in mappings)
    targets = max(candidates, key=lambda candidate: int((candidate == predicted).sum()))
    blank_count = labels.count("")
    notes = [f"{blank_count:,} examples have no label, and do not count."] if blank_count else []
    return LabeledDataset(batch_source, targets, scores, True, notes)
