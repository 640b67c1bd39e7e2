"""The options of `lightning.Trainer` that mean something for a model's stages."""

import re
from datetime import timedelta
from typing import Annotated, Literal

from lightning import Callback
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import Profiler
from pydantic import Field, NonNegativeFloat, PositiveInt

from recmodels.errors import require
from recmodels.models.registry import Recipe
from recmodels.settings import Settings, setting

GRADIENT_OPTIONS = "precision", "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"
Share = Annotated[float, Field(ge=0, le=1)]


class TrainerSettings(Settings):
    """Limits apply to each stage."""

    max_epochs: PositiveInt | Literal[-1] | None = setting(None, "Most epochs of a stage.")
    min_epochs: PositiveInt | None = setting(None, "Epochs before which a stage is not stopped early.")
    max_steps: PositiveInt | Literal[-1] = setting(-1, "Most steps of a stage.")
    max_time: str | timedelta | dict[str, int] | None = setting(
        None, "Most time for a stage, as DD:HH:MM:SS."
    )
    limit_train_batches: PositiveInt | Annotated[Share, Field(gt=0)] | None = setting(
        None, "Steps in an epoch, or their share."
    )
    limit_val_batches: Share | None = setting(None, "0 turns validation off.")
    check_val_every_n_epoch: PositiveInt = setting(1, "Epochs between validations.")
    fast_dev_run: bool | PositiveInt = setting(False, "Run one step of each stage.")
    deterministic: bool | Literal["warn"] | None = setting(
        None, "Use only PyTorch's deterministic algorithms."
    )
    profiler: Literal["simple", "advanced", "pytorch"] | Profiler | None = setting(
        None, "Lightning's profiler."
    )
    precision: Literal[32, "32", "32-true", "bf16-mixed", "16-mixed"] | None = setting(
        None, "Of gradient stages, as `bf16-mixed`. Solvers, validation and serving stay in float32."
    )
    gradient_clip_val: NonNegativeFloat | None = setting(None, "Where gradient stages clip their gradients.")
    gradient_clip_algorithm: Literal["norm", "value"] | None = setting(None, "What is clipped; null is norm.")
    accumulate_grad_batches: PositiveInt = setting(1, "Batches in a step of a gradient stage.")
    log_every_n_steps: PositiveInt | None = setting(
        None, "For your own callbacks; metrics are logged each epoch."
    )
    callbacks: Callback | list[Callback] | tuple[Callback, ...] | None = setting(None, "Lightning callbacks.")
    logger: bool | Logger | list[Logger] | tuple[Logger, ...] | None = setting(None, "Lightning loggers.")

    def model_post_init(self, context: object) -> None:
        require(
            not isinstance(self.max_time, str) or re.fullmatch(r"\d+(:\d\d){3}", self.max_time.strip()),
            f"max_time must be DD:HH:MM:SS, as in 00:00:05:00 for five minutes, not {self.max_time!r}.",
        )

    def check_use(self, *recipes: Recipe | None) -> None:
        """Refuse an option of gradient stages if none of a run's models has one."""
        if any(recipe and recipe.learns_by_gradients for recipe in recipes):
            return
        for name, is_idle, idle in (
            ("precision", self.precision in (None, 32, "32", "32-true"), "32"),
            ("gradient_clip_val", not self.gradient_clip_val, "null"),
            ("gradient_clip_algorithm", not self.gradient_clip_algorithm, "null"),
            ("accumulate_grad_batches", self.accumulate_grad_batches == 1, "1"),
        ):
            require(
                is_idle,
                f"trainer.{name} must be {idle} here. It is for models that learn by autograd, "
                "and this run has only solvers, which set their own parameters or gradients in float32.",
            )

    @property
    def seconds(self) -> float | None:
        return None if self.max_time is None else Timer(self.max_time).time_remaining()

    @property
    def callback_list(self) -> list[Callback]:
        return [self.callbacks] if isinstance(self.callbacks, Callback) else list(self.callbacks or ())

    @property
    def logger_list(self) -> list[Logger]:
        """`True` is the run's own TensorBoard, which only the command has."""
        if isinstance(self.logger, Logger):
            return [self.logger]
        return [] if self.logger is True else list(self.logger or ())
