"""Lloyd's k-means."""

from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.arguments import checked
from recmodels.cluster.centres import Start, centred, squared_distances, starting_centres
from recmodels.ops.precision import full_precision
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles


class Partition(NamedTuple):
    centres: Tensor  # (clusters, width)
    labels: Tensor  # (n,), int64
    inertia: Tensor  # the sum of squared distances from points to their centres


@checked
@full_precision()
def kmeans(
    points: Tensor, clusters: int, *, start: Start | Tensor = "k-means++", iterations: int = 300
) -> Partition:
    """Minimize sum_i |x_i - C_label(i)|^2, until no label changes. No cluster is left empty."""
    points, mean = centred(points, clusters)
    result = kmeans_step(points, starting_centres(points, clusters, start, mean))
    for _ in range(1, iterations):
        before, result = result, kmeans_step(points, result.centres)
        if torch.equal(before.labels, result.labels):
            break
    return result._replace(centres=result.centres + mean)


def kmeans_step(points: Tensor, centres: Tensor) -> Partition:
    """Label each point by the nearest of `centres`, then move each centre to its points' mean."""
    distances, labels = nearest_centres(points, centres)
    labels = fill_empty_clusters(labels, distances, len(centres))
    centres = cluster_means(points, labels, len(centres))
    return Partition(centres, labels, (points - centres[labels]).square().sum())


def nearest_centres(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to its nearest centre, and that centre's index."""
    parts = [
        squared_distances(points[tile], centres).min(0)
        for tile in tiles(len(points), 8 * len(centres), points.device)
    ]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


def cluster_means(points: Tensor, labels: Tensor, clusters: int) -> Tensor:
    members = membership_matrix(labels, clusters)
    members = members.with_values(members.values.to(points.dtype))
    return members @ points / members.degrees().clamp(min=1)[:, None]


def membership_matrix(labels: Tensor, clusters: int) -> SparseRows:
    """Clusters x points. Unlike `index_add_`, a product with it adds in a fixed order on a GPU too."""
    everyone = torch.arange(len(labels), device=labels.device)
    return SparseRows.from_pairs(labels, everyone, None, (clusters, len(labels)))


def fill_empty_clusters(labels: Tensor, misfit: Tensor, clusters: int) -> Tensor:
    """Give each empty cluster one of the worst-fitting points, never taking another cluster's last."""
    empty = (torch.bincount(labels, minlength=clusters) == 0).nonzero()[:, 0]
    if not len(empty):
        return labels
    order = misfit.argsort(descending=True, stable=True)
    places = torch.arange(len(order), device=labels.device)
    last_places = labels.new_zeros(clusters).scatter_reduce_(0, labels[order], places, "amax")
    spare = order[places != last_places[labels[order]]]
    return labels.index_put((spare[: len(empty)],), empty)
