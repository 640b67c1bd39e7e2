"""What happens between epochs: stopping, checkpoints and the progress bar."""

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
GRACE_SECONDS = 10.0  # for the epoch to end, after a signal
# A stage that has run to its end is saved only if running it again would take ten times as long as writing
# it, at some 300 MB a second; or if writing it takes next to no time.
_BYTES_PER_SECOND_AT_STAKE = 30 * 2**20
_SMALL_BYTES = 16 * 2**20


class EpochEnd(Callback):
    """First among the callbacks, so that the others see the epoch's metrics."""

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.close_epoch()


class BestEpoch(Callback):
    """Early stopping that, unlike Lightning's, goes back to the best weights."""

    def __init__(self, patience: int, validator: Validator) -> None:
        self.patience = patience
        self.validator = validator
        self.best: dict[str, Any] = {"error": float("inf")}

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if (value := module.metrics.get(self.validator.objective)) is None:
            return
        error = -value if self.validator.higher_is_better else value
        epoch = module.progress.epochs
        best = self.best["error"]
        if error < best:
            self.best = {"error": error, "epoch": epoch, "weights": copy.deepcopy(module.state_dict())}
        # A small validation set wavers; only a clear loss is worth giving up the later epochs for.
        elif epoch - self.best["epoch"] >= self.patience and error > best + 0.005 * abs(best):
            module.load_state_dict(self.best["weights"])
            module.progress.kept_epoch, trainer.should_stop = self.best["epoch"], True

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict


class Stopping(Checkpoint):
    """Decides, for all processes at once, whether an epoch was the last, and saves the stage to resume from.

    It saves by elapsed time, since an epoch may take a millisecond or a minute. Ctrl-C or SIGTERM lets the
    epoch finish, so that a whole state is saved; a second signal, or a long epoch, ends it at once.
    """

    def __init__(self, path: Path | None, every_seconds: float, time_limit: float | None) -> None:
        self.path, self.every_seconds, self.time_limit = path, every_seconds, time_limit
        self._alarm: threading.Timer | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._started = self._saved_at = time.monotonic()
        if self.path and threading.current_thread() is threading.main_thread():
            for kind in STOP_SIGNALS:  # only now, to come after Lightning's own handlers
                signal.signal(kind, self._on_signal)

    def _on_signal(self, kind: int, frame: FrameType | None) -> None:
        if self._alarm:
            raise KeyboardInterrupt
        self._alarm = threading.Timer(GRACE_SECONDS, signal.raise_signal, [kind])
        self._alarm.daemon = True
        self._alarm.start()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        progress, now = module.progress, time.monotonic()
        is_late = self.time_limit is not None and now - self._started >= self.time_limit
        flags = [trainer.should_stop, module.stage.converged(), is_late, self._alarm is not None]
        is_stopped, has_converged, is_late, is_interrupted = any_process(flags, module.device)
        progress.is_finished = is_stopped or has_converged
        progress.kept_epoch = progress.kept_epoch or (progress.epochs if is_stopped else None)
        trainer.should_stop = progress.is_finished or is_late
        if is_interrupted or now - self._saved_at >= self.every_seconds:
            self._save(trainer)
        if is_interrupted:
            wait_for_all(module.device)  # or the launcher might end the first process while it saves
            raise KeyboardInterrupt

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self._is_worth_saving(module):
            self._save(trainer)
        if self._alarm:  # the signal came after the last epoch's end
            self._alarm.cancel()
            raise KeyboardInterrupt

    def _is_worth_saving(self, module: Any) -> bool:
        """Whether to save a stage that has ended. One that was cut short always is, so that it can go on."""
        is_complete = module.progress.is_finished or module.progress.epochs >= module.stage.epochs
        if not self.path or not is_complete or self.path.exists():
            return True
        n_bytes = sum(tensor.nbytes for tensor in module.state_dict().values())
        return n_bytes < _SMALL_BYTES or n_bytes < _BYTES_PER_SECOND_AT_STAKE * module.progress.seconds

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if self._alarm:
            self._alarm.cancel()

    def _save(self, trainer: Trainer) -> None:
        if self._alarm:
            self._alarm.cancel()
        if self.path:
            with phase("checkpoints"):
                trainer.save_checkpoint(self.path, weights_only=False)
            self._saved_at = time.monotonic()


class EpochBar(ProgressBar):
    """One bar per stage, on standard error. Lightning's own counts steps, of which most epochs have one."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._bar = tqdm(
            desc=module.key,
            initial=module.progress.epochs,
            total=trainer.max_epochs,
            unit="epoch",
            mininterval=0.1 if sys.stderr.isatty() else 10,
        )

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        names = [
            name
            for prefix in ("val/rmse", "val/ndcg", f"{module.stage.name}/")
            for name in module.metrics
            if name.startswith(prefix)
        ]
        shown = {
            name.removeprefix(f"{module.stage.name}/"): f"{module.metrics[name]:.4g}" for name in names[:3]
        }
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._bar.close()
