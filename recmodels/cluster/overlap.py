"""Letting points on the border of a cluster join its neighbours too (Lancichinetti et al. 2009)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, threshold_

from recmodels.ops.sparse import bag_sums, offsets_of
from recmodels.ops.tiles import tiles


@dataclass(frozen=True)
class Overlap:
    points: Tensor  # with `clusters`, the memberships beyond each point's own, sorted by point
    clusters: Tensor
    border: Tensor  # for each point: it is within d_c of another cluster, or has joined one
    linked: Tensor  # for each point: it has a link at all


def overlap(
    points: Tensor,
    labels: Tensor,
    cutoff: float,
    *,
    link: float = 0.27,
    alpha: float = 1.0,
    within_cutoff: bool = True,
) -> Overlap:
    """Find the further clusters whose fitness each point raises.

        f(G) = k_in / (k_in + k_out)^alpha

    Two points whose cosine exceeds `link` are linked, with the cosine as weight. k_in is twice the weight of
    the links inside G, and k_out the weight of those that leave it. A point may join the clusters that have a
    member within `cutoff` of it (in 1 - cosine), or, without `within_cutoff`, all that it is linked to.
    Every point is judged against the clusters as given, so their order does not matter.
    """
    n_clusters = int(labels.max()) + 1
    by_cluster = labels.argsort(stable=True)
    offsets = offsets_of(torch.bincount(labels, minlength=n_clusters)).long()
    unit = normalize(points, dim=1)

    def per_cluster(weights: Tensor) -> Tensor:
        return bag_sums(by_cluster, offsets, weights).T

    inner, total = torch.zeros(2, n_clusters, dtype=torch.float64, device=points.device)
    for tile, weights in _links(unit, link):
        pull = per_cluster(weights).double()
        total += pull.sum(0)
        inner += (pull * _is_home(labels[tile], n_clusters)).sum(0)

    tiny = torch.finfo(total.dtype).tiny
    fitness = inner / total.pow(alpha).clamp(min=tiny)
    joined, border, linked = [], [], []
    for tile, weights in _links(unit, link):
        pull = per_cluster(weights).double()
        strength = pull.sum(1, keepdim=True)
        away = ~_is_home(labels[tile], n_clusters)
        near = away & (per_cluster(threshold_(weights, 1 - cutoff, 0)) > 0)
        raises = (inner + 2 * pull) / (total + strength).pow(alpha).clamp(min=tiny) > fitness
        joins = raises & (near if within_cutoff else away & (pull > 0))
        point, cluster = joins.nonzero().T
        joined.append(torch.stack([point + tile.start, cluster]))
        border.append((near | joins).any(1))
        linked.append(strength[:, 0] > 0)
    point, cluster = torch.cat(joined, 1)
    return Overlap(point, cluster, torch.cat(border), torch.cat(linked))


def _links(unit: Tensor, link: float) -> Iterator[tuple[slice, Tensor]]:
    """For each tile of points, the (all points, tile) matrix of link weights."""
    for tile in tiles(len(unit), 16 * len(unit), unit.device):
        weights = threshold_(unit @ unit[tile].T, link, 0)
        weights[tile].fill_diagonal_(0)
        yield tile, weights


def _is_home(labels: Tensor, n_clusters: int) -> Tensor:
    return labels[:, None] == torch.arange(n_clusters, device=labels.device)
