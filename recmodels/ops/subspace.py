"""A truncated SVD by subspace iteration, for a matrix X that is known only through its products."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

# A sweep is one pass over the (n_rows, n_columns) X. It maps an (n_columns, width) V to X V and X^T X V.
Sweep = Callable[[Tensor], tuple[Tensor, Tensor]]

# These constants are empirical.
_OVERSAMPLING = 10  # Extra directions make the wanted ones converge sooner, and cost time in a sweep.
_RELATIVE_JITTER = 1e-12  # This fraction of its largest entry keeps a singular Gram matrix factorizable.
_MIN_ROWS_PER_COLUMN = 4  # With fewer, Householder QR is as quick as Cholesky QR.
_MIN_PIVOT = 0.5  # Orthonormal columns give pivots of 1, and a nearly dependent column gives one near 0.
_BYTES_PER_VALUE = 64  # This generous estimate of working memory sets how many rows are taken at a time.


class PrincipalAxes(NamedTuple):
    """The approximation `points @ basis.T` of X."""

    points: Tensor  # (n_rows, rank) The coordinates of X's rows in the basis.
    basis: Tensor  # (n_columns, rank) Orthonormal columns, in descending order of singular value.
    guess: Tensor  # (n_columns, width) The start for a further iteration.


def principal_axes(sweep: Sweep, guess: Tensor, rank: int, iterations: int = 1) -> PrincipalAxes:
    """Find at most `rank` right singular vectors of X, by sweeps from the (n_columns, width) `guess`."""
    for n_remaining in reversed(range(iterations)):
        basis = _roughly_orthonormal(guess) if n_remaining else _orthonormal(guess)
        del guess  # This frees its memory for the sweep.
        points, guess = sweep(basis)
    # This is the Rayleigh-Ritz step. `eigh` lists the smallest eigenvalue first.
    projected_gram = (basis.T @ guess).double()
    axes = torch.linalg.eigh(projected_gram).eigenvectors.flip(1)[:, :rank]
    # Each axis's largest coordinate is made positive, so that rounding error does not decide its sign.
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    axes = (axes * signs).to(basis.dtype)
    return PrincipalAxes(points @ axes, basis @ axes, guess)


def _roughly_orthonormal(columns: Tensor) -> Tensor:
    """Apply one pass of Cholesky QR, which on a tall matrix is many times as quick as Householder QR.

    That is enough to keep the columns apart between sweeps. Columns that depend on others come out short.
    """
    gram = _float64_gram(columns)
    diagonal = gram.diagonal()
    diagonal.add_(diagonal.max() * _RELATIVE_JITTER + torch.finfo(columns.dtype).tiny)
    return _whitened(columns, torch.linalg.cholesky_ex(gram).L)


def _orthonormal(columns: Tensor) -> Tensor:
    """Apply two passes of Cholesky QR, or Householder QR if the matrix is not tall or is nearly singular."""
    if len(columns) > _MIN_ROWS_PER_COLUMN * columns.shape[1]:
        rough = _roughly_orthonormal(columns)
        lower, failure = torch.linalg.cholesky_ex(_float64_gram(rough))
        if not failure and lower.diagonal().min() > _MIN_PIVOT:
            return _whitened(rough, lower)
    return torch.linalg.qr(columns).Q


def _float64_gram(columns: Tensor) -> Tensor:
    n_rows, width = columns.shape
    gram = columns.new_zeros(width, width, dtype=torch.float64)
    for tile in tiles(n_rows, _BYTES_PER_VALUE * width, columns.device):
        precise = columns[tile].double()
        gram.addmm_(precise.T, precise)
    return gram


def _whitened(columns: Tensor, lower: Tensor) -> Tensor:
    """Return `columns @ L^-T`, where `lower` is the Cholesky factor L of their Gram matrix."""
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    return columns @ inverse.T.to(columns.dtype)


def sparse_sweep(rows: SparseRows, transposed: SparseRows) -> Sweep:
    """Return the sweep of a sparse X, given X and its transpose. Large products may use bfloat16."""

    def sweep(basis: Tensor) -> tuple[Tensor, Tensor]:
        points = rows.mixed_precision_product(basis)
        return points, transposed.mixed_precision_product(points)

    return sweep


def left_singular_vectors(
    matrix: SparseRows, rank: int, iterations: int, start: Tensor | None = None
) -> Tensor:
    """Return the leading left singular vectors, (n_rows, rank), with zero columns if `rank` exceeds n_rows.

    Fewer `iterations` are needed if `start` holds some singular vectors of a similar matrix, as columns.
    """
    width = min(matrix.n_rows, rank + _OVERSAMPLING)
    if width == matrix.n_rows:  # The subspace is the whole space, so one sweep is exact.
        iterations = 1
    guess = random.normal(matrix.n_rows, width, device=matrix.device).to(matrix.values.dtype)
    if start is not None:
        guess[:, : start.shape[1]] = start
    sweep = sparse_sweep(matrix.transposed(), matrix)

    def sweep_without_points(basis: Tensor) -> tuple[Tensor, Tensor]:
        no_points = basis[:0]  # The points are not needed, and they can be large.
        return no_points, sweep(basis)[1]

    basis = principal_axes(sweep_without_points, guess, rank, iterations).basis
    return pad(basis, (0, rank - basis.shape[1]))
