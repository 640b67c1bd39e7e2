"""How well updates and warm starts keep up with a model that is trained again from the start."""

from functools import partial

import numpy as np
import pandas as pd

import recmodels
from benchmarks.datasets import ml100k_fold, real_data, shuffled
from benchmarks.harness import cpu_timed, run_tables, show
from recmodels.serving.recommender import Recommender

NIGHTS = 20
TEST_DAYS = 15
CLICK_MODELS = "hybrid", "ease", "ials"


def _metric(model: Recommender, test: pd.DataFrame, name: str = "ndcg@10") -> float:
    return recmodels.evaluate(model, test)[f"test/{name}"]


def _after_nightly_updates(name: str, log: pd.DataFrame, last_day: int) -> dict[str, object]:
    days = pd.factorize(log["time"].dt.normalize(), sort=True)[0]
    past = log[days <= last_day]
    future = log[(days > last_day) & (days <= last_day + TEST_DAYS) & log["user"].isin(past["user"])]
    keys = ["user", "item"]
    test = future[~pd.MultiIndex.from_frame(future[keys]).isin(pd.MultiIndex.from_frame(past[keys]))]

    stale = recmodels.fit(name, log[days <= last_day - NIGHTS])
    retrained, fit_seconds = cpu_timed(partial(recmodels.fit, name, past))
    updated = stale
    slowest_update = 0.0
    for day in range(last_day - NIGHTS + 1, last_day + 1):
        updated, seconds = cpu_timed(partial(updated.update, log[days == day]))
        slowest_update = max(slowest_update, seconds)
    return {
        "model": name,
        "before": _metric(stale, test),
        "updated": _metric(updated, test),
        "retrained": _metric(retrained, test),
        "slowest update / fit": slowest_update / fit_seconds,
    }


def nightly() -> None:
    """On Online Retail, averaged over three points of its year. The test rows are known users' new items."""
    path = real_data() / "online-retail/purchases.csv.gz"
    log = pd.read_csv(path, parse_dates=["time"], dtype={"item": str})
    runs = [_after_nightly_updates(name, log, day) for day in (150, 210, 270) for name in CLICK_MODELS]
    means = pd.DataFrame(runs).groupby("model", sort=False, as_index=False).mean()
    show(f"nDCG@10 after {NIGHTS} nightly updates", means.to_dict("records"))


def late_items() -> None:
    """Forty popular films arrive by update: all their rows at once, or one row each and then the rest."""
    train, test = (rows[["user", "item"]] for rows in ml100k_fold())
    films = train["item"].value_counts().index[10:90:2]
    late_rows = train[train["item"].isin(films)]
    first_rows = late_rows.groupby("item").head(1)

    def hits(model: Recommender) -> int:
        return len(model.recommend().merge(test[test["item"].isin(films)]))

    rows = []
    for name in CLICK_MODELS:
        model = recmodels.fit(name, train.drop(late_rows.index))
        figures = {
            "one update": hits(model.update(late_rows)),
            "two updates": hits(model.update(first_rows).update(late_rows.drop(first_rows.index))),
            "retrained": hits(recmodels.fit(name, train)),
        }
        rows.append({"model": name, **figures})
    show("Hits on the late films in all top-10 lists", rows)


def new_ratings() -> None:
    """An update brings most of the ratings of 13 users, of whom 4 are new. Those users are tested."""
    train, test = ml100k_fold()
    users = shuffled(train.drop_duplicates("user")).user[:13]
    is_drawn = np.random.default_rng(0).random(len(train)) < 0.7
    is_new = train.user.isin(users[:4]) | (train.user.isin(users) & is_drawn)
    test = test[test.user.isin(users)]
    stale = recmodels.fit("svdpp", train[~is_new])
    retrained, fit_seconds = cpu_timed(partial(recmodels.fit, "svdpp", train))
    updated, seconds = cpu_timed(partial(stale.update, train[is_new]))
    models = {"before": stale, "updated": updated, "retrained": retrained}
    figures = {label: _metric(model, test, "rmse") for label, model in models.items()}
    title = f"RMSE of svdpp with {is_new.mean():.1%} more rows of ML-100K u1"
    show(title, [figures | {"update / fit": seconds / fit_seconds}])


def _mean_item_cosine(first: Recommender, second: Recommender) -> float:
    ours, theirs = (
        model.factors()["items"].set_index("item").filter(regex=r"^f\d") for model in (first, second)
    )
    products = (ours * theirs).sum(axis=1)
    return float((products / np.sqrt((ours**2).sum(axis=1) * (theirs**2).sum(axis=1))).mean())


def warm_starts() -> None:
    train, test = ml100k_fold()
    train = shuffled(train)
    fit = partial(recmodels.fit, "svdpp", exposure="none")

    updated = fit(train[:20_000])
    for first_row in range(20_000, len(train), 10_000):
        updated = updated.update(train[first_row : first_row + 10_000])
    is_wrong = np.arange(len(train)) < 0.3 * len(train)
    starts = {
        "5 % fewer rows": fit(train[: int(len(train) / 1.05)]),
        "20 % fewer rows": fit(train[: int(len(train) * 0.8)]),
        "a quarter of the rows, and six updates": updated,
        "30 % of the ratings reversed": fit(
            train.assign(rating=train.rating.mask(is_wrong, 6 - train.rating))
        ),
    }
    cold, cold_seconds = cpu_timed(partial(fit, train, seed=1))
    rows = []
    for label, start in starts.items():
        warm, seconds = cpu_timed(partial(fit, train, init=start, seed=1))
        figures = {
            "RMSE over a cold fit's": _metric(warm, test, "rmse") - _metric(cold, test, "rmse"),
            "time / a cold fit's": seconds / cold_seconds,
            "item cosine": _mean_item_cosine(warm, start),
            "a cold fit's": _mean_item_cosine(cold, start),
        }
        rows.append({"start": label, **figures})
    show("svdpp with init= on ML-100K u1", rows)


if __name__ == "__main__":
    run_tables(__doc__, nightly, late_items, new_ratings, warm_starts)
