"""A training loop that outlasts a kill: the same training, begun again, goes on from its last checkpoint."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import chain
from typing import Any, Protocol

import safetensors.torch
import torch

from groundling.data.checkpoints import CheckpointFile
from groundling.runtime.progress import Deadline, track_progress

CHECKPOINT_INTERVAL_SECONDS = 30


class Optimizer(Protocol):
    """PyTorch's, or any other. Making one of theirs imports a compiler, which takes over a second."""

    param_groups: list[dict[str, Any]]
    state: defaultdict[torch.Tensor, Any]


def _list_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _serialize_tensors(tensors: Iterable[torch.Tensor]) -> Iterator[bytes]:
    for tensor in tensors:
        yield f"{tensor.dtype} {tensor.shape} {tensor.device.type}".encode()
        yield tensor.numpy(force=True).tobytes()


class Checkpoint:
    """An optimizer's weights and state, kept in the cache.

    The key is made of the initial weights, the optimizer's settings, PyTorch's version and `identity`.
    """

    def __init__(self, optimizer: Optimizer, identity: Iterable[bytes]) -> None:
        settings = [{**group, "params": len(group["params"])} for group in optimizer.param_groups]
        digest = sha256(repr([torch.__version__, type(optimizer), settings]).encode())
        for part in chain(_serialize_tensors(_list_parameters(optimizer)), identity):
            digest.update(sha256(part).digest())
        self._optimizer, self._last_save_time = optimizer, time.monotonic()
        self._file = CheckpointFile(f"{digest.hexdigest()}.safetensors")

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_save_time >= CHECKPOINT_INTERVAL_SECONDS

    def save(self, progress: Any) -> None:
        """`progress` is any JSON, which `restore` returns."""
        text = torch.frombuffer(bytearray(json.dumps(progress).encode()), dtype=torch.uint8)
        tensors = {"progress": text, "random": torch.get_rng_state()}
        for index, weight in enumerate(_list_parameters(self._optimizer)):
            tensors[f"weight {index}"] = weight.detach().clone()
            state = self._optimizer.state.get(weight, {})
            tensors |= {f"state {index} {name}": value for name, value in state.items()}
        self._file.write(safetensors.torch.save(tensors))
        self._last_save_time = time.monotonic()

    def restore(self) -> Any:
        """Load the weights, optimizer state and random state. Return the saved `progress`, or None if there
        is no checkpoint.
        """
        if (content := self._file.read()) is None:
            return None
        tensors, weights = safetensors.torch.load(content), _list_parameters(self._optimizer)
        for index, weight in enumerate(weights):
            weight.detach().copy_(tensors[f"weight {index}"])
        for key in (key for key in tensors if key.startswith("state ")):
            _, number, name = key.split()
            weight = weights[int(number)]
            self._optimizer.state[weight][name] = tensors[key].to(weight.device, copy=True)
        torch.set_rng_state(tensors["random"])
        return json.loads(tensors["progress"].numpy().tobytes())

    def discard(self) -> None:
        self._file.delete()


def iter_resumable_steps(
    optimizer: Optimizer, examples: Iterable[torch.Tensor], count: int, deadline: Deadline, label: str
) -> Iterator[int]:
    """Yield the steps still to take.

    `examples` must hold every tensor that the loss reads besides the optimizer's, in the order of use.
    The checkpoint's key includes PyTorch's random state, so seed it first.
    """
    tensors = chain([torch.tensor(count), torch.get_rng_state()], examples)
    checkpoint = Checkpoint(optimizer, _serialize_tensors(tensors))
    for step in deadline.iter_until_expired(
        track_progress(range(checkpoint.restore() or 0, count), label), min_count=1
    ):
        yield step
        if checkpoint.is_due:
            checkpoint.save(step + 1)
    checkpoint.discard()
