"""The meaning of a message: the set of objects that the listener accepts (Andreas and Klein, 2017)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import BoolArray, Float32Array, IntArray
from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.translate.logs import Cells, compute_cell_keys, to_numeric_array
from groundling.translate.situation_encoder import SituationEncoder
from groundling.units.formula_search import beam_search, compute_search_areas
from groundling.units.formulas import build_cell_index, format_formula, list_formula_cells

type Listener = Callable[[Any, list[Any]], Any]

MAX_OBJECTS = 50_000
MAX_FORMULA_LENGTH = 4
BEAM_WIDTH = 10
TERM_COST = 0.03  # the gain in IoU that a longer formula must achieve
_ANYTHING = "anything"


class FittedFormula(NamedTuple):
    text: str
    truth_table: BoolArray  # over all objects
    iou: float


@dataclass
class SceneIndex:
    """The distinct objects of a log, and the ids of each row's candidates among them."""

    objects: list[Any]
    object_ids_by_row: list[IntArray]

    @staticmethod
    def from_candidates(candidates: Sequence[list[Any]]) -> SceneIndex:
        all_objects = [*chain.from_iterable(candidates)]
        keys = compute_cell_keys(all_objects)
        objects_by_key = dict(zip(keys, all_objects, strict=True))
        if len(objects_by_key) > MAX_OBJECTS:
            raise InputError(
                f"there are over {MAX_OBJECTS:,} different candidates; give a sample of the rows"
            )
        object_ids = {key: index for index, key in enumerate(objects_by_key)}
        ends = np.cumsum([len(scene) for scene in candidates])
        return SceneIndex(
            [*objects_by_key.values()], np.split(np.array([object_ids[key] for key in keys], int), ends[:-1])
        )

    @cached_property
    def predicates(self) -> dict[str, BoolArray]:
        """The object mask of each predicate. An object is a record, a vector, or a list of true words."""
        are_word_lists = all(
            isinstance(item, list) and all(isinstance(word, str) for word in item) for item in self.objects
        )
        array = to_numeric_array(self.objects)
        cells: Cells = self.objects if array is None else array
        if are_word_lists:
            cells = [dict.fromkeys(words, True) for words in self.objects]
        names, truth_table = SituationEncoder.fit(cells).evaluate_predicates(cells, includes_negations=False)
        return dict(zip(names, truth_table.T, strict=True))

    @cached_property
    def primitives(self) -> dict[str, BoolArray]:
        """The predicates under every name that a derivation may use: `color = red`, `color=red` or `red`."""
        masks_by_value = {
            name.partition(" = ")[2] or name.partition(": ")[2]: mask
            for name, mask in self.predicates.items()
        }
        return (
            masks_by_value
            | {name.replace(" = ", "="): mask for name, mask in self.predicates.items()}
            | self.predicates
        )

    @cached_property
    def _merged_cells(self) -> Any:
        return build_cell_index(np.array([*self.predicates.values(), np.ones(len(self.objects), bool)]).T)

    def fit_formula(self, object_ids: IntArray, is_accepted: BoolArray) -> FittedFormula:
        """Return the formula with the best IoU with `is_accepted`. A longer one must gain `TERM_COST`."""
        cells, cell_by_object = self._merged_cells
        areas, accepted_counts = (
            np.bincount(cell_by_object[ids], minlength=cell_by_object.max() + 1)
            for ids in (object_ids, object_ids[is_accepted])
        )
        best_formula = FittedFormula(
            "nothing", np.zeros(len(self.objects), bool), float(not is_accepted.any())
        )
        beam = beam_search(
            cells,
            compute_search_areas(cells, areas),
            np.flatnonzero(accepted_counts),
            accepted_counts,
            MAX_FORMULA_LENGTH,
            BEAM_WIDTH,
            True,
        )
        for terms in (row[row >= 0] for row in beam if row[0] >= 0):
            formula_cells = list_formula_cells(cells, terms)
            iou = float(
                accepted_counts[formula_cells].sum()
                / (accepted_counts.sum() + (areas - accepted_counts)[formula_cells].sum())
            )
            if iou > best_formula.iou + TERM_COST or best_formula.iou < iou == 1:
                text = format_formula(terms, [*self.predicates, _ANYTHING]).replace(
                    f"{_ANYTHING} AND NOT", "NOT"
                )
                best_formula = FittedFormula(text, np.isin(cell_by_object, formula_cells), iou)
        return best_formula

    def query_listener(self, listener: Listener, message: Any) -> Float32Array:
        """Return the flag, probability or logit that `listener` gives each object for `message`."""
        response = listener(message, self.objects)
        values = np.asarray(response.detach() if hasattr(response, "detach") else response).ravel()
        if len(values) != len(self.objects) or values.dtype.kind not in "biuf" or np.isnan(values).any():
            raise InputError(
                f"the listener returned {truncate_repr(response, 40)} for {len(self.objects):,} objects; "
                "return a flag, a probability or a logit for each"
            )
        return values.astype(np.float32)


def parse_choices(chosen: Sequence[Any], candidates: Sequence[list[Any]]) -> Iterable[BoolArray | None]:
    """Yield a mask over each row's `candidates`, or None if its cell of `chosen` is invalid.

    A cell holds flags, indices or the objects themselves, either alone or in a list.
    """

    def is_mask(cell: Any, objects: list[Any]) -> bool:
        return isinstance(cell, list) and len(cell) == len(objects) and all(item in (0, 1) for item in cell)

    are_masks = all(map(is_mask, chosen, candidates, strict=True))
    for cell, objects in zip(chosen, candidates, strict=True):
        selections = [cell] if not isinstance(cell, list) or (cell in objects and cell) else cell
        if are_masks:
            yield np.array(cell, bool)
        elif all(
            type(selection) in (int, float) and selection in range(len(objects)) for selection in selections
        ):
            yield np.isin(range(len(objects)), selections)
        else:
            yield (
                np.array([item in selections for item in objects])
                if all(selection in objects for selection in selections)
                else None
            )


def compute_agreement(
    theory: BoolArray, scenes: Sequence[IntArray], choices: Sequence[BoolArray]
) -> tuple[float, float, float]:
    """Return the accuracy of `theory` on objects and on scenes, and 1 if all scenes are correct."""
    is_correct = [theory[scene] == chosen for scene, chosen in zip(scenes, choices, strict=True)]
    is_scene_correct = [scene_results.all() for scene_results in is_correct]
    return (
        float(np.concatenate(is_correct).mean()),
        float(np.mean(is_scene_correct)),
        float(all(is_scene_correct)),
    )
