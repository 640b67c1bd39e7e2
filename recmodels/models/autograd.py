"""The base for a model of your own: write `__init__` and `forward`, and the rest is done for you."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus

from recmodels.data.indexed import Rows, Scale, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table
from recmodels.ops.tiles import tiles
from recmodels.settings import Settings, setting

_BYTES_PER_PAIR = 2048  # a guess at the activations of an unknown `forward`


class AutogradSettings(Settings):
    epochs: int = setting(20, "Passes over the rows.", ge=1)
    batch_size: int = setting(1024, "Rows in a step.", ge=1)
    learning_rate: float = setting(0.01, "Adam's first step size; it falls to 0.", gt=0, search=(0.001, 0.1))
    weight_decay: float = setting(1e-4, "L2 penalty on all parameters.", ge=0, search=(1e-06, 0.01))


class AutogradModel(Model):
    """Trained by Adam on `loss`. Its `nn.Embedding`s with a row per user or per item are what is exported."""

    Settings: type[AutogradSettings] = AutogradSettings  # type: ignore[misc]
    learns_from = "either"
    draws_globally = True
    is_traceable = True
    liking = 1.0  # on clicks, its scores are logits
    formula = "the model's own forward"

    def loss(self, batch: Rows) -> Tensor:
        """Squared error on standardized ratings; on clicks, BPR against random items."""
        scores = self(batch.users, batch.items)
        if batch.ratings is not None:
            return mse_loss(scores, batch.ratings)
        return softplus(self(batch.users, torch.randint_like(batch.items, self.sizes.items)) - scores).mean()

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        yield _Backpropagation(self, data.rows)

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        parts = tiles(len(users), _BYTES_PER_PAIR, users.device)
        return torch.cat([self(users[tile], items[tile]).flatten() for tile in parts])

    def score_users(self, users: Tensor) -> Tensor:
        items = torch.arange(self.sizes.items, device=users.device)
        return self.score_pairs(users.repeat_interleave(len(items)), items.repeat(len(users))).view(
            -1, len(items)
        )

    def tables(self, scale: Scale) -> dict[str, Table]:
        sizes = {"user": self.sizes.users, "item": self.sizes.items}
        tables = {f"{side}s": {side: torch.arange(size)} for side, size in sizes.items()}
        for name, table in self.named_modules():
            fitting = [
                side for side in sizes if isinstance(table, nn.Embedding) and len(table.weight) == sizes[side]
            ]
            for side in [side for side in fitting if side in name] or fitting:  # the sizes may be equal
                tables[f"{side}s"][f"{name}_"] = table.weight
        return tables

    def item_vectors(self) -> Tensor | None:
        _, *columns = self.tables(Scale())["items"].values()
        return torch.cat(columns, dim=1) if columns else None


class _Backpropagation(Stage):
    patience, remedy = 5, "Lower model.learning_rate."

    def __init__(self, model: AutogradModel, rows: Rows) -> None:
        super().__init__("adam", model.settings.epochs, validates=True)
        self.model, self.rows, self.steps = model, rows, math.ceil(len(rows) / model.settings.batch_size)

    def optimizer(self) -> torch.optim.Optimizer:
        settings = self.model.settings
        return torch.optim.Adam(self.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)

    def decay(self, progress: float) -> float:
        return 1 - progress

    def step(self, epoch: int, batch: int) -> Metrics:
        if batch == 0:
            self.batches = torch.randperm(len(self.rows), device=self.rows.users.device).tensor_split(
                self.steps
            )
        with torch.enable_grad():
            loss = self.model.loss(self.rows[self.batches[batch]])
            loss.backward()
        return {"loss": loss.detach()}
