"""State whose size only training finds, such as a count of periods or a sparse matrix's entries.

A module declares such a tensor with any shape, and `store` fills it in place with whatever shape was found.
A `Resizable` module does the same when it loads a state, so a trained state fits a fresh module.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recmodels.ops.sparse import SparseRows


@torch.no_grad()
def store(target: Tensor, value: Tensor) -> None:
    """`target.copy_(value)`, for a parameter or a buffer that may have to take another shape first."""
    if target.shape != value.shape:
        is_trainable = target.requires_grad
        target.requires_grad_(False).resize_(value.shape).requires_grad_(is_trainable)
    target.copy_(value)


def buffer(value: Tensor) -> Tensor:
    """`nn.Buffer`, typed as the plain tensor that it is."""
    return nn.Buffer(value)


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return buffer(torch.zeros(shape, dtype=dtype))


class Resizable(nn.Module):
    """In `load_state_dict`, every tensor in or below this module takes the shape that was saved."""

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        for name, parameter in self.named_parameters():
            if prefix + name in state:
                store(parameter, state[prefix + name])
        for name, held in list(self.named_buffers(remove_duplicate=False)):
            if prefix + name in state:  # a fresh tensor, since a solver's buffer may be a view of its data
                owner, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(owner), attribute, held.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *rest)


class SparseBuffer(Resizable):
    """Keeps a sparse matrix in a module's state. It starts with no entries."""

    def __init__(self, n_rows: int, n_columns: int, trainable: bool = False) -> None:
        super().__init__()
        self.n_columns = n_columns
        self.offsets, self.columns = zeros(n_rows + 1, dtype=torch.int32), zeros(0, dtype=torch.int32)
        self.values = nn.Parameter(torch.zeros(0)) if trainable else zeros(0)
        self._transposed: tuple[Tensor, SparseRows] | None = None  # with the values that it was made from

    @property
    def matrix(self) -> SparseRows:
        return SparseRows(self.offsets, self.columns, self.values, self.n_columns)

    @property
    def transposed(self) -> SparseRows:
        """Kept from call to call, so it is not for a trainable matrix."""
        known = self._transposed
        if known is None or known[0] is not self.values:
            known = self._transposed = self.values, self.matrix.transposed()
        return known[1]

    def store(self, matrix: SparseRows) -> None:
        self._transposed = None
        for name in "offsets", "columns", "values":
            store(getattr(self, name), getattr(matrix, name))
