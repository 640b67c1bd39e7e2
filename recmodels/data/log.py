"""The event log: the one record of the rows that a model knows. Seen items and histories are views of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import torch
from torch import Tensor

from recmodels.data.events import (
    UNDATED,
    canonical,
    canonical_order,
    latest_per_pair,
    lexical_order,
    run_starts,
)
from recmodels.data.histories import Histories
from recmodels.data.indexed import NO_KINDS, Kinds, Rows
from recmodels.ops.sparse import SparseRows


class Status(IntEnum):
    """What the model has made of an event."""

    HELD_OUT = 0  # nothing: it was in the table, but kept for a test
    TAKEN_IN = 1  # an update moved the model by it
    FITTED = 2  # the model was trained on it


@dataclass(frozen=True)
class EventLog:
    """Events in canonical order, on the host. `ratings` has their values: 1 for a click, NaN if unknown."""

    events: Rows  # users and items are int32
    status: Tensor  # int8
    shape: tuple[int, int]
    has_values: bool  # whether the rows came with ratings or counts
    adds_repeats: bool  # whether a pair's values add up, as a click model's do, or the latest stands
    is_ordered: bool = False  # whether the order of the rows was declared real
    kinds: Kinds = NO_KINDS
    whole_until: int | None = None  # of a part of a log, the whole one's `latest_time`

    @classmethod
    def of(cls, events: Rows, status: Tensor, shape: tuple[int, int], kinds: Kinds = NO_KINDS) -> EventLog:
        """From events in canonical order, as they were read."""
        has_values = events.ratings is not None
        values = events.ratings if has_values else torch.ones(len(events))
        compact = replace(events, users=events.users.int(), items=events.items.int(), ratings=values)
        is_ordered = events.steps is not None
        return cls(compact, status.to(torch.int8), shape, has_values, not has_values, is_ordered, kinds)

    def __len__(self) -> int:
        return len(self.events)

    def where(self, kept: Tensor) -> EventLog:
        return self if kept.all() else replace(self, events=self.events[kept], status=self.status[kept])

    def having(self, status: Status) -> EventLog:
        return self.where(self.status == status)

    def learned(self) -> EventLog:
        """All but the held-out events."""
        return self.where(self.status != Status.HELD_OUT)

    def histories(self, keeps_events: bool = False) -> Histories:
        return Histories.of(self.events, self.shape, self.adds_repeats, keeps_events, self.kinds)

    @cached_property
    def latest_time(self) -> int | None:
        """Of the events that the model has learned from."""
        if self.whole_until is not None or self.events.times is None or not len(self):
            return self.whole_until
        return int(self.events.times.masked_fill(self.status == Status.HELD_OUT, UNDATED).max())

    @cached_property
    def matrix(self) -> SparseRows:
        """Users x items, with an entry for each event."""
        events = self.events
        assert events.ratings is not None
        users = torch.arange(self.shape[0] + 1, dtype=torch.int32)
        offsets = torch.searchsorted(events.users, users, out_int32=True)
        return SparseRows(offsets, events.items, events.ratings, self.shape[1])

    def of_users(self, users: Tensor, new_indices: Tensor, shape: tuple[int, int]) -> EventLog:
        """The events of `users` alone, who take the ascending `new_indices` in a log of another shape."""
        offsets = self.matrix.offsets
        lengths = (offsets[users + 1] - offsets[users]).long()
        shifts = offsets[users] - (lengths.cumsum(0) - lengths)
        chosen = torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)
        events = replace(self.events[chosen], users=new_indices.int().repeat_interleave(lengths))
        status = self.status[chosen]
        return replace(self, events=events, status=status, shape=shape, whole_until=self.latest_time)

    def union(self, rows: Rows) -> tuple[EventLog, Rows]:
        """The log with `rows` taken in, and those of them that it did not have.

        A dated row stands at its own time, and an undated one after all others. The log has a row already if
        it has an event with the same user, item, kind, value and time; where either has no time, the others
        decide. So an undated click is always new. Equal rows are matched one to one.
        """
        n_items = self.shape[1]
        rows = canonical(self._with_values(rows), n_items)
        if rows.times is None and not self.adds_repeats:
            rows = self._standing(rows)
        if not len(self):  # as for a stranger's history
            placed = rows
            if rows.times is None and self.latest_time is not None:
                placed = replace(rows, times=torch.full((len(rows),), self.latest_time))
            return replace(self, events=placed, status=_taken_in(rows), whole_until=None), rows
        rows = rows[~self._has(rows)]
        if not len(rows):
            return replace(self, whole_until=None), rows

        is_replaced = self.status == Status.HELD_OUT
        events, placed = _on_one_clock(self.events, rows, self.latest_time)
        if events.times is None and events.steps is None and not self.adds_repeats:
            # Nothing would say that the new rating is the later one, so the old one goes.
            is_replaced |= True if events.kinds is None else self.kinds.is_target(events.kinds)
        if is_replaced.any():
            new_pairs = self.kinds.targets_of(rows).pair_keys(n_items)
            is_replaced &= _is_among(events.pair_keys(n_items), new_pairs)
        events = events[~is_replaced].then(placed)
        status = torch.cat([self.status[~is_replaced], _taken_in(rows)])
        order = canonical_order(events, n_items)
        return replace(self, events=events[order], status=status[order], whole_until=None), rows

    def has_moments(self, rows: Rows) -> Tensor:
        """Whether each dated row's pair has a target event at its time, or one whose time is not known."""
        events = self.kinds.targets_of(self.events)
        assert events.times is not None and rows.times is not None
        keys, wanted = events.pair_keys(self.shape[1]), rows.pair_keys(self.shape[1])
        pair_numbers = torch.cat([keys, wanted]).unique(return_inverse=True)[1]
        times, time_numbers = torch.cat([events.times, rows.times]).unique(return_inverse=True)
        cells = pair_numbers * len(times) + time_numbers
        is_known = torch.isin(cells[len(events) :], cells[: len(events)])
        return is_known | torch.isin(wanted, keys[events.times == UNDATED])

    def _standing(self, events: Rows) -> Rows:
        """Of events in canonical order, each pair's latest rating, and all that are of no target kind."""
        if events.kinds is None:
            return latest_per_pair(events)
        is_target = self.kinds.is_target(events.kinds)
        return canonical(latest_per_pair(events[is_target]).then(events[~is_target]), self.shape[1])

    def _with_values(self, rows: Rows) -> Rows:
        """In a log of clicks, a value says only whether its row is one."""
        if rows.ratings is None:
            values = torch.full((len(rows),), torch.nan if self.has_values else 1.0)
        else:
            values = rows.ratings if self.has_values else (~(rows.ratings <= 0)).float()
        return replace(rows, users=rows.users.int(), items=rows.items.int(), ratings=values)

    def _has(self, rows: Rows) -> Tensor:
        """Whether the model has learned each of `rows`, which are in canonical order, already."""
        is_known = torch.zeros(len(rows), dtype=torch.bool)
        n_items = self.shape[1]
        is_same_pair = _is_among(self.events.pair_keys(n_items), rows.pair_keys(n_items))
        events = self.events[is_same_pair & (self.status != Status.HELD_OUT)]
        if not len(events):
            return is_known
        if rows.times is None:
            # A rating that was overwritten may be given again.
            events = events if self.adds_repeats else self._standing(events)
        elif events.times is not None:
            is_known = _are_matched(rows, events, by_time=True)
            events = events[events.times == UNDATED]
        if self.has_values:
            is_known[~is_known] = _are_matched(rows[~is_known], events, by_time=False)
        return is_known


def _taken_in(rows: Rows) -> Tensor:
    return torch.full((len(rows),), Status.TAKEN_IN, dtype=torch.int8)


def _is_among(keys: Tensor, ascending: Tensor) -> Tensor:
    if not len(ascending):
        return torch.zeros_like(keys, dtype=torch.bool)
    return ascending[torch.searchsorted(ascending, keys).clamp_(max=len(ascending) - 1)] == keys


def _are_matched(rows: Rows, events: Rows, by_time: bool) -> Tensor:
    """Whether each row has an equal event of its own: of n equal rows and m such events, the first m do."""

    def identity(part: Rows) -> list[Tensor]:
        assert part.ratings is not None
        values = part.ratings.nan_to_num(torch.inf)  # NaN would differ from itself
        columns = [part.users, part.items, values, part.kinds, part.times if by_time else None]
        return [column for column in columns if column is not None]

    columns = [torch.cat(both) for both in zip(identity(events), identity(rows), strict=True)]
    order = lexical_order(*columns)  # among equals, the events come first
    is_start = run_starts(*(column[order] for column in columns))
    runs = is_start.cumsum(0) - 1
    n_events = torch.bincount(runs[order < len(events)], minlength=int(is_start.sum()))
    place_in_run = torch.arange(len(order)) - is_start.nonzero()[runs, 0]
    is_matched = torch.empty_like(is_start).scatter_(0, order, place_in_run < 2 * n_events[runs])
    return is_matched[len(events) :]


def _on_one_clock(events: Rows, rows: Rows, latest_time: int | None) -> tuple[Rows, Rows]:
    """A log's `events` and new `rows` with the same columns, such that undated rows come last."""
    has_order = events.times is not None or events.steps is not None
    comes_last = rows.times is None and has_order
    if comes_last or rows.steps is not None or events.steps is not None:
        old_steps = torch.zeros(len(events), dtype=torch.int64) if events.steps is None else events.steps
        new_steps = torch.zeros(len(rows), dtype=torch.int64) if rows.steps is None else rows.steps
        if comes_last or rows.steps is not None:
            new_steps = new_steps + old_steps.max() + 1
        events = replace(events, steps=old_steps)
        rows = replace(rows, steps=new_steps)
    if latest_time is not None and rows.times is None:
        rows = replace(rows, times=torch.full((len(rows),), latest_time))
    if events.times is None and rows.times is not None:
        events = replace(events, times=torch.full((len(events),), UNDATED))
    return events, rows
