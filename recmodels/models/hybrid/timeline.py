"""The training events as the signals see them: oldest first, with how much each was liked."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.events import run_starts
from recmodels.data.histories import Histories
from recmodels.data.indexed import Sizes
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows

_QUANTILES = 100
_MAX_RANKED = 10**6


@dataclass(frozen=True)
class Timeline:
    """Events of one moment stand in a random order, so that no sorting of them can pass for a sequence."""

    users: Tensor  # int32, as are the items
    items: Tensor
    moments: Tensor  # ascending; see `Histories`
    values: Tensor  # ratings or counts as given; 1 for a click; NaN for an event of no target kind
    kinds: Tensor | None
    quantiles: Tensor  # of the values of all the training pairs, for `preferences`
    sizes: Sizes
    has_repeats: bool  # whether some pair may have several events

    @classmethod
    def of(cls, events: Histories, sizes: Sizes, quantiles: Tensor | None = None) -> Timeline:
        """From an entry for each event, in canonical order."""
        users = events.entry_rows().int()
        order = random.permutation(events.n_entries, events.device)
        moments = torch.zeros_like(events.times)
        if sizes.has_times:
            moments, by_moment = events.times[order].sort(stable=True)
            order = order[by_moment]
        values, kinds = events.values[order], None if events.kinds is None else events.kinds[order]
        if kinds is not None:
            values = values.where(sizes.kinds.is_target(kinds), torch.nan)
        has_repeats = not run_starts(users, events.columns).all()
        timeline = cls(
            users[order], events.columns[order], moments, values, kinds, values[:0], sizes, has_repeats
        )
        return replace(
            timeline, quantiles=_quantiles(timeline.pairs().values) if quantiles is None else quantiles
        )

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: Tensor) -> Timeline:
        """By a mask."""
        places = chosen.nonzero()[:, 0]
        names = "users", "items", "moments", "values", *(["kinds"] if self.kinds is not None else [])
        return replace(self, **{name: getattr(self, name).index_select(0, places) for name in names})

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes.users, self.sizes.items

    @property
    def device(self) -> torch.device:
        return self.users.device

    def is_target(self) -> Tensor:
        if self.kinds is None:
            return torch.ones_like(self.users, dtype=torch.bool)
        return self.sizes.kinds.is_target(self.kinds)

    def is_relevant(self) -> Tensor:
        """Whether a list should have held each event's item: a target, with a value from the median up."""
        return self.values >= self.values.nanmedian()

    def pair_numbers(self) -> Tensor:
        if not self.has_repeats:
            return torch.arange(len(self), device=self.device)
        return (self.users.long() * self.shape[1] + self.items).unique(return_inverse=True)[1]

    def pairs(self) -> Timeline:
        """Each pair once, at its latest event, with the value that its events come to."""
        if not self.has_repeats:
            return self
        positions = self.positions_by_user()
        merged, numbers = self.histories(positions).merged(self.sizes.adds_repeats)
        latest = positions.values.new_zeros(merged.n_entries).scatter_reduce_(
            0, numbers, positions.values, "amax"
        )
        is_latest = torch.zeros_like(self.users, dtype=torch.bool).index_fill_(0, latest.long(), True)
        values = self.values.index_copy(0, latest.long(), merged.values)
        return replace(self, values=values, kinds=None, has_repeats=False)[is_latest]

    def positions_by_user(self) -> SparseRows:
        """A row per user, whose values are the positions of their events, in ascending order."""
        return SparseRows.one_row(self.users, self.shape[0]).numbered().transposed()

    def histories(self, positions: SparseRows | None = None) -> Histories:
        """A row of events, from old to new, for each row of `positions`; by default for each user."""
        positions = self.positions_by_user() if positions is None else positions
        items, values, moments = (
            column.index_select(0, positions.values) for column in (self.items, self.values, self.moments)
        )
        kinds = None if self.kinds is None else self.kinds.index_select(0, positions.values)
        return Histories.timed(SparseRows(positions.offsets, items, values, self.shape[1]), moments, kinds)


def _quantiles(values: Tensor) -> Tensor:
    """Of the values that are known: the middles of equal parts."""
    known = values[~values.isnan()]
    # The events are in a random order within each moment, so an even sample of them is a fair one.
    ranked = known[:: len(known) // _MAX_RANKED + 1].sort().values
    middles = 2 * torch.arange(_QUANTILES, device=values.device) + 1
    return ranked[middles * len(ranked) // (2 * _QUANTILES)]


def preferences(values: Tensor, quantiles: Tensor) -> Tensor:
    """Each value's mid-rank among the training values, from -1 to 1; 0 for NaN, which is a bare click.

    Ranks put stars, play counts and repeats on one scale, and no outlier can stretch it.
    """
    ranks = sum(torch.searchsorted(quantiles, values, right=side, out_int32=True) for side in (False, True))
    return torch.div(ranks, len(quantiles)).sub_(1).masked_fill_(values.isnan(), 0)
