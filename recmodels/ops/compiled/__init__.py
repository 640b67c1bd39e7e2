"""CPU kernels, compiled by Numba on first use and cached. Each has a PyTorch form, which is its oracle."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops.sparse import SparseRows

LANES = 16  # floats in one vector operation; a kernel's rows are padded to a multiple of it
LEAST_WORK = 10**6  # less is not worth loading Numba for


def pays(rows: SparseRows, features: Tensor) -> bool:
    width = features.shape[1]
    is_large = (rows.n_entries + rows.n_rows * width) * width >= LEAST_WORK
    is_plain = (
        features.is_cpu
        and features.dtype == torch.float32
        and not (torch.is_grad_enabled() and features.requires_grad)
    )
    return is_large and is_plain and os.environ.get("RECMODELS_KERNELS") != "0" and bool(find_spec("numba"))


def padded(matrix: Tensor) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % LANES)).contiguous()


def over_rows(kernel: Callable[..., None], rows: SparseRows, *tensors: Tensor | int) -> None:
    """Call `kernel(first row, last row, offsets, columns, values, ...)` on as many threads as PyTorch has."""
    given = rows.offsets, rows.columns, rows.values, *tensors
    arrays = [part.detach().contiguous().numpy() if isinstance(part, Tensor) else part for part in given]
    if (threads := torch.get_num_threads()) == 1:
        return kernel(0, rows.n_rows, *arrays)
    work = rows.offsets.double() + 2 * LANES * torch.arange(rows.n_rows + 1)  # a row costs as some entries do
    cuts = torch.searchsorted(
        work, torch.linspace(0, float(work[-1]), 4 * threads + 1, dtype=work.dtype)[:-1]
    ).tolist()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda share: kernel(*share, *arrays), pairwise([*cuts, rows.n_rows])))
    return None
