"""The stages that turn users' taste vectors into overlapping groups, and the module that holds the result.

In density peaks clustering (Rodriguez and Laio 2014), rho is a user's local density, delta is their distance
to the nearest denser user, and d_c is the radius within which density is measured. The users with the largest
rho * delta become the centres of the groups.

Two users are linked if the cosine of their tastes exceeds the `link` setting, and that cosine is the link's
weight. A group's fitness is k_in / (k_in + k_out)^alpha, where k_in is twice the weight of the links inside
it, and k_out is the weight of those that leave it.
"""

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

# Groups stand apart if they pass these two empirical thresholds.
_MIN_DROP = 3.0  # rho * delta falls by this factor after the last centre. Smaller drops turn up by chance.
_MIN_COHESION = 0.8  # Users have this mean cosine to the mean of their group.

# `affinity` says how similar a user must be to a further group to join it: from 0, as similar as their home
# group is to it, to 1, as similar as they are to their home group. These are its empirical defaults. Where
# tastes form one cloud, everybody leans to several groups, and admitting them all would blur the groups.
_AFFINITY_IF_APART = 0.45
_AFFINITY_IN_ONE_CLOUD = 0.8


class DiscoveredGroups(nn.Module):
    """The groups that were found. Each user has one home group, and may be a guest in others.

    Attributes:
        home: (n_users,) Each user's home group.
        centres: (n_groups,) The user at each group's density peak.
        rho: (n_users,) Each user's local density.
        delta: (n_users,) Each user's distance to the nearest denser user.
        cutoff: The distance d_c.
        stand_apart: Whether tastes form distinct groups, and not one cloud.
        guests: (n_further,) The user of each membership beyond the home groups.
        hosts: (n_further,) The group of each such membership.
        border: (n_users,) Whether the user is within d_c of another group, or has joined one.
        linked: (n_users,) Whether the user's similarity to anybody is above the `link` setting.
    """

    # These dimensions depend on the data, so `store` and loading a state dict resize them.
    varying_dims: ClassVar[VaryingDims] = {"centres": (0,), "guests": (0,), "hosts": (0,)}

    def __init__(self, n_users: int) -> None:
        super().__init__()
        self.home = zeros(n_users, dtype=torch.int64)
        self.centres = zeros(0, dtype=torch.int64)
        self.rho = zeros(n_users)
        self.delta = zeros(n_users)
        self.cutoff = zeros()
        self.stand_apart = zeros(dtype=torch.bool)
        self.guests = zeros(0, dtype=torch.int64)
        self.hosts = zeros(0, dtype=torch.int64)
        self.border = zeros(n_users, dtype=torch.bool)
        self.linked = zeros(n_users, dtype=torch.bool)

    def memberships(self) -> Table:
        """Return a row for each membership, sorted by user, with each user's home group first."""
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


class _GroupingStage(Stage):
    """A stage that updates `groups` from (n_users, width) `tastes`, whose cosines are the similarities."""

    def __init__(
        self, name: str, epochs: int, groups: DiscoveredGroups, tastes: Tensor, settings: GroupSettings
    ) -> None:
        super().__init__(name, epochs)
        self.groups = groups
        self.tastes = normalize(tastes, dim=1)
        self.settings = settings


class FindPeaks(_GroupingStage):
    """Gives each user a home group by density peaks clustering."""

    def step(self, epoch: int, batch: int) -> Metrics:
        graph = decision_graph(
            self.tastes,
            metric="cosine",
            density=self.settings.density,  # This is a Gaussian kernel, or a count of the users within d_c.
            quantile=self.settings.quantile,  # d_c is this quantile of the distances between users.
            reach=1 - self.settings.link,  # Only linked users add to each other's density.
        )
        n_distinct_groups = self._count_distinct_groups(graph)
        peaks = graph.cut(self._choose_n_groups(n_distinct_groups))
        store(self.groups.home, peaks.labels)
        store(self.groups.centres, peaks.centres)
        store(self.groups.rho, graph.rho)
        store(self.groups.delta, graph.delta)
        self.groups.cutoff.fill_(graph.cutoff)
        self.groups.stand_apart.fill_(n_distinct_groups is not None)
        return {"groups": len(peaks.centres), "cutoff": graph.cutoff}

    def _count_distinct_groups(self, graph: DecisionGraph) -> int | None:
        """Return the smallest number of groups that stand apart, or None if tastes form one cloud."""
        # The ratio at index k is the factor by which rho * delta falls after k centres.
        candidates = (graph.drop_ratios() >= _MIN_DROP).nonzero()[:, 0]
        for n_groups in candidates.tolist():
            sums = membership_matrix(graph.cut(n_groups).labels, n_groups) @ self.tastes
            # The norm of a sum of unit vectors is the sum of their cosines to their mean.
            if sums.norm(dim=1).sum() >= _MIN_COHESION * len(self.tastes):
                return n_groups
        return None

    def _choose_n_groups(self, n_distinct_groups: int | None) -> int:
        n_users = len(self.tastes)
        if self.settings.clusters:
            return self.settings.clusters
        if self.settings.group_size:
            return max(1, round(n_users / self.settings.group_size))
        if n_distinct_groups:
            return n_distinct_groups
        return round(math.sqrt(n_users / 2))  # This is the usual rule of thumb for a number of clusters.


class RefineGroups(_GroupingStage):
    """Moves each user to the group whose mean taste is nearest. Centres stay, so no group empties."""

    def step(self, epoch: int, batch: int) -> Metrics:
        groups = self.groups
        means = cluster_means(self.tastes, groups.home, len(groups.centres))
        squared_distances, home = nearest_centres(self.tastes, normalize(means, dim=1))
        home[groups.centres] = groups.home[groups.centres]
        self.moved_fraction = (home != groups.home).float().mean()
        store(groups.home, home)
        # Between unit vectors, half the squared distance is 1 - cosine.
        return {"moved": self.moved_fraction, "distance": squared_distances.mean() / 2}

    def converged(self) -> bool:
        return not self.moved_fraction


class AddOverlap(_GroupingStage):
    """Lets users join further groups whose fitness they raise (Lancichinetti et al. 2009)."""

    def step(self, epoch: int, batch: int) -> Metrics:
        groups = self.groups
        settings = self.settings
        affinity = settings.affinity
        if affinity is None:
            affinity = _AFFINITY_IF_APART if groups.stand_apart else _AFFINITY_IN_ONE_CLOUD
        further = overlap(
            self.tastes,
            groups.home,
            float(groups.cutoff),
            link=settings.link,
            alpha=settings.alpha,
            affinity=affinity,
            # Joining a group takes a link into it that is shorter than d_c, or with "linked" any link.
            within_cutoff=settings.overlap != "linked",
        )
        if settings.overlap != "none":
            store(groups.guests, further.points)
            store(groups.hosts, further.clusters)
        store(groups.border, further.border)
        store(groups.linked, further.linked)
        return {
            "border_share": further.border.float().mean(),
            "groups_per_user": 1 + len(groups.guests) / len(groups.home),
        }
