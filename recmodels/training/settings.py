"""The options of `lightning.Trainer` that mean something for stages, which update their own weights."""

import re
from datetime import timedelta
from typing import Annotated, Literal

from lightning import Callback
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import Profiler
from pydantic import Field, PositiveInt

from recmodels.errors import require
from recmodels.settings import Settings, setting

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
    precision: Literal[32, "32", "32-true"] | None = setting(None, "Factorizations fail in half precision.")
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
