"""The clusters that limit a search for neighbours, and the training stages that find them.

A row is a user or an item. Rows are clustered by k-means or by fuzzy c-means, whose objective is called J.
The wolf pack algorithm may choose the starting centres of fuzzy c-means, as in Wang and Li, "Hybrid
recommendation algorithm combining the wolf pack algorithm and fuzzy clustering". It is a swarm search in
which each wolf is a set of centres, its fitness is their J, and the leader is the wolf with the lowest.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from recmodels.cluster.centres import require_cluster_count, starting_centres
from recmodels.cluster.fuzzy import fuzzy_memberships, fuzzy_step, partition_coefficient, safe_fuzzifier
from recmodels.cluster.kmeans import kmeans_step, nearest_centres
from recmodels.cluster.wolves import WolfPack
from recmodels.models.base import Chart, Metrics, Stage
from recmodels.models.neighbours.settings import NeighbourSettings
from recmodels.ops.state import VaryingDims, buffer, store, zeros

_DEFAULT_CLUSTERS = 10  # This is Wang and Li's choice.
_MIN_ROWS_PER_CLUSTER = 20  # Small data gets fewer clusters by default, so that rows still have neighbours.


def cluster_count(wanted: int | None, default: int, n_rows: int, row_kind: str) -> int:
    """Check the `wanted` number of clusters, or choose one. `row_kind` is "users" or "items"."""
    require_cluster_count(1 if wanted is None else wanted, n_rows, row_kind, "model.clusters")
    if wanted is None:
        return min(default, math.ceil(n_rows / _MIN_ROWS_PER_CLUSTER))
    return wanted


def cluster_metrics(labels: Tensor, previous_labels: Tensor, n_clusters: int) -> dict[str, Tensor]:
    """Return the fractions of the rows that moved, and that are in the largest and the smallest cluster."""
    fractions = torch.bincount(labels, minlength=n_clusters) / len(labels)
    moved = (labels != previous_labels).float().mean()
    return {"moved": moved, "largest_cluster": fractions.max(), "smallest_cluster": fractions.min()}


def cluster_size_chart(labels: Tensor, n_clusters: int) -> Chart:
    sizes = torch.bincount(labels, minlength=n_clusters)
    return Chart("bars", sizes.float(), "cluster", "members")


class Clustering(nn.Module):
    """Holds the centres and each row's membership in each cluster. Under k-means, a membership is 0 or 1."""

    varying_dims: ClassVar[VaryingDims] = {"centres": (0, 1), "memberships": (0, 1)}

    def __init__(self, settings: NeighbourSettings) -> None:
        super().__init__()
        self.settings = settings
        self.centres = zeros(0, 0)  # (n_clusters, width)
        self.memberships = zeros(0, 0)  # (n_rows, n_clusters)
        self.fuzzifier = zeros(dtype=torch.float64)

    @property
    def is_kmeans(self) -> bool:
        return self.settings.clustering == "kmeans"

    def stages(self, points: Tensor, row_kind: str) -> Iterator[Stage]:
        """Yield the stages that cluster the (n_rows, width) `points`. `row_kind` is "users" or "items"."""
        settings = self.settings
        n_clusters = cluster_count(settings.clusters, _DEFAULT_CLUSTERS, len(points), row_kind)
        fuzzifier = safe_fuzzifier(points) if settings.fuzzifier is None else settings.fuzzifier
        self.fuzzifier.fill_(fuzzifier)
        centres = starting_centres(points, n_clusters, "k-means++" if self.is_kmeans else "random")
        store(self.centres, centres)
        if settings.clustering == "wolves" and n_clusters > 1:
            pack = WolfPack(
                points,
                n_clusters,
                fuzzifier,
                wolves=settings.wolves,
                scout_steps=settings.scout_steps,  # the most steps of local search in one generation
                literal=settings.literal_pack,  # whether to follow the published algorithm more closely
            )
            yield _WolfPackStage(self, pack)
        store(self.memberships, self.memberships_of(points))
        if self.is_kmeans:
            yield _KMeansStage("kmeans", self, points)
        else:
            yield _FuzzyCMeansStage("fcm", self, points)

    def memberships_of(self, points: Tensor) -> Tensor:
        """Return the (n, n_clusters) memberships of any (n, width) points."""
        if self.is_kmeans:
            _, labels = nearest_centres(points, self.centres)
            return one_hot(labels, len(self.centres)).float()
        return fuzzy_memberships(points, self.centres, float(self.fuzzifier))

    def labels(self) -> Tensor:
        """Return each training row's cluster of highest membership, (n_rows,)."""
        return self.memberships.argmax(1)

    def clusters_to_search(self, memberships: Tensor) -> Tensor:
        """Return, for each row of `memberships`, the clusters in which its neighbours are sought."""
        n_searched = 1 if self.is_kmeans else self.settings.probes
        return memberships.argsort(dim=1, descending=True, stable=True)[:, :n_searched]


class _WolfPackStage(Stage):
    """Runs one generation in each epoch. The leader's position becomes the starting centres."""

    def __init__(self, clustering: Clustering, pack: WolfPack) -> None:
        super().__init__("wolves", clustering.settings.generations)
        self.clustering = clustering
        self.pack = pack

    def step(self, epoch: int, batch: int) -> Metrics:
        leader_fitness = self.pack.generation()
        return {"leader_fitness": leader_fitness, "median_fitness": self.pack.fitness.median()}

    def converged(self) -> bool:
        return self.pack.stalled()

    def publish(self) -> None:
        """The training loop calls this before validation and when the stage ends."""
        self.clustering.centres.copy_(self.pack.leader())


class _CentreIteration(Stage):
    """Updates the centres and the memberships once in each epoch, until `step` sets `has_converged`."""

    has_converged: Tensor

    def __init__(self, name: str, clustering: Clustering, points: Tensor) -> None:
        super().__init__(name, clustering.settings.epochs)
        self.clustering = clustering
        self.points = points
        # Fuzzy c-means keeps the previous epoch's J here. It is -1 before the first epoch.
        self.objective = buffer(points.new_tensor(-1, dtype=torch.float64))

    def converged(self) -> bool:
        return bool(self.has_converged)


class _KMeansStage(_CentreIteration):
    def step(self, epoch: int, batch: int) -> Metrics:
        clustering = self.clustering
        previous_labels = clustering.labels()
        centres, labels, inertia = kmeans_step(self.points, clustering.centres)
        clustering.centres.copy_(centres)
        clustering.memberships.copy_(one_hot(labels, len(centres)))
        # The first epoch only repeats the labels that the starting centres gave.
        self.has_converged = (labels == previous_labels).all() & (epoch > 0)
        return {"J": inertia, **cluster_metrics(labels, previous_labels, len(centres))}


class _FuzzyCMeansStage(_CentreIteration):
    def step(self, epoch: int, batch: int) -> Metrics:
        clustering = self.clustering
        previous_labels = clustering.labels()
        fuzzifier = float(clustering.fuzzifier)
        centres, memberships, objective = fuzzy_step(self.points, clustering.centres, fuzzifier)
        self.has_converged = (self.objective - objective).abs() <= clustering.settings.tolerance * objective
        clustering.centres.copy_(centres)
        clustering.memberships.copy_(memberships)
        self.objective = objective
        return {
            "J": objective,
            "partition_coefficient": partition_coefficient(memberships),
            **cluster_metrics(clustering.labels(), previous_labels, len(centres)),
        }

    def publish(self) -> None:
        # A step leaves the memberships that belong to the centres before it moved them.
        self.clustering.memberships.copy_(self.clustering.memberships_of(self.points))
