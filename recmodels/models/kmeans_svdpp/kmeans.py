"""The k-means of users in Li and Feng (2020), in which the distance is 1 - the improved cosine.

It runs first on the rated cells, and later on completed rows, which hold SVD++'s predictions for every item.
The improved cosine is the cosine between centred rows: ratings minus their user's mean. The paper is on film
recommendation by k-means and SVD++, in Chinese.

A `Stage` is a phase of training, whose `step` is here one iteration of k-means. It updates the model's
`ClusterFactors`, which hold each user's cluster in `labels`, and the SVD++ vectors of the users and items.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from recmodels.cluster.kmeans import cluster_means, fill_empty_clusters, kmeans
from recmodels.models.base import Metrics, Stage
from recmodels.models.kmeans_svdpp.factors import ClusterFactors
from recmodels.models.neighbours.clustering import cluster_metrics
from recmodels.models.svdpp.factors import as_features
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import buffer
from recmodels.ops.subspace import left_singular_vectors

# These constants were chosen empirically. The counts trade time against the quality of the clusters.
# The clusters count as stable once less than this fraction of the users changes cluster.
MIN_MOVED_FRACTION = 0.01
# Clusters are well separated if they leave less than this fraction of the variance unexplained. Clusters that
# only slice up a single cloud leave about half.
_MAX_UNEXPLAINED_VARIANCE = 0.35
_SPECTRAL_RESTARTS = 8
_SPECTRAL_ITERATIONS = 10  # of subspace iteration, and of each restart of k-means
_MAX_RATED_EPOCHS = 20
# In `Reassignment`, the mean distance from a user to their own centre weighs as much as this many nats.
_MEAN_DISTANCE_COST = 8.0

# A centred row with a smaller norm holds only rounding error, as that of a constant rater does.
_MIN_NORM = 1e-4


def nearest_labels(distances: Tensor) -> Tensor:
    """Return each user's nearest cluster by (n_users, n_clusters) `distances`, leaving no cluster empty."""
    to_nearest, labels = distances.min(1)
    return fill_empty_clusters(labels, to_nearest, distances.shape[1])


def random_centres(centred: SparseRows, n_clusters: int) -> Tensor:
    """Return the rows of random users as (n_items, n_clusters) centres, as Li and Feng start."""
    chosen = random.permutation(centred.n_rows, centred.device)[:n_clusters]
    return centred[chosen].dense().T.contiguous()


def separated_centres(centred: SparseRows, n_clusters: int) -> Tensor | None:
    """Return the (n_items, n_clusters) centres of well-separated groups of users, or None if there are none.

    This is spectral clustering. The rows, minus the items' means, are projected on their principal directions
    and scaled to length 1. k-means then runs several times, and the tightest result is judged.
    """
    by_item = centred.transposed()
    item_means = by_item.row_sums() / by_item.degrees().clamp(min=1)
    residuals = centred.with_values(centred.values - item_means[centred.columns])
    directions = left_singular_vectors(residuals.transposed(), n_clusters, _SPECTRAL_ITERATIONS)
    points = normalize(residuals @ directions)
    restarts = (
        kmeans(points, n_clusters, iterations=_SPECTRAL_ITERATIONS) for _ in range(_SPECTRAL_RESTARTS)
    )
    best = min(restarts, key=lambda partition: float(partition.inertia))
    total_squares = (points - points.mean(0)).square().sum()
    if best.inertia >= _MAX_UNEXPLAINED_VARIANCE * total_squares:
        return None
    return _means_over_raters(by_item, one_hot(best.labels, n_clusters).float())


def _means_over_raters(by_item: SparseRows, members: Tensor) -> Tensor:
    """Return each item's mean rating in each cluster, from the one-hot (n_users, n_clusters) `members`."""
    sums = by_item @ members
    n_raters = by_item.binarized() @ members
    return sums / n_raters.clamp(min=1)


class RatedKMeans(Stage):
    """k-means on the rated cells. A centre's value for an item is the mean over the members who rated it."""

    def __init__(self, factors: ClusterFactors, centred: SparseRows, centres: Tensor) -> None:
        super().__init__("kmeans", epochs=_MAX_RATED_EPOCHS)
        self.factors = factors
        self.by_user = centred
        self.by_item = centred.transposed()
        self.norms = centred.row_sums(centred.values.square()).sqrt().clamp(min=_MIN_NORM)
        self.centres = buffer(centres)  # (n_items, n_clusters)

    def step(self, epoch: int, batch: int) -> Metrics:
        n_clusters = self.centres.shape[1]
        distances = 1 - self.by_user @ normalize(self.centres, dim=0) / self.norms[:, None]
        labels = nearest_labels(distances)
        members = one_hot(labels, n_clusters).float()
        self.centres = _means_over_raters(self.by_item, members)
        metrics = cluster_metrics(labels, self.factors.labels, n_clusters)
        self.moved_fraction = metrics["moved"]
        self.factors.labels.copy_(labels)
        return {"distance": (distances * members).sum(1).mean(), **metrics}

    def converged(self) -> bool:
        return bool(self.moved_fraction < MIN_MOVED_FRACTION)


def completed_row_distances(users: Tensor, items: Tensor, labels: Tensor) -> Tensor:
    """Return 1 - the improved cosine between each user's completed row and each cluster's mean row.

    The completed row of a user in cluster c is M_c [z_u, 1], for an (n_items, width + 1) matrix M_c. Its
    norm and its products with the centres therefore come from small matrices, and no user's row is built.

    Each user's and item's vector is [bias, factors...]. An item's row of M_c is [1, factors..., bias].

    Args:
        users: The users' vectors z_u, (n_users, width).
        items: Each cluster's item vectors, (n_clusters, n_items, width).
        labels: Each user's cluster, (n_users,).

    Returns:
        The distances, (n_users, n_clusters).
    """
    n_clusters = len(items)
    row_maps = torch.stack([torch.cat([as_features(table), table[:, :1]], dim=1) for table in items])
    row_maps -= row_maps.mean(1, keepdim=True)  # This centres every row that they give.
    extended = pad(users, (0, 1), value=1)
    mean_vectors = cluster_means(extended, labels, n_clusters)
    centres = normalize(torch.einsum("ciw,cw->ci", row_maps, mean_vectors), dim=1)

    distances = users.new_empty(len(users), n_clusters)
    for cluster, row_map in enumerate(row_maps):
        is_member = labels == cluster
        members = extended[is_member]
        gram = row_map.T @ row_map
        squared_norms = (members @ gram * members).sum(1, keepdim=True)
        norms = squared_norms.clamp(min=_MIN_NORM**2).sqrt()
        distances[is_member] = 1 - members @ (centres @ row_map).T / norms
    return distances


class Reassignment(Stage):
    """k-means on the completed rows, until no user moves.

    `costs`, if given, is -log p(a user's ratings) in each cluster, (n_users, n_clusters). It is added to the
    distances, which then decide only between clusters that explain the ratings about equally well.
    """

    def __init__(self, name: str, factors: ClusterFactors, epochs: int, costs: Tensor | None = None) -> None:
        super().__init__(name, epochs)
        self.factors = factors
        self.costs = costs

    def step(self, epoch: int, batch: int) -> Metrics:
        factors = self.factors
        previous_labels = factors.labels.clone()
        distances = completed_row_distances(factors.users.weight, factors.items, previous_labels)
        if self.costs is not None:
            to_own_centre = distances.gather(1, previous_labels[:, None])
            mean_distance = to_own_centre.mean().clamp(min=1e-6)  # It is 0 if each user is alone.
            distances = self.costs + _MEAN_DISTANCE_COST * distances / mean_distance
        factors.labels.copy_(nearest_labels(distances))
        metrics = cluster_metrics(factors.labels, previous_labels, factors.n_clusters)
        self.moved_fraction = metrics["moved"]
        return metrics

    def converged(self) -> bool:
        return bool(self.moved_fraction == 0)
