"""Predicts vectors for users or items that have attributes and no interactions, by ridge regression."""

import torch
from torch import Tensor

from recmodels.ops.least_squares import conjugate_gradients
from recmodels.ops.sparse import SparseRows

# These two were chosen empirically. They keep the regression from fitting rare attributes and noisy vectors.
_RIDGE_PENALTY = 3.0
_HALF_WEIGHT_COUNT = 5  # a vector that was trained on this many interactions has the weight 1/2
# Conjugate gradients run in rounds of a few steps, until the residual is this fraction of its first value.
_TOLERANCE = 1e-3
_STEPS_PER_ROUND = 10
_MAX_ROUNDS = 20


def vectors_from_attributes(
    attributes: SparseRows | None, vectors: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Regress the trained vectors of users, or of items, on their attributes.

    A model such as SVD++ cannot use its own prior mean for this. That mean includes a term summed over the
    items that a user rated, and a user with no ratings lacks it.

    Args:
        attributes: (n, n_features). If it is None, every prediction is the weighted mean of the vectors.
        vectors: (n, width), the trained vectors.
        counts: (n,), the number of interactions behind each vector. Vectors with more get more weight, and
            those with none are ignored.

    Returns:
        The (n, width) predicted vectors, and the (width,) variance that they leave unexplained.
    """
    weights = counts / (counts + _HALF_WEIGHT_COUNT)
    fractions = weights / weights.sum()
    mean_vector = (fractions[:, None] * vectors).sum(0)
    predicted = mean_vector.expand_as(vectors)
    if attributes is not None:
        entry_fractions = attributes.at_entries(fractions)  # Each stored entry gets the fraction of its row.
        mean_attributes = attributes.column_sums(attributes.values * entry_fractions)
        coefficients = _ridge(attributes, mean_attributes, weights, vectors - mean_vector)
        intercept = mean_vector - mean_attributes @ coefficients
        predicted = (attributes @ coefficients).add_(intercept)
    return predicted, fractions @ (vectors - predicted).square_()


def _ridge(attributes: SparseRows, means: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
    """Return the (n_features, width) coefficients of a weighted ridge regression of the centred `targets`.

    With X the attributes less their (n_features,) `means`, it solves (X^T W X + penalty I) B = X^T W targets.
    Conjugate gradients need only sparse products, so neither X nor X^T W X is ever built.
    """
    total_weight = weights.sum()
    entry_weights = attributes.at_entries(weights)
    sums_of_squares = attributes.column_sums(entry_weights * attributes.values.square())
    gram_diagonal = sums_of_squares - total_weight * means.square()
    # Scaling the columns so that the system's diagonal is 1 makes common and rare categories converge alike.
    scales = (gram_diagonal.clamp(min=0) + _RIDGE_PENALTY).rsqrt()
    scaled = attributes.with_values(attributes.values * scales[attributes.columns])
    weighted_transpose = scaled.with_values(scaled.values * entry_weights).transposed()
    scaled_means = means * scales
    penalties = _RIDGE_PENALTY * scales.square()[:, None]

    def times_matrix(solutions: Tensor) -> Tensor:
        """Multiply (width, n_features) solutions by the system's matrix."""
        columns = solutions.T
        product = (weighted_transpose @ (scaled @ columns)).addcmul_(penalties, columns)
        # Centring the attributes subtracts a matrix of rank 1.
        return product.addr_(scaled_means, total_weight * scaled_means @ columns, alpha=-1).T

    rhs = (weighted_transpose @ targets).T
    solutions = torch.zeros_like(rhs)
    for _ in range(_MAX_ROUNDS):
        conjugate_gradients(times_matrix, rhs, solutions, _STEPS_PER_ROUND)
        if (rhs - times_matrix(solutions)).norm() <= _TOLERANCE * rhs.norm():
            break
    return solutions.T * scales[:, None]
