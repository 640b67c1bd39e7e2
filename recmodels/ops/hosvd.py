"""The truncated higher-order SVD of a sparse tensor (De Lathauwer, De Moor and Vandewalle 2000)."""

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

Triple = tuple[int, int, int]
_OVERSAMPLING = 10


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


def left_singular_vectors(matrix: SparseRows, rank: int, iterations: int) -> Tensor:
    """By subspace iteration on matrix @ matrix.T, which is exact once the subspace is the whole space."""
    transposed, width = matrix.transposed(), min(matrix.n_rows, rank + _OVERSAMPLING)
    image = torch.randn(matrix.n_rows, width, dtype=matrix.values.dtype, device=matrix.device)
    for _ in range(iterations if width < matrix.n_rows else 1):
        basis = torch.linalg.qr(image).Q
        image = matrix @ (transposed @ basis)
    rotation = torch.linalg.eigh((basis.T @ image).double()).eigenvectors.flip(1)[:, :rank]
    return torch.nn.functional.pad(basis @ rotation.to(basis.dtype), (0, rank - rotation.shape[1]))
