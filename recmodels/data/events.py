"""The order of events, and what the events of one user and item come to.

Canonical order is by user, item, time, step, value and kind. It follows from the events alone, so nothing
that is computed in it can depend on how a file was sorted.
"""

from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.indexed import SECOND, Rows

UNDATED = -(2**62)  # the time of an event that had none, among others that do


def lexical_order(*columns: Tensor | None) -> Tensor:
    """The stable order by the first column, then by the second, and so on. A None is skipped."""
    *others, last = (column for column in columns if column is not None)
    order = last.argsort(stable=True)
    for column in reversed(others):
        order = order[column[order].argsort(stable=True)]
    return order


def sorted_with_order(keys: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort. Many files are sorted already, which takes one pass to see."""
    if (keys[1:] >= keys[:-1]).all():
        return keys, torch.arange(len(keys), device=keys.device)
    return keys.sort(stable=True)


def run_starts(*columns: Tensor) -> Tensor:
    """Whether each row differs in some column from the row before it. The first does."""
    is_start = torch.zeros_like(columns[0], dtype=torch.bool)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def canonical_order(events: Rows, n_items: int) -> Tensor:
    keys, order = sorted_with_order(events.pair_keys(n_items))
    # Most pairs occur once, so only the others are sorted again.
    is_first = run_starts(keys)
    if is_first.all():
        return order
    repeated = (~(is_first & is_first.roll(-1))).nonzero()[:, 0]
    some = events[order[repeated]]
    within_pairs = lexical_order(keys[repeated], some.times, some.steps, some.ratings, some.kinds)
    order[repeated] = order[repeated][within_pairs]
    return order


def canonical(events: Rows, n_items: int) -> Rows:
    """The same tensors, if the events are in canonical order already and no pair repeats."""
    keys = events.pair_keys(n_items)
    if (keys[1:] > keys[:-1]).all():
        return events
    del keys
    return events[canonical_order(events, n_items)]


def pair_numbers(events: Rows) -> Tensor:
    """For events in canonical order, the number of each one's pair, from 0."""
    return run_starts(events.users, events.items).cumsum(0).sub_(1)


def latest_per_pair(events: Rows) -> Rows:
    """Of events in canonical order, each pair's last: the latest, and of those the highest value."""
    is_last = run_starts(events.users, events.items).roll(-1)
    return events if is_last.all() else events[is_last]


def moments(events: Rows) -> Tensor:
    """Each event's time, in microseconds since 1970, such that only events that happened together share one.

    Steps put events of equal times a microsecond apart, or with no times a second. With neither, all are 0.
    """
    if events.steps is None:
        return torch.zeros_like(events.users, dtype=torch.int64) if events.times is None else events.times
    if events.times is None:
        return events.steps * SECOND
    order = lexical_order(events.times, events.steps)
    times = events.times[order]
    ranks = run_starts(times, events.steps[order]).cumsum(0)
    return torch.empty_like(times).scatter_(0, order, (times - ranks).cummax(0).values + ranks)


def has_usable_times(events: Rows) -> bool:
    """One time on every row, such as the date of an export, orders nothing."""
    return events.times is not None and len(events) > 0 and bool(events.times.min() < events.times.max())


def with_usable_times(events: Rows) -> Rows:
    """Without times that order nothing. A real order then stands for time, at a second a step."""
    return events if has_usable_times(events) else without_clock(events)


def without_clock(events: Rows) -> Rows:
    return replace(events, times=None if events.steps is None else events.steps * SECOND, steps=None)
