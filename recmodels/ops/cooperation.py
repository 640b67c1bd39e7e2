"""Divides work among processes that all hold the same data, and that all need the whole result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from recmodels.ops.threads import map_tiles

Tile = TypeVar("Tile")  # One piece of the work, such as a slice of rows.
Result = TypeVar("Result")
_is_cooperating = ContextVar("is_cooperating", default=False)


@contextmanager
def cooperating(enabled: bool = True) -> Iterator[None]:
    """Let this module's functions divide their work among the processes, inside the block.

    Every process must then make the same calls of them. Outside such a block, or if there is only one
    process, each process does all the work itself.
    """
    token = _is_cooperating.set(enabled and dist.is_available() and dist.is_initialized())
    try:
        yield
    finally:
        _is_cooperating.reset(token)


def n_cooperating() -> int:
    """Return the number of processes among which work is divided at present."""
    return dist.get_world_size() if _is_cooperating.get() else 1


def map_across_processes(
    job: Callable[[Tile], Result], tiles: Iterable[Tile], device: torch.device
) -> list[Result]:
    """Return `[job(tile) for tile in tiles]` in every process, with the tiles dealt out round-robin.

    The results travel through the host, and their tensors arrive on `device`.
    """
    n_processes = n_cooperating()
    if n_processes == 1:
        return map_tiles(job, tiles, device)  # This maps within one process, and may use threads.
    tiles = list(tiles)
    rank = dist.get_rank()
    with cooperating(False):
        own_results = map_tiles(job, tiles[rank::n_processes], device)
    by_process: list[Any] = [None] * n_processes
    dist.all_gather_object(by_process, _to_device(own_results, "cpu"))
    by_process = [
        own_results if sender == rank else _to_device(results, device)
        for sender, results in enumerate(by_process)
    ]
    return [by_process[index % n_processes][index // n_processes] for index in range(len(tiles))]


def from_first_process(value: Result) -> Result:
    """Return the first process's `value` in every process. The others get its tensors on the CPU."""
    if n_cooperating() == 1:
        return value
    is_first = dist.get_rank() == 0
    message = [_to_device(value, "cpu") if is_first else None]
    dist.broadcast_object_list(message)
    return value if is_first else message[0]  # type: ignore[return-value]


def _to_device(value: Any, device: torch.device | str) -> Any:
    return tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, value)
