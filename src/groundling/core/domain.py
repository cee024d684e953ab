"""The input of a synthesis domain's compiled evaluator."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Batch(NamedTuple):
    """A batch of programs, concatenated, each with its nodes in prefix order.

    The first argument of node `n` is node `n + 1`, and each further argument starts at the end of the
    previous one.

    Attributes:
        starts: Program `p` is the nodes from `starts[p]` up to `starts[p + 1]`. An empty program must be
            skipped.
        symbols: Each node's index in the symbols that the evaluator was built for.
        ends: For each node, the index after the last node of its subtree.
        depends: For each node, what its value depends on: 0 for nothing, 1 for the input, or 2 for a
            variable.
    """

    starts: NDArray[np.int64]
    symbols: NDArray[np.int64]
    ends: NDArray[np.int64]
    depends: NDArray[np.int64]
