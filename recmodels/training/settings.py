"""The options of `lightning.Trainer` that a user may set for a model's stages.

A stage is one phase of a model's training, with a loop of its own. It either learns by autograd, or is a
solver, such as alternating least squares, which computes its own updates.
"""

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

# These options apply only to stages that learn by autograd.
GRADIENT_OPTIONS = {"precision", "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"}

_Fraction = Annotated[float, Field(ge=0, le=1)]


class TrainerSettings(Settings):
    """Each stage runs under a Trainer of its own, so a limit such as `max_epochs` applies to each stage."""

    max_epochs: PositiveInt | Literal[-1] | None = setting(None, "The maximum number of epochs of a stage.")
    min_epochs: PositiveInt | None = setting(None, "A stage is not stopped early before this many epochs.")
    max_steps: PositiveInt | Literal[-1] = setting(-1, "The maximum number of steps of a stage.")
    max_time: str | timedelta | dict[str, int] | None = setting(
        None, "The maximum time of a stage, as DD:HH:MM:SS."
    )
    limit_train_batches: PositiveInt | Annotated[_Fraction, Field(gt=0)] | None = setting(
        None, "How many of an epoch's steps are run, as a number or a fraction."
    )
    limit_val_batches: _Fraction | None = setting(None, "0 turns off the validation after each epoch.")
    check_val_every_n_epoch: PositiveInt = setting(1, "The number of epochs between validations.")
    fast_dev_run: bool | PositiveInt = setting(False, "Run only one step of each stage.")
    deterministic: bool | Literal["warn"] | None = setting(
        None, "Use only PyTorch's deterministic algorithms."
    )
    profiler: Literal["simple", "advanced", "pytorch"] | Profiler | None = setting(
        None, "One of Lightning's profilers."
    )
    precision: Literal[32, "32", "32-true", "bf16-mixed", "16-mixed"] | None = setting(
        None,
        "The precision of stages that learn by autograd, such as `bf16-mixed`. "
        "Solvers, validation and serving stay in float32.",
    )
    gradient_clip_val: NonNegativeFloat | None = setting(
        None, "The threshold at which stages that learn by autograd clip their gradients."
    )
    gradient_clip_algorithm: Literal["norm", "value"] | None = setting(
        None, "Whether the gradient's `norm` or each `value` is clipped. Null means `norm`."
    )
    accumulate_grad_batches: PositiveInt = setting(
        1, "The number of batches in each optimizer step of a stage that learns by autograd."
    )
    log_every_n_steps: PositiveInt | None = setting(
        None, "How often your own callbacks log. The built-in metrics are logged once an epoch."
    )
    callbacks: Callback | list[Callback] | tuple[Callback, ...] | None = setting(None, "Lightning callbacks.")
    logger: bool | Logger | list[Logger] | tuple[Logger, ...] | None = setting(None, "Lightning loggers.")

    def model_post_init(self, context: object) -> None:
        if isinstance(self.max_time, str):
            require(
                re.fullmatch(r"\d+(:\d\d){3}", self.max_time.strip()),
                f"max_time must be DD:HH:MM:SS, as in 00:00:05:00 for five minutes, not {self.max_time!r}.",
            )

    def check_gradient_options(self, *recipes: Recipe | None) -> None:
        """Raise an error if an option for autograd is set, and none of the run's models learns that way.

        Each of the `recipes` is the class and the settings of one model.
        """
        if any(recipe and recipe.learns_by_gradients for recipe in recipes):
            return
        for name, has_no_effect, neutral_value in (
            ("precision", self.precision in (None, 32, "32", "32-true"), "32"),
            ("gradient_clip_val", not self.gradient_clip_val, "null"),
            ("gradient_clip_algorithm", not self.gradient_clip_algorithm, "null"),
            ("accumulate_grad_batches", self.accumulate_grad_batches == 1, "1"),
        ):
            require(
                has_no_effect,
                f"trainer.{name} must be {neutral_value} here. It is for models that learn by autograd, "
                "and this run has only solvers, which set their own parameters or gradients in float32.",
            )

    @property
    def max_seconds(self) -> float | None:
        return None if self.max_time is None else Timer(self.max_time).time_remaining()

    @property
    def callback_list(self) -> list[Callback]:
        if isinstance(self.callbacks, Callback):
            return [self.callbacks]
        return list(self.callbacks or ())

    @property
    def logger_list(self) -> list[Logger]:
        """The user's own loggers. They exclude the built-in TensorBoard logger, which `logger=True` means."""
        if isinstance(self.logger, Logger):
            return [self.logger]
        if self.logger is None or isinstance(self.logger, bool):
            return []
        return list(self.logger)
