"""Parallel processing of a layer's units, one block of units for each task."""

from collections.abc import Callable

from groundling.data.activations import Activations, UnitBlock
from groundling.runtime.parallel import parallel_map


def map_unit_blocks[Result](
    process_block: Callable[[UnitBlock], list[Result]],
    activations: Activations,
    workers: int | None,
    label: str,
    local: bool = False,
) -> list[Result]:
    """Concatenate the results of `process_block` in unit order. With `local`, no cluster is used."""
    blocks = {
        f"units from {units.start}": UnitBlock(activations, units) for units in activations.list_blocks()
    }
    block_results = parallel_map(process_block, blocks, workers, label, threads=True, local=local)
    return [result for results in block_results for result in results]
