"""What users have rated or clicked, and when."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from recmodels.data.events import lexical_order, moments, run_starts
from recmodels.data.indexed import NO_KINDS, Kinds, Rows, TrainingData
from recmodels.ops.host_copies import lookup
from recmodels.ops.sparse import SparseRows, offsets_of, take
from recmodels.ops.state import SparseBuffer, VaryingDims, store, zeros


@dataclass(frozen=True, eq=False, kw_only=True)
class Histories(SparseRows):
    """A users x items matrix, with an entry for each item that a user has rated or clicked.

    A value is a rating or a count as it was given, a number of clicks, or NaN for none. Entries are in the
    order of the items, until `in_order` is called. A model's `score_histories` gets them from old to new.
    """

    times: Tensor  # int64, one per entry; see `moments`. They are equal where the order is not known
    kinds: Tensor | None = None  # int8, one per entry, where each entry is an event that names its kind
    # Every event as an entry of its own, if they were asked for and that tells more. See `events`.
    with_repeats: Histories | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        events: Rows,
        shape: tuple[int, int],
        adds_repeats: bool,
        keeps_events: bool = False,
        kinds: Kinds = NO_KINDS,
    ) -> Histories:
        """From events in canonical order. Those of the target `kinds` make the entries; see `merged`."""
        every = cls.of_events(events, shape, kinds, adds_repeats)
        if events.kinds is None and run_starts(events.users, events.items).all():
            return every
        pairs = every.of_targets(kinds)._merged_runs(adds_repeats)[0]
        tells_more = pairs.n_entries < every.n_entries or every.kinds is not None
        return replace(pairs, with_repeats=every) if keeps_events and tells_more else pairs

    @classmethod
    def of_events(
        cls, events: Rows, shape: tuple[int, int], kinds: Kinds = NO_KINDS, adds_repeats: bool = True
    ) -> Histories:
        """An entry for each of the `events`, which are sorted by user.

        One that has no `ratings`, or is of no target kind, is a click.
        """
        users = events.users
        values = torch.ones_like(users, dtype=torch.float32) if events.ratings is None else events.ratings
        if events.kinds is not None and kinds.others:
            values = values.where(kinds.is_target(events.kinds), 1)
        if adds_repeats and events.ratings is not None and (values < 0).any():
            values = values.clamp(min=0)
        offsets = torch.searchsorted(users, torch.arange(shape[0] + 1).to(users), out_int32=True)
        return cls(offsets, events.items.int(), values, shape[1], times=moments(events), kinds=events.kinds)

    @classmethod
    def of_clicks(cls, data: TrainingData) -> Histories:
        """In the order of `data.rows`: the sum of each pair's values, or its number of clicks."""
        return cls.of(data.events, data.shape, adds_repeats=True)

    @classmethod
    def timed(cls, matrix: SparseRows, times: Tensor, kinds: Tensor | None = None) -> Histories:
        return cls(*matrix.parts(), matrix.n_columns, matrix.plans, times=times, kinds=kinds)

    @property
    def events(self) -> Histories:
        """An entry for every event, of any kind, so that an item may occur more than once in a row."""
        return self if self.with_repeats is None else self.with_repeats

    def of_targets(self, kinds: Kinds) -> Histories:
        """Of entries that are events, those of the target `kinds`."""
        return self if self.kinds is None or not kinds.others else self.where(kinds.is_target(self.kinds))

    def merged(self, adds_repeats: bool) -> tuple[Histories, Tensor]:
        """Of entries that are events, one for each item, in the items' order; and each event's entry.

        A repeated item has its latest value and time. If it `adds_repeats`, it has the sum of its values
        above 0 instead, and the time of the latest of those. An item's events must run from old to new.
        """
        order = (self.entry_rows() * self.n_columns + self.columns).argsort(stable=True)
        pairs, numbers = self._rearranged(order)._merged_runs(adds_repeats)
        return pairs, torch.empty_like(order).scatter_(0, order, numbers)

    def _merged_runs(self, adds_repeats: bool) -> tuple[Histories, Tensor]:
        """`merged`, where each item's events stand together already."""
        is_first = run_starts(self.entry_rows(), self.columns)
        numbers = is_first.cumsum(0).sub_(1)
        if is_first.all():
            return replace(self, kinds=None), numbers
        values, times = _merged(numbers, self.values, self.times, adds_repeats)
        return Histories.timed(SparseRows.where(self, is_first).with_values(values), times), numbers

    def __getitem__(self, rows: slice | Tensor) -> Histories:
        entries, offsets, plans = self._entries_of(rows)
        chosen = Histories(
            offsets,
            take(self.columns, entries),
            take(self.values, entries),
            self.n_columns,
            plans,
            times=take(self.times, entries),
            kinds=None if self.kinds is None else take(self.kinds, entries),
        )
        return chosen if self.with_repeats is None else replace(chosen, with_repeats=self.with_repeats[rows])

    def where(self, kept: Tensor) -> Histories:
        """Only the entries at which `kept` is true. The events of the other entries go too."""
        kinds = None if self.kinds is None else self.kinds[kept]
        chosen = Histories.timed(super().where(kept), self.times[kept], kinds)
        if (events := self.with_repeats) is None:
            return chosen
        cells, event_cells = (part.entry_rows() * self.n_columns + part.columns for part in (self, events))
        return replace(chosen, with_repeats=events.where(~torch.isin(event_cells, cells[~kept])))

    def spread(self, has_row: Tensor) -> Histories:
        """These rows where the mask is true, with an empty row wherever it is false."""
        events = None if self.with_repeats is None else self.with_repeats.spread(has_row)
        return replace(self, offsets=self.offsets[offsets_of(has_row)], plans={}, with_repeats=events)

    def to(self, device: torch.device | str) -> Histories:
        kinds = None if self.kinds is None else self.kinds.to(device)
        events = None if self.with_repeats is None else self.with_repeats.to(device)
        return replace(Histories.timed(super().to(device), self.times.to(device), kinds), with_repeats=events)

    def mapped(self, change: Callable[[Histories], Tensor]) -> Histories:
        """With the values that `change` gives for these entries, and for the events."""
        events = None if self.with_repeats is None else self.with_repeats.mapped(change)
        return replace(self, values=change(self), with_repeats=events)

    def in_order(self) -> Histories:
        """Each row from old to new. Entries of one time stay in the order of the items."""
        ordered = self._rearranged(lexical_order(self.entry_rows() if self.n_rows > 1 else None, self.times))
        if self.with_repeats is None:
            return ordered
        return replace(ordered, with_repeats=self.with_repeats.in_order())

    def _rearranged(self, order: Tensor) -> Histories:
        """The entries in an `order` that keeps each within its row."""
        matrix = SparseRows(self.offsets, self.columns[order], self.values[order], self.n_columns)
        return Histories.timed(matrix, self.times[order], None if self.kinds is None else self.kinds[order])

    def latest(self, length: int, padding: int) -> Tensor:
        """(n_rows, length) int64: the items of each row's last entries, after `padding` if it has fewer."""
        return latest_items(self.columns, self.offsets[:-1], self.offsets[1:], length, padding)

    def places_back(self) -> Tensor:
        """For each entry, its place in its row when that runs from new to old."""
        order = lexical_order(self.entry_rows(), self.times)
        from_end = self.at_entries(self.offsets[1:]) - torch.arange(1, self.n_entries + 1, device=self.device)
        return torch.empty_like(order).scatter_(0, order, from_end)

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

    varying_dims: ClassVar[VaryingDims] = {**SparseBuffer.varying_dims, "times": (0,), "kinds": (0,)}

    def __init__(self, n_users: int, n_items: int, holds_events: bool = False) -> None:
        """If it `holds_events`, it has an entry for every event of any kind, and not one for each item."""
        super().__init__(n_users, n_items)
        self.holds_events = holds_events
        self.is_frozen = False  # its model takes no part in updates, so it may fall behind the log
        self.times = zeros(0, dtype=torch.int64)
        self.kinds = zeros(0, dtype=torch.int8)  # empty unless the entries name theirs

    @property
    def histories(self) -> Histories:
        return Histories.timed(self.matrix, self.times, self.kinds if self.kinds.shape[0] else None)

    def has_entries(self, users: Tensor) -> Tensor:
        return lookup(self.offsets, users + 1) > lookup(self.offsets, users)

    def keep(self, histories: Histories) -> None:
        self.store(histories)
        store(self.times, histories.times)
        store(self.kinds, self.kinds[:0] if histories.kinds is None else histories.kinds)
