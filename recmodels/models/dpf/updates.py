"""Variational updates for dynamic Poisson factorization, at a cost that is linear in the events.

Time is cut into periods, and the count in a (period, user, item) cell is Poisson. Its rate is a sum over
`rank` topics, of the user's factor times the item's. Each log-factor is a Gaussian random walk over the
periods: `spread` is the standard deviation of its first value, and `walk` that of a step. A burst multiplies
all of a user's or an item's factors in one period, so that a change in activity is not one in taste.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, TrainingData
from recmodels.models.base import Metrics, Stage
from recmodels.models.dpf.settings import PoissonSettings
from recmodels.models.dpf.start import MAX_DIRECTIONS, item_topics
from recmodels.models.dpf.walks import RandomWalks
from recmodels.models.earlier import Earlier
from recmodels.ops.memory import require_memory
from recmodels.ops.shards import shard_by_entries, sum_over_processes
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.state import HoldsData, store
from recmodels.ops.tiles import tiles

if TYPE_CHECKING:
    from recmodels.models.dpf.model import DynamicPoisson

# These three are empirical.
_WARM_UP_EPOCHS = 10  # A fit from scratch starts to learn `walk` only after this many epochs.
_WARM_START_EPOCH_FRACTION = 0.25  # A warm start runs this fraction of the epochs.
_N_START_STRETCHES = 3  # Initialization cuts time coarsely, so that a user has several events in a stretch.

_MIN_START_EVENTS = 0.5  # A user or item with no events starts as if it had this many.
_MIN_FACTOR = 1e-12  # This keeps the logarithm finite.

# These estimate the working memory.
_BYTES_PER_FACTOR = 24
_BYTES_PER_EVENT = 96


def event_counts(events: Rows, method: str) -> Tensor:
    """Return the (n_events,) Poisson counts that the rows stand for, by a `method` of the `counts` setting.

    With "ranks", a count is twice the value's percentile rank, so the mean count is 1. Ranks are never
    negative, and they keep a row with 10,000 plays from drowning the rest.
    """
    values = events.ratings
    if values is None or method == "events" or values.min() == values.max():
        return torch.ones(len(events), device=events.users.device)
    if method == "values":
        return values - values.min().clamp(max=0)
    _, level_of_event, level_sizes = values.unique(return_inverse=True, return_counts=True)
    level_counts = (2 * level_sizes.cumsum(0) - level_sizes) / len(values)
    return level_counts[level_of_event]


class _PeriodCounts(HoldsData):
    """The counts of consecutive periods, as one block-diagonal (period, user) x (period, item) matrix."""

    def __init__(self, periods: slice, cells: Tensor, counts: Tensor, n_users: int, n_items: int) -> None:
        """`cells` are distinct, ascending flat indices into these periods' (period, user, item) tensor."""
        super().__init__()
        self.periods = periods
        n_periods = periods.stop - periods.start
        rows = cells // n_items
        offsets = offsets_of(torch.bincount(rows, minlength=n_periods * n_users))
        columns = (rows // n_users * n_items + cells % n_items).int()
        self.by_user = SparseRows(offsets, columns, counts, n_periods * n_items)
        # The values of the transpose are the positions of its entries in `by_user`.
        self.by_item = self.by_user.numbered().transposed()

    def allocate(self, user_factors: Tensor, item_factors: Tensor) -> Tensor:
        """Allocate each count to the topics in proportion to their rates, and return sum(count * log rate).

        Both arguments are (n_periods, n, rank). In these periods they are overwritten with the sum of the
        counts that fall to each user's, and each item's, topics.
        """
        users = user_factors[self.periods].flatten(0, 1)
        items = item_factors[self.periods].flatten(0, 1)
        rates = self.by_user.sampled_product(users, items)
        ratios = self.by_user.values / rates
        user_multipliers = self.by_user.with_values(ratios) @ items
        items *= self.by_item.with_values(ratios.index_select(0, self.by_item.values)) @ users
        users *= user_multipliers
        return self.by_user.values @ rates.log_()


class VariationalUpdates(Stage):
    """Each epoch allocates the counts to the topics, and then updates the users' and the items' walks.

    Only cells with events are visited. The rates of all cells, zeros included, sum to
    sum_tk (sum_u user_factors_utk) * (sum_i item_factors_itk).
    """

    remedy = "Set counts=ranks, or lower spread."  # This advice is shown if a metric stops being finite.

    def __init__(
        self,
        model: "DynamicPoisson",
        data: TrainingData,
        earlier: Earlier | None = None,
        old_periods: Tensor | None = None,
    ) -> None:
        """For a warm start, period t starts from the factors of `earlier` in period `old_periods[t]`.

        `earlier` holds a trained model, and that model's index of each user and item in `data`.
        """
        settings: PoissonSettings = model.settings
        epochs = math.ceil(settings.epochs * _WARM_START_EPOCH_FRACTION) if earlier else settings.epochs
        # The rates are validated after each epoch only on implicit feedback. Ratings reach this stage only
        # from the group discovery model, which finds groups from the rates but predicts ratings separately.
        super().__init__("poisson", epochs, validates=data.rows.ratings is None)
        self.warm_up_epochs = 0 if earlier else _WARM_UP_EPOCHS
        self.model = model

        events = data.events  # These include repeats, whereas `data.rows` has each user-item pair once.
        n_periods = len(model.periods)
        counts = event_counts(events, settings.counts)
        periods = model.periods.index_of(events.times, len(events))
        self.total_count = counts.sum()

        # With no rank given, the topics come from at most `MAX_DIRECTIONS` singular vectors of the data.
        # Each yields one topic, or up to two if `finer_topics`.
        max_rank = settings.rank or (2 if settings.finer_topics else 1) * MAX_DIRECTIONS
        require_memory(
            _BYTES_PER_FACTOR * n_periods * (data.n_users + data.n_items) * max_rank,
            data.device,
            f"Poisson factorization over {n_periods:,} periods",
            "Use fewer periods, a longer period_length or a lower rank.",
        )
        if earlier:
            self.users = _warm_walks(earlier.model.user_factors[:, old_periods], earlier.users, settings)
            self.items = _warm_walks(earlier.model.item_factors[:, old_periods], earlier.items, settings)
        else:
            self.users, self.items = self._cold_walks(data, counts, periods)
        self.period_counts = _sharded_counts(data, counts, periods, n_periods)

    def _cold_walks(
        self, data: TrainingData, counts: Tensor, periods: Tensor
    ) -> tuple[RandomWalks, RandomWalks]:
        """Start the users even over the topics and the items in theirs, both scaled by their activity."""
        settings = self.model.settings
        events = data.events
        n_periods = len(self.model.periods)
        user_stretches = events.users * _N_START_STRETCHES + periods * _N_START_STRETCHES // n_periods
        topics = item_topics(
            events.items, user_stretches, counts, data.n_items, settings.rank, settings.finer_topics
        )
        log_rank = math.log(topics.shape[1])
        # Each side takes the square root of a period's count, so that the rates add up to the counts.
        scale = (self.total_count / n_periods).sqrt()

        def walks(indices: Tensor, n_rows: int, log_topic_fractions: Tensor) -> RandomWalks:
            activity = torch.bincount(indices, minlength=n_rows).clamp(min=_MIN_START_EVENTS) / len(indices)
            mean = (activity * scale).log()[:, None] + log_topic_fractions + log_rank / 2
            return RandomWalks(mean.repeat(n_periods, 1, 1), settings.spread, settings.walk, settings.bursts)

        users = walks(events.users, data.n_users, torch.full_like(topics[0], -log_rank))
        items = walks(events.items, data.n_items, topics)
        return users, items

    def step(self, epoch: int, batch: int) -> Metrics:
        is_warmed_up = epoch >= self.warm_up_epochs
        # These start as factors, and `allocate` turns them into counts in place.
        user_counts = self.users.mean.exp()
        item_counts = self.items.mean.exp()
        log_rate_sums = [part.allocate(user_counts, item_counts) for part in self.period_counts]
        log_rate_sum = torch.stack(log_rate_sums).sum()

        item_totals = self.items.expected_factors().sum(1, keepdim=True)
        divergence = self.users.update(sum_over_processes(user_counts), item_totals, is_warmed_up)
        user_totals = self.users.expected_factors().sum(1, keepdim=True)
        divergence += self.items.update(sum_over_processes(item_counts), user_totals, is_warmed_up)

        # The loss is the negative evidence lower bound per count, up to a constant.
        total_rate = (user_totals * item_totals).sum()
        loss = (divergence + total_rate - sum_over_processes(log_rate_sum)) / self.total_count
        return {"loss": loss, "user_walk": self.users.walk, "item_walk": self.items.walk}

    def publish(self) -> None:
        """Write the posterior means of the factors into the model."""
        store(self.model.user_factors, self.users.expected_factors().transpose(0, 1))
        store(self.model.item_factors, self.items.expected_factors().transpose(0, 1))


def _sharded_counts(
    data: TrainingData, counts: Tensor, periods: Tensor, n_periods: int
) -> list[_PeriodCounts]:
    """Sum the counts of this process's users by cell, in tiles of consecutive periods."""
    events = data.events
    shard = shard_by_entries(offsets_of(torch.bincount(events.users, minlength=data.n_users)))
    in_shard = (events.users >= shard.start) & (events.users < shard.stop)
    parts = []
    for tile in tiles(n_periods, _BYTES_PER_EVENT * len(events) // n_periods, data.device):
        chosen = (in_shard & (periods >= tile.start) & (periods < tile.stop)).nonzero()[:, 0]
        rows = (periods[chosen] - tile.start) * data.n_users + events.users[chosen]
        cells, cell_of_event = (rows * data.n_items + events.items[chosen]).unique(return_inverse=True)
        cell_counts = counts.new_zeros(len(cells)).index_add_(0, cell_of_event, counts[chosen])
        parts.append(_PeriodCounts(tile, cells, cell_counts, data.n_users, data.n_items))
    return parts


def _warm_walks(factors: Tensor, old_rows: Tensor, settings: PoissonSettings) -> RandomWalks:
    """Start walks from an earlier model's (n_old, n_periods, rank) `factors`.

    `old_rows` gives each user's or item's index in that model. One that is new starts at the average.
    """
    if settings.bursts:
        # The bursts are learned again, so they are taken out lest they pass for steps of the walk.
        activity = factors.sum(2, keepdim=True)
        factors = factors / activity * activity.mean(1, keepdim=True)
    old_mean = factors.clamp(min=_MIN_FACTOR).log()
    mean = factors.mean(0).log().repeat(len(old_rows), 1, 1)
    Earlier.carry(old_rows, old_mean, mean)
    return RandomWalks(mean.transpose(0, 1).contiguous(), settings.spread, settings.walk, settings.bursts)
