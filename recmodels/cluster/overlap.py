"""Letting points on the border of a cluster join its neighbours too (Lancichinetti et al. 2009)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.arguments import checked
from recmodels.cluster.kmeans import cluster_means, membership_matrix
from recmodels.errors import require
from recmodels.ops.precision import full_precision
from recmodels.ops.tiles import tiles


@dataclass(frozen=True)
class Overlap:
    points: Tensor  # with `clusters`, the memberships beyond each point's own, sorted by point
    clusters: Tensor
    border: Tensor  # for each point: it is within d_c of another cluster, or has joined one
    linked: Tensor  # for each point: it has a link at all


@checked
@full_precision()
def overlap(
    points: Tensor,
    labels: Tensor,
    cutoff: float,
    *,
    link: float = 0.27,
    alpha: float = 1.0,
    within_cutoff: bool = True,
    affinity: float = 0.0,
) -> Overlap:
    """Find the further clusters whose fitness each point raises.

        f(G) = k_in / (k_in + k_out)^alpha

    Two points whose cosine exceeds `link` are linked, with the cosine as weight. k_in is twice the weight of
    the links inside G, and k_out the weight of those that leave it. Every point is judged against the
    clusters as given, so their order does not matter.

    A point may join the clusters in which it has a link shorter than `cutoff` (in 1 - cosine), or, without
    `within_cutoff`, any link. `affinity` also asks that its mean link to their members be that share of the
    way from what is usual in its own cluster to its mean link at home.
    """
    require(
        points.ndim == 2 and len(points) == len(labels) > 0, "Give a matrix of points and a label for each."
    )
    unit, sizes = normalize(points.float(), dim=1), torch.bincount(labels)
    members, means = membership_matrix(labels, len(sizes)), cluster_means(unit, labels, len(sizes))
    strength, at_home = unit.new_empty(2, len(unit))
    border = torch.empty_like(labels, dtype=torch.bool)
    found = []
    for tile in tiles(len(unit), 8 * len(unit) + 40 * len(sizes), unit.device):
        home = labels[tile, None]
        links = torch.threshold_(unit @ unit[tile].T, link, 0)
        links[tile].fill_diagonal_(0)
        weight_to = (members @ links).T
        strength[tile], at_home[tile] = weight_to.sum(1), weight_to.gather(1, home)[:, 0]
        near = ((members @ torch.threshold_(links, 1 - cutoff, 0)).T > 0).scatter_(1, home, False)
        border[tile] = near.any(1)

        eligible = near if within_cutoff else (weight_to > 0).scatter_(1, home, False)
        if affinity:
            usual = torch.threshold_(means[labels[tile]] @ means.T, link, 0)
            mean_at_home = at_home[tile, None] / (sizes[home] - 1).clamp(min=1)
            eligible &= weight_to / sizes - usual >= affinity * (mean_at_home - usual)
        point, cluster = eligible.nonzero().unbind(1)
        found.append((point + tile.start, cluster, weight_to[point, cluster]))

    point, cluster, weight_to = map(torch.cat, zip(*found, strict=True))
    inner, total = (
        members.row_sums(weights[members.columns].double())[cluster] for weights in (at_home, strength)
    )
    joins = (inner + 2 * weight_to) / (total + strength[point]) ** alpha > inner / total**alpha
    return Overlap(point[joins], cluster[joins], border.index_fill_(0, point[joins], True), strength > 0)
