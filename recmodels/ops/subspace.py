"""The principal axes of rows X that need never be held whole, by subspace iteration."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

OVERSAMPLING = 10  # further axes, which speed up the wanted ones
_SHIFT = 1e-12  # of the largest squared length; it keeps a singular Gram matrix factorizable
_TALL = 4  # rows to a column; with fewer, Householder's QR is as quick
Sweep = Callable[[Tensor], tuple[Tensor, Tensor]]  # from V to X V and X^T X V


class Subspace(NamedTuple):
    """X is about `points @ basis.T`. The basis is orthonormal, with the principal axis first."""

    points: Tensor
    basis: Tensor
    guess: Tensor  # where a further iteration starts


def principal_axes(sweep: Sweep, guess: Tensor, rank: int, iterations: int = 1) -> Subspace:
    """At most `rank` axes, within the span of `guess` once `sweep` has been applied to it repeatedly."""
    for remaining in reversed(range(iterations)):
        basis = _roughly_orthonormal(guess) if remaining else _orthonormal(guess)
        del guess
        points, guess = sweep(basis)
    axes = torch.linalg.eigh((basis.T @ guess).double()).eigenvectors.flip(1)[:, :rank]
    # Rounding error must not decide which way an axis points.
    axes = (axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()).to(basis.dtype)
    return Subspace(points @ axes, basis @ axes, guess)


def _roughly_orthonormal(columns: Tensor) -> Tensor:
    """Cholesky QR, which is many times as quick as Householder's on a tall matrix.

    It keeps an iteration's columns apart. Those that depend on the others come out short.
    """
    gram = _gram(columns)
    diagonal = gram.diagonal()
    diagonal.add_(diagonal.max() * _SHIFT + torch.finfo(columns.dtype).tiny)
    return _whitened(columns, torch.linalg.cholesky_ex(gram).L)


def _orthonormal(columns: Tensor) -> Tensor:
    """A second pass of Cholesky QR mends the first, unless the columns all but depend on each other."""
    if len(columns) > _TALL * columns.shape[1]:
        rough = _roughly_orthonormal(columns)
        lower, failure = torch.linalg.cholesky_ex(_gram(rough))
        if not failure and lower.diagonal().min() > 0.5:
            return _whitened(rough, lower)
    return torch.linalg.qr(columns).Q


def _gram(columns: Tensor) -> Tensor:
    """In float64."""
    gram = columns.new_zeros(columns.shape[1], columns.shape[1], dtype=torch.float64)
    for tile in tiles(len(columns), 64 * columns.shape[1], columns.device):
        precise = columns[tile].double()
        gram.addmm_(precise.T, precise)
    return gram


def _whitened(columns: Tensor, lower: Tensor) -> Tensor:
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    return columns @ torch.linalg.solve_triangular(lower, identity, upper=False).T.to(columns.dtype)


def sparse_sweep(rows: SparseRows, transposed: SparseRows) -> Sweep:
    return lambda basis: (
        points := rows.mixed_precision_product(basis),
        transposed.mixed_precision_product(points),
    )


def left_singular_vectors(
    matrix: SparseRows, rank: int, iterations: int, start: Tensor | None = None
) -> Tensor:
    """Exact once the subspace is the whole space. Columns past the matrix's own rank are 0.

    From some vectors of a similar matrix as a `start`, fewer iterations are needed.
    """
    width = min(matrix.n_rows, rank + OVERSAMPLING)
    guess = random.normal(matrix.n_rows, width, device=matrix.device).to(matrix.values.dtype)
    if start is not None:
        guess[:, : start.shape[1]] = start
    sweep = sparse_sweep(matrix.transposed(), matrix)

    def without_points(basis: Tensor) -> tuple[Tensor, Tensor]:
        return basis[:0], sweep(basis)[1]

    basis = principal_axes(without_points, guess, rank, iterations if width < matrix.n_rows else 1).basis
    return pad(basis, (0, rank - basis.shape[1]))
