"""On generated data: growth from 1M to 10M ratings, memory on a wide table, and lists for everyone."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, Trainer

import recmodels
from benchmarks.calls import DEFAULT_MODEL, MODELS
from benchmarks.harness import DEVICE, SHAPES, clock, command_cost, in_fresh_process, peak_gb, show, timed
from recmodels.data.preparation import folds
from recmodels.models.registry import recipe
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings

GROWN = {"svdpp": {"rank": 31}, "r_crbm": {}, "dpf": {"rank": 32}, "tucker": {}}


class EpochTimes(Callback):
    def __init__(self) -> None:
        self.by_stage: dict[str, list[float]] = defaultdict(list)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self.start = clock()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.by_stage[module.key].append(clock() - self.start)


def epoch_cost(name: str, times_larger: int) -> tuple[float, float]:
    """Seconds for one epoch of each stage, and peak memory, with `times_larger` as many users as ML-1M."""
    n_users, n_items, n_ratings = SHAPES["ml-1m"]
    data = recmodels.generate(n_users * times_larger, n_items, n_ratings * times_larger, side_tables=False)
    training, times = next(folds(data)).training.to(DEVICE), EpochTimes()
    Loop(0, TrainerSettings(max_epochs=4), callbacks=[times]).train(recipe(name, **GROWN[name]), training)
    return sum(float(np.median(seconds)) for seconds in times.by_stage.values()), peak_gb()


def growth(models: list[str]) -> None:
    rows = []
    for name in models or GROWN:
        (time_1, gb_1), (time_10, gb_10) = (in_fresh_process(epoch_cost, name, size) for size in (1, 10))
        rows.append(
            {
                "model": name,
                "1M_s": time_1,
                "10M_s": time_10,
                "x_time": time_10 / time_1,
                "1M_gb": gb_1,
                "10M_gb": gb_10,
                "x_memory": gb_10 / gb_1,
            }
        )
    show("An epoch at 1M and at 10M ratings", rows)


def wide(models: list[str]) -> None:
    """The default model gets a whole run. Each of the others gets one fit, with its exposure model."""
    keys = ["data.path=ratings.csv", "trainer.max_epochs=2", "trainer.enable_progress_bar=false"]
    one_fit = ["split.test=0.01", "split.validation=0", "refit=false"]
    with tempfile.TemporaryDirectory() as folder:
        ratings = recmodels.generate(40_000, 60_000, 600_000, side_tables=False).to_frame()
        ratings.to_csv(Path(folder, "ratings.csv"), index=False)
        rows = []
        for name in models or MODELS:
            words = ["train", f"model={name}", *keys, *([] if name == DEFAULT_MODEL else one_fit)]
            rows.append({"model": name, **command_cost(words, Path(folder))})
    show("40,000 users x 60,000 items, 600K ratings, two epochs a stage", rows)


def lists(models: list[str]) -> None:
    data, rows = recmodels.generate(*SHAPES["ml-20m"], side_tables=False), []
    for name in models or ["svdpp"]:
        model = recmodels.fit(name, data, rank=31, trainer={"max_epochs": 1})
        for order in "relevance", "rating":
            model.recommend(1, rank_by=order)  # compiles the kernels
            seconds = timed(lambda model=model, order=order: model.recommend(rank_by=order))[1]
            rows.append({"model": name, "order": order, "seconds": seconds})
    show(f"Top-10 lists for all {len(data.users):,} users", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (growth, wide, lists)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("models", nargs="*")
    options = parser.parse_args()
    parts[options.part](options.models)
