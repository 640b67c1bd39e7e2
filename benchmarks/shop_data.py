"""Shops' logs, split as they are for the published figures, and the metrics that go with each."""

import gzip

import numpy as np
import pandas as pd

import recmodels
from benchmarks.datasets import ml100k, real_data
from recmodels.data.interactions import Interactions
from recmodels.serving.recommender import Recommender

_FIRST_TEST_ID = 10**7  # larger than any training session's id, so that the model knows no test session


def last_rows(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split off each user's last row as the test rows. Rows with equal times are put in a random order."""
    rows = rows.sample(frac=1, random_state=0).sort_values("time", kind="stable", ignore_index=True)
    is_last = ~rows.duplicated("user", keep="last")
    return rows[~is_last], rows[is_last]


def beauty() -> pd.DataFrame:
    return pd.read_csv(real_data() / "amazon-beauty/events.csv.gz").rename(columns={"timestamp": "time"})


def beauty_titles() -> pd.DataFrame:
    return pd.read_csv(real_data() / "amazon-beauty/items.csv.gz")


def ml100k_clicks() -> pd.DataFrame:
    return pd.read_csv(ml100k() / "u.data", sep="\t", names=["user", "item", "time"], usecols=[0, 1, 3])


def online_retail() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The test rows are all that known users buy in the last 30 days."""
    rows = pd.read_csv(real_data() / "online-retail/purchases.csv.gz", parse_dates=["time"])
    is_late = rows.time > rows.time.max() - pd.Timedelta(days=30)
    return rows[~is_late], rows[is_late & rows.user.isin(rows.user[~is_late])]


def _sessions(part: str) -> list[list[int]]:
    with gzip.open(real_data() / f"diginetica/{part}.txt.gz", "rt") as lines:
        return [[*map(int, line.split()[1:])] for line in lines]


def _as_rows(sessions: list[list[int]], first_id: int = 0) -> pd.DataFrame:
    users = first_id + np.repeat(np.arange(len(sessions)), [*map(len, sessions)])
    return pd.DataFrame({"user": users, "item": np.concatenate(sessions)})


def diginetica() -> Interactions:
    return recmodels.read(_as_rows(_sessions("train")), ordered=True)


def on_diginetica(model: Recommender) -> dict[str, float]:
    """Predict the next item after every prefix of a test session, from that prefix alone."""
    cases = [(items[:step], items[step]) for items in _sessions("test") for step in range(1, len(items))]
    prefixes, targets = zip(*cases, strict=True)
    lists = model.recommend_from_history(_as_rows(list(prefixes), _FIRST_TEST_ID), k=20)
    ranks = lists["rank"][lists.item == np.array(targets)[lists.user - _FIRST_TEST_ID]]
    return {"hit_rate@20": len(ranks) / len(cases), "mrr@20": (1 / ranks).sum() / len(cases)}


def ndcg(lists: pd.DataFrame, test: pd.DataFrame) -> float:
    """Return the mean nDCG of top-10 lists over the users of `test`."""
    discounts = 1 / np.log2(np.arange(2, 12))
    hits = lists.merge(test[["user", "item"]].drop_duplicates())
    n_relevant = test.groupby("user").item.nunique().clip(upper=10)
    ideal = discounts.cumsum()[n_relevant[hits.user] - 1]
    return float((discounts[hits["rank"] - 1] / ideal).sum() / len(n_relevant))


def long_tail(n_rows: int = 500_000) -> pd.DataFrame:
    """Generate clicks on a large catalogue, in which most items have only one to three rows."""
    random = np.random.default_rng(0)
    popularity = np.arange(1, n_rows * 0.48) ** -0.8
    activity = random.lognormal(size=n_rows // 10)
    users = random.choice(len(activity), n_rows, p=activity / activity.sum())
    items = random.choice(len(popularity), n_rows, p=popularity / popularity.sum())
    return pd.DataFrame(
        {"user": users, "item": items, "time": 16 * 10**8 + random.integers(3 * 10**7, size=n_rows)}
    )
