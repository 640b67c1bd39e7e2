"""The clusters that limit a search for neighbours, and the stages that find them."""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from recmodels.cluster.centres import require_cluster_count, starting_centres
from recmodels.cluster.fuzzy import fuzzy_step, memberships, partition_coefficient, safe_fuzzifier
from recmodels.cluster.kmeans import kmeans_step, nearest_centres
from recmodels.cluster.wolves import WolfPack
from recmodels.models.base import Chart, Metrics, Stage
from recmodels.models.neighbours.settings import NeighbourSettings
from recmodels.ops.state import VaryingDims, buffer, store, zeros


def cluster_count(wanted: int | None, default: int, n_rows: int, rows: str) -> int:
    require_cluster_count(wanted or 1, n_rows, rows, "model.clusters")
    return wanted or min(default, math.ceil(n_rows / 20))


def cluster_metrics(labels: Tensor, before: Tensor, clusters: int) -> dict[str, Tensor]:
    shares = torch.bincount(labels, minlength=clusters) / len(labels)
    moved = (labels != before).float().mean()
    return {"moved": moved, "largest_cluster": shares.max(), "smallest_cluster": shares.min()}


def size_chart(labels: Tensor, clusters: int) -> Chart:
    return Chart("bars", torch.bincount(labels, minlength=clusters).float(), "cluster", "members")


class Clustering(nn.Module):
    """Centres, and each row's share in them: all or nothing for k-means."""

    varying_dims: ClassVar[VaryingDims] = {"centres": (0, 1), "memberships": (0, 1)}

    def __init__(self, settings: NeighbourSettings) -> None:
        super().__init__()
        self.settings = settings
        self.centres, self.memberships, self.fuzzifier = zeros(0, 0), zeros(0, 0), zeros(dtype=torch.float64)

    @property
    def crisp(self) -> bool:
        return self.settings.clustering == "kmeans"

    def stages(self, points: Tensor, rows: str) -> Iterator[Stage]:
        settings = self.settings
        count = cluster_count(settings.clusters, 10, len(points), rows)
        fuzzifier = settings.fuzzifier or safe_fuzzifier(points)
        self.fuzzifier.fill_(fuzzifier)
        store(self.centres, starting_centres(points, count, "k-means++" if self.crisp else "random"))
        if settings.clustering == "wolves" and count > 1:
            pack = WolfPack(
                points,
                count,
                fuzzifier,
                wolves=settings.wolves,
                scout_steps=settings.scout_steps,
                literal=settings.literal_pack,
            )
            yield _Hunt(self, pack)
        store(self.memberships, self.assign(points))
        yield _KMeans("kmeans", self, points) if self.crisp else _FuzzyCMeans("fcm", self, points)

    def assign(self, points: Tensor) -> Tensor:
        """The memberships of any points."""
        if self.crisp:
            return one_hot(nearest_centres(points, self.centres)[1], len(self.centres)).float()
        return memberships(points, self.centres, float(self.fuzzifier))

    def homes(self) -> Tensor:
        return self.memberships.argmax(1)

    def probes(self, shares: Tensor) -> Tensor:
        order = shares.argsort(dim=1, descending=True, stable=True)
        return order[:, : 1 if self.crisp else self.settings.probes]


class _Hunt(Stage):
    def __init__(self, clustering: Clustering, pack: WolfPack) -> None:
        super().__init__("wolves", clustering.settings.generations)
        self.clustering, self.pack = clustering, pack

    def step(self, epoch: int, batch: int) -> Metrics:
        return {"leader_fitness": self.pack.generation(), "median_fitness": self.pack.fitness.median()}

    def converged(self) -> bool:
        return self.pack.stalled()

    def publish(self) -> None:
        self.clustering.centres.copy_(self.pack.leader())


class _Refinement(Stage):
    def __init__(self, name: str, clustering: Clustering, points: Tensor) -> None:
        super().__init__(name, clustering.settings.epochs)
        self.clustering, self.points = clustering, points
        self.objective = buffer(points.new_tensor(-1, dtype=torch.float64))

    def converged(self) -> bool:
        return bool(self.settled)


class _KMeans(_Refinement):
    def step(self, epoch: int, batch: int) -> Metrics:
        clustering, before = self.clustering, self.clustering.homes()
        centres, labels, objective = kmeans_step(self.points, clustering.centres)
        clustering.centres.copy_(centres)
        clustering.memberships.copy_(one_hot(labels, len(centres)))
        self.settled = (labels == before).all() & (epoch > 0)
        return {"J": objective, **cluster_metrics(labels, before, len(centres))}


class _FuzzyCMeans(_Refinement):
    def step(self, epoch: int, batch: int) -> Metrics:
        clustering, before = self.clustering, self.clustering.homes()
        centres, shares, objective = fuzzy_step(self.points, clustering.centres, float(clustering.fuzzifier))
        self.settled = (self.objective - objective).abs() <= clustering.settings.tolerance * objective
        clustering.centres.copy_(centres)
        clustering.memberships.copy_(shares)
        self.objective = objective
        return {
            "J": objective,
            "partition_coefficient": partition_coefficient(shares),
            **cluster_metrics(clustering.homes(), before, len(centres)),
        }

    def publish(self) -> None:
        self.clustering.memberships.copy_(self.clustering.assign(self.points))
