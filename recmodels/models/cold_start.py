"""Vectors for users and items that have attributes and no rows."""

import torch
from torch import Tensor

from recmodels.ops.least_squares import conjugate_gradients
from recmodels.ops.sparse import SparseRows

_PENALTY = 3.0
_HALF_WEIGHT = 5  # a trained vector counts for half with this many rows
_STEPS = 10  # of conjugate gradients, between two looks at the residual
_MOST_ROUNDS = 20
_TOLERANCE = 1e-3  # of the residual, relative to the first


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
        centre = attributes.column_sums(attributes.values * attributes.at_entries(shares[:, 0]))
        coefficients = _ridge(attributes, centre, weights[:, 0], vectors - mean)
        expected = (attributes @ coefficients).add_(mean - centre @ coefficients)
    return expected, shares[:, 0] @ (vectors - expected).square_()


def _ridge(attributes: SparseRows, centre: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
    """The weighted regression of centred `targets` on the attributes less their `centre`.

    Conjugate gradients need only sparse products, and never the dense features x features matrix.
    """
    total = weights.sum()
    entry_weights = attributes.at_entries(weights)
    spreads = attributes.column_sums(entry_weights * attributes.values.square()) - total * centre.square()
    # Scaled so that the system's diagonal is 1, common and rare categories converge alike.
    scales = (spreads.clamp(min=0) + _PENALTY).rsqrt()
    scaled = attributes.with_values(attributes.values * scales[attributes.columns])
    weighted = scaled.with_values(scaled.values * entry_weights).transposed()
    centre = centre * scales
    penalties = _PENALTY * scales.square()[:, None]

    def times_matrix(solutions: Tensor) -> Tensor:
        columns = solutions.T
        product = (weighted @ (scaled @ columns)).addcmul_(penalties, columns)
        return product.addr_(centre, total * centre @ columns, alpha=-1).T

    rhs = (weighted @ targets).T
    solutions = torch.zeros_like(rhs)
    for _ in range(_MOST_ROUNDS):
        conjugate_gradients(times_matrix, rhs, solutions, _STEPS)
        if (rhs - times_matrix(solutions)).norm() <= _TOLERANCE * rhs.norm():
            break
    return solutions.T * scales[:, None]
