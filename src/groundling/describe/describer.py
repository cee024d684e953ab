"""The Describer: a short description of each unit of a vision network, tested on held-out images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from groundling.core import model_store
from groundling.core.unit_job import ActivationsByLayer, UnitJob
from groundling.data.array_types import Float32Array
from groundling.data.images.sources import FULL_IMAGE_BOX, ImageSource
from groundling.data.schema import Row
from groundling.data.serialization import Arrays
from groundling.describe import class_naming, phrase_regression
from groundling.errors import InputError
from groundling.nn.model_names import check_directory_exists
from groundling.runtime.progress import Deadline
from groundling.units.exemplars import find_exemplars
from groundling.units.image_text_encoder import ImageCrop, ImageTextEncoder
from groundling.units.probe_dataset import ProbeDataset, split_held_out
from groundling.units.significance import SIGNIFICANCE_LEVEL

TARGET_SAMPLE_COUNT = 300  # fewer images are augmented with crops
OUTPUT_LAYER_SAMPLE_COUNT = 2_500  # naming classes needs more samples
MAX_CROPS = 4
CROP_SCALE_RANGE = (0.3, 0.7)
MAX_DESCRIPTION_LENGTH = 20
MAX_IMAGE_PHRASE_PAIRS = 150_000_000
MILAN_EXEMPLAR_COUNT = 15
OUTPUT_DECIMALS = 4

type Description = dict[str, float]  # phrases and their weights, which sum to 1


class ImageFeatures(NamedTuple):
    """Embeddings and mean activations of the images encoded before the deadline, and of their crops."""

    image_indices: Any  # each sample's source image; the uncropped images come first
    embeddings: Float32Array
    activations: Float32Array  # samples x the units of all layers

    @property
    def image_count(self) -> int:
        return int(self.image_indices.max()) + 1


def _sample_crop(image: ImageSource, crop_index: int) -> ImageCrop:
    """Return a random crop, seeded by `image` and `crop_index` alone, so that every run reuses the cache."""
    rng = np.random.default_rng([crop_index, *image.digest[:8]])
    side = rng.uniform(*CROP_SCALE_RANGE)
    left, top = rng.uniform(0, 1 - side, 2).tolist()
    return image, (left, top, left + side, top + side)


@dataclass(kw_only=True, eq=False)
class Describer(UnitJob):
    """Describe each unit of a vision network in a few phrases.

    It also takes the settings of `UnitJob` and `Learner`.

    Args:
        method: `"phrases"` composes descriptions with an image-text model, and needs no labels. `"milan"`
            is the published captioner, which is trained on descriptions of some units.
        top: The number of top-activating images to list for each unit.
        held_out: The fraction of the images that is reserved for scoring, from 0 to 0.5.
        length: The maximum number of phrases in a description.
        crops: The number of random crops of each image to add. None adds more when there are few images.
        backbone: The convolutional network whose features are the input of the `"milan"` captioner.
    """

    name: ClassVar[str] = "describe"
    methods: ClassVar[tuple[str, ...]] = ("phrases", "milan")
    scores: ClassVar[tuple[str, ...]] = ("correlation_held_out", "correlation_shuffled")

    method: str = "phrases"
    top: int = MILAN_EXEMPLAR_COUNT
    held_out: float = 0.25
    length: int = 5
    crops: int | None = None
    backbone: str = "microsoft/resnet-50"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.backbone = str(self.backbone)
        if not 1 <= self.length <= MAX_DESCRIPTION_LENGTH:
            raise InputError(f"length must be between 1 and {MAX_DESCRIPTION_LENGTH}, got {self.length}")
        if self.crops is not None and not 0 <= self.crops <= 100:
            raise InputError(f"crops must be between 0 and 100, got {self.crops}")

    def fit(
        self, probe: Any, activations: Any = None, descriptions: Any = None, captioner: Any = None
    ) -> Self:
        """Describe every unit, and test the descriptions on held-out images.

        Args:
            probe: Images, or a generator's input vectors.
            activations: Precomputed activations on `probe`, used instead of `network`.
            descriptions: For `"milan"`: training rows with `unit`, `text` and `layer`, or a file of them.
            captioner: For `"milan"`, instead of `descriptions`: a `Describer` that was trained on some, or
                its saved directory.

        Returns:
            This describer, whose `rows` hold the results.

        Raises:
            InputError: If an input is invalid. The describer is then unchanged.
        """
        return self._fit_atomically(
            probe, activations=activations, descriptions=descriptions, captioner=captioner
        )

    def _reset_state(self) -> None:
        super()._reset_state()
        self._captioner_weights: Arrays = {}

    def _load_inputs(
        self, probe_data: Any, data: Mapping[str, Any], deadline: Deadline
    ) -> tuple[ActivationsByLayer, Any, ProbeDataset]:
        probe = self._load_probe(probe_data)
        activations = data.get("activations")
        if probe.table:
            raise InputError(f"{probe.table}: describe needs a folder of photos; for text, use explain")
        layers, network = self._load_activations(
            self._shuffle_if_time_limited(probe) if activations is None else probe, activations, deadline
        )
        if not (probe := next(iter(layers.values())).probe).images:
            raise InputError("there are no pictures to describe; give photos, or a network that makes some")
        return layers, network, probe

    def _extract_image_features(
        self, model: ImageTextEncoder, layers: ActivationsByLayer, probe: ProbeDataset, deadline: Deadline
    ) -> ImageFeatures:
        embeddings = model.encode_images([(image, FULL_IMAGE_BOX) for image in probe.images], deadline)
        if len(embeddings) < len(probe.images):
            probe.notes.append(f"The image-text model had time for {len(embeddings):,} photos.")
        activations = np.hstack([layer.activations.compute_spatial_means() for layer in layers.values()])
        return ImageFeatures(np.arange(len(embeddings)), embeddings, activations[: len(embeddings)])

    def _augment_with_crops(
        self,
        features: ImageFeatures,
        model: ImageTextEncoder,
        layers: ActivationsByLayer,
        network: Any,
        deadline: Deadline,
    ) -> ImageFeatures:
        probe = next(iter(layers.values())).probe
        if network is None or probe.vectors is not None or deadline.is_expired:
            return features
        has_output_layer = any(layer.axes and layer.axes.is_output for layer in layers.values())
        target_count = OUTPUT_LAYER_SAMPLE_COUNT if has_output_layer else TARGET_SAMPLE_COUNT
        crop_count = (
            min(ceil(target_count / features.image_count) - 1, MAX_CROPS)
            if self.crops is None
            else self.crops
        )
        crops = [
            _sample_crop(image, crop_index)
            for crop_index in range(crop_count)
            for image in probe.images[: features.image_count]
        ]
        if not crops:
            return features
        from groundling.units.batch_sources import ImageBatchSource
        from groundling.units.capture import capture_activations

        assert probe.geometry.canvas_size is not None
        embeddings = model.encode_images(crops, deadline)
        batch_source = ImageBatchSource(network, crops[: len(embeddings)], probe.geometry.canvas_size)
        activations = capture_activations(network, self.layer, batch_source).activations
        crop_features = ImageFeatures(
            np.arange(len(embeddings)) % features.image_count,
            embeddings,
            np.hstack([values.compute_spatial_means() for values in activations.values()]),
        )
        return ImageFeatures(*map(np.concatenate, zip(features, crop_features, strict=True)))

    def _fit_units(self, probe_data: Any, data: Mapping[str, Any]) -> None:
        deadline = Deadline.from_minutes(self.minutes)
        sources = [name for name in ("descriptions", "captioner") if data.get(name) is not None]
        if len(sources) != (1 if self.method == "milan" else 0):
            raise InputError(
                "the method milan requires either descriptions or captioner (--descriptions or --captioner), "
                "and other methods take neither"
            )
        layers, network, probe = self._load_inputs(probe_data, data, deadline.take_fraction(0.2))
        model = self._load_image_text_encoder()
        features = self._extract_image_features(model, layers, probe, deadline.take_fraction(0.5))
        groups = probe.get_group_ids()[: features.image_count]
        is_held_out, _ = split_held_out(groups, self.held_out, self.seed, self._fold_index)
        if self.method == "milan":
            descriptions = self._describe_with_captioner(layers, ~is_held_out, data, deadline)
            class_names: dict[int, Row] = {}
            phrases = [*dict.fromkeys(phrase for description in descriptions for phrase in description)]
            norms = phrase_regression.compute_phrase_statistics(
                features.embeddings[~is_held_out] @ model.encode_phrases(phrases).T
            )
        else:
            phrases = self._list_candidate_phrases(model, network)
            if len(phrases) * features.image_count > MAX_IMAGE_PHRASE_PAIRS:
                raise InputError(
                    f"{features.image_count:,} photos times {len(phrases):,} phrases is over "
                    f"{MAX_IMAGE_PHRASE_PAIRS:,} pairs; give fewer of either"
                )
            phrase_embeddings = model.encode_phrases(phrases, deadline.take_fraction(0.5))
            augmented = self._augment_with_crops(features, model, layers, network, deadline)
            descriptions, class_names, norms = self._describe_with_phrases(
                augmented, ~is_held_out[augmented.image_indices], phrases, phrase_embeddings, layers
            )
        used_phrases = {phrase for description in descriptions for phrase in description}
        self._metadata["norms"] = {
            phrase: norm
            for phrase, norm in zip(phrases, norms.T.tolist(), strict=False)
            if phrase in used_phrases
        }
        test_results = self._test_descriptions(
            model, descriptions, features.embeddings[is_held_out], features.activations[is_held_out]
        )
        rows = (
            (
                {
                    "text": ", ".join(weights) or None,
                    **class_names.get(index, {}),
                    **test_result,
                    "weights": weights,
                },
                weights,
            )
            for index, (weights, test_result) in enumerate(zip(descriptions, test_results, strict=True))
        )
        for name, layer in layers.items():
            self._results.add_layer(
                name, layer, [next(rows) for _ in range(layer.activations.unit_count)], self.top, self.workers
            )
        self._results.add_thumbnails(layer, self.scores[0], self.workers)
        self._metadata["notes"] = [*probe.notes]
        if not self.held_out:
            self._metadata["notes"].append("Nothing was held out, so these are untested.")

    def _describe_with_phrases(
        self,
        features: ImageFeatures,
        train_mask: Any,
        phrases: Sequence[str],
        phrase_embeddings: Float32Array,
        layers: ActivationsByLayer,
    ) -> tuple[list[Description], dict[int, Row], Float32Array]:
        """Return each unit's description, the `name` column of output units, and the phrase statistics."""
        cosines = features.embeddings @ phrase_embeddings.T
        norms = phrase_regression.compute_phrase_statistics(cosines[train_mask])
        presence = phrase_regression.compute_presence(cosines, norms)
        selection = phrase_regression.select_phrases(
            presence[train_mask],
            features.activations[train_mask],
            features.embeddings[train_mask],
            self.length,
        )
        descriptions = [
            {
                phrases[phrase_indices[index]]: weight
                for index in np.argsort(-weights, kind="stable")
                if (weight := round(float(weights[index]), OUTPUT_DECIMALS))
            }
            for phrase_indices, weights in zip(*selection, strict=True)
        ]
        class_names: dict[int, Row] = {}
        start = 0
        for layer in layers.values():
            units = range(start, start + layer.activations.unit_count)
            start = units.stop
            if layer.axes and layer.axes.is_output:
                name_indices = class_naming.assign_class_names(
                    features.activations[:, units], features.embeddings, phrase_embeddings, presence
                )
                class_names |= {
                    unit: {"name": phrases[index] if descriptions[unit] else None}
                    for unit, index in zip(units, name_indices, strict=True)
                }
        return descriptions, class_names, norms

    def _describe_with_captioner(
        self, layers: ActivationsByLayer, train_mask: Any, data: Mapping[str, Any], deadline: Deadline
    ) -> list[Description]:
        import torch

        from groundling.describe import captioner_inputs
        from groundling.describe.captioner import Captioner
        from groundling.nn.weights import get_weights
        from groundling.units.network import load_pretrained_network

        if (source := data.get("captioner")) is not None:
            self._copy_captioner(source)
        else:
            texts = captioner_inputs.read_descriptions(data["descriptions"], self.encoding)
            keys = [
                (name, unit) for name, layer in layers.items() for unit in range(layer.activations.unit_count)
            ]
            unit_indices = captioner_inputs.resolve_unit_indices(texts, keys)
        check_directory_exists(self.backbone, "backbone")
        backbone = load_pretrained_network(self.backbone, self._metadata["revisions"].get("backbone"))
        if self._metadata.setdefault("backbone", backbone.digest) != backbone.digest:
            raise InputError(
                f"{self.backbone}: the captioner was trained on another backbone; "
                "set backbone (--backbone) to that one"
            )
        self._metadata["revisions"]["backbone"] = backbone.revision
        layer_features = []
        for probe, activations, _ in layers.values():
            is_eligible = np.pad(train_mask, (0, activations.example_count - len(train_mask)))
            exemplars = find_exemplars(activations, MILAN_EXEMPLAR_COUNT, self.workers, is_eligible)
            layer_features.append(captioner_inputs.extract_pooled_features(backbone, probe, exemplars))
        features = torch.cat(layer_features)
        if source is None:
            captioner = Captioner.from_descriptions(
                features, unit_indices, [text for _, _, text, _ in texts], self.seed, deadline
            )
            self._metadata["words"] = captioner.vocabulary
            self._captioner_weights = get_weights(captioner)
        captioner = Captioner.from_weights(self._metadata["words"], self._captioner_weights)
        captions = captioner.generate_captions(features)
        return [
            {text: 1.0} if unit_features.any() else {}
            for text, unit_features in zip(captions, features, strict=True)
        ]

    def _copy_captioner(self, source: Any) -> None:
        if (
            isinstance(source, str | PathLike)
            and (model := model_store.load_model(Path(source))).job == self.name
        ):
            source = Describer.restore(model)
        if not isinstance(source, Describer) or not source._captioner_weights:
            raise InputError("the captioner must be a Describer that the method milan has trained; give one")
        self._metadata |= {name: source._metadata[name] for name in ("words", "backbone")}
        self._captioner_weights = source._captioner_weights
        if self.backbone == Describer.backbone:
            self.backbone = source.backbone
            self._metadata["revisions"]["backbone"] = source._metadata["revisions"]["backbone"]

    def _test_descriptions(
        self,
        model: ImageTextEncoder,
        descriptions: Sequence[Description],
        image_embeddings: Float32Array,
        activations: Float32Array,
    ) -> list[Row]:
        """Return each unit's score columns, by simulating its `activations` from its description."""
        column_names = (*self.scores, "p_value")
        if not len(image_embeddings) or not (norms := self._metadata["norms"]):
            return [dict.fromkeys(column_names) | {"holds": False} for _ in descriptions]
        presence = phrase_regression.compute_presence(
            image_embeddings @ model.encode_phrases([*norms]).T, np.array([*norms.values()], np.float32).T
        )
        phrase_indices = {phrase: index for index, phrase in enumerate(norms)}
        simulation = np.zeros_like(activations)
        for unit, description in enumerate(descriptions):
            columns = [phrase_indices[phrase] for phrase in description]
            simulation[:, unit] = presence[:, columns] @ [*description.values()]
        statistics = phrase_regression.run_permutation_test(simulation, activations, self.seed)
        unit_statistics = np.round(np.array(statistics, float), OUTPUT_DECIMALS).T.tolist()
        return [
            dict(zip(column_names, values, strict=True)) | {"holds": values[2] <= SIGNIFICANCE_LEVEL}
            for values in unit_statistics
        ]

    def _score_units(self, probe_data: Any, data: Mapping[str, Any]) -> tuple[list[Row], ActivationsByLayer]:
        rows = self.rows
        model = self._load_image_text_encoder()
        layers, _, probe = self._load_inputs(probe_data, data, Deadline())
        features = self._extract_image_features(model, layers, probe, Deadline())
        test_results = self._test_descriptions(
            model, self._results.phrase_weights, features.embeddings, features.activations
        )
        return [row | test_result for row, test_result in zip(rows, test_results, strict=True)], layers

    def _is_validated(self, row: Row) -> bool:
        return bool(row["holds"])

    def _get_state(self) -> dict[str, Any]:
        return super()._get_state() | {"captioner_weights": self._captioner_weights}

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        self._captioner_weights = state["captioner_weights"]
