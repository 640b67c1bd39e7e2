"""Where the real data sets are, and the tables and splits of them that several suites use."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import recmodels

Parts = tuple[pd.DataFrame, pd.DataFrame]  # the training rows and the test rows


def _folder(variable: str) -> Path:
    if not os.environ.get(variable):
        sys.exit(f"Set {variable}; docs/development.md says to what.")
    return Path(os.environ[variable])


def ml100k() -> Path:
    return _folder("RECMODELS_ML100K")


def real_data() -> Path:
    return _folder("RECMODELS_DATA")


def read_frame(path: Path) -> pd.DataFrame:
    return recmodels.read(path).to_frame()


def ml100k_fold(number: int = 1) -> Parts:
    """Return one of the five published folds of MovieLens 100K, u1 to u5."""
    return read_frame(ml100k() / f"u{number}.base"), read_frame(ml100k() / f"u{number}.test")


def lastfm_plays() -> pd.DataFrame:
    """Return each user's play count for each artist, in the column `rating`."""
    path = real_data() / "lastfm/user_artists.dat"
    return pd.read_csv(path, sep="\t", header=0, names=["user", "item", "rating"])


def lastfm_events() -> pd.DataFrame:
    """Return one dated click per tag assignment. Last.fm had no tags before 2005, so earlier dates go."""
    tags = pd.read_csv(real_data() / "lastfm/user_taggedartists.dat", sep="\t").query("year >= 2005")
    time = pd.to_datetime(tags[["year", "month", "day"]])
    return pd.DataFrame({"user": tags["userID"], "item": tags["artistID"], "time": time})


def shuffled(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.iloc[np.random.default_rng(0).permutation(len(rows))]


def known_pairs_by_time(rows: pd.DataFrame) -> Parts:
    """Train on the first 80 % of the rows, and test on the later new pairs of known users and items."""
    is_past = rows["time"] < rows["time"].quantile(0.8)
    past = rows[is_past]
    future = rows[~is_past]
    keys = ["user", "item"]
    is_new = ~pd.MultiIndex.from_frame(future[keys]).isin(pd.MultiIndex.from_frame(past[keys]))
    is_known = future["user"].isin(past["user"]) & future["item"].isin(past["item"])
    return past, future[is_new & is_known]
