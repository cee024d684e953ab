"""GENX (FitzGerald, Artzi and Zettlemoyer, 2013): scenes of toys, and descriptions as Boolean formulas."""

from typing import NamedTuple

import numpy as np

from groundling.data.array_types import BoolArray
from groundling.data.downloads import require_local_directory
from groundling.translate.structure.derivations import Tree, parse_derivation

_FILE_BY_SPLIT = {"train": "LABELED_TRAINING.txt", "test": "heldout.labeled.NOBAD.txt"}


class GenxSplit(NamedTuple):
    object_counts: np.ndarray  # scenes x object types
    targets: BoolArray  # scenes x object types
    formulas: list[Tree]
    scene_indices: list[int]  # the scene of each formula


class GenxCorpus(NamedTuple):
    attribute_masks: dict[str, BoolArray]  # each has one entry per object type
    train: GenxSplit
    test: GenxSplit


def simplify_logical_form(form: Tree) -> Tree | None:
    """Reduce a lambda form to its colors, shapes, types and connectives. Return None if it has none."""
    if isinstance(form, str):
        return None
    head = str(form[0]).partition(":")[0]
    if head in ("color", "shape", "type"):
        return form[1]
    operands = [
        operand for operand in map(simplify_logical_form, form[1 : 2 if head == "equal" else None]) if operand
    ]
    if head == "gminus" and operands:
        return ("and", operands[1], ("not", operands[0])) if len(operands) == 2 else ("not", operands[0])
    if head == "not" and operands:
        return ("not", operands[0])
    return (
        (("or" if head in ("or", "gplus") else "and"), *operands)
        if len(operands) > 1
        else next(iter(operands), None)
    )


def load_corpus() -> GenxCorpus:
    directory = (
        require_local_directory("genx", "github.com/jacobandreas/rnn-syn", ["data/genx/state"]) / "data/genx"
    )
    lines = (line.split("\t") for line in (directory / "state/Attributes.tsv").read_text().splitlines())
    type_by_object = {name: tuple(sorted({*attributes.strip().split(",")})) for name, attributes in lines}
    object_types = sorted({*type_by_object.values()})
    scenes = {}
    for line in (directory / "state/SceneIndex.txt").read_text().splitlines():
        scene_id, *partitions = line.split("::")
        scenes[int(scene_id)] = [
            np.bincount(
                [object_types.index(type_by_object[object_id]) for object_id in partition.split()],
                minlength=len(object_types),
            )
            for partition in partitions
        ]

    def load_split(name: str) -> GenxSplit:
        lines = (directory / "labelling/all" / _FILE_BY_SPLIT[name]).read_text().splitlines()
        labels = [
            (formula, int(scene))
            for form, scene in zip(lines[1::4], lines[2::4], strict=True)
            if (formula := simplify_logical_form(parse_derivation(form)))
        ]
        scene_ids = sorted({scene for _, scene in labels})
        partitions = np.array([scenes[scene_id] for scene_id in scene_ids])
        return GenxSplit(
            partitions.sum(1),
            partitions[:, 0] > 0,
            [formula for formula, _ in labels],
            [scene_ids.index(scene) for _, scene in labels],
        )

    attribute_names = sorted({attribute for object_type in object_types for attribute in object_type})
    return GenxCorpus(
        {name: np.array([name in object_type for object_type in object_types]) for name in attribute_names},
        load_split("train"),
        load_split("test"),
    )
