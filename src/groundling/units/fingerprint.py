"""Digests that decide whether cached activations are those that a network would compute now."""

import pickle
import sys
from enum import Enum
from hashlib import sha256
from pathlib import Path
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from groundling.runtime.call_tracing import trace_calls
from groundling.units.network import Network

# Their layers depend only on the module's attributes and inputs. Other code may read any global state.
_KNOWN_PACKAGES = {"torch", "torchvision", "transformers", "timm", "huggingface_hub", "numpy"}


def _is_known_module(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _KNOWN_PACKAGES or package in sys.stdlib_module_names


class _HashingPickler(pickle.Pickler):
    """Serializes into a digest only. Nothing is stored or unpickled."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and not _is_known_module(value.__module__):
            raise pickle.PicklingError(f"{value.__qualname__} may depend on state that is not hashed")
        if isinstance(value, nn.Parameter):  # `Network.digest` covers its values
            return str(value.dtype), tuple(value.shape)
        if isinstance(value, Tensor):
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), sha256(content.data).digest()
        if isinstance(value, Enum):
            return repr(value)
        if isinstance(value, set | frozenset):  # the iteration order differs between processes
            return sorted(map(repr, value))
        return None


def hash_state(value: Any) -> bytes | None:
    """A digest of `value` with all its attributes and tensors, or None if it refers to unknown code."""
    digest = sha256()
    try:
        _HashingPickler(SimpleNamespace(write=digest.update)).dump(value)
    except Exception:  # a user's `__reduce__` may raise anything
        return None
    return digest.digest()


def fingerprint_network(network: Network, batch: Any) -> bytes | None:
    """A digest of the weights, attributes, source files and device that determine the network's activations.

    It is None if the module holds, or a forward pass on `batch` runs, code from outside `_KNOWN_PACKAGES`:
    a user's layer, hook or patch, or a `UnitEditor`'s hook. Call it inside `network.inference_mode()`,
    after a first forward pass.
    """
    source_files: dict[str, str] = {}

    def record_source(frame: FrameType, _receiver: Any) -> None:
        source_files[frame.f_globals.get("__name__", "")] = frame.f_code.co_filename

    with trace_calls(record_source):
        network(batch)
    if not all(map(_is_known_module, source_files.keys() - {__name__, Network.__module__})):
        return None
    paths = sorted(Path(path) for name, path in source_files.items() if name.split(".")[0] in _KNOWN_PACKAGES)
    sources = [path.read_bytes() for path in paths if path.is_file()]
    devices = sorted({str(weight.device) for weight in network.module.parameters()})
    return hash_state((network.digest, network.module, sources, str(torch.__version__), devices))
