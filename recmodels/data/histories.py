"""What users have rated or clicked, and when: a view of their events with one entry for each item."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from recmodels.data.events import moments, pair_numbers, run_starts
from recmodels.data.indexed import Rows, TrainingData
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer, VaryingDims, store, zeros


@dataclass(frozen=True)
class Histories:
    """A row per user. A value is a rating or a count as it was given, a number of clicks, or NaN for none."""

    matrix: SparseRows
    moments: Tensor  # int64, one per entry: they rise with time, and are equal where the order is not known

    @classmethod
    def of(cls, events: Rows, shape: tuple[int, int], adds_repeats: bool) -> Histories:
        """From events in canonical order. Those with no `ratings` are one click each.

        A repeated pair has its latest value and moment. If it `adds_repeats`, it has the sum of its values
        above 0 instead, and the moment of the latest of those.
        """
        users, items, when = events.users, events.items, moments(events)
        values = torch.ones_like(users, dtype=torch.float32) if events.ratings is None else events.ratings
        if adds_repeats and (values < 0).any():
            values = values.clamp(min=0)
        is_first = run_starts(users, items)
        if not is_first.all():
            users, items = users[is_first], items[is_first]
            values, when = _merged(pair_numbers(events), values, when, adds_repeats)
        offsets = torch.searchsorted(users, torch.arange(shape[0] + 1).to(users), out_int32=True)
        return cls(SparseRows(offsets, items.int(), values, shape[1]), when)

    @classmethod
    def of_clicks(cls, data: TrainingData) -> Histories:
        """In the order of `data.rows`: the sum of each pair's values, or its number of clicks."""
        return cls.of(data.events, data.shape, adds_repeats=True)

    def __getitem__(self, rows: slice | Tensor) -> Histories:
        return Histories(self.matrix[rows], self.matrix.with_values(self.moments)[rows].values)

    def where(self, kept: Tensor) -> Histories:
        return Histories(self.matrix.where(kept), self.moments[kept])

    def to(self, device: torch.device | str) -> Histories:
        return Histories(self.matrix.to(device), self.moments.to(device))

    def steps_back(self) -> Tensor:
        """For each entry, how many of its row's came later."""
        in_order = self.moments.sort().values
        ranks = torch.searchsorted(in_order, self.moments, right=True)
        if self.matrix.n_rows == 1:  # as in most requests
            return len(ranks) - ranks
        owners = self.matrix.entry_rows()
        keys = (owners << 32) + ranks
        return self.matrix.offsets[owners + 1] - torch.searchsorted(keys.sort().values, keys, right=True)


def _merged(pairs: Tensor, values: Tensor, when: Tensor, adds_repeats: bool) -> tuple[Tensor, Tensor]:
    """The value and the moment of each of the ascending `pairs`."""
    lengths = torch.bincount(pairs)
    lasts = lengths.cumsum(0) - 1
    positions = torch.arange(len(pairs), device=pairs.device)

    def last_where(is_wanted: Tensor) -> Tensor:
        """The position of each pair's last wanted event; if it has none, of its last."""
        found = positions.masked_fill(~is_wanted, -1).cummax(0).values[lasts]
        return found.where(found > lasts - lengths, lasts)

    latest_values = values[last_where(~values.isnan())]
    if not adds_repeats:
        return latest_values, when[lasts]
    sums = torch.zeros_like(latest_values).index_add_(0, pairs, values.nan_to_num(0))
    return sums.masked_fill_(latest_values.isnan(), torch.nan), when[last_where(values != 0)]


class HistoryBuffer(SparseBuffer):
    """A click model's copy of its users' histories. It is not saved, but rebuilt from the event log."""

    varying_dims: ClassVar[VaryingDims] = {**SparseBuffer.varying_dims, "moments": (0,)}

    def __init__(self, n_users: int, n_items: int) -> None:
        super().__init__(n_users, n_items)
        self.moments = zeros(0, dtype=torch.int64)

    @property
    def histories(self) -> Histories:
        return Histories(self.matrix, self.moments)

    def keep(self, histories: Histories) -> None:
        self.store(histories.matrix)
        store(self.moments, histories.moments)
