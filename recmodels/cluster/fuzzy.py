"""Fuzzy c-means (Bezdek 1981). With d_ij the distance from point i to centre j, and a fuzzifier m > 1:

J = sum_ij mu_ij^m d_ij^2
mu_ij = 1 / sum_k (d_ij / d_ik)^(2 / (m - 1))
C_j = sum_i mu_ij^m x_i / sum_i mu_ij^m
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.arguments import checked
from recmodels.cluster.centres import Start, centred, squared_distances, squared_lengths, starting_centres
from recmodels.errors import require
from recmodels.ops.precision import full_precision
from recmodels.ops.tiles import tiles

_NEGLIGIBLE = -60.0  # a log weight; anything smaller would only make slow, subnormal numbers


class FuzzyPartition(NamedTuple):
    centres: Tensor  # (clusters, width)
    memberships: Tensor  # (n, clusters); each row sums to 1
    objective: Tensor  # J

    @property
    def labels(self) -> Tensor:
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
    """Iterate until J changes by less than `tolerance` of itself. m defaults to `safe_fuzzifier`."""
    points, mean = centred(points, clusters)
    fuzzifier = safe_fuzzifier(points) if fuzzifier is None else fuzzifier
    lengths = squared_lengths(points)
    centres = starting_centres(points, clusters, start, mean)
    before = points.new_tensor(torch.inf)
    for _ in range(iterations):
        centres, _, objective = fuzzy_step(points, centres, fuzzifier, lengths)
        if (before - objective).abs() < tolerance * objective:
            break
        before = objective
    _, final, objective = fuzzy_step(points, centres, fuzzifier, lengths)
    return FuzzyPartition(centres + mean, final, objective)


def fuzzy_step(
    points: Tensor, centres: Tensor, fuzzifier: float, lengths: Tensor | None = None
) -> FuzzyPartition:
    """The memberships and J that `centres` give, with the new centres that follow from them."""
    lengths = squared_lengths(points) if lengths is None else lengths
    distances, shares = points.new_empty(2, len(centres), len(points))
    sums, totals = torch.zeros_like(centres), centres.new_zeros(len(centres), 1)
    # A small tile is still in the cache for the second product, which saves a pass over memory.
    for tile in tiles(len(points), 96 * points.shape[1], points.device):
        distances[:, tile] = squared_distances(points[tile], centres, lengths[tile])
        logs = _log_memberships(distances[:, tile], fuzzifier)
        shares[:, tile] = logs.exp()
        weights = logs.mul_(fuzzifier).clamp_(min=_NEGLIGIBLE).exp_()
        sums.addmm_(weights, points[tile])
        totals += weights.sum(1, keepdim=True)
    return FuzzyPartition(sums / totals, shares.T, _objective(distances, fuzzifier))


def memberships(points: Tensor, centres: Tensor, fuzzifier: float) -> Tensor:
    """(n, clusters). A point on a centre belongs to it alone, or equally to all that lie there."""
    return _log_memberships(squared_distances(points, centres), fuzzifier).exp().T.contiguous()


def objectives(points: Tensor, centre_sets: Tensor, fuzzifier: float) -> Tensor:
    """J for each of (sets, clusters, width) centres, under the best memberships for them."""
    lengths = squared_lengths(points)
    return torch.cat(
        [
            _objective(squared_distances(points, centre_sets[tile], lengths), fuzzifier)
            for tile in tiles(len(centre_sets), 64 * centre_sets.shape[1] * len(points), points.device)
        ]
    )


def partition_coefficient(shares: Tensor) -> Tensor:
    """From 1 / clusters, when the memberships have collapsed, to 1, when they are crisp."""
    return shares.square().sum(1).mean()


def safe_fuzzifier(points: Tensor) -> float:
    """An m, at most 2, under which the centres cannot all settle on the points' mean.

    The mean attracts them once m > 1 / (1 - 2 lambda), where lambda is the largest eigenvalue of the second
    moment of the points' directions from it. This returns 1 + 2 sum(eigenvalues^2), which is always less.
    """
    directions = normalize(points - points.mean(0), dim=1, eps=torch.finfo(points.dtype).tiny)
    narrow = directions if len(points) >= points.shape[1] else directions.T
    concentration = float((narrow.T @ narrow / len(points)).square().sum())
    return min(2.0, 1 + 2 * concentration) if concentration else 2.0


def _log_weights(distances: Tensor, fuzzifier: float) -> Tensor:
    require(fuzzifier > 1, f"fuzzifier must be above 1, not {fuzzifier}. For crisp clusters use k-means.")
    return distances.clamp_(min=torch.finfo(distances.dtype).tiny).log().mul_(1 / (1 - fuzzifier))


def _log_memberships(distances: Tensor, fuzzifier: float) -> Tensor:
    return _log_weights(distances, fuzzifier).log_softmax(-2)


def _objective(distances: Tensor, fuzzifier: float) -> Tensor:
    """J = sum_i (sum_j d_ij^(-2 / (m - 1)))^(1 - m), with each point's nearest centre factored out."""
    logs = _log_weights(distances, fuzzifier)
    totals = logs.sub_(logs.amax(-2, keepdim=True)).clamp_(min=_NEGLIGIBLE).exp_().sum(-2)
    return (distances.amin(-2) * totals.pow_(1 - fuzzifier)).sum(-1, dtype=torch.float64)
