"""Enforces full float32 arithmetic, whatever the caller has chosen for their own networks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch

from recmodels.process_state import shared_by_threads

# From this version on, each back end has a precision setting of its own, beside the overall one.
_HAS_BACKEND_PRECISION = torch.__version__ >= "2.9"


@contextmanager
def full_precision() -> Iterator[None]:
    """Run a block, or a decorated function, in float32 with neither TF32 nor autocast.

    Those keep about three digits, which is too few for a matrix factorization.
    """
    with _float32_everywhere(), _without_autocast("cpu"), _without_autocast("cuda"):
        yield


def _without_autocast(device_type: str) -> AbstractContextManager[object]:
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


# This makes a context manager. Of blocks that overlap, the first to enter runs the code before the `yield`,
# and the last to leave runs the rest, even after an error.
@shared_by_threads
def _float32_everywhere() -> Iterator[None]:
    old_backend_precisions = []
    for backend in torch.backends.cuda, torch.backends.mkldnn:
        matmul = getattr(backend, "matmul", None)
        if matmul and _HAS_BACKEND_PRECISION:
            old_backend_precisions.append((matmul, matmul.fp32_precision))
    old_dtype = torch.get_default_dtype()
    old_precision = "highest"
    with suppress(RuntimeError):  # The overall setting cannot be read once a back end's own has been set.
        old_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    torch.set_default_dtype(torch.float32)
    yield
    torch.set_default_dtype(old_dtype)
    torch.set_float32_matmul_precision(old_precision)
    for matmul, precision in old_backend_precisions:
        matmul.fp32_precision = precision
