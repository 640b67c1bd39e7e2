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
    """Rows of one moment stand in a random order, so that no sorting of them can pass for a sequence."""

    users: Tensor  # int32, as are the items
    items: Tensor
    moments: Tensor  # ascending; see `Histories`
    values: Tensor  # ratings or counts as given; for clicks, how often the pair occurs
    relevant: Tensor  # whether a list should have held the item: any click, or a rating from the median up
    quantiles: Tensor  # of all the training values, for `preferences`
    shape: tuple[int, int]
    graded: bool  # whether the values can tell some rows from others
    dated: bool

    @classmethod
    def of(cls, data: TrainingData, sizes: Sizes) -> Timeline:
        histories = Histories.of_clicks(data)
        ranked = histories.values.sort().values
        middles = 2 * torch.arange(_QUANTILES, device=data.device) + 1
        timeline = cls.of_histories(histories, ranked[middles * len(ranked) // (2 * _QUANTILES)], sizes)
        least_relevant = ranked[0 if data.events.ratings is None else (len(ranked) - 1) // 2]
        return replace(timeline, relevant=timeline.values >= least_relevant)

    @classmethod
    def of_histories(cls, histories: Histories, quantiles: Tensor, sizes: Sizes) -> Timeline:
        order = random.permutation(histories.n_entries, histories.device)
        moments = torch.zeros_like(histories.times)
        if sizes.has_times:
            moments, by_moment = histories.times[order].sort(stable=True)
            order = order[by_moment]
        values = histories.values[order]
        return cls(
            users=histories.entry_rows().int()[order],
            items=histories.columns[order],
            moments=moments,
            values=values,
            relevant=values > 0,
            quantiles=quantiles,
            shape=histories.shape,
            graded=sizes.has_counts,
            dated=sizes.has_times,
        )

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: Tensor) -> Timeline:
        places = chosen.nonzero()[:, 0]
        names = "users", "items", "moments", "values", "relevant"
        columns = {name: getattr(self, name).index_select(0, places) for name in names}
        return replace(self, **columns)

    @property
    def device(self) -> torch.device:
        return self.users.device

    def histories(self) -> Histories:
        """Each user's entries run from old to new."""
        by_user = SparseRows.one_row(self.users, self.shape[0]).numbered().transposed()
        items, values, moments = (
            column.index_select(0, by_user.values) for column in (self.items, self.values, self.moments)
        )
        return Histories.timed(SparseRows(by_user.offsets, items, values, self.shape[1]), moments)


def preferences(values: Tensor, quantiles: Tensor) -> Tensor:
    """Each value's mid-rank among the training values, from -1 to 1; 0 for NaN, which is a bare click.

    Ranks put stars, play counts and repeats on one scale, and no outlier can stretch it.
    """
    ranks = sum(torch.searchsorted(quantiles, values, right=side, out_int32=True) for side in (False, True))
    return torch.div(ranks, len(quantiles)).sub_(1).masked_fill_(values.isnan(), 0)
