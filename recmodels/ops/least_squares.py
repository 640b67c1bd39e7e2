"""One small least-squares problem per row of a sparse matrix, all solved at once."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.ops import compiled
from recmodels.ops.kernels import MAX_WIDTH, Kernel, is_tracked
from recmodels.ops.packing import Packing
from recmodels.ops.sparse import SparseRows, bag_sums, ragged_example
from recmodels.ops.tiles import budget, tiles

# Inflating the diagonal by more than float32's rounding error keeps a near-singular matrix factorizable.
JITTER = 1e-5
_BUCKET_RATIO = 1.25  # padding adds at most a quarter to a row


def normal_equations(rows: SparseRows, features: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield (tile, G, h) for tiles of rows, where `G_r = sum x_c x_c^T` and `h_r = sum value_rc x_c`.

    The sums run over the row's entries, and `x_c` is `features[c]`. The caller may overwrite G and h.
    """
    width = features.shape[1]
    is_fused = width <= MAX_WIDTH and _EQUATIONS.runs_on(features)
    by_products = not is_fused and 2 * features.numel() * width <= budget(rows.device)
    grams = _grams_by_products(features) if by_products else partial(_grams_by_degree, features)
    for tile in tiles(rows.n_rows, 16 * width**2, rows.device):
        part = rows[tile]
        rhs, gram = _EQUATIONS(part, features, True) if is_fused else (part @ features, grams(part))
        yield tile, gram, rhs


def _grams_by_products(features: Tensor) -> Callable[[SparseRows], Tensor]:
    """With few enough columns, summing each one's precomputed x x^T beats multiplying."""
    packing = Packing(features.shape[1], features.device)
    products = packing.outer(features)
    return lambda rows: packing.unpack(bag_sums(rows.columns, rows.offsets, products))


def _grams_by_degree(features: Tensor, rows: SparseRows) -> Tensor:
    """Pad rows of like degree to one length, and multiply each such bucket as a batch."""
    width, device = features.shape[1], rows.device
    grams = features.new_zeros(rows.n_rows, width, width)
    if not rows.n_entries:
        return grams
    padded = pad(features, (0, 0, 0, 1))
    degrees = rows.degrees()
    for length, bucket in rows.planned("buckets", lambda: _buckets(rows)):
        places = torch.arange(length, device=device, dtype=torch.int32)
        for tile in tiles(len(bucket), 64 * length * width, device):
            chosen = bucket[tile]
            entries = (rows.offsets[chosen, None] + places).clamp_(max=rows.n_entries - 1)
            columns = rows.columns[entries].masked_fill_(places >= degrees[chosen, None], len(features))
            gathered = padded.index_select(0, columns.flatten()).view(len(chosen), length, width)
            grams[chosen] = gathered.mT @ gathered
    return grams


def _buckets(rows: SparseRows) -> list[tuple[int, Tensor]]:
    """Each padded length, and the rows that have it."""
    degrees = rows.host_offsets().diff()
    numbers = (degrees.clamp(min=1).double().log() / math.log(_BUCKET_RATIO)).ceil()
    lengths, order = (_BUCKET_RATIO**numbers).ceil().long().maximum(degrees).sort(stable=True)
    distinct, sizes = lengths.unique_consecutive(return_counts=True)
    return list(zip(distinct.tolist(), order.to(rows.device).split(sizes.tolist()), strict=True))


def solve(precision: Tensor, rhs: Tensor) -> Tensor:
    """`precision^-1 rhs` for a batch of positive definite (width, width) matrices. Overwrites `precision`."""
    return solve_and_draw(precision, rhs, torch.zeros_like(rhs))[0]


def solve_and_draw(precision: Tensor, rhs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of Normal(precision^-1 rhs, precision^-1), and the draw that standard normal `noise` gives.

    Overwrites `precision`.
    """
    is_fused = rhs.shape[1] <= MAX_WIDTH and not is_tracked(precision) and _SOLVE.runs_on(rhs)
    return (_SOLVE if is_fused else _solve_and_draw)(precision, rhs, noise, JITTER)


def _solve_and_draw(precision: Tensor, rhs: Tensor, noise: Tensor, jitter: float) -> tuple[Tensor, Tensor]:
    precision.diagonal(dim1=1, dim2=2).mul_(1 + jitter)
    lower = torch.linalg.cholesky_ex(precision.mT).L  # LAPACK's column order saves a transposing copy
    halfway = torch.linalg.solve_triangular(lower, rhs[..., None], upper=False)[..., 0]
    both = torch.stack([halfway, halfway + noise], dim=1).mT
    mean, draw = torch.linalg.solve_triangular(lower.mT, both, upper=True).unbind(2)
    return mean, draw


def posteriors(
    targets: SparseRows,
    features: Tensor,
    confidence: Tensor,
    prior_precision: Tensor | Callable[[slice], Tensor],
    prior_rhs: Tensor,
    noise: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row's Bayesian regression on `features`: its posterior mean, and a draw less that mean.

    `confidence` is the precision of a row's targets, and `prior_rhs` its prior's precision times its mean.
    That precision is one diagonal for all rows, or gives the matrices of a tile of them.
    """
    if isinstance(prior_precision, Tensor) and compiled.pays(targets, features):
        from recmodels.ops.compiled import rows

        unit, width = prior_precision.rsqrt(), features.shape[1]  # in which the prior's precision is I
        means, deviations = compiled.padded(prior_rhs * unit), compiled.padded(noise)
        compiled.over_rows(
            rows.posteriors, targets, compiled.padded(features * unit), confidence, means, deviations
        )
        return means[:, :width].mul_(unit).contiguous(), deviations[:, :width].mul_(unit).contiguous()
    means, draws = torch.empty_like(noise), torch.empty_like(noise)
    for tile, gram, rhs in normal_equations(targets, features):
        gram.mul_(confidence[tile, None, None]).add_(
            prior_precision.diag() if isinstance(prior_precision, Tensor) else prior_precision(tile)
        )
        means[tile], draws[tile] = solve_and_draw(
            gram, prior_rhs[tile].addcmul(rhs, confidence[tile, None]), noise[tile]
        )
    return means, draws.sub_(means)


def improve_weighted(weights: SparseRows, features: Tensor, start: Tensor, steps: int) -> Tensor:
    """Conjugate gradients from `start` on each row's (I + sum w x x^T) p = sum (1 + w) x."""
    if compiled.pays(weights, features):
        from recmodels.ops.compiled import rows

        compiled.over_rows(
            rows.weighted_gradients,
            weights,
            compiled.padded(features),
            solutions := compiled.padded(start),
            steps,
        )
        return solutions[:, : start.shape[1]]

    def times_matrix(vectors: Tensor) -> Tensor:
        return (
            vectors
            + weights.with_values(weights.values * weights.sampled_product(vectors, features)) @ features
        )

    return conjugate_gradients(
        times_matrix, weights.with_values(1 + weights.values) @ features, start.clone(), steps
    )


def conjugate_gradients(
    times_matrix: Callable[[Tensor], Tensor], rhs: Tensor, start: Tensor, steps: int
) -> Tensor:
    """Move each row of `start`, in place, towards the solution of its own positive definite system."""
    direction = residual = rhs - times_matrix(start)
    error = torch.linalg.vecdot(residual, residual)
    for remaining in reversed(range(steps)):
        image = times_matrix(direction)
        length = (error / torch.linalg.vecdot(direction, image).clamp(min=1e-30))[:, None]
        start.addcmul_(length, direction)
        if remaining:
            residual = residual.addcmul(length, image, value=-1)
            error, earlier = torch.linalg.vecdot(residual, residual), error.clamp(min=1e-30)
            direction = residual.addcmul((error / earlier)[:, None], direction)
    return start


def _systems_example(n_rows: int, width: int, generator: torch.Generator) -> tuple[object, ...]:
    root = torch.randn(n_rows // 3, width, width, generator=generator)
    rhs, noise = torch.randn(2, len(root), width, generator=generator)
    return root @ root.mT / width + torch.eye(width), rhs, noise, JITTER


_EQUATIONS = Kernel(
    "normal equations",
    "gather.row_sums",
    lambda rows, features, _: (
        bag_sums(rows.columns, rows.offsets, features, rows.values),
        _grams_by_degree(features, rows),
    ),
    lambda *sizes: (*ragged_example(*sizes), True),
)
_SOLVE = Kernel("Cholesky solve and draw", "cholesky.solve_and_draw", _solve_and_draw, _systems_example)
