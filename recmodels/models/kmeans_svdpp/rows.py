"""The paper's k-means, whose distance is 1 - similarity: first on rated cells, later on completed rows."""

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

STABLE = 0.01  # the labels are stable when less than this share of them changes
_TIGHT = 0.35  # the share of the variance that camps leave; slices of a cloud leave about half
_STARTS, _ITERATIONS = 8, 10
_TYPICAL_DISTANCE_COST = 8.0  # in nats


def nearest_labels(distances: Tensor) -> Tensor:
    """The best cluster for each row of (users, clusters) distances, leaving no cluster empty."""
    misfit, labels = distances.min(1)
    return fill_empty_clusters(labels, misfit, distances.shape[1])


def random_centres(centred: SparseRows, clusters: int) -> Tensor:
    """The paper's start: (items, clusters), from the rows of random users."""
    return centred[random.permutation(centred.n_rows, centred.device)[:clusters]].dense().T.contiguous()


def camp_centres(centred: SparseRows, clusters: int) -> Tensor | None:
    """The mean rows of the tightest of several k-means clusterings of the rows' principal directions.

    None if those clusters are slices of one cloud, and not camps that stand apart.
    """
    by_item = centred.transposed()
    item_means = by_item.row_sums() / by_item.degrees().clamp(min=1)
    tastes = centred.with_values(centred.values - item_means[centred.columns])
    directions = left_singular_vectors(tastes.transposed(), clusters, _ITERATIONS)
    points = normalize(tastes @ directions)
    best = min(
        (kmeans(points, clusters, iterations=_ITERATIONS) for _ in range(_STARTS)),
        key=lambda found: float(found.inertia),
    )
    if best.inertia >= _TIGHT * (points - points.mean(0)).square().sum():
        return None
    return _rater_means(by_item, one_hot(best.labels, clusters).float())


def _rater_means(by_item: SparseRows, members: Tensor) -> Tensor:
    return by_item @ members / (by_item.flags() @ members).clamp(min=1)


class RatedKMeans(Stage):
    """A centre's cell is the mean of the members who rated that item."""

    def __init__(self, factors: ClusterFactors, centred: SparseRows, centres: Tensor) -> None:
        super().__init__("kmeans", epochs=20)
        self.factors, self.by_user, self.by_item = factors, centred, centred.transposed()
        self.norms = centred.row_sums(centred.values.square()).sqrt().clamp(min=1e-4)
        self.centres = buffer(centres)

    def step(self, epoch: int, batch: int) -> Metrics:
        before, clusters = self.factors.labels, self.centres.shape[1]
        distances = 1 - self.by_user @ normalize(self.centres, dim=0) / self.norms[:, None]
        labels = nearest_labels(distances)
        members = one_hot(labels, clusters).float()
        self.centres = _rater_means(self.by_item, members)
        metrics = cluster_metrics(labels, before, clusters)
        self.moved = metrics["moved"]
        self.factors.labels.copy_(labels)
        return {"distance": (distances * members).sum(1).mean(), **metrics}

    def converged(self) -> bool:
        return bool(self.moved < STABLE)


def completed_row_distances(users: Tensor, items: Tensor, labels: Tensor) -> Tensor:
    """1 - the improved cosine between each user's completed row and each cluster's mean row.

    A row is M_c [z_u, 1], with c the user's cluster, so its products come from small Gram matrices.
    """
    maps = torch.stack([torch.cat([as_features(table), table[:, :1]], dim=1) for table in items])
    maps -= maps.mean(1, keepdim=True)
    weights = pad(users, (0, 1), value=1)
    centres = normalize(torch.einsum("ciw,cw->ci", maps, cluster_means(weights, labels, len(items))), dim=1)
    distances = users.new_empty(len(users), len(items))
    for cluster, row_map in enumerate(maps):
        members = weights[labels == cluster]
        norms = (members @ (row_map.T @ row_map) * members).sum(1, keepdim=True).clamp(min=1e-8).sqrt()
        distances[labels == cluster] = 1 - members @ (centres @ row_map).T / norms
    return distances


class Reassignment(Stage):
    """k-means on the completed rows.

    With `costs`, the -log probabilities of each user's ratings in each cluster, the rows decide only between
    clusters that explain those ratings about equally well.
    """

    def __init__(self, name: str, factors: ClusterFactors, epochs: int, costs: Tensor | None = None) -> None:
        super().__init__(name, epochs)
        self.factors, self.costs = factors, costs

    def step(self, epoch: int, batch: int) -> Metrics:
        factors, before = self.factors, self.factors.labels.clone()
        distances = completed_row_distances(factors.users.weight, factors.items, before)
        if self.costs is not None:
            typical = distances.gather(1, before[:, None]).mean().clamp(min=1e-6)
            distances = self.costs + _TYPICAL_DISTANCE_COST * distances / typical
        factors.labels.copy_(nearest_labels(distances))
        metrics = cluster_metrics(factors.labels, before, factors.clusters)
        self.moved = metrics["moved"]
        return metrics

    def converged(self) -> bool:
        return bool(self.moved == 0)
