"""Dynamic group discovery by density peaks (Wang and Xiao)."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from recmodels.cluster.centres import require_cluster_count
from recmodels.cluster.kmeans import cluster_means
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.dgd.completion import completion
from recmodels.models.dgd.grouping import FindPeaks, Groups, Refine, ShareBorders
from recmodels.models.dgd.predictor import RatingPredictor
from recmodels.models.dgd.preferences import preference_cells
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.dpf.model import DynamicPoisson
from recmodels.models.earlier import Earlier
from recmodels.models.tucker.factors import TuckerFactors, slice_vectors
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles


class DynamicGroups(Model):
    """Groups of users whose tastes move together.

        P_uit     = the item's share of the user's dpf rates in the period, as Tucker completes it
        sim(u, v) = Pearson correlation of P over all items and periods

    Density peaks on 1 - sim give each user a home group, and users may then join others (`cluster.overlap`).
    A user's own score is the predicted rating, or dpf's rate on clicks.
    """

    Settings = GroupSettings
    learns_from = "either"
    is_traceable = True
    architecture_settings = ("rank", "tucker_rank", "period_rank", "predictor")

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
        yield from self.poisson.stages(data)
        yield from self._later_stages(data)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        """The factors go on from `earlier`. The groups are found afresh, so their numbers may change."""
        old = earlier.model
        yield from self.poisson.warm_stages(data, replace(earlier, model=old.poisson))
        old_periods = self.poisson.periods.matches(old.poisson.periods, data.events)
        if not earlier.is_outdated:
            self.preferences.carry(old.preferences, earlier, old_periods)
        yield from self._later_stages(data, (replace(earlier, model=old.predictor), old_periods))
        self.preferences.align(old.preferences, earlier)  # its weak factors wander

    def _later_stages(
        self, data: TrainingData, warm: tuple[Earlier, Tensor] | None = None
    ) -> Iterator[Stage]:
        settings = self.settings
        cells = preference_cells(self.poisson, data.events, settings.unobserved, settings.activity)
        is_carried = warm is not None and not warm[0].is_outdated
        yield completion("tucker", self.preferences, cells, settings, is_carried)
        del cells
        if self.predictor:
            yield from self.predictor.stages(
                data, self.poisson.periods, warm if warm and warm[0].model else None
            )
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
        # Someone halfway between two opposite groups is at the origin, where they would resemble neither.
        length = tastes.square().sum(1).mean().sqrt().clamp(min=1e-6)
        return torch.cat([tastes, (settings.common_ground * length).expand(len(tastes), 1)], 1)

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        if self.predictor:
            return self.predictor(
                users, items, None if times is None else self.poisson.periods.of(times, len(users))
            )
        return self.poisson(users, items, times)

    def score_users(self, users: Tensor) -> Tensor:
        return (self.predictor or self.poisson).score_users(users)

    def score_histories(self, histories: SparseRows) -> Tensor:
        return (self.predictor or self.poisson).score_histories(histories)

    def home_groups(self, histories: SparseRows) -> Tensor:
        """The group whose members' mean preferences make the history most probable."""
        poisson, found = self.poisson, self.found
        if self.predictor:  # 0 to 2 by the rating's rank, as in training
            counts = histories.with_values(2 * torch.special.ndtr(histories.values))
        else:
            counts = poisson.history_counts(histories)
        factors = poisson.user_factors
        totals = torch.einsum("utk,tk->u", factors, poisson.item_factors.sum(0))
        means = cluster_means(factors.flatten(1) / totals[:, None], found.home, len(found.centres))
        fits = []
        for tile in tiles(len(means), 12 * self.sizes.items, means.device):
            rates = poisson.score_factors(means[tile].view(-1, *factors.shape[1:]))
            fits.append(counts @ (rates / rates.sum(1, keepdim=True)).clamp(min=1e-20).log().T)
        return torch.cat(fits, 1).argmax(1)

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
