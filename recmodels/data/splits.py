"""Which rows are held out. Every function here takes rows in canonical order."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from recmodels.data.events import UNDATED, moments, pair_numbers, run_starts, sorted_with_order
from recmodels.data.holdout import count_of, latest_of_all, latest_of_each_user
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Cut, Rows
from recmodels.data.interactions import Interactions
from recmodels.errors import require
from recmodels.settings import Settings, setting

# Fewer validation rows measure nothing; more cost time and add little.
MIN_VALIDATION_ROWS, MAX_VALIDATION_ROWS = 20, 50_000
# split=auto cuts by time only if that tests this many known users, or a tenth of all users.
_ENOUGH_USERS = 20
_MOST_HELD_OUT = 0.6  # of the rows; a cut between two dates may take far more than it was asked for
SplitKind = Literal["auto", "random", "temporal", "user_temporal", "last", "kfold", "none"]


class Split(Settings):
    kind: SplitKind = setting(
        "auto",
        "Test on random rows, the latest of all or of each user, each user's last basket, each fold, "
        "or none. auto goes by time if the rows have times.",
    )
    test: float = setting(
        0.2, "Share of rows to test on, for auto, random, temporal and user_temporal.", gt=0, lt=1
    )
    folds: int = setting(5, "Number of folds, for kfold.", ge=2)
    validation: float = setting(0.1, "Share of the other rows to validate on; 0 skips that fit.", ge=0, lt=1)
    seed: int | None = setting(None, "Decides the random rows; null is the run's seed.", ge=0)


def natural_cut(rows: Rows, fraction: float = 0.2) -> Cut:
    """How to hold out rows that stand for the future: the latest of all, or else of each user, or at random.

    A cut by time is of no use if it leaves few users and items on both sides, as when each user is one
    session, or when the times only tell how an export was sorted.
    """
    if rows.times is None:
        return "random"
    enough = min(_ENOUGH_USERS, int(run_starts(rows.users).sum()) / 10)
    by_time: tuple[Cut, ...] = ("temporal", "user_temporal")
    for cut in by_time:
        is_held = _latest(rows, cut, fraction)
        is_testable = is_held.clone()
        for owners in rows.users, rows.items:
            is_testable &= (torch.bincount(owners[~is_held], minlength=int(owners.max()) + 1) > 0)[owners]
        n_tested = int(run_starts(rows.users[is_testable]).sum())
        if n_tested >= enough and is_held.sum() <= max(_MOST_HELD_OUT, fraction) * len(rows):
            return cut
    return "random"


def resolved(split: Split, rows: Rows) -> Split:
    """With a definite kind in place of `auto`."""
    return split.model_copy(update={"kind": natural_cut(rows, split.test)}) if split.kind == "auto" else split


def held_out_masks(data: Interactions, split: Split, seed: int, repeats: bool = False) -> Iterator[Tensor]:
    """One mask of test rows per fold. A random one cuts between pairs, unless it tests `repeats`."""
    rows = data.rows
    require(len(rows), "The data has no rows.")
    split = resolved(split, rows)
    if split.kind == "none":
        return iter([torch.zeros(len(rows), dtype=torch.bool)])
    if split.kind in ("random", "kfold"):
        # By their ids, so that the same pairs are drawn however a table numbers them.
        by_id = rows.renumbered(data.users.ranks(), data.items.ranks())
        keys, order = sorted_with_order(by_id.pair_keys(len(data.items)))
        numbers = torch.arange(len(rows)) if repeats else run_starts(keys).cumsum(0).sub_(1)
        return _random_masks(torch.empty_like(order).scatter_(0, order, numbers), split, seed)
    or_ordered = "If the order of the rows is real, set data.ordered=true."
    require(
        rows.times is not None,
        f"split={split.kind} needs a time column, with more than one time in it. "
        f"{data.hint('time') or 'Use split=random.'} {or_ordered}",
    )
    is_held = _latest(rows, split.kind, split.test)
    require(
        is_held.any() or split.kind == "temporal",
        f"No user has rows at two times, so split={split.kind} has nothing to test on. "
        f"Use split=random. {or_ordered}",
    )
    return iter([is_held])


def _latest(rows: Rows, kind: str, fraction: float) -> Tensor:
    """Splits by time cut the events as they happened, so that the future cannot decide what is trained on."""
    if kind == "temporal":
        return latest_of_all(moments(rows), fraction)
    return latest_of_each_user(rows.users, moments(rows), 0 if kind == "last" else fraction)


def _random_masks(pairs: Tensor, split: Split, seed: int) -> Iterator[Tensor]:
    """From the number of each row's pair. All the rows of a pair stay together."""
    n_pairs = int(pairs.max()) + 1
    order = _shuffled(n_pairs, seed)
    parts = [order[: count_of(n_pairs, split.test)]]
    if split.kind == "kfold":
        require(split.folds <= n_pairs, f"split.folds={split.folds} is more than the {n_pairs} rows.")
        parts = list(order.tensor_split(split.folds))
    for part in parts:
        yield torch.zeros(n_pairs, dtype=torch.bool).index_fill_(0, part, True).index_select(0, pairs)


def _shuffled(n_rows: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).permutation(n_rows))


def horizons(past: Rows, test: Rows, n_users: int) -> Tensor | None:
    """For each user, the time at which the future begins. None unless the rows were split by time."""
    if past.times is None or test.times is None or not len(test):
        return None
    if test.times.min() >= past.times.max():
        return test.times.min().repeat(n_users)
    known = test.users != UNKNOWN
    starts = _earliest(test.times[known], test.users[known], n_users)
    return starts if (past.times <= starts[past.users]).all() else None


def cut_like(past: Rows, test: Rows, n_users: int) -> Cut:
    """How the `test` rows, in any order, seem to have been cut."""
    starts = horizons(past, test, n_users)
    if starts is None or past.times is None or test.times is None:
        return "random"
    if starts.min() >= past.times.max():
        return "temporal"
    known = test.users != UNKNOWN
    return "last" if (test.times[known] == starts[test.users[known]]).all() else "user_temporal"


def validation_mask(rows: Rows, cut: Cut, fraction: float, seed: int, repeats: bool = False) -> Tensor:
    """About `fraction` of the rows, or each user's last basket; or none, if there would be too few."""
    nothing = torch.zeros(len(rows), dtype=torch.bool)
    if not fraction:
        return nothing
    if cut in ("random", "temporal"):
        fraction = min(fraction, MAX_VALIDATION_ROWS / len(rows))
    if cut == "random":
        numbers = torch.arange(len(rows)) if repeats else pair_numbers(rows)
        is_held = next(_random_masks(numbers, Split(kind=cut, test=fraction), seed + 1))
    else:
        is_held = _latest(rows, cut, fraction)
    if cut in ("last", "user_temporal"):  # too many are thinned by user
        n_users = int(rows.users.max()) + 1
        is_held &= (_shuffled(n_users, seed + 1) * is_held.sum() < MAX_VALIDATION_ROWS * n_users)[rows.users]
    return is_held if is_held.sum() >= MIN_VALIDATION_ROWS else nothing


def is_before(events: Rows, hidden: Rows, starts: Tensor | None, n_items: int) -> Tensor:
    """Which `events` of no target kind may be trained on, beside `hidden` target rows of the same numbering.

    Under a cut by time, which has the `horizons` `starts`, they are those of the past. Otherwise they are all
    but those that may have followed a hidden row of their pair. With no order at all, every one may be.
    """
    if events.times is None or not len(hidden):
        return torch.ones(len(events), dtype=torch.bool)
    hidden = hidden[(hidden.users != UNKNOWN) & (hidden.items != UNKNOWN)]
    pairs, numbers = torch.cat([hidden.pair_keys(n_items), events.pair_keys(n_items)]).unique(
        return_inverse=True
    )
    of_hidden, of_events = numbers.split([len(hidden), len(events)])
    is_undated = events.times == UNDATED
    is_clear = ~torch.isin(of_events, of_hidden)
    if hidden.times is None:
        return is_clear | ~is_undated
    owners, owners_of_hidden, count = of_events, of_hidden, len(pairs)
    limits = _earliest(hidden.times, of_hidden, count)
    if starts is not None:
        owners, owners_of_hidden, count, limits = events.users, hidden.users, len(starts), starts
    is_past = events.times < limits[owners]
    if events.steps is not None and hidden.steps is not None:
        is_sooner = events.steps < _earliest(hidden.steps, owners_of_hidden, count)[owners]
        is_past |= (events.times == limits[owners]) & is_sooner & (events.steps >= 0)
    return is_clear.where(is_undated, is_past)


def _earliest(moments: Tensor, owners: Tensor, n_owners: int) -> Tensor:
    never = torch.full((n_owners,), torch.iinfo(torch.int64).max)
    return never.scatter_reduce_(0, owners, moments, "amin")
