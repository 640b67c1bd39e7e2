"""k-means by Lloyd's algorithm, and the parts of it that models run one step at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.arguments import checked
from recmodels.cluster.centres import Start, check_and_centre, squared_distances, starting_centres
from recmodels.ops.precision import full_precision
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

_BYTES_PER_DISTANCE = 8  # This estimates working memory, so that a tile (a slice of the points) fits in it.


class Partition(NamedTuple):
    """The result of k-means."""

    centres: Tensor  # (clusters, width)
    labels: Tensor  # (n,), int64
    inertia: Tensor  # the sum of the squared distances from the points to their centres


@checked
@full_precision()
def kmeans(
    points: Tensor, clusters: int, *, start: Start | Tensor = "k-means++", iterations: int = 300
) -> Partition:
    """Cluster points by k-means, which minimizes sum_i |x_i - C_label(i)|^2. No cluster is left empty.

    Args:
        points: An (n, width) matrix with a row for each point.
        clusters: The number of clusters, from 1 to n.
        start: How the first centres are chosen: "k-means++", "random" points, or a (clusters, width) tensor.
        iterations: The maximum number of iterations. They end earlier once no label changes.

    Returns:
        The (clusters, width) `centres`, the (n,) `labels` and the `inertia`, which is the minimized sum.

    Example:
        >>> import torch
        >>> points = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
        >>> result = kmeans(points, 2, start=points[:2])
        >>> result.labels.tolist()
        [0, 0, 1, 1]
        >>> result.centres.tolist()
        [[0.5], [10.5]]
    """
    points, mean = check_and_centre(points, clusters)  # This subtracts the mean.
    centres = starting_centres(points, clusters, start, mean)
    result = kmeans_step(points, centres)
    for _ in range(1, iterations):
        previous_labels = result.labels
        result = kmeans_step(points, result.centres)
        if torch.equal(previous_labels, result.labels):
            break
    return result._replace(centres=result.centres + mean)


def kmeans_step(points: Tensor, centres: Tensor) -> Partition:
    """Label each point by the nearest of `centres`, then move each centre to the mean of its points."""
    distances, labels = nearest_centres(points, centres)
    labels = fill_empty_clusters(labels, distances, len(centres))
    centres = cluster_means(points, labels, len(centres))
    inertia = (points - centres[labels]).square().sum()
    return Partition(centres, labels, inertia)


def nearest_centres(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's squared distance to its nearest centre, and that centre's index, both (n,)."""
    minima = [
        squared_distances(points[tile], centres).min(0)
        for tile in tiles(len(points), _BYTES_PER_DISTANCE * len(centres), points.device)
    ]
    distances = torch.cat([part.values for part in minima])
    labels = torch.cat([part.indices for part in minima])
    return distances, labels


def cluster_means(points: Tensor, labels: Tensor, n_clusters: int) -> Tensor:
    """Return the mean of each cluster's points, (n_clusters, width). That of an empty cluster is 0."""
    members = membership_matrix(labels, n_clusters)
    members = members.with_values(members.values.to(points.dtype))
    sizes = members.degrees().clamp(min=1)
    return members @ points / sizes[:, None]


def membership_matrix(labels: Tensor, n_clusters: int) -> SparseRows:
    """Return the sparse (n_clusters, n) matrix that has a 1 where a point is in a cluster.

    A product with it sums by cluster. Unlike `index_add_`, it adds in a fixed order on a GPU too.
    """
    point_indices = torch.arange(len(labels), device=labels.device)
    return SparseRows.from_pairs(labels, point_indices, None, (n_clusters, len(labels)))


def fill_empty_clusters(labels: Tensor, distances: Tensor, n_clusters: int) -> Tensor:
    """Return `labels` with one point moved into each empty cluster.

    The points with the largest `distances`, (n,), from their centres move. No cluster loses its last point.
    """
    sizes = torch.bincount(labels, minlength=n_clusters)
    empty = (sizes == 0).nonzero()[:, 0]
    if not len(empty):
        return labels
    farthest_first = distances.argsort(descending=True, stable=True)
    sorted_labels = labels[farthest_first]
    ranks = torch.arange(len(labels), device=labels.device)
    # Each cluster keeps its point of the highest rank, which is the one nearest to its centre.
    kept_ranks = labels.new_zeros(n_clusters).scatter_reduce_(0, sorted_labels, ranks, "amax")
    movable = farthest_first[ranks != kept_ranks[sorted_labels]]
    return labels.index_put((movable[: len(empty)],), empty)
