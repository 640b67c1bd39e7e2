"""The dense product of a few queries' vectors with those of every item."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from recmodels.ops.kernels import is_tracked

_MIN_WORK = 10**8  # multiplications; with fewer, converting the tensors costs more than it saves


def all_dots(queries: Tensor, items: Tensor) -> Tensor:
    """`queries @ items.T`. A large one goes to oneDNN, which on AMD's CPUs is twice as quick as MKL."""
    is_large = not torch.compiler.is_compiling() and queries.shape[0] * items.numel() >= _MIN_WORK
    is_plain = is_large and queries.is_cpu and queries.dtype == torch.float32
    if is_plain and not (is_tracked(queries) or is_tracked(items)) and torch.backends.mkldnn.is_available():
        return linear(queries.to_mkldnn(), items.detach()).to_dense()
    return linear(queries, items)
