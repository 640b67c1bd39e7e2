"""The training rows as the signals see them: each pair once, oldest first, with how much it was liked."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Sizes, TrainingData
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows

_QUANTILES = 100


@dataclass(frozen=True)
class Timeline:
    users: Tensor  # int32, as are the items
    items: Tensor
    values: Tensor  # ratings or counts as given; for clicks, how often the pair occurs
    relevant: Tensor  # whether a list should have held the item: any click, or a rating from the median up
    quantiles: Tensor  # of all the training values, for `preferences`
    shape: tuple[int, int]
    graded: bool  # whether the values can tell some rows from others
    dated: bool  # if not, the order is random, so that the file's cannot pass for a sequence

    @classmethod
    def of(cls, data: TrainingData, sizes: Sizes) -> Timeline:
        """A repeated pair stands where its latest event does. Equal times keep the order of the events."""
        rows, events, device = data.rows, data.events, data.device
        if events.times is None:
            order = random.permutation(len(rows), device)
        elif data.places is not None:
            order = data.places.argsort()
        else:
            pairs, places = (
                data.pair_of_event()[events.times.argsort(stable=True)],
                torch.arange(len(events), device=device),
            )
            latest = torch.zeros_like(rows.users).scatter_reduce_(0, pairs, places, "amax")
            order = pairs[latest[pairs] == places]
        values = data.counts().values[order]
        ranked = values.sort().values
        quantiles = ranked[(2 * torch.arange(_QUANTILES, device=device) + 1) * len(rows) // (2 * _QUANTILES)]
        relevant = values >= ranked[0 if events.ratings is None else (len(rows) - 1) // 2]
        kinds = sizes.has_counts, sizes.has_times
        return cls(
            rows.users.int()[order], rows.items.int()[order], values, relevant, quantiles, data.shape, *kinds
        )

    @classmethod
    def of_histories(cls, histories: Histories, quantiles: Tensor, sizes: Sizes) -> Timeline:
        matrix, order = histories.matrix, histories.places.argsort(stable=True)
        users, items, values = matrix.entry_rows().int()[order], matrix.columns[order], matrix.values[order]
        return cls(
            users, items, values, values > 0, quantiles, matrix.shape, sizes.has_counts, sizes.has_times
        )

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: Tensor) -> Timeline:
        places = chosen.nonzero()[:, 0]
        names = "users", "items", "values", "relevant"
        columns = {name: getattr(self, name).index_select(0, places) for name in names}
        return replace(self, **columns)

    @property
    def device(self) -> torch.device:
        return self.users.device

    def histories(self) -> Histories:
        """Each user's entries run from old to new, and their places are those in this timeline."""
        by_user = SparseRows.one_row(self.users, self.shape[0]).numbered().transposed()
        items, values = (column.index_select(0, by_user.values) for column in (self.items, self.values))
        return Histories(SparseRows(by_user.offsets, items, values, self.shape[1]), by_user.values)


def preferences(values: Tensor, quantiles: Tensor) -> Tensor:
    """Each value's mid-rank among the training values, from -1 to 1; 0 for NaN, which is a bare click.

    Ranks put stars, play counts and repeats on one scale, and no outlier can stretch it.
    """
    ranks = sum(torch.searchsorted(quantiles, values, right=side, out_int32=True) for side in (False, True))
    return torch.div(ranks, len(quantiles)).sub_(1).masked_fill_(values.isnan(), 0)
