"""Which rows are held out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from recmodels.data.indexed import Rows
from recmodels.errors import require
from recmodels.settings import Settings, setting

# Fewer validation rows measure nothing; more cost training rows and add nothing.
MIN_VALIDATION_ROWS, MAX_VALIDATION_ROWS = 100, 100_000


@dataclass(frozen=True, kw_only=True)
class Split(Settings):
    kind: Literal["random", "temporal", "last", "kfold", "none"] = setting(
        "random", "Test on random rows, the latest rows, each user's last row, each fold in turn, or nothing."
    )
    test: float = setting(0.2, "Share of rows to test on, for random and temporal.", above=0, below=1)
    folds: int = setting(5, "Number of folds, for kfold.", at_least=2)
    validation: float = setting(
        0.01, "Share of the other rows kept for validation curves and early stopping.", at_least=0, below=1
    )


def latest_per_pair(rows: Rows, n_items: int) -> tuple[Tensor, Tensor]:
    """The position of each pair's latest row, in file order; and each row's pair, as a place among those."""
    order = _in_time_order(rows)
    keys, by_pair = rows.pair_keys(n_items)[order].sort(stable=True)
    order = order[by_pair]
    is_last = torch.ones(len(rows), dtype=torch.bool)
    is_last[:-1] = keys[:-1] != keys[1:]
    if is_last.all():
        everything = torch.arange(len(rows))
        return everything, everything
    latest, by_position = order[is_last].sort()
    pair_of_row = torch.empty_like(order)
    pair_of_row[order] = by_position.argsort()[is_last.cumsum(0) - is_last.long()]
    return latest, pair_of_row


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


def held_out_masks(rows: Rows, split: Split, seed: int) -> Iterator[Tensor]:
    """One mask of test rows per fold, over rows with distinct pairs."""
    n_rows = len(rows)
    n_test = math.floor(n_rows * split.test + 1e-9)
    if split.kind in ("temporal", "last"):
        require(rows.times is not None, f"split={split.kind} needs a time column. Use split=random.")
    match split.kind:
        case "none":
            yield torch.zeros(n_rows, dtype=torch.bool)
        case "random":
            yield _mask(n_rows, _shuffled(n_rows, seed)[:n_test])
        case "temporal":
            yield _mask(n_rows, _in_time_order(rows)[n_rows - n_test :])
        case "last":
            last = _last_of_each(rows.users, _in_time_order(rows))
            yield _mask(n_rows, last[torch.bincount(rows.users)[rows.users[last]] > 1])
        case "kfold":
            require(split.folds <= n_rows, f"split.folds={split.folds} is more than the {n_rows} rows.")
            for fold in _shuffled(n_rows, seed).tensor_split(split.folds):
                yield _mask(n_rows, fold)


def validation_mask(rows: Rows, share: float, seed: int) -> Tensor:
    """A random `share` of the rows, never taking the only row left to a user or an item."""
    count = min(int(len(rows) * share), MAX_VALIDATION_ROWS)
    if count < MIN_VALIDATION_ROWS:
        return torch.zeros(len(rows), dtype=torch.bool)
    order = _shuffled(len(rows), seed + 1)
    spared = _mask(len(rows), torch.cat([_last_of_each(rows.users, order), _last_of_each(rows.items, order)]))
    return _mask(len(rows), order[~spared[order]][:count])
