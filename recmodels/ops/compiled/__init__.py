"""Numba kernels for a CPU, which are compiled on first use and cached on disk.

Each replaces plain PyTorch code, which is also the reference that it must match. A caller asks
`is_worthwhile` whether to use a kernel, and runs it with `over_rows`. A kernel's first two arguments are the
range of rows to work on.
"""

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
from recmodels.ops.kernels import are_enabled, needs_gradient
from recmodels.ops.threads import share_among_threads

log = logging.getLogger(__name__)

Argument = Tensor | np.ndarray | float | tuple[Any, ...]

LANES = 16  # A vector operation takes this many floats, and dense rows are padded to a multiple of it.
# The constants below are empirical.
MIN_WORK = 10**6  # Fewer multiplications than this do not repay the time to load Numba.
_EXPECTED_REQUESTS = 40  # A process that serves is assumed to repeat a request's work this often.
_PARTS_PER_THREAD = 4  # With several parts each, one slow part does not keep the other threads waiting.
_FIXED_COST_PER_ROW = 16  # Even an empty row costs about as much as this many entries.

_expected_requests = ContextVar("expected_requests", default=_EXPECTED_REQUESTS)


@contextmanager
def one_request() -> Iterator[None]:
    """Tell `is_worthwhile` that this process answers one request and ends, as a command does."""
    token = _expected_requests.set(1)
    try:
        yield
    finally:
        _expected_requests.reset(token)


def is_worthwhile(work: float, *inputs: Tensor, per_request: bool = False) -> bool:
    """Return whether a kernel can do some work, and whether that work is worth loading Numba for.

    Args:
        work: About how many multiplications it takes.
        *inputs: Its floating-point tensors. They must be float32, on the CPU, and need no gradient.
        per_request: Whether the work recurs with every request to a served model.
    """
    n_repeats = _expected_requests.get() if per_request else 1
    return (
        work * n_repeats >= MIN_WORK
        and all(part.is_cpu and part.dtype == torch.float32 and not needs_gradient(part) for part in inputs)
        and not torch.compiler.is_compiling()
        and are_enabled()  # RECMODELS_KERNELS=0 turns all kernels off.
        and _has_numba()
    )


@cache
def _has_numba() -> bool:
    try:
        import_module(f"{__name__}.simd")  # This module imports Numba and LLVM.
    except Exception as failure:  # A NumPy that is too new raises ImportError, and a broken LLVM OSError.
        log.warning(
            "Numba cannot be loaded (%s). PyTorch's own, slower, operations run instead on the CPU.",
            first_line(failure),
        )
        return False
    return True


def padded(matrix: Tensor, copy: bool = False) -> Tensor:
    """Return a contiguous matrix whose width is padded with zeros to a multiple of `LANES`.

    It may be `matrix` itself, unless `copy` is set.
    """
    n_padding = -matrix.shape[1] % LANES
    if n_padding or copy:
        matrix = pad(matrix, (0, n_padding))
    return matrix.contiguous()


def as_arrays(*arguments: Argument) -> tuple[Argument, ...]:
    """Turn each tensor, even within tuples, into a NumPy array. A contiguous tensor is not copied."""
    return tuple(map(_as_array, arguments))


def _as_array(argument: Argument) -> Argument:
    if isinstance(argument, Tensor):
        return argument.contiguous().numpy(force=argument.requires_grad)
    return as_arrays(*argument) if isinstance(argument, tuple) else argument


def over_rows(name: str, rows: Tensor | int, *arguments: Argument) -> None:
    """Run `kernel(first_row, end_row, *arguments)` over all rows, on as many threads as PyTorch has.

    Args:
        name: The kernel, as "module.function" within this package.
        rows: The number of rows, if they all cost the same. Otherwise their (n_rows + 1,) cumulative cost,
            such as a sparse matrix's offsets.
        *arguments: The kernel's other arguments. A tensor that it writes to must be contiguous.
    """
    kernel = _kernel(name)
    n_rows = rows if isinstance(rows, int) else rows.shape[0] - 1
    arrays = as_arrays(*arguments)
    n_threads = min(torch.get_num_threads(), n_rows // _PARTS_PER_THREAD)
    if n_threads <= 1:
        kernel(0, n_rows, *arrays)
        return
    cuts = _even_cuts(rows, _PARTS_PER_THREAD * n_threads)
    share_among_threads(lambda bounds: kernel(*bounds, *arrays), pairwise(cuts), n_threads)


def _even_cuts(rows: Tensor | int, n_parts: int) -> list[int]:
    """Return the n_parts + 1 bounds of ranges of equal cost. `rows` is as for `over_rows`."""
    if isinstance(rows, int):
        return [rows * part // n_parts for part in range(n_parts + 1)]
    cumulative_cost = np.arange(len(rows)) * _FIXED_COST_PER_ROW + rows.numpy()
    even_costs = np.linspace(cumulative_cost[0], cumulative_cost[-1], n_parts + 1)
    return cumulative_cost.searchsorted(even_costs).tolist()


@cache
def _kernel(name: str) -> Callable[..., None]:
    module_name, function_name = name.split(".")
    return getattr(import_module(f"{__name__}.{module_name}"), function_name)
