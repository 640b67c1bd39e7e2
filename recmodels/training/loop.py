"""The one training loop: each stage of a model, in turn, under a Lightning Trainer."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import Timer

from recmodels.data.indexed import Rows, TrainingData
from recmodels.errors import UserError, require, unknown_name
from recmodels.models.base import Model, Need
from recmodels.ops.devices import made_current
from recmodels.ops.precision import deterministic, full_precision
from recmodels.ops.shards import process_count
from recmodels.training.callbacks import Checkpoint, EpochEnd, Interruption, Progress
from recmodels.training.stage_module import StageModule, reseed

# The options of lightning.Trainer that mean something for stages, which update their own weights.
TRAINER_OPTIONS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "max_time",
    "limit_train_batches",
    "limit_val_batches",
    "check_val_every_n_epoch",
    "fast_dev_run",
    "deterministic",
    "profiler",
    "precision",
    "log_every_n_steps",
)
_REMEDIES: dict[Need, str] = {
    "ratings": "needs ratings, and the data has no rating column. "
    "For clicks, use ease, ials, dpf, dgd or popular.",
    "times": "needs a time column, and the data has none. Add one, or set model.periods=1.",
    "tags": "needs tags. Set data.tags_path, or pass tags= to recmodels.read.",
    "trust": "needs trust links. Set data.trust_path, or pass trust= to recmodels.read.",
}


@dataclass(frozen=True)
class Loop:
    """How stages are run. With the defaults nothing is shown or written."""

    seed: int = 0
    trainer: Mapping[str, Any] = field(default_factory=dict)  # for lightning.Trainer; limits apply per stage
    progress: bool = False
    callbacks: Sequence[Callback] = ()
    checkpoints: Path | None = None  # stages found here are resumed
    checkpoint_seconds: float | None = 60.0  # None writes no checkpoint

    def __post_init__(self) -> None:
        for name in self.trainer.keys() - TRAINER_OPTIONS:
            raise unknown_name("trainer setting", name, TRAINER_OPTIONS)
        cap = self.trainer.get("max_epochs")
        require(
            cap in (None, -1) or (type(cap) is int and cap >= 1),
            f"trainer.max_epochs must be at least 1, not {cap!r}.",
        )
        require(
            self.trainer.get("precision") in (None, 32, "32", "32-true"),
            "trainer.precision must be 32: the Cholesky factorizations fail in half precision.",
        )

    def train(self, model: Model, data: TrainingData, validation: Rows | None = None, role: str = "") -> None:
        """Train `model` in place, on the device that `data` is on. `role` tells a run's models apart."""
        check_needs(model, data)
        device = data.device
        model.to(device)
        devices = [device.index] if device.type == "cuda" else []
        with (
            made_current(device),
            full_precision(),
            deterministic() if self.trainer.get("deterministic") else nullcontext(),
            torch.random.fork_rng(devices),
            torch.no_grad(),
            quiet_lightning(),
        ):
            reseed(device, self.seed, role)
            for number, stage in enumerate(model.stages(data)):
                key = f"{role} {stage.name}".strip()
                module = StageModule(model, stage, data.scale, len(data.rows), key, self.seed)
                validates = stage.validates and model.scores_ratings
                self._run(module, (role or "model", number), device, validation if validates else None)
                reseed(device, self.seed, role, number)

    def _run(
        self, module: StageModule, place: tuple[str, int], device: torch.device, validation: Rows | None
    ) -> None:
        stage, interruption = module.stage, Interruption()
        callbacks = [interruption, EpochEnd(), *self.callbacks, *([Progress()] if self.progress else [])]
        if self.checkpoints:
            path = self.checkpoints / "{}-{}.ckpt".format(*place)
            if path.exists():
                module.resume(_read_checkpoint(path, device))
            if self.checkpoint_seconds is not None:
                callbacks.append(Checkpoint(path, self.checkpoint_seconds))

        options = dict(self.trainer)
        options.pop("deterministic", None)
        if duration := options.pop("max_time", None):
            # Asked between epochs and before `EpochEnd`, so that all processes stop together.
            callbacks.insert(0, Timer(duration, interval="epoch", verbose=False))
        cap = options.pop("max_epochs", None)
        epochs_left = (stage.epochs if cap in (None, -1) else min(stage.epochs, cap)) - module.epochs_done
        if epochs_left > 0 and not module.stopped_early:
            trainer = Trainer(
                accelerator=device.type,
                devices=[device.index] if device.type == "cuda" else 1,
                max_epochs=epochs_left,
                callbacks=callbacks,
                # A cluster's processes are connected already; see processes.py.
                plugins=[LightningEnvironment()],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                # Inference mode would poison the tensors that `publish` leaves in the model.
                inference_mode=False,
                num_sanity_val_steps=0,
                **options,
            )
            try:
                trainer.fit(module, range(stage.steps), _OneBatch(validation) if validation else None)
            except SystemExit:  # Lightning's answer to a signal, which would end a notebook's kernel
                raise KeyboardInterrupt from None
            finally:
                interruption.release()
        if module.interrupted or (interruption.requested and process_count() == 1):
            raise KeyboardInterrupt
        stage.publish()
        if any(tensor.isnan().any() for tensor in module.model.state_dict().values()):
            raise module.divergence()


def train(model: Model, data: TrainingData, seed: int = 0) -> Model:
    """Train quietly, with no validation."""
    Loop(seed).train(model, data)
    return model


def check_needs(model: Model, data: TrainingData) -> None:
    present = {"ratings": data.rows.ratings, "times": data.rows.times, "tags": data.tags, "trust": data.trust}
    for need in sorted(model.needs):
        require(present[need] is not None, f"This model {_REMEDIES[need]}")


@dataclass(frozen=True)
class _OneBatch:
    """A data loader of one batch. Lightning would take a list for several loaders."""

    rows: Rows

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Rows]:
        yield self.rows


def _read_checkpoint(path: Path, device: torch.device) -> dict[str, Any]:
    try:
        return torch.load(path, map_location=device, weights_only=True)
    except Exception as error:  # torch reports damage through many types
        raise UserError(
            f"The checkpoint {path} is damaged. Delete it and those after it, and resume."
        ) from error


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Lightning greets every Trainer with tips, and warns of choices that are deliberate here."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
