"""The stages that turn users' tastes into overlapping groups, and what they leave."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from recmodels.cluster.density_peaks import DecisionGraph, decision_graph
from recmodels.cluster.kmeans import cluster_means, membership_matrix, nearest_centres
from recmodels.cluster.overlap import overlap
from recmodels.models.base import Metrics, Stage, Table
from recmodels.models.dgd.settings import GroupSettings
from recmodels.ops.state import VaryingDims, store, zeros

_CLEAR_DROP = 3.0  # in rho * delta; smaller ones turn up by chance
_TIGHT = 0.8  # the mean similarity of users to their group's mean


class Groups(nn.Module):
    varying_dims: ClassVar[VaryingDims] = {"centres": (0,), "guests": (0,), "hosts": (0,)}

    def __init__(self, n_users: int) -> None:
        super().__init__()
        self.home, self.centres = zeros(n_users, dtype=torch.int64), zeros(0, dtype=torch.int64)
        self.rho, self.delta, self.cutoff = zeros(n_users), zeros(n_users), zeros()
        self.stand_apart = zeros(dtype=torch.bool)
        # The users in further groups, and those groups.
        self.guests, self.hosts = zeros(0, dtype=torch.int64), zeros(0, dtype=torch.int64)
        self.border, self.linked = zeros(n_users, dtype=torch.bool), zeros(n_users, dtype=torch.bool)

    def memberships(self) -> Table:
        everyone = torch.arange(len(self.home), device=self.home.device)
        users, order = torch.cat([everyone, self.guests]).sort(stable=True)
        groups = torch.cat([self.home, self.hosts])[order]
        return {
            "group": groups,
            "user": users,
            "home": groups == self.home[users],
            "centre": users == self.centres[groups],
            "border": self.border[users],
            "linked": self.linked[users],
        }


class _Grouping(Stage):
    def __init__(
        self, name: str, epochs: int, groups: Groups, tastes: Tensor, settings: GroupSettings
    ) -> None:
        super().__init__(name, epochs)
        self.groups, self.tastes, self.settings = groups, normalize(tastes, dim=1), settings


class FindPeaks(_Grouping):
    def step(self, epoch: int, batch: int) -> Metrics:
        groups, settings = self.groups, self.settings
        graph = decision_graph(
            self.tastes,
            metric="cosine",
            density=settings.density,
            quantile=settings.quantile,
            reach=1 - settings.link,
        )
        n_users, clear = len(self.tastes), self._clear_count(graph)
        by_size = settings.group_size and max(1, round(n_users / settings.group_size))
        peaks = graph.cut(settings.clusters or by_size or clear or round(math.sqrt(n_users / 2)))
        store(groups.home, peaks.labels)
        store(groups.centres, peaks.centres)
        store(groups.rho, graph.rho)
        store(groups.delta, graph.delta)
        groups.cutoff.fill_(graph.cutoff)
        groups.stand_apart.fill_(clear is not None)
        return {"groups": len(peaks.centres), "cutoff": graph.cutoff}

    def _clear_count(self, graph: DecisionGraph) -> int | None:
        """The fewest groups that stand out and are tight. Where tastes form one cloud, there are none."""
        for count in (graph.drops() >= _CLEAR_DROP).nonzero()[:, 0].tolist():
            sums = membership_matrix(graph.cut(count).labels, count) @ self.tastes
            if sums.norm(dim=1).sum() >= _TIGHT * len(self.tastes):
                return count
        return None


class Refine(_Grouping):
    """Move each user to the group whose mean taste is nearest. Centres stay, so no group empties."""

    def step(self, epoch: int, batch: int) -> Metrics:
        groups = self.groups
        means = cluster_means(self.tastes, groups.home, len(groups.centres))
        distances, home = nearest_centres(self.tastes, normalize(means, dim=1))
        home[groups.centres] = groups.home[groups.centres]
        self.moved = (home != groups.home).float().mean()
        store(groups.home, home)
        return {"moved": self.moved, "distance": distances.mean() / 2}

    def converged(self) -> bool:
        return not self.moved


class ShareBorders(_Grouping):
    def step(self, epoch: int, batch: int) -> Metrics:
        groups, settings = self.groups, self.settings
        # In one cloud everybody leans to several groups, and admitting them all would blur the groups.
        usual = 0.45 if groups.stand_apart else 0.8
        found = overlap(
            self.tastes,
            groups.home,
            float(groups.cutoff),
            link=settings.link,
            alpha=settings.alpha,
            affinity=usual if settings.affinity is None else settings.affinity,
            within_cutoff=settings.overlap != "linked",
        )
        if settings.overlap != "none":
            store(groups.guests, found.points)
            store(groups.hosts, found.clusters)
        store(groups.border, found.border)
        store(groups.linked, found.linked)
        return {
            "border_share": found.border.float().mean(),
            "groups_per_user": 1 + len(groups.guests) / len(groups.home),
        }
