"""Variational updates for dynamic Poisson factorization, at a cost that is linear in the events."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, TrainingData
from recmodels.models.base import Metrics, Stage
from recmodels.models.dpf.settings import PoissonSettings
from recmodels.models.dpf.start import MOST_TOPICS, item_topics
from recmodels.models.dpf.walks import Walks
from recmodels.models.earlier import Earlier
from recmodels.ops.memory import require_memory
from recmodels.ops.shards import shard_by_entries, sum_over_processes
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.state import HoldsData, store
from recmodels.ops.tiles import tiles

if TYPE_CHECKING:
    from recmodels.models.dpf.model import DynamicPoisson

_WARM_UP = 10  # epochs before the walks' size is learned
_ERAS = 3  # for the start: few, so that a user has several events in each


def event_counts(events: Rows, counts: str) -> Tensor:
    """What each row counts for. Ranks are never negative, and keep 10,000 plays from drowning the rest."""
    values = events.ratings
    if values is None or counts == "events" or values.min() == values.max():
        return torch.ones(len(events), device=events.users.device)
    if counts == "values":
        return values - values.min().clamp(max=0)
    _, level, rows = values.unique(return_inverse=True, return_counts=True)
    return ((2 * rows.cumsum(0) - rows) / len(values))[level]


class _Stretch(HoldsData):
    """Consecutive periods' counts, as one block-diagonal (period, user) x (period, item) matrix."""

    def __init__(self, periods: slice, cells: Tensor, counts: Tensor, n_users: int, n_items: int) -> None:
        """`cells` are distinct ascending places in the (period, user, item) tensor of these periods."""
        super().__init__()
        self.periods, length = periods, periods.stop - periods.start
        rows = cells // n_items
        offsets = offsets_of(torch.bincount(rows, minlength=length * n_users))
        columns = (rows // n_users * n_items + cells % n_items).int()
        self.by_user = SparseRows(offsets, columns, counts, length * n_items)
        # Its values say where each entry is in `by_user`.
        self.by_item = self.by_user.numbered().transposed()

    def share(self, users: Tensor, items: Tensor) -> Tensor:
        """Replace these periods' factors by the counts that fall to each. Returns sum(count * log rate)."""
        left, right = users[self.periods].flatten(0, 1), items[self.periods].flatten(0, 1)
        rates = self.by_user.sampled_product(left, right)
        ratios = self.by_user.values / rates
        to_users = self.by_user.with_values(ratios) @ right
        right *= self.by_item.with_values(ratios.index_select(0, self.by_item.values)) @ left
        left *= to_users
        return self.by_user.values @ rates.log_()


class VariationalUpdates(Stage):
    """Share each event among the factors, then move the users' walks, then the items'.

    Only events are visited: the rates of all cells, zeros included, sum to sum_tk (sum_u ...)(sum_i ...).
    """

    remedy = "Set counts=ranks, or lower spread."

    def __init__(
        self,
        model: "DynamicPoisson",
        data: TrainingData,
        earlier: Earlier | None = None,
        old_periods: Tensor | None = None,
    ) -> None:
        """With `earlier`, each period starts from that model's factors in one of its `old_periods`."""
        settings: PoissonSettings = model.settings
        cuts = model.periods
        # Beside ratings, as in dgd, the rates are not what the model scores by.
        super().__init__(
            "poisson", math.ceil(settings.epochs / (4 if earlier else 1)), data.rows.ratings is None
        )
        self.warm_up = 0 if earlier else _WARM_UP
        self.model = model
        events, n_periods = data.events, len(cuts)
        counts, periods = event_counts(events, settings.counts), cuts.of(events.times, len(events))
        self.total = counts.sum()

        visits = events.users * _ERAS + periods * _ERAS // n_periods
        require_memory(
            24
            * n_periods
            * (data.n_users + data.n_items)
            * (settings.rank or (1 + settings.finer_topics) * MOST_TOPICS),
            data.device,
            f"Poisson factorization over {n_periods:,} periods",
            "Use fewer periods, a longer period_length or a lower rank.",
        )
        if earlier:
            self.users = _carried(earlier.model.user_factors[:, old_periods], earlier.users, settings)
            self.items = _carried(earlier.model.item_factors[:, old_periods], earlier.items, settings)
        else:
            topics = item_topics(
                events.items, visits, counts, data.n_items, settings.rank, settings.finer_topics
            )
            log_rank = math.log(topics.shape[1])

            def start(owners: Tensor, count: int, log_shares: Tensor) -> Walks:
                shares = torch.bincount(owners, minlength=count).clamp(min=0.5) / len(owners)
                mean = (shares * (self.total / n_periods).sqrt()).log()[:, None] + log_shares + log_rank / 2
                return Walks(mean.repeat(n_periods, 1, 1), settings.spread, settings.walk, settings.bursts)

            self.users = start(events.users, data.n_users, torch.full_like(topics[0], -log_rank))
            self.items = start(events.items, data.n_items, topics)

        share = shard_by_entries(offsets_of(torch.bincount(events.users, minlength=data.n_users)))
        own = (events.users >= share.start) & (events.users < share.stop)
        self.stretches = []
        for part in tiles(n_periods, 96 * len(events) // n_periods, data.device):
            chosen = (own & (periods >= part.start) & (periods < part.stop)).nonzero()[:, 0]
            rows = (periods[chosen] - part.start) * data.n_users + events.users[chosen]
            cells, cell_of_event = (rows * data.n_items + events.items[chosen]).unique(return_inverse=True)
            summed = counts.new_zeros(len(cells)).index_add_(0, cell_of_event, counts[chosen])
            self.stretches.append(_Stretch(part, cells, summed, *data.shape))

    def step(self, epoch: int, batch: int) -> Metrics:
        users, items, settled = self.users, self.items, epoch >= self.warm_up
        user_counts, item_counts = users.mean.exp(), items.mean.exp()
        fit = torch.stack([stretch.share(user_counts, item_counts) for stretch in self.stretches]).sum()

        item_totals = items.expected().sum(1, keepdim=True)
        cost = users.update(sum_over_processes(user_counts), item_totals, settled)
        user_totals = users.expected().sum(1, keepdim=True)
        cost += items.update(sum_over_processes(item_counts), user_totals, settled)
        loss = (cost + (user_totals * item_totals).sum() - sum_over_processes(fit)) / self.total
        return {"loss": loss, "user_walk": users.walk, "item_walk": items.walk}

    def publish(self) -> None:
        store(self.model.user_factors, self.users.expected().transpose(0, 1))
        store(self.model.item_factors, self.items.expected().transpose(0, 1))


def _carried(factors: Tensor, rows: Tensor, settings: PoissonSettings) -> Walks:
    """Walks through an earlier model's factors. A new row starts at their average."""
    if settings.bursts:  # they are learned again, and must not pass for steps of the walk
        levels = factors.sum(2, keepdim=True)
        factors = factors / levels * levels.mean(1, keepdim=True)
    logs = factors.clamp(min=1e-12).log()
    mean = Earlier.carry(rows, logs, factors.mean(0).log().repeat(len(rows), 1, 1))
    return Walks(mean.transpose(0, 1).contiguous(), settings.spread, settings.walk, settings.bursts)
