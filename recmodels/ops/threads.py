"""Work on several of a CPU's cores, beyond what PyTorch's own operators spread over them."""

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
_MAX_WORKERS = 8  # each takes a tile's memory, and they share one interpreter
_ThreadBody = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def map_tiles(job: Callable[[Tile], Result], tiles: Iterable[Tile], device: torch.device) -> list[Result]:
    """`job` of each tile, in order. It must draw no random numbers, and write only to its own rows.

    On a CPU, tiles run side by side, since many of a tile's steps use only one core.
    """
    tiles, threads = list(tiles), torch.get_num_threads()
    workers = min(threads, _MAX_WORKERS, len(tiles) // 2)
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


def on_each_thread(work: Callable[[], None], n_threads: int) -> None:
    """Call `work`, which must release the interpreter's lock, on up to `n_threads` threads at once.

    They are those of PyTorch's OpenMP team. Its threads spin for some milliseconds after each operator, so
    threads of our own would find every core taken.
    """
    failures: list[BaseException] = []

    def guarded(_: object) -> None:
        try:
            work()
        except BaseException as failure:  # it cannot pass through OpenMP
            failures.append(failure)

    if start_team := _openmp_parallel():
        start_team(_ThreadBody(guarded), None, n_threads, 0)
    else:
        with ThreadPoolExecutor(n_threads) as pool:
            pool.map(guarded, range(n_threads))
    if failures:
        raise failures[0]


@cache
def _openmp_parallel() -> Any:
    """What `#pragma omp parallel` calls, in the library that PyTorch is linked to. Linux builds have it."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
