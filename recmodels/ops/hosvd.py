"""The truncated higher-order SVD of a sparse tensor (De Lathauwer, De Moor and Vandewalle 2000)."""

from torch import Tensor

from recmodels.ops.sparse import SparseRows
from recmodels.ops.subspace import left_singular_vectors
from recmodels.ops.tiles import tiles

Triple = tuple[int, int, int]


def hosvd(
    cells: tuple[Tensor, Tensor, Tensor], values: Tensor, shape: Triple, ranks: Triple, iterations: int = 8
) -> tuple[Tensor, list[Tensor]]:
    """The core and the three factors of the tensor that has `values` at the distinct `cells` and 0 elsewhere.

    Each factor holds the leading left singular vectors of its mode's unfolding, and then zero columns if
    there are fewer of those than its rank.
    """
    factors = []
    for mode in range(3):
        first, second = (other for other in range(3) if other != mode)
        # Empty columns do not affect the left singular vectors, so the unfolding leaves them out.
        fibres, columns = (cells[first].long() * shape[second] + cells[second]).unique(return_inverse=True)
        unfolding = SparseRows.from_pairs(cells[mode], columns, values, (shape[mode], len(fibres)))
        factors.append(left_singular_vectors(unfolding, ranks[mode], iterations))

    core = values.new_zeros(ranks[0], ranks[1] * ranks[2])
    for tile in tiles(len(values), 8 * (sum(ranks) + ranks[1] * ranks[2]), values.device):
        a, b, c = (factor[index[tile]] for factor, index in zip(factors, cells, strict=True))
        core.addmm_((a * values[tile, None]).T, (b[:, :, None] * c[:, None]).flatten(1))
    return core.view(ranks), factors
