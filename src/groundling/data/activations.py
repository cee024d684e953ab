"""Activations, read a block of units at a time, so that no layer has to fit in memory."""

import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from os import PathLike
from typing import Any, BinaryIO, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from groundling.data.array_types import Float32Array
from groundling.errors import InputError

BLOCK_BYTES = 1 << 27
BLOCK_UNITS = 64


class UnitActivations(NamedTuple):
    """One unit's activation map on each example in `example_indices`. It is zero on all other examples."""

    example_indices: NDArray[np.int64]
    maps: Float32Array  # (examples, height, width); height and width are 1 in a flat layer


class Activations(ABC):
    """The activations of one layer, with shape (examples, units, height, width)."""

    example_count: int
    unit_count: int
    map_shape: tuple[int, int] = (1, 1)

    @property
    def is_flat(self) -> bool:
        return self.map_shape == (1, 1)

    def list_blocks(self) -> list[range]:
        """Partition the unit indices into ranges that each fit in `BLOCK_BYTES`, where one unit does."""
        size = int(np.clip(BLOCK_BYTES // (4 * self.example_count * prod(self.map_shape)), 1, BLOCK_UNITS))
        return [range(start, min(start + size, self.unit_count)) for start in range(0, self.unit_count, size)]

    @abstractmethod
    def read_block(self, units: range) -> Float32Array:
        """Return the activations of `units`, with shape (units, examples, height, width)."""

    def iterate_units(self, units: range) -> Iterator[UnitActivations]:
        example_indices = np.arange(self.example_count)
        return (UnitActivations(example_indices, maps) for maps in self.read_block(units))

    def compute_spatial_means(self) -> Float32Array:
        """Return the mean of each activation map, with shape (examples, units)."""
        return np.concatenate([self.read_block(units).mean((2, 3)) for units in self.list_blocks()]).T


@dataclass(frozen=True)
class UnitBlock:
    """A lazy sequence of (unit index, activations). The data is read on iteration or on pickling."""

    activations: Activations
    units: range

    def __iter__(self) -> Iterator[tuple[int, UnitActivations]]:
        return zip(self.units, self.activations.iterate_units(self.units), strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([*self],)


def _build_non_finite_error(location: object, unit: int, value: float) -> InputError:
    return InputError(f"{location}: unit {unit} is {value}; correct the activations, or remove that example")


def check_finite(values: NDArray[Any], locate_example: Callable[[int], object], first_unit: int = 0) -> None:
    """Raise `InputError` if `values`, with shape (examples, units, ...), has a NaN or an infinity.

    The message names the example by `locate_example(example_index)`, and counts units from `first_unit`.
    """
    if not np.isfinite(values).all():
        index = tuple(np.argwhere(~np.isfinite(values))[0])
        raise _build_non_finite_error(locate_example(int(index[0])), first_unit + index[1], values[index])


class DenseActivations(Activations):
    """Activations in an array, which may be memory-mapped. `name` is for error messages."""

    def __init__(self, values: NDArray[Any], name: str) -> None:
        if values.ndim not in (1, 2, 4) or values.dtype.kind not in "fiub" or not values.size:
            raise InputError(
                f"{name}: got {values.dtype} of shape {values.shape}; "
                "pass numbers as examples x units, or examples x units x height x width"
            )
        self.values = values[(..., *[None] * (4 - values.ndim))]
        self.name = name
        self.example_count, self.unit_count, *_ = self.values.shape
        self.map_shape = self.values.shape[2:]

    def read_block(self, units: range) -> Float32Array:
        with np.errstate(over="ignore"):
            values = self.values[:, units.start : units.stop].astype(np.float32)
        check_finite(values, lambda row: f"{self.name}, row {row + 1}", units.start)
        return np.ascontiguousarray(values.swapaxes(0, 1))


class SparseActivations(Activations):
    """Activations in a SciPy sparse matrix of shape (examples, units)."""

    def __init__(self, values: Any, name: str) -> None:
        if values.ndim != 2 or not prod(values.shape):
            raise InputError(f"{name}: got shape {values.shape}; pass examples x units")
        self.values = sparse.csc_array(values, dtype=np.float32, copy=True)
        self.name = name
        self.values.sum_duplicates()
        self.example_count, self.unit_count = values.shape
        if len(non_finite_indices := np.flatnonzero(~np.isfinite(self.values.data))):
            index = non_finite_indices[0]
            unit = int(np.searchsorted(self.values.indptr, index, "right")) - 1
            raise _build_non_finite_error(
                f"{name}, row {self.values.indices[index] + 1}", unit, self.values.data[index]
            )

    def list_blocks(self) -> list[range]:
        return [
            range(start, min(start + BLOCK_UNITS, self.unit_count))
            for start in range(0, self.unit_count, BLOCK_UNITS)
        ]

    def read_block(self, units: range) -> Float32Array:
        values: Float32Array = self.values[:, units.start : units.stop].T.toarray()[..., None, None]
        return values

    def iterate_units(self, units: range) -> Iterator[UnitActivations]:
        for unit in units:
            entries = slice(*self.values.indptr[unit : unit + 2])
            if (self.values.data[entries] < 0).any():  # the implicit zeros may then exceed the threshold
                yield from super().iterate_units(range(unit, unit + 1))
            else:
                yield UnitActivations(
                    self.values.indices[entries].astype(np.int64), self.values.data[entries, None, None]
                )


class MappedChunk:
    """A float32 `.npy` file of units x examples x height x width.

    The mapping holds no descriptor, and keeps the data readable if another process evicts the file.
    """

    def __init__(self, file: BinaryIO) -> None:
        np.lib.format.read_magic(file)
        shape = np.lib.format.read_array_header_1_0(file)[0]
        options: dict[str, Any] = {} if sys.platform == "win32" else {"trackfd": False}
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, **options)
        self.values = np.frombuffer(self._mapping, np.float32, prod(shape), file.tell()).reshape(shape)

    @staticmethod
    def write_array(values: Float32Array, file: BinaryIO) -> None:
        """Write `values` as `.npy`. `numpy.save` would report a full disk without an `errno`."""
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
        file.write(values.data)

    def copy_units(self, units: range, destination: Float32Array) -> None:
        destination[:] = self.values[units.start : units.stop]
        if sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED)  # otherwise the whole layer would become resident


class MemmapActivations(Activations):
    """Activations in memory-mapped files, each of which holds a consecutive range of examples."""

    def __init__(self, chunks: Sequence[MappedChunk]) -> None:
        self._chunks = chunks
        self.unit_count = len(chunks[0].values)
        self.map_shape = chunks[0].values.shape[2:]
        self.example_count = sum(chunk.values.shape[1] for chunk in chunks)

    def read_block(self, units: range) -> Float32Array:
        values = np.empty((len(units), self.example_count, *self.map_shape), np.float32)
        start = 0
        for chunk in self._chunks:
            stop = start + chunk.values.shape[1]
            chunk.copy_units(units, values[:, start:stop])
            start = stop
        return values


def load_array(path: str | PathLike[str]) -> Any:
    """Load a `.npy` file, or an `.npz` of one array or of a SciPy sparse matrix, without unpickling."""
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if "format" in loaded.files:
                return sparse.load_npz(path)
            if len(loaded.files) != 1:
                raise ValueError(f"expected one array, got {len(loaded.files)}")
            return loaded[loaded.files[0]]
    except (ValueError, EOFError, BadZipFile) as error:
        cause = "it is no array of numbers" if "pickle" in str(error) or "object" in str(error) else error
        raise InputError(f"{path}: {cause}; save one with numpy.save or scipy.sparse.save_npz") from None


def load_activations(source: Any) -> Activations:
    """Wrap `source`, which is a file path, an array, a tensor or a sparse matrix."""
    is_file = isinstance(source, str | PathLike)
    values, name = (load_array(source), str(source)) if is_file else (source, "the activations")
    if sparse.issparse(values):
        return SparseActivations(values, name)
    return DenseActivations(
        values.detach().cpu().float().numpy() if hasattr(values, "detach") else np.asarray(values), name
    )
