"""Features for repeat interactions: how often, how lately and how regularly the user had the item itself.

A user's *own* items are those in their history. An event is one interaction, of a kind such as view or buy,
and a *pair* is a user and an item with all their events merged. An `Activity` holds a batch of histories in
both forms, as sparse rows. Each history is one query to the ranker, which weights these features.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recmodels.data.events import UNDATED, run_starts
from recmodels.data.indexed import DAY, Sizes
from recmodels.models.hybrid.activity import Activity, kinds_with_features
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import zeros

# All of these were chosen empirically. Several decays let the ranker learn which time scale matters.
_BASKET_DECAYS = {"own_last": 0.0, "own_latest": 0.5, "own_recent": 0.85}  # per later basket
_HALF_LIVES = {"own_short": 0.25, "own_medium": 1.0, "own_long": 4.0}  # in periods
_MIN_GAP = 0.05  # in periods; it keeps the logarithm of a time finite
_MAX_AGE = 1000  # in periods
_DEFAULT_PERIOD = 30 * DAY  # for a log in which no user has come back to an item
_RETURN_RATE_DAMPING = 5  # a pseudo-count that shrinks an item's return rate towards that of all items

_TIMING_NAMES = "own_age", "own_overdue", "own_off_beat"
_LN_2 = 0.6931472


class OwnItems(nn.Module):
    """Every feature is 0 for an item that is not in the history. A basket is a user's simultaneous events.

        own              1
        own_count        the log of the user's number of events on the item
        own KIND         log2(1 + the number of those that are of this kind)
        own_habit        the fraction of the user's events that are repeats
        own_staple       the fraction of the item's users who came back to it
        own_baskets      the fraction of the user's baskets that hold it
        own_last, ...    the square root of its count, with each event decayed by the baskets since
        own_short, ...   the same, with each event decayed by the time since
        own_age          the log of the time since its last event
        own_overdue      the log of that time divided by the mean gap between its events, or 0 with no gap
        own_off_beat     the absolute value of own_overdue

    Time is measured in periods. A period is the median time that it takes a user to come back to an item.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.names = ["own", "own_count", "own_habit", "own_staple"]
        # Only the first few kinds that were seen in training have a feature, and a lone kind has none.
        self.names += [f"own {kind}" for kind in kinds_with_features(sizes)]
        if sizes.has_times:  # the events have at least an order
            self.names += ["own_baskets", *_BASKET_DECAYS]
        if sizes.has_clock:  # they have real timestamps
            self.names += [*_HALF_LIVES, *_TIMING_NAMES]
        self.staples = zeros(sizes.items)  # each item's return rate, which is the feature own_staple
        self.period = zeros(dtype=torch.float64)  # in microseconds

    def fit(self, timeline: Timeline, keeps_period: bool = False) -> None:
        """Learn the items' return rates and the period from the `timeline`, which has the events by time.

        `keeps_period` is for updating a trained model, whose ranker was fitted with the existing period.
        """
        keys, order = (timeline.users.long() * timeline.shape[1] + timeline.items).sort(stable=True)
        is_first = run_starts(keys)
        is_second = ~is_first & is_first.roll(1)
        items = timeline.items[order]
        times = timeline.moments[order]
        n_users = torch.bincount(items[is_first], minlength=timeline.shape[1])
        n_returning = torch.bincount(items[is_second], minlength=timeline.shape[1])
        overall_rate = n_returning.sum() / n_users.sum().clamp(min=1)
        damped_returning = n_returning + _RETURN_RATE_DAMPING * overall_rate
        self.staples.copy_(damped_returning / (n_users + _RETURN_RATE_DAMPING))
        if not keeps_period:
            # An event without a timestamp has a hugely negative time, near UNDATED.
            is_dated_repeat = ~is_first[1:] & (times[:-1] > UNDATED // 2)
            gaps = times.diff()[is_dated_repeat]
            gaps = gaps[gaps > 0]
            self.period.fill_(gaps.sort().values[len(gaps) // 2] if len(gaps) else _DEFAULT_PERIOD)

    def features(self, activity: Activity, now: Tensor) -> "_OwnFeatures":
        """Return the features of a batch of histories, as of the (n_queries,) times `now`."""
        events = activity.events
        pairs = activity.pairs
        counts = activity.sums_by_pair(torch.ones_like(events.values)[None])[0]
        repeat_fractions = 1 - pairs.degrees() / events.degrees().clamp(min=1)
        columns = [
            torch.ones_like(counts),
            counts.log(),
            pairs.at_entries(repeat_fractions),
            self.staples[pairs.columns],
        ]
        columns += activity.counts_by_kind(self.sizes).log1p().div(_LN_2)
        if self.sizes.has_times:
            columns += self._by_basket(activity)
        if self.sizes.has_clock:
            columns += self._by_time(activity, now)
        return _OwnFeatures(pairs, torch.stack(columns))

    def _by_basket(self, activity: Activity) -> list[Tensor]:
        """Return own_baskets and the counts that decay by baskets, each with a value for each pair."""
        events = activity.events
        rows = events.entry_rows()
        starts_basket = run_starts(rows, events.times)
        n_baskets = torch.zeros_like(events.degrees()).index_add_(0, rows, starts_basket.int())
        baskets_back = n_baskets.cumsum(0)[rows] - starts_basket.cumsum(0)
        decayed = torch.stack([decay**baskets_back for decay in _BASKET_DECAYS.values()])
        fractions = activity.sums_by_pair(1 / n_baskets[None, rows]).clamp_(max=1)
        return [*fractions, *activity.sums_by_pair(decayed).sqrt_()]

    def _by_time(self, activity: Activity, now: Tensor) -> list[Tensor]:
        """Return the counts that decay by time and the timing features, each with a value for each pair."""
        events = activity.events
        pair_of_event = activity.pair_of_event
        assert pair_of_event is not None
        ages = ((events.at_entries(now) - events.times) / self.period).float().clamp_(0, _MAX_AGE)
        decayed = torch.stack([0.5 ** (ages / half_life) for half_life in _HALF_LIVES.values()])
        blank = torch.zeros_like(activity.pairs.values)
        youngest = blank.scatter_reduce(0, pair_of_event, ages, "amin", include_self=False)
        oldest = blank.scatter_reduce(0, pair_of_event, ages, "amax", include_self=False)
        n_gaps = activity.sums_by_pair((ages > youngest[pair_of_event]).float()[None])[0]
        log_ages = (youngest + _MIN_GAP).log()
        mean_gaps = (oldest - youngest) / n_gaps
        overdue = (log_ages - (mean_gaps + _MIN_GAP).log()).where(n_gaps > 0, 0)
        return [*activity.sums_by_pair(decayed).sqrt_(), log_ages, overdue, overdue.abs()]


@dataclass(frozen=True)
class _OwnFeatures:
    pairs: SparseRows  # with ascending columns in each row
    values: Tensor  # (n_features, n_pairs)

    @property
    def n_features(self) -> int:
        return len(self.values)

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add the features, times the (n_queries, n_features) `weights`, to (n_queries, n_items) `total`."""
        rows = self.pairs.entry_rows()
        total[rows, self.pairs.columns] += torch.linalg.vecdot(weights[rows], self.values.T)

    def at(self, items: Tensor) -> Tensor:
        """Return the (n_features, n_queries, n_candidates) features of each query's candidate `items`."""
        rows = torch.arange(len(items), device=items.device)[:, None]
        is_own, positions = self.pairs.find(rows, items)
        padded = nn.functional.pad(self.values, (0, 1))  # the extra column has the zeros of all other items
        return padded[:, positions.where(is_own, self.pairs.n_entries)]
