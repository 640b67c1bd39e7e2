"""Dynamic group discovery by density peaks (Wang and Xiao)."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from recmodels.cluster.kmeans import cluster_means
from recmodels.data.indexed import Scale, TrainingData
from recmodels.errors import require
from recmodels.models.base import Chart, Model, Need, Stage, Table
from recmodels.models.dgd.grouping import FindPeaks, Groups, Refine, ShareBorders
from recmodels.models.dgd.predictor import RatingPredictor, completion
from recmodels.models.dgd.preferences import preference_cells
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.dpf import DynamicPoisson, PoissonSettings
from recmodels.models.tucker.factors import TuckerFactors, slice_vectors
from recmodels.ops.state import learned


class DynamicGroups(Model):
    """Groups of users whose tastes move together.

        P_uit     = log of dpf's rate, completed by a Tucker factorization
        R_uit     = the predicted rating, where there are ratings
        sim(u, v) = Pearson correlation over all items and periods of (P, rating_weight * R)

    Density peaks on 1 - sim give each user a home group, and users may then join others (`cluster.overlap`).
    A user's own score is R, or dpf's rate on clicks.
    """

    Settings = GroupSettings
    settings: GroupSettings

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.poisson = DynamicPoisson(
            **{entry.name: getattr(self.settings, entry.name) for entry in fields(PoissonSettings)}
        )
        self.preferences = TuckerFactors()
        self.predictor = RatingPredictor(self.settings)
        self.found = Groups()
        self.rated = learned(torch.tensor(False))

    @property
    def needs(self) -> set[Need]:
        return self.settings.needs

    @property
    def scores_ratings(self) -> bool:
        return bool(self.rated)

    def predicts_ratings(self, data: TrainingData) -> bool:
        return data.rows.ratings is not None

    @property
    def formula(self) -> str:  # type: ignore[override]
        if not self.scores_ratings:
            return f"in the poisson_ tables: {self.poisson.formula}"
        return (
            "global_mean + (bias + bias + dot(f, f) of static_users and static_items, if present) "
            "+ rating_users.bias + rating_items.bias + the sum over the rows of rating_core of "
            "value * rating_users.f[a] * rating_items.f[b] * rating_periods.f[c]"
        )

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        settings, periods = self.settings, self.poisson.periods
        require(
            (settings.clusters or 1) <= data.n_users,
            f"Cannot make {settings.clusters} groups of {data.n_users} users. Lower clusters.",
        )
        self.rated = torch.tensor(data.rows.ratings is not None, device=data.device)
        yield from self.poisson.stages(data)
        cells = preference_cells(self.poisson, data.events, settings.unobserved, settings.activity)
        yield completion("tucker", self.preferences, cells, settings)
        del cells
        if self.scores_ratings:
            yield from self.predictor.stages(data, periods.of(data.rows.times, len(data.rows)), len(periods))
        tastes = self.tastes()
        yield FindPeaks(self.found, tastes, settings)
        if settings.refine:
            yield Refine(self.found, tastes, settings)
        yield ShareBorders(self.found, tastes, settings)

    def tastes(self) -> Tensor:
        """A row per user, such that the cosine is the similarity."""
        settings, factors, weights = self.settings, self.preferences, self.poisson.period_weights()
        tastes = slice_vectors(
            factors.users, factors.slices(), factors.items, weights, centre=settings.centre_items
        )
        if self.scores_ratings and settings.rating_weight:
            tastes = torch.cat([tastes, settings.rating_weight * self.predictor.user_vectors(weights)], 1)
        # Someone halfway between two opposite groups is at the origin, where they would resemble neither.
        length = tastes.square().sum(1).mean().sqrt().clamp(min=1e-6)
        return torch.cat([tastes, (settings.common_ground * length).expand(len(tastes), 1)], 1)

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        if self.scores_ratings:
            return self.predictor.score_pairs(users, items, self.poisson.periods.of(times, len(users)))
        return self.poisson.score_pairs(users, items, times)

    def score_users(self, users: Tensor) -> Tensor:
        return (self.predictor if self.scores_ratings else self.poisson).score_users(users)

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
            tables
            | {"memberships": self.groups()}
            | (self.predictor.tables(scale) if self.scores_ratings else {})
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
