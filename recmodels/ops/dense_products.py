"""The dense product of a few queries' vectors with those of every item."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from recmodels.ops.kernels import needs_gradient

# This is empirical. With fewer multiplications, converting the tensors for oneDNN costs more than it saves.
_MIN_WORK = 10**8


def all_dots(queries: Tensor, items: Tensor) -> Tensor:
    """Return `queries @ items.T`, for (n_queries, width) `queries` and (n_items, width) `items`.

    A large product on a CPU goes to oneDNN, which on AMD's processors is twice as quick as MKL.
    """
    uses_onednn = (
        not torch.compiler.is_compiling()
        and queries.shape[0] * items.numel() >= _MIN_WORK
        and queries.is_cpu
        and queries.dtype == torch.float32
        and not needs_gradient(queries)
        and not needs_gradient(items)
        and torch.backends.mkldnn.is_available()
    )
    if uses_onednn:
        return linear(queries.to_mkldnn(), items.detach()).to_dense()
    return linear(queries, items)
