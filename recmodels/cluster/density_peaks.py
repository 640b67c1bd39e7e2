"""Clustering by density peaks (Rodriguez and Laio 2014), in memory that is linear in the points."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.arguments import checked
from recmodels.cluster.centres import require_cluster_count
from recmodels.errors import require
from recmodels.ops.distances import Density, Gaps, Metric, densities, nearest_earlier
from recmodels.ops.precision import full_precision

_CUTOFF_SAMPLE = 1500  # points, which give a million pairs


@dataclass(frozen=True)
class DecisionGraph:
    rho: Tensor
    delta: Tensor
    leaders: Tensor  # each point's nearest denser point
    candidates: Tensor  # all points by falling rho * delta, the densest first
    cutoff: float  # d_c

    def drops(self) -> Tensor:
        """Entry k is the factor by which rho * delta falls after k centres, for k up to about 2 sqrt(n).

        Entries 0 and 1 are 1, because the densest point's delta is only a convention.
        """
        top = (self.rho * self.delta)[self.candidates[1 : 2 * math.isqrt(len(self.rho)) + 1]]
        return torch.cat([top.new_ones(2), (top[:-1] / top[1:]).nan_to_num(nan=1.0)])

    def cut(self, clusters: int) -> Peaks:
        """Make the top candidates centres, and let the others follow their leaders, by pointer jumping."""
        n = len(self.rho)
        require_cluster_count(clusters, n)
        centres = self.candidates[:clusters]
        leaders = self.leaders.index_put((centres,), centres)
        for _ in range(n.bit_length()):
            leaders = leaders[leaders]
        numbers = torch.empty_like(leaders).index_put_(
            (centres,), torch.arange(clusters, device=centres.device)
        )
        return Peaks(numbers[leaders], centres, self)


@dataclass(frozen=True)
class Peaks:
    labels: Tensor  # each point's cluster
    centres: Tensor  # each cluster's peak, as the index of a point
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
    """Cluster the rows of `points` around the highest rho * delta of their `decision_graph`.

    There are `clusters` centres, or one per `size` points, or else those above the steepest drop.
    """
    require(clusters is None or size is None, "Give the number of clusters or their size, not both.")
    require(size is None or size >= 1, f"size must be at least 1, not {size}.")
    graph = decision_graph(points, metric=metric, density=density, quantile=quantile, reach=reach)
    if clusters is None:
        clusters = max(1, round(len(points) / size) if size else int(graph.drops().argmax()))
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
    """With d the Euclidean distance or 1 - cosine:

    d_c     = the `quantile` of pair distances
    rho_i   = sum_j exp(-(d_ij / d_c)^2), or the count of d_ij < d_c, over the j nearer than `reach`
    delta_i = the distance to the nearest denser point; of two with equal rho, the first is the denser
    """
    require(
        points.ndim == 2 and len(points),
        f"Points must be a matrix with a row each, not {tuple(points.shape)}.",
    )
    require(points.isfinite().all(), "Points must be finite.")
    require(0 < quantile < 1, f"quantile must be between 0 and 1, not {quantile}.")
    gaps = Gaps.between(points if points.is_floating_point() else points.float(), metric)
    cutoff = _cutoff(gaps, quantile)
    rho = densities(gaps, cutoff, reach, density)

    order = rho.argsort(descending=True, stable=True)
    gaps = gaps[order]
    delta, leaders = nearest_earlier(gaps)
    delta[0] = gaps.distances(gaps.block(slice(1), slice(None)).max())
    others = (rho[order] * delta)[1:].argsort(descending=True, stable=True) + 1
    place = order.argsort()
    return DecisionGraph(
        rho, delta[place], order[leaders][place], torch.cat([order[:1], order[others]]), cutoff
    )


def _cutoff(gaps: Gaps, quantile: float) -> float:
    """The quantile of distances between distinct points, from a fixed sample if there are many."""
    sample = torch.randperm(len(gaps), generator=torch.Generator().manual_seed(0))[:_CUTOFF_SAMPLE]
    gaps = gaps[sample.to(gaps.left.device)]
    pairs = gaps.block(slice(None), slice(None)).tril_(-1)
    rounding = 8 * torch.finfo(pairs.dtype).eps * torch.linalg.vecdot(gaps.left.abs(), gaps.right.abs())
    pairs = pairs[pairs > rounding[:, None]]
    if not len(pairs):
        return 1.0
    # Halfway between two distances, so that rounding does not decide which side of d_c a pair is on.
    lowest = pairs.topk(min(len(pairs), int(quantile * len(pairs)) + 2), largest=False).values
    return float(gaps.distances(lowest[-2:]).mean())
