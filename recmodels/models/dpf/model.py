"""Dynamic Poisson factorization (Charlin, Ranganath, McInerney and Blei 2015)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, Scale, TrainingData
from recmodels.models.base import Chart, Metrics, Model, Need, Stage, Table
from recmodels.models.dpf.start import item_topics
from recmodels.models.dpf.walks import Walks
from recmodels.models.periods import Periods, PeriodSettings, per_period
from recmodels.ops.shards import own_share, sum_over_processes
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import learned
from recmodels.ops.tiles import require_memory
from recmodels.settings import setting

_WARM_UP = 10  # epochs before the walks' size is learned
_ERAS = 3  # for the start: few, so that a user has several events in each
Counts = Literal["ranks", "events", "values"]


@dataclass(frozen=True, kw_only=True)
class PoissonSettings(PeriodSettings):
    rank: int | None = setting(
        None, "Factors per user and item; null counts the topics in the data.", at_least=1
    )
    epochs: int = setting(60, "Rounds of variational updates.", at_least=1)
    counts: Counts = setting(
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
        0.0,
        "In means over periods, each weighs 1 - recency times the next; 1 keeps the last.",
        at_least=0,
        at_most=1,
    )


class DynamicPoisson(Model):
    """y_uit ~ Poisson(sum_k exp(ubar_uk + u_ukt) * exp(vbar_ik + v_ikt)), where u and v are Gaussian random walks.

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
        yield _VariationalUpdates(self, data)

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


def event_counts(events: Rows, counts: Counts) -> Tensor:
    """What each row counts for. A Poisson count cannot be negative, and takes a value of 10,000 at its word."""
    values = events.ratings
    if values is None or counts == "events" or values.min() == values.max():
        return torch.ones(len(events), device=events.users.device)
    if counts == "values":
        return values - values.min().clamp(max=0)
    _, level, rows = values.unique(return_inverse=True, return_counts=True)
    return ((2 * rows.cumsum(0) - rows) / len(values))[level]


class _VariationalUpdates(Stage):
    """Share each event among the factors, then move the users' walks, then the items'.

    Only events are visited: the rates of all cells, zeros included, sum to sum_tk (sum_u ...)(sum_i ...).
    """

    name = "poisson"
    remedy = "Set counts=ranks, or lower spread."
    model: DynamicPoisson
    by_user: SparseRows
    by_item: SparseRows

    def __init__(self, model: DynamicPoisson, data: TrainingData) -> None:
        super().__init__()
        settings, events, n_periods = model.settings, data.events, len(model.periods)
        self.epochs = settings.epochs
        counts = event_counts(events, settings.counts)
        self.total = counts.sum()

        periods = model.periods.of(events.times, len(events))
        visits = events.users * _ERAS + periods * _ERAS // n_periods
        topics = item_topics(events.items, visits, data.n_items, settings.rank)
        rank = topics.shape[1]
        require_memory(
            24 * n_periods * (data.n_users + data.n_items) * rank,
            data.device,
            f"Poisson factorization over {n_periods:,} periods",
            "Use fewer periods, a longer period_length or a lower rank.",
        )

        def start(owners: Tensor, log_shares: Tensor) -> Walks:
            activity = torch.bincount(owners) / len(owners) * (self.total / n_periods).sqrt()
            mean = activity.log()[:, None] + log_shares + math.log(rank) / 2
            return Walks(mean.repeat(n_periods, 1, 1), settings.spread, settings.walk, settings.bursts)

        self.users = start(events.users, topics.new_full((rank,), -math.log(rank)))
        self.items = start(events.items, topics)

        # One block-diagonal matrix, (period, user) x (period, item), of this process's events.
        share = own_share(data.n_users)
        own = (events.users >= share.start) & (events.users < share.stop)
        height, width = n_periods * data.n_users, n_periods * data.n_items
        keys = (periods * data.n_users + events.users) * width + periods * data.n_items + events.items
        cells, cell_of_event = keys[own].unique(return_inverse=True)
        summed = counts.new_zeros(len(cells)).index_add_(0, cell_of_event, counts[own])
        by_user = SparseRows.from_pairs(cells // width, cells % width, summed, (height, width))
        self.hold(model=model, by_user=by_user, by_item=by_user.transposed())
        self.item_order = by_user.columns.argsort(stable=True).int()

    def step(self, epoch: int, batch: int) -> Metrics:
        users, items, events = self.users, self.items, self.by_user
        left, right = users.mean.exp().flatten(0, 1), items.mean.exp().flatten(0, 1)
        rates = events.sampled_product(left, right)
        ratios = events.values / rates
        user_counts = (events.with_values(ratios) @ right).mul_(left)
        item_counts = (self.by_item.with_values(ratios.index_select(0, self.item_order)) @ left).mul_(right)
        del left, right

        def update(walks: Walks, counts: Tensor, other: Walks) -> tuple[Tensor, Tensor]:
            exposure = other.expected().sum(1, keepdim=True)
            return walks.update(
                sum_over_processes(counts).view_as(walks.mean), exposure, epoch >= _WARM_UP
            ), exposure

        user_divergence, item_totals = update(users, user_counts, items)
        item_divergence, user_totals = update(items, item_counts, users)
        fit = sum_over_processes(events.values @ rates.log_()) - (user_totals * item_totals).sum()
        loss = (user_divergence + item_divergence - fit) / self.total
        return {"loss": loss, "user_walk": users.walk, "item_walk": items.walk}

    def publish(self) -> None:
        self.model.user_factors = self.users.expected().transpose(0, 1).contiguous()
        self.model.item_factors = self.items.expected().transpose(0, 1).contiguous()
