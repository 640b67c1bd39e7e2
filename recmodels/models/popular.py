"""Popularity: the yardstick for top-N lists, and the list that unknown users get."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Model, Stage, Table, keyed
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import zeros
from recmodels.settings import Settings


class Popular(Model):
    """s_ui = the share of users who rated or clicked item i."""

    learns_from = "clicks"
    formula = "items.share"

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.share, self.activity = zeros(sizes.items), zeros(sizes.users, dtype=torch.int64)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.share[items]

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.share.copy_(torch.bincount(data.rows.items, minlength=data.n_items) / data.n_users)
        self.activity.copy_(torch.bincount(data.rows.users, minlength=data.n_users))
        yield from ()

    def score_users(self, users: Tensor) -> Tensor:
        return self.share.repeat(len(users), 1)

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.share.repeat(histories.n_rows, 1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        return keyed({"count": self.activity}, {"share": self.share})
