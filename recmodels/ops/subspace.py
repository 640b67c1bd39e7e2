"""The principal axes of rows X that need never be held whole, by subspace iteration."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops import random
from recmodels.ops.sparse import SparseRows

OVERSAMPLING = 10  # further axes, which speed up the wanted ones
Sweep = Callable[[Tensor], tuple[Tensor, Tensor]]  # from V to X V and X^T X V


class Subspace(NamedTuple):
    """X is about `points @ basis.T`. The basis is orthonormal, with the principal axis first."""

    points: Tensor
    basis: Tensor
    guess: Tensor  # where a further iteration starts


def principal_axes(sweep: Sweep, guess: Tensor, rank: int, iterations: int = 1) -> Subspace:
    """At most `rank` axes, within the span of `guess` once `sweep` has been applied to it repeatedly."""
    for _ in range(iterations):
        basis = torch.linalg.qr(guess).Q
        points, guess = sweep(basis)
    axes = torch.linalg.eigh((basis.T @ guess).double()).eigenvectors.flip(1)[:, :rank]
    # Rounding error must not decide which way an axis points.
    axes = (axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()).to(basis.dtype)
    return Subspace(points @ axes, basis @ axes, guess)


def sparse_sweep(rows: SparseRows, transposed: SparseRows) -> Sweep:
    return lambda basis: (
        points := rows.mixed_precision_product(basis),
        transposed.mixed_precision_product(points),
    )


def left_singular_vectors(
    matrix: SparseRows, rank: int, iterations: int, start: Tensor | None = None
) -> Tensor:
    """Exact once the subspace is the whole space. Columns past the matrix's own rank are 0.

    From the vectors of a similar matrix as a `start`, fewer iterations are needed.
    """
    width = min(matrix.n_rows, rank + OVERSAMPLING)
    guess = random.normal(matrix.n_rows, width, device=matrix.device).to(matrix.values.dtype)
    if start is not None:
        guess[:, :rank] = start
    sweep = sparse_sweep(matrix.transposed(), matrix)

    def without_points(basis: Tensor) -> tuple[Tensor, Tensor]:
        return basis[:0], sweep(basis)[1]

    basis = principal_axes(without_points, guess, rank, iterations if width < matrix.n_rows else 1).basis
    return pad(basis, (0, rank - basis.shape[1]))
