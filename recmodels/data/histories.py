"""What users have rated or clicked, and in what order."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.data.indexed import Rows
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer, store, zeros


@dataclass(frozen=True)
class Histories:
    """A row per user. A value is a rating or a count as it was given, a number of clicks, or NaN for none."""

    matrix: SparseRows
    places: Tensor  # int32, one per entry: they rise with time, and are equal where the order is not known

    @classmethod
    def of(cls, pairs: Rows, places: Tensor, shape: tuple[int, int]) -> Histories:
        """From distinct pairs, with their values as `ratings`."""
        assert pairs.ratings is not None
        sources = SparseRows.from_pairs(pairs.users, pairs.items, torch.arange(len(pairs)).to(places), shape)
        return cls(sources.with_values(pairs.ratings[sources.values]), places[sources.values].int())

    def __getitem__(self, rows: slice | Tensor) -> Histories:
        return Histories(self.matrix[rows], self.matrix.with_values(self.places)[rows].values)

    def where(self, kept: Tensor) -> Histories:
        return Histories(self.matrix.where(kept), self.places[kept])

    def to(self, device: torch.device | str) -> Histories:
        return Histories(self.matrix.to(device), self.places.to(device))

    def next_place(self) -> int:
        return int(self.places.max()) + 1 if len(self.places) else 0

    def steps_back(self) -> Tensor:
        """For each entry, how many of its row's came later."""
        if self.matrix.n_rows == 1:  # as in most requests
            return len(self.places) - torch.searchsorted(self.places.sort().values, self.places, right=True)
        owners = self.matrix.entry_rows()
        keys = (owners << 32) + self.places
        return self.matrix.offsets[owners + 1] - torch.searchsorted(keys.sort().values, keys, right=True)


class HistoryBuffer(SparseBuffer):
    """Keeps histories in a module's state."""

    def __init__(self, n_users: int, n_items: int) -> None:
        super().__init__(n_users, n_items)
        self.places = zeros(0, dtype=torch.int32)

    @property
    def histories(self) -> Histories:
        return Histories(self.matrix, self.places)

    def keep(self, histories: Histories) -> None:
        self.store(histories.matrix)
        store(self.places, histories.places)


def places_in_time(rows: Rows) -> Tensor:
    """Each row's rank by time, with equal times in the order given. Without times, all are 0."""
    if rows.times is None:
        return torch.zeros_like(rows.users, dtype=torch.int32)
    order = rows.times.argsort(stable=True)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)).to(order)).int()
