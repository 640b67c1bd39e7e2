"""Solves a small least-squares problem for each row of a sparse matrix, for all rows at once.

The `plain` implementations use PyTorch's own operations. Where it pays, they are replaced by `compiled` Numba
kernels on a CPU, whose matrices are `padded` to a multiple of the SIMD width, or a Triton `Kernel` on a GPU.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.grams import normal_equations
from recmodels.ops.kernels import MAX_GRAM_WIDTH, Kernel, needs_gradient
from recmodels.ops.sparse import SparseRows, ragged_example

# Inflating the diagonal by more than float32's rounding error keeps a near-singular matrix factorizable.
JITTER = 1e-5
_MIN_DIVISOR = 1e-30  # Conjugate gradients would divide 0 by 0 once a system is solved.


class Posteriors(NamedTuple):
    """A Gaussian posterior for each row, with one sample from it."""

    means: Tensor  # (n_rows, width)
    deviations: Tensor  # (n_rows, width) The sample minus the mean.
    log_det_ratios: Tensor  # (n_rows,) The log of det(posterior precision) / det(prior precision).


def posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_precision: Tensor,
    prior_means: Tensor,
    noise: Tensor,
) -> Posteriors:
    """Fit a Bayesian linear regression to each row of `targets`, and draw a sample from its posterior.

    Row r has the coefficients p ~ Normal(prior_means[r], prior_precision^-1), and its entry in column c is
    drawn from Normal(features[c] . p, 1 / confidence[r]).

    Args:
        targets: (n_rows, n_columns)
        features: (n_columns, width)
        confidence: (n_rows,) The precision of each row's targets.
        prior_precision: (width, width), or (width,) if it is diagonal.
        prior_means: (n_rows, width)
        noise: (n_rows, width) Standard normal numbers, which are turned into the sample.
    """
    if prior_precision.ndim == 1:
        times = operator.mul
        root = prior_precision.sqrt()
        inverse_root = prior_precision.rsqrt()
    else:
        times = operator.matmul
        root, inverse_root = cholesky_and_inverse(prior_precision)
    # The problem is whitened: it is solved in the basis in which the prior's precision is I.
    features = times(features, inverse_root.t())
    prior_means = times(prior_means, root)
    suits_triton = features.shape[1] <= MAX_GRAM_WIDTH and not needs_gradient(prior_means)
    solve = _plain_posteriors
    if compiled.is_worthwhile(_n_multiplications(targets, features), features, prior_means, targets.values):
        solve = _compiled_posteriors
    elif suits_triton and _POSTERIORS.runs_on(features):
        solve = _POSTERIORS
    means, deviations, log_det_ratios = solve(targets, features, confidence, prior_means, noise, JITTER)
    return Posteriors(times(means, inverse_root), times(deviations, inverse_root), log_det_ratios)


def ridge(
    targets: SparseRows, features: Tensor, penalty: Tensor, prior_means: Tensor | None = None
) -> Tensor:
    """Return each row's ridge regression on the (n_columns, width) `features`, as (n_rows, width).

    The `penalty` is (width, width) or (width,). It pulls toward the `prior_means`, which are 0 by default.
    """
    zeros = features.new_zeros(targets.n_rows, features.shape[1])
    prior_means = zeros if prior_means is None else prior_means
    confidence = features.new_ones(targets.n_rows)
    return posteriors(targets, features, confidence, penalty, prior_means, noise=zeros).means


def cholesky_and_inverse(precision: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factor L of `precision` = L L^T, and L^-1. Both are computed in float64."""
    lower = torch.linalg.cholesky_ex(precision.double()).L
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    return lower.to(precision.dtype), inverse.to(precision.dtype)


def _plain_posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_means: Tensor,
    noise: Tensor,
    jitter: float,
) -> tuple[Tensor, ...]:
    """Compute `posteriors` for a prior precision of I, with PyTorch's own operations."""
    by_tile = []
    for tile, gram, rhs in normal_equations(targets, features):  # A tile is a slice of the rows.
        gram.mul_(confidence[tile, None, None])
        gram.diagonal(dim1=1, dim2=2).add_(1)  # It is now the posterior precision.
        rhs = prior_means[tile].addcmul(rhs, confidence[tile, None])
        by_tile.append(solve_and_draw(gram, rhs, noise[tile], jitter))
    if len(by_tile) == 1:
        return by_tile[0]
    return tuple(torch.cat(parts) for parts in zip(*by_tile, strict=True))


def _compiled_posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_means: Tensor,
    noise: Tensor,
    jitter: float,
) -> tuple[Tensor, ...]:
    """Compute `posteriors` for a prior precision of I, with Numba. It may overwrite `prior_means`."""
    width = features.shape[1]
    means = compiled.padded(prior_means)
    deviations = compiled.padded(noise, copy=True)
    log_det_ratios = torch.empty_like(confidence)
    inputs = *targets.parts(), compiled.padded(features), confidence, jitter
    # The string is the kernel's module and function. The CSR offsets balance the rows among the threads.
    compiled.over_rows("regressions.posteriors", targets.offsets, *inputs, means, deviations, log_det_ratios)
    return means[:, :width], deviations[:, :width], log_det_ratios


def solve_and_draw(precision: Tensor, rhs: Tensor, noise: Tensor, jitter: float = JITTER) -> Posteriors:
    """Return the mean of each Normal(precision^-1 rhs, precision^-1), a centred draw, and log det(precision).

    It overwrites the (n, width, width) `precision`. `rhs` and the standard normal `noise` are (n, width).
    """
    precision.diagonal(dim1=1, dim2=2).mul_(1 + jitter)
    lower = torch.linalg.cholesky_ex(precision.mT).L  # LAPACK's column-major order saves a transposing copy.
    # The mean is L^-T L^-1 rhs and the deviation is L^-T noise, so the second solve serves both.
    half_solved = torch.linalg.solve_triangular(lower, rhs[..., None], upper=False)[..., 0]
    solved = torch.linalg.solve_triangular(lower.mT, torch.stack([half_solved, noise], dim=1).mT, upper=True)
    log_determinants = 2 * lower.diagonal(dim1=1, dim2=2).log().sum(1)
    return Posteriors(solved[..., 0], solved[..., 1], log_determinants)


def implicit_als_steps(weights: SparseRows, features: Tensor, start: Tensor, steps: int) -> Tensor:
    """Take `steps` of conjugate gradients on each row's system (I + sum w x x^T) p = sum (1 + w) x.

    This is a half-step of implicit-feedback ALS, in a whitened basis. The sums run over the row's entries w,
    and x is the entry's row of the (n_columns, width) `features`. `start` and the result are (n_rows, width).
    """
    if compiled.is_worthwhile(_n_multiplications(weights, features), features):
        table = compiled.padded(features)
        solutions = compiled.padded(start, copy=True)
        compiled.over_rows(
            "regressions.weighted_conjugate_gradients",
            weights.offsets,
            *weights.parts(),
            table,
            solutions,
            steps,
        )
        return solutions[:, : start.shape[1]]

    def times_matrix(vectors: Tensor) -> Tensor:
        weighted_dots = weights.sampled_product(vectors, features).mul_(weights.values)
        return weights.with_values(weighted_dots).mixed_precision_product(features).add_(vectors)

    rhs = weights.with_values(1 + weights.values) @ features
    return conjugate_gradients(times_matrix, rhs, start.clone(), steps)


def _n_multiplications(rows: SparseRows, features: Tensor) -> int:
    """Estimate the work of all rows' problems, which decides whether Numba is worth loading."""
    width = features.shape[1]
    return (rows.n_entries + rows.n_rows * width) * width


class ConjugateSearch:
    """The state of conjugate gradients on a batch of systems A x = b. The caller holds x and applies A.

    It works in place, since on a CPU a large new tensor costs more than the arithmetic that fills it.
    """

    def __init__(self, residual: Tensor, dim: int = -1, preconditioner: Tensor | None = None) -> None:
        """Start the search.

        Args:
            residual: b - A x, for the starting x. It is overwritten.
            dim: The dimension along which each system's unknowns lie.
            preconditioner: The inverse of A's diagonal. By default it is 1.
        """
        self.residual = residual
        self.dim = dim
        self.preconditioner = residual.new_ones(()) if preconditioner is None else preconditioner
        self._scratch = torch.empty_like(residual)
        self.direction = self.preconditioner * residual
        self.squared_norm = self.weighted_squares(residual, self.preconditioner)

    def length(self, curvature: Tensor) -> Tensor:
        """Return how far x should move along the `direction` d, given the `curvature` d . A d."""
        return (self.squared_norm / curvature.clamp(min=_MIN_DIVISOR)).unsqueeze(self.dim)

    def next_direction(self, length: Tensor, matrix_times_direction: Tensor) -> None:
        """Find the next `direction`, after x has moved by `length` along the present one."""
        previous_squared_norm = self.squared_norm.clamp(min=_MIN_DIVISOR)
        self.residual.addcmul_(length, matrix_times_direction, value=-1)
        self.squared_norm = self.weighted_squares(self.residual, self.preconditioner)
        beta = (self.squared_norm / previous_squared_norm).unsqueeze(self.dim)
        self.direction.mul_(beta).addcmul_(self.preconditioner, self.residual)

    def weighted_squares(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """Return each system's sum of `weights * vectors**2`, for `vectors` in the shape of the residual."""
        return torch.mul(weights, vectors, out=self._scratch).mul_(vectors).sum(self.dim)


def conjugate_gradients(
    times_matrix: Callable[[Tensor], Tensor], rhs: Tensor, start: Tensor | None, steps: int
) -> Tensor:
    """Approximately solve a positive definite system A x = b for each row b of the (..., width) `rhs`.

    `times_matrix` maps all the x to their A x. The search updates `start` in place, or else starts from 0.
    """
    search = ConjugateSearch(rhs.clone() if start is None else rhs - times_matrix(start))
    solution = torch.zeros_like(rhs) if start is None else start
    for n_remaining in reversed(range(steps)):
        matrix_times_direction = times_matrix(search.direction)
        length = search.length(torch.linalg.vecdot(search.direction, matrix_times_direction))
        solution.addcmul_(length, search.direction)
        if n_remaining:
            search.next_direction(length, matrix_times_direction)
    return solution


def _example(n_rows: int, width: int, generator: torch.Generator) -> tuple[object, ...]:
    """Make the arguments on which the kernel is compared with its PyTorch form."""
    targets, features = ragged_example(n_rows, width, generator)
    confidence = 0.5 + torch.rand(n_rows, generator=generator)
    prior_means, noise = torch.randn(2, n_rows, width, generator=generator)
    return targets, 0.3 * features, confidence, prior_means, noise, JITTER


# The Triton form of `_plain_posteriors`. The arguments are a label for diagnostics, the function's path in
# the package of kernels, and the reference and the example that it is checked with before its first use.
_POSTERIORS = Kernel(
    "regressions, from gather to draw", "regressions.posteriors", _plain_posteriors, _example
)
