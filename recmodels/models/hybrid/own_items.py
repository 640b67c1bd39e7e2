"""Signals for the items that are in a history itself: how often, how lately and in what rhythm."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recmodels.data.events import UNDATED, run_starts
from recmodels.data.indexed import DAY, Sizes
from recmodels.models.hybrid.activity import Activity, signalled_kinds
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import zeros

_BASKET_DECAYS = {"own_last": 0.0, "own_latest": 0.5, "own_recent": 0.85}  # for each basket back
_HALF_LIVES = {"own_short": 0.25, "own_medium": 1.0, "own_long": 4.0}  # in periods
_RHYTHM = "own_age", "own_overdue", "own_off_beat"
_LEAST_GAP = 0.05  # in periods; keeps a logarithm of time finite


class OwnItems(nn.Module):
    """Every signal is 0 for an item that is not in the history. A basket is a user's events of one time.

        own              1
        own_count        log of the item's number of events, and own_KIND log2(1 + those of that kind)
        own_habit        the fraction of the user's events that are repeats
        own_staple       the fraction of the item's users who came back to it
        own_baskets      the fraction of the user's baskets that hold it
        own_last, ...    the root of its count, decayed by the baskets that came since
        own_short, ...   the same, decayed by time
        own_age          log of the time since its last event
        own_overdue      log of that time over its mean gap, if it has one; own_off_beat is the absolute value

    Time is measured in periods: the median gap between two baskets of a user that share an item.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.names = ["own", "own_count", "own_habit", "own_staple"]
        self.names += [f"own {kind}" for kind in signalled_kinds(sizes)]
        self.names += ["own_baskets", *_BASKET_DECAYS] if sizes.has_times else []
        self.names += [*_HALF_LIVES, *_RHYTHM] if sizes.has_clock else []
        self.staples = zeros(sizes.items)
        self.period = zeros(dtype=torch.float64)  # in microseconds

    def fit(self, timeline: Timeline, keeps_period: bool = False) -> None:
        keys, order = (timeline.users.long() * timeline.shape[1] + timeline.items).sort(stable=True)
        is_first = run_starts(keys)
        items, moments = timeline.items[order], timeline.moments[order]
        n_users = torch.bincount(items[is_first], minlength=timeline.shape[1])
        n_returning = torch.bincount(items[~is_first & is_first.roll(1)], minlength=timeline.shape[1])
        usual = n_returning.sum() / n_users.sum().clamp(min=1)
        self.staples.copy_((n_returning + 5 * usual) / (n_users + 5))
        if not keeps_period:
            gaps = moments.diff()[~is_first[1:] & (moments[:-1] > UNDATED // 2)]
            gaps = gaps[gaps > 0]
            self.period.fill_(gaps.sort().values[len(gaps) // 2] if len(gaps) else 30 * DAY)

    def features(self, activity: Activity, now: Tensor) -> "_OwnFeatures":
        """`now` has each query's moment."""
        events, pairs = activity.events, activity.pairs
        counts = activity.sums(torch.ones_like(events.values)[None])[0]
        habits = 1 - pairs.degrees() / events.degrees().clamp(min=1)
        columns = [
            torch.ones_like(counts),
            counts.log(),
            pairs.at_entries(habits),
            self.staples[pairs.columns],
        ]
        columns += activity.counts_by_kind(self.sizes).log1p().div(0.6931472)
        if self.sizes.has_times:
            columns += self._by_basket(activity)
        if self.sizes.has_clock:
            columns += self._by_time(activity, now)
        return _OwnFeatures(pairs, torch.stack(columns))

    def _by_basket(self, activity: Activity) -> list[Tensor]:
        events, owners = activity.events, activity.events.entry_rows()
        is_start = run_starts(owners, events.times)
        n_baskets = torch.zeros_like(events.degrees()).index_add_(0, owners, is_start.int())
        baskets_back = n_baskets.cumsum(0)[owners] - is_start.cumsum(0)
        decayed = torch.stack([decay**baskets_back for decay in _BASKET_DECAYS.values()])
        fractions = activity.sums(1 / n_baskets[None, owners]).clamp_(max=1)
        return [*fractions, *activity.sums(decayed).sqrt_()]

    def _by_time(self, activity: Activity, now: Tensor) -> list[Tensor]:
        events, pair_of_event = activity.events, activity.pair_of_event
        assert pair_of_event is not None
        ages = ((events.at_entries(now) - events.times) / self.period).float().clamp_(0, 1000)
        decayed = torch.stack([0.5 ** (ages / half_life) for half_life in _HALF_LIVES.values()])
        blank = torch.zeros_like(activity.pairs.values)
        youngest = blank.scatter_reduce(0, pair_of_event, ages, "amin", include_self=False)
        oldest = blank.scatter_reduce(0, pair_of_event, ages, "amax", include_self=False)
        n_gaps = activity.sums((ages > youngest[pair_of_event]).float()[None])[0]
        log_ages = (youngest + _LEAST_GAP).log()
        overdue = (log_ages - ((oldest - youngest) / n_gaps + _LEAST_GAP).log()).where(n_gaps > 0, 0)
        return [*activity.sums(decayed).sqrt_(), log_ages, overdue, overdue.abs()]


@dataclass(frozen=True)
class _OwnFeatures:
    pairs: SparseRows  # with ascending columns in each row
    values: Tensor  # (n_features, n_pairs)

    @property
    def n_features(self) -> int:
        return len(self.values)

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        rows = self.pairs.entry_rows()
        total[rows, self.pairs.columns] += torch.linalg.vecdot(weights[rows], self.values.T)

    def at(self, items: Tensor) -> Tensor:
        rows = torch.arange(len(items), device=items.device)[:, None]
        is_own, positions = self.pairs.find(rows, items)
        padded = nn.functional.pad(self.values, (0, 1))
        return padded[:, positions.where(is_own, self.pairs.n_entries)]
