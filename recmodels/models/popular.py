"""Popularity: the yardstick for top-N lists, and the list that unknown users get."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Model, Need, Stage, Table
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import learned


class Popular(Model):
    """s_ui = the share of users who rated or clicked item i."""

    formula = "items.share"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.share = learned()
        self.activity = learned()

    @property
    def needs(self) -> set[Need]:
        return set()

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.share = torch.bincount(data.rows.items, minlength=data.n_items) / data.n_users
        self.activity = torch.bincount(data.rows.users, minlength=data.n_users)
        yield from ()

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return self.share[items]

    def score_users(self, users: Tensor) -> Tensor:
        return self.share.repeat(len(users), 1)

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.share.repeat(histories.n_rows, 1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        return {
            "users": {"user": torch.arange(len(self.activity)), "count": self.activity},
            "items": {"item": torch.arange(len(self.share)), "share": self.share},
        }
