"""The popularity baseline for top-N lists, over all rows (`popular`) or only the latest (`trending`)."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Model, Stage, Table, user_and_item_tables
from recmodels.models.change import Change, grown
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import zeros
from recmodels.ops.top_k import kth_largest
from recmodels.settings import Settings, setting


class PopularSettings(Settings):
    latest: float = setting(1.0, "Only this fraction of the rows counts, the latest.", gt=0, le=1)

    @property
    def needs(self) -> set[str]:
        """The kinds of data that these settings require."""
        return {"times"} if self.latest < 1 else set()


class Popular(Model):
    """Scores an item, for every user alike, by the fraction of users who have rated or clicked it.

    With `latest` below 1, only that fraction of the rows is counted, and the other rows merely break ties.

    Attributes:
        share: (n_items,), each item's score.
        activity: (n_users,), each user's number of items.
    """

    Settings = PopularSettings
    learns_from = "clicks"
    formula = "items.share"  # how a score follows from the exported `tables`

    def __init__(self, settings: PopularSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.share = zeros(sizes.items)
        self.activity = zeros(sizes.users, dtype=torch.int64)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.share[items]

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        """Train the model. Other models yield their iterative solvers here."""
        self._count(Histories.of_clicks(data))
        yield from ()  # Counting needs no solver.

    def updated(self, change: Change) -> Self:
        """Return a copy that is enlarged for the new users and items, and counted again with the new rows."""
        model = grown(self, change.sizes)
        model._count(change.histories)
        return model

    def _count(self, histories: Histories) -> None:
        """Set both attributes from a sparse (n_users, n_items) matrix of the interactions."""

        def item_counts(entries: Tensor | slice) -> Tensor:
            return torch.bincount(histories.columns[entries], minlength=histories.n_columns)

        self.activity.copy_(histories.degrees())
        n_users = self.activity.count_nonzero()
        self.share.copy_(item_counts(slice(None)) / n_users)
        if self.settings.latest == 1:
            return
        times = histories.times
        n_latest = max(1, round(self.settings.latest * len(times)))
        boundary = kth_largest(times, n_latest)
        later = item_counts(times > boundary)
        # The rows at the boundary have no order, so each counts as the fraction that brings the total right.
        tied = item_counts(times == boundary)
        recent = later + tied * ((n_latest - later.sum()) / tied.sum())
        tie_breaker = self.share / 2  # It is always worth less than one recent row.
        self.share.copy_((recent + tie_breaker) / n_users)

    def score_users(self, users: Tensor) -> Tensor:
        return self.share.repeat(len(users), 1)

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """Return (n, 1) user vectors and (n_items, 1) item vectors, whose products are the scores."""
        return self.share.new_ones(len(users), 1), self.share[:, None]

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.share.repeat(histories.n_rows, 1)

    def score_newcomers(self) -> Tensor:
        """Return the (n_items,) scores for a user of whom nothing is known."""
        return self.share

    def tables(self, scale: Scale) -> dict[str, Table]:
        """Return the users' table and the items' table for export."""
        return user_and_item_tables({"count": self.activity}, {"share": self.share})
