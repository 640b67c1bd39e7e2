"""The event log, which is a model's one record of the interactions that it knows.

Seen items and histories are computed from it, and an update, which adds interactions after training, is a
union with it.

A pair is a user and an item. Events have kinds, such as view and buy, and a target is an event of a kind that
the model predicts. A step is an event's position in its file, which breaks ties in time.
"""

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
    """How the model has used an event. It has learned from any event that is not held out."""

    HELD_OUT = 0  # The event was in the data, but was kept for a test.
    TAKEN_IN = 1  # The event came in an update.
    FITTED = 2  # The model was trained on the event.


@dataclass(frozen=True)
class EventLog:
    """All the events that a model knows. They are always on the CPU.

    Attributes:
        events: The events in canonical order: by user, item, time, step, value and kind. Users and items are
            int32. `ratings` holds the values, which are 1 for a plain click, and NaN if they are unknown.
        status: (n_events,) int8, the `Status` of each event.
        shape: The numbers of users and of items.
        has_values: Whether the rows came with ratings or counts.
        adds_repeats: Whether a pair's values add up, as for a click model. Otherwise the latest one counts.
        is_ordered: Whether the rows were declared to be in chronological order, which gives them steps.
        kinds: The vocabulary of `events.kinds`.
        parent_latest_time: If this log is an excerpt that `of_users` made, the whole log's `latest_time`.
    """

    events: Rows
    status: Tensor
    shape: tuple[int, int]
    has_values: bool
    adds_repeats: bool
    is_ordered: bool = False
    kinds: Kinds = NO_KINDS
    parent_latest_time: int | None = None

    @classmethod
    def of(cls, events: Rows, status: Tensor, shape: tuple[int, int], kinds: Kinds = NO_KINDS) -> EventLog:
        """Build a log from events in canonical order, whose ratings are as they were read."""
        has_values = events.ratings is not None
        values = events.ratings if has_values else torch.ones(len(events))
        return cls(
            replace(events, users=events.users.int(), items=events.items.int(), ratings=values),
            status.to(torch.int8),
            shape,
            has_values=has_values,
            adds_repeats=not has_values,
            is_ordered=events.steps is not None,
            kinds=kinds,
        )

    def __len__(self) -> int:
        return len(self.events)

    def where(self, kept: Tensor) -> EventLog:
        """Keep the events in the (n_events,) mask `kept`."""
        if kept.all():
            return self
        return replace(self, events=self.events[kept], status=self.status[kept])

    def having(self, status: Status) -> EventLog:
        """Keep the events that have this status."""
        return self.where(self.status == status)

    def learned(self) -> EventLog:
        """Keep all but the held-out events."""
        return self.where(self.status != Status.HELD_OUT)

    def histories(self, keeps_events: bool = False) -> Histories:
        """Merge the target events into one entry for each pair. `keeps_events` also keeps them unmerged."""
        return Histories.of(self.events, self.shape, self.adds_repeats, keeps_events, self.kinds)

    @cached_property
    def latest_time(self) -> int | None:
        """The time of the latest event that the model has learned from, or None if there are no times."""
        if self.parent_latest_time is not None:
            return self.parent_latest_time
        if self.events.times is None or not len(self):
            return None
        return int(self.events.times.masked_fill(self.status == Status.HELD_OUT, UNDATED).max())

    @cached_property
    def matrix(self) -> SparseRows:
        """An (n_users, n_items) matrix of the values, with an entry for each event."""
        events = self.events
        assert events.ratings is not None
        n_users, n_items = self.shape
        users = torch.arange(n_users + 1, dtype=torch.int32)
        offsets = torch.searchsorted(events.users, users, out_int32=True)
        return SparseRows(offsets, events.items, events.ratings, n_items)

    def of_users(self, users: Tensor, new_indices: Tensor, shape: tuple[int, int]) -> EventLog:
        """Return an excerpt of this `shape`, in which the (n,) `users` have the ascending `new_indices`."""
        offsets = self.matrix.offsets
        lengths = (offsets[users + 1] - offsets[users]).long()
        # A user's shift leads from their events' positions in the excerpt to those in this log.
        shifts = offsets[users] - (lengths.cumsum(0) - lengths)
        positions = torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)
        events = replace(self.events[positions], users=new_indices.int().repeat_interleave(lengths))
        status = self.status[positions]
        return replace(self, events=events, status=status, shape=shape, parent_latest_time=self.latest_time)

    def union(self, rows: Rows) -> tuple[EventLog, Rows]:
        """Add the rows that the log does not have yet.

        The log has a row already if it has learned an event with the same user, item, kind, value and time.
        If either has no time, the other columns decide, but an undated click with no value is always new.
        Equal rows are matched one to one.

        A dated row goes at its own time, and an undated one after all others. A new row of a target kind
        replaces its pair's held-out events.

        Returns:
            The new log, and the rows that were added to it.
        """
        n_items = self.shape[1]
        rows = canonical(self._in_log_format(rows), n_items)
        if rows.times is None and not self.adds_repeats:
            rows = self._without_overwritten(rows)
        if not len(self):  # This is a shortcut for the history of an unknown user.
            added = rows
            if rows.times is None and self.latest_time is not None:
                added = replace(rows, times=torch.full((len(rows),), self.latest_time))
            return replace(self, events=added, status=_update_status(rows), parent_latest_time=None), rows
        rows = rows[~self._has_learned(rows)]
        if not len(rows):
            return replace(self, parent_latest_time=None), rows

        is_replaced = self.status == Status.HELD_OUT
        events, added = _on_one_timeline(self.events, rows, self.latest_time)
        if events.times is None and events.steps is None and not self.adds_repeats:
            # Nothing would record that a new rating is the later one, so the old one must go.
            is_replaced |= True if events.kinds is None else self.kinds.is_target(events.kinds)
        if is_replaced.any():
            new_pairs = self.kinds.targets_of(rows).pair_keys(n_items)
            is_replaced &= _is_among(events.pair_keys(n_items), new_pairs)
        events = events[~is_replaced].then(added)
        status = torch.cat([self.status[~is_replaced], _update_status(rows)])
        order = canonical_order(events, n_items)
        return replace(self, events=events[order], status=status[order], parent_latest_time=None), rows

    def has_event_at_time(self, rows: Rows) -> Tensor:
        """Return whether each dated row's pair has a target event at that time, or an undated one."""
        events = self.kinds.targets_of(self.events)
        assert events.times is not None and rows.times is not None
        event_pairs = events.pair_keys(self.shape[1])
        row_pairs = rows.pair_keys(self.shape[1])
        # Pairs and times are replaced with their ranks, so that the two fit in one int64 key.
        pair_ranks = torch.cat([event_pairs, row_pairs]).unique(return_inverse=True)[1]
        distinct_times, time_ranks = torch.cat([events.times, rows.times]).unique(return_inverse=True)
        keys = pair_ranks * len(distinct_times) + time_ranks
        has_same_time = torch.isin(keys[len(events) :], keys[: len(events)])
        return has_same_time | torch.isin(row_pairs, event_pairs[events.times == UNDATED])

    def _without_overwritten(self, events: Rows) -> Rows:
        """Of events in canonical order, keep each pair's latest rating, and all that are not targets."""
        if events.kinds is None:
            return latest_per_pair(events)
        is_target = self.kinds.is_target(events.kinds)
        kept = latest_per_pair(events[is_target]).then(events[~is_target])
        return canonical(kept, self.shape[1])

    def _in_log_format(self, rows: Rows) -> Rows:
        """Give the rows int32 indices and values. In a log of plain clicks, a value is either 1 or 0."""
        if rows.ratings is None:
            values = torch.full((len(rows),), torch.nan if self.has_values else 1.0)
        elif self.has_values:
            values = rows.ratings
        else:
            values = (~(rows.ratings <= 0)).float()  # Unlike `> 0`, this counts NaN as a click.
        return replace(rows, users=rows.users.int(), items=rows.items.int(), ratings=values)

    def _has_learned(self, rows: Rows) -> Tensor:
        """Return a mask of the `rows`, which are in canonical order, that the model has learned already."""
        is_learned = torch.zeros(len(rows), dtype=torch.bool)
        n_items = self.shape[1]
        is_same_pair = _is_among(self.events.pair_keys(n_items), rows.pair_keys(n_items))
        events = self.events[is_same_pair & (self.status != Status.HELD_OUT)]
        if not len(events):
            return is_learned
        if rows.times is None:
            if not self.adds_repeats:  # A rating that was overwritten is new if it is given again.
                events = self._without_overwritten(events)
        elif events.times is not None:
            is_learned = _are_matched(rows, events, by_time=True)
            events = events[events.times == UNDATED]
        if self.has_values:
            is_learned[~is_learned] = _are_matched(rows[~is_learned], events, by_time=False)
        return is_learned


def _update_status(rows: Rows) -> Tensor:
    return torch.full((len(rows),), Status.TAKEN_IN, dtype=torch.int8)


def _is_among(keys: Tensor, ascending: Tensor) -> Tensor:
    """Do what `torch.isin` does, by binary search in the `ascending` values."""
    if not len(ascending):
        return torch.zeros_like(keys, dtype=torch.bool)
    return ascending[torch.searchsorted(ascending, keys).clamp_(max=len(ascending) - 1)] == keys


def _are_matched(rows: Rows, events: Rows, by_time: bool) -> Tensor:
    """Return a mask of the rows that have an equal event. If m events equal some rows, the first m do."""

    def compared_columns(part: Rows) -> list[Tensor]:
        assert part.ratings is not None
        values = part.ratings.nan_to_num(torch.inf)  # NaN would differ from itself.
        columns = [part.users, part.items, values, part.kinds, part.times if by_time else None]
        return [column for column in columns if column is not None]

    columns = [torch.cat(both) for both in zip(compared_columns(events), compared_columns(rows), strict=True)]
    # Sorting gives runs of equal elements, each with its m events first. Its next m elements are matched.
    order = lexical_order(*columns)
    is_start = run_starts(*(column[order] for column in columns))
    runs = is_start.cumsum(0) - 1
    events_per_run = torch.bincount(runs[order < len(events)], minlength=int(is_start.sum()))
    positions_in_run = torch.arange(len(order)) - is_start.nonzero()[runs, 0]
    is_matched = torch.empty_like(is_start).scatter_(0, order, positions_in_run < 2 * events_per_run[runs])
    return is_matched[len(events) :]


def _on_one_timeline(events: Rows, rows: Rows, latest_time: int | None) -> tuple[Rows, Rows]:
    """Give a log's `events` and the new `rows` the same columns of times and steps.

    Undated rows get the log's `latest_time`, and steps after all of its own. Undated events come first.
    """
    has_order = events.times is not None or events.steps is not None
    rows_come_last = rows.times is None and has_order
    if rows_come_last or rows.steps is not None or events.steps is not None:
        old_steps = torch.zeros(len(events), dtype=torch.int64) if events.steps is None else events.steps
        new_steps = torch.zeros(len(rows), dtype=torch.int64) if rows.steps is None else rows.steps
        if rows_come_last or rows.steps is not None:
            new_steps = new_steps + old_steps.max() + 1
        events = replace(events, steps=old_steps)
        rows = replace(rows, steps=new_steps)
    if latest_time is not None and rows.times is None:
        rows = replace(rows, times=torch.full((len(rows),), latest_time))
    if events.times is None and rows.times is not None:
        events = replace(events, times=torch.full((len(events),), UNDATED))
    return events, rows
