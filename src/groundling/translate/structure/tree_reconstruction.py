"""Tree reconstruction error (Andreas, 2019), with addition as the composition and the cosine distance."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

from groundling.translate.column_types import MessageFormat, detect_message_format
from groundling.translate.log_validation import read_paired_columns
from groundling.translate.logs import Cells, take_cells, to_list
from groundling.translate.message_encoders import PAD, SymbolEncoder, to_vectors
from groundling.translate.structure.derivations import Tree, iterate_leaves, parse_derivation

MAX_ROWS = 10_000
MAX_TARGET_SIZE = 1 << 22
MAX_ITERATIONS = 100


def _build_targets(messages: Cells, message_format: MessageFormat) -> Any:
    """Return the vectors to reconstruct. Symbols are one-hot encoded at each position."""
    if message_format.type == "vector":
        return to_vectors(messages).astype(float)
    encoder = SymbolEncoder.fit(messages, message_format)
    is_positional = np.array([*encoder.feature_keys, PAD]) >= len(encoder.symbols)
    positional_features = encoder.compute_features(messages)[:, np.flatnonzero(is_positional)]
    return positional_features.sign().toarray().astype(float)


def compute_reconstruction_error(
    trees: Sequence[Tree], messages: Cells, message_format: MessageFormat
) -> float:
    """Minimize the error by L-BFGS from the least-squares solution; the paper uses 400 RMSprop steps."""
    sample = np.random.default_rng(0).permutation(len(trees))[:MAX_ROWS]
    targets = _build_targets(take_cells(messages, sample), message_format)
    primitive_ids = dict[str, int]()
    targets = targets[: max(1000, MAX_TARGET_SIZE // max(targets.shape[1], 1))]
    occurrences = Counter(
        (row, primitive_ids.setdefault(leaf, len(primitive_ids)))
        for row, tree_index in enumerate(sample[: len(targets)])
        for leaf in iterate_leaves(trees[tree_index])
    )
    if not occurrences or not targets.any():
        return float("nan")
    counts = sparse.csr_array(
        ([*map(float, occurrences.values())], tuple(zip(*occurrences, strict=True))),
        (len(targets), len(primitive_ids)),
    )
    targets /= np.abs(targets).max()
    unit_targets = targets / np.linalg.norm(targets, axis=1, keepdims=True).clip(1e-12)

    def compute_loss(parameters: Any) -> tuple[float, Any]:
        reconstructions = counts @ parameters.reshape(len(primitive_ids), -1)
        norms = np.linalg.norm(reconstructions, axis=1, keepdims=True).clip(1e-9)
        cosines = np.vecdot(reconstructions, unit_targets)[:, None] / norms
        gradient = counts.T @ ((cosines * reconstructions / norms - unit_targets) / norms)
        return float((unit_targets.any(1) - cosines[:, 0]).mean()), gradient.ravel() / len(unit_targets)

    gram = sparse.csc_array(counts.T @ counts + 1e-6 * sparse.eye_array(len(primitive_ids)))
    initial_parameters = sparse.linalg.splu(gram).solve(counts.T @ targets)
    result = minimize(
        compute_loss,
        initial_parameters.ravel(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": MAX_ITERATIONS},
    )
    return max(float(result.fun), 0)


def tree_reconstruction_error(derivations: Any, messages: Any, *, message_type: str = "auto") -> float:
    """Measure how far messages are from sums of one learned vector per primitive (Andreas, 2019).

    Args:
        derivations: One tree of primitives per message, as nested lists or as text such as `(and red (not
            cube))`.
        messages: The messages, as an array, a tensor or a list. At most 10,000 are sampled.
        message_type: `characters`, `tokens` or `vector`. `auto` detects it from the whole column.

    Returns:
        The mean cosine distance between the messages and their reconstructions; 0 is a perfect fit.

    Raises:
        InputError: If the inputs differ in length, or a derivation cannot be parsed.
    """
    derivations, messages = read_paired_columns(derivations, messages, message_type, "derivation")
    return compute_reconstruction_error(
        [*map(parse_derivation, to_list(derivations))],
        messages,
        detect_message_format(messages, message_type),
    )
