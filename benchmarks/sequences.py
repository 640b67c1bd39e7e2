"""The transformer with default settings: alone, as a source, beside RecTools' SASRec, and at scale.

The table `peer` needs the variable RECTOOLS_PYTHON. It names the interpreter of an environment that has
`rectools[torch]`, whose pinned versions differ from ours.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning import Callback, LightningModule, Trainer

import recmodels
from benchmarks import shop_data
from benchmarks.harness import DEVICE, SHAPES, command_cost, in_fresh_process, run_tables, show, timed
from benchmarks.shop_lists import last_row, next_in_session

_PEER_EPOCHS = 25, 50, 100, 150, 200
_OWN_EPOCHS = 2, 4, 6, 10, 20, None


def second_order(n_users: int = 3000, length: int = 30, n_items: int = 300) -> pd.DataFrame:
    """Generate sequences in which the classes of the last two items, and neither alone, decide the next."""
    random = np.random.default_rng(0)
    n_classes = 6
    classes = random.integers(n_classes, size=(n_users, length))
    for step in range(2, length):
        follows = random.random(n_users) < 0.8
        classes[follows, step] = (classes[:, step - 1] + classes[:, step - 2])[follows] % n_classes
    items = classes + n_classes * random.integers(n_items // n_classes, size=classes.shape)
    users, steps = np.indices(items.shape)
    rows = pd.DataFrame({"user": users.ravel(), "item": items.ravel(), "time": 10**9 + 60 * steps.ravel()})
    return rows.drop_duplicates(["user", "item"])


DATA = {"Beauty": shop_data.beauty, "ML-100K as clicks": shop_data.ml100k_clicks, "Generated": second_order}
MODELS = {
    "sasrec": ("sasrec", {}),
    "hybrid": ("hybrid", {}),
    "hybrid with sasrec": ("hybrid", {"sources": ["sasrec"]}),
}


def _quality_and_cost(data_name: str, label: str) -> dict[str, object]:
    name, settings = MODELS[label]
    if data_name == "Diginetica":
        return {"model": label, **next_in_session(name, **settings)}
    return {"model": label, **last_row(DATA[data_name](), name, **settings)}


def accuracy() -> None:
    for data_name in *DATA, "Diginetica":
        show(data_name, [in_fresh_process(_quality_and_cost, data_name, label) for label in MODELS])


def peer() -> None:
    """Each of our rows is a whole fit. Those of RecTools are points of one fit, at the same width."""
    if not (python := os.environ.get("RECTOOLS_PYTHON")):
        print("RECTOOLS_PYTHON is not set, so RecTools is left out.")
        return
    train, test = shop_data.last_rows(shop_data.ml100k_clicks())
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(Path(folder, "train.csv"), index=False)
        numbers = map(str, (64, torch.get_num_threads(), *_PEER_EPOCHS))
        subprocess.run(
            [python, "-P", Path(__file__).with_name("rectools_peer.py"), folder, *numbers], check=True
        )
        curve = pd.read_csv(Path(folder, "lists.csv")).groupby(["epochs", "seconds"])
    rows = [
        {"model": "RecTools", "epochs": epochs, "seconds": seconds, "ndcg@10": shop_data.ndcg(lists, test)}
        for (epochs, seconds), lists in curve
    ]
    data = recmodels.read(train, ordered=True)
    recmodels.fit("sasrec", data, trainer={"max_steps": 1})  # so that imports are not timed
    for epochs in _OWN_EPOCHS:
        model, seconds = timed(partial(recmodels.fit, "sasrec", data, epochs=epochs))
        quality = shop_data.ndcg(model.recommend(), test)
        rows.append(
            {"model": "sasrec", "epochs": epochs or "default", "seconds": seconds, "ndcg@10": quality}
        )
    show("ML-100K as clicks, each user's last row", rows)


def whole_run() -> None:
    """Time the command, with its three fits, on generated clicks of ML-1M's shape."""
    with tempfile.TemporaryDirectory() as folder:
        rows = recmodels.generate(*SHAPES["ml-1m"], side_tables=False).to_frame().drop(columns="rating")
        rows.to_csv(Path(folder, "log.csv"), index=False)
        words = "train", "model=sasrec", "data.path=log.csv", "data.ordered=true", "split=last"
        show(
            "A run on a million events",
            [command_cost([*words, "trainer.enable_progress_bar=false"], Path(folder))],
        )


class _EpochSeconds(Callback):
    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.seconds = module.n_rows / module.metrics["ratings_per_second/adam"]


def gpu_epoch() -> None:
    if DEVICE.type != "cuda":
        print("An epoch at ML-20M's shape needs a GPU.")
        return
    data = recmodels.generate(*SHAPES["ml-20m"], side_tables=False)
    clock = _EpochSeconds()
    recmodels.fit("sasrec", data, trainer={"max_epochs": 2, "callbacks": [clock]})
    show("The second epoch at ML-20M's shape", [{"seconds": clock.seconds}])


if __name__ == "__main__":
    run_tables(__doc__, accuracy, peer, whole_run, gpu_epoch)
