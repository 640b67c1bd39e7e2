"""Which rows are held out."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Cut, Rows
from recmodels.data.interactions import Interactions
from recmodels.errors import require
from recmodels.settings import Settings, setting

# Fewer validation rows measure nothing; more cost time and add little.
MIN_VALIDATION_ROWS, MAX_VALIDATION_ROWS = 20, 50_000
Kind = Literal["random", "temporal", "user_temporal", "last", "kfold", "none"]


class Split(Settings):
    kind: Kind = setting(
        "random",
        "Test on random rows, the latest of all or of each user, each user's last, each fold, or none.",
    )
    test: float = setting(
        0.2, "Share of rows to test on, for random, temporal and user_temporal.", gt=0, lt=1
    )
    folds: int = setting(5, "Number of folds, for kfold.", ge=2)
    validation: float = setting(0.1, "Share of the other rows to validate on; 0 skips that fit.", ge=0, lt=1)
    seed: int | None = setting(None, "Decides the random rows; null is the run's seed.", ge=0)


def latest_per_pair(rows: Rows, n_items: int) -> tuple[Rows, Tensor]:
    """Each pair's latest row, in file order; and each row's pair, as a place among those."""
    keys = rows.pair_keys(n_items)
    if np.diff(np.sort(keys.numpy())).all():
        return rows, torch.arange(len(rows))
    order = _in_time_order(rows)
    keys, by_pair = keys[order].sort(stable=True)
    order = order[by_pair]
    is_last = torch.ones(len(rows), dtype=torch.bool)
    is_last[:-1] = keys[:-1] != keys[1:]
    latest, by_position = order[is_last].sort()
    pair_of_row = torch.empty_like(order)
    pair_of_row[order] = by_position.argsort()[is_last.cumsum(0) - is_last.long()]
    return rows[latest], pair_of_row


def _in_time_order(rows: Rows) -> Tensor:
    """Equal or missing times keep the order of the file."""
    return torch.arange(len(rows)) if rows.times is None else rows.times.argsort(stable=True)


def _shuffled(n_rows: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).permutation(n_rows))


def _mask(n_rows: int, chosen: Tensor) -> Tensor:
    return torch.zeros(n_rows, dtype=torch.bool).index_fill_(0, chosen, True)


def held_out_masks(data: Interactions, split: Split, seed: int) -> Iterator[Tensor]:
    """One mask of test rows per fold."""
    require(len(data.rows), "The data has no rows.")
    require(
        data.rows.times is not None or split.kind in ("random", "kfold", "none"),
        f"split={split.kind} needs a time column. {data.hint('time') or 'Use split=random.'}",
    )
    return _masks(data.rows, len(data.items), split, seed)


def _masks(rows: Rows, n_items: int, split: Split, seed: int) -> Iterator[Tensor]:
    """Splits by time cut the events as they happened, so that the future cannot decide what is trained on.

    Random splits keep all the rows of a pair together.
    """
    if split.kind == "none":
        yield torch.zeros(len(rows), dtype=torch.bool)
    elif split.kind == "temporal":
        yield _latest(rows, split.test)
    elif split.kind in ("last", "user_temporal"):
        yield _each_users_latest(rows, 0 if split.kind == "last" else split.test)
    else:
        pairs, pair_of_row = latest_per_pair(rows, n_items)
        order = _shuffled(len(pairs), seed)
        if split.kind == "kfold":
            require(
                split.folds <= len(pairs), f"split.folds={split.folds} is more than the {len(pairs)} rows."
            )
        parts = (
            order.tensor_split(split.folds) if split.kind == "kfold" else [order[: _part(pairs, split.test)]]
        )
        for part in parts:
            yield _mask(len(pairs), part)[pair_of_row]


def _part(rows: Rows, share: float) -> int:
    return math.floor(len(rows) * share + 1e-9)


def _latest(rows: Rows, share: float) -> Tensor:
    """Rows with equal times stay together, on the side that leaves the share nearer to the one asked for."""
    assert rows.times is not None
    if not (count := _part(rows, share)):
        return torch.zeros(len(rows), dtype=torch.bool)
    cut = rows.times.kthvalue(len(rows) - count + 1).values
    sides = [
        is_test for is_test in (rows.times >= cut, rows.times > cut) if is_test.any() and not is_test.all()
    ]
    require(sides, "All rows have the same time, so they cannot be split by time. Use split=random.")
    return min(sides, key=lambda is_test: abs(int(is_test.sum()) - count))


def _each_users_latest(rows: Rows, share: float) -> Tensor:
    """At least one row of each user who has several, and never all."""
    order = _in_time_order(rows)
    order = order[rows.users[order].argsort(stable=True)]
    lengths, owners = torch.bincount(rows.users), rows.users[order]
    steps_back = lengths.cumsum(0)[owners] - 1 - torch.arange(len(rows))
    held = (lengths.double() * share + 1e-9).long().clamp(min=1).minimum(lengths - 1)
    return _mask(len(rows), order[steps_back < held[owners]])


def horizons(past: Rows, test: Rows, n_users: int) -> Tensor | None:
    """For each user, the time at which the future begins. None unless the rows were split by time."""
    if past.times is None or test.times is None or not len(test):
        return None
    if test.times.min() >= past.times.max():
        return test.times.min().repeat(n_users)
    known, never = test.users != UNKNOWN, torch.full((n_users,), torch.iinfo(torch.int64).max)
    starts = never.scatter_reduce_(0, test.users[known], test.times[known], "amin")
    return starts if (past.times <= starts[past.users]).all() else None


def cut_like(past: Rows, test: Rows, n_users: int) -> Cut:
    """How the `test` rows seem to have been cut. With none, a model is for use in the future."""
    if not len(test):
        return "random" if past.times is None else "temporal"
    starts = horizons(past, test, n_users)
    if starts is None or past.times is None or past.times.min() == past.times.max():
        return "random"
    if starts.min() >= past.times.max():
        return "temporal"
    known = test.users[test.users != UNKNOWN]
    return "last" if len(known.unique()) == len(known) else "user_temporal"


def validation_mask(rows: Rows, n_items: int, cut: Cut, share: float, seed: int) -> Tensor:
    """About `share` of the rows, or each user's last; or none, if there would be too few."""
    nothing = torch.zeros(len(rows), dtype=torch.bool)
    if not share or (cut == "temporal" and rows.times is not None and rows.times.min() == rows.times.max()):
        return nothing
    if cut in ("random", "temporal"):
        share = min(share, MAX_VALIDATION_ROWS / len(rows))
    is_held = next(_masks(rows, n_items, Split(kind=cut, test=share), seed + 1))
    if cut in ("last", "user_temporal"):  # too many are thinned by user
        n_users = int(rows.users.max()) + 1
        is_held &= (_shuffled(n_users, seed + 1) * is_held.sum() < MAX_VALIDATION_ROWS * n_users)[rows.users]
    return is_held if is_held.sum() >= MIN_VALIDATION_ROWS else nothing
