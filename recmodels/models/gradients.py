"""The training stage for any module that learns by autograd, and its settings.

A stage is one phase of a model's training, for which Lightning runs the loop.
"""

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
    # `search` is the range that hyperparameter tuning tries.
    epochs: int = setting(20, "The number of passes over the rows.", ge=1)
    batch_size: int = setting(1024, "The number of rows in a batch, over all processes.", ge=1)
    learning_rate: float = setting(
        0.01, "Adam's initial learning rate, which falls linearly to 0.", gt=0, search=(0.001, 0.1)
    )
    weight_decay: float = setting(1e-4, "The L2 penalty on all parameters.", ge=0, search=(1e-06, 0.01))


class Examples(Protocol):
    """A data set that gives a batch when it is indexed by a tensor, as a plain tensor does."""

    def __len__(self) -> int: ...

    def __getitem__(self, chosen: Tensor, /) -> Self: ...

    def to(self, device: torch.device, /) -> Self: ...


class GradientStage(Stage):
    """Runs Adam on the loss of shuffled batches, with Lightning's precision, clipping, accumulation and DDP.

    Unlike those of other stages, its steps run with gradients on. They may draw from PyTorch's global
    generators, which are seeded for each step. A model that uses this stage sets
    `learns_by_gradients = True`.

    Args:
        network: The module whose parameters are trained.
        loss: A function from a batch of the `examples` to its mean loss, a scalar tensor.
        examples: All training examples. Under DDP, each process keeps only its shard of them.
        settings: The epochs, the batch size and Adam's settings.

    Example:
        >>> network = nn.Linear(3, 1)
        >>> def loss(batch):
        ...     return network(batch).square().mean()
        >>> stage = GradientStage(network, loss, torch.ones(100, 3), GradientSettings(batch_size=25))
        >>> stage.steps  # in each epoch
        4
    """

    patience: int | None = 5
    # Whether to train in bfloat16 on a GPU that has it, unless `trainer.precision` says otherwise.
    prefers_bfloat16 = False
    remedy = "Lower model.learning_rate."  # This advice is shown if a metric stops being finite.

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[[Any], Tensor],
        examples: Examples,
        settings: GradientSettings,
    ) -> None:
        # "adam" is the prefix of its metrics. The model can be validated after each epoch.
        super().__init__("adam", settings.epochs, validates=True)
        self.network = network
        self.loss = loss
        self.settings = settings
        n_examples = len(examples)
        n_processes = process_count()
        require(n_examples >= n_processes, f"{n_examples} examples are too few for {n_processes} processes.")
        # Every process needs at least one example at every step.
        self.steps = min(math.ceil(n_examples / settings.batch_size), n_examples // n_processes)
        if n_processes > 1:
            examples = examples[torch.arange(n_examples)[own_shard(n_examples)]]
        self.examples = examples

    def step(self, epoch: int, batch: Any) -> dict[str, Tensor]:
        """Return the metrics of a batch of the examples. Lightning minimizes the one named `loss`."""
        return {"loss": self.loss(batch)}

    def optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings
        return torch.optim.Adam(self.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)

    def decay(self, progress: float) -> float:
        """Return the factor on the learning rate, given the fraction of the stage that is done."""
        return 1 - progress
