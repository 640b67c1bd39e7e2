"""What users have rated or clicked, and when."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from recmodels.data.events import lexical_order, moments, pair_numbers, run_starts
from recmodels.data.indexed import Rows, TrainingData
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer, VaryingDims, store, zeros


@dataclass(frozen=True, eq=False, kw_only=True)
class Histories(SparseRows):
    """A users x items matrix, with an entry for each item that a user has rated or clicked.

    A value is a rating or a count as it was given, a number of clicks, or NaN for none. Entries are in the
    order of the items, until `in_order` is called. A model's `score_histories` gets them from old to new.
    """

    times: Tensor  # int64, one per entry; see `moments`. They are equal where the order is not known
    # Every event as an entry of its own, if they were asked for and some item repeats. See `events`.
    with_repeats: Histories | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls, events: Rows, shape: tuple[int, int], adds_repeats: bool, keeps_events: bool = False
    ) -> Histories:
        """From events in canonical order. Those with no `ratings` are one click each.

        A repeated pair has its latest value and time. If it `adds_repeats`, it has the sum of its values
        above 0 instead, and the time of the latest of those.
        """

        def matrix(users: Tensor, items: Tensor, values: Tensor, times: Tensor) -> Histories:
            offsets = torch.searchsorted(users, torch.arange(shape[0] + 1).to(users), out_int32=True)
            return cls(offsets, items.int(), values, shape[1], times=times)

        users, items, times = events.users, events.items, moments(events)
        values = torch.ones_like(users, dtype=torch.float32) if events.ratings is None else events.ratings
        if adds_repeats and (values < 0).any():
            values = values.clamp(min=0)
        is_first = run_starts(users, items)
        if is_first.all():
            return matrix(users, items, values, times)
        pairs = matrix(
            users[is_first], items[is_first], *_merged(pair_numbers(events), values, times, adds_repeats)
        )
        return replace(pairs, with_repeats=matrix(users, items, values, times)) if keeps_events else pairs

    @classmethod
    def of_clicks(cls, data: TrainingData) -> Histories:
        """In the order of `data.rows`: the sum of each pair's values, or its number of clicks."""
        return cls.of(data.events, data.shape, adds_repeats=True)

    @classmethod
    def timed(cls, matrix: SparseRows, times: Tensor, with_repeats: Histories | None = None) -> Histories:
        return cls(*matrix.parts(), matrix.n_columns, matrix.plans, times=times, with_repeats=with_repeats)

    @property
    def events(self) -> Histories:
        """An entry for every event, so that an item may occur more than once in a row."""
        return self if self.with_repeats is None else self.with_repeats

    def __getitem__(self, rows: slice | Tensor) -> Histories:
        matrix, times = self.with_values(self.values)[rows], self.with_values(self.times)[rows].values
        return Histories.timed(matrix, times, None if self.with_repeats is None else self.with_repeats[rows])

    def where(self, kept: Tensor) -> Histories:
        """Only the entries at which `kept` is true, with their events."""
        matrix, events = super().where(kept), self.with_repeats
        if events is not None:
            cells, event_cells = (
                part.entry_rows() * self.n_columns + part.columns for part in (matrix, events)
            )
            events = events.where(torch.isin(event_cells, cells))
        return Histories.timed(matrix, self.times[kept], events)

    def to(self, device: torch.device | str) -> Histories:
        events = None if self.with_repeats is None else self.with_repeats.to(device)
        return Histories.timed(super().to(device), self.times.to(device), events)

    def mapped(self, change: Callable[[Histories], Tensor]) -> Histories:
        """With the values that `change` gives for these entries, and for the events."""
        events = None if self.with_repeats is None else self.with_repeats.mapped(change)
        return replace(self, values=change(self), with_repeats=events)

    def in_order(self) -> Histories:
        """Each row from old to new. Entries of one time stay in the order of the items."""
        order = lexical_order(self.entry_rows() if self.n_rows > 1 else None, self.times)
        matrix = SparseRows(self.offsets, self.columns[order], self.values[order], self.n_columns)
        events = None if self.with_repeats is None else self.with_repeats.in_order()
        return Histories.timed(matrix, self.times[order], events)

    def latest(self, length: int, padding: int) -> Tensor:
        """(n_rows, length) int64: the items of each row's last entries, after `padding` if it has fewer."""
        return latest_items(self.columns, self.offsets[:-1], self.offsets[1:], length, padding)

    def steps_back(self) -> Tensor:
        """For each entry, how many of its row's came later."""
        if self.n_rows == 1:  # as in most requests
            return self.n_entries - torch.searchsorted(self.times.sort().values, self.times, right=True)
        owners = self.entry_rows()
        order = lexical_order(owners, self.times)
        is_last = run_starts(owners, self.times[order]).roll(-1)
        positions = torch.arange(1, self.n_entries + 1, device=self.device)
        stops = positions.masked_fill_(~is_last, self.n_entries).flip(0).cummin(0).values.flip(0)
        return torch.empty_like(order).scatter_(0, order, self.offsets[owners + 1] - stops)


def latest_items(items: Tensor, starts: Tensor, stops: Tensor, length: int, padding: int) -> Tensor:
    """(len(starts), length) int64: the end of each `items[start:stop]`, after `padding` if it is shorter."""
    positions = stops[:, None] - torch.arange(length, 0, -1, device=items.device)
    if not len(items):
        return torch.full_like(positions, padding)
    return items[positions.clamp(min=0)].long().masked_fill_(positions < starts[:, None], padding)


def _merged(pairs: Tensor, values: Tensor, times: Tensor, adds_repeats: bool) -> tuple[Tensor, Tensor]:
    """The value and the time of each of the ascending `pairs`."""
    lengths = torch.bincount(pairs)
    lasts = lengths.cumsum(0) - 1
    positions = torch.arange(len(pairs), device=pairs.device)

    def last_where(is_wanted: Tensor) -> Tensor:
        """The position of each pair's last wanted event; if it has none, of its last."""
        found = positions.masked_fill(~is_wanted, -1).cummax(0).values[lasts]
        return found.where(found > lasts - lengths, lasts)

    latest_values = values[last_where(~values.isnan())]
    if not adds_repeats:
        return latest_values, times[lasts]
    sums = torch.zeros_like(latest_values).index_add_(0, pairs, values.nan_to_num(0))
    return sums.masked_fill_(latest_values.isnan(), torch.nan), times[last_where(values != 0)]


class HistoryBuffer(SparseBuffer):
    """A click model's copy of its users' histories. It is not saved, but rebuilt from the event log."""

    varying_dims: ClassVar[VaryingDims] = {**SparseBuffer.varying_dims, "times": (0,)}

    def __init__(self, n_users: int, n_items: int, holds_events: bool = False) -> None:
        """If it `holds_events`, it has an entry for every click, and not one for each item."""
        super().__init__(n_users, n_items)
        self.holds_events = holds_events
        self.is_frozen = False  # its model takes no part in updates, so it may fall behind the log
        self.times = zeros(0, dtype=torch.int64)

    @property
    def histories(self) -> Histories:
        return Histories.timed(self.matrix, self.times)

    def keep(self, histories: Histories) -> None:
        self.store(histories)
        store(self.times, histories.times)
