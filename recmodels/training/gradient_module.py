"""The LightningModule for whatever learns by autograd. Lightning does the backward pass and the step."""

import math
from collections.abc import Iterator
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
    stage: GradientStage

    def configure_optimizers(self) -> Any:
        stage = self.stage
        optimizer = stage.optimizer()
        n_steps = stage.epochs * math.ceil(stage.steps / self.trainer.accumulate_grad_batches)
        schedule = LambdaLR(optimizer, lambda step: stage.decay(min(1, step / n_steps)))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self) -> "_Batches":
        return _Batches(self)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        with self.seeded(batch_idx):
            metrics = self.stage.step(self.progress.epochs, batch)
        for name, value in metrics.items():
            self._pending[f"{self.stage.name}/{name}"].append(value.detach().float())
        return metrics["loss"]

    def validation_step(self, validator: Validator) -> None:
        with full_precision():  # as the model will be served
            super().validation_step(validator)

    def seeded(self, *key: object) -> Any:
        """Each process has its own examples, and draws its own order, dropout and negatives for them."""
        run = self.seed, self.key, self.progress.epochs, process_rank()
        return random.seeded(*run, *key, device=self.device, use_global_generators=True)

    def _mean(self, values: list[Any]) -> Tensor:
        """Over the processes too, so that all stop at one epoch."""
        return sum_over_processes(torch.stack(values).mean()) / process_count()


@dataclass(frozen=True)
class _Batches:
    """A data loader that cuts its batches on the device, in a new order each epoch."""

    module: GradientModule

    def __len__(self) -> int:
        return self.module.stage.steps

    def __iter__(self) -> Iterator[Any]:
        examples = self.module.stage.examples
        with self.module.seeded("order"):
            order = random.permutation(len(examples), self.module.device)
        for chosen in order.tensor_split(len(self)):
            yield examples[chosen]
