"""The base for a model of your own: write `__init__` and `forward`, and the rest is done for you."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus

from recmodels.data.indexed import Rows, Scale, TrainingData
from recmodels.models.base import Model, Stage, Table
from recmodels.models.carrying import carry_state
from recmodels.models.earlier import Earlier
from recmodels.models.gradients import GradientSettings, GradientStage
from recmodels.ops.tiles import tiles

_BYTES_PER_PAIR = 2048  # a guess at the activations of an unknown `forward`


class AutogradModel(Model):
    """Trained by Adam on `loss`. Its `nn.Embedding`s with a row per user or per item are what is exported."""

    Settings: type[GradientSettings] = GradientSettings  # type: ignore[misc]
    learns_from: ClassVar[Literal["ratings", "clicks", "either"]] = "either"
    learns_by_gradients = True
    shards_users = True
    uses_global_generator = True
    is_traceable = True
    liking = 1.0  # on clicks, its scores are logits
    formula = "the model's own forward"

    def loss(self, batch: Rows) -> Tensor:
        """Squared error on standardized ratings; on clicks, BPR against random items."""
        scores = super().score_pairs(batch.users, batch.items, batch.times)
        if batch.ratings is not None:
            return mse_loss(scores, batch.ratings)
        negatives = torch.randint_like(batch.items, self.sizes.items)
        return softplus(super().score_pairs(batch.users, negatives, batch.times) - scores).mean()

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        yield GradientStage(self, self.loss, data.rows, self.settings)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        is_warm = carry_state(earlier, self)
        for stage in self.stages(data):
            stage.epochs = earlier.shortened(stage.epochs) if is_warm else stage.epochs
            yield stage

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        scores = []
        for tile in tiles(len(users), _BYTES_PER_PAIR, users.device):
            own_times = None if times is None else times[tile]
            scores.append(super().score_pairs(users[tile], items[tile], own_times).flatten())
        return torch.cat(scores)

    def score_users(self, users: Tensor) -> Tensor:
        items = torch.arange(self.sizes.items, device=users.device)
        return self.score_pairs(users.repeat_interleave(len(items)), items.repeat(len(users))).view(
            -1, len(items)
        )

    def tables(self, scale: Scale) -> dict[str, Table]:
        sizes = {"user": self.sizes.users, "item": self.sizes.items}
        tables = {f"{side}s": {side: torch.arange(size)} for side, size in sizes.items()}
        for name, table in self.named_modules():
            if not isinstance(table, nn.Embedding):
                continue
            rows: Tensor = table.weight
            if len(rows) - 1 in sizes.values() and table.padding_idx in (0, len(rows) - 1):
                rows = rows[1:] if table.padding_idx == 0 else rows[:-1]
            fitting = [side for side in sizes if len(rows) == sizes[side]]
            for side in [side for side in fitting if side in name] or fitting:  # the sizes may be equal
                tables[f"{side}s"][f"{name}_"] = rows
        return tables

    def item_vectors(self) -> Tensor | None:
        _, *columns = self.tables(Scale())["items"].values()
        return torch.cat(columns, dim=1) if columns else None
