"""Top-N lists on real data with default settings, and what sources, counts and times are worth to them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import recmodels
from benchmarks.datasets import lastfm_plays, ml100k, ml100k_fold, read_frame, real_data
from benchmarks.harness import DEVICE, cpu_timed, in_fresh_process, peak_gb, run_tables, show
from recmodels.data.io.reading import Source
from recmodels.data.preparation import Fold, folds
from recmodels.data.splits import Split
from recmodels.models.registry import recipe
from recmodels.serving.recommender import Recommender
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop

GOWALLA = "Gowalla, recall@20"
PLAYS = "Last.fm plays, random"
U1 = "ML-100K u1, no times"
_RETRIEVED = 200


class Task(NamedTuple):
    """The default model for a data set, and a function that reads and splits that data."""

    model: str
    fold: Callable[[], Fold]


def _split(source: Source, kind: str) -> Fold:
    return next(folds(recmodels.read(source), Split(kind=kind)))


def _given(train: Source, test: Source) -> Fold:
    return next(folds(recmodels.read(train), Split(), test=recmodels.read(test)))


def _real(file: str, kind: str) -> Callable[[], Fold]:
    return lambda: _split(real_data() / file, kind)


def _undated_u1() -> Fold:
    return _given(*(rows.drop(columns="time") for rows in ml100k_fold()))


def _gowalla() -> Fold:
    return _given(real_data() / "gowalla/train.csv.gz", real_data() / "gowalla/test.csv.gz")


TASKS = {
    "ML-100K, by time": Task("svdpp", lambda: _split(ml100k() / "u.data", "temporal")),
    "MovieTweetings, by time": Task("svdpp", _real("movietweetings/ratings.dat", "temporal")),
    "ml-latest-small, by time": Task("svdpp", _real("ml-latest-small/ratings.csv", "temporal")),
    "ML-100K, last basket": Task("svdpp", lambda: _split(ml100k() / "u.data", "last")),
    "Amazon Beauty, last basket": Task("hybrid", _real("amazon-beauty/events.csv.gz", "last")),
    U1: Task("svdpp", _undated_u1),
    "ml-latest-small, random": Task("svdpp", _real("ml-latest-small/ratings.csv", "random")),
    PLAYS: Task("hybrid", lambda: _split(lastfm_plays(), "random")),
    GOWALLA: Task("hybrid", _gowalla),
}


def _fit(model: str, fold: Fold, **hybrid_settings: Any) -> Recommender:
    """The settings go to the hybrid, whether that is the model or a rating model's exposure model."""
    if model == "hybrid":
        return fit_fold(recipe(model, **hybrid_settings), fold, Loop(), DEVICE)
    return fit_fold(recipe(model), fold, Loop(), DEVICE, hybrid_settings or "auto")


def _quality(task_name: str, model: Recommender, fold: Fold) -> dict[str, float]:
    """Return the task's metric for the model's lists and for those of the baselines."""
    metric = "recall@20" if task_name == GOWALLA else "ndcg@10"
    found = recmodels.evaluate(model, fold.test, k=int(metric.partition("@")[2]))
    baselines = {name: found.get(f"test/{name}/{metric}", np.nan) for name in ("trending", "popular")}
    return {"lists": found[f"test/{metric}"], **baselines}


def _quality_and_cost(task_name: str) -> dict[str, object]:
    task = TASKS[task_name]
    fold = task.fold()
    model, seconds = cpu_timed(partial(_fit, task.model, fold))
    cost = {"fit CPU s": seconds, "peak GB": peak_gb()}
    return {"task": task_name, "model": task.model, **_quality(task_name, model, fold), **cost}


def accuracy() -> None:
    show("nDCG@10", [in_fresh_process(_quality_and_cost, task_name) for task_name in TASKS])


def sources() -> None:
    """Each model is added to the hybrid's own sources. The table `accuracy` has the figures without any."""
    rows = []
    for task_name in U1, "ML-100K, last basket", "ml-latest-small, random", PLAYS:
        task = TASKS[task_name]
        fold = task.fold()
        dpf = {"name": "dpf", "periods": 1} if fold.training.rows.times is None else "dpf"
        without = _quality(task_name, _fit(task.model, fold), fold)["lists"]
        row = {"task": task_name}
        for label, source in {"dpf": dpf, "r_crbm": "r_crbm", "ials": "ials"}.items():
            model = _fit(task.model, fold, sources=[source])
            row[label] = _quality(task_name, model, fold)["lists"] - without
        rows.append(row)
    show("The change of nDCG@10 with one more source", rows)


def retrieval() -> None:
    """The search of the exported vectors is exact, as FAISS's IndexFlatIP's is, and leaves seen items in."""
    rows = []
    for task_name in U1, "ML-100K, by time", PLAYS:
        task = TASKS[task_name]
        model = _fit(task.model, task.fold())
        tables = model.factors()
        users = tables["retrieval_users"].set_index("user")
        items = tables["retrieval_items"].set_index("item")
        ranks = (users @ items.T).rank(axis=1, ascending=False).stack()
        lists = model.recommend(users.index)  # A user with no training rows has no vector.
        found = ranks[pd.MultiIndex.from_frame(lists[["user", "item"]])] <= _RETRIEVED
        rows.append({"task": task_name, "fraction": found.mean()})
    show(f"The top 10 items that are among {_RETRIEVED} retrieved", rows)


def baselines() -> None:
    """`ials` and `ease` alone. Shuffling the play counts shows what weighting by them is worth."""
    train, test = recmodels.split(lastfm_plays(), "random")
    shuffled_counts = np.random.default_rng(0).permutation(train["rating"])
    splits = {task_name: TASKS[task_name].fold() for task_name in (PLAYS, U1, GOWALLA)}
    splits[f"{PLAYS}, counts shuffled"] = _given(train.assign(rating=shuffled_counts), test)
    rows = []
    for task_name, fold in splits.items():
        figures = {name: _quality(task_name, _fit(name, fold), fold)["lists"] for name in ("ials", "ease")}
        rows.append({"task": task_name, **figures})
    show("nDCG@10 of ials and ease", rows)


def coarse_times() -> None:
    """The hybrid on ML-100K as clicks. The rows are split once, by their true times."""
    train, test = recmodels.split(read_frame(ml100k() / "u.data").drop(columns="rating"), "temporal")
    variants = {
        "seconds": train,
        "months": train.assign(time=train["time"].dt.to_period("M").dt.start_time),
        "one date": train.assign(time=pd.Timestamp("2024-01-01")),
        "none": train.drop(columns="time"),
    }
    figures = {
        label: recmodels.evaluate(recmodels.fit("hybrid", rows), test)["test/ndcg@10"]
        for label, rows in variants.items()
    }
    show("nDCG@10, by the times in the training rows", [figures])


if __name__ == "__main__":
    run_tables(__doc__, accuracy, sources, retrieval, baselines, coarse_times)
