"""The LightningModule for a stage that learns by autograd. Lightning does the backward pass and the step.

A model trains in stages, each of which is one solver with its own epochs of `stage.steps` batches.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from recmodels.models.gradients import GradientStage
from recmodels.ops import random
from recmodels.ops.precision import full_precision
from recmodels.ops.shards import process_count, process_rank, sum_over_processes
from recmodels.training.stage_module import StageModule
from recmodels.training.validation import Validator


class GradientModule(StageModule):
    """Trains a `GradientStage` on shuffled batches of its examples, with automatic optimization."""

    stage: GradientStage

    def configure_optimizers(self) -> Any:
        stage = self.stage
        optimizer = stage.optimizer()
        steps_per_epoch = math.ceil(stage.steps / self.trainer.accumulate_grad_batches)
        n_steps = stage.epochs * steps_per_epoch
        # `decay` maps the fraction of the stage that is done to a factor on the learning rate.
        scheduler = LambdaLR(optimizer, lambda step: stage.decay(min(1, step / n_steps)))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self) -> "_ShuffledBatches":
        return _ShuffledBatches(self)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        with self.seeded(batch_idx):
            metrics = self.stage.step(self.progress.epochs, batch)
        for name, value in metrics.items():
            self._step_metrics[f"{self.stage.name}/{name}"].append(value.detach().float())
        return metrics["loss"]

    def validation_step(self, validator: Validator) -> None:
        with full_precision():  # The model will be served in float32, whatever precision it trains in.
            super().validation_step(validator)

    def seeded(self, purpose: int | str) -> AbstractContextManager[None]:
        """Return a block in which random draws depend only on the epoch, the process and `purpose`.

        Each process has its own shard of the examples, and draws its own order, dropout and negatives.
        The run's seed and the stage's name, `self.key`, keep runs and stages apart.
        """
        seed_key = (self.seed, self.key, self.progress.epochs, process_rank(), purpose)
        return random.seeded(*seed_key, device=self.device, use_global_generators=True)

    def _mean(self, values: list[Any]) -> Tensor:
        """Average a metric over an epoch's steps and the processes, so that all agree on when to stop."""
        own_mean = torch.stack(values).mean()
        return sum_over_processes(own_mean) / process_count()


@dataclass(frozen=True)
class _ShuffledBatches:
    """A data loader that cuts its batches on the device, in a new order each epoch."""

    module: GradientModule

    def __len__(self) -> int:
        return self.module.stage.steps

    def __iter__(self) -> Iterator[Any]:
        examples = self.module.stage.examples
        with self.module.seeded("order"):
            order = random.permutation(len(examples), self.module.device)
        for indices in order.tensor_split(len(self)):
            yield examples[indices]
