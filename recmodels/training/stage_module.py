"""The LightningModule that runs one stage of a model's training, and collects each epoch's metrics.

A model trains in stages, one after another. Each is one solver, such as a Gibbs sampler, with its own epochs.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from recmodels.errors import UserError
from recmodels.models.base import Model, Stage
from recmodels.models.gradients import GradientStage
from recmodels.ops import random
from recmodels.ops.devices import on_host
from recmodels.training.validation import Validator


@dataclass
class Progress:
    """How far a stage has come. It is part of the stage's checkpoint.

    Attributes:
        epochs: The number of completed epochs.
        seconds: The time that those epochs took.
        is_finished: Whether the stage converged or was stopped early. A limit on epochs or time does not
            finish a stage, since a resumed run may raise the limit.
        kept_epoch: The epoch whose weights the model has, if the stage was stopped early.
    """

    epochs: int = 0
    seconds: float = 0.0
    is_finished: bool = False
    kept_epoch: int | None = None


class StageModule(LightningModule):
    """Runs a stage that sets its own parameters or gradients, and logs `STAGE/METRIC` and `val/METRIC`.

    Args:
        model: The model that is being trained.
        stage: The solver that improves a part of that model.
        device: Where both of them are.
        n_rows: The number of training rows, from which the throughput is computed.
        key: The stage's name within the fit, such as `gibbs`. It has the prefix `exposure` in an exposure
            model, which is a click model that is trained beside a rating model to order its lists.
        seed: The run's seed.
        validated_epochs: The validated epochs of earlier stages, whose validation curve this one continues.
        has_listeners: Whether a logger or a callback reads the metrics. If none does, they are not logged,
            since logging costs as much as a small epoch.
    """

    def __init__(
        self,
        model: Model,
        stage: Stage,
        device: torch.device,
        n_rows: int,
        key: str,
        seed: int,
        validated_epochs: int,
        has_listeners: bool,
    ) -> None:
        super().__init__()
        self.to(device)  # With no submodules yet, this only sets `self.device`.
        self.model = model
        self.stage = stage
        self.n_rows = n_rows
        self.key = key
        self.seed = seed
        self.validated_epochs = validated_epochs
        self.has_listeners = has_listeners
        # A subclass runs a `GradientStage`, whose loss Lightning itself backpropagates.
        self.automatic_optimization = isinstance(stage, GradientStage)
        self.progress = Progress()
        self.metrics: dict[str, float] = {}  # the latest epoch's means
        self._step_metrics: dict[str, list[Tensor | float]] = defaultdict(list)  # not yet averaged

    def configure_optimizers(self) -> Any:
        stage = self.stage
        optimizer = stage.optimizer()
        if optimizer is None:
            return None
        # `decay` maps the fraction of the stage that is done to a factor on the learning rate.
        scheduler = LambdaLR(optimizer, lambda step: stage.decay(step / (stage.epochs * stage.steps)))
        return [optimizer], [scheduler]

    def train_dataloader(self) -> Iterable[Any]:
        return range(self.stage.steps)  # The stage holds its data, so a batch is only a step's index.

    def on_train_epoch_start(self) -> None:
        self.metrics = {}
        self._epoch_started_at = time.perf_counter()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        seed_key = (self.seed, self.key, self.progress.epochs, batch)
        with (
            torch.no_grad(),
            random.seeded(
                *seed_key, device=self.device, use_global_generators=self.model.uses_global_generator
            ),
        ):
            for name, value in self.stage.step(self.progress.epochs, batch).items():
                self._step_metrics[f"{self.stage.name}/{name}"].append(value)
        optimizer: Any = self.optimizers()
        optimizer.step()  # If the stage has no optimizer, this only advances Lightning's count of steps.
        optimizer.zero_grad()
        scheduler: Any = self.lr_schedulers()
        if scheduler:
            scheduler.step()
        return None

    def validation_step(self, validator: Validator) -> None:
        self.stage.publish()  # This writes the solver's current state into the model.
        for name, value in zip(validator.names, validator(self.model), strict=True):
            self._step_metrics[name].append(value)

    def on_validation_epoch_end(self) -> None:
        self._average_step_metrics()
        self._log_metrics("val/", step=self.validated_epochs + self.progress.epochs + 1)

    def close_epoch(self) -> None:
        """Count the epoch and log its metrics.

        A callback calls this, since Lightning runs the module's `on_train_epoch_end` after the callbacks'.
        """
        for name, value in self.stage.summary().items():
            self._step_metrics[f"{self.stage.name}/{name}"].append(value)
        self._average_step_metrics()
        seconds = time.perf_counter() - self._epoch_started_at
        self.progress.epochs += 1
        self.progress.seconds += seconds
        self.metrics[f"ratings_per_second/{self.stage.name}"] = self.n_rows / seconds
        self._log_metrics((f"{self.stage.name}/", "ratings_per_second/"), step=self.progress.epochs)

    def divergence_error(self, epoch: int) -> UserError:
        return UserError(
            f"Training diverged in epoch {epoch} of stage {self.stage.name}. {self.stage.remedy}"
        )

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # The data is on the device already.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["progress"] = asdict(self.progress)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress(**checkpoint["progress"])

    def _average_step_metrics(self) -> None:
        """Add the steps' means to `metrics`. They come in one copy, so the host waits for a GPU only once."""
        means = on_host({name: self._mean(values) for name, values in self._step_metrics.items()})
        self._step_metrics.clear()
        self.metrics |= {name: float(value) for name, value in means.items()}
        if not all(map(math.isfinite, self.metrics.values())):
            raise self.divergence_error(self.progress.epochs + 1)

    def _mean(self, values: list[Any]) -> Tensor | float:
        return sum(values) / len(values)

    def _log_metrics(self, prefixes: str | tuple[str, ...], step: int) -> None:
        if not self.has_listeners:
            return
        values = {name: value for name, value in self.metrics.items() if name.startswith(prefixes)}
        values["step"] = step  # Lightning gives the loggers this in place of its own count.
        # Lightning would copy a plain number to the device and back, but leaves a tensor on the host.
        self.log_dict({name: torch.tensor(float(value)) for name, value in values.items()})
