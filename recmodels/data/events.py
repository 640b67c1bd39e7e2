"""Sorts events, finds the repeats of a (user, item) pair, and gives events times that reflect their order.

Canonical order is by user, item, time, step, rating (or count) and kind of event, such as view or buy. A step
is a row's position in its file, and exists only if the file was declared to be in chronological order. So
nothing that is computed in canonical order can depend on how a file happened to be sorted.
"""

from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.indexed import SECOND, Rows

UNDATED = -(2**62)  # This is the time of an event that has none, among events that do.


def lexical_order(*columns: Tensor | None) -> Tensor:
    """Return the stable order by the first (n,) column, then by the second, and so on. None is skipped."""
    *others, last = (column for column in columns if column is not None)
    order = last.argsort(stable=True)
    for column in reversed(others):
        order = order[column[order].argsort(stable=True)]
    return order


def sorted_with_order(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the stably sorted keys and their order. Keys that are sorted already cost only one pass."""
    if (keys[1:] >= keys[:-1]).all():
        return keys, torch.arange(len(keys), device=keys.device)
    return keys.sort(stable=True)


def run_starts(*columns: Tensor) -> Tensor:
    """Return an (n,) mask of the first row, and of each that differs from the one before in any column."""
    is_start = torch.zeros_like(columns[0], dtype=torch.bool)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def canonical_order(events: Rows, n_items: int) -> Tensor:
    """Return the (n,) permutation that puts the events in canonical order."""
    keys, order = sorted_with_order(events.pair_keys(n_items))
    # Most pairs occur once, so only the events of the others are sorted by the further columns.
    is_first = run_starts(keys)
    if is_first.all():
        return order
    # An event is alone in its pair if both it and the next event start a pair.
    positions = (~(is_first & is_first.roll(-1))).nonzero()[:, 0]
    repeats = events[order[positions]]
    within_pairs = lexical_order(
        keys[positions], repeats.times, repeats.steps, repeats.ratings, repeats.kinds
    )
    order[positions] = order[positions][within_pairs]
    return order


def canonical(events: Rows, n_items: int) -> Rows:
    """Return the events in canonical order. They are not copied if they are sorted and no pair repeats."""
    keys = events.pair_keys(n_items)
    if (keys[1:] > keys[:-1]).all():
        return events
    del keys
    return events[canonical_order(events, n_items)]


def pair_indices_of(events: Rows) -> Tensor:
    """Return the (n,) index of each event's pair among the distinct pairs, for events in canonical order."""
    return run_starts(events.users, events.items).cumsum(0).sub_(1)


def latest_per_pair(events: Rows) -> Rows:
    """Keep each pair's latest event, of events in canonical order. In a tie, the highest rating wins."""
    is_last = run_starts(events.users, events.items).roll(-1)
    return events if is_last.all() else events[is_last]


def moments(events: Rows) -> Tensor:
    """Return (n,) times in microseconds since 1970, which are equal only for events whose order is unknown.

    Steps move events with equal times a microsecond apart. With no times, each step counts as a second. With
    neither times nor steps, all are 0.
    """
    if events.steps is None:
        return torch.zeros_like(events.users, dtype=torch.int64) if events.times is None else events.times
    if events.times is None:
        return events.steps * SECOND
    order = lexical_order(events.times, events.steps)
    times = events.times[order]
    ranks = run_starts(times, events.steps[order]).cumsum(0)
    # This delays each time as little as is needed to be a microsecond later than that of the previous rank.
    delayed = (times - ranks).cummax(0).values + ranks
    return torch.empty_like(times).scatter_(0, order, delayed)


def has_usable_times(events: Rows) -> bool:
    """Say whether the times order anything. One time on every row, such as an export's date, does not."""
    return events.times is not None and len(events) > 0 and bool(events.times.min() < events.times.max())


def with_usable_times(events: Rows) -> Rows:
    """Keep the times if they order anything, and otherwise apply `with_steps_as_times`."""
    return events if has_usable_times(events) else with_steps_as_times(events)


def with_steps_as_times(events: Rows) -> Rows:
    """Drop the times. If the events have steps, those become the times, at a second for each step."""
    times = None if events.steps is None else events.steps * SECOND
    return replace(events, times=times, steps=None)
