"""The model that is being served, and its replacement when the folder changes."""

import hashlib
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from recmodels.errors import UserError, first_line
from recmodels.server.metrics import Metrics
from recmodels.serving import saving
from recmodels.serving.recommender import Recommender, load

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_WARMED_USERS = 64


@dataclass(frozen=True)
class Version:
    """A request is answered by one of these from start to end."""

    model: Recommender
    name: str  # from the checksums of its files


class Watcher:
    """`current` is always a whole model that has answered before."""

    def __init__(self, folder: Path, device: str, metrics: Metrics) -> None:
        self.folder = folder
        self.device = device
        self.metrics = metrics
        self._files = self._file_states()
        self.current = self._loaded()
        self.fault: str | None = None  # why the folder's latest content is not served
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._is_stopped.wait(POLL_SECONDS):
            self.refresh()

    def refresh(self) -> None:
        """Switch to the folder's model, if its files have changed."""
        if (files := self._file_states()) == self._files:
            return
        self._files = files
        try:
            self.current, self.fault = self._loaded(), None
        except Exception as error:  # whatever it is, the old model can go on
            self.fault = str(error) if isinstance(error, UserError) else first_line(error)
            log.error("Still serving version %s, since the new one failed: %s", self.current.name, self.fault)
            self.metrics.reloads.labels("failed").inc()
        else:
            log.info("Now serving version %s.", self.current.name)
            self.metrics.reloads.labels("loaded").inc()

    def _file_states(self) -> list[tuple[int, int, int]] | None:
        with suppress(OSError, UserError):
            states = [(saving.find_model(self.folder) / name).stat() for name in saving.FILES]
            return [(state.st_ino, state.st_size, state.st_ctime_ns) for state in states]
        return None

    def _loaded(self) -> Version:
        while True:  # until the manifest is known to be the model's own
            manifest = self._manifest()
            model = load(self.folder, self.device)
            if manifest == self._manifest():
                _warm(model)
                return Version(model, hashlib.sha256(manifest).hexdigest()[:12])

    def _manifest(self) -> bytes:
        return (saving.find_model(self.folder) / saving.MANIFEST).read_bytes()


def _warm(model: Recommender) -> None:
    """First calls load kernels and build indexes, which no request should wait for."""
    users = model.catalogue.users.texts[:_WARMED_USERS].tolist()
    items = model.catalogue.items.texts[:1].tolist()
    model.recommend(users)
    model.recommend(users[:1])
    model.predict(pd.DataFrame({"user": users[:1], "item": items}))
    with suppress(UserError):  # some models cannot
        model.recommend_from_history(pd.DataFrame({"item": items}))
    with suppress(UserError):
        model.similar(items)
