"""The per-unit results of a fitted job, which are saved, searched and displayed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from groundling.data.schema import Row
from groundling.data.serialization import PlainJson, serializable
from groundling.reporting.sections import Exemplar, Gallery, UnitCard
from groundling.text.sentence_encoder import SentenceEncoder, extract_stems
from groundling.units import exemplars
from groundling.units.probe_dataset import LayerActivations

EXEMPLARS_PER_CARD = 5
MAX_THUMBNAILS = 3_000
MAX_CARDS = 5_000

type UnitKey = tuple[str | None, int]  # a layer's name, and a unit's index in it


def get_unit_key(row: Row) -> UnitKey:
    return row.get("layer"), int(row["unit"])


@serializable(
    "units.results",
    {
        "rows": "rows",
        "phrase_weights": "meanings",
        "activation_quantiles": "levels",
        "packed_masks": "masks",
        "thumbnails": "thumbnails",
    },
)
@dataclass
class UnitResults:
    rows: list[Row] = field(default_factory=list)
    phrase_weights: list[dict[str, float]] = field(default_factory=list)  # per unit
    activation_quantiles: list[float] = field(default_factory=list)
    packed_masks: list[Any] = field(default_factory=list)  # of each unit's examples, as packed bits
    thumbnails: dict[str, bytes] = field(default_factory=dict)

    def add_layer(
        self,
        name: str | None,
        layer: LayerActivations,
        unit_results: Sequence[tuple[Row, dict[str, float]]],
        exemplar_count: int,
        workers: int | None,
    ) -> None:
        """Append each unit's row and phrase weights from `unit_results`, with its top exemplars."""
        thresholds = [row.get("threshold") for row, _ in unit_results]
        top = exemplars.find_exemplars(layer.activations, exemplar_count, workers, thresholds=thresholds)
        example_indices = np.unique(top.example_indices[top.example_indices >= 0]).tolist()
        names = dict(zip(example_indices, layer.probe.get_example_names(example_indices), strict=True))
        for unit, (row, phrase_weights) in enumerate(unit_results):
            examples = [names[index] for index in top.example_indices[unit].tolist() if index >= 0]
            self.rows.append({"unit": unit, **({"layer": name} if name else {}), **row, "examples": examples})
            self.phrase_weights.append(phrase_weights)
            self.packed_masks.append(top.packed_masks[unit, : len(examples)].reshape(-1))
        self.activation_quantiles += top.activation_quantiles.tolist()

    def add_thumbnails(self, layer: LayerActivations, score_column: str, workers: int | None) -> None:
        """Store thumbnails of the examples that the gallery displays, best unit first."""
        images = {image.name: image for image in layer.probe.images}
        displayed_names = (
            name
            for index in self._rank_units(score_column)
            for name in self.rows[index]["examples"][:EXEMPLARS_PER_CARD]
        )
        names = [*dict.fromkeys(displayed_names)][:MAX_THUMBNAILS] if images else []
        files = exemplars.create_thumbnails(
            [images[name] for name in names], layer.probe.geometry.visible_box, workers
        )
        self.thumbnails = dict(zip(names, files, strict=True))

    def _rank_units(self, score_column: str) -> list[int]:
        return sorted(
            range(len(self.rows)),
            key=lambda index: (not self.phrase_weights[index], -(self.rows[index][score_column] or 0)),
        )

    def get_masks(self, index: int) -> Any:
        """Return the activation masks of the examples of the row `index`."""
        count = len(self.rows[index]["examples"])
        return exemplars.unpack_masks(
            self.packed_masks[index].reshape(count, len(self.packed_masks[index]) // max(count, 1))
        )

    def find_units(
        self, queries: Sequence[str], encoder: SentenceEncoder, min_similarity: float, prefers_exact: bool
    ) -> list[Row]:
        """Return the rows that match any of `queries`: validated units first, then by `match`.

        A phrase that contains all of a query's words has similarity 1. With `prefers_exact`, a query that
        has such a phrase matches no other phrase.
        """
        phrases = [
            *dict.fromkeys(phrase for phrase_weights in self.phrase_weights for phrase in phrase_weights)
        ]
        vectors = encoder([*queries, *phrases])
        query_stems = [*map(extract_stems, queries)]
        is_exact = np.array(
            [[bool(words) and words <= extract_stems(phrase) for words in query_stems] for phrase in phrases],
            bool,
        ).reshape(len(phrases), len(queries))
        cosines = np.where(is_exact, 1, vectors[len(queries) :] @ vectors[: len(queries)].T)
        if prefers_exact:
            cosines[~is_exact & is_exact.any(0)] = -np.inf
        similarities = {
            phrase: round(float(cosine), 4) for phrase, cosine in zip(phrases, cosines.max(1), strict=True)
        }
        matching_rows = []
        for row, phrase_weights in zip(self.rows, self.phrase_weights, strict=True):
            if matches := {
                phrase: similarities[phrase]
                for phrase in phrase_weights
                if similarities[phrase] >= min_similarity
            }:
                weight = sum(phrase_weights[phrase] * cosine for phrase, cosine in matches.items())
                matching_rows.append(row | {"match": round(weight, 4)})
        return sorted(matching_rows, key=lambda row: (not row.get("holds", True), -row["match"]))

    def build_gallery(
        self, score_column: str, text_columns: Sequence[str], other_results: Sequence[UnitResults] = ()
    ) -> Gallery:
        """Build a gallery of the best units, merging in the rows that `other_results` have for them."""
        thumbnail_indices = {name: thumbnail_index for thumbnail_index, name in enumerate(self.thumbnails)}
        other_rows = {get_unit_key(row): row for other in other_results for row in other.rows}
        cards = []
        for index in self._rank_units(score_column)[:MAX_CARDS]:
            row = other_rows.get(get_unit_key(self.rows[index]), {}) | self.rows[index]
            masks = self.get_masks(index)
            card_exemplars = [
                Exemplar(name, thumbnail_indices.get(name), mask if self.packed_masks[index].size else None)
                for name, mask in zip(row["examples"][:EXEMPLARS_PER_CARD], masks, strict=False)
            ]
            title = f"Unit {row['unit']}" + (f" of layer {row['layer']}" if "layer" in row else "")
            descriptions = [row[name] for name in text_columns if row.get(name)] or ["unexplained"]
            scores = (
                f"{name.replace('_', ' ')} {value:.3f}"
                for name, value in row.items()
                if isinstance(value, float) and name != "threshold"
            )
            is_validated = bool(self.phrase_weights[index]) and row.get("holds", True)
            cards.append(
                UnitCard(
                    title,
                    [*descriptions, *filter(None, [row.get("note")])],
                    ", ".join(scores),
                    card_exemplars,
                    is_validated,
                )
            )
        caption = "Best first, each with its top examples. The unit fires inside the white outline."
        if len(self.rows) > MAX_CARDS:
            caption += f" These are the first {MAX_CARDS:,} of {len(self.rows):,}."
        return Gallery("Units", caption, cards, [*self.thumbnails.values()])

    def to_stored(self) -> dict[str, Any]:
        return {"rows": PlainJson(self.rows), "phrase_weights": PlainJson(self.phrase_weights)}
