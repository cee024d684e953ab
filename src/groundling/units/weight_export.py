"""Export of weights with ablated units, so that the edited network needs no hook and no Groundling."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor, nn

from groundling.data.safe_writes import check_output, check_writable, replace_directory, replace_file
from groundling.errors import InputError
from groundling.units.hooks import compute_output, register_hooks
from groundling.units.layer_layout import LayerAxes
from groundling.units.network import Network

if TYPE_CHECKING:
    from groundling.units.editing import UnitEditor

DISABLING_BIAS = -6e4  # keeps a ReLU at zero for any input, and is representable in half precision
MAX_UPSTREAM_MODULES = 4  # how many of the modules before a layer are tried


def check_export_path(path: Path, force: bool) -> None:
    if path.suffix == ".safetensors":
        check_output(path, force)
    elif path.suffix in (".pt", ".pth", ".bin", ".ckpt") or path.is_file() or any(path.glob("*")):
        raise InputError(f"{path}: weights go in a .safetensors file, or in a new folder; give one of those")
    else:
        check_writable(path)


def _list_upstream_modules(network: Network, layer: str, batch: Any) -> list[str]:
    """List the modules with weights that finish no later than `layer`, in execution order."""
    order: list[str] = []
    names = [name for name, module in network.module.named_modules() if "weight" in module._parameters]
    with register_hooks(network, {name: partial(lambda name, _: order.append(name), name) for name in names}):
        compute_output(network, layer, batch)
    return order


def _propose_weight_edits(module: Any, units: list[int], unit_count: int) -> Iterator[dict[str, Tensor]]:
    """Yield parameters that set the outputs `units` of `module` to zero, and then to `DISABLING_BIAS`."""
    # Transposed convolutions, embeddings and GPT-2's linear layers keep their outputs on the second axis.
    axis = int(
        getattr(module, "transposed", False) or isinstance(module, nn.Embedding) or hasattr(module, "nf")
    )
    if module.weight is not None and module.weight.shape[axis] == unit_count:
        unit_indices = torch.tensor(units, device=module.weight.device)
        weight = module.weight.index_fill(axis, unit_indices, 0)
        bias = getattr(module, "bias", None)
        if not isinstance(bias, Tensor):
            yield {"weight": weight}
        else:
            yield from (
                {"weight": weight, "bias": bias.index_fill(0, unit_indices, value)}
                for value in (0, DISABLING_BIAS)
            )


def _ablate_in_weights(network: Network, layer: str, axes: LayerAxes, units: list[int], batch: Any) -> None:
    """Edit one upstream module so that `units` of `layer` are zero and all others are unchanged."""

    def compute_activations() -> Tensor:
        return axes.move_axes(compute_output(network, layer, batch)).flatten(1, 2)

    def replace_with_noise(value: Any) -> Any:
        return 10 * torch.randn_like(value) if isinstance(value, Tensor) else None

    expected = compute_activations().index_fill(1, torch.tensor(units), 0)
    producers = _list_upstream_modules(network, layer, batch)
    for name in reversed(producers[-MAX_UPSTREAM_MODULES:]):
        module = network.get_layer(name)
        original_state = deepcopy(module.state_dict())
        for edit in _propose_weight_edits(module, units, axes.unit_count):
            module.load_state_dict(edit, strict=False)
            # The units may be inactive on `batch` anyway, so test with noise in all other upstream modules.
            with register_hooks(
                network, {other_name: replace_with_noise for other_name in producers if other_name != name}
            ):
                stays_off = compute_activations()[:, units].abs().max() < 1e-5
            if stays_off and torch.allclose(compute_activations(), expected, 1e-4, 1e-5):
                return
            module.load_state_dict(original_state)
    raise InputError(
        f"no weight can switch off units of {layer} alone, as with a transformer's residual stream; "
        "study a layer that ends in its own weights or in an activation function"
    )


def export_ablated_weights(editor: UnitEditor, batch: Any, path: Path, force: bool) -> None:
    check_export_path(path, force)
    network = replace(editor.network, module=deepcopy(editor.network.module))
    if path.suffix != ".safetensors" and not hasattr(network.module, "save_pretrained"):
        raise InputError(f"{path}: only a Hugging Face model is saved as a folder; give a .safetensors file")
    with network.inference_mode():
        for layer, axes in editor.layer_axes.items():
            if units := [unit for name, unit in editor.units if name == layer]:
                _ablate_in_weights(network, layer, LayerAxes(*axes), units, batch)
    if path.suffix == ".safetensors":
        # timm loads the names of its own model, without the prefix of the Hugging Face wrapper.
        module = network.module if network.timm_model is None else network.timm_model
        weights = {name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}
        with replace_file(path) as file:
            file.write(safetensors.torch.save(weights))
        return
    with replace_directory(path) as directory:
        # timm keeps the preprocessing in the model's configuration.
        components: tuple[Any, ...] = (
            network.module,
            network.preprocess if network.timm_model is None else None,
        )
        for component in (component for component in components if hasattr(component, "save_pretrained")):
            component.save_pretrained(directory)
        check_export_path(path, force)  # another process may have filled it meanwhile
