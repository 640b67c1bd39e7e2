"""Gathers from a vector by index, and sums into one.

PyTorch does both on a single core of a CPU, so long inputs go to Numba kernels that use every core. Those
check no bounds, and take no negative index.
"""

from torch import Tensor

from recmodels.ops import compiled

# These are empirical. Shorter inputs take PyTorch only a few milliseconds.
_MIN_INDICES = 2**21
# Threads sum into separate vectors, which are then added up. Each must take many values for each of its sums.
_MAX_PARTIAL_SUMS = 64
_MIN_VALUES_PER_SUM = 8


def take(vector: Tensor, indices: slice | Tensor) -> Tensor:
    """Return `vector[indices]`, where `indices` is a slice or an (n,) tensor."""
    if isinstance(indices, slice):
        return vector[indices]
    if not _suits_kernel(vector, indices):
        return vector.index_select(0, indices)  # This is about twice as quick as indexing.
    taken = vector.new_empty(len(indices))
    compiled.over_rows("indexing.take", len(indices), vector, indices, taken)
    return taken


def add_taken(target: Tensor, vector: Tensor, indices: Tensor) -> Tensor:
    """Add `vector[indices]` to the contiguous (n,) `target` in place, and return `target`."""
    if not _suits_kernel(vector, indices):
        return target.add_(vector.index_select(0, indices))
    compiled.over_rows("indexing.add_taken", len(indices), vector, indices, target)
    return target


def multiply_by_taken(target: Tensor, vector: Tensor, indices: Tensor) -> Tensor:
    """Multiply the contiguous (n,) `target` by `vector[indices]` in place, and return `target`."""
    if not _suits_kernel(vector, indices):
        return target.mul_(vector.index_select(0, indices))
    compiled.over_rows("indexing.multiply_by_taken", len(indices), vector, indices, target)
    return target


def sums_by_index(values: Tensor, indices: Tensor, n_sums: int) -> Tensor:
    """Return (n_sums,) totals, each of which adds up the (n,) `values` that have its index in `indices`."""
    if not _suits_kernel(values, indices):
        return values.new_zeros(n_sums).index_add_(0, indices, values)
    # The number of parts does not depend on that of the threads, so neither does the rounding.
    n_parts = max(1, min(_MAX_PARTIAL_SUMS, len(values) // (_MIN_VALUES_PER_SUM * n_sums)))
    partial_sums = values.new_zeros(n_parts, n_sums)
    compiled.over_rows("indexing.partial_sums", n_parts, values, indices, partial_sums)
    return partial_sums[0] if n_parts == 1 else partial_sums.sum(0)


def _suits_kernel(vector: Tensor, indices: Tensor) -> bool:
    n_indices = indices.shape[0]
    if n_indices < _MIN_INDICES or vector.ndim != 1 or not vector.is_cpu:
        return False
    floats = [vector] if vector.is_floating_point() else []
    return compiled.is_worthwhile(n_indices, *floats)
