"""Markers for "unrated", and ratings far outside the scale."""

import numpy as np
import pandas as pd
import pytest

from recmodels.data.io.reading import read, read_history
from recmodels.errors import UserError
from tests.data.io.support import rows

pytestmark = pytest.mark.usefixtures("as_train")
RANDOM = np.random.default_rng(0)


def rated(values):
    return pd.DataFrame({"user": 1, "item": range(len(values)), "rating": values})


@pytest.mark.parametrize(
    ("cell", "missing"), [("-1", -1), ("-1.0", "-1"), ("?", "?"), ("", ""), ("n/a", [0, "N/A"])]
)
def test_unrated_rows_are_dropped_and_counted(saved, cell, missing):
    data = read(
        saved(f"user,item,rating\nmia,a,4\nleo,b,{cell}\nmia,c,{cell}\n"), missing=missing, scale=(1, 5)
    )
    assert data.to_frame().to_numpy().tolist() == [["mia", "a", 4]]
    assert (len(data.users), len(data.items)) == (1, 1)
    assert "Dropped 2 unrated rows" in repr(data)


def test_a_marker_excuses_no_other_cell():
    assert rows(rated([4, np.nan, -0.1]), missing=[np.nan, -0.1]) == [[1, 0, 4]]
    with pytest.raises(UserError, match="row 1 "):
        read(rated([4, np.nan, 0]), missing=0)


def test_a_history_may_be_all_unrated():
    assert len(read_history(rated([0, 0]), missing=0).rows) == 0


@pytest.mark.parametrize(
    ("usual", "strays"),
    [
        ([5, 4, 2, 5, 1, 4], [9999]),
        (RANDOM.integers(1, 6, 500), [55, -999, 404]),
        ([5] * 480 + [1] * 20, [9999]),
        (RANDOM.integers(0, 2, 500), [255]),
        (RANDOM.uniform(-10, 10, 300).round(2), [99] * 200),
        (RANDOM.integers(20, 101, 500), [9999]),
    ],
)
def test_values_far_outside_the_scale_are_refused_until_settled(saved, usual, strays):
    path = saved(rated([*usual, *strays]).to_csv(index=False))
    with pytest.raises(
        UserError, match=rf"line {len(usual) + 2}, .*'{strays[0]}.*data.missing=.*data.scale="
    ):
        read(path)
    assert len(read(path, missing=strays).rows) == len(usual)
    assert len(read(path, scale=(-999, 9999)).rows) == len(usual) + len(strays)


@pytest.mark.parametrize(
    "counts",
    [
        [1] * 500 + [800, 9999],
        [5, 7, 2, 13, 6, 98],
        [1] * 300 + [2] * 200 + [5000],
        np.ceil(RANDOM.pareto(1, 5000) + 1),
        np.ceil(RANDOM.lognormal(1, 1.2, 5000)),
        np.ceil(RANDOM.lognormal(6, 2, 5000)),
        [*RANDOM.integers(0, 101, 500), 99],
    ],
)
def test_long_tails_are_kept(counts):
    assert read(rated(counts)).rows.ratings.max() == max(counts)


def test_a_column_that_is_named_as_a_count_has_no_limit():
    plays = rated([3, 4, 2, 5, 4, 9999]).rename(columns={"rating": "play_count"})
    assert read(plays).rows.ratings.max() == 9999
