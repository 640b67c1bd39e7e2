"""Clustering by density peaks (Rodriguez and Laio 2014), in memory that is linear in the number of points.

A cluster's centre is a point that has a high density, rho, and a long distance, delta, to any denser point.
Every other point joins the cluster of its nearest denser point, which is called its leader.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.arguments import checked
from recmodels.cluster.centres import require_cluster_count
from recmodels.errors import require
from recmodels.ops.distances import Density, FactoredDistances, Metric, densities, nearest_earlier
from recmodels.ops.precision import full_precision

# The cutoff is estimated from at most this many points, which give about a million pairs.
_CUTOFF_SAMPLE_SIZE = 1500
# A computed distance within this many rounding errors of 0 is taken to be between equal points.
_ROUNDING_ERRORS = 8


@dataclass(frozen=True)
class DecisionGraph:
    """Each point's rho and delta, from which any number of clusters can be cut."""

    rho: Tensor  # (n,): the local density
    delta: Tensor  # (n,): the distance to the nearest denser point
    leaders: Tensor  # (n,): the index of the nearest denser point
    candidates: Tensor  # (n,): the densest point's index, and then the others' by falling rho * delta
    cutoff: float  # d_c, the distance that sets the scale of the density

    def drop_ratios(self) -> Tensor:
        """Return, at index k, the factor by which rho * delta falls after k centres, up to about 2 sqrt(n).

        Entries 0 and 1 are 1, because the densest point's delta is only a convention.
        """
        max_clusters = 2 * math.isqrt(len(self.rho))
        scores = (self.rho * self.delta)[self.candidates[1 : max_clusters + 1]]
        ratios = (scores[:-1] / scores[1:]).nan_to_num(nan=1.0)
        return torch.cat([scores.new_ones(2), ratios])

    def cut(self, clusters: int) -> Peaks:
        """Make the first `clusters` candidates the centres, and give every other point its leader's label."""
        n_points = len(self.rho)
        require_cluster_count(clusters, n_points)
        centres = self.candidates[:clusters]
        # A centre leads itself. Each round of pointer jumping then halves every chain of leaders.
        leaders = self.leaders.index_put((centres,), centres)
        for _ in range(n_points.bit_length()):
            leaders = leaders[leaders]
        label_of_centre = torch.empty_like(leaders)
        label_of_centre[centres] = torch.arange(clusters, device=centres.device)
        return Peaks(label_of_centre[leaders], centres, self)


@dataclass(frozen=True)
class Peaks:
    """The result of clustering by density peaks."""

    labels: Tensor  # (n,): each point's cluster
    centres: Tensor  # (clusters,): the index of the point at each cluster's peak
    graph: DecisionGraph


@checked
def density_peaks(
    points: Tensor,
    clusters: int | None = None,
    *,
    size: int | None = None,
    metric: Metric = "euclidean",
    density: Density = "gaussian",
    quantile: float = 0.02,
    reach: float = math.inf,
) -> Peaks:
    """Cluster points around those with the highest rho * delta in their `decision_graph`.

    Args:
        points: An (n, width) matrix with a row for each point.
        clusters: The number of clusters. If neither this nor `size` is given, the centres are the points
            above the steepest drop in rho * delta.
        size: The mean number of points in a cluster, as another way to set the number of clusters.
        metric: "euclidean", or "cosine" for the distance 1 - cosine.
        density: "gaussian" sums exp(-(d / d_c)^2) over the other points; "count" counts those within d_c.
        quantile: The quantile of the distances between points that is taken as the cutoff d_c.
        reach: Points at this distance or more add nothing to each other's density.

    Returns:
        The (n,) `labels`, the (clusters,) indices of the `centres`, and the decision `graph`.

    Example:
        >>> import torch
        >>> points = torch.tensor([[0.0], [1.0], [2.0], [10.0], [11.0], [12.0]])
        >>> peaks = density_peaks(points, 2)
        >>> peaks.labels.tolist()
        [0, 0, 0, 1, 1, 1]
        >>> peaks.centres.tolist()
        [1, 4]
    """
    require(clusters is None or size is None, "Give the number of clusters or their size, not both.")
    require(size is None or size >= 1, f"size must be at least 1, not {size}.")
    graph = decision_graph(points, metric=metric, density=density, quantile=quantile, reach=reach)
    if clusters is None:
        estimate = round(len(points) / size) if size else int(graph.drop_ratios().argmax())
        clusters = max(1, estimate)
    return graph.cut(clusters)


@checked
@full_precision()
def decision_graph(
    points: Tensor,
    *,
    metric: Metric = "euclidean",
    density: Density = "gaussian",
    quantile: float = 0.02,
    reach: float = math.inf,
) -> DecisionGraph:
    """Compute each point's density, rho, and its distance to the nearest denser point, delta.

    Of two points with equal rho, the first counts as the denser. The densest point's delta is its distance
    to the farthest point.

    Args:
        points: An (n, width) matrix with a row for each point.
        metric: "euclidean", or "cosine" for the distance 1 - cosine.
        density: "gaussian" sums exp(-(d / d_c)^2) over the other points; "count" counts those within d_c.
        quantile: The quantile of the distances between points that is taken as the cutoff d_c.
        reach: Points at this distance or more add nothing to each other's density.

    Returns:
        The graph, whose `cut` gives any number of clusters without computing the distances again.

    Example:
        >>> import torch
        >>> graph = decision_graph(torch.tensor([[0.0], [1.0], [2.0], [10.0], [11.0], [12.0]]))
        >>> graph.delta.round().tolist()
        [1.0, 11.0, 1.0, 1.0, 10.0, 1.0]
        >>> graph.cut(2).labels.tolist()
        [0, 0, 0, 1, 1, 1]
    """
    require(
        points.ndim == 2 and len(points),
        f"Points must be a matrix with a row each, not {tuple(points.shape)}.",
    )
    require(points.isfinite().all(), "Points must be finite.")
    require(0 < quantile < 1, f"quantile must be between 0 and 1, not {quantile}.")
    # The (n, n) matrix is held as two thin factors, `left @ right.T`, and `block` computes a part of it.
    # Euclidean distances come out squared, which `root` undoes.
    distances = FactoredDistances.between(points if points.is_floating_point() else points.float(), metric)
    cutoff = _cutoff(distances, quantile)
    rho = densities(distances, cutoff, reach, density)

    # With the points sorted by falling density, the nearest denser point is the nearest earlier one.
    order = rho.argsort(descending=True, stable=True)
    distances = distances[order]
    delta, leaders = nearest_earlier(distances)
    from_densest = distances.block(slice(1), slice(None))
    delta[0] = distances.root(from_densest.max())
    scores = rho[order] * delta
    others = scores[1:].argsort(descending=True, stable=True) + 1
    candidates = torch.cat([order[:1], order[others]])

    ranks = order.argsort()  # Indexing by these restores the points' own order.
    return DecisionGraph(rho, delta[ranks], order[leaders][ranks], candidates, cutoff)


def _cutoff(distances: FactoredDistances, quantile: float) -> float:
    """Return the quantile of the distances between unequal points, from a fixed sample if there are many."""
    shuffled = torch.randperm(len(distances), generator=torch.Generator().manual_seed(0))
    sample = distances[shuffled[:_CUTOFF_SAMPLE_SIZE].to(distances.left.device)]
    pairs = sample.block(slice(None), slice(None)).tril_(-1)
    # Each distance is a dot product of a row of `left` and one of `right`, and its error grows with them.
    magnitudes = torch.linalg.vecdot(sample.left.abs(), sample.right.abs())
    rounding_errors = _ROUNDING_ERRORS * torch.finfo(pairs.dtype).eps * magnitudes
    pairs = pairs[pairs > rounding_errors[:, None]]
    if not len(pairs):  # All the points are equal, so any cutoff will do.
        return 1.0
    # The cutoff lies halfway between two distances, so that rounding does not decide a pair's side of it.
    n_shortest = min(len(pairs), int(quantile * len(pairs)) + 2)
    shortest = pairs.topk(n_shortest, largest=False).values
    return float(sample.root(shortest[-2:]).mean())
