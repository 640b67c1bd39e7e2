"""Decides which rows are held out for testing and for validation.

Unless a function says otherwise, its rows must be in canonical order: by user, then item, then time.

A `Cut` is a way to hold rows out: "random", "temporal" (the latest rows of all), "user_temporal" (each user's
latest) or "last" (each user's last basket, which is their rows at their last time). A pair is a user and an
item. If the file's order was declared real, a row's `steps` is its position there, and its moment is its time
with ties broken by that position. A repeat is a further row of the same pair, and `repeats` says whether a
row is tested on even if its user already has its item.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from recmodels.data.events import UNDATED, moments, pair_indices_of, run_starts, sorted_with_order
from recmodels.data.holdout import count_in_fraction, latest_of_all, latest_of_each_user
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Cut, Rows
from recmodels.data.interactions import Interactions
from recmodels.errors import require
from recmodels.settings import Settings, setting

# These four were chosen empirically. Fewer validation rows measure nothing, and more only cost time.
_MIN_VALIDATION_ROWS = 20
_MAX_VALIDATION_ROWS = 50_000
# split=auto cuts by time only if that leaves this many users to test on, or a tenth of all users.
_MIN_TESTED_USERS = 20
# The cut must also hold out no more than this. With few distinct dates, it may take far more than was asked.
_MAX_HELD_OUT_FRACTION = 0.6

SplitKind = Literal["auto", "random", "temporal", "user_temporal", "last", "kfold", "none"]


class Split(Settings):
    """How a table is divided into training, validation and test rows."""

    kind: SplitKind = setting(
        "auto",
        "Test on random rows, the latest of all or of each user, each user's last basket, each fold, "
        "or none. auto goes by time if the rows have times.",
    )
    test: float = setting(
        0.2, "Fraction of rows to test on, for auto, random, temporal and user_temporal.", gt=0, lt=1
    )
    folds: int = setting(5, "Number of folds, for kfold.", ge=2)
    validation: float = setting(
        0.1, "Fraction of the other rows to validate on, in a fit of its own; 0 skips it.", ge=0, lt=1
    )
    seed: int | None = setting(None, "Decides the random rows; null is the run's seed.", ge=0)


def automatic_cut(rows: Rows, fraction: float = 0.2) -> Cut:
    """Choose the first cut that is usable: the latest rows of all, the latest of each user, or random rows.

    A cut by time is not usable if few users and items are on both sides of it. That happens when each user is
    a single session, or when the times only reflect how an export was sorted.
    """
    if rows.times is None:
        return "random"
    n_users = int(run_starts(rows.users).sum())
    min_tested_users = min(_MIN_TESTED_USERS, n_users / 10)
    max_held_out = max(_MAX_HELD_OUT_FRACTION, fraction) * len(rows)
    by_time: tuple[Cut, ...] = ("temporal", "user_temporal")
    for cut in by_time:
        is_held = _latest_mask(rows, cut, fraction)
        is_testable = is_held.clone()
        for indices in rows.users, rows.items:
            is_trained = torch.bincount(indices[~is_held], minlength=int(indices.max()) + 1) > 0
            is_testable &= is_trained[indices]
        n_tested_users = int(run_starts(rows.users[is_testable]).sum())
        if n_tested_users >= min_tested_users and is_held.sum() <= max_held_out:
            return cut
    return "random"


def resolved_split(split: Split, rows: Rows) -> Split:
    """Replace the kind `auto` with the one that suits the rows."""
    if split.kind != "auto":
        return split
    return split.model_copy(update={"kind": automatic_cut(rows, split.test)})


def held_out_masks(data: Interactions, split: Split, seed: int, repeats: bool = False) -> Iterator[Tensor]:
    """Return an (n_rows,) mask of the test rows for each fold.

    A random split keeps the rows of each pair together, unless it is to test `repeats`.
    """
    rows = data.rows
    require(len(rows), "The data has no rows.")
    split = resolved_split(split, rows)
    if split.kind == "none":
        return iter([torch.zeros(len(rows), dtype=torch.bool)])
    if split.kind in ("random", "kfold"):
        # Pairs are numbered in the order of their ids, so that the draw does not depend on their indices.
        by_id = rows.renumbered(data.users.ranks(), data.items.ranks())
        keys, order = sorted_with_order(by_id.pair_keys(len(data.items)))
        groups = torch.arange(len(rows)) if repeats else run_starts(keys).cumsum(0).sub_(1)
        return _random_masks(torch.empty_like(order).scatter_(0, order, groups), split, seed)
    order_hint = "If the order of the rows is real, set data.ordered=true."
    time_hint = data.hint("time") or "Use split=random."  # A hint names unused columns that may be times.
    require(
        rows.times is not None,
        f"split={split.kind} needs a time column, with more than one time in it. {time_hint} {order_hint}",
    )
    is_held = _latest_mask(rows, split.kind, split.test)
    require(
        is_held.any() or split.kind == "temporal",
        f"No user has rows at two times, so split={split.kind} has nothing to test on. "
        f"Use split=random. {order_hint}",
    )
    return iter([is_held])


def _latest_mask(rows: Rows, kind: str, fraction: float) -> Tensor:
    """Cut by time. Repeats are not merged first, because a later event must not change what is trained on."""
    if kind == "temporal":
        return latest_of_all(moments(rows), fraction)
    # Even a fraction of 0 holds out the last basket of each user who has several.
    return latest_of_each_user(rows.users, moments(rows), 0 if kind == "last" else fraction)


def _random_masks(groups: Tensor, split: Split, seed: int) -> Iterator[Tensor]:
    """Yield a random mask for each fold. Rows with the same index in the (n_rows,) `groups` stay together."""
    n_groups = int(groups.max()) + 1
    order = _permutation(n_groups, seed)
    if split.kind == "kfold":
        require(split.folds <= n_groups, f"split.folds={split.folds} is more than the {n_groups} rows.")
        parts = list(order.tensor_split(split.folds))
    else:
        parts = [order[: count_in_fraction(n_groups, split.test)]]
    for part in parts:
        yield torch.zeros(n_groups, dtype=torch.bool).index_fill_(0, part, True).index_select(0, groups)


def _permutation(count: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).permutation(count))


def horizons(past: Rows, test: Rows, n_users: int) -> Tensor | None:
    """Return each user's horizon, which is the (n_users,) time at which their test period begins.

    If all `test` rows follow all `past` rows, everybody has the same horizon. If that only holds for each
    user, it is the time of their first test row. Otherwise the split was not by time, and the result is None.
    """
    if past.times is None or test.times is None or not len(test):
        return None
    if test.times.min() >= past.times.max():
        return test.times.min().repeat(n_users)
    is_known = test.users != UNKNOWN
    starts = _min_by_group(test.times[is_known], test.users[is_known], n_users)
    return starts if (past.times <= starts[past.users]).all() else None


def inferred_cut(past: Rows, test: Rows, n_users: int) -> Cut:
    """Infer from the times how the `test` rows, which may be in any order, were cut from the `past` ones."""
    starts = horizons(past, test, n_users)
    if starts is None or past.times is None or test.times is None:
        return "random"
    if starts.min() >= past.times.max():
        return "temporal"
    is_known = test.users != UNKNOWN
    is_first_basket = test.times[is_known] == starts[test.users[is_known]]
    return "last" if is_first_basket.all() else "user_temporal"


def validation_mask(rows: Rows, cut: Cut, fraction: float, seed: int, repeats: bool = False) -> Tensor:
    """Return an (n_rows,) mask of about `fraction` of the rows or, for the cut `last`, of the last baskets.

    A large selection is reduced to about the maximum. One that is too small to measure anything is emptied.
    """
    nothing = torch.zeros(len(rows), dtype=torch.bool)
    if not fraction:
        return nothing
    seed += 1  # The draw must differ from that of the test rows.
    if cut in ("random", "temporal"):
        fraction = min(fraction, _MAX_VALIDATION_ROWS / len(rows))
    if cut == "random":
        groups = torch.arange(len(rows)) if repeats else pair_indices_of(rows)
        is_held = next(_random_masks(groups, Split(kind=cut, test=fraction), seed))
    else:
        is_held = _latest_mask(rows, cut, fraction)
    if cut in ("last", "user_temporal"):  # These cuts are reduced by keeping only some random users.
        n_users = int(rows.users.max()) + 1
        is_kept_user = _permutation(n_users, seed) * is_held.sum() < _MAX_VALIDATION_ROWS * n_users
        is_held &= is_kept_user[rows.users]
    return is_held if is_held.sum() >= _MIN_VALIDATION_ROWS else nothing


def leak_free_mask(events: Rows, hidden: Rows, starts: Tensor | None, n_items: int) -> Tensor:
    """Find the events, such as views, that can be trained on without leaking a held-out target.

    A target is an event of a kind that is predicted, such as a purchase.

    Under a split by time, an event must be earlier than its user's horizon. Under any other split, it must be
    earlier than the hidden rows of its own pair. An undated event among dated ones must not be on a hidden
    pair. If the events have no order at all, every one is allowed.

    Args:
        events: The events of kinds that are not targets.
        hidden: The held-out target rows, with the same indices for users and items.
        starts: The (n_users,) `horizons` of a split by time, or None.
        n_items: The number of items.

    Returns:
        An (n_events,) mask of the allowed events.
    """
    if events.times is None or not len(hidden):
        return torch.ones(len(events), dtype=torch.bool)
    hidden = hidden[(hidden.users != UNKNOWN) & (hidden.items != UNKNOWN)]
    pairs, pair_indices = torch.cat([hidden.pair_keys(n_items), events.pair_keys(n_items)]).unique(
        return_inverse=True
    )
    hidden_pairs, event_pairs = pair_indices.split([len(hidden), len(events)])
    is_undated = events.times == UNDATED
    is_other_pair = ~torch.isin(event_pairs, hidden_pairs)
    if hidden.times is None:
        return is_other_pair | ~is_undated

    # Each event is compared with the first hidden row of its group, which is its pair or its user.
    if starts is None:
        event_groups = event_pairs
        hidden_groups = hidden_pairs
        limits = _min_by_group(hidden.times, hidden_pairs, len(pairs))
    else:
        event_groups = events.users
        hidden_groups = hidden.users
        limits = starts
    is_earlier = events.times < limits[event_groups]
    if events.steps is not None and hidden.steps is not None:
        # Steps break ties in time. An event from a separate browsing file has the step -1, and breaks none.
        has_lower_step = events.steps < _min_by_group(hidden.steps, hidden_groups, len(limits))[event_groups]
        is_earlier |= (events.times == limits[event_groups]) & has_lower_step & (events.steps >= 0)
    return torch.where(is_undated, is_other_pair, is_earlier)


def _min_by_group(values: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """Return the (n_groups,) minima of int64 values. An empty group gets the largest int64."""
    minima = torch.full((n_groups,), torch.iinfo(torch.int64).max)
    return minima.scatter_reduce_(0, groups, values, "amin")
