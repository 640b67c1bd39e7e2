"""The LightningModule that runs a solver, and what all stages record."""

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
    """How far a stage has come. It is part of the stage's checkpoint."""

    epochs: int = 0
    seconds: float = 0.0
    is_finished: bool = False  # before its last epoch, for a reason other than a limit
    kept_epoch: int | None = None  # the epoch whose weights stand, if a callback stopped it early


class StageModule(LightningModule):
    """Steps `stage`, a solver of `model`. It logs `STAGE/METRIC`, and any validation metrics."""

    def __init__(
        self,
        model: Model,
        stage: Stage,
        device: torch.device,
        n_rows: int,
        key: str,
        seed: int,
        validated_epochs: int,
        is_watched: bool,
    ) -> None:
        super().__init__()
        self.to(device)
        self.model, self.stage, self.key, self.seed = model, stage, key, seed
        self.n_rows = n_rows
        self.validated_epochs = (
            validated_epochs  # of earlier stages, whose validation curve this one continues
        )
        self.is_watched = is_watched  # by a logger or a callback; logging costs as much as a small epoch
        self.automatic_optimization = isinstance(stage, GradientStage)
        self.progress = Progress()
        self.metrics: dict[str, float] = {}  # of the latest epoch
        self._pending: dict[str, list[Tensor | float]] = defaultdict(list)

    def configure_optimizers(self) -> Any:
        stage, optimizer = self.stage, self.stage.optimizer()
        if optimizer is None:
            return None
        return [optimizer], [
            LambdaLR(optimizer, lambda step: stage.decay(step / (stage.epochs * stage.steps)))
        ]

    def train_dataloader(self) -> Iterable[Any]:
        return range(self.stage.steps)

    def on_train_epoch_start(self) -> None:
        self.metrics, self._started = {}, time.perf_counter()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        place = self.seed, self.key, self.progress.epochs, batch
        with (
            torch.no_grad(),
            random.seeded(*place, device=self.device, use_global_generators=self.model.uses_global_generator),
        ):
            for name, value in self.stage.step(self.progress.epochs, batch).items():
                self._pending[f"{self.stage.name}/{name}"].append(value)
        optimizer: Any = self.optimizers()
        optimizer.step()  # with no optimizer, this only advances Lightning's count of steps
        optimizer.zero_grad()
        if schedule := self.lr_schedulers():
            schedule.step()  # type: ignore[union-attr]
        return None

    def validation_step(self, validator: Validator) -> None:
        self.stage.publish()
        for name, value in zip(validator.names, validator(self.model), strict=True):
            self._pending[name].append(value)

    def on_validation_epoch_end(self) -> None:
        self._fetch()
        self._log("val/", self.validated_epochs + self.progress.epochs + 1)

    def close_epoch(self) -> None:
        """Called before any callback sees the end of the epoch, which is before the module's own hook."""
        for name, value in self.stage.summary().items():
            self._pending[f"{self.stage.name}/{name}"].append(value)
        self._fetch()
        seconds = time.perf_counter() - self._started
        self.progress.epochs += 1
        self.progress.seconds += seconds
        self.metrics[f"ratings_per_second/{self.stage.name}"] = self.n_rows / seconds
        self._log((f"{self.stage.name}/", "ratings_per_second/"), self.progress.epochs)

    def _fetch(self) -> None:
        """All the epoch's metrics in one copy, which is the only time that the host waits for the device."""
        means = on_host({name: self._mean(values) for name, values in self._pending.items()})
        self._pending.clear()
        self.metrics |= {name: float(value) for name, value in means.items()}
        if not all(map(math.isfinite, self.metrics.values())):
            raise self.divergence(self.progress.epochs + 1)

    def _mean(self, values: list[Any]) -> Tensor | float:
        return sum(values) / len(values)

    def _log(self, prefixes: str | tuple[str, ...], step: int) -> None:
        values = {name: value for name, value in self.metrics.items() if name.startswith(prefixes)}
        if self.is_watched:
            # Lightning would copy a plain number to the device and back.
            self.log_dict(
                {name: torch.tensor(float(value)) for name, value in (values | {"step": step}).items()}
            )

    def divergence(self, epoch: int) -> UserError:
        return UserError(
            f"Training diverged in epoch {epoch} of stage {self.stage.name}. {self.stage.remedy}"
        )

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # the data is on the device already

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["progress"] = asdict(self.progress)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress(**checkpoint["progress"])
