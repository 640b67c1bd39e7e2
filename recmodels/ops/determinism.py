"""Turns on PyTorch's deterministic algorithms for the length of a block.

The setting is global to the process. `shared_by_threads` works as `contextmanager` does, but of overlapping
blocks only the first to enter makes the change, and only the last to leave undoes it.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from recmodels.process_state import shared_by_threads

_CUBLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"
_CUBLAS_WORKSPACE = ":4096:8"  # This is one of the two values that PyTorch accepts as deterministic.


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Use only the algorithms that give the same bits in every run. An operator that has none raises."""
    with _strict_mode():
        # Whether matrix products are refused shows only once deterministic algorithms are on.
        exemption = _cublas_allowed() if _refuses_cublas(device) else nullcontext()
        with exemption:
            yield


@shared_by_threads
def _strict_mode() -> Iterator[None]:
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    had_variable = _CUBLAS_VARIABLE in os.environ
    os.environ.setdefault(_CUBLAS_VARIABLE, _CUBLAS_WORKSPACE)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
    if not had_variable:
        del os.environ[_CUBLAS_VARIABLE]


def _refuses_cublas(device: torch.device) -> bool:
    """Return whether PyTorch refuses matrix products as not deterministic.

    Older versions do so unless the cuBLAS variable was set before the process's first product.
    """
    if torch.is_deterministic_algorithms_warn_only_enabled():  # Another thread is in `_cublas_allowed`.
        return True
    square = torch.ones(2, 2, device=device)
    try:
        square.mm(square)
    except RuntimeError as error:
        if _CUBLAS_VARIABLE not in str(error):
            raise
        return True
    return False


@shared_by_threads
def _cublas_allowed() -> Iterator[None]:
    """Allow cuBLAS, while any other operator that is not deterministic still raises.

    That is safe, since cuBLAS varies only when several streams use one workspace, and a fit has one stream.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{_CUBLAS_VARIABLE}")
        warnings.filterwarnings("error", ".*(not have a deterministic|non-deterministic algorithm)")
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield
        torch.use_deterministic_algorithms(True)
