"""Which rows are held out."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Cut, Rows
from recmodels.errors import require
from recmodels.settings import Settings, setting

# Fewer validation rows measure nothing; more cost training rows and add nothing.
MIN_VALIDATION_ROWS, MAX_VALIDATION_ROWS = 100, 100_000


class Split(Settings):
    kind: Literal["random", "temporal", "last", "kfold", "none"] = setting(
        "random", "Test on random rows, the latest rows, each user's last row, each fold in turn, or nothing."
    )
    test: float = setting(0.2, "Share of rows to test on, for random and temporal.", gt=0, lt=1)
    folds: int = setting(5, "Number of folds, for kfold.", ge=2)
    validation: float = setting(
        0.01, "Share of the other rows kept for validation curves and early stopping.", ge=0, lt=1
    )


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


def _last_of_each(owners: Tensor, order: Tensor) -> Tensor:
    """For each distinct owner, its row that comes last in `order`."""
    places = torch.full((int(owners.max()) + 1,), -1)
    places.scatter_reduce_(0, owners[order], torch.arange(len(order)), "amax")
    return order[places[places >= 0]]


def held_out_masks(rows: Rows, n_items: int, split: Split, seed: int) -> Iterator[Tensor]:
    """One mask of test rows per fold.

    Splits by time cut the events as they happened, so that the future cannot decide what is trained on.
    Random splits keep all the rows of a pair together.
    """
    if split.kind == "none":
        yield torch.zeros(len(rows), dtype=torch.bool)
    elif split.kind in ("temporal", "last"):
        yield _latest(rows, split.test) if split.kind == "temporal" else _each_users_last(rows)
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


def _each_users_last(rows: Rows) -> Tensor:
    last = _last_of_each(rows.users, _in_time_order(rows))
    return _mask(len(rows), last[torch.bincount(rows.users)[rows.users[last]] > 1])


def horizons(past: Rows, test: Rows, n_users: int) -> Tensor | None:
    """For each user, the time at which the future begins. None unless the rows were split by time."""
    if past.times is None or test.times is None or not len(test):
        return None
    if test.times.min() >= past.times.max():
        return test.times.min().repeat(n_users)
    known, never = test.users != UNKNOWN, torch.full((n_users,), torch.iinfo(torch.int64).max)
    starts = never.scatter_reduce_(0, test.users[known], test.times[known], "amin")
    return starts if (past.times <= starts[past.users]).all() else None


def cut_like(past: Rows, test: Rows, n_users: int, split: Split | None = None) -> Cut:
    """How the `test` rows were cut, by `split` if by any. With none, a model is for use in the future."""
    if split and split.kind != "none":
        return "random" if split.kind == "kfold" else split.kind
    if not len(test):
        return "random" if past.times is None else "temporal"
    if (starts := horizons(past, test, n_users)) is None or past.times is None:
        return "random"
    if past.times.min() == past.times.max():  # one time for all rows says nothing
        return "random"
    return "temporal" if starts.min() >= past.times.max() else "last"


def validation_mask(rows: Rows, share: float, seed: int) -> Tensor:
    """A random `share` of the rows, never taking the only row left to a user or an item."""
    count = min(int(len(rows) * share), MAX_VALIDATION_ROWS)
    if count < MIN_VALIDATION_ROWS:
        return torch.zeros(len(rows), dtype=torch.bool)
    order = _shuffled(len(rows), seed + 1)
    spared = _mask(len(rows), torch.cat([_last_of_each(rows.users, order), _last_of_each(rows.items, order)]))
    return _mask(len(rows), order[~spared[order]][:count])
