"""PyTorch's deterministic algorithms, for the length of a block."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from recmodels.process_state import shared_by_threads

_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Use only the algorithms that give the same bits in every run. An operator that has none raises."""
    with _strict_mode(), _cublas_excused() if _cublas_is_suspect(device) else nullcontext():
        yield


@shared_by_threads
def _strict_mode() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    was_set = _CUBLAS_WORKSPACE in os.environ
    os.environ.setdefault(_CUBLAS_WORKSPACE, ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
    if not was_set:
        del os.environ[_CUBLAS_WORKSPACE]


def _cublas_is_suspect(device: torch.device) -> bool:
    """Older PyTorch refuses every matrix product, unless the variable was set before the process's first."""
    if torch.is_deterministic_algorithms_warn_only_enabled():  # another thread has found so already
        return True
    square = torch.ones(2, 2, device=device)
    try:
        square.mm(square)
    except RuntimeError as error:
        if _CUBLAS_WORKSPACE not in str(error):
            raise
        return True
    return False


@shared_by_threads
def _cublas_excused() -> Iterator[None]:
    """cuBLAS varies only when several streams share a workspace, and a fit uses one stream."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{_CUBLAS_WORKSPACE}")
        warnings.filterwarnings("error", ".*(not have a deterministic|non-deterministic algorithm)")
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield
        torch.use_deterministic_algorithms(True)
