"""Dynamic group discovery based on density peaks clustering (Wang and Xiao).

Time is cut into periods. A topic is one factor of the Poisson model. In density peaks clustering, rho is a
user's local density, and delta is their distance to the nearest denser user.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from recmodels.cluster.centres import require_cluster_count
from recmodels.cluster.kmeans import cluster_means
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.dgd.completion import completion_stage
from recmodels.models.dgd.grouping import AddOverlap, DiscoveredGroups, FindPeaks, RefineGroups
from recmodels.models.dgd.predictor import RatingPredictor
from recmodels.models.dgd.preferences import preference_cells
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.dpf.model import DynamicPoisson
from recmodels.models.earlier import Earlier
from recmodels.models.tucker.factors import TuckerFactors, correlation_vectors
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

_MIN_TASTE_NORM = 1e-6  # This keeps the taste vectors from vanishing when all users are alike.
_MIN_PROBABILITY = 1e-20  # This keeps the logarithm finite.
_BYTES_PER_RATE = 12  # This allows for three float32 tensors of rates at once.


class DynamicGroups(Model):
    """Finds overlapping groups of users whose tastes move together.

        P_uit     = item i's fraction of user u's Poisson rates in period t, as Tucker completes it
        sim(u, v) = the Pearson correlation of P_u and P_v over all items and periods

    Density peaks clustering on 1 - sim gives each user a home group, and users may then join others. A
    user's own score for an item is the predicted rating, or on clicks the Poisson rate.

    Attributes:
        poisson: The dynamic Poisson factorization, which also holds the periods.
        preferences: The Tucker factors of P.
        predictor: The model that predicts ratings, or None on clicks.
        found: The groups.
    """

    Settings = GroupSettings
    learns_from = "either"  # ratings or clicks, whichever the data has
    is_traceable = True  # `forward` can be exported to ONNX.
    # A warm start needs these settings to equal those of the earlier model.
    architecture_settings = ("rank", "tucker_rank", "period_rank", "predictor")

    def __init__(self, settings: GroupSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        require_cluster_count(settings.clusters or 1, sizes.users, "users", "model.clusters")
        self.poisson = DynamicPoisson(settings, sizes)
        self.preferences = TuckerFactors(sizes, settings.tucker_ranks)
        self.predictor = RatingPredictor(settings, sizes) if self.scores_ratings else None
        self.found = DiscoveredGroups(sizes.users)

    @property
    def formula(self) -> str:  # type: ignore[override]
        """How a score follows from the exported `tables`. `static` is the SVD++ part of the predictor."""
        if self.predictor is None:
            return f"in the poisson_ tables: {self.poisson.formula}"
        static = "global_mean"
        if self.predictor.static is not None:
            static = f"(in the static_ tables: {self.predictor.static.formula})"
        return (
            f"{static} + rating_users.bias + rating_items.bias + the sum over the rows of rating_core of "
            "value * rating_users.f[a] * rating_items.f[b] * rating_periods.f[c]"
        )

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        yield from self.poisson.stages(data)
        yield self._preference_stage(data, is_warm=False)
        if self.predictor is not None:
            yield from self.predictor.stages(data, self.poisson.periods)
        yield from self._grouping_stages()

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        """Go on from the factors of `earlier`, unless it is outdated: it has seen too little of `data`.

        The groups are found afresh, so their indices may change.
        """
        old = earlier.model
        yield from self.poisson.warm_stages(data, replace(earlier, model=old.poisson))
        periods = self.poisson.periods
        # For each period, this is the earlier model's period that holds most of its events.
        old_periods = periods.best_matches(old.poisson.periods, data.events)

        if not earlier.is_outdated:
            self.preferences.start_from(old.preferences, earlier, old_periods)
        yield self._preference_stage(data, is_warm=not earlier.is_outdated)

        if self.predictor is not None:
            if old.predictor is None:  # The earlier model learned from clicks.
                yield from self.predictor.stages(data, periods)
            else:
                earlier_predictor = replace(earlier, model=old.predictor)
                yield from self.predictor.warm_stages(data, periods, earlier_predictor, old_periods)

        yield from self._grouping_stages()
        # Factors that explain little change direction even in a warm fit, so they are always rotated back.
        self.preferences.align(old.preferences, earlier)

    def _preference_stage(self, data: TrainingData, *, is_warm: bool) -> Stage:
        """Return the stage that fits Tucker to P at the events' cells, and at random unobserved ones.

        It fits the standardized square root of P times the user's total rate to the power of `activity`.
        """
        cells = preference_cells(self.poisson, data.events, self.settings.unobserved, self.settings.activity)
        return completion_stage("tucker", self.preferences, cells, self.settings, is_warm=is_warm)

    def _grouping_stages(self) -> Iterator[Stage]:
        settings = self.settings
        tastes = self.tastes()
        # A stage's second argument is its number of epochs.
        yield FindPeaks("peaks", 1, self.found, tastes, settings)
        if settings.refine:
            yield RefineGroups("refine", settings.refine, self.found, tastes, settings)
        yield AddOverlap("overlap", 1, self.found, tastes, settings)

    def tastes(self) -> Tensor:
        """Return a vector for each user, such that the cosine of two users' vectors is their similarity."""
        tastes = correlation_vectors(
            self.preferences.users.weight,
            self.preferences.slices(),  # the Tucker core, contracted with each period's factors
            self.preferences.items.weight,
            self.poisson.period_weights(),
            centre=self.settings.centre_items,  # whether to subtract the average user's preferences
        )
        # Someone halfway between two opposite groups is at the origin, where they would resemble neither.
        # A coordinate that all users have in common lets them resemble both.
        typical_norm = tastes.square().sum(1).mean().sqrt().clamp(min=_MIN_TASTE_NORM)
        common = (self.settings.common_ground * typical_norm).expand(len(tastes), 1)
        return torch.cat([tastes, common], 1)

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        if self.predictor is None:
            return self.poisson(users, items, times)
        periods = None if times is None else self.poisson.periods.index_of(times, len(users))
        return self.predictor(users, items, periods)

    @property
    def _scoring_model(self) -> RatingPredictor | DynamicPoisson:
        return self.poisson if self.predictor is None else self.predictor

    def score_users(self, users: Tensor) -> Tensor:
        return self._scoring_model.score_users(users)

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self._scoring_model.score_histories(histories)

    def home_groups(self, histories: SparseRows) -> Tensor:
        """Return, for each history, the group whose members' mean preferences make it most probable."""
        poisson = self.poisson
        if self.predictor is None or self.settings.counts == "events":
            counts = poisson.history_counts(histories)
        else:
            # A rating counts as twice its quantile, which the normal CDF estimates from its z-score. That
            # also stands in for `counts=values`, since ratings arrive here standardized.
            counts = histories.with_values(2 * torch.special.ndtr(histories.values))

        # Each user's factors are divided by their total rate, so that all members count equally.
        factors = poisson.user_factors
        total_rates = torch.einsum("utk,tk->u", factors, poisson.item_factors.sum(0))
        group_factors = self._group_means(factors / total_rates[:, None, None])
        log_likelihoods = []
        for tile in tiles(len(group_factors), _BYTES_PER_RATE * self.sizes.items, group_factors.device):
            rates = poisson.score_factors(group_factors[tile])
            log_likelihoods.append(counts @ _log_probabilities(rates).T)
        return torch.cat(log_likelihoods, 1).argmax(1)

    def _group_means(self, factors: Tensor) -> Tensor:
        """Average (n_users, n_periods, rank) factors by home group, to (n_groups, n_periods, rank)."""
        means = cluster_means(factors.flatten(1), self.found.home, len(self.found.centres))
        return means.view(-1, *factors.shape[1:])

    def item_vectors(self) -> Tensor:
        return self.poisson.item_vectors()

    def groups(self) -> Table:
        return self.found.memberships()

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.preferences.tables(multiplier=1.0)
        tables["users"] |= {"group": self.found.home, "rho": self.found.rho, "delta": self.found.delta}
        tables["periods"] = self.poisson.periods.table() | tables["periods"]
        tables |= {f"poisson_{name}": table for name, table in self.poisson.tables(scale).items()}
        tables["memberships"] = self.groups()
        if self.predictor is not None:
            tables |= self.predictor.tables(scale)
        return tables

    def charts(self) -> dict[str, Chart]:
        rho_and_delta = torch.stack([self.found.rho, self.found.delta], 1)
        return self.poisson.charts() | {
            "decision graph": Chart("points", rho_and_delta, "rho", "delta", self.found.centres),
            "group sizes": Chart("bars", torch.bincount(self.groups()["group"]), "group", "members"),
            "group taste over time": Chart(
                "lines", self._taste_over_time(), "period", "fraction of events in the group's own topic"
            ),
        }

    def _taste_over_time(self) -> Tensor:
        """Return the (n_groups, n_periods) fraction of a group's events from its most distinctive topic."""
        events = self._group_means(self.poisson.user_factors) * self.poisson.item_factors.sum(0)
        fractions = events / events.sum(2, keepdim=True)
        distinctive_topics = (fractions - fractions.mean(0)).amax(1).argmax(1)
        return fractions.take_along_dim(distinctive_topics[:, None, None], 2)[..., 0]


def _log_probabilities(rates: Tensor) -> Tensor:
    """Normalize each row of `rates` to sum to 1, and return the logarithms."""
    return (rates / rates.sum(1, keepdim=True)).clamp(min=_MIN_PROBABILITY).log()
