"""One small least-squares problem per row of a sparse matrix, all solved at once."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.grams import normal_equations
from recmodels.ops.kernels import MAX_WIDTH, Kernel, is_tracked
from recmodels.ops.sparse import SparseRows, ragged_example

# Inflating the diagonal by more than float32's rounding error keeps a near-singular matrix factorizable.
JITTER = 1e-5


class Posteriors(NamedTuple):
    means: Tensor
    deviations: Tensor  # a draw, less the mean
    log_gains: Tensor  # the log-determinant of the precision, less that of the prior's


def posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_precision: Tensor,
    prior_means: Tensor,
    noise: Tensor,
) -> Posteriors:
    """Each row's Bayesian regression on `features`, with the draw that standard normal `noise` gives.

    `confidence` is the precision of a row's targets. `prior_precision` is a matrix, or its diagonal.
    """
    # The work is done in the basis where the prior's precision is I.
    times = operator.mul if prior_precision.ndim == 1 else operator.matmul
    root, inverse = (
        (prior_precision.sqrt(), prior_precision.rsqrt())
        if prior_precision.ndim == 1
        else roots(prior_precision)
    )
    features, prior_means = times(features, inverse.t()), times(prior_means, root)
    form = _plain_posteriors
    if compiled.pays(_work(targets, features), features, prior_means, targets.values):
        form = _compiled_posteriors
    elif features.shape[1] <= MAX_WIDTH and not is_tracked(prior_means) and _POSTERIORS.runs_on(features):
        form = _POSTERIORS
    means, deviations, log_gains = form(targets, features, confidence, prior_means, noise, JITTER)
    return Posteriors(times(means, inverse), times(deviations, inverse), log_gains)


def ridge(
    targets: SparseRows, features: Tensor, penalty: Tensor, prior_means: Tensor | None = None
) -> Tensor:
    """The means of `posteriors`, for targets of precision 1. By default the penalty draws them to 0."""
    zeros = features.new_zeros(targets.n_rows, features.shape[1])
    prior_means = zeros if prior_means is None else prior_means
    return posteriors(targets, features, features.new_ones(len(zeros)), penalty, prior_means, zeros).means


def roots(precision: Tensor) -> tuple[Tensor, Tensor]:
    """L, where L L^T is `precision`, and its inverse. Both are worked out in float64."""
    lower = torch.linalg.cholesky_ex(precision.double()).L
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return lower.to(precision.dtype), torch.linalg.solve_triangular(lower, identity, upper=False).to(
        precision.dtype
    )


def _plain_posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_means: Tensor,
    noise: Tensor,
    jitter: float,
) -> tuple[Tensor, ...]:
    parts = []
    for tile, gram, rhs in normal_equations(targets, features):
        gram.mul_(confidence[tile, None, None]).diagonal(dim1=1, dim2=2).add_(1)
        parts.append(
            solve_and_draw(gram, prior_means[tile].addcmul(rhs, confidence[tile, None]), noise[tile], jitter)
        )
    return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))


def _compiled_posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_means: Tensor,
    noise: Tensor,
    jitter: float,
) -> tuple[Tensor, ...]:
    results = compiled.padded(prior_means), compiled.padded(noise, copy=True), torch.empty_like(confidence)
    table, width = compiled.padded(features), features.shape[1]
    compiled.over_rows(
        "rows.posteriors", targets.offsets, *targets.parts(), table, confidence, jitter, *results
    )
    return results[0][:, :width], results[1][:, :width], results[2]


def solve_and_draw(precision: Tensor, rhs: Tensor, noise: Tensor, jitter: float = JITTER) -> Posteriors:
    """Of Normal(precision^-1 rhs, precision^-1), for a batch of matrices, which it overwrites."""
    precision.diagonal(dim1=1, dim2=2).mul_(1 + jitter)
    lower = torch.linalg.cholesky_ex(precision.mT).L  # LAPACK's column order saves a transposing copy
    halfway = torch.linalg.solve_triangular(lower, rhs[..., None], upper=False)[..., 0]
    both = torch.linalg.solve_triangular(lower.mT, torch.stack([halfway, noise], dim=1).mT, upper=True)
    return Posteriors(both[..., 0], both[..., 1], 2 * lower.diagonal(dim1=1, dim2=2).log().sum(1))


def improve_weighted(weights: SparseRows, features: Tensor, start: Tensor, steps: int) -> Tensor:
    """Conjugate gradients from `start` on each row's (I + sum w x x^T) p = sum (1 + w) x."""
    if compiled.pays(_work(weights, features), features):
        table, solutions = compiled.padded(features), compiled.padded(start, copy=True)
        compiled.over_rows(
            "rows.weighted_gradients", weights.offsets, *weights.parts(), table, solutions, steps
        )
        return solutions[:, : start.shape[1]]

    def times_matrix(vectors: Tensor) -> Tensor:
        fits = weights.sampled_product(vectors, features)
        return weights.with_values(fits.mul_(weights.values)).mixed_precision_product(features).add_(vectors)

    rhs = weights.with_values(1 + weights.values) @ features
    return conjugate_gradients(times_matrix, rhs, start.clone(), steps)


def _work(rows: SparseRows, features: Tensor) -> int:
    width = features.shape[1]
    return (rows.n_entries + rows.n_rows * width) * width


class ConjugateSearch:
    """The recurrence of conjugate gradients, for many systems A x = b, whose unknowns lie along `dim`."""

    def __init__(self, residual: Tensor, dim: int = -1, preconditioner: Tensor | None = None) -> None:
        """`residual` is b - A x at the start. `preconditioner` is the inverse of A's diagonal."""
        self.dim = dim
        self.preconditioner = preconditioner
        self.direction = self._take(residual)

    def length(self, curvature: Tensor) -> Tensor:
        """How far x moves along the direction d, given d . A d."""
        return (self.size / curvature.clamp(min=1e-30)).unsqueeze(self.dim)

    def turn(self, length: Tensor, image: Tensor) -> None:
        """Find the next direction, after a move of `length` along one whose `image` is A d."""
        earlier = self.size.clamp(min=1e-30)
        scaled = self._take(self.residual.addcmul(length, image, value=-1))
        self.direction = scaled.addcmul((self.size / earlier).unsqueeze(self.dim), self.direction)

    def _take(self, residual: Tensor) -> Tensor:
        scaled = residual if self.preconditioner is None else self.preconditioner * residual
        self.residual = residual
        self.size = torch.linalg.vecdot(residual, scaled, dim=self.dim)
        return scaled


def conjugate_gradients(
    times_matrix: Callable[[Tensor], Tensor], rhs: Tensor, start: Tensor | None, steps: int
) -> Tensor:
    """Move each row of `start` (in place) or of zeros towards its positive definite system's solution."""
    search = ConjugateSearch(rhs if start is None else rhs - times_matrix(start))
    solution = torch.zeros_like(rhs) if start is None else start
    for remaining in reversed(range(steps)):
        image = times_matrix(search.direction)
        length = search.length(torch.linalg.vecdot(search.direction, image))
        solution.addcmul_(length, search.direction)
        if remaining:
            search.turn(length, image)
    return solution


def _example(n_rows: int, width: int, generator: torch.Generator) -> tuple[object, ...]:
    targets, features = ragged_example(n_rows, width, generator)
    confidence = 0.5 + torch.rand(n_rows, generator=generator)
    return targets, 0.3 * features, confidence, *torch.randn(2, n_rows, width, generator=generator), JITTER


_POSTERIORS = Kernel(
    "regressions, from gather to draw", "regressions.posteriors", _plain_posteriors, _example
)
