"""The bias baseline: a yardstick, the fallback for unknown ids, and the start of several other models."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import learned
from recmodels.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class BiasSettings(Settings):
    damping: float = setting(5.0, "Imaginary average ratings added to each user and item.", at_least=0)
    epochs: int = setting(8, "Rounds of alternating least squares.", at_least=1)


class Bias(Model):
    """r_ui = b_u + b_i, by alternating damped means."""

    Settings = BiasSettings
    settings: BiasSettings
    formula = "global_mean + users.bias + items.bias"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.user_bias = learned()
        self.item_bias = learned()

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.user_bias = torch.zeros(data.n_users, device=data.device)
        self.item_bias = torch.zeros(data.n_items, device=data.device)
        yield _AlternatingMeans(self, data.matrix())

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return self.user_bias[users] + self.item_bias[items]

    def score_users(self, users: Tensor) -> Tensor:
        return self.user_bias[users, None] + self.item_bias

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
        return {
            "users": {"user": torch.arange(len(self.user_bias)), "bias": self.user_bias * scale.std},
            "items": {"item": torch.arange(len(self.item_bias)), "bias": self.item_bias * scale.std},
        }


def _damped_means(ratings: SparseRows, column_bias: Tensor, damping: float) -> Tensor:
    residuals = ratings.values - column_bias.index_select(0, ratings.columns)
    return ratings.row_sums(residuals) / (ratings.degrees() + damping).clamp(min=1)


class _AlternatingMeans(Stage):
    name = "bias"
    model: Bias
    by_user: SparseRows
    by_item: SparseRows

    def __init__(self, model: Bias, ratings: SparseRows) -> None:
        super().__init__()
        self.hold(model=model, by_user=ratings, by_item=ratings.transposed())
        self.epochs = model.settings.epochs

    def step(self, epoch: int, batch: int) -> Metrics:
        model, before = self.model, self.model.user_bias
        model.item_bias = _damped_means(self.by_item, model.user_bias, model.settings.damping)
        model.user_bias = model.fold_in(self.by_user)
        return {"change": (model.user_bias - before).abs().mean()}
