"""Dynamic group discovery by density peaks (Wang and Xiao)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.cluster.centres import require_cluster_count
from recmodels.cluster.kmeans import cluster_means
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.dgd.grouping import FindPeaks, Groups, Refine, ShareBorders
from recmodels.models.dgd.predictor import RatingPredictor
from recmodels.models.dgd.preferences import preference_cells
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.dpf.model import DynamicPoisson
from recmodels.models.tucker.factors import TuckerFactors, slice_vectors
from recmodels.models.tucker.solver import AlternatingSolves


class DynamicGroups(Model):
    """Groups of users whose tastes move together.

        P_uit     = log of dpf's rate, completed by a Tucker factorization
        R_uit     = the predicted rating, where there are ratings
        sim(u, v) = Pearson correlation over all items and periods of (P, rating_weight * R)

    Density peaks on 1 - sim give each user a home group, and users may then join others (`cluster.overlap`).
    A user's own score is R, or dpf's rate on clicks.
    """

    Settings = GroupSettings
    learns_from, takes_times = "either", True

    def __init__(self, settings: GroupSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        require_cluster_count(settings.clusters or 1, sizes.users, "users", "model.clusters")
        self.poisson = DynamicPoisson(settings, sizes)
        self.preferences = TuckerFactors(sizes, settings.tucker_ranks)
        self.predictor = RatingPredictor(settings, sizes) if self.scores_ratings else None
        self.found = Groups(sizes.users)

    @property
    def formula(self) -> str:  # type: ignore[override]
        if not self.predictor:
            return f"in the poisson_ tables: {self.poisson.formula}"
        static = (
            f"(in the static_ tables: {self.predictor.static.formula})"
            if self.predictor.static
            else "global_mean"
        )
        return (
            f"{static} + rating_users.bias + rating_items.bias + the sum over the rows of rating_core of "
            "value * rating_users.f[a] * rating_items.f[b] * rating_periods.f[c]"
        )

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        settings, periods = self.settings, self.poisson.periods
        yield from self.poisson.stages(data)
        cells = preference_cells(self.poisson, data.events, settings.unobserved, settings.activity)
        yield AlternatingSolves("tucker", settings.tucker_epochs, False, self.preferences, cells)
        del cells
        if self.predictor:
            yield from self.predictor.stages(data, periods.of(data.rows.times, len(data.rows)), len(periods))
        tastes = self.tastes()
        yield FindPeaks("peaks", 1, self.found, tastes, settings)
        if settings.refine:
            yield Refine("refine", settings.refine, self.found, tastes, settings)
        yield ShareBorders("overlap", 1, self.found, tastes, settings)

    def tastes(self) -> Tensor:
        """A row per user, such that the cosine is the similarity."""
        settings, factors, weights = self.settings, self.preferences, self.poisson.period_weights()
        tastes = slice_vectors(
            factors.users.weight,
            factors.slices(),
            factors.items.weight,
            weights,
            centre=settings.centre_items,
        )
        if self.predictor and settings.rating_weight:
            tastes = torch.cat([tastes, settings.rating_weight * self.predictor.user_vectors(weights)], 1)
        # Someone halfway between two opposite groups is at the origin, where they would resemble neither.
        length = tastes.square().sum(1).mean().sqrt().clamp(min=1e-6)
        return torch.cat([tastes, (settings.common_ground * length).expand(len(tastes), 1)], 1)

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        if self.predictor:
            return self.predictor(users, items, self.poisson.periods.of(times, len(users)))
        return self.poisson(users, items, times)

    def score_users(self, users: Tensor) -> Tensor:
        return (self.predictor or self.poisson).score_users(users)

    def item_vectors(self) -> Tensor:
        return self.poisson.item_vectors()

    def groups(self) -> Table:
        return self.found.memberships()

    def tables(self, scale: Scale) -> dict[str, Table]:
        found, tables = self.found, self.preferences.tables(1.0)
        tables["users"] |= {"group": found.home, "rho": found.rho, "delta": found.delta}
        tables["periods"] = self.poisson.periods.table() | tables["periods"]
        tables |= {f"poisson_{name}": table for name, table in self.poisson.tables(scale).items()}
        return (
            tables | {"memberships": self.groups()} | (self.predictor.tables(scale) if self.predictor else {})
        )

    def charts(self) -> dict[str, Chart]:
        found = self.found
        return self.poisson.charts() | {
            "decision graph": Chart(
                "points", torch.stack([found.rho, found.delta], 1), "rho", "delta", found.centres
            ),
            "group sizes": Chart("bars", torch.bincount(self.groups()["group"]), "group", "members"),
            "group taste over time": Chart(
                "lines", self._taste_over_time(), "period", "share of the group's own factor"
            ),
        }

    def _taste_over_time(self) -> Tensor:
        """(groups, periods): the share of a group's events from the factor that most sets it apart."""
        poisson, found = self.poisson, self.found
        factors = cluster_means(poisson.user_factors.flatten(1), found.home, len(found.centres))
        events = factors.view(-1, *poisson.user_factors.shape[1:]) * poisson.item_factors.sum(0)
        shares = events / events.sum(2, keepdim=True)
        own = (shares - shares.mean(0)).amax(1).argmax(1)
        return shares.take_along_dim(own[:, None, None], 2)[..., 0]
