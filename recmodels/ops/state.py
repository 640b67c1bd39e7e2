"""Parameters and buffers whose size only training finds, such as the entries of a sparse matrix.

A module lists such a tensor in its `varying_dims`, with the dimensions that vary, and `store` fills it in
place with whatever shape was found. Under a `Resizable` module, `load_state_dict` resizes those dimensions
too, so that a trained state fits a fresh module. A mismatch in any other dimension is an error, as usual.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from recmodels.ops.sparse import SparseRows

# This maps the name of a parameter or buffer to the dimensions whose size may vary.
VaryingDims = Mapping[str, tuple[int, ...]]


@torch.no_grad()
def store(target: Tensor, value: Tensor) -> None:
    """Copy a value into a parameter or a buffer, which is first resized in place if its shape differs.

    Args:
        target: The parameter or buffer. It keeps its identity, type and device.
        value: A tensor of any shape.

    Example:
        >>> weights = nn.Parameter(torch.zeros(0))
        >>> store(weights, torch.ones(3))
        >>> weights.tolist()
        [1.0, 1.0, 1.0]
    """
    if target.shape != value.shape:
        # `resize_` would not do: PyTorch cannot grow memory that it has ever shared with NumPy.
        target.set_(target.new_empty(value.shape))  # type: ignore[call-overload]
    target.copy_(value)


def buffer(value: Tensor) -> Tensor:
    """Return `nn.Buffer(value)`, annotated as the plain tensor that it is."""
    return nn.Buffer(value)


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a buffer of zeros, which is registered when it is assigned to a module."""
    return buffer(torch.zeros(shape, dtype=dtype))


class HoldsData(nn.Module):
    """A module whose `to(device)` also moves each public attribute that has a `to`, even inside containers.

    Unlike buffers, such attributes may be sparse matrices or lists of batches, and are not checkpointed.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0)).device
        data = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        moved = tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, data)
        vars(self).update(moved)
        return super()._apply(fn, recurse)


class Resizable(nn.Module):
    """A module whose `load_state_dict` resizes its own and its submodules' `varying_dims` as saved."""

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        for path, module in self.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
            parameters = module.named_parameters(recurse=False)
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            for name, current in [*parameters, *buffers]:
                saved = state.get(f"{path}.{name}" if path else name)
                if saved is None or not self._may_take_shape(module, name, saved.shape):
                    continue
                if isinstance(current, nn.Parameter):
                    store(current, saved)
                else:  # A buffer is replaced, not overwritten, since it may be a view of training data.
                    setattr(module, name, current.new_empty(saved.shape))
        super()._load_from_state_dict(state, prefix, *rest)

    def _may_take_shape(self, module: nn.Module, name: str, shape: torch.Size) -> bool:
        """Return whether `shape` differs from that of the module's tensor only in dimensions that vary."""
        varying = getattr(module, "varying_dims", {}).get(name, ())
        current_shape = getattr(module, name).shape
        if len(current_shape) != len(shape):
            return False
        return all(dim in varying or current_shape[dim] == size for dim, size in enumerate(shape))


class SparseBuffer(Resizable):
    """Keeps a sparse matrix in a module's state. It starts with no entries."""

    varying_dims: ClassVar[VaryingDims] = {"columns": (0,), "values": (0,)}

    def __init__(self, n_rows: int, n_columns: int, trainable: bool = False) -> None:
        super().__init__()
        self.n_columns = n_columns
        self.offsets = zeros(n_rows + 1, dtype=torch.int32)
        self.columns = zeros(0, dtype=torch.int32)
        self.values = nn.Parameter(torch.zeros(0)) if trainable else zeros(0)
        # This pairs the values with the transpose that was made from them. Moving or loading replaces them.
        self._transposed: tuple[Tensor, SparseRows] | None = None

    @property
    def matrix(self) -> SparseRows:
        return SparseRows(self.offsets, self.columns, self.values, self.n_columns)

    @property
    def transposed(self) -> SparseRows:
        """The transpose. It is cached, so it does not follow the updates of a trainable matrix."""
        cached = self._transposed
        if cached is None or cached[0] is not self.values:
            cached = self.values, self.matrix.transposed()
            self._transposed = cached
        return cached[1]

    def store(self, matrix: SparseRows) -> None:
        """Replace the contents by a copy of `matrix`."""
        self._transposed = None
        store(self.offsets, matrix.offsets)
        store(self.columns, matrix.columns)
        store(self.values, matrix.values)
