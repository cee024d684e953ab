"""A PyTorch module's weights under keys that do not depend on its attribute names.

Each of our modules has `weight_keys`, which maps its submodules, parameters and buffers to stored keys.
PyTorch's own modules keep the names that their documentation gives.
"""

from collections.abc import Mapping

import torch
from torch import nn

from groundling.data.serialization import Arrays


def get_stored_key(module: nn.Module, path: str) -> str:
    """The stored key of the tensor that `module.state_dict()` lists under `path`."""
    keys = []
    for name in path.split("."):
        if type(module).__module__.startswith("groundling."):
            mappings = (vars(cls).get("weight_keys", {}) for cls in type(module).__mro__)
            if (key := next((mapping[name] for mapping in mappings if name in mapping), None)) is None:
                raise TypeError(f"{type(module).__name__}.weight_keys has no entry for {name!r}")
        else:
            key = name
        keys.append(key)
        module = getattr(module, name)
    return ".".join(keys)


def get_weights(module: nn.Module) -> Arrays:
    return {
        get_stored_key(module, path): tensor.numpy(force=True) for path, tensor in module.state_dict().items()
    }


def load_weights(module: nn.Module, weights: Mapping[str, object]) -> None:
    """Raises `KeyError` if one is missing. Other entries of `weights` are ignored."""
    module.load_state_dict(
        {path: torch.tensor(weights[get_stored_key(module, path)]) for path in module.state_dict()}
    )
