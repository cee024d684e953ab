"""The base class of the jobs that study a network's units."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Self

from groundling.core import model_store
from groundling.core.cross_validation import format_title
from groundling.core.job import RUN_SETTINGS, Learner
from groundling.core.metrics import bootstrap_mean_interval
from groundling.core.model_store import SavedModel
from groundling.data.activations import load_activations
from groundling.data.phrases import read_phrases
from groundling.data.schema import Row
from groundling.data.serialization import PlainJson
from groundling.errors import InputError, NotFittedError, require_torch
from groundling.nn.model_names import PRETRAINED_SETTINGS, restore_saved_name
from groundling.nn.pretrained import hash_model_directory
from groundling.reporting.report import Report
from groundling.reporting.sections import Section
from groundling.runtime.progress import Deadline
from groundling.text.sentence_encoder import DEFAULT_ENCODER, SentenceEncoder
from groundling.units import probe_dataset
from groundling.units.image_text_encoder import (
    COLOR_ENCODER_NAME,
    DEFAULT_IMAGE_TEXT_MODEL,
    ImageTextEncoder,
    deduplicate_phrases,
    load_image_text_encoder,
)
from groundling.units.migration import migrate_state
from groundling.units.probe_dataset import ImageGeometry, LayerActivations, ProbeDataset
from groundling.units.unit_results import UnitKey, UnitResults, get_unit_key

if TYPE_CHECKING:
    from groundling.units.editing import UnitEditor
    from groundling.units.network import Network

UNSAVED_SETTINGS = (*RUN_SETTINGS, "network", "trust_remote_code", "encoding")
DEFAULT_MIN_SIMILARITY = 0.5
MAX_UNITS = 2_000_000

# The key is None for precomputed activations without a layer name.
type ActivationsByLayer = Mapping[str | None, LayerActivations]


@dataclass(kw_only=True, eq=False)
class UnitJob(Learner):
    """Base class of `Explainer` and `Describer`.

    `fit` computes one row for each unit. `predict` and `evaluate` score the same rows on other examples.

    Args:
        network: A `torch.nn.Module`, a (module, preprocessing) pair, a Hugging Face id or directory, or a
            `"module:name"` reference. It may be None if `fit` gets precomputed activations.
        layer: The name of the layer to study, or a list of names.
        held_out: The fraction of the examples that is reserved for scoring, from 0 to 0.5.
        pretrained: The image-text model: a Hugging Face id or directory, or `"colours"`, which needs no
            download.
        phrases: Additional candidate phrases, or a file with one on each line.
        only_phrases: Whether `phrases` replace the built-in ones.
        encoder: The sentence encoder for `find` and for `NEIGHBORS` concepts.
        trust_remote_code: Whether a Hugging Face `network` may run the code in its repository.
        encoding: The text encoding of input files.
    """

    scores: ClassVar[tuple[str, ...]]  # columns: the held-out score, its control, and any others
    _has_distinct_concepts: ClassVar[bool] = False  # if True, `find` prefers exact matches to similar ones

    network: Any = None
    layer: str | Sequence[str] = ()
    held_out: float = 1 / 3
    pretrained: str = DEFAULT_IMAGE_TEXT_MODEL
    phrases: Any = ()
    only_phrases: bool = False
    encoder: str = DEFAULT_ENCODER
    trust_remote_code: bool = False
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.layer = [self.layer] if isinstance(self.layer, str) else [*dict.fromkeys(self.layer)]
        is_file = isinstance(self.phrases, str | PathLike)
        self.phrases = deduplicate_phrases(
            read_phrases(self.phrases, self.encoding) if is_file else self.phrases
        )
        self.pretrained, self.encoder = str(self.pretrained), str(self.encoder)
        if not 0 <= self.held_out <= 0.5:
            raise InputError(f"held_out must be between 0 and 0.5, got {self.held_out}")
        if self.only_phrases and not self.phrases:
            raise InputError("only_phrases is set, and there are no phrases; set phrases (--phrases) too")

    @property
    def rows(self) -> list[Row]:
        """A copy of the fitted results, with one row for each unit."""
        return deepcopy(self._get_fitted_results().rows)

    def find(
        self,
        text: str | Sequence[str],
        similarity: float = DEFAULT_MIN_SIMILARITY,
        encoder: str | None = None,
    ) -> list[Row]:
        """Search for the units whose explanations match a query.

        Args:
            text: A query, or a list of queries of which any may match.
            similarity: The minimum cosine similarity between a query and one of a unit's phrases.
            encoder: A sentence encoder to use instead of the job's.

        Returns:
            The matching rows, best first, each with a `match` score from 0 to 1.
        """
        queries = [text] if isinstance(text, str) else text
        sentence_encoder = SentenceEncoder(encoder) if encoder else self._create_sentence_encoder()
        return deepcopy(
            self._get_fitted_results().find_units(
                queries, sentence_encoder, similarity, self._has_distinct_concepts
            )
        )

    def masks(self, row: Row) -> Any:
        """Return where a unit is active in each of its top examples.

        Args:
            row: The unit's row, from `rows` or `find`.

        Returns:
            A Boolean array of shape (examples, 32, 32), in the order of the row's `examples`.
        """
        return self._results.get_masks(self._list_unit_keys().index(get_unit_key(row)))

    def editor(self, units: Iterable[Row]) -> UnitEditor:
        """Create an editor that ablates or activates units of the network.

        Args:
            units: The units' rows, from `rows` or `find`.

        Returns:
            An editor with the methods `off`, `on`, `choose`, `evaluate`, `generate` and `export`.

        Raises:
            InputError: If the job was fitted on precomputed activations.
        """
        require_torch()
        from groundling.units.editing import UnitEditor

        quantiles = dict(zip(self._list_unit_keys(), self._results.activation_quantiles, strict=True))
        if self._metadata.get("sites") is None:
            raise InputError("this model came from a file of activations, so it has no network to edit")
        unit_keys = [*dict.fromkeys(map(get_unit_key, units))]
        return UnitEditor(
            self._load_network(),
            self._metadata["sites"],
            quantiles,
            unit_keys,
            self._get_geometry(),
            self.encoding,
        )

    def predict(self, probe: Any, **data: Any) -> list[Row]:
        """Score the fitted explanations on other examples.

        Args:
            probe: The examples, as for `fit`.
            **data: Other inputs of `fit`, such as `activations`.

        Returns:
            One row for each unit, with its held-out score and control computed on `probe`.
        """
        return self._score_units(probe, data)[0]

    def evaluate(self, probe: Any, **data: Any) -> Report:
        """Summarize the scores of the fitted explanations on other examples.

        Args:
            probe: The examples, as for `fit`.
            **data: Other inputs of `fit`, such as `activations`.

        Returns:
            A report of the metrics of `summary`, and of `seen_in_training`: how many examples `fit` also
                had.
        """
        rows, layers = self._score_units(probe, data)
        training_checksums = set(self._metadata["seen"])
        overlap_count = sum(
            checksum in training_checksums
            for checksum in next(iter(layers.values())).probe.compute_checksums()
        )
        notes = [f"{overlap_count:,} of these examples were also fitted on."] if overlap_count else []
        return Report(
            f"{type(self).__name__}: test", self.summary(rows) | {"seen_in_training": overlap_count}, notes
        )

    def cross_validate(self, probe: Any, folds: int, **data: Any) -> Report:
        """Fit an unfitted copy of the job for each fold, and average the held-out scores.

        Args:
            probe: The examples, as for `fit`.
            folds: The number of folds, at least 2.
            **data: Other inputs of `fit`, such as `activations`.

        Returns:
            A report of the mean scores, with a bootstrap interval for the first.
        """
        if folds < 2:
            raise InputError(f"folds must be at least 2, got {folds}")
        fold_summaries = []
        for fold in range(folds):
            job = replace(self, held_out=1 / folds)
            job._fold_index, job._network_cache = fold, self._network_cache
            job._fit_units(probe, data)
            fold_summaries.append(self.summary(job._results.rows))
        metrics = {name: fmean(fold[name] for fold in fold_summaries) for name in self.scores}
        low, high = bootstrap_mean_interval([fold[self.scores[0]] for fold in fold_summaries])
        return Report(
            format_title(self, folds),
            metrics | {f"{self.scores[0]}_low": low, f"{self.scores[0]}_high": high},
        )

    def summary(self, rows: Sequence[Row]) -> dict[str, float]:
        """Summarize per-unit results.

        Args:
            rows: Rows from `rows` or `predict`.

        Returns:
            The number of units, the number validated on held-out examples, and the mean of each score.
        """
        means = {name: fmean(row[name] or 0 for row in rows) for name in self.scores}
        return {"units": len(rows), "hold_on_held_out": sum(map(self._is_validated, rows)), **means}

    def report(self, *other_jobs: UnitJob) -> Report:
        """Build a report with a searchable gallery of the units.

        Args:
            *other_jobs: Other jobs fitted on the same network, whose results are shown for the same units.

        Returns:
            A report of the metrics of `summary`, with charts and the gallery.
        """
        if len({job._metadata.get("network", {}).get("digest") for job in (self, *other_jobs)}) > 1:
            raise InputError("these models describe different networks; give models of one network")
        rows = self._get_fitted_results().rows
        other_results = [other_job._get_fitted_results() for other_job in other_jobs]
        gallery = self._results.build_gallery(self.scores[0], ("name", "formula", "text"), other_results)
        return Report(
            type(self).__name__, self.summary(rows), self._metadata["notes"], [*self._build_charts(), gallery]
        )

    @property
    def saved_settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().saved_settings.items() if name not in UNSAVED_SETTINGS}

    @classmethod
    def restore(cls, model: model_store.SavedModel) -> Self:
        """Restore a job without `UNSAVED_SETTINGS`, so a saved `model` can name no code or file to load."""
        model.settings = {
            name: value for name, value in model.settings.items() if name not in UNSAVED_SETTINGS
        }
        return super().restore(
            replace(model, settings=model.settings | {"phrases": [*model.settings["phrases"]]})
        )

    def _fit_atomically(self, probe: Any, **data: Any) -> Self:
        """Fit a copy and adopt its state, so that a failed fit leaves this job unchanged."""
        job = replace(self)
        job._network_cache = self._network_cache
        job._fit_units(probe, data)
        vars(self).update(vars(job))
        return self

    def _reset_state(self) -> None:
        self._results = UnitResults()
        self._fold_index = 0
        self._metadata: dict[str, Any] = {"notes": [], "revisions": {}}
        # The value of `network`, the network loaded from it, and the digest of its directory.
        self._network_cache: tuple[Any, Network, str | None] | None = None

    def _get_fitted_results(self) -> UnitResults:
        if not self._results.rows:
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit first")
        return self._results

    def _list_unit_keys(self) -> list[UnitKey]:
        return [get_unit_key(row) for row in self._get_fitted_results().rows]

    def _get_geometry(self) -> ImageGeometry | None:
        if "framing" not in self._metadata:
            return None
        canvas_size, box, *value_range = self._metadata["framing"]
        return ImageGeometry(canvas_size and tuple(canvas_size), tuple(box), *value_range)

    def _load_network(self) -> Network:
        require_torch()
        from groundling.units.network import load_pretrained_network, open_network

        saved_network = self._metadata.get("network", {})
        is_directory = isinstance(self.network, str | PathLike) and Path(self.network).is_dir()
        files_digest = hash_model_directory(str(self.network)) if is_directory else None
        if (
            self._network_cache is None
            or self._network_cache[0] is not self.network
            or self._network_cache[2] != files_digest
        ):
            if self.network is None and not saved_network.get("id"):
                raise InputError(
                    "no network was given; set network (--network), or pass activations (--activations)"
                )
            if self.network is None:
                self._network_cache = (
                    None,
                    load_pretrained_network(saved_network["id"], saved_network["revision"]),
                    None,
                )
            else:
                self._network_cache = (
                    self.network,
                    open_network(self.network, self.trust_remote_code),
                    files_digest,
                )
        network = replace(self._network_cache[1])  # its weights may have changed since
        if saved_network and not network.has_weights(saved_network["digest"]):
            raise InputError(
                "the network's weights are not those that this model describes; give those, or fit again"
            )
        return network

    def _load_activations(
        self, probe: ProbeDataset, activations: Any, deadline: Deadline
    ) -> tuple[ActivationsByLayer, Network | None]:
        """Capture or load the activations. While fitting, also record their origin in `_metadata`."""
        is_fitting = not self._results.rows
        if activations is not None:
            if self.network is not None:
                raise InputError("both a network and activations were given; give one of them")
            layers: ActivationsByLayer = {
                next(iter(self.layer), None): probe_dataset.align_activations(
                    probe, load_activations(activations)
                )
            }
            network = None
        else:
            network = self._load_network()
            if not self.layer:
                raise InputError(
                    "no layer was given; set layer (--layer); groundling inspect --network lists them"
                )
            probe = probe.with_geometry(network, self._get_geometry())
            layers = dict(probe_dataset.capture_layers(probe, network, self.layer, deadline).items())
            if is_fitting:
                self._metadata["network"] = {
                    "id": network.hub_id,
                    "revision": network.revision,
                    "digest": network.digest,
                }
                self._metadata |= {
                    "framing": probe.geometry,
                    "sites": {name: layer.axes for name, layer in layers.items()},
                }
        if (count := sum(layer.activations.unit_count for layer in layers.values())) > MAX_UNITS:
            raise InputError(f"there are {count:,} units, over {MAX_UNITS:,}; study a part of them at a time")
        if is_fitting:
            self._metadata["seen"] = sorted(set(next(iter(layers.values())).probe.compute_checksums()))
        elif count != len(self._results.rows):
            raise InputError(
                f"there are {count:,} units here, and {len(self._results.rows):,} in the model; "
                "use the layers that it was fitted on"
            )
        return layers, network

    def _load_probe(self, probe: Any) -> ProbeDataset:
        return ProbeDataset.from_input(probe, self.encoding)

    def _shuffle_if_time_limited(self, probe: ProbeDataset) -> ProbeDataset:
        """Shuffle the images if `minutes` is set, so that a truncated capture covers all subdirectories."""
        if self.minutes is None or not probe.images:
            return probe
        return probe.with_images(sorted(probe.images, key=lambda image: image.digest))

    def _load_image_text_encoder(self) -> ImageTextEncoder:
        model = load_image_text_encoder(str(self.pretrained), self._metadata["revisions"].get("pretrained"))
        if self._metadata.setdefault("pretrained_fingerprint", model.fingerprint) != model.fingerprint:
            raise InputError(
                f"{self.pretrained}: this is not the image-text model that the job was fitted with; pass "
                "the original with --pretrained, or in Python set job.pretrained to it, or fit the job again"
            )
        self._metadata["revisions"].setdefault("pretrained", model.revision)
        return model

    def _list_candidate_phrases(self, model: ImageTextEncoder, network: Network | None) -> list[str]:
        builtin_phrases = (
            () if self.only_phrases else model.list_candidate_phrases(network.class_names if network else ())
        )
        return deduplicate_phrases([*self.phrases, *builtin_phrases])

    def _create_sentence_encoder(self) -> SentenceEncoder:
        return SentenceEncoder(self.encoder, self._metadata["revisions"].get("encoder"))

    def _build_charts(self) -> list[Section]:
        return []

    @abstractmethod
    def _is_validated(self, row: Row) -> bool: ...

    @abstractmethod
    def _fit_units(self, probe_data: Any, data: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _score_units(
        self, probe_data: Any, data: Mapping[str, Any]
    ) -> tuple[list[Row], ActivationsByLayer]: ...

    def _get_state(self) -> dict[str, Any]:
        return {"results": self._get_fitted_results(), "metadata": PlainJson(self._metadata)}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._results, self._metadata = state["results"], state["metadata"]
        revisions = self._metadata["revisions"]
        for setting in self.settings.keys() & PRETRAINED_SETTINGS:
            name = getattr(self, setting)
            was_loaded = setting in revisions and name != COLOR_ENCODER_NAME
            if setting == "encoder":  # its revision is recorded even if it was never loaded
                was_loaded = bool(self._metadata.get("definitions", {}).get("neighbours"))
            setattr(self, setting, restore_saved_name(name, revisions.get(setting), was_loaded))

    def _migrate_state(self, model: SavedModel) -> dict[str, Any]:
        return migrate_state(model.state, model.arrays)
