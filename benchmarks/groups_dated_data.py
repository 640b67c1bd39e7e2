"""The dated data sets of the group benchmarks, each split by time."""

import pandas as pd

import recmodels
from benchmarks.harness import ml100k, real_data


def lastfm_events() -> pd.DataFrame:
    """One click per tag assignment. The few years before 2005 predate Last.fm's tags."""
    tags = pd.read_csv(real_data() / "lastfm" / "user_taggedartists.dat", sep="\t").query("year >= 2005")
    time = pd.to_datetime(tags[["year", "month", "day"]])
    return pd.DataFrame({"user": tags["userID"], "item": tags["artistID"], "time": time})


def movietweetings() -> pd.DataFrame:
    return recmodels.read(real_data() / "movietweetings" / "ratings.dat").to_frame()


def movielens() -> pd.DataFrame:
    return recmodels.read(ml100k() / "u.data").to_frame()


def by_time(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The first 80 % of the rows; and of the rest, the new pairs of known users and items."""
    is_past = rows["time"] < rows["time"].quantile(0.8)
    past, future = rows[is_past], rows[~is_past]
    keys = ["user", "item"]
    is_new = ~pd.MultiIndex.from_frame(future[keys]).isin(pd.MultiIndex.from_frame(past[keys]))
    return past, future[is_new & future["user"].isin(past["user"]) & future["item"].isin(past["item"])]
