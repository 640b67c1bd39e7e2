"""Cuts large computations into tiles, which are runs of rows that fit in one memory budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# These defaults, in bytes, are empirical. Small tiles suit a CPU's caches, and large ones keep a GPU busy.
_CPU_BUDGET = 96 * 2**20
_GPU_BUDGET = 2**30
_chosen_budget: ContextVar[int | None] = ContextVar("tile_budget", default=None)


@contextmanager
def tile_budget(n_bytes: int | None) -> Iterator[None]:
    """Give each tile `n_bytes` inside the block. None stands for the device's default."""
    token = _chosen_budget.set(n_bytes)
    try:
        yield
    finally:
        _chosen_budget.reset(token)


def budget(device: torch.device) -> int:
    """Return the number of bytes that one tile may use."""
    default = _CPU_BUDGET if device.type == "cpu" else _GPU_BUDGET
    return _chosen_budget.get() or default


def tiles(n_rows: int, bytes_per_row: int, device: torch.device, multiple: int = 1) -> Iterator[slice]:
    """Cut `n_rows` into slices that fit the budget. Zero rows give one empty slice, so `cat` always works.

    If the budget allows, a tile's height is a multiple of `multiple`, which suits vector operations.
    """
    if torch.compiler.is_compiling():  # In a traced graph, as for ONNX, the number of rows is not known.
        yield slice(None)
        return
    height = max(1, budget(device) // max(1, bytes_per_row))
    if height >= multiple:
        height -= height % multiple
    for start in range(0, max(1, n_rows), height):
        yield slice(start, min(start + height, n_rows))


def in_tiles(
    function: Callable[..., torch.Tensor], bytes_per_row: int, *inputs: torch.Tensor
) -> torch.Tensor:
    """Return `function(*inputs)`, computed for one tile of the inputs' rows at a time."""
    all_tiles = list(tiles(inputs[0].shape[0], bytes_per_row, inputs[0].device))
    if len(all_tiles) == 1:
        return function(*inputs)
    by_tile = [function(*(tensor[tile] for tensor in inputs)) for tile in all_tiles]
    return torch.cat(by_tile)


def uneven_tiles(sizes: torch.Tensor, bytes_per_size: int, device: torch.device) -> Iterator[slice]:
    """Cut rows into slices that fit the budget, where row r takes `sizes[r] * bytes_per_size` bytes.

    A row that is too large for the budget gets a tile of its own.
    """
    cumulative_sizes = sizes.cumsum(0).cpu().numpy()
    max_tile_size = budget(device) // bytes_per_size
    start = 0
    while start < len(cumulative_sizes):
        size_before = cumulative_sizes[start - 1] if start else 0
        stop = int(cumulative_sizes.searchsorted(size_before + max_tile_size, "right"))
        stop = max(start + 1, stop)
        yield slice(start, stop)
        start = stop
