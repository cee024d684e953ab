"""Where work runs: here or on a Dask cluster, and on which PyTorch device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from groundling.errors import InputError, require_torch

if TYPE_CHECKING:
    from groundling.runtime.cluster import Cluster


class HardwareContext(NamedTuple):
    cluster: Cluster | None = None
    device: str = "cpu"
    is_inside_task: bool = False  # the other cores are then busy with other tasks


_hardware_context: ContextVar[HardwareContext] = ContextVar("hardware", default=HardwareContext())  # noqa: B039
get_hardware = _hardware_context.get


@contextmanager
def use_hardware(hardware: HardwareContext) -> Iterator[None]:
    token = _hardware_context.set(hardware)
    try:
        yield
    finally:
        _hardware_context.reset(token)


@contextmanager
def using(*, cluster: str | None = None, device: str | None = None) -> Iterator[None]:
    """Choose where work runs inside a `with` block. Saved models do not depend on it.

    Args:
        cluster: The address of a Dask scheduler for parallel work, or None for local processes.
        device: A PyTorch device for networks, such as `cuda` or `cuda:1`, or None for the CPU.

    Raises:
        InputError: The scheduler does not answer, or the device does not exist.
    """
    hardware = get_hardware()
    with ExitStack() as stack:
        if device:
            hardware = hardware._replace(device=_validate_device(device.strip().lower()))
        if cluster:
            from groundling.runtime.cluster import connect_cluster

            hardware = hardware._replace(cluster=stack.enter_context(connect_cluster(cluster)))
        stack.enter_context(use_hardware(hardware))
        yield


def _validate_device(device: str) -> str:
    if device != "cpu":
        require_torch()
        import torch

        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
        if device not in devices:
            raise InputError(f"PyTorch finds no device {device!r} here; choose from {', '.join(devices)}")
    return device


@contextmanager
def use_device(module: Any) -> Iterator[str]:
    """Move `module` to the chosen device until the block ends, and seed that device from the CPU's seed."""
    device, weight = get_hardware().device, next(module.parameters(), None)
    if device == "cpu" or weight is None:
        yield "cpu"
        return
    import torch

    original_device = weight.device
    with torch.cuda.device(device), torch.random.fork_rng([torch.cuda.current_device()]):
        torch.cuda.manual_seed(torch.initial_seed())
        try:
            module.to(device)
            yield device
        finally:
            module.to(original_device)


@contextmanager
def use_training_device(module: Any, *tensors: Any) -> Iterator[tuple[Any, ...]]:
    """As `use_device`, and also make it the default device. Yield copies of `tensors` on it."""
    with use_device(module) as device, ExitStack() as stack:
        if device != "cpu":  # a default device slows every call
            import torch

            stack.enter_context(torch.device(device))
        yield tuple(tensor.to(device) for tensor in tensors)
