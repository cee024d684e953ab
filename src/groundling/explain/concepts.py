"""The concept annotations of a probe dataset, as a sparse matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from groundling.data.array_types import IntArray


@dataclass(frozen=True)
class ConceptMatrix:
    """The concepts of each region: a part of an example with constant concepts. A table row is one region."""

    names: Sequence[str]
    matrix: Any  # sparse: regions x concepts
    region_maps: NDArray[np.uint16]  # examples x height x width: the pixel's region within its example
    region_starts: IntArray  # each example's first region, followed by the total region count

    @staticmethod
    def from_blocks(named_blocks: Iterable[tuple[Sequence[str], Any]]) -> ConceptMatrix:
        """Concatenate (names, matrix) blocks. Of columns with the same name, the first is retained."""
        names, blocks = zip(*named_blocks, strict=True)
        all_names = [name for block in names for name in block]
        first_indices = {name: index for index, name in reversed([*enumerate(all_names)])}
        retained = sorted(first_indices.values())
        stacked = sparse.hstack([sparse.csc_array(block, dtype=bool) for block in blocks], "csc")
        matrix = stacked[:, retained].tocsr()
        example_count = matrix.shape[0]
        return ConceptMatrix(
            [all_names[index] for index in retained],
            matrix,
            np.zeros((example_count, 1, 1), np.uint16),
            np.arange(example_count + 1),
        )

    def with_concepts(self, names: Iterable[str]) -> ConceptMatrix:
        """Return a copy with an empty column for each of `names` that is missing."""
        all_names = [*dict.fromkeys([*self.names, *names])]
        csr_arrays = (self.matrix.data, self.matrix.indices, self.matrix.indptr)
        return replace(
            self, names=all_names, matrix=sparse.csr_array(csr_arrays, (self.matrix.shape[0], len(all_names)))
        )


def build_indicator_matrix(rows: Any, columns: Any, shape: tuple[int, int]) -> Any:
    """Return a sparse Boolean matrix that is True at (`rows`, `columns`), skipping column -1."""
    rows, columns = np.asarray(rows, np.int64), np.asarray(columns, np.int64)
    is_valid = columns >= 0
    return sparse.csr_array((np.ones(is_valid.sum(), bool), (rows[is_valid], columns[is_valid])), shape)
