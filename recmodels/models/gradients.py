"""The stage for whatever learns by autograd."""

import math
from collections.abc import Callable
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from recmodels.errors import require
from recmodels.models.base import Stage
from recmodels.ops.shards import own_shard, process_count
from recmodels.settings import Settings, setting


class GradientSettings(Settings):
    epochs: int = setting(20, "Passes over the rows.", ge=1)
    batch_size: int = setting(1024, "Rows in a batch, over all processes.", ge=1)
    learning_rate: float = setting(0.01, "Adam's first step size; it falls to 0.", gt=0, search=(0.001, 0.1))
    weight_decay: float = setting(1e-4, "L2 penalty on all parameters.", ge=0, search=(1e-06, 0.01))


class Examples(Protocol):
    """Such as `Rows`, or a tensor with a row for each. Indexed by a tensor, they give a batch."""

    def __len__(self) -> int: ...

    def __getitem__(self, chosen: Tensor, /) -> Self: ...

    def to(self, device: torch.device, /) -> Self: ...


class GradientStage(Stage):
    """Adam on the `loss` of batched `examples`, with Lightning's precision, clipping, accumulation and DDP.

    Steps run with gradients on, and may draw from PyTorch's global generators, which are seeded for each.
    """

    patience: int | None = 5
    prefers_bfloat16 = False  # on a card that has it, unless `trainer.precision` is set
    remedy = "Lower model.learning_rate."

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[[Any], Tensor],
        examples: Examples,
        settings: GradientSettings,
    ) -> None:
        super().__init__("adam", settings.epochs, validates=True)
        self.network = network
        self.loss = loss
        self.settings = settings
        count = len(examples)
        require(count >= process_count(), f"{count} examples are too few for {process_count()} processes.")
        self.steps = min(math.ceil(count / settings.batch_size), count // process_count())
        self.examples = examples if process_count() == 1 else examples[torch.arange(count)[own_shard(count)]]

    def step(self, epoch: int, batch: Any) -> dict[str, Tensor]:
        """The metrics of a batch of the examples. Lightning descends on `loss`."""
        return {"loss": self.loss(batch)}

    def optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings
        return torch.optim.Adam(self.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)

    def decay(self, progress: float) -> float:
        return 1 - progress
