import numpy as np
import pandas as pd
import pytest

from recmodels.data.io.reading import read
from recmodels.errors import UserError
from tests.data.io.support import rows

pytestmark = pytest.mark.usefixtures("as_train")


@pytest.mark.parametrize(
    "content",
    ["mia a b\nzed\nleo b\n", "user,items\nmia,a,b\nleo,b,\n\n,,\n", "# who saw what\nmia\ta\tb\nleo\tb"],
)
def test_lists(saved, content):
    assert rows(saved(content), layout="lists") == [["mia", "a"], ["mia", "b"], ["leo", "b"]]


def test_a_column_of_lists_is_refused():
    frame = pd.DataFrame({"user": ["mia", "leo"], "item": [[4, 5], [5]]})
    for layout in "rows", "lists":
        with pytest.raises(UserError, match="one row for each"):
            read(frame, layout=layout)


NUMBERED = [[0, 0, 4], [0, 1, 2.5], [1, 0, 4]]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (",Up,Sun\nmia,4,NA\nleo,,2\n", {}, [["mia", "Up", 4], ["leo", "Sun", 2]]),
        ("who;Up;Sun\nmia;4,5;\n", {}, [["mia", "Up", 4.5]]),
        ("7,9,who\n4,,8\n", {"columns": {"user": "who"}}, [[8, 7, 4]]),
        ("7,9,userId\n4,,8\n", {}, [[8, 7, 4]]),
        ("mia,4,\nleo,3,\n", {}, [["mia", 0, 4], ["leo", 0, 3]]),
        ("4 2.5\n4 0\n", {"columns": {"user": None}, "missing": 0}, NUMBERED),
        ("2,4,2.5\n1,4,99\n1,3,99\n", {"missing": 99}, [*NUMBERED, [2, 0, 3]]),
    ],
)
def test_matrices(saved, content, options, expected):
    assert rows(saved(content), layout="matrix", **options) == expected


def test_a_pivot_table():
    pairs = pd.DataFrame(NUMBERED, columns=["user", "item", "rating"])
    assert rows(pairs.pivot(index="user", columns="item"), layout="matrix") == NUMBERED
    with pytest.raises(UserError, match="rows are items"):
        read(pairs.pivot(index="item", columns="user"), layout="matrix")


def test_a_matrix_in_memory(tmp_path):
    wide = pd.DataFrame([[4, 2.5], [4, np.nan]])
    assert rows(wide, layout="matrix", columns={"user": None}) == NUMBERED
    wide = wide.set_axis(["mia", "leo"]).set_axis(["Up", "Sun"], axis=1)
    wide.to_parquet(tmp_path / "a.parquet")
    for source in wide, tmp_path / "a.parquet":
        assert rows(source, layout="matrix") == [["mia", "Up", 4], ["mia", "Sun", 2.5], ["leo", "Up", 4]]


@pytest.mark.parametrize(
    ("layout", "content", "message"),
    [
        ("lists", "1\t4,5\n2\t5,6,7\n", "different separators"),
        ("lists", "user,item,rating\n1,4,5\n", "data.layout=rows"),
        ("lists", "item,users\n7,1,2\n", "user must come first"),
        ("lists", "1,4,5\n,6\n", "line 2, column user"),
        ("matrix", "4,2,2\n4,1,5\n", r"one id for each user.*\{user: null\}"),
        ("matrix", "who,7,9\nmia,4,5\n", "item ids or ratings"),
        ("matrix", ",a,b\nmia,4,0\nleo,0,3\n", "data.missing=0"),
        ("matrix", ",a,b\nmia,4,\nleo,2,good\n", "line 3, item b"),
        ("matrix", "movieId,1,2\n7,4,2\n", "rows are items"),
        ("matrix", ",a,a\nmia,4,2\n", "one column for each item"),
    ],
)
def test_refused(saved, layout, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(content), layout=layout)
