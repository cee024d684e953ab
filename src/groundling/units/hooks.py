"""Reading and replacing the outputs of a network's layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from groundling.units.network import Network, find_first_tensor


class StopForward(BaseException):
    """Raised by a hook when the rest of the forward pass is not needed."""


def copy_to_cpu(tensor: Tensor) -> Tensor:
    """A float32 copy, which a later in-place operation of the network cannot change."""
    return tensor.to("cpu", torch.float32, copy=True)


def _apply_hook(hook: Callable[[Any], Any], _layer: nn.Module, _inputs: Any, output: Any) -> Any:
    return hook(output)


@contextmanager
def register_hooks(network: Network, hooks: Mapping[str, Callable[[Any], Any]]) -> Iterator[None]:
    """Pass each named layer's output through its hook. A hook that returns None changes nothing."""
    with ExitStack() as stack:
        for name, hook in hooks.items():
            stack.enter_context(network.get_layer(name).register_forward_hook(partial(_apply_hook, hook)))
        yield


def record_outputs(
    network: Network, layers: Sequence[str], batch: Any, stop_early: bool = True
) -> tuple[dict[str, list[Any]], Tensor | None]:
    """A copy of each layer's output at every call, and the network's output unless the pass stopped early."""
    outputs: dict[str, list[Any]] = {name: [] for name in layers}

    def record_output(name: str, output: Any) -> None:
        tensor = find_first_tensor(output)
        outputs[name].append(None if tensor is None else copy_to_cpu(tensor))
        if stop_early and all(outputs.values()):
            raise StopForward

    with (
        register_hooks(network, {name: partial(record_output, name) for name in layers}),
        suppress(StopForward),
    ):
        return outputs, network(batch)
    return outputs, None


def compute_output(network: Network, layer: str, batch: Any) -> Tensor:
    """The output of a layer that is known to give one tensor."""
    output: Tensor = record_outputs(network, [layer], batch)[0][layer][0]
    return output
