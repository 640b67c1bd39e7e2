"""How alike rows are. Each measure compares a tile of queries with the candidates.

It returns the candidates that could be alike at all, and their (those candidates, queries) similarities.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.models.neighbours.overlap import overlap
from recmodels.ops.sparse import SparseRows

# Standardized rows shorter than this hold only rounding error, as those of a constant rater do.
_SHORTEST = 1e-4


def cosine(queries: SparseRows, candidates: SparseRows, shrinkage: float = 0) -> tuple[Tensor, Tensor]:
    """sum_{shared} a b / (|a| |b|), with norms over whole rows, times n / (n + shrinkage) for n shared.

    On ratings less their user's mean, this is the improved cosine of users and the adjusted cosine of items.
    """
    touched, left, values, flags = overlap(candidates, queries)
    left = left.with_values(left.values * _inverse_norms(candidates)[touched][left.entry_rows()])
    similarity = left @ values.mul_(_inverse_norms(queries))
    return touched, _shrunk(similarity, left.flags() @ flags, shrinkage) if shrinkage else similarity


def pearson(queries: SparseRows, candidates: SparseRows, shrinkage: float = 0) -> tuple[Tensor, Tensor]:
    """The correlation over the n shared columns, times n / (n + shrinkage); 0 if either is constant there."""
    touched, left, values, flags = overlap(candidates, queries)
    # Variances come from differences of sums, which float32 would leave as noise.
    left, values, flags = left.with_values(left.values.double()), values.double(), flags.double()
    shared, sum_a, sum_aa = (left.flags() @ power for power in (flags, values, values.square()))
    sum_b, sum_bb = left @ flags, left.with_values(left.values.square()) @ flags
    count = shared.clamp(min=1)
    spread_a, spread_b = sum_aa - sum_a.square() / count, sum_bb - sum_b.square() / count
    similarity = (left @ values - sum_a * sum_b / count) * (spread_a * spread_b).rsqrt()
    similarity = similarity.where(spread_a.minimum(spread_b) > _SHORTEST**2, 0)
    return touched, (_shrunk(similarity, shared, shrinkage) if shrinkage else similarity).float()


def dense_cosine(queries: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Rounded from float64, so that the order in which a product happens to add cannot reorder neighbours."""
    similarity = directions(candidates).double() @ directions(queries).double().T
    return torch.arange(len(candidates), device=candidates.device), similarity.float()


def directions(points: Tensor) -> Tensor:
    """Rows scaled to length 1, or 0 for those that have no direction."""
    return normalize(points, dim=1) * (points.norm(dim=1, keepdim=True) > _SHORTEST)


def _inverse_norms(rows: SparseRows) -> Tensor:
    norms = rows.row_sums(rows.values.square()).sqrt()
    return norms.reciprocal().where(norms > _SHORTEST, 0)


def _shrunk(similarity: Tensor, shared: Tensor, shrinkage: float) -> Tensor:
    return similarity.mul_(shared).div_(shared.add_(shrinkage))
