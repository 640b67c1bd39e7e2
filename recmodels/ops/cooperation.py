"""Dividing work among processes that all hold the same data, and that all need the whole result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from recmodels.ops.threads import map_tiles

Tile = TypeVar("Tile")
Result = TypeVar("Result")
_is_cooperating = ContextVar("is_cooperating", default=False)


@contextmanager
def cooperating(is_on: bool = True) -> Iterator[None]:
    """Inside the block, every process must make the same calls of this module's functions.

    Outside it, or in a single process, they do all the work themselves.
    """
    token = _is_cooperating.set(is_on and dist.is_available() and dist.is_initialized())
    try:
        yield
    finally:
        _is_cooperating.reset(token)


def n_cooperating() -> int:
    return dist.get_world_size() if _is_cooperating.get() else 1


def map_across_processes(
    job: Callable[[Tile], Result], tiles: Iterable[Tile], device: torch.device
) -> list[Result]:
    """As `map_tiles`, with the tiles dealt out to the processes in turn. Results travel through the host."""
    if (count := n_cooperating()) == 1:
        return map_tiles(job, tiles, device)
    tiles, rank = list(tiles), dist.get_rank()
    with cooperating(False):
        own = map_tiles(job, tiles[rank::count], device)
    by_process: list[Any] = [None] * count
    dist.all_gather_object(by_process, _moved(own, "cpu"))
    by_process = [own if sender == rank else _moved(part, device) for sender, part in enumerate(by_process)]
    return [by_process[number % count][number // count] for number in range(len(tiles))]


def from_first_process(value: Result) -> Result:
    """The first process's `value`. The other processes get its tensors on the host."""
    if n_cooperating() == 1:
        return value
    is_first = dist.get_rank() == 0
    message = [_moved(value, "cpu") if is_first else None]
    dist.broadcast_object_list(message)
    return value if is_first else message[0]  # type: ignore[return-value]


def _moved(value: Any, device: torch.device | str) -> Any:
    return tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, value)
