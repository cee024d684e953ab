"""Ablating and activating units: temporarily with hooks, or permanently in exported weights."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from groundling.data.array_types import IntArray
from groundling.data.images.sources import FULL_IMAGE_BOX, Box, ImageSource
from groundling.errors import InputError
from groundling.reporting.report import Report
from groundling.runtime.progress import track_progress
from groundling.units.batch_sources import ImageBatchSource, VectorBatchSource, generate_images
from groundling.units.capture import compute_batch_scores
from groundling.units.hooks import register_hooks
from groundling.units.labeled_dataset import LabeledDataset, build_labeled_dataset
from groundling.units.layer_layout import LayerAxes, find_layouts
from groundling.units.network import Network, find_first_tensor
from groundling.units.probe_dataset import ImageGeometry, ProbeDataset
from groundling.units.unit_results import UnitKey
from groundling.units.unit_selection import select_least_harmful, select_most_helpful

DEFAULT_MAX_LOSS = 0.02
MAX_CANDIDATES = 100
RANDOM_CONTROL_COUNT = 5


def _select_region(shape: Sequence[int], box: Box) -> tuple[slice, ...]:
    """Return the rows and columns of a map whose centers lie in `box`, or else the nearest one of each."""
    slices = []
    for size, low, high in zip(shape, (box[1], box[0]), (box[3], box[2]), strict=True):
        start = min(round(low * size), size - 1)
        slices.append(slice(start, max(round(high * size), start + 1)))
    return tuple(slices)


def _set_units(
    axes: LayerAxes, levels: Mapping[int, float], box: Box, patch_grid: IntArray | None, output: Any
) -> Any:
    """Return a copy of a layer's `output` with each unit of `levels` set to its value inside `box`."""
    # The output may be the layer's input, which other layers read.
    output = output.clone() if isinstance(output, Tensor) else deepcopy(output)
    values: Any = axes.move_axes(find_first_tensor(output))  # type: ignore[arg-type]
    positions: tuple[Any, ...] = ()
    if patch_grid is not None and values.ndim == 4:
        positions = (patch_grid[_select_region(patch_grid.shape, box)].ravel(),)
    elif box != FULL_IMAGE_BOX:
        if values.ndim != 5:
            raise InputError("this layer has no map, so a region does not apply; leave out region (--region)")
        positions = _select_region(values.shape[3:], box)
    for unit, level in levels.items():
        head, feature = divmod(unit, values.shape[2])
        values[:, head, feature, *positions] = level
    return output


@contextmanager
def _cache_upstream_outputs(network: Network, layers: Collection[str], batch: Any) -> Iterator[None]:
    """Make the modules that finish before any of `layers` return their cached output for `batch`."""
    cached_outputs: list[tuple[str, Any]] = []
    call_counts: Counter[str] = Counter()
    names = [name for name, _ in network.module.named_modules() if name]
    # The siblings of the layers and of their ancestors contain all other modules.
    parents = {
        ".".join(layer.split(".")[:depth]) for layer in layers for depth in range(layer.count(".") + 1)
    }
    outermost = [name for name in names if name.rpartition(".")[0] in parents]

    def record_output(name: str, output: Any) -> None:
        if not any(call_counts[layer] for layer in layers):
            cached_outputs.append((name, deepcopy(output)))
        call_counts[name] += 1

    with register_hooks(network, {name: partial(record_output, name) for name in outermost}):
        network(batch)
    with ExitStack() as stack:
        for name, output in cached_outputs:
            if call_counts[name] == 1 and "forward" not in vars(module := network.get_layer(name)):
                module.forward = lambda *_, output=output, **__: deepcopy(output)
                stack.callback(delattr, module, "forward")
        yield


@dataclass(frozen=True)
class UnitEditor:
    """An editor of selected `units` of a network, which it changes only inside `off` and `on`."""

    network: Network = field(repr=False)
    layer_axes: Mapping[str, Sequence[Any]] = field(repr=False)
    activation_quantiles: Mapping[UnitKey, float] = field(repr=False)  # each unit's value under `on`
    units: Sequence[UnitKey]
    geometry: ImageGeometry | None = field(repr=False)
    encoding: str = field(repr=False)

    def with_units(self, units: Sequence[UnitKey]) -> UnitEditor:
        return replace(self, units=list(units))

    def off(self) -> AbstractContextManager[None]:
        """Return a context manager inside which the units are set to zero."""
        return self.clamp_units(dict.fromkeys(self.units, 0.0))

    def on(self, region: Box = FULL_IMAGE_BOX) -> AbstractContextManager[None]:
        """Return a context manager inside which each unit is clamped to its 0.99 activation quantile.

        Args:
            region: The left, top, right and bottom of the clamped part of each map, from 0 to 1.
        """
        if len(region) != 4 or not (0 <= region[0] < region[2] <= 1 and 0 <= region[1] < region[3] <= 1):
            raise InputError(f"the region is {region}; give its left, top, right and bottom, from 0 to 1")
        return self.clamp_units({unit: self.activation_quantiles[unit] for unit in self.units}, region)

    def clamp_units(
        self, levels: Mapping[UnitKey, float], region: Box = FULL_IMAGE_BOX
    ) -> AbstractContextManager[None]:
        """Return a context manager that clamps each unit of `levels` to its value inside `region`."""
        hooks: dict[str, Callable[[Any], Any]] = {}
        for name, axes in self.layer_axes.items():
            if layer_levels := {unit: level for (layer, unit), level in levels.items() if layer == name}:
                patch_grid = None if region == FULL_IMAGE_BOX else self._find_patch_grid(name)
                hooks[name] = partial(_set_units, LayerAxes(*axes), layer_levels, region, patch_grid)
        return register_hooks(self.network, hooks)

    def _find_patch_grid(self, layer: str) -> IntArray | None:
        if (
            self.geometry is None
            or self.geometry.canvas_size is None
            or self.geometry.black_level is not None
        ):
            return None
        blank = ImageSource("blank", Image.new("RGB", self.geometry.canvas_size))
        batch_source = ImageBatchSource(self.network, [(blank, FULL_IMAGE_BOX)], self.geometry.canvas_size)
        with self.network.inference_mode():
            return find_layouts(self.network, [layer], batch_source)[layer].patch_grid

    def generate(
        self, latents: Any, region: Box = FULL_IMAGE_BOX
    ) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Run a generator without and with the units on.

        Args:
            latents: The generator's input vectors, as an array or a file.
            region: As for `on`.

        Returns:
            The original and the steered images, each of shape (inputs, height, width, 3).
        """
        vectors = ProbeDataset.from_input(latents).vectors
        if self.geometry is None or self.geometry.black_level is None or vectors is None:
            raise InputError(
                "this needs a generator and its inputs; fit on latent vectors, and give some here"
            )
        render_images = partial(
            generate_images,
            self.network,
            VectorBatchSource(vectors),
            self.geometry.black_level,
            self.geometry.white_level,
        )
        with self.on(region):
            steered = render_images()
        return render_images(), steered

    def compute_class_effects(self, batch: Any) -> list[tuple[int, float]]:
        """Return, per unit, the class whose score it raises most, and that gain minus the mean gain."""
        effects = []
        with (
            self.network.inference_mode(),
            _cache_upstream_outputs(self.network, {str(layer) for layer, _ in self.units}, batch),
        ):
            for unit in self.units:
                with self.clamp_units({unit: 0.0}):
                    ablated_scores = compute_batch_scores(self.network, batch)
                quantile = self.activation_quantiles[unit]
                with self.clamp_units({unit: quantile if quantile > 0 else 1.0}):
                    change = (compute_batch_scores(self.network, batch) - ablated_scores).mean(0)
                effects.append((int(change.argmax()), float(change.max() - change.mean())))
        return effects

    def compute_ablation_accuracies(
        self, examples: Any, ablations: Sequence[Sequence[UnitKey]]
    ) -> NDArray[np.float64]:
        """Return the accuracy on `examples` with each set of units in `ablations` ablated."""
        return np.asarray(self._compute_correctness(self._build_dataset(examples), ablations).mean(1))

    def _compute_correctness(
        self, dataset: LabeledDataset, ablations: Sequence[Sequence[UnitKey]]
    ) -> NDArray[np.bool_]:
        """Return whether each prediction is correct, with shape (ablations, labeled examples)."""
        is_correct = np.zeros((len(ablations), len(dataset.targets)), bool)
        by_layers = defaultdict(list)
        for index, units in enumerate(ablations):
            by_layers[frozenset(str(layer) for layer, _ in units)].append(index)
        is_correct[by_layers.pop(frozenset(), [])] = (dataset.predictions == dataset.targets).numpy()
        with self.network.inference_mode():
            for example_indices, batch in track_progress(
                dataset.iter_batches() if by_layers else (), "Batches", len(dataset.batch_indices)
            ):
                for layers, ablation_indices in by_layers.items():
                    with (
                        _cache_upstream_outputs(self.network, layers, batch)
                        if len(ablation_indices) > 1
                        else nullcontext()
                    ):
                        for index in ablation_indices:
                            with self.with_units(ablations[index]).off():
                                predictions = compute_batch_scores(self.network, batch).argmax(1)
                            is_correct[index, example_indices] = predictions.eq(
                                dataset.targets[example_indices]
                            )
        return is_correct[:, (dataset.targets >= 0).numpy()]

    def _build_dataset(self, examples: Any) -> LabeledDataset:
        return build_labeled_dataset(
            self.network,
            ProbeDataset.from_input(examples, self.encoding).with_geometry(self.network, self.geometry),
        )

    def choose(
        self, validation: Any, challenge: Any = None, max_loss: float = DEFAULT_MAX_LOSS
    ) -> UnitEditor:
        """Select the units to ablate, from the first `MAX_CANDIDATES` of this editor.

        Args:
            validation: Examples on which accuracy must be retained.
            challenge: Labeled examples that mislead the network. If given, only units whose ablation
                improves accuracy on them are selected.
            max_loss: The largest allowed loss of validation accuracy, from 0 to 1.

        Returns:
            An editor of the selected units.
        """
        if not 0 <= max_loss <= 1:
            raise InputError(f"max_loss must be a fraction of accuracy between 0 and 1, got {max_loss}")
        units = self.units[:MAX_CANDIDATES]
        evaluate_validation = partial(self._compute_correctness, self._build_dataset(validation))
        if challenge is None:
            return self.with_units(select_least_harmful(units, evaluate_validation, max_loss))
        evaluate_challenge = partial(self._compute_correctness, self._build_dataset(challenge))
        return self.with_units(select_most_helpful(units, evaluate_validation, evaluate_challenge, max_loss))

    def sample_random_units(self, seed: int) -> list[UnitKey]:
        """Sample as many units from each layer as this editor has, as a control."""
        rng = np.random.default_rng(seed)
        counts = Counter(str(layer) for layer, _ in self.units)
        sampled_units = {
            name: rng.choice(LayerAxes(*self.layer_axes[name]).unit_count, count, replace=False)
            for name, count in counts.items()
        }
        return [(name, int(unit)) for name, units in sampled_units.items() for unit in units]

    def evaluate(self, examples: Any) -> Report:
        """Report the accuracy on `examples` before and after ablation, and after ablating as many random
        units.
        """
        dataset = self._build_dataset(examples)
        ablations = [[], self.units, *map(self.sample_random_units, range(RANDOM_CONTROL_COUNT))]
        before, after, *controls = self._compute_correctness(dataset, ablations).mean(1)
        metrics = {"before": float(before), "after": float(after), "after_random": float(np.mean(controls))}
        return Report("accuracy", {"units": len(self.units), **metrics}, dataset.notes)

    def export(self, path: str | PathLike[str], examples: Any, *, force: bool = False) -> None:
        """Write weights in which the units are ablated.

        Args:
            path: A `.safetensors` file, or a new directory for a Hugging Face model.
            examples: Inputs on which the edited weights are verified before they are written.
            force: Whether to overwrite an existing file.
        """
        from groundling.units.weight_export import export_ablated_weights

        batch_source = (
            ProbeDataset.from_input(examples, self.encoding)
            .with_geometry(self.network, self.geometry)
            .create_batch_source(self.network)
        )
        export_ablated_weights(
            self, batch_source.load_batch(batch_source.split_indices()[0]), Path(path), force
        )
