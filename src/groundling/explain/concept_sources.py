"""The sources of concepts, and the definitions that a model saves to reproduce them on new examples."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from groundling.data.images.masks import MaskLoader
from groundling.data.probe_table import ProbeTable
from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.explain import image_concepts, text_concepts
from groundling.explain.concepts import ConceptMatrix
from groundling.runtime.progress import Deadline
from groundling.text.sentence_encoder import SentenceEncoder
from groundling.units.image_text_encoder import ImageTextEncoder
from groundling.units.probe_dataset import LayerActivations, ProbeDataset

CONCEPT_MASK_SIZE = 112
LARGE_DATASET_SIZE = 5_000  # with more images, masks of half the side give enough pixels


@dataclass
class ConceptSources:
    user_sources: Any
    encoding: str
    workers: int | None
    saved_definitions: Mapping[str, Any] | None  # from `export_definitions`; None while fitting
    uses_paper_settings: bool = False
    encoder: SentenceEncoder = field(default_factory=SentenceEncoder)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        sources = self.user_sources
        if sources is None:
            sources = []
        elif not isinstance(sources, list | tuple) or any(isinstance(item, Mapping) for item in sources):
            sources = [sources]  # a list of rows is one table
        self.user_sources = [
            Path(source) if isinstance(source, str | PathLike) else source for source in sources
        ]
        self._masks: dict[str, list[MaskLoader]] | None = None
        self._definitions: dict[str, Any] = {"were_given": bool(self.user_sources), "neighbours": {}}
        self._concept_cache: dict[tuple[bool, bool], ConceptMatrix] = {}
        if self.saved_definitions and self.saved_definitions["were_given"] and not self.user_sources:
            raise InputError(
                "the model's formulas use concepts of your own; "
                "pass concepts (--concepts) for these examples too"
            )

    def _read_masks(self, probe: ProbeDataset) -> dict[str, list[MaskLoader]]:
        if self._masks is None:
            masks = image_concepts.load_annotations(self.user_sources, probe.images, self.encoding)
            self._masks = {
                image.name: image_masks for image, image_masks in zip(probe.images, masks, strict=True)
            }
        return self._masks

    def filter_annotated_images(self, probe: ProbeDataset, may_drop: bool) -> ProbeDataset:
        """Drop the images that no source covers, since their concepts are unknown, not absent.

        Unless `may_drop`, such an image raises `InputError`.
        """
        if not (self.user_sources and probe.images):
            return probe
        masks = self._read_masks(probe)
        if unannotated := [image for image in probe.images if not masks[image.name]]:
            if not may_drop:
                raise InputError(f"{unannotated[0]}: the concepts do not cover this photo; add it to them")
            probe.notes.append(
                f"Left out {len(unannotated):,} photos that the concepts do not cover, "
                f"such as {unannotated[0].name}."
            )
        return probe.with_images([image for image in probe.images if masks[image.name]])

    def needs_image_text_encoder(self, probe: ProbeDataset) -> bool:
        return bool(probe.images) and not (
            self.saved_definitions["were_given"] if self.saved_definitions else self.user_sources
        )

    def detect_concepts(
        self, model: ImageTextEncoder, phrases: Sequence[str], probe: ProbeDataset, deadline: Deadline
    ) -> None:
        norms = None
        if self.saved_definitions:
            phrases, norms = self.saved_definitions["phrases"], self.saved_definitions["norms"]
        masks, norms = image_concepts.detect_phrases(model, probe.images, phrases, norms, deadline)
        self._masks = {
            image.name: image_masks for image, image_masks in zip(probe.images, masks, strict=True)
        }
        self._definitions |= {"phrases": phrases[: len(norms[0])], "norms": norms}

    def get_concepts(self, layer: LayerActivations) -> ConceptMatrix:
        """Return the concepts of the examples of `layer`. Layers with the same examples share them."""
        probe = layer.probe
        is_flat = layer.activations.is_flat
        key = (is_flat, probe.tokens is not None)
        if key not in self._concept_cache:
            if probe.images:
                concepts = self._build_image_concepts(probe, is_flat)
            else:
                concepts = self._build_table_concepts(probe)
            required_names = self.saved_definitions["used"] if self.saved_definitions else ()
            self._concept_cache[key] = concepts.with_concepts(required_names)
        return self._concept_cache[key]

    def _build_image_concepts(self, probe: ProbeDataset, is_flat: bool) -> ConceptMatrix:
        masks_by_name = self._read_masks(probe)
        masks = [masks_by_name[image.name] for image in probe.images]
        canvas_size, box, *_ = probe.geometry
        is_large = len(probe.images) > LARGE_DATASET_SIZE and not self.uses_paper_settings
        max_side = CONCEPT_MASK_SIZE // 2 if is_large else CONCEPT_MASK_SIZE
        size = image_concepts.compute_mask_size(canvas_size, box, max_side)
        return image_concepts.build_image_concepts(probe.images, masks, size, box, is_flat, self.workers)

    def _build_table_concepts(self, probe: ProbeDataset) -> ConceptMatrix:
        concepts = ConceptMatrix.from_blocks(self._build_table_blocks(probe))
        required_columns = self.saved_definitions["columns"] if self.saved_definitions else ()
        if missing := set(required_columns) - set(self._definitions["columns"]):
            raise InputError(f"the model's formulas use the concept {min(missing)!r}; give a column for it")
        return concepts

    def _build_table_blocks(self, probe: ProbeDataset) -> list[text_concepts.ConceptBlock]:
        blocks: list[text_concepts.ConceptBlock] = []
        row_count = len(probe.table) if probe.table else len(probe.vectors)
        tables = [probe.table] if probe.table else []
        tables += [ProbeTable.from_data(source, self.encoding) for source in self.user_sources]
        for table in tables:
            if len(table) != row_count:
                raise InputError(
                    f"{table} has {len(table):,} rows, and the probe has {row_count:,}; give one for each"
                )
            names, matrix, non_binary_columns = table.parse_binary_columns()
            blocks.append(
                (names, matrix.tocsr()[probe.tokens[0] if probe.tokens else slice(probe.input_count)])
            )
            if non_binary_columns and not table.text_columns:
                self.notes.append(
                    f"{table}: these columns are not 0 or 1, so no concepts: "
                    f"{truncate_repr(non_binary_columns)}"
                )
        self._definitions["columns"] = [name for names, _ in blocks for name in names]
        if probe.table and probe.table.text_columns:
            return blocks + self._build_text_blocks(probe, probe.table)
        if not self._definitions["columns"]:
            raise InputError(
                f"{probe.table or 'the probe'}: there are no concepts; give a 0/1 column for each, "
                "a text column, or columns of document and token"
            )
        return blocks

    def _build_text_blocks(self, probe: ProbeDataset, table: ProbeTable) -> list[text_concepts.ConceptBlock]:
        settings: dict[str, Any] = {"encoder": self.encoder}
        if self.saved_definitions:
            settings |= {
                "required_concepts": self.saved_definitions["used"],
                "neighbors": self.saved_definitions["neighbours"],
            }
        elif self._definitions["neighbours"]:
            # `NEIGHBORS` must have one definition in all layers.
            settings["neighbors"] = self._definitions["neighbours"]
        if probe.tokens:
            blocks, vocabulary = text_concepts.build_token_concepts(
                probe.tokens[1], probe.get_document_ids(), **settings
            )
        else:
            blocks, vocabulary = text_concepts.build_text_concepts(
                {column: table.get_texts(column)[: probe.input_count] for column in table.text_columns},
                **settings,
            )
        self._definitions["neighbours"] = vocabulary.neighbors
        return blocks

    def export_definitions(self, used_concepts: Collection[str]) -> dict[str, Any]:
        """Return the definitions needed to reproduce `used_concepts`. The keys are saved in models."""
        center_words = {
            text_concepts.extract_concept_word(name) for name in used_concepts if "NEIGHBORS(" in name
        }
        return self._definitions | {
            "used": sorted(used_concepts),
            "columns": [name for name in self._definitions.get("columns", ()) if name in used_concepts],
            "neighbours": {
                word: neighbors
                for word, neighbors in self._definitions["neighbours"].items()
                if word in center_words
            },
        }
