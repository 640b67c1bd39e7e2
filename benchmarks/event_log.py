"""What coarse times, updates and warm starts cost, beside a model that was trained once on clean rows."""

import sys
import time

import numpy as np
import pandas as pd

import recmodels
from benchmarks.harness import ml100k, real_data, show
from recmodels.serving.recommender import Recommender

NIGHTS = 20


def ratings(name: str) -> pd.DataFrame:
    rows = pd.read_csv(ml100k() / name, sep="\t", names=["user", "item", "rating", "time"])
    return rows.assign(time=pd.to_datetime(rows["time"], unit="s"))


def metric(model: Recommender, test: pd.DataFrame, name: str = "ndcg@10") -> float:
    return recmodels.evaluate(model, test)[f"test/{name}"]


def times() -> None:
    """The hybrid on ML-100K as clicks. The rows are cut once, by their true times or as in u1."""
    everything = ratings("u.data").drop(columns="rating")
    cuts = {
        "u1": [ratings(name).drop(columns="rating") for name in ("u1.base", "u1.test")],
        "by time": recmodels.split(everything, "temporal"),
    }
    rows = []
    for cut, (train, test) in cuts.items():
        months = train["time"].dt.to_period("M").dt.start_time
        variants = {
            "seconds": train,
            "months": train.assign(time=months),
            "one date": train.assign(time=pd.Timestamp("2024-01-01")),
            "none": train.drop(columns="time"),
        }
        found = {name: metric(recmodels.fit("hybrid", given), test) for name, given in variants.items()}
        rows.append({"test rows": cut, **found})
    show("nDCG@10, by the times in the training rows", rows)


def late_items() -> None:
    """Forty popular films arrive by update: all their rows at once, or one row each and then the rest."""
    train, test = (ratings(name)[["user", "item"]] for name in ("u1.base", "u1.test"))
    films = train["item"].value_counts().index[10:90:2]
    late = train[train["item"].isin(films)]
    firsts = late.groupby("item").head(1)

    def hits(model: Recommender) -> int:
        return len(model.recommend().merge(test[test["item"].isin(films)]))

    rows = []
    for name in "hybrid", "ease", "ials":
        model = recmodels.fit(name, train.drop(late.index))
        found = {
            "one update": hits(model.update(late)),
            "two updates": hits(model.update(firsts).update(late.drop(firsts.index))),
            "retrained": hits(recmodels.fit(name, train)),
        }
        rows.append({"model": name, **found})
    show("Hits on the late films in all top-10 lists", rows)


def nightly() -> None:
    """Online Retail, at three points of its year. It tests known users' new items of 15 more days."""
    log = pd.read_csv(
        real_data() / "online-retail/purchases.csv.gz", parse_dates=["time"], dtype={"item": str}
    )
    days = pd.factorize(log["time"].dt.normalize(), sort=True)[0]
    rows = []
    for last in 150, 210, 270:
        known = log[days <= last]
        test = log[(days > last) & (days <= last + 15) & log["user"].isin(known["user"])]
        for name in "hybrid", "ease", "ials":
            stale = model = recmodels.fit(name, log[days <= last - NIGHTS])
            start = time.process_time()
            retrained = recmodels.fit(name, known)
            fit_seconds = time.process_time() - start
            seconds = []
            for day in range(last - NIGHTS + 1, last + 1):
                start = time.process_time()
                model = model.update(log[days == day])
                seconds.append(time.process_time() - start)
            new_pairs = test.merge(known[["user", "item"]].drop_duplicates(), how="left", indicator=True)
            new_pairs = new_pairs[new_pairs.pop("_merge") == "left_only"]
            before, after, best = (metric(one, new_pairs) for one in (stale, model, retrained))
            found = {"stale": before, "updated": after, "retrained": best}
            costs = {
                "gain kept": (after - before) / (best - before),
                "update / fit": max(seconds) / fit_seconds,
            }
            rows.append({"last day": last, "model": name, **found, **costs})
    show(f"nDCG@10 after {NIGHTS} nightly updates, and the slowest one's CPU time", rows)


def warm_starts() -> None:
    train, test = ratings("u1.base").sample(frac=1, random_state=0), ratings("u1.test")

    def fit(rows: pd.DataFrame, init: Recommender | None = None) -> Recommender:
        return recmodels.fit("svdpp", rows, init=init, exposure="none")

    first, *batches = np.split(np.arange(len(train)), range(20_000, len(train), 10_000))
    updated = fit(train.iloc[first])
    for batch in batches:
        updated = updated.update(train.iloc[batch])
    is_wrong = np.arange(len(train)) < 0.3 * len(train)
    starts = {
        "nothing": None,
        "25 % of the rows, and six updates": updated,
        "30 % of the ratings reversed": fit(
            train.assign(rating=train["rating"].mask(is_wrong, 6 - train["rating"]))
        ),
    }
    rows = [
        {"start": name, "RMSE": metric(fit(train, start), test, "rmse")} for name, start in starts.items()
    ]
    show("svdpp on ML-100K u1", rows)


def main() -> None:
    """Arguments may name some of the tables."""
    tables = {table.__name__: table for table in (times, late_items, nightly, warm_starts)}
    for name in [name for name in sys.argv[1:] if name in tables] or tables:
        tables[name]()


if __name__ == "__main__":
    main()
