"""The one training loop: each stage of a model, in turn, under a Lightning Trainer."""

import itertools
import logging
import shutil
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar
from lightning.pytorch.loggers import Logger

from recmodels.data.indexed import Rows, TrainingData
from recmodels.errors import UserError, require
from recmodels.models.base import Model
from recmodels.models.capabilities import StartsWarm
from recmodels.models.earlier import Earlier
from recmodels.models.exposure import exposure_sizes
from recmodels.models.gradients import GradientStage
from recmodels.models.registry import Recipe
from recmodels.ops import random
from recmodels.ops.cooperation import from_first_process
from recmodels.ops.determinism import deterministic
from recmodels.ops.devices import as_current_device, has_bfloat16
from recmodels.ops.precision import full_precision
from recmodels.process_state import shared_by_threads
from recmodels.training.callbacks import STOP_SIGNALS, BestEpoch, EpochBar, EpochEnd, Stopping
from recmodels.training.checkpoints import CheckedFiles
from recmodels.training.gradient_module import GradientModule
from recmodels.training.settings import GRADIENT_OPTIONS, TrainerSettings
from recmodels.training.stage_module import Progress, StageModule
from recmodels.training.strategies import strategy
from recmodels.training.validation import Validator, validator

log = logging.getLogger(__name__)

_PASSED_ON = TrainerSettings.model_fields.keys() - {
    "max_epochs",
    "max_time",
    "deterministic",
    "callbacks",
    "logger",
}


@dataclass
class Loop:
    """How stages are run. With the defaults nothing is shown or written."""

    seed: int = 0
    trainer: TrainerSettings = field(default_factory=TrainerSettings)  # its callbacks see the main model only
    progress: bool = False
    objective: str = ""  # what early stopping follows, where it can be measured; see `validator`
    callbacks: Sequence[Callback] = ()  # these see every stage, as do all loggers
    loggers: Sequence[Logger] = ()
    checkpoints: Path | None = None  # stages found here are resumed
    checkpoint_seconds: float | None = 60.0  # None writes no checkpoint
    outdates: Sequence[Path] = ()  # the checkpoints of later fits, which started from this one as it stood
    epoch_limits: Mapping[str, int] = field(default_factory=dict)  # by stage
    # What was done so far: by stage, and in the parts of the run before it was resumed.
    done: dict[str, Progress] = field(default_factory=dict, init=False)
    earlier_seconds: float = field(default=0.0, init=False)

    def train(
        self,
        recipe: Recipe,
        data: TrainingData,
        validation: Rows | None = None,
        role: str = "",
        earlier: Earlier | None = None,
        steps_on: torch.device | None = None,
    ) -> Model:
        """Build a model and train it, on the device that `data` is on. `role` tells a run's models apart.

        With `steps_on`, each stage is taken there for its epochs, with only what it has kept of the data.
        """
        device, steps_on, validated_epochs = data.device, steps_on or data.device, 0
        with (
            as_current_device(steps_on),
            full_precision(),
            deterministic(steps_on) if self.trainer.deterministic else nullcontext(),
            torch.inference_mode(False),
            torch.no_grad(),
            quiet_lightning(),
        ):
            sizes = exposure_sizes(recipe.family, data.sizes) if role else data.sizes
            model = recipe.build(sizes, self.seed, role).to(device)
            measure = validator(model, validation, data, self.objective)
            theirs = _Callbacks([] if role else self.trainer.callback_list, measure)
            data_used = model.training_view(data)
            warm = (
                model.warm_stages(data_used, earlier) if earlier and isinstance(model, StartsWarm) else None
            )
            stages = warm or model.stages(data_used)
            for number in itertools.count():
                with random.seeded(
                    self.seed, role, number, device=device, use_global_generators=model.uses_global_generator
                ):
                    if (stage := next(stages, None)) is None:
                        break
                check = measure if stage.validates else None
                callbacks = [*self.callbacks, *theirs.for_stage(stage.name, check)]
                loggers = [*self.loggers, *self.trainer.logger_list]
                key, is_watched = f"{role} {stage.name}".strip(), bool(callbacks or loggers)
                kind = GradientModule if isinstance(stage, GradientStage) else StageModule
                with _taken_to(steps_on, device, model, stage, check):
                    module = kind(
                        model, stage, steps_on, len(data.rows), key, self.seed, validated_epochs, is_watched
                    )
                    self._run(module, check, callbacks, loggers, role or "model", number)
                validated_epochs += module.progress.epochs if check else 0
                # Lightning's objects refer to each other, and would keep these tensors until a collection.
                del module.stage, module.model, stage
        theirs.report_unused()
        return model.eval()

    def _run(
        self,
        module: StageModule,
        validation: Validator | None,
        callbacks: list[Callback],
        loggers: list[Logger],
        role: str,
        number: int,
    ) -> None:
        stage, options = module.stage, self.trainer
        path = self.checkpoints and self.checkpoints / f"{role}-{number}.ckpt"
        resumed = path if path and from_first_process(path.exists()) else None
        if resumed:
            checkpoint = CheckedFiles().load_checkpoint(resumed)
            module.load_state_dict(checkpoint["state_dict"])
            module.on_load_checkpoint(checkpoint)
            self.earlier_seconds += module.progress.seconds

        limits = stage.epochs, options.max_epochs, self.epoch_limits.get(module.key)
        epochs = min(limit for limit in limits if limit and limit > 0)
        if module.progress.epochs < epochs and not module.progress.is_finished:
            saved = None if self.checkpoint_seconds is None else path
            if saved and resumed:  # one with no checkpoint is new, or ran to its end and is only replayed
                self._drop_later_checkpoints(saved.parent, role, number)
            has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
            by_autograd = module.automatic_optimization
            passed_on = _PASSED_ON if by_autograd else _PASSED_ON - {*GRADIENT_OPTIONS}
            chosen = {name: value for name, value in options if name in passed_on and value is not None}
            if isinstance(stage, GradientStage) and stage.prefers_bfloat16 and has_bfloat16(module.device):
                chosen.setdefault("precision", "bf16-mixed")
            # Lightning turns gradients on, and would leave them so.
            with _handlers_kept(), torch.set_grad_enabled(by_autograd):
                Trainer(
                    accelerator=module.device.type,
                    devices=[module.device.index] if module.device.type == "cuda" else 1,
                    strategy=strategy(module.device, by_autograd),
                    plugins=[LightningEnvironment()],  # a cluster's processes are connected already
                    max_epochs=epochs,
                    callbacks=[
                        EpochEnd(),
                        *([BestEpoch(stage.patience, validation)] if stage.patience and validation else []),
                        *([EpochBar()] if self.progress and not has_own_bar else []),
                        *callbacks,
                        Stopping(saved, self.checkpoint_seconds or 0, options.seconds),
                    ],
                    logger=loggers or False,
                    enable_progress_bar=self.progress or has_own_bar,
                    enable_model_summary=False,
                    inference_mode=False,  # it would poison the tensors that `publish` leaves in a stage
                    num_sanity_val_steps=0,
                    **chosen,
                ).fit(module, val_dataloaders=validation and _OneBatch(validation), ckpt_path=resumed)
        stage.publish()
        if any(tensor.isnan().any() for tensor in module.model.state_dict().values()):
            raise module.divergence(module.progress.epochs)
        self.done[module.key] = module.progress

    def _drop_later_checkpoints(self, folder: Path, role: str, number: int) -> None:
        """Later stages and fits were built on this stage as it stood, so its going on outdates them."""
        for later in folder.glob(f"{role}-*.ckpt"):
            if int(later.stem.split("-")[1]) > number:
                later.unlink()
        for outdated in self.outdates:
            shutil.rmtree(outdated, ignore_errors=True)


def train(recipe: Recipe, data: TrainingData, seed: int = 0) -> Model:
    """Train quietly, with no validation."""
    return Loop(seed).train(recipe, data)


class _Callbacks:
    """The user's callbacks. One that monitors a metric goes only to the stages that log it."""

    def __init__(self, callbacks: list[Callback], validation: Validator | None) -> None:
        self.monitors = [(callback, getattr(callback, "monitor", None)) for callback in callbacks]
        self.unused = {monitor for _, monitor in self.monitors if monitor}
        for monitor in self.unused:
            require(
                not monitor.startswith("val/") or (validation and monitor in validation.names),
                f"A callback monitors {monitor}, but "
                + (
                    f"this model logs {' and '.join(validation.names)}."
                    if validation
                    else "there are no validation rows. Pass validation= to fit, or raise split.validation."
                ),
            )

    def for_stage(self, name: str, validation: Validator | None) -> list[Callback]:
        prefixes = (f"{name}/", "val/") if validation else f"{name}/"
        self.unused = {monitor for monitor in self.unused if not monitor.startswith(prefixes)}
        chosen = [
            callback
            for callback, monitor in self.monitors
            if not monitor or monitor.startswith(prefixes) or "/" not in monitor
        ]
        for stopper in (callback for callback in chosen if isinstance(callback, EarlyStopping)):
            # It must not judge this stage by an earlier one's best.
            stopper.wait_count, stopper.best_score = (
                0,
                torch.tensor(torch.inf if stopper.mode == "min" else -torch.inf),
            )
        return chosen

    def report_unused(self) -> None:
        for monitor in (monitor for monitor in self.unused if "/" in monitor):
            log.warning("A callback monitors %s, which no stage of this model logs.", monitor)


@contextmanager
def _taken_to(device: torch.device, home: torch.device, *parts: torch.nn.Module | None) -> Iterator[None]:
    moving = torch.nn.ModuleList(part for part in parts if part is not None and device != home)
    moving.to(device)
    yield
    moving.to(home)


@dataclass(frozen=True)
class _OneBatch:
    """A data loader of one batch. Lightning would take a list for several loaders."""

    validator: Validator

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Validator]:
        yield self.validator


@contextmanager
def _handlers_kept() -> Iterator[None]:
    """Lightning answers a signal by exiting, which would end a notebook's kernel, and then ignores Ctrl-C."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {kind: signal.getsignal(kind) for kind in STOP_SIGNALS if is_main_thread}
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    except MisconfigurationException as error:
        raise UserError(f"Lightning refuses the trainer settings: {error}") from error
    finally:
        for kind, handler in earlier.items():
            signal.signal(kind, signal.SIG_DFL if handler is None else handler)


@shared_by_threads
def quiet_lightning() -> Iterator[None]:
    """Lightning greets every Trainer with tips, and warns of choices that are deliberate here."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        yield
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
