"""The one LightningModule, which runs any stage of any model."""

import copy
import math
import zlib
from collections import defaultdict
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from recmodels.data.indexed import Rows, Scale
from recmodels.errors import UserError
from recmodels.models.base import Model, Stage
from recmodels.ops.devices import on_host
from recmodels.ops.shards import any_process
from recmodels.ops.state import restore


def reseed(device: torch.device, *place: object) -> None:
    """Seed by position in the run, so that a resumed run draws what an unbroken one would."""
    seed = zlib.crc32(repr(place).encode())
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


class StageModule(LightningModule):
    """Steps a stage, validates it, stops it early, and captures all that is needed to resume it."""

    model: Model
    stage: Stage

    def __init__(self, model: Model, stage: Stage, scale: Scale, n_rows: int, key: str, seed: int) -> None:
        super().__init__()
        # Left unregistered: Lightning would move them back to the CPU after every stage.
        vars(self).update(model=model, stage=stage)
        self.automatic_optimization = False
        self.scale, self.n_rows, self.key, self.seed = scale, n_rows, key, seed
        self.epochs_done = 0
        self.stopped_early = self.interrupted = False
        self.metrics: dict[str, float] = {}  # of the latest epoch
        self._steps: dict[str, list[Tensor | float]] = defaultdict(list)
        self._best: dict[str, Any] | None = None

    def configure_optimizers(self) -> None:
        """Stages step their own optimizers, and many have none."""

    def on_train_epoch_start(self) -> None:
        reseed(self.device, self.seed, self.key, self.epochs_done)
        self.metrics = {}
        self._steps.clear()

    def training_step(self, batch: int) -> None:
        with torch.no_grad():
            for name, value in self.stage.step(self.epochs_done, batch).items():
                self._steps[f"{self.stage.name}/{name}"].append(value)
        self.optimizers().step()  # type: ignore[union-attr]  # a no-op that advances Lightning's step count

    def validation_step(self, rows: Rows) -> None:
        assert rows.ratings is not None
        self.stage.publish()
        predicted = self.scale.unstandardize(self.model.score_pairs(rows.users, rows.items, rows.times))
        errors = predicted.clamp(self.scale.low, self.scale.high) - self.scale.unstandardize(rows.ratings)
        self._steps["val/rmse"].append(errors.square().mean().sqrt())
        self._steps["val/mae"].append(errors.abs().mean())

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # the data is on the device already

    def close_epoch(self, should_stop: bool) -> bool:
        """Gather the epoch's metrics, and say whether it was the last. All processes say the same."""
        self.epochs_done += 1
        means = {name: sum(steps) / len(steps) for name, steps in self._steps.items()}
        metrics = on_host(dict(sorted(means.items(), key=lambda pair: not pair[0].startswith("val/"))))
        self.metrics = {name: float(value) for name, value in metrics.items()}
        if not all(map(math.isfinite, self.metrics.values())):
            raise self.divergence()
        is_done = self._out_of_patience() or self.stage.converged()
        self.stopped_early, self.interrupted, should_stop = any_process(
            [is_done, self.interrupted, should_stop], self.device
        )
        return self.stopped_early or self.interrupted or should_stop

    def divergence(self) -> UserError:
        stage = self.stage
        return UserError(
            f"Training diverged in epoch {self.epochs_done} of stage {stage.name}. {stage.remedy}"
        )

    def _out_of_patience(self) -> bool:
        error, patience = self.metrics.get("val/rmse"), self.stage.patience
        if error is None or patience is None:
            return False
        if self._best is None or error < self._best["error"]:
            self._best = {
                "error": error,
                "epoch": self.epochs_done,
                "weights": copy.deepcopy(self._weights()),
            }
        # A small validation set wavers; only a clear loss is worth giving up the later epochs for.
        if self.epochs_done - self._best["epoch"] < patience or error < 1.005 * self._best["error"]:
            return False
        self._restore_weights(self._best["weights"])
        return True

    def _weights(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "stage": self.stage.state_dict()}

    def _restore_weights(self, weights: dict[str, Any]) -> None:
        restore(self.model, weights["model"])
        restore(self.stage, weights["stage"])

    def snapshot(self) -> dict[str, Any]:
        optimizer = self.stage.optimizer
        return {
            "weights": self._weights(),
            "optimizer": optimizer.state_dict() if optimizer else None,
            "epochs_done": self.epochs_done,
            "stopped_early": self.stopped_early,
            "best": self._best,
        }

    def resume(self, snapshot: dict[str, Any]) -> None:
        self._restore_weights(snapshot["weights"])
        if self.stage.optimizer:
            self.stage.optimizer.load_state_dict(snapshot["optimizer"])
        self.epochs_done, self.stopped_early = snapshot["epochs_done"], snapshot["stopped_early"]
        self._best = snapshot["best"]
