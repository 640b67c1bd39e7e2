"""Fuzzy c-means (Bezdek 1981), in which each point has a degree of membership in every cluster.

With d_ij the distance from point x_i to centre C_j, and a fuzzifier m > 1:

    J     = sum_ij mu_ij^m d_ij^2                        the objective
    mu_ij = 1 / sum_k (d_ij / d_ik)^(2 / (m - 1))        the best memberships for given centres
    C_j   = sum_i mu_ij^m x_i / sum_i mu_ij^m            the best centres for given memberships

The powers would overflow when m is near 1, so they are computed in logs.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.arguments import checked
from recmodels.cluster.centres import (
    Start,
    check_and_centre,
    squared_distances,
    squared_norms,
    starting_centres,
)
from recmodels.errors import require
from recmodels.ops.precision import full_precision
from recmodels.ops.tiles import tiles

_USUAL_FUZZIFIER = 2.0
# A smaller weight than exp(-60) would add nothing, and would only lead to slow, subnormal numbers.
_MIN_LOG_WEIGHT = -60.0
# `fuzzy_step` works on tiles (slices) of the points, sized by this figure. It is far more than a coordinate
# needs, so that a tile is still in the cache for its second matrix product, which saves a pass over memory.
_BYTES_PER_COORDINATE = 96
_BYTES_PER_DISTANCE = 64  # a generous estimate of the working memory in `objectives`


class FuzzyPartition(NamedTuple):
    """The result of fuzzy c-means."""

    centres: Tensor  # (clusters, width)
    memberships: Tensor  # (n, clusters); each row sums to 1
    objective: Tensor  # J

    @property
    def labels(self) -> Tensor:
        """Each point's cluster of highest membership, (n,)."""
        return self.memberships.argmax(1)


@checked
@full_precision()
def fuzzy_cmeans(
    points: Tensor,
    clusters: int,
    *,
    fuzzifier: float | None = None,
    start: Start | Tensor = "k-means++",
    iterations: int = 300,
    tolerance: float = 1e-6,
) -> FuzzyPartition:
    """Cluster points by fuzzy c-means, which minimizes J = sum_ij mu_ij^m d_ij^2.

    Args:
        points: An (n, width) matrix with a row for each point.
        clusters: The number of clusters, from 1 to n.
        fuzzifier: The exponent m, above 1. The larger it is, the more even the memberships are. By default
            `safe_fuzzifier` chooses it from the points.
        start: How the first centres are chosen: "k-means++", "random" points, or a (clusters, width) tensor.
        iterations: The maximum number of iterations.
        tolerance: The iterations end once J changes by less than this fraction of itself.

    Returns:
        The (clusters, width) `centres`, the (n, clusters) `memberships` and the `objective` J.

    Example:
        >>> import torch
        >>> points = torch.tensor([[0.0], [1.0], [5.0], [9.0], [10.0]])
        >>> result = fuzzy_cmeans(points, 2, fuzzifier=2, start=torch.tensor([[0.0], [10.0]]))
        >>> result.memberships[:, 0].round(decimals=1)
        tensor([1.0000, 1.0000, 0.5000, 0.0000, 0.0000])
    """
    points, mean = check_and_centre(points, clusters)
    if fuzzifier is None:
        fuzzifier = safe_fuzzifier(points)
    point_norms = squared_norms(points)
    centres = starting_centres(points, clusters, start, mean)
    previous_objective = points.new_tensor(torch.inf)
    for _ in range(iterations):
        centres, _, objective = fuzzy_step(points, centres, fuzzifier, point_norms)
        if (previous_objective - objective).abs() < tolerance * objective:
            break
        previous_objective = objective
    # One more step gives the memberships and the J that belong to the final centres.
    _, memberships, objective = fuzzy_step(points, centres, fuzzifier, point_norms)
    return FuzzyPartition(centres + mean, memberships, objective)


def fuzzy_step(
    points: Tensor, centres: Tensor, fuzzifier: float, point_norms: Tensor | None = None
) -> FuzzyPartition:
    """Return the memberships and the J that `centres` give, with the new centres that follow from them.

    Pass `squared_norms(points)` as `point_norms` to save computing it again.
    """
    if point_norms is None:
        point_norms = squared_norms(points)
    distances, memberships = points.new_empty(2, len(centres), len(points))
    weighted_sums = torch.zeros_like(centres)
    total_weights = centres.new_zeros(len(centres), 1)
    for tile in tiles(len(points), _BYTES_PER_COORDINATE * points.shape[1], points.device):
        distances[:, tile] = squared_distances(points[tile], centres, point_norms[tile])
        log_memberships = _log_memberships(distances[:, tile], fuzzifier)
        memberships[:, tile] = log_memberships.exp()
        weights = log_memberships.mul_(fuzzifier).clamp_(min=_MIN_LOG_WEIGHT).exp_()  # mu^m
        weighted_sums.addmm_(weights, points[tile])
        total_weights += weights.sum(1, keepdim=True)
    return FuzzyPartition(weighted_sums / total_weights, memberships.T, _objective(distances, fuzzifier))


def fuzzy_memberships(points: Tensor, centres: Tensor, fuzzifier: float) -> Tensor:
    """Return the (n, clusters) memberships of the (n, width) `points`.

    A point that lies on a centre belongs to it alone, or equally to all the centres that lie there.
    """
    return _log_memberships(squared_distances(points, centres), fuzzifier).exp().T.contiguous()


def objectives(points: Tensor, centre_sets: Tensor, fuzzifier: float) -> Tensor:
    """Return J, (n_sets,), for each of the (n_sets, clusters, width) centres under its best memberships."""
    point_norms = squared_norms(points)
    bytes_per_set = _BYTES_PER_DISTANCE * centre_sets.shape[1] * len(points)
    parts = [
        _objective(squared_distances(points, centre_sets[tile], point_norms), fuzzifier)
        for tile in tiles(len(centre_sets), bytes_per_set, points.device)
    ]
    return torch.cat(parts)


def partition_coefficient(memberships: Tensor) -> Tensor:
    """Measure how crisp (n, clusters) memberships are: 1 / clusters if all are equal, and 1 if all 0 or 1."""
    return memberships.square().sum(1).mean()


def safe_fuzzifier(points: Tensor) -> float:
    """Return an m, at most 2, under which the centres cannot all collapse onto the points' mean.

    The mean attracts them once m > 1 / (1 - 2 lambda), where lambda is the largest eigenvalue of the second
    moment of the points' directions from it. This returns 1 + 2 sum(eigenvalues^2), which is always less.
    """
    directions = normalize(points - points.mean(0), dim=1, eps=torch.finfo(points.dtype).tiny)
    # X^T X and X X^T have the same nonzero eigenvalues, so the smaller of the two is built.
    tall = directions if len(points) >= points.shape[1] else directions.T
    second_moment = tall.T @ tall / len(points)
    squared_eigenvalue_sum = float(second_moment.square().sum())
    if not squared_eigenvalue_sum:  # All the points are equal.
        return _USUAL_FUZZIFIER
    return min(_USUAL_FUZZIFIER, 1 + 2 * squared_eigenvalue_sum)


def _log_weights(distances: Tensor, fuzzifier: float) -> Tensor:
    """Return log d^(-2 / (m - 1)), the log of the memberships before they are normalized.

    The (..., clusters, n) squared `distances` are clamped in place, so that none is 0.
    """
    require(fuzzifier > 1, f"fuzzifier must be above 1, not {fuzzifier}. For crisp clusters use k-means.")
    distances.clamp_(min=torch.finfo(distances.dtype).tiny)
    return distances.log().mul_(1 / (1 - fuzzifier))


def _log_memberships(distances: Tensor, fuzzifier: float) -> Tensor:
    return _log_weights(distances, fuzzifier).log_softmax(-2)


def _objective(distances: Tensor, fuzzifier: float) -> Tensor:
    """Return J = sum_i (sum_j d_ij^(-2 / (m - 1)))^(1 - m) from (..., clusters, n) squared distances."""
    log_weights = _log_weights(distances, fuzzifier)
    # Factoring out each point's nearest centre keeps the inner sum between 1 and the number of clusters.
    log_weights.sub_(log_weights.amax(-2, keepdim=True))
    inner_sums = log_weights.clamp_(min=_MIN_LOG_WEIGHT).exp_().sum(-2)
    by_point = distances.amin(-2) * inner_sums.pow_(1 - fuzzifier)
    return by_point.sum(-1, dtype=torch.float64)
