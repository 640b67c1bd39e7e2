"""Vectors for users and items that have attributes and no rows."""

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

_PENALTY = 3.0
_HALF_WEIGHT = 5  # a trained vector counts for half with this many rows


def from_attributes(attributes: SparseRows | None, vectors: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """What each row's attributes predict of its vector, and the variance that they leave unexplained.

    This is a ridge regression of the trained vectors. A model's own prior will not do: it expects the
    implicit term of someone's ratings, which a row with none lacks.
    """
    weights = (counts / (counts + _HALF_WEIGHT))[:, None]
    shares = weights / weights.sum()
    mean = (shares * vectors).sum(0)
    expected = mean.expand_as(vectors)
    if attributes is not None:
        weighted = attributes.with_values(
            attributes.values * weights[attributes.entry_rows(), 0]
        ).transposed()
        columns, centre = attributes.transposed(), weighted.row_sums() / weights.sum()
        parts = tiles(columns.n_rows, 16 * len(vectors), vectors.device)
        gram = torch.cat([weighted @ columns[tile].dense().T for tile in parts], dim=1).double()
        gram -= weights.sum() * centre.double().outer(centre.double())
        gram.diagonal().add_(_PENALTY)
        coefficients = torch.linalg.solve(gram, (weighted @ (vectors - mean)).double()).float()
        expected = attributes @ coefficients + (mean - centre @ coefficients)
    return expected, (shares * (vectors - expected).square()).sum(0)
