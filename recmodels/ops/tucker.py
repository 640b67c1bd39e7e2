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

_CONJUGATE_STEPS = 8


class Decomposition(NamedTuple):
    """X_ijk = sum_abc core_abc factors[0]_ia factors[1]_jb factors[2]_kc."""

    core: Tensor
    factors: list[Tensor]

    def at(self, cells: Sequence[Tensor] | Tensor) -> Tensor:
        """The values at (3, n) indices."""
        return (_features(self, cells, 0) * self.factors[0][cells[0]]).sum(1)


@torch.no_grad()
@full_precision()
def tucker(
    tensor: Tensor, ranks: Sequence[int], *, iterations: int = 30, penalty: float = 0.1, seed: int = 0
) -> Decomposition:
    """Complete a sparse COO tensor by alternating least squares. A stored zero is a value, and a gap is not.

    Args:
        tensor: Of three dimensions, on any device. Repeated cells add up.
        ranks: The core's shape.
        iterations: With 0, the result is the truncated HOSVD, which takes gaps as zeros and has orthonormal
            factors. Otherwise that is the start.
        penalty: On the squared norms of the core and the factors, for values scaled to a mean square of 1.
        seed: For the subspace iteration of the HOSVD.

    >>> core, (users, items, places) = tucker(visits, (8, 8, 3))
    """
    require(tensor.is_sparse and tensor.sparse_dim() == tensor.ndim == 3, "Give a 3-D sparse COO tensor.")
    require(len(ranks) == 3 and min(ranks) >= 1, f"ranks must be three numbers from 1 up, not {ranks}.")
    require(iterations >= 0 and penalty > 0, "iterations must be at least 0, and penalty above 0.")
    tensor = tensor.coalesce()
    cells, values = tensor.indices(), tensor.values()
    values = values if values.dtype == torch.float64 else values.float()
    require(len(values) and values.isfinite().all(), "The tensor must hold values, all of them finite.")
    with random.seeded(seed, device=tensor.device):
        found = Decomposition(*hosvd(tuple(cells), values, tuple(tensor.shape), tuple(ranks)))  # type: ignore[arg-type]
    if not iterations:
        return found

    unit = values.square().mean().sqrt().clamp(min=1e-30)
    values = values / unit
    found = Decomposition(torch.zeros_like(found.core), [part * len(part) ** 0.5 for part in found.factors])
    numbers = torch.arange(len(values), device=values.device)
    by_mode = [
        SparseRows.from_pairs(index, numbers, values, (size, len(values)))
        for index, size in zip(cells, tensor.shape, strict=True)
    ]
    for _ in range(iterations):
        _improve_core(found, cells, values, penalty)
        for mode, rows in enumerate(by_mode):
            factors = found.factors[mode]
            factors.copy_(ridge(rows, _features(found, cells, mode), torch.full_like(factors[0], penalty)))
    return found._replace(core=found.core * unit)


def _pairs(
    found: Decomposition, cells: Sequence[Tensor] | Tensor, mode: int
) -> Iterator[tuple[slice, Tensor]]:
    """For tiles of cells, the outer product of the other two modes' rows."""
    for tile in tiles(len(cells[0]), 16 * found.core.numel() // found.core.shape[mode], found.core.device):
        left, right = (found.factors[other][cells[other][tile]] for other in range(3) if other != mode)
        yield tile, (left[:, :, None] * right[:, None]).flatten(1)


def _features(found: Decomposition, cells: Sequence[Tensor] | Tensor, mode: int) -> Tensor:
    """What each cell multiplies its row of one mode by."""
    unfolded = found.core.movedim(mode, 0).flatten(1)
    return torch.cat([pairs @ unfolded.T for _, pairs in _pairs(found, cells, mode)])


def _improve_core(found: Decomposition, cells: Tensor, values: Tensor, penalty: float) -> None:
    """By conjugate gradients, since the normal equations have the square of the core's size."""

    def onto_core(by_cell: Tensor) -> Tensor:
        rows = found.factors[0][cells[0]] * by_cell[:, None]
        sums = [rows[tile].T @ pairs for tile, pairs in _pairs(found, cells, 0)]
        return torch.stack(sums).sum(0).flatten()

    def times_matrix(core: Tensor) -> Tensor:
        return onto_core(found._replace(core=core.view_as(found.core)).at(cells)) + penalty * core

    residual = onto_core(values - found.at(cells)) - penalty * found.core.flatten()
    found.core.add_(conjugate_gradients(times_matrix, residual, None, _CONJUGATE_STEPS).view_as(found.core))
