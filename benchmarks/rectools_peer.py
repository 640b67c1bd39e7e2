"""RecTools' SASRec, as a script for an environment of its own. `sequences` calls it, and scores its lists.

Its arguments are a folder that holds train.csv, the width, the number of threads, and the epochs to stop at.
"""

import logging
import sys
import time
import warnings
from pathlib import Path

import pandas as pd
import torch
from pytorch_lightning import Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def trainer() -> Trainer:
    return Trainer(
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
    )


def main() -> None:
    folder = Path(sys.argv[1])
    width, threads, *stops = map(int, sys.argv[2:])
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(threads)
    seed_everything(0)
    rows = pd.read_csv(folder / "train.csv")
    # The rows are in order, and RecTools goes by times alone.
    table = {
        Columns.User: rows.user,
        Columns.Item: rows.item,
        Columns.Datetime: pd.to_datetime(rows.index, unit="s"),
    }
    dataset = Dataset.construct(pd.DataFrame(table).assign(**{Columns.Weight: 1}))
    model = SASRecModel(n_factors=width, get_trainer_func=trainer)
    seconds = 0.0
    done = 0
    found = []
    for epochs in stops:
        start = time.perf_counter()
        model.fit_partial(dataset, min_epochs=epochs - done, max_epochs=epochs - done)
        seconds += time.perf_counter() - start
        done = epochs
        lists = model.recommend(rows.user.unique(), dataset, k=10, filter_viewed=True)
        found.append(lists.assign(epochs=epochs, seconds=seconds))
    pd.concat(found).rename(columns={Columns.User: "user", Columns.Item: "item"}).to_csv(folder / "lists.csv")


if __name__ == "__main__":
    main()
