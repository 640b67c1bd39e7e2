"""Popularity: the yardstick for top-N lists, of all time or of late."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Model, Stage, Table, keyed
from recmodels.models.change import Change, grown
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import zeros
from recmodels.ops.top_k import kth_largest
from recmodels.settings import Settings, setting


class PopularSettings(Settings):
    latest: float = setting(1.0, "Only this share of the rows counts, the latest.", gt=0, le=1)

    @property
    def needs(self) -> set[str]:
        return {"times"} if self.latest < 1 else set()


class Popular(Model):
    """s_ui = the share of users who rated or clicked item i, in the `latest` rows. All rows break ties."""

    Settings = PopularSettings
    learns_from = "clicks"
    formula = "items.share"

    def __init__(self, settings: PopularSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.share, self.activity = zeros(sizes.items), zeros(sizes.users, dtype=torch.int64)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.share[items]

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self._count(Histories.of_clicks(data))
        yield from ()

    def updated(self, change: Change) -> Self:
        model = grown(self, change.sizes)
        model._count(change.histories)
        return model

    def _count(self, histories: Histories) -> None:
        moments = histories.times
        n_users = self.activity.copy_(histories.degrees()).count_nonzero()

        def counts(chosen: Tensor | slice) -> Tensor:
            return torch.bincount(histories.columns[chosen], minlength=histories.n_columns)

        self.share.copy_(counts(slice(None)) / n_users)
        if self.settings.latest < 1:
            n_latest = max(1, round(self.settings.latest * len(moments)))
            cut = kth_largest(moments, n_latest)
            # The rows at the cut happened together, so they share the room that the later ones leave.
            later, tied = counts(moments > cut), counts(moments == cut)
            recent = later + tied * ((n_latest - later.sum()) / tied.sum())
            self.share.copy_((recent + self.share / 2) / n_users)

    def score_users(self, users: Tensor) -> Tensor:
        return self.share.repeat(len(users), 1)

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        return self.share.new_ones(len(users), 1), self.share[:, None]

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.share.repeat(histories.n_rows, 1)

    def score_newcomers(self) -> Tensor:
        return self.share

    def tables(self, scale: Scale) -> dict[str, Table]:
        return keyed({"count": self.activity}, {"share": self.share})
