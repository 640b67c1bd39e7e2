"""CPU kernels, compiled by Numba on first use and cached. Each has a PyTorch form, which is its oracle."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.errors import first_line
from recmodels.ops.kernels import are_enabled, is_tracked
from recmodels.ops.threads import on_each_thread

log = logging.getLogger(__name__)

Argument = Tensor | np.ndarray | float | tuple[Any, ...]

LANES = 16  # floats in one vector operation; a kernel's rows are padded to a multiple of it
LEAST_WORK = 10**6  # multiplications; fewer are not worth loading Numba for
_REQUESTS = 40  # a process that serves repeats a request's work at least so often
_PARTS_PER_THREAD = 4  # so that one slow part does not keep the other threads waiting
_requests = ContextVar("requests", default=_REQUESTS)


@contextmanager
def one_request() -> Iterator[None]:
    """For a process that answers once and ends, as a command does."""
    token = _requests.set(1)
    try:
        yield
    finally:
        _requests.reset(token)


def pays(work: float, *inputs: Tensor, per_request: bool = False) -> bool:
    """Whether to give a kernel this many multiplications on these floats."""
    return (
        work * (_requests.get() if per_request else 1) >= LEAST_WORK
        and all(part.is_cpu and part.dtype == torch.float32 and not is_tracked(part) for part in inputs)
        and not torch.compiler.is_compiling()
        and are_enabled()
        and _has_numba()
    )


@cache
def _has_numba() -> bool:
    try:
        import_module(f"{__name__}.lanes")
    except Exception as failure:  # a NumPy that is too new raises ImportError, and a broken LLVM OSError
        log.warning(
            "Numba cannot be loaded (%s). PyTorch's own, slower, operations run instead on the CPU.",
            first_line(failure),
        )
        return False
    return True


def padded(matrix: Tensor, copy: bool = False) -> Tensor:
    spare = -matrix.shape[1] % LANES
    return (pad(matrix, (0, spare)) if spare or copy else matrix).contiguous()


def as_arrays(*arguments: Argument) -> tuple[Argument, ...]:
    """With an array for each tensor, also within tuples. It shares the memory of a contiguous tensor."""
    return tuple(map(_as_array, arguments))


def _as_array(argument: Argument) -> Argument:
    if isinstance(argument, Tensor):
        return argument.contiguous().numpy(force=argument.requires_grad)
    return as_arrays(*argument) if isinstance(argument, tuple) else argument


def over_rows(name: str, rows: Tensor | int, *arguments: Argument) -> None:
    """Call the kernel `module.function(first row, last row, *arguments)` on as many threads as PyTorch has.

    `rows` is their number if they cost alike, and otherwise their running cost, such as a matrix's offsets.
    """
    kernel, n_rows = _kernel(name), rows if isinstance(rows, int) else rows.shape[0] - 1
    arrays = as_arrays(*arguments)
    if (threads := min(torch.get_num_threads(), n_rows // _PARTS_PER_THREAD)) <= 1:
        kernel(0, n_rows, *arrays)
        return
    cost = np.arange(n_rows + 1) * LANES + (0 if isinstance(rows, int) else rows.numpy())
    cuts = cost.searchsorted(np.linspace(cost[0], cost[-1], _PARTS_PER_THREAD * threads + 1))
    parts = iter(list(pairwise(cuts.tolist())))

    def work() -> None:
        for first, last in parts:
            kernel(first, last, *arrays)

    on_each_thread(work, threads)


@cache
def _kernel(name: str) -> Callable[..., None]:
    module, function = name.split(".")
    return getattr(import_module(f"{__name__}.{module}"), function)
