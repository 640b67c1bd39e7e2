"""What attributes and times give SVD++, on new items too; and how well warm starts and updates keep up."""

import sys
import time
from collections.abc import Callable

import numpy as np
import pandas as pd

import recmodels
from benchmarks.harness import ml100k, real_data, show


def rmse(model: recmodels.Recommender, test: pd.DataFrame) -> float:
    return float(np.sqrt(((model.predict(test).score - test.rating) ** 2).mean()))


def error(train: pd.DataFrame, test: pd.DataFrame, times: bool = True, **sides: object) -> float:
    return rmse(recmodels.fit("svdpp", recmodels.read(train, **sides), times=times, exposure="none"), test)


def table(path: object) -> pd.DataFrame:
    return recmodels.read(path).to_frame()


def fold(number: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    return table(ml100k() / f"u{number}.base"), table(ml100k() / f"u{number}.test")


def shuffled(rows: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    return rows.iloc[np.random.default_rng(seed).permutation(len(rows))]


def fifths(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The last four, and the first."""
    return rows[len(rows) // 5 :], rows[: len(rows) // 5]


def ml100k_attributes() -> dict[str, pd.DataFrame]:
    return {side: pd.read_csv(ml100k() / f"{side}.csv") for side in ("items", "users")}


def accuracy() -> None:
    small, douban, sides = real_data() / "ml-latest-small", real_data() / "douban", ml100k_attributes()
    work = {
        "ML-100K u1": (fold(1), sides),
        "ml-latest-small": (fifths(shuffled(table(small / "ratings.csv"))), {"items": small / "movies.csv"}),
    }
    rows = [
        {
            "data": name,
            "neither": error(*parts, times=False),
            "times": error(*parts),
            "both": error(*parts, **own),
        }
        for name, (parts, own) in work.items()
    ]
    others = [error(*fold(number), **sides) for number in range(2, 6)]
    rows.append({"data": "ML-100K, 5 folds", "both": np.mean([rows[0]["both"], *others])})
    parts = table(douban / "train.csv.gz"), table(douban / "test.csv.gz")
    rows.append(
        {"data": "Douban, trust", "neither": error(*parts), "both": error(*parts, trust=douban / "trust.csv")}
    )
    show("RMSE with times, and with attributes too", rows)


def harm() -> None:
    sides = {
        side: rows.assign(**{side[:-1]: shuffled(rows)[side[:-1]].to_numpy()})
        for side, rows in ml100k_attributes().items()
    }
    rows = [{"work": "u1, shuffled attributes", "without": error(*fold(1)), "with": error(*fold(1), **sides)}]
    for path in ml100k() / "u.data", real_data() / "ml-latest-small/ratings.csv":
        parts = fifths(table(path).sort_values("time", ascending=False))
        rows.append(
            {
                "work": f"{path.parent.name} by time, times",
                "without": error(*parts, times=False),
                "with": error(*parts),
            }
        )
    show("RMSE with a source that cannot help", rows)


def new_items() -> None:
    small = real_data() / "ml-latest-small"
    rows = table(small / "ratings.csv")
    is_new = rows.item.isin(fifths(shuffled(rows.drop_duplicates("item")))[1].item)
    parts = rows[~is_new], rows[is_new].drop(columns="time")
    show(
        "RMSE on a fifth of the films, held out whole",
        [{"fallback": error(*parts), "attributes": error(*parts, items=small / "movies.csv")}],
    )


def cpu_timed(job: Callable[[], recmodels.Recommender]) -> tuple[recmodels.Recommender, float]:
    start = time.process_time()
    return job(), time.process_time() - start


def warm_start() -> None:
    train, test = fold(1)
    rows = []
    for more in 0.05, 0.25:
        older = recmodels.fit("svdpp", shuffled(train)[: int(len(train) / (1 + more))])
        for init in None, older:
            model, seconds = cpu_timed(lambda: recmodels.fit("svdpp", train, init=init, seed=1))  # noqa: B023
            new, old = (
                one.factors()["items"].set_index("item").filter(regex=r"^f\d") for one in (model, older)
            )
            cosines = (new * old).sum(axis=1) / np.sqrt((new**2).sum(axis=1) * (old**2).sum(axis=1))
            start = "warm" if init else "cold"
            rows.append(
                {
                    "more rows": more,
                    "start": start,
                    "rmse": rmse(model, test),
                    "CPU s": seconds,
                    "cosine": cosines.mean(),
                }
            )
    show("svdpp on ML-100K u1, from a fit on fewer rows", rows)


def update() -> None:
    """The new rows are most of those of a few users, of whom some are new."""
    train, test = fold(1)
    users = shuffled(train.drop_duplicates("user")).user[:13]
    is_new = train.user.isin(users[:4]) | (
        train.user.isin(users) & (np.random.default_rng(0).random(len(train)) < 0.7)
    )
    test, rows = test[test.user.isin(users)], []
    for name in "svdpp", "hybrid", "ease", "ials":
        older = recmodels.fit(name, train[~is_new])
        retrained, fit_seconds = cpu_timed(lambda: recmodels.fit(name, train))  # noqa: B023
        updated, seconds = cpu_timed(lambda: older.update(train[is_new]))  # noqa: B023
        metric = "test/rmse" if name == "svdpp" else "test/ndcg@10"
        models = {"before": older, "updated": updated, "retrained": retrained}
        figures = {when: recmodels.evaluate(model, test)[metric] for when, model in models.items()}
        rows.append(
            {"model": name, "metric": metric, **figures, "update CPU s": seconds, "fit CPU s": fit_seconds}
        )
    show(f"On the users of {is_new.mean():.1%} more rows of ML-100K u1", rows)


if __name__ == "__main__":
    tables = {one.__name__: one for one in (accuracy, harm, new_items, warm_start, update)}
    for chosen in sys.argv[1:] or tables:
        tables[chosen]()
