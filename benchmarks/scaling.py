"""How time and memory grow with the size of generated data, and the memory of a run on a wide table."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import Callback, Trainer

import recmodels
from benchmarks.calls import DEFAULT_MODEL, MODELS
from benchmarks.harness import (
    DEVICE,
    SHAPES,
    best_time,
    clock,
    command_cost,
    in_fresh_process,
    peak_gb,
    run_tables,
    show,
)
from recmodels.data.preparation import folds
from recmodels.models.registry import recipe
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings

# A default rank grows with the data, so these are fixed.
_TRAINED = {"svdpp": {"rank": 31}, "r_crbm": {}, "dpf": {"rank": 32}, "tucker": {}}
_SERVED = ["svdpp", "ease", "item_knn", "user_knn", "wpa_fcm", "kmeans_svdpp"]


class EpochTimes(Callback):
    """Records the seconds of every epoch of a fit, by stage."""

    def __init__(self) -> None:
        self.by_stage: dict[str, list[float]] = defaultdict(list)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self.start = clock()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.by_stage[module.key].append(clock() - self.start)


def _epoch_cost(name: str, factor: int) -> tuple[float, float]:
    """Return the seconds for an epoch of every stage, and the peak memory, at `factor` times ML-1M's size."""
    n_users, n_items, n_ratings = SHAPES["ml-1m"]
    data = recmodels.generate(factor * n_users, n_items, factor * n_ratings, side_tables=False)
    training = next(folds(data)).training.to(DEVICE)
    times = EpochTimes()
    Loop(0, TrainerSettings(max_epochs=4), callbacks=[times]).train(recipe(name, **_TRAINED[name]), training)
    return sum(float(np.median(seconds)) for seconds in times.by_stage.values()), peak_gb()


def epochs() -> None:
    rows = []
    for name in _TRAINED:
        small_seconds, small_gb = in_fresh_process(_epoch_cost, name, 1)
        large_seconds, large_gb = in_fresh_process(_epoch_cost, name, 10)
        figures = {
            "s at 1M": small_seconds,
            "s at 10M": large_seconds,
            "time grows": large_seconds / small_seconds,
            "memory grows": large_gb / small_gb,
        }
        rows.append({"model": name, **figures})
    show("An epoch at 1M and at 10M ratings", rows)


def _list_seconds(name: str, rows: pd.DataFrame) -> float:
    model = recmodels.fit(name, rows, exposure="none", trainer={"max_epochs": 2})
    return best_time(model.recommend, 2)


def lists() -> None:
    """Ten times the users make ten times the output. One user who has rated everything should not matter."""
    small = recmodels.generate(1_000, 3_000, 80_000, side_tables=False).to_frame()
    large = recmodels.generate(10_000, 3_000, 800_000, side_tables=False).to_frame()
    with_heavy_user = pd.concat([small, small.drop_duplicates("item").assign(user=0)], ignore_index=True)
    rows = []
    for name in _SERVED:
        seconds = _list_seconds(name, small)
        growth = {
            "growth with 10,000 users": _list_seconds(name, large) / seconds,
            "with one heavy user": _list_seconds(name, with_heavy_user) / seconds,
        }
        rows.append({"model": name, "seconds": seconds, **growth})
    show("Lists for all of 1,000 users, among 3,000 items", rows)


def wide() -> None:
    """The default model gets a whole run. Each of the others gets one fit, with its exposure model."""
    keys = ["data.path=ratings.csv", "trainer.max_epochs=2", "trainer.enable_progress_bar=false"]
    one_fit = ["split.test=0.01", "split.validation=0", "refit=false"]
    with tempfile.TemporaryDirectory() as folder:
        ratings = recmodels.generate(40_000, 60_000, 600_000, side_tables=False).to_frame()
        ratings.to_csv(Path(folder, "ratings.csv"), index=False)
        rows = []
        for name in MODELS:
            words = ["train", f"model={name}", *keys, *([] if name == DEFAULT_MODEL else one_fit)]
            rows.append({"model": name, **command_cost(words, Path(folder))})
    show("40,000 users x 60,000 items, 600K ratings, two epochs a stage", rows)


if __name__ == "__main__":
    run_tables(__doc__, epochs, lists, wide)
