"""Full float32 arithmetic, whatever the caller has chosen for their own networks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch

from recmodels.process_state import shared_by_threads

_HAS_BACKEND_PRECISION = torch.__version__ >= "2.9"


@contextmanager
def full_precision() -> Iterator[None]:
    """A block or a function in float32. TF32 and autocast keep three digits, too few for a factorization."""
    with _float32_everywhere(), _without_autocast("cpu"), _without_autocast("cuda"):
        yield


def _without_autocast(kind: str) -> AbstractContextManager[object]:
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


@shared_by_threads
def _float32_everywhere() -> Iterator[None]:
    # From PyTorch 2.9, each back end has its own setting too. If one was set, the overall one cannot be read.
    matmuls = (getattr(backend, "matmul", None) for backend in (torch.backends.cuda, torch.backends.mkldnn))
    own = [(matmul, matmul.fp32_precision) for matmul in matmuls if matmul and _HAS_BACKEND_PRECISION]
    overall, dtype = "highest", torch.get_default_dtype()
    with suppress(RuntimeError):
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    torch.set_default_dtype(torch.float32)
    yield
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(overall)
    for matmul, precision in own:
        matmul.fp32_precision = precision
