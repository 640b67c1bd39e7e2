"""The training loop of every model: it runs the model's stages in turn, each under a Lightning Trainer.

A stage is one solver, which improves a part of the model over some epochs. One fit trains a main model, and
may train an exposure model beside it, which predicts what a user will interact with at all.
"""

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
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger

from recmodels.data.indexed import Rows, TrainingData
from recmodels.errors import UserError
from recmodels.models.base import Model, Stage
from recmodels.models.capabilities import StartsWarm
from recmodels.models.earlier import Earlier
from recmodels.models.exposure import exposure_sizes
from recmodels.models.gradients import GradientStage
from recmodels.models.registry import Recipe
from recmodels.ops import random
from recmodels.ops.cooperation import from_first_process
from recmodels.ops.determinism import deterministic
from recmodels.ops.devices import as_current_device, has_bfloat16
from recmodels.ops.memory import keeping_freed_memory
from recmodels.ops.precision import full_precision
from recmodels.process_state import shared_by_threads
from recmodels.training.callbacks import (
    STOP_SIGNALS,
    BestEpoch,
    CloseEpoch,
    EpochProgressBar,
    StopAndCheckpoint,
)
from recmodels.training.checkpoints import ChecksummedCheckpointIO
from recmodels.training.gradient_module import GradientModule
from recmodels.training.settings import GRADIENT_OPTIONS, TrainerSettings
from recmodels.training.stage_module import Progress, StageModule
from recmodels.training.strategies import choose_strategy
from recmodels.training.user_callbacks import UserCallbacks
from recmodels.training.validation import Validator, make_validator

# The loop applies these trainer settings itself. It passes the others to Lightning as they are.
_APPLIED_BY_LOOP = {"max_epochs", "max_time", "deterministic", "callbacks", "logger"}
_PASSED_TO_LIGHTNING = TrainerSettings.model_fields.keys() - _APPLIED_BY_LOOP


@dataclass
class Loop:
    """Trains the models of one fit. With the defaults, it shows nothing and writes nothing.

    Attributes:
        seed: The seed of the initial parameters and of every random draw.
        trainer: The user's Lightning options. Their callbacks see the main model, and not the exposure model.
        progress: Whether to show a progress bar for each stage.
        objective: The `val/` metric that early stopping follows, if it can be measured after each epoch.
        callbacks: Further callbacks, which see every stage of every model.
        loggers: Further loggers. Like those of `trainer`, they see every stage.
        checkpoints: The folder of the stages' checkpoints. A stage that has one there is resumed.
        checkpoint_seconds: The time between checkpoints, or None to write none.
        dependent_checkpoints: The checkpoint folders of later fits that started from this one. They are
            deleted if this fit trains any further.
        epoch_limits: The maximum number of epochs of single stages. A key is the stage's name, with
            `exposure` and a space before it for a stage of the exposure model.
        done: The progress of each stage that has run, by the same keys.
        resumed_seconds: The time that resumed stages had taken before they were resumed.
    """

    seed: int = 0
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    progress: bool = False
    objective: str = ""
    callbacks: Sequence[Callback] = ()
    loggers: Sequence[Logger] = ()
    checkpoints: Path | None = None
    checkpoint_seconds: float | None = 60.0
    dependent_checkpoints: Sequence[Path] = ()
    epoch_limits: Mapping[str, int] = field(default_factory=dict)
    done: dict[str, Progress] = field(default_factory=dict, init=False)
    resumed_seconds: float = field(default=0.0, init=False)

    def train(
        self,
        recipe: Recipe,
        data: TrainingData,
        validation: Rows | None = None,
        role: str = "",
        earlier: Earlier | None = None,
        step_device: torch.device | None = None,
    ) -> Model:
        """Build a model and train it.

        Args:
            recipe: The model's class and settings.
            data: The training data. The model is built on its device.
            validation: Rows on which the model is measured after each epoch.
            role: Empty for the main model, or `exposure` for the exposure model.
            earlier: A trained model to start from.
            step_device: Where the epochs run, if not on the data's device. The model and the stage move there
                with only the part of the data that the stage holds, and move back afterwards.

        Returns:
            The trained model, in evaluation mode and on the data's device.
        """
        device = data.device
        step_device = step_device or device
        with (
            as_current_device(step_device),
            full_precision(),
            deterministic(step_device) if self.trainer.deterministic else nullcontext(),
            torch.inference_mode(False),
            torch.no_grad(),
            quiet_lightning(),
        ):
            # `sizes` has the data's dimensions and flags, such as `has_ratings`. That flag is cleared for an
            # exposure model whose class, or `family`, could learn from either ratings or clicks.
            sizes = exposure_sizes(recipe.family, data.sizes) if role else data.sizes
            model = recipe.build(sizes, self.seed, role).to(device)
            validator = make_validator(model, validation, data, self.objective)
            user_callbacks = UserCallbacks([] if role else self.trainer.callback_list, validator)
            loggers = [*self.loggers, *self.trainer.logger_list]
            training_view = model.training_view(data)  # An implicit-feedback model sees no ratings.
            stages = _stages(model, training_view, earlier)
            validated_epochs = 0  # Each stage's validation curve continues from those of the earlier stages.
            for index in itertools.count():
                # A model may draw random numbers while it prepares its next stage.
                with random.seeded(
                    self.seed, role, index, device=device, use_global_generators=model.uses_global_generator
                ):
                    stage = next(stages, None)
                if stage is None:
                    break
                stage_validator = validator if stage.validates else None
                is_validated = stage_validator is not None
                callbacks = [*self.callbacks, *user_callbacks.for_stage(stage.name, is_validated)]
                module_class = GradientModule if isinstance(stage, GradientStage) else StageModule
                with _moved_to(step_device, device, model, stage, stage_validator):
                    module = module_class(
                        model,
                        stage,
                        step_device,
                        n_rows=len(data.rows),
                        key=f"{role} {stage.name}".strip(),
                        seed=self.seed,
                        validated_epochs=validated_epochs,
                        has_listeners=bool(callbacks or loggers),  # If nothing reads metrics, none is logged.
                    )
                    self._run_stage(module, stage_validator, callbacks, loggers, role or "model", index)
                if is_validated:
                    validated_epochs += module.progress.epochs
                # Lightning's objects refer to each other, so they would keep these tensors alive until the
                # next garbage collection.
                del module.stage, module.model, stage
        user_callbacks.warn_of_unlogged_metrics()
        return model.eval()

    def _run_stage(
        self,
        module: StageModule,
        validator: Validator | None,
        callbacks: list[Callback],
        loggers: list[Logger],
        role: str,
        index: int,
    ) -> None:
        """Resume the stage if it has a checkpoint, run its remaining epochs, and write it into the model.

        Here `role` is `model` or `exposure`. With the stage's `index`, it names the checkpoint.
        `module.progress` records the stage's epochs and seconds so far, and whether it has finished.
        """
        path = None if self.checkpoints is None else self.checkpoints / f"{role}-{index}.ckpt"
        resume_from = None
        # In distributed training, every process follows the answer of rank 0.
        if path and from_first_process(path.exists()):
            resume_from = path
            self._restore(module, path)

        limits = (module.stage.epochs, self.trainer.max_epochs, self.epoch_limits.get(module.key))
        max_epochs = min(limit for limit in limits if limit and limit > 0)  # None and -1 mean no limit.
        if module.progress.epochs < max_epochs and not module.progress.is_finished:
            save_to = None if self.checkpoint_seconds is None else path
            # A stage with no checkpoint is new, or is replayed to the same result, so it outdates nothing.
            if save_to and resume_from:
                self._delete_later_checkpoints(save_to.parent, role, index)
            all_callbacks = self._with_built_in_callbacks(callbacks, module.stage, validator, save_to)
            validation_loader = None if validator is None else _SingleBatch(validator)
            memory_policy = keeping_freed_memory() if module.stage.keeps_freed_memory else nullcontext()
            # Lightning turns gradients on, and would leave them on.
            with memory_policy, _guarding_the_caller(), torch.set_grad_enabled(module.automatic_optimization):
                trainer = self._make_trainer(module, max_epochs, all_callbacks, loggers)
                trainer.fit(module, val_dataloaders=validation_loader, ckpt_path=resume_from)

        module.stage.publish()  # This writes into the model what the steps do not, such as an average.
        if any(tensor.isnan().any() for tensor in module.model.state_dict().values()):
            raise module.divergence_error(module.progress.epochs)
        self.done[module.key] = module.progress

    def _restore(self, module: StageModule, path: Path) -> None:
        """Load a checkpoint without a Trainer, since a stage that is already complete gets none."""
        checkpoint = ChecksummedCheckpointIO().load_checkpoint(path)
        module.load_state_dict(checkpoint["state_dict"])
        module.on_load_checkpoint(checkpoint)
        self.resumed_seconds += module.progress.seconds

    def _delete_later_checkpoints(self, folder: Path, role: str, index: int) -> None:
        """Delete the checkpoints of later stages and fits, which were built on this stage's old state."""
        for path in folder.glob(f"{role}-*.ckpt"):
            stage_index = int(path.stem.split("-")[1])
            if stage_index > index:
                path.unlink()
        for dependent in self.dependent_checkpoints:
            shutil.rmtree(dependent, ignore_errors=True)

    def _with_built_in_callbacks(
        self, callbacks: list[Callback], stage: Stage, validator: Validator | None, save_to: Path | None
    ) -> list[Callback]:
        first: list[Callback] = [CloseEpoch()]  # It collects the epoch's metrics, which the others read.
        if stage.patience and validator:
            first.append(BestEpoch(stage.patience, validator))
        if self.progress and not _has_progress_bar(callbacks):
            first.append(EpochProgressBar())
        last = StopAndCheckpoint(save_to, self.checkpoint_seconds or 0, self.trainer.max_seconds)
        return [*first, *callbacks, last]

    def _make_trainer(
        self, module: StageModule, max_epochs: int, callbacks: list[Callback], loggers: list[Logger]
    ) -> Trainer:
        device = module.device
        stage = module.stage
        uses_autograd = module.automatic_optimization
        names = _PASSED_TO_LIGHTNING if uses_autograd else _PASSED_TO_LIGHTNING - GRADIENT_OPTIONS
        options: dict[str, Any] = {
            name: value for name, value in self.trainer if name in names and value is not None
        }
        if isinstance(stage, GradientStage) and stage.prefers_bfloat16 and has_bfloat16(device):
            options.setdefault("precision", "bf16-mixed")
        return Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            strategy=choose_strategy(device, uses_autograd),
            plugins=[LightningEnvironment()],  # Distributed processes are connected already.
            max_epochs=max_epochs,
            callbacks=callbacks,
            logger=loggers or False,
            enable_progress_bar=_has_progress_bar(callbacks),
            enable_model_summary=False,
            # Validation writes tensors that the stage uses later, which inference mode would forbid.
            inference_mode=False,
            num_sanity_val_steps=0,
            **options,
        )


def train(recipe: Recipe, data: TrainingData, seed: int = 0) -> Model:
    """Train a model quietly, with no validation."""
    return Loop(seed).train(recipe, data)


def _stages(model: Model, data: TrainingData, earlier: Earlier | None) -> Iterator[Stage]:
    """Return the stages of a warm start from `earlier` if the model can make one, and else its usual ones."""
    if earlier and isinstance(model, StartsWarm):
        warm_stages = model.warm_stages(data, earlier)
        if warm_stages is not None:
            return warm_stages
    return model.stages(data)


def _has_progress_bar(callbacks: list[Callback]) -> bool:
    return any(isinstance(callback, ProgressBar) for callback in callbacks)


@contextmanager
def _moved_to(device: torch.device, home: torch.device, *modules: torch.nn.Module | None) -> Iterator[None]:
    """Move `modules` from `home` to `device` for the block, and back after it."""
    moving = torch.nn.ModuleList(module for module in modules if module is not None and device != home)
    moving.to(device)
    yield
    moving.to(home)


@dataclass(frozen=True)
class _SingleBatch:
    """A data loader whose only batch is the validator. Lightning would take a list for several loaders."""

    validator: Validator

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Validator]:
        yield self.validator


@contextmanager
def _guarding_the_caller() -> Iterator[None]:
    """Restore the signal handlers after a Trainer, and turn its exits into exceptions that can be caught.

    Lightning answers a signal by exiting, which would end a notebook's kernel, and then ignores Ctrl-C.
    """
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {stop_signal: signal.getsignal(stop_signal) for stop_signal in STOP_SIGNALS}
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    except MisconfigurationException as error:
        raise UserError(f"Lightning refuses the trainer settings: {error}") from error
    finally:
        for stop_signal, handler in handlers.items():
            signal.signal(stop_signal, signal.SIG_DFL if handler is None else handler)


@shared_by_threads
def quiet_lightning() -> Iterator[None]:
    """Silence the tips that Lightning prints for every Trainer, and its warnings about deliberate choices."""
    loggers = [logging.getLogger("lightning.pytorch"), logging.getLogger("lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        yield
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
