"""Holds the model that is being served, and replaces it when its folder changes."""

import hashlib
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from recmodels.errors import UserError, first_line
from recmodels.server.metrics import ServerMetrics
from recmodels.serving import saving
from recmodels.serving.recommender import Recommender, load

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_N_WARM_UP_USERS = 64  # This is enough users for the ranking to take its path for large batches.
_VERSION_NAME_LENGTH = 12


@dataclass(frozen=True)
class ModelVersion:
    """A loaded model. Each request is answered from start to end by a single version."""

    model: Recommender
    name: str  # This is the start of the hash of the manifest, which holds the checksums of all the files.


class ModelWatcher:
    """Polls a folder on a background thread, and loads the model in it whenever its files change.

    Attributes:
        current: The latest model that was loaded in full and answered its warm-up calls.
        reload_error: Why the folder's present content is not being served, or None if it is.
    """

    def __init__(self, folder: Path, device: str, metrics: ServerMetrics) -> None:
        self.folder = folder
        self.device = device
        self.metrics = metrics
        self._fingerprint = self._read_fingerprint()
        self.current = self._load()
        self.reload_error: str | None = None
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop_requested.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop_requested.wait(POLL_SECONDS):
            self.refresh()

    def refresh(self) -> None:
        """Switch to the folder's model, if its files have changed."""
        fingerprint = self._read_fingerprint()
        if fingerprint == self._fingerprint:
            return
        self._fingerprint = fingerprint
        try:
            self.current = self._load()
        except Exception as error:  # Whatever went wrong, the old model can go on serving.
            self.reload_error = str(error) if isinstance(error, UserError) else first_line(error)
            log.error(
                "Still serving version %s, since the new one failed: %s", self.current.name, self.reload_error
            )
            self.metrics.reloads.labels("failed").inc()
        else:
            self.reload_error = None
            log.info("Now serving version %s.", self.current.name)
            self.metrics.reloads.labels("loaded").inc()

    def _read_fingerprint(self) -> list[tuple[int, int, int]] | None:
        """Return the inode, size and change time of each of the model's files, or None if one is missing."""
        try:
            stats = [(saving.find_model(self.folder) / name).stat() for name in saving.FILES]
        except (OSError, UserError):
            return None
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]

    def _load(self) -> ModelVersion:
        # If the model is replaced while it loads, the manifest may be another model's, so it is loaded again.
        while True:
            manifest = self._read_manifest()
            model = load(self.folder, self.device)
            if manifest == self._read_manifest():
                _warm_up(model)
                return ModelVersion(model, hashlib.sha256(manifest).hexdigest()[:_VERSION_NAME_LENGTH])

    def _read_manifest(self) -> bytes:
        return (saving.find_model(self.folder) / saving.MANIFEST).read_bytes()


def _warm_up(model: Recommender) -> None:
    """Make the first calls, which load kernels and build indexes, so that no request has to wait for that."""
    user_ids = model.catalogue.users.strings[:_N_WARM_UP_USERS].tolist()
    item_ids = model.catalogue.items.strings[:1].tolist()
    model.recommend(user_ids)
    model.recommend(user_ids[:1])
    model.predict(pd.DataFrame({"user": user_ids[:1], "item": item_ids}))
    # Some models cannot score a history, and some cannot compare items.
    with suppress(UserError):
        model.recommend_from_history(pd.DataFrame({"item": item_ids}))
    with suppress(UserError):
        model.similar(item_ids)
