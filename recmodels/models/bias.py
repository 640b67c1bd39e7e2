"""The bias baseline: a yardstick, the fallback for unknown ids, and the start of several other models."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, keyed
from recmodels.models.change import Change, grown
from recmodels.ops.shards import join_shards, shard_by_entries, shard_rows
from recmodels.ops.sparse import SparseRows
from recmodels.settings import Settings, setting


class BiasSettings(Settings):
    damping: float = setting(
        5.0, "Imaginary average ratings added to each user and item.", ge=0, search=(0.5, 50.0)
    )
    epochs: int = setting(8, "Rounds of alternating least squares.", ge=1)


class Bias(Model):
    """r_ui = b_u + b_i, by alternating damped means."""

    Settings = BiasSettings
    is_traceable = True
    formula = "global_mean + users.bias + items.bias"

    def __init__(self, settings: BiasSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.user_bias = nn.Parameter(torch.zeros(sizes.users))
        self.item_bias = nn.Parameter(torch.zeros(sizes.items))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.user_bias[users] + self.item_bias[items]

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        yield _AlternatingMeans(self, data.matrix())

    def updated(self, change: Change) -> Self:
        model = grown(self, change.sizes)
        if len(change.rows):
            model.user_bias.copy_(model.fold_in(change.histories))
            _AlternatingMeans(model, change.histories).step(0, 0)
        return model

    def score_users(self, users: Tensor) -> Tensor:
        return self.user_bias[users, None] + self.item_bias

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        return pad(self.user_bias[users, None], (0, 1), value=1), pad(
            self.item_bias[:, None], (1, 0), value=1
        )

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.fold_in(histories)[:, None] + self.item_bias

    def fold_in(self, histories: SparseRows) -> Tensor:
        """The bias of each row's user."""
        return _damped_means(histories, self.item_bias, self.settings.damping)

    def residuals(self, ratings: SparseRows, user_bias: Tensor | None = None) -> SparseRows:
        """What the biases leave unexplained. For new users, pass the result of `fold_in`."""
        user_bias = self.user_bias if user_bias is None else user_bias
        baseline = user_bias[ratings.entry_rows()] + self.item_bias[ratings.columns]
        return ratings.with_values(ratings.values - baseline)

    def tables(self, scale: Scale) -> dict[str, Table]:
        return keyed({"bias": self.user_bias * scale.std}, {"bias": self.item_bias * scale.std})


def _damped_means(ratings: SparseRows, column_bias: Tensor, damping: float) -> Tensor:
    return (ratings.row_sums() - ratings.row_sums_of(column_bias)) / (ratings.degrees() + damping).clamp(
        min=1
    )


class _AlternatingMeans(Stage):
    def __init__(self, model: Bias, ratings: SparseRows) -> None:
        super().__init__("bias", model.settings.epochs)
        by_item = ratings.transposed()
        self.model, self.users, self.items = (
            model,
            shard_by_entries(ratings.offsets),
            shard_by_entries(by_item.offsets),
        )
        self.by_user, self.by_item = shard_rows(ratings, self.users), shard_rows(by_item, self.items)

    def step(self, epoch: int, batch: int) -> Metrics:
        model, before = self.model, self.model.user_bias.clone()
        item_bias = _damped_means(self.by_item, model.user_bias, model.settings.damping)
        model.item_bias.copy_(join_shards(item_bias, self.items, len(model.item_bias)))
        model.user_bias.copy_(join_shards(model.fold_in(self.by_user), self.users, len(before)))
        return {"change": (model.user_bias - before).abs().mean()}
