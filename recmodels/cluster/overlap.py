"""Makes clusters overlap: a point on a border joins neighbouring clusters too (Lancichinetti et al. 2009)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.arguments import checked
from recmodels.cluster.kmeans import cluster_means, membership_matrix
from recmodels.errors import require
from recmodels.ops.precision import full_precision
from recmodels.ops.tiles import tiles

# These estimate the working memory that one point of a tile needs for each other point and each cluster.
_BYTES_PER_LINK = 8
_BYTES_PER_CLUSTER = 40


@dataclass(frozen=True)
class Overlap:
    """The memberships that points have beyond their own cluster: `points[k]` also joins `clusters[k]`."""

    points: Tensor  # (n_extra,), in ascending order
    clusters: Tensor  # (n_extra,)
    border: Tensor  # (n,): whether the point is within the cutoff of another cluster, or has joined one
    linked: Tensor  # (n,): whether the point has any link


@checked  # It checks the arguments against their annotations.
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
    """Let each point also join the other clusters whose fitness it raises.

    Similar points are linked, with their cosine as the link's weight. The fitness of a cluster G is

        f(G) = k_in / (k_in + k_out)^alpha

    where k_in is twice the weight of the links inside G, and k_out is the weight of those that leave it.
    Every point is judged against the clusters as given, so the order of the points does not matter.

    Args:
        points: An (n, width) matrix with a row for each point.
        labels: Each point's own cluster, (n,).
        cutoff: A point is near a cluster if it has a link into it that is shorter than this, in 1 - cosine.
        link: Two points are linked if their cosine exceeds this. The default is from Wang and Xiao,
            "Dynamic group discovery based on density peaks clustering".
        alpha: The exponent in the fitness. The lower it is, the more readily points join.
        within_cutoff: If True, a point may join only the clusters that it is near. If False, it may join any
            cluster into which it has a link.
        affinity: If not 0, a point's mean link to the other cluster must also be this fraction of the way
            from the usual link between the two clusters to its mean link within its own cluster. The usual
            link is the mean cosine between their points, or 0 if that does not exceed `link`.

    Returns:
        The extra memberships, as `points` and `clusters`, and the (n,) flags `border` and `linked`.

    Example:
        >>> import torch
        >>> angles = torch.tensor([0.0, 0.0, 35.0, 90.0, 90.0]).deg2rad()
        >>> points = torch.stack([angles.cos(), angles.sin()], dim=1)
        >>> extra = overlap(points, torch.tensor([0, 0, 0, 1, 1]), cutoff=0.5)
        >>> extra.points.tolist(), extra.clusters.tolist()
        ([2], [1])
    """
    require(
        points.ndim == 2 and len(points) == len(labels) > 0, "Give a matrix of points and a label for each."
    )
    directions = normalize(points.float(), dim=1)
    sizes = torch.bincount(labels)
    members = membership_matrix(labels, len(sizes))  # sparse (clusters, n), with a 1 for each member
    mean_directions = cluster_means(directions, labels, len(sizes))
    # For each point, these are the weight of all its links, and the weight of those within its own cluster.
    total_weight, own_weight = directions.new_empty(2, len(directions))
    border = torch.empty_like(labels, dtype=torch.bool)

    # One pass over the links measures those weights and collects the pairs of a point and a cluster to judge.
    eligible_pairs = []
    bytes_per_point = _BYTES_PER_LINK * len(directions) + _BYTES_PER_CLUSTER * len(sizes)
    for tile in tiles(len(directions), bytes_per_point, directions.device):
        own_cluster = labels[tile, None]
        links = torch.threshold_(directions @ directions[tile].T, link, 0)  # (n, points in the tile)
        links[tile].fill_diagonal_(0)
        weight_to = (members @ links).T  # (points in the tile, clusters)
        total_weight[tile] = weight_to.sum(1)
        own_weight[tile] = weight_to.gather(1, own_cluster)[:, 0]

        torch.threshold_(links, 1 - cutoff, 0)  # Only the links that are shorter than the cutoff remain.
        is_near = (members @ links).T > 0
        is_near.scatter_(1, own_cluster, False)
        border[tile] = is_near.any(1)

        is_eligible = is_near if within_cutoff else (weight_to > 0).scatter_(1, own_cluster, False)
        if affinity:
            usual_link = torch.threshold_(mean_directions[labels[tile]] @ mean_directions.T, link, 0)
            mean_own_link = own_weight[tile, None] / (sizes[own_cluster] - 1).clamp(min=1)
            is_eligible &= weight_to / sizes - usual_link >= affinity * (mean_own_link - usual_link)
        point, cluster = is_eligible.nonzero().unbind(1)
        eligible_pairs.append((point + tile.start, cluster, weight_to[point, cluster]))

    point, cluster, weight_to = map(torch.cat, zip(*eligible_pairs, strict=True))
    k_in = members.row_sums(own_weight[members.columns].double())[cluster]
    k_total = members.row_sums(total_weight[members.columns].double())[cluster]  # k_in + k_out
    fitness = k_in / k_total**alpha
    fitness_with_point = (k_in + 2 * weight_to) / (k_total + total_weight[point]) ** alpha
    joins = fitness_with_point > fitness
    border.index_fill_(0, point[joins], True)
    return Overlap(point[joins], cluster[joins], border, linked=total_weight > 0)
