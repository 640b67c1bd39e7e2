"""Dynamic Poisson factorization (Charlin, Ranganath, McInerney and Blei 2015)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Chart, Model, Need, Stage, Table
from recmodels.models.dpf.updates import VariationalUpdates
from recmodels.models.periods import Periods, PeriodSettings, per_period
from recmodels.ops.sparse import pair_dots
from recmodels.ops.state import learned
from recmodels.settings import setting


@dataclass(frozen=True, kw_only=True)
class PoissonSettings(PeriodSettings):
    rank: int | None = setting(
        None, "Factors per user and item; null counts the topics in the data.", at_least=1
    )
    epochs: int = setting(60, "Rounds of variational updates.", at_least=1)
    counts: Literal["ranks", "events", "values"] = setting(
        "ranks",
        "What a row with a value counts for: by its value's rank among all values, 1, or the value itself.",
    )
    spread: float = setting(
        2.0, "Prior standard deviation of the static log-factors.", at_least=0.01, at_most=4
    )
    walk: float | None = setting(
        None,
        "Standard deviation of a log-factor's step between periods; null learns it.",
        at_least=0.001,
        at_most=2,
    )
    bursts: bool = setting(
        True, "Give each user and item a level of activity in each period, apart from taste."
    )
    recency: float = setting(
        0.3,
        "In means over periods, each weighs 1 - recency times the next; 1 keeps the last.",
        at_least=0,
        at_most=1,
    )


class DynamicPoisson(Model):
    """y_uit ~ Poisson(sum_k exp(ubar_uk + u_ukt) * exp(vbar_ik + v_ikt)).

    u and v are Gaussian random walks, and `bursts` multiplies each side by its activity in the period.
    The score is the expected rate in the period of the given time, or a mean over the periods without one.
    """

    Settings = PoissonSettings
    settings: PoissonSettings
    formula = (
        "the sum over periods of periods.weight * (user_periods.f . item_periods.f); "
        "users.f and items.f hold the same factors side by side, so that it is also users.f . items.f"
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.periods = Periods()
        self.user_factors = learned()  # (users, periods, rank), the expectations of the exponentials
        self.item_factors = learned()

    @property
    def needs(self) -> set[Need]:
        return self.settings.needs

    @property
    def shards_users(self) -> bool:
        return True

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.periods.cut(data.events, self.settings)
        yield VariationalUpdates(self, data)

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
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
        return {
            "users": {"user": torch.arange(len(users)), "f": users.flatten(1)},
            "items": {"item": torch.arange(len(items)), "f": items.flatten(1)},
            "user_periods": per_period("user", self.user_factors),
            "item_periods": per_period("item", self.item_factors),
            "periods": self.periods.table() | {"weight": weights},
        }

    def charts(self) -> dict[str, Chart]:
        events = self.user_factors.sum(0) * self.item_factors.sum(0)
        return {"factors over time": Chart("lines", events.T, "period", "expected events")}
