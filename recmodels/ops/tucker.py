"""The Tucker decomposition of any sparse three-way tensor, fitted to its stored cells."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.errors import require
from recmodels.ops import random
from recmodels.ops.hosvd import hosvd
from recmodels.ops.least_squares import conjugate_gradients, ridge
from recmodels.ops.precision import full_precision
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

_CONJUGATE_GRADIENT_STEPS = 8  # This is empirical. More steps solve for the core more exactly, and cost time.
_MIN_SCALE = 1e-30  # This keeps a tensor of zeros from being divided by 0.
_BYTES_PER_PRODUCT = 16  # This estimates the working memory for one entry of a cell's outer product.


class Decomposition(NamedTuple):
    """The tensor X_ijk = sum_abc core_abc * factors[0]_ia * factors[1]_jb * factors[2]_kc."""

    core: Tensor  # Its shape is the three ranks.
    factors: list[Tensor]  # Each mode has a (size, rank) matrix.

    def at(self, cells: Sequence[Tensor] | Tensor) -> Tensor:
        """Evaluate the tensor at some cells, without building it.

        Args:
            cells: (3, n) indices, or three (n,) tensors of them.

        Returns:
            The (n,) values.

        Example:
            >>> twos = Decomposition(torch.full((1, 1, 1), 2.0), [torch.ones(4, 1)] * 3)
            >>> twos.at(torch.tensor([[0, 3], [1, 1], [2, 0]]))
            tensor([2., 2.])
        """
        return (_features(self, cells, mode=0) * self.factors[0][cells[0]]).sum(1)


@torch.no_grad()
@full_precision()
def tucker(
    tensor: Tensor, ranks: Sequence[int], *, iterations: int = 30, penalty: float = 0.1, seed: int = 0
) -> Decomposition:
    """Complete a sparse tensor by a Tucker decomposition, which is fitted by alternating least squares.

    Only the stored cells are fitted. A stored zero is a value, and a cell that is not stored is missing.

    Args:
        tensor: A sparse COO tensor of shape (I, J, K), on any device. Repeated cells add up.
        ranks: The core's shape (A, B, C).
        iterations: The number of rounds, which start from the truncated higher-order SVD (HOSVD). With 0 the
            result is the HOSVD itself, which takes missing cells as zeros and has orthonormal factors.
        penalty: The weight on the squared norms of the core and the factors, for values that are scaled to a
            mean square of 1.
        seed: The seed of the HOSVD's subspace iteration.

    Returns:
        The (A, B, C) `core`, and the `factors` of shapes (I, A), (J, B) and (K, C). They are float64 if the
        tensor is, and otherwise float32. The result's method `at` evaluates any cells.

    Example:
        >>> dense = torch.ones(6, 5, 4)
        >>> dense[0, 0, 0] = 0  # `to_sparse` does not store this cell.
        >>> result = tucker(dense.to_sparse(), ranks=(1, 1, 1))
        >>> [tuple(factor.shape) for factor in result.factors]
        [(6, 1), (5, 1), (4, 1)]
        >>> round(result.at(torch.tensor([[0], [0], [0]])).item(), 1)
        1.0
    """
    require(tensor.is_sparse and tensor.sparse_dim() == tensor.ndim == 3, "Give a 3-D sparse COO tensor.")
    require(len(ranks) == 3 and min(ranks) >= 1, f"ranks must be three numbers from 1 up, not {ranks}.")
    require(iterations >= 0 and penalty > 0, "iterations must be at least 0, and penalty above 0.")
    tensor = tensor.coalesce()
    cells = tensor.indices()
    values = tensor.values()
    if values.dtype != torch.float64:
        values = values.float()
    require(len(values) and values.isfinite().all(), "The tensor must hold values, all of them finite.")

    with random.seeded(seed, device=tensor.device):
        core, factors = hosvd(tuple(cells), values, tuple(tensor.shape), tuple(ranks))  # type: ignore[arg-type]
    if not iterations:
        return Decomposition(core, factors)

    # The values and the factors' entries get a mean square of 1, so that one penalty suits any data.
    scale = values.square().mean().sqrt().clamp(min=_MIN_SCALE)
    values = values / scale
    factors = [factor * len(factor) ** 0.5 for factor in factors]
    decomposition = Decomposition(torch.zeros_like(core), factors)

    # For each mode, a row of this matrix holds the values of the cells that have that index.
    cell_positions = torch.arange(len(values), device=values.device)
    values_by_mode = [
        SparseRows.from_pairs(indices, cell_positions, values, (size, len(values)))
        for indices, size in zip(cells, tensor.shape, strict=True)
    ]
    for _ in range(iterations):
        _improve_core(decomposition, cells, values, penalty)
        for mode, factor in enumerate(factors):
            penalties = torch.full_like(factor[0], penalty)
            factor.copy_(ridge(values_by_mode[mode], _features(decomposition, cells, mode), penalties))
    return Decomposition(decomposition.core * scale, factors)


def _outer_products(
    decomposition: Decomposition, cells: Sequence[Tensor] | Tensor, mode: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of the cells, with each cell's flat outer product of its rows in the other two modes."""
    core, factors = decomposition
    first, second = (other for other in range(3) if other != mode)
    for tile in tiles(len(cells[0]), _BYTES_PER_PRODUCT * core.numel() // core.shape[mode], core.device):
        left = factors[first][cells[first][tile]]
        right = factors[second][cells[second][tile]]
        yield tile, (left[:, :, None] * right[:, None]).flatten(1)


def _features(decomposition: Decomposition, cells: Sequence[Tensor] | Tensor, mode: int) -> Tensor:
    """Return (n_cells, rank) vectors whose dot products with the cells' rows in `mode` are their values."""
    unfolded = decomposition.core.movedim(mode, 0).flatten(1)
    return torch.cat([products @ unfolded.T for _, products in _outer_products(decomposition, cells, mode)])


def _improve_core(decomposition: Decomposition, cells: Tensor, values: Tensor, penalty: float) -> None:
    """Move the core toward its least-squares solution, in place.

    This uses conjugate gradients, since the normal equations have the square of the core's size.
    """
    core, factors = decomposition

    def project_onto_core(cell_values: Tensor) -> Tensor:
        """Apply the transpose of the linear map from the flattened core to the cells' values."""
        rows = factors[0][cells[0]] * cell_values[:, None]
        sums = [rows[tile].T @ products for tile, products in _outer_products(decomposition, cells, mode=0)]
        return torch.stack(sums).sum(0).flatten()

    def times_normal_matrix(vector: Tensor) -> Tensor:
        cell_values = Decomposition(vector.view_as(core), factors).at(cells)
        return project_onto_core(cell_values) + penalty * vector

    residual = project_onto_core(values - decomposition.at(cells)) - penalty * core.flatten()
    correction = conjugate_gradients(
        times_normal_matrix, residual, start=None, steps=_CONJUGATE_GRADIENT_STEPS
    )
    core.add_(correction.view_as(core))
