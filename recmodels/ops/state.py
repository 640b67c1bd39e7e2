"""State whose size only training finds, such as a count of periods or a sparse matrix's entries.

A module names such a tensor in its `varying_dims`, with the dimensions that vary, and `store` fills it in
place with whatever shape was found. Below a `Resizable` module, loading a state sets those dimensions too, so
a trained state fits a fresh module. A mismatch in any other dimension is an error, as usual.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from recmodels.ops.sparse import SparseRows

VaryingDims = Mapping[str, tuple[int, ...]]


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


class HoldsData(nn.Module):
    """`to(device)` takes along its data: the public attributes that have a `to`, alone or in containers.

    Unlike buffers, they may be sparse matrices or lists of batches, and they are not checkpointed.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0)).device
        data = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        vars(self).update(tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, data))
        return super()._apply(fn, recurse)


class Resizable(nn.Module):
    """In `load_state_dict`, the `varying_dims` of this module and of those below it take the saved sizes."""

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        for path, module in self.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            for name, held in [*module.named_parameters(recurse=False), *buffers]:
                saved = state.get(f"{path}.{name}" if path else name)
                if saved is None or not self._may_take_shape(module, name, saved.shape):
                    continue
                if isinstance(held, nn.Parameter):
                    store(held, saved)
                else:  # a fresh tensor, since a solver's buffer may be a view of its data
                    setattr(module, name, held.new_empty(saved.shape))
        super()._load_from_state_dict(state, prefix, *rest)

    def _may_take_shape(self, module: nn.Module, name: str, shape: torch.Size) -> bool:
        varying = getattr(module, "varying_dims", {}).get(name, ())
        held = getattr(module, name).shape
        return len(held) == len(shape) and all(
            dim in varying or held[dim] == size for dim, size in enumerate(shape)
        )


class SparseBuffer(Resizable):
    """Keeps a sparse matrix in a module's state. It starts with no entries."""

    varying_dims: ClassVar[VaryingDims] = {"columns": (0,), "values": (0,)}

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
