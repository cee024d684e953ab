"""Annotations for NumPy arrays, by dtype."""

import numpy as np
from numpy.typing import NDArray

type IntArray = NDArray[np.int64]
type Float64Array = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type BoolArray = NDArray[np.bool_]
