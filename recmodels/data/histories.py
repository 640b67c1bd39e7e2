"""Users' histories: a sparse matrix of what each user has rated or clicked, with the time of each entry.

An event is one interaction, and a pair is a user and an item. Events may have kinds, such as view and buy.
The target kinds are those that a model predicts, and `Kinds.others` are the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from recmodels.data.events import lexical_order, moments, run_starts
from recmodels.data.indexed import NO_KINDS, Kinds, Rows, TrainingData
from recmodels.ops.host_copies import lookup
from recmodels.ops.indexing import take
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.state import SparseBuffer, VaryingDims, store, zeros


@dataclass(frozen=True, eq=False, kw_only=True)
class Histories(SparseRows):
    """An (n_users, n_items) matrix of interactions, in one of two forms.

    Usually it has one entry for each pair, into which the pair's repeated events are merged. In the other
    form, which `events` and `of_events` return, each event is an entry, so an item may repeat within a row.

    A value is a rating or a count as it was given, a number of clicks, or NaN if it is unknown. A row is
    sorted by item until `in_order` is called. A model's `score_histories` gets its rows from old to new.

    Attributes:
        times: (n_entries,) int64 microseconds since 1970. They are equal where the order is not known.
        kinds: (n_entries,) int8 kinds of event, if the entries are events that name their kinds.
        with_repeats: The same histories with an entry for each event, if that was asked for and differs.
        plans: The inherited cache of results that depend on where the entries are, and not on their values.
    """

    times: Tensor
    kinds: Tensor | None = None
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
        """Build histories with one entry for each pair that has an event of a target kind.

        Args:
            events: Events sorted by user, then by item, and then from old to new.
            shape: The numbers of users and of items.
            adds_repeats: Whether the values of a pair's events add up. Otherwise the latest one counts.
            keeps_events: Whether the single events stay available, as the result's `events`.
            kinds: The vocabulary of `events.kinds`.
        """
        unmerged = cls.of_events(events, shape, kinds, adds_repeats)
        if events.kinds is None and run_starts(events.users, events.items).all():
            return unmerged
        pairs = unmerged.of_targets(kinds)._merged_runs(adds_repeats)[0]
        differs = pairs.n_entries < unmerged.n_entries or unmerged.kinds is not None
        if keeps_events and differs:
            return replace(pairs, with_repeats=unmerged)
        return pairs

    @classmethod
    def of_events(
        cls, events: Rows, shape: tuple[int, int], kinds: Kinds = NO_KINDS, adds_repeats: bool = True
    ) -> Histories:
        """Build histories with one entry for each of the `events`, which must be sorted by user.

        An event with no rating, or of a kind that is not a target, has the value 1. If values are to add up,
        negative ones become 0. The times come from `moments`, which breaks ties by the events' known order.
        """
        users = events.users
        values = torch.ones_like(users, dtype=torch.float32) if events.ratings is None else events.ratings
        if events.kinds is not None and kinds.others:
            values = values.where(kinds.is_target(events.kinds), 1)
        if adds_repeats and events.ratings is not None and (values < 0).any():
            values = values.clamp(min=0)
        n_users, n_items = shape
        offsets = torch.searchsorted(users, torch.arange(n_users + 1).to(users), out_int32=True)
        return cls(offsets, events.items.int(), values, n_items, times=moments(events), kinds=events.kinds)

    @classmethod
    def of_clicks(cls, data: TrainingData) -> Histories:
        """Return the sum of each pair's values, or its number of clicks, sorted by user and item."""
        return cls.of(data.events, data.shape, adds_repeats=True)

    @classmethod
    def timed(cls, matrix: SparseRows, times: Tensor, kinds: Tensor | None = None) -> Histories:
        """Attach (n_entries,) `times` and `kinds` to a matrix, without copying it."""
        return cls(*matrix.parts(), matrix.n_columns, matrix.plans, times=times, kinds=kinds)

    @property
    def events(self) -> Histories:
        """The histories with an entry for every event of any kind, so that an item may repeat in a row."""
        return self if self.with_repeats is None else self.with_repeats

    def of_targets(self, kinds: Kinds) -> Histories:
        """Drop the entries that are events of a kind that is not a target."""
        if self.kinds is None or not kinds.others:
            return self
        return self.where(kinds.is_target(self.kinds))

    def merged(self, adds_repeats: bool) -> tuple[Histories, Tensor]:
        """Merge the entries of each pair, which must run from old to new, into one.

        Args:
            adds_repeats: If true, a pair gets the sum of its values, and the time of the latest one that is
                not 0. Otherwise it gets its latest known value and its latest time.

        Returns:
            The merged histories, sorted by item; and the (n_entries,) position of each old entry in them.
        """
        order = (self.entry_rows() * self.n_columns + self.columns).argsort(stable=True)
        pairs, pair_indices = self._rearranged(order)._merged_runs(adds_repeats)
        return pairs, torch.empty_like(order).scatter_(0, order, pair_indices)

    def _merged_runs(self, adds_repeats: bool) -> tuple[Histories, Tensor]:
        """Do what `merged` does, for histories in which each pair's entries are adjacent already."""
        is_first = run_starts(self.entry_rows(), self.columns)
        pair_indices = is_first.cumsum(0).sub_(1)
        if is_first.all():
            return replace(self, kinds=None), pair_indices
        values, times = _merged_values_and_times(pair_indices, self.values, self.times, adds_repeats)
        matrix = SparseRows.where(self, is_first).with_values(values)
        return Histories.timed(matrix, times), pair_indices

    def __getitem__(self, rows: slice | Tensor) -> Histories:
        """Return the histories of some users, in the given order."""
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
        if self.with_repeats is None:
            return chosen
        return replace(chosen, with_repeats=self.with_repeats[rows])

    def where(self, kept: Tensor) -> Histories:
        """Keep the entries in the (n_entries,) mask `kept`. A pair that is dropped loses its events too."""
        kinds = None if self.kinds is None else self.kinds[kept]
        chosen = Histories.timed(super().where(kept), self.times[kept], kinds)
        events = self.with_repeats
        if events is None:
            return chosen
        pair_keys = self.entry_rows() * self.n_columns + self.columns
        event_keys = events.entry_rows() * self.n_columns + events.columns
        is_dropped = torch.isin(event_keys, pair_keys[~kept])
        return replace(chosen, with_repeats=events.where(~is_dropped))

    def spread(self, has_row: Tensor) -> Histories:
        """Insert empty rows. The result has these rows where the mask `has_row` is true, in order."""
        events = None if self.with_repeats is None else self.with_repeats.spread(has_row)
        return replace(self, offsets=self.offsets[offsets_of(has_row)], plans={}, with_repeats=events)

    def to(self, device: torch.device | str) -> Histories:
        kinds = None if self.kinds is None else self.kinds.to(device)
        events = None if self.with_repeats is None else self.with_repeats.to(device)
        moved = Histories.timed(super().to(device), self.times.to(device), kinds)
        return replace(moved, with_repeats=events)

    def mapped(self, change: Callable[[Histories], Tensor]) -> Histories:
        """Replace the values with the result of `change`, which is also applied to the single events."""
        events = None if self.with_repeats is None else self.with_repeats.mapped(change)
        return replace(self, values=change(self), with_repeats=events)

    def in_order(self) -> Histories:
        """Sort each row from old to new. Entries with equal times keep their order."""
        users = self.entry_rows() if self.n_rows > 1 else None
        ordered = self._rearranged(lexical_order(users, self.times))
        if self.with_repeats is None:
            return ordered
        return replace(ordered, with_repeats=self.with_repeats.in_order())

    def _rearranged(self, order: Tensor) -> Histories:
        """Permute the entries by an `order` that keeps each of them within its row."""
        matrix = SparseRows(self.offsets, self.columns[order], self.values[order], self.n_columns)
        kinds = None if self.kinds is None else self.kinds[order]
        return Histories.timed(matrix, self.times[order], kinds)

    def latest(self, length: int, padding: int) -> Tensor:
        """Return the last items of each row, as the input of a sequence model.

        Args:
            length: How many items to take from the end of each row.
            padding: The index that fills the start of a row with fewer items.

        Returns:
            (n_rows, length) int64 item indices. They run from old to new if the rows are `in_order`.

        Example:
            >>> users, items, times = torch.tensor([[0, 0, 1], [3, 4, 2], [20, 10, 30]])
            >>> histories = Histories.of_events(Rows(users, items, times=times), shape=(2, 5))
            >>> histories.in_order().latest(length=2, padding=5).tolist()
            [[4, 3], [5, 2]]
        """
        return latest_items(self.columns, self.offsets[:-1], self.offsets[1:], length, padding)

    def recency_ranks(self) -> Tensor:
        """Return each entry's (n_entries,) rank in its row by recency, from 0. Ties get distinct ranks."""
        order = lexical_order(self.entry_rows(), self.times)
        from_end = self.at_entries(self.offsets[1:]) - torch.arange(1, self.n_entries + 1, device=self.device)
        return torch.empty_like(order).scatter_(0, order, from_end)

    def n_later_entries(self) -> Tensor:
        """Return the (n_entries,) number of entries in each entry's row that are strictly later than it."""
        if self.n_rows == 1:  # This is a shortcut for most requests.
            return self.n_entries - torch.searchsorted(self.times.sort().values, self.times, right=True)
        users = self.entry_rows()
        order = lexical_order(users, self.times)
        # In that order, each entry's run of equal times stops after the nearest entry that is last in a run.
        is_last = run_starts(users, self.times[order]).roll(-1)
        stops = torch.arange(1, self.n_entries + 1, device=self.device).masked_fill_(~is_last, self.n_entries)
        run_stops = stops.flip(0).cummin(0).values.flip(0)
        return torch.empty_like(order).scatter_(0, order, self.offsets[users + 1] - run_stops)


def latest_items(items: Tensor, starts: Tensor, stops: Tensor, length: int, padding: int) -> Tensor:
    """Return the end of each `items[start:stop]`, as (n_starts, length) int64 that is padded on the left."""
    positions = stops[:, None] - torch.arange(length, 0, -1, device=items.device)
    if not len(items):
        return torch.full_like(positions, padding)
    return items[positions.clamp(min=0)].long().masked_fill_(positions < starts[:, None], padding)


def _merged_values_and_times(
    pair_indices: Tensor, values: Tensor, times: Tensor, adds_repeats: bool
) -> tuple[Tensor, Tensor]:
    """Return the (n_pairs,) values and times of pairs, from (n_events,) columns that are sorted by pair."""
    counts = torch.bincount(pair_indices)
    last_positions = counts.cumsum(0) - 1
    positions = torch.arange(len(pair_indices), device=pair_indices.device)

    def last_where(is_wanted: Tensor) -> Tensor:
        """Return the position of each pair's last wanted event or, if it has none, of its last event."""
        found = positions.masked_fill(~is_wanted, -1).cummax(0).values[last_positions]
        is_own = found > last_positions - counts
        return found.where(is_own, last_positions)

    latest_values = values[last_where(~values.isnan())]
    if not adds_repeats:
        return latest_values, times[last_positions]
    sums = torch.zeros_like(latest_values).index_add_(0, pair_indices, values.nan_to_num(0))
    sums.masked_fill_(latest_values.isnan(), torch.nan)  # None of such a pair's values is known.
    return sums, times[last_where(values != 0)]


class HistoryBuffer(SparseBuffer):
    """The users' histories, as buffers of a model that learns from implicit feedback.

    It is not saved if it can be rebuilt from the event log, which holds all the events that the model knows.

    Attributes:
        holds_events: Whether it has an entry for every event of any kind, instead of one for each pair.
        is_frozen: Whether it stays as it was trained, even when new events are added to the event log.
        times: (n_entries,), the time of each entry.
        kinds: (n_entries,), the kind of each entry. It is empty if the entries name no kinds.
    """

    # These dimensions of the buffers may change in size.
    varying_dims: ClassVar[VaryingDims] = {**SparseBuffer.varying_dims, "times": (0,), "kinds": (0,)}

    def __init__(self, n_users: int, n_items: int, holds_events: bool = False) -> None:
        super().__init__(n_users, n_items)
        self.holds_events = holds_events
        self.is_frozen = False
        self.times = zeros(0, dtype=torch.int64)
        self.kinds = zeros(0, dtype=torch.int8)

    @property
    def histories(self) -> Histories:
        return Histories.timed(self.matrix, self.times, self.kinds if self.kinds.shape[0] else None)

    def has_entries(self, users: Tensor) -> Tensor:
        """Return an (n,) mask of the `users` whose history is not empty."""
        return lookup(self.offsets, users + 1) > lookup(self.offsets, users)

    def keep(self, histories: Histories) -> None:
        """Replace the buffer's contents with `histories`."""
        self.store(histories)
        store(self.times, histories.times)
        store(self.kinds, self.kinds[:0] if histories.kinds is None else histories.kinds)
