"""The Lightning callbacks that act between epochs: early stopping, checkpoints and the progress bar.

A model trains in stages, each of which is one solver with its own epochs. In every callback, `module` is the
LightningModule that runs one stage, and `module.progress` records how far it has come.
"""

import copy
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from tqdm import tqdm

from recmodels.ops.shards import any_process, wait_for_all
from recmodels.timing import phase
from recmodels.training.validation import Validator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 10.0  # After a signal, the running epoch has this long to finish.

# The metric of a small validation set is noisy, so training stops only once it is worse than its best by this
# fraction. The value is empirical: a lower one gives up later epochs that might still have improved.
_MIN_RELATIVE_WORSENING = 0.005

# A stage that ran to its end is saved only if training it again would take ten times as long as writing it,
# at about 300 MB a second, or if it is so small that writing it takes next to no time.
_MAX_BYTES_PER_TRAINING_SECOND = 30 * 2**20
_ALWAYS_SAVED_BYTES = 16 * 2**20

_MAX_BAR_METRICS = 3


class CloseEpoch(Callback):
    """Has the module collect the epoch's metrics. It must come first, so that other callbacks see them."""

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.close_epoch()


class BestEpoch(Callback):
    """Stops a stage early and, unlike Lightning's `EarlyStopping`, restores the weights of its best epoch."""

    def __init__(self, patience: int, validator: Validator) -> None:
        self.patience = patience
        self.validator = validator
        self.best: dict[str, Any] = {"error": float("inf")}

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        value = module.metrics.get(self.validator.objective)
        if value is None:  # This epoch was not validated.
            return
        error = -value if self.validator.higher_is_better else value
        epoch = module.progress.epochs
        best_error = self.best["error"]
        if error < best_error:
            self.best = {"error": error, "epoch": epoch, "weights": copy.deepcopy(module.state_dict())}
            return
        is_out_of_patience = epoch - self.best["epoch"] >= self.patience
        is_clearly_worse = error > best_error + _MIN_RELATIVE_WORSENING * abs(best_error)
        if is_out_of_patience and is_clearly_worse:
            module.load_state_dict(self.best["weights"])
            module.progress.kept_epoch = self.best["epoch"]
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict


class StopAndCheckpoint(Checkpoint):
    """Decides for all processes at once whether an epoch was the last, and saves checkpoints to resume from.

    It saves by elapsed time, since an epoch may take a millisecond or a minute. Ctrl-C or SIGTERM lets the
    epoch finish, so that a consistent state is saved. A second signal, or a long epoch, stops it at once.

    Args:
        path: The stage's checkpoint file, or None to save nothing and leave the signals alone.
        interval_seconds: The minimum time between two checkpoints.
        max_seconds: The time after which the stage stops, or None for no limit.
    """

    def __init__(self, path: Path | None, interval_seconds: float, max_seconds: float | None) -> None:
        self.path = path
        self.interval_seconds = interval_seconds
        self.max_seconds = max_seconds
        self._grace_timer: threading.Timer | None = None  # The first signal starts it.

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._started_at = time.monotonic()
        self._saved_at = self._started_at
        if self.path and threading.current_thread() is threading.main_thread():
            # Lightning has installed its own handlers by now, so these replace them.
            for stop_signal in STOP_SIGNALS:
                signal.signal(stop_signal, self._on_signal)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        now = time.monotonic()
        is_out_of_time = self.max_seconds is not None and now - self._started_at >= self.max_seconds
        is_interrupted = self._grace_timer is not None
        flags = [trainer.should_stop, module.stage.converged(), is_out_of_time, is_interrupted]
        stopped_early, has_converged, is_out_of_time, is_interrupted = any_process(flags, module.device)

        progress = module.progress
        # A limit on epochs or time does not finish a stage, since a resumed run may raise the limit.
        progress.is_finished = stopped_early or has_converged
        # `kept_epoch` is the epoch whose weights the model has after an early stop.
        if stopped_early and not progress.kept_epoch:  # A user's callback stopped it, and restored nothing.
            progress.kept_epoch = progress.epochs
        trainer.should_stop = progress.is_finished or is_out_of_time

        if is_interrupted or now - self._saved_at >= self.interval_seconds:
            self._save(trainer)
        if is_interrupted:
            wait_for_all(module.device)  # Otherwise the launcher might end the first process while it saves.
            raise KeyboardInterrupt

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self._is_worth_saving(module):
            self._save(trainer)
        if self._grace_timer:  # The signal came after the end of the last epoch.
            self._grace_timer.cancel()
            raise KeyboardInterrupt

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if self._grace_timer:
            self._grace_timer.cancel()

    def _on_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._grace_timer:
            raise KeyboardInterrupt
        # If the epoch does not end in time, the timer sends the second signal.
        self._grace_timer = threading.Timer(GRACE_SECONDS, signal.raise_signal, [signal_number])
        self._grace_timer.daemon = True
        self._grace_timer.start()

    def _is_worth_saving(self, module: Any) -> bool:
        """Say whether to save a stage that has ended. One that a limit cut short is always saved."""
        progress = module.progress
        is_complete = progress.is_finished or progress.epochs >= module.stage.epochs
        if not self.path or not is_complete or self.path.exists():
            return True
        n_bytes = sum(tensor.nbytes for tensor in module.state_dict().values())
        return n_bytes < max(_ALWAYS_SAVED_BYTES, _MAX_BYTES_PER_TRAINING_SECOND * progress.seconds)

    def _save(self, trainer: Trainer) -> None:
        if self._grace_timer:  # It must not interrupt the writing.
            self._grace_timer.cancel()
        if self.path:
            with phase("checkpoints"):
                trainer.save_checkpoint(self.path, weights_only=False)
            self._saved_at = time.monotonic()


class EpochProgressBar(ProgressBar):
    """Shows a bar of epochs on standard error. Lightning's bar counts steps, and most epochs have one."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._bar = tqdm(
            desc=module.key,  # the stage's name within the fit
            initial=module.progress.epochs,
            total=trainer.max_epochs,
            unit="epoch",
            mininterval=0.1 if sys.stderr.isatty() else 10,  # A log file keeps every update.
        )

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        stage_prefix = f"{module.stage.name}/"
        names = [
            name
            for prefix in ("val/rmse", "val/ndcg", stage_prefix)
            for name in module.metrics
            if name.startswith(prefix)
        ]
        shown = {
            name.removeprefix(stage_prefix): f"{module.metrics[name]:.4g}"
            for name in names[:_MAX_BAR_METRICS]
        }
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._bar.close()
