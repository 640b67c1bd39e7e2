"""The dot products between two sets of vectors, such as those of some queries and of every item."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from recmodels.ops.kernels import needs_gradient

# This is empirical. With fewer multiplications, setting up oneDNN's product costs more than it saves.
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
        # This is the operator that torch.compile emits. Unlike `to_mkldnn`, it copies neither the queries nor
        # the result. Its last four arguments say that there is no bias and no activation.
        weights = items.detach().contiguous()
        return torch.ops.mkldnn._linear_pointwise(queries.detach(), weights, None, "none", [], "")
    return linear(queries, items)
