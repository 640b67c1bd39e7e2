"""The bias baseline. It is also the fallback for unknown ids, and a part of several other models."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, user_and_item_tables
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
    """Predicts the standardized rating r_ui = b_u + b_i.

    Training alternates between b_i = sum_u (r_ui - b_u) / (n_i + damping), where n_i is the item's number of
    ratings, and the same formula for the users.

    Attributes:
        user_bias: (n_users,).
        item_bias: (n_items,).
    """

    Settings = BiasSettings
    is_traceable = True  # `forward` can be exported to ONNX.
    formula = "global_mean + users.bias + items.bias"  # This gives a score from the exported `tables`.

    def __init__(self, settings: BiasSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.user_bias = nn.Parameter(torch.zeros(sizes.users))
        self.item_bias = nn.Parameter(torch.zeros(sizes.items))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.user_bias[users] + self.item_bias[items]

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        yield _AlternatingMeans(self, data.matrix())

    def updated(self, change: Change) -> Self:
        """Return a copy that has learned the new ratings, `change.rows`.

        It fits the users to the old item biases, and then runs one more round over `change.histories`, which
        holds both the old and the new ratings.
        """
        model = grown(self, change.sizes)  # New users and items start at 0.
        if len(change.rows):
            model.user_bias.copy_(model.fold_in(change.histories))
            _AlternatingMeans(model, change.histories).step(epoch=0, batch=0)
        return model

    def score_users(self, users: Tensor) -> Tensor:
        return self.user_bias[users, None] + self.item_bias

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, 2) vectors [b_u, 1] and the (n_items, 2) [1, b_i], whose products are the scores."""
        user_rows = pad(self.user_bias[users, None], (0, 1), value=1)
        item_rows = pad(self.item_bias[:, None], (1, 0), value=1)
        return user_rows, item_rows

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.fold_in(histories)[:, None] + self.item_bias

    def fold_in(self, histories: SparseRows) -> Tensor:
        """Return the (n,) biases of the users with these (n, n_items) ratings, given the items' biases."""
        return _damped_means(histories, histories.row_sums(), self.item_bias, self.settings.damping)

    def residuals(self, ratings: SparseRows, user_bias: Tensor | None = None) -> SparseRows:
        """Subtract both biases from the ratings. For new users, `user_bias` is the result of `fold_in`."""
        if user_bias is None:
            user_bias = self.user_bias
        baseline = user_bias[ratings.entry_rows()] + self.item_bias[ratings.columns]
        return ratings.with_values(ratings.values - baseline)

    def tables(self, scale: Scale) -> dict[str, Table]:
        return user_and_item_tables(
            {"bias": self.user_bias * scale.std}, {"bias": self.item_bias * scale.std}
        )


def _damped_means(ratings: SparseRows, row_sums: Tensor, column_bias: Tensor, damping: float) -> Tensor:
    """Return the (n_rows,) biases that best fit the ratings, given the (n_columns,) biases of the columns."""
    residual_sums = row_sums - ratings.row_sums_of_columns(column_bias)
    return residual_sums / (ratings.degrees() + damping).clamp(min=1)


class _AlternatingMeans(Stage):
    """Solves for all the items' biases, and then all the users', in each epoch.

    With several processes, each solves for its own shard of the rows, and the results are joined.
    """

    def __init__(self, model: Bias, ratings: SparseRows) -> None:
        super().__init__("bias", model.settings.epochs)
        self.model = model
        by_item = ratings.transposed()
        self.user_shard = shard_by_entries(ratings.offsets)
        self.item_shard = shard_by_entries(by_item.offsets)
        self.by_user = shard_rows(ratings, self.user_shard)
        self.by_item = shard_rows(by_item, self.item_shard)
        self.user_sums = self.by_user.row_sums()
        self.item_sums = self.by_item.row_sums()

    def step(self, epoch: int, batch: int) -> Metrics:
        model = self.model
        previous = model.user_bias.clone()
        damping = model.settings.damping
        item_bias = _damped_means(self.by_item, self.item_sums, model.user_bias, damping)
        model.item_bias.copy_(join_shards(item_bias, self.item_shard, len(model.item_bias)))
        user_bias = _damped_means(self.by_user, self.user_sums, model.item_bias, damping)
        model.user_bias.copy_(join_shards(user_bias, self.user_shard, len(model.user_bias)))
        return {"change": (model.user_bias - previous).abs().mean()}
