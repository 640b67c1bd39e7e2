"""Measures of the similarity between rows, for the neighbour search.

Each measure compares a batch of queries with the candidates. It returns the indices of the candidates whose
similarity may differ from 0, (n_matched,) in ascending order, and their similarities, (n_matched, n_queries).

The sparse measures work only on the columns that the queries use. There, `rows` are the matched candidates,
and `query_values` are the queries as a dense (n_used_columns, n_queries) matrix. Flags are 1 where a matrix
has an entry.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.models.neighbours.shared_columns import shared_columns
from recmodels.ops.sparse import SparseRows

# A row of standardized ratings with a smaller norm holds only rounding error, as a constant rater's does.
_MIN_NORM = 1e-4


def cosine(queries: SparseRows, candidates: SparseRows, shrinkage: float = 0) -> tuple[Tensor, Tensor]:
    """Measure a . b / (|a| |b|), times n / (n + shrinkage), where the two rows have n columns in common.

    The norms run over whole rows. On ratings minus their user's mean, this is the mean-centred (or
    "improved") cosine of users and the adjusted cosine of items.
    """
    matched, rows, query_values, query_flags = shared_columns(candidates, queries)
    inverse_norms = _inverse_norms(candidates)[matched]
    rows = rows.with_values(rows.values * inverse_norms[rows.entry_rows()])
    similarity = rows @ query_values.mul_(_inverse_norms(queries))
    if shrinkage:
        _shrink(similarity, rows.binarized() @ query_flags, shrinkage)
    return matched, similarity


def pearson(queries: SparseRows, candidates: SparseRows, shrinkage: float = 0) -> tuple[Tensor, Tensor]:
    """Measure the correlation over the n columns that two rows have in common, times n / (n + shrinkage).

    It is 0 if either row is constant in those columns.
    """
    matched, rows, query_values, query_flags = shared_columns(candidates, queries)
    # Variances come from differences of sums, which float32 would leave as noise.
    rows = rows.with_values(rows.values.double())
    query_values = query_values.double()
    query_flags = query_flags.double()

    # Each sum runs over the shared columns of a query a and a candidate b.
    n_shared = rows.binarized() @ query_flags
    sum_a = rows.binarized() @ query_values
    sum_aa = rows.binarized() @ query_values.square()
    sum_b = rows @ query_flags
    sum_bb = rows.with_values(rows.values.square()) @ query_flags
    count = n_shared.clamp(min=1)
    scatter_a = sum_aa - sum_a.square() / count
    scatter_b = sum_bb - sum_b.square() / count

    similarity = rows @ query_values - sum_a * sum_b / count
    similarity *= (scatter_a * scatter_b).rsqrt()
    similarity = similarity.where(scatter_a.minimum(scatter_b) > _MIN_NORM**2, 0)
    if shrinkage:
        _shrink(similarity, n_shared, shrinkage)
    return matched, similarity.float()


def dense_cosine(queries: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Measure the cosine between the rows of two dense matrices."""
    # The product is in float64, so that the order in which it happens to add cannot reorder neighbours.
    similarity = unit_rows(candidates).double() @ unit_rows(queries).double().T
    return torch.arange(len(candidates), device=candidates.device), similarity.float()


def unit_rows(points: Tensor) -> Tensor:
    """Scale each row to length 1, or to 0 if it is too short to have a direction."""
    return normalize(points, dim=1) * (points.norm(dim=1, keepdim=True) > _MIN_NORM)


def _inverse_norms(rows: SparseRows) -> Tensor:
    norms = rows.row_sums(rows.values.square()).sqrt()
    return norms.reciprocal().where(norms > _MIN_NORM, 0)


def _shrink(similarity: Tensor, n_shared: Tensor, shrinkage: float) -> None:
    """Multiply `similarity` by n / (n + shrinkage), in place. `n_shared` is overwritten too."""
    similarity.mul_(n_shared)
    similarity.div_(n_shared.add_(shrinkage))
