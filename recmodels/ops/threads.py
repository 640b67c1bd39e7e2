"""Runs work on several CPU cores, where PyTorch's own operators would use only one."""

import ctypes
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from threading import Barrier
from typing import Any, TypeVar

import torch

Tile = TypeVar("Tile")
Result = TypeVar("Result")
_ThreadBody = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_MAX_WORKERS = 8  # This is empirical. Each worker holds a tile in memory, and all compete for the GIL.
_MIN_TILES_PER_WORKER = 2


def map_tiles(job: Callable[[Tile], Result], tiles: Iterable[Tile], device: torch.device) -> list[Result]:
    """Return `[job(tile) for tile in tiles]`, where a tile stands for some rows of a large computation.

    On a CPU several tiles run at once, since many of a tile's steps use only one core. So `job` must draw
    no random numbers, and must write only to its own rows.
    """
    tiles = list(tiles)
    n_threads = torch.get_num_threads()
    n_workers = min(n_threads, _MAX_WORKERS, len(tiles) // _MIN_TILES_PER_WORKER)
    if n_workers < 2 or device.type != "cpu" or not torch.backends.openmp.is_available():
        return [job(tile) for tile in tiles]
    # A new thread inherits none of these three from its caller.
    context = copy_context()
    has_grad = torch.is_grad_enabled()
    is_inference = torch.is_inference_mode_enabled()
    all_set_up = Barrier(n_workers)

    def set_up_worker(_: int) -> None:
        torch.get_num_threads()  # A thread's first call applies the default, which would undo the next line.
        torch.set_num_threads(n_threads // n_workers)
        all_set_up.wait()  # Waiting makes sure that each worker gets one of these calls.

    def run_tile(tile: Tile) -> Result:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
            return context.copy().run(job, tile)

    with ThreadPoolExecutor(n_workers) as pool:
        try:
            list(pool.map(set_up_worker, range(n_workers)))
        finally:
            all_set_up.abort()
            # Each thread has its own count, but the last one that was set is the default for new threads.
            torch.set_num_threads(n_threads)
        return list(pool.map(run_tile, tiles))


def share_among_threads(job: Callable[[Tile], None], tiles: Iterable[Tile], n_threads: int) -> None:
    """Call `job`, which must release the GIL, on each tile. A tile goes to whichever thread is free first."""
    remaining = iter(list(tiles))  # Unlike a generator, a list's iterator is safe to share among threads.

    def work() -> None:
        for tile in remaining:
            job(tile)

    on_each_thread(work, n_threads)


def on_each_thread(work: Callable[[], None], n_threads: int) -> None:
    """Call `work`, which must release the GIL, on up to `n_threads` threads at once.

    Where possible these are PyTorch's OpenMP threads. They spin for some milliseconds after each operator,
    so threads of our own would find every core taken.
    """
    failures: list[BaseException] = []

    def work_and_record_failure(_: object) -> None:
        try:
            work()
        except BaseException as failure:  # An exception cannot pass through OpenMP.
            failures.append(failure)

    run_in_parallel = _openmp_parallel()
    if run_in_parallel:
        # The arguments are the function, its argument, the number of threads, and flags.
        run_in_parallel(_ThreadBody(work_and_record_failure), None, n_threads, 0)
    else:
        with ThreadPoolExecutor(n_threads) as pool:
            pool.map(work_and_record_failure, range(n_threads))
    if failures:
        raise failures[0]


@cache
def _openmp_parallel() -> Any:
    """Return the function behind `#pragma omp parallel` in PyTorch's OpenMP, if any. Linux builds have it."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
