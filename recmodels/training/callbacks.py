"""What happens between epochs: stopping, checkpoints and the progress bar."""

import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning import Callback, Trainer
from tqdm import tqdm

from recmodels.atomic import replacing
from recmodels.training.stage_module import StageModule

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class EpochEnd(Callback):
    """Closes each epoch. It comes before the callbacks that read its metrics; the module would come after."""

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = module.close_epoch(trainer.should_stop)


class Interruption(Callback):
    """Lets Ctrl-C or SIGTERM finish the epoch, so that a whole state is saved. A second signal ends it."""

    def __init__(self) -> None:
        self.requested = False
        is_main_thread = (
            threading.current_thread() is threading.main_thread()
        )  # the only one that gets signals
        self._earlier = {kind: signal.getsignal(kind) for kind in _STOP_SIGNALS if is_main_thread}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        for kind in self._earlier:  # only now, to come after Lightning's own handlers
            signal.signal(kind, self._request)

    def _request(self, kind: int, frame: FrameType | None) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.interrupted = self.requested

    def release(self) -> None:
        for kind, handler in self._earlier.items():
            signal.signal(kind, signal.SIG_DFL if handler is None else handler)


class Checkpoint(Callback):
    """Saves a stage by elapsed time, since an epoch may take a millisecond or a minute, and when it ends."""

    def __init__(self, path: Path, every_seconds: float) -> None:
        self.path, self.every_seconds = path, every_seconds
        self._saved_at = time.monotonic()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        """Later stages were built on this one as it stood, so its going on outdates their checkpoints."""
        role, number = self.path.stem.split("-")
        for path in self.path.parent.glob(f"{role}-*.ckpt"):
            if int(path.stem.split("-")[1]) > int(number):
                path.unlink()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if time.monotonic() - self._saved_at >= self.every_seconds:
            self._save(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save(module)

    def _save(self, module: StageModule) -> None:
        with replacing(self.path) as draft, draft.open("wb") as file:
            torch.save(module.snapshot(), file)
        self._saved_at = time.monotonic()


class Progress(Callback):
    """One bar per stage, on standard error."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._bar = tqdm(
            desc=module.key,
            initial=module.epochs_done,
            total=module.epochs_done + trainer.max_epochs,
            unit="epoch",
            file=sys.stderr,
            mininterval=0.1 if sys.stderr.isatty() else 10,
        )

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        shown = {name.removeprefix(f"{module.stage.name}/"): value for name, value in module.metrics.items()}
        self._bar.set_postfix(
            {name: f"{value:.4g}" for name, value in list(shown.items())[:3]}, refresh=False
        )
        self._bar.update()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._bar.close()
