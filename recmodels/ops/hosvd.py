"""The truncated higher-order SVD of a sparse tensor (De Lathauwer, De Moor and Vandewalle 2000)."""

from torch import Tensor

from recmodels.ops.sparse import SparseRows
from recmodels.ops.subspace import left_singular_vectors
from recmodels.ops.tiles import tiles

Triple = tuple[int, int, int]

_BYTES_PER_ENTRY = 8  # This allows for float64.


def hosvd(
    cells: tuple[Tensor, Tensor, Tensor], values: Tensor, shape: Triple, ranks: Triple, iterations: int = 8
) -> tuple[Tensor, list[Tensor]]:
    """Decompose the three-way tensor that has `values` at `cells` and 0 elsewhere.

    Args:
        cells: Three (n_cells,) tensors of indices. The cells must be distinct.
        values: (n_cells,) The value of each cell.
        shape: The tensor's shape.
        ranks: The core's shape.
        iterations: The number of subspace iterations for each mode.

    Returns:
        The core, and a (size, rank) factor for each mode. A factor holds the leading left singular vectors
        of its mode's unfolding, and then zero columns if there are fewer of those than its rank.
    """
    factors = []
    for mode in range(3):
        first, second = (other for other in range(3) if other != mode)
        # Empty columns do not affect the left singular vectors, so the unfolding leaves them out.
        fibres, columns = (cells[first].long() * shape[second] + cells[second]).unique(return_inverse=True)
        unfolding = SparseRows.from_pairs(cells[mode], columns, values, (shape[mode], len(fibres)))
        factors.append(left_singular_vectors(unfolding, ranks[mode], iterations))

    # The core is the sum, over the cells, of the value times the outer product of the cell's three rows.
    core = values.new_zeros(ranks[0], ranks[1] * ranks[2])
    entries_per_cell = sum(ranks) + ranks[1] * ranks[2]
    for tile in tiles(len(values), _BYTES_PER_ENTRY * entries_per_cell, values.device):
        a, b, c = (factor[indices[tile]] for factor, indices in zip(factors, cells, strict=True))
        core.addmm_((a * values[tile, None]).T, (b[:, :, None] * c[:, None]).flatten(1))
    return core.view(ranks), factors
