"""Clustering by density peaks (Rodriguez and Laio 2014), in memory that is linear in the points."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.errors import require
from recmodels.ops.distances import Density, Gaps, Metric, densities, nearest_earlier

_CUTOFF_SAMPLE = 1500  # points, which give a million pairs


@dataclass(frozen=True)
class Peaks:
    labels: Tensor  # each point's cluster
    centres: Tensor  # each cluster's peak, as the index of a point
    rho: Tensor
    delta: Tensor
    cutoff: float  # d_c


def density_peaks(
    points: Tensor,
    clusters: int | None = None,
    *,
    size: int | None = None,
    metric: Metric = "euclidean",
    density: Density = "gaussian",
    quantile: float = 0.02,
    reach: float = math.inf,
    least_drop: float = 1.0,
) -> Peaks:
    """Cluster the rows of `points`.

        d_c     = the `quantile` of pair distances
        rho_i   = sum_j exp(-(d_ij / d_c)^2), or the count of d_ij < d_c, over the j nearer than `reach`
        delta_i = the distance to the nearest denser point; of two with equal rho, the first is the denser

    The centres have the highest rho * delta, and every other point follows its nearest denser one. There are
    `clusters` centres, or one per `size` points, or else those above the steepest drop in rho * delta. If that
    drop is by a factor under `least_drop`, no count stands out and there are sqrt(n / 2).
    """
    n = len(points)
    require(n > 0 and points.isfinite().all(), "Density peaks need at least one point, and finite values.")
    require(clusters is None or size is None, "Give the number of clusters or their size, not both.")
    require(clusters is None or 1 <= clusters <= n, f"clusters must be from 1 to {n}, not {clusters}.")
    require(size is None or size >= 1, f"size must be at least 1, not {size}.")
    gaps = Gaps.between(points, metric)
    cutoff = _cutoff(gaps, quantile)
    rho = densities(gaps, cutoff, reach, density)

    # From here on, points are numbered from the densest down.
    order = rho.argsort(descending=True, stable=True)
    gaps = gaps[order]
    delta, leaders = nearest_earlier(gaps)
    delta[0] = gaps.distances(gaps.block(slice(1), slice(None)).max())
    prominence = rho[order] * delta
    prominence[0] = prominence.max()
    prominence, candidates = prominence.sort(descending=True, stable=True)
    if clusters is None:
        clusters = max(1, round(n / size)) if size else _count_above_drop(prominence, least_drop)
    centres = candidates[:clusters]
    labels = _follow(leaders, centres)
    place = order.argsort()
    return Peaks(labels[place], order[centres], rho, delta[place], cutoff)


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


def _count_above_drop(prominence: Tensor, least_drop: float) -> int:
    # The first point's delta is a convention, so the drop after it says nothing.
    top = prominence[1 : 2 * math.isqrt(len(prominence)) + 1]
    top = top[: int((top > 0).sum()) + 1]
    if len(top) < 2:
        return 1
    drop, position = (top[:-1] / top[1:]).max(0)
    return int(position) + 2 if drop >= least_drop else round(math.sqrt(len(prominence) / 2))


def _follow(leaders: Tensor, centres: Tensor) -> Tensor:
    """The number of the centre at the end of each point's chain of leaders, by pointer jumping."""
    leaders = leaders.index_put((centres,), centres)
    for _ in range(len(leaders).bit_length()):
        leaders = leaders[leaders]
    numbers = torch.arange(len(centres), device=centres.device)
    return torch.empty_like(leaders).index_put_((centres,), numbers)[leaders]
