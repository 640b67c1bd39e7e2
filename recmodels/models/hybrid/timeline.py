"""The training events as one log in the order of time, which is what the hybrid's features are fitted to.

An event may have a kind, such as view or purchase. The target kinds are the ones to predict.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.events import run_starts
from recmodels.data.histories import Histories
from recmodels.data.indexed import Sizes
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows

# Ratings or counts are ranked against this many quantiles, from a sample that is small enough to sort fast.
_N_QUANTILES = 100
_MAX_SAMPLE_SIZE = 10**6


@dataclass(frozen=True)
class Timeline:
    """Events from old to new. Every tensor but `quantiles` is (n_events,).

    The events of one moment are shuffled, so that the order of their ids cannot be mistaken for a sequence.
    """

    users: Tensor  # int32
    items: Tensor  # int32
    moments: Tensor  # int64 times in ascending order; they are equal where the order is not known
    values: Tensor  # ratings or counts as given; 1 for a click; NaN for an event of no target kind
    kinds: Tensor | None  # each event's kind, if the data has kinds
    quantiles: Tensor  # the quantiles of the values of all training pairs; a subset of the events keeps them
    sizes: Sizes
    has_repeats: bool  # whether a user may have several events on one item

    @classmethod
    def of(cls, events: Histories, sizes: Sizes, quantiles: Tensor | None = None) -> Timeline:
        """Sort `events`, which come sorted by user and item. By default it computes their quantiles."""
        users = events.entry_rows().int()
        order = random.permutation(events.n_entries, events.device)
        moments = torch.zeros_like(events.times)
        if sizes.has_times:
            moments, by_moment = events.times[order].sort(stable=True)
            order = order[by_moment]
        values = events.values[order]
        kinds = None if events.kinds is None else events.kinds[order]
        if kinds is not None:
            values = values.where(sizes.kinds.is_target(kinds), torch.nan)
        has_repeats = not run_starts(users, events.columns).all()
        no_quantiles = values[:0]
        timeline = cls(
            users[order], events.columns[order], moments, values, kinds, no_quantiles, sizes, has_repeats
        )
        if quantiles is None:
            quantiles = _quantiles(timeline.pairs().values)
        return replace(timeline, quantiles=quantiles)

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, mask: Tensor) -> Timeline:
        """Return the events at which the mask is true."""
        positions = mask.nonzero()[:, 0]
        names = ["users", "items", "moments", "values"]
        if self.kinds is not None:
            names.append("kinds")
        return replace(self, **{name: getattr(self, name).index_select(0, positions) for name in names})

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes.users, self.sizes.items

    @property
    def device(self) -> torch.device:
        return self.users.device

    def is_target(self) -> Tensor:
        """Return a mask of the events whose kind is one to predict."""
        if self.kinds is None:
            return torch.ones_like(self.users, dtype=torch.bool)
        return self.sizes.kinds.is_target(self.kinds)

    def is_relevant(self) -> Tensor:
        """Return a mask of the target events whose value is at least the median."""
        return self.values >= self.values.nanmedian()

    def pair_indices(self) -> Tensor:
        """Return an index for each event, which is the same for all events of one user and item."""
        if not self.has_repeats:
            return torch.arange(len(self), device=self.device)
        return (self.users.long() * self.shape[1] + self.items).unique(return_inverse=True)[1]

    def pairs(self) -> Timeline:
        """Return one event for each user and item, at their latest moment.

        Its value is the sum of the pair's values if `sizes.adds_repeats`, and otherwise the latest known one.
        """
        if not self.has_repeats:
            return self
        positions = self.positions_by_user()
        merged, pair_of_event = self.histories(positions).merged(self.sizes.adds_repeats)
        latest = positions.values.new_zeros(merged.n_entries)
        latest.scatter_reduce_(0, pair_of_event, positions.values, "amax")
        is_latest = torch.zeros_like(self.users, dtype=torch.bool).index_fill_(0, latest.long(), True)
        values = self.values.index_copy(0, latest.long(), merged.values)
        return replace(self, values=values, kinds=None, has_repeats=False)[is_latest]

    def positions_by_user(self) -> SparseRows:
        """Return a row for each user, whose values are the positions of their events, in ascending order."""
        # This is one row with an entry for each event: its column is the user, and its value its position.
        return SparseRows.one_row(self.users, self.shape[0]).numbered().transposed()

    def histories(self, positions: SparseRows | None = None) -> Histories:
        """Return the events at each row of `positions`, from old to new. The default is each user's."""
        positions = self.positions_by_user() if positions is None else positions
        items, values, moments = (
            column.index_select(0, positions.values) for column in (self.items, self.values, self.moments)
        )
        kinds = None if self.kinds is None else self.kinds.index_select(0, positions.values)
        return Histories.timed(SparseRows(positions.offsets, items, values, self.shape[1]), moments, kinds)


def _quantiles(values: Tensor) -> Tensor:
    """Return the quantiles at 0.5 %, 1.5 %, ..., 99.5 % of the values that are not NaN."""
    known = values[~values.isnan()]
    # The events are in a random order within each moment, so an even sample of them is a fair one.
    stride = len(known) // _MAX_SAMPLE_SIZE + 1
    ranked = known[::stride].sort().values
    middles = 2 * torch.arange(_N_QUANTILES, device=values.device) + 1
    return ranked[middles * len(ranked) // (2 * _N_QUANTILES)]


def preferences(values: Tensor, quantiles: Tensor) -> Tensor:
    """Return each value's mid-rank among the `quantiles`, from -1 to 1. NaN, for no value, gets 0.

    Ranks put stars, play counts and repeats on one scale, and no outlier can stretch it.
    """
    twice_mid_ranks = torch.searchsorted(quantiles, values, out_int32=True)
    twice_mid_ranks += torch.searchsorted(quantiles, values, right=True, out_int32=True)
    return torch.div(twice_mid_ranks, len(quantiles)).sub_(1).masked_fill_(values.isnan(), 0)
