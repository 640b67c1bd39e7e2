"""Tiles side by side on a CPU. Many of a tile's steps use one core, and the rest leave cores spinning."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from threading import Barrier
from typing import TypeVar

import torch

Tile = TypeVar("Tile")
Result = TypeVar("Result")
_MOST_WORKERS = 8  # each takes a tile's memory, and they share one interpreter


def map_tiles(job: Callable[[Tile], Result], tiles: Iterable[Tile], device: torch.device) -> list[Result]:
    """`job` of each tile, in order. It must draw no random numbers, and write only to its own rows."""
    tiles, threads = list(tiles), torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS, len(tiles) // 2)
    if workers < 2 or device.type != "cpu" or not torch.backends.openmp.is_available():
        return [job(tile) for tile in tiles]
    context, has_grad, is_inference = (
        copy_context(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
    )
    ready = Barrier(workers)

    def take_cores(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes the default, and would undo the next line
        torch.set_num_threads(threads // workers)
        ready.wait()

    def work(tile: Tile) -> Result:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
            return context.copy().run(job, tile)

    with ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(take_cores, range(workers)))
        finally:
            ready.abort()
            torch.set_num_threads(threads)  # the count is a thread's own, but the last one set is the default
        return list(pool.map(work, tiles))
