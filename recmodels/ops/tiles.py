"""One memory budget for everything that is computed in tiles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# Small tiles suit a CPU's caches; a GPU needs large ones to stay busy.
_CPU_BUDGET = 96 * 2**20
_GPU_BUDGET = 2**30
_chosen_budget: ContextVar[int | None] = ContextVar("tile_budget", default=None)


@contextmanager
def tile_budget(n_bytes: int | None) -> Iterator[None]:
    """Give each tile `n_bytes` inside the block; None keeps the device's default."""
    token = _chosen_budget.set(n_bytes)
    try:
        yield
    finally:
        _chosen_budget.reset(token)


def budget(device: torch.device) -> int:
    return _chosen_budget.get() or (_CPU_BUDGET if device.type == "cpu" else _GPU_BUDGET)


def tiles(n_rows: int, bytes_per_row: int, device: torch.device, multiple: int = 1) -> Iterator[slice]:
    """Cut `n_rows` into slices that fit the budget. Zero rows give one empty slice, so `cat` always works.

    Where there is room, their height is a `multiple`, as suits the columns of a table for vector operations.
    """
    if torch.compiler.is_compiling():  # as for ONNX, where the number of rows is open
        yield slice(None)
        return
    height = max(1, budget(device) // max(1, bytes_per_row))
    height = height - height % multiple or height
    for start in range(0, max(1, n_rows), height):
        yield slice(start, min(start + height, n_rows))


def in_tiles(
    function: Callable[..., torch.Tensor], bytes_per_row: int, *inputs: torch.Tensor
) -> torch.Tensor:
    """`function(*inputs)`, computed for a tile of the inputs' rows at a time."""
    parts = list(tiles(inputs[0].shape[0], bytes_per_row, inputs[0].device))
    if len(parts) == 1:
        return function(*inputs)
    return torch.cat([function(*(tensor[tile] for tensor in inputs)) for tile in parts])


def uneven_tiles(sizes: torch.Tensor, bytes_per_size: int, device: torch.device) -> Iterator[slice]:
    """As `tiles`, for rows of these `sizes`. A row that is too large for the budget is a tile of its own."""
    ends, room = sizes.cumsum(0).cpu().numpy(), budget(device) // bytes_per_size
    start = 0
    while start < len(ends):
        stop = max(start + 1, int(ends.searchsorted((ends[start - 1] if start else 0) + room, "right")))
        yield slice(start, stop)
        start = stop
