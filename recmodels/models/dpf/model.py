"""Dynamic Poisson factorization (Charlin, Ranganath, McInerney and Blei 2015)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, keyed
from recmodels.models.dpf.settings import PoissonSettings
from recmodels.models.dpf.updates import VariationalUpdates
from recmodels.models.periods import Periods, per_period
from recmodels.ops.sparse import pair_dots


class DynamicPoisson(Model):
    """y_uit ~ Poisson(sum_k exp(ubar_uk + u_ukt) * exp(vbar_ik + v_ikt)).

    u and v are Gaussian random walks, and `bursts` multiplies each side by its activity in the period.
    The score is the expected rate in the period of the given time, or a mean over the periods without one.
    """

    Settings = PoissonSettings
    learns_from, takes_times, shards_users = "clicks", True, True
    formula = (
        "the sum over periods of periods.weight * (user_periods.f . item_periods.f); "
        "users.f and items.f hold the same factors side by side, so that it is also users.f . items.f"
    )

    def __init__(self, settings: PoissonSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.periods = Periods()
        # (rows, periods, rank): the expectations of the exponentials. The data decides the last two sizes.
        self.user_factors = nn.Parameter(torch.ones(sizes.users, 1, settings.rank or 1))
        self.item_factors = nn.Parameter(torch.ones(sizes.items, 1, settings.rank or 1))

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.periods.cut(data.events, self.settings)
        yield VariationalUpdates(self.user_factors, self.item_factors, self.periods, data, self.settings)

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        if times is None:
            weighted = self.user_factors * self.period_weights()[:, None]
            return pair_dots(weighted.flatten(1), users, self.item_factors.flatten(1), items)
        return self.rates(users, items, self.periods.of(times, len(users)))

    def rates(self, users: Tensor, items: Tensor, periods: Tensor) -> Tensor:
        left, right, n = self.user_factors.flatten(0, 1), self.item_factors.flatten(0, 1), len(self.periods)
        return pair_dots(left, users * n + periods, right, items * n + periods)

    def score_users(self, users: Tensor) -> Tensor:
        weighted = self.user_factors[users] * self.period_weights()[:, None]
        return weighted.flatten(1) @ self.item_factors.flatten(1).T

    def period_weights(self) -> Tensor:
        age = torch.arange(len(self.periods) - 1, -1, -1, device=self.user_factors.device)
        weights = (1.0 - self.settings.recency) ** age
        return weights / weights.sum()

    def item_vectors(self) -> Tensor:
        """The events that each factor is expected to bring an item."""
        return (self.item_factors * self.user_factors.sum(0)).sum(1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        weights = self.period_weights()
        users, items = self.user_factors * weights[:, None], self.item_factors
        return keyed({"f": users.flatten(1)}, {"f": items.flatten(1)}) | {
            "user_periods": per_period("user", self.user_factors),
            "item_periods": per_period("item", self.item_factors),
            "periods": self.periods.table() | {"weight": weights},
        }

    def charts(self) -> dict[str, Chart]:
        events = self.user_factors.sum(0) * self.item_factors.sum(0)
        return {"factors over time": Chart("lines", events.T, "period", "expected events")}
