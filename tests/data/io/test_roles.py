"""A column is never taken for what it is not, and the advice in an error leads to the right reading."""

import re

import pytest

from recmodels.data.io.reading import read, read_pairs
from recmodels.errors import UserError
from tests.data.io.support import rows

RIGHT = {"user": 1, "item": 2, "rating": 3}
MISFITS = {
    "matrix": ("2,1.5,-3.25,4\n7,0.5,2.75,1\n", "column 1 does not look like ids.*layout=matrix", None),
    "matrix of stars": ("2,5,3,4,1\n7,1,2,5,5\n", "column 3 does not look like times.*layout=matrix", None),
    "even lists": ("0 4 5 6\n1 5 7 9\n", "layout=lists", None),
    "uneven lists": ("0 4 5\n1 5\n2 4 7 9\n", "line 2 .*layout=lists", None),
    "date first": ("2024-01-02,8,40,5\n2024-01-03,9,41,3\n", "column 0 does not look like ids", RIGHT),
    "row number first": ("0,8,40,5\n1,9,41,3\n", "column 3 does not look like times", RIGHT),
    "row number and clicks": ("0,8,400\n1,9,410\n2,8,410\n", "only numbers the rows", None),
    "index and numbered header": (",0,1,2\n0,8,40,5\n1,9,41,3\n", "only numbers the columns", RIGHT),
    "category third": (
        "8,40,view,5\n9,41,buy,3\n",
        "not look like ratings.* 2 = view, buy; 3 = 5, 3",
        {"user": 0, "item": 1, "rating": 3},
    ),
    "mixed separators": ("8 40\t5\n9 41\t3\n", "several cells.*one separator", None),
    "title beside an id": (
        "user,inn_id,title,rating\n8,40,Lovely,5\n9,41,Cold,3\n",
        "'inn_id' or 'title'",
        {"item": "inn_id"},
    ),
}


@pytest.mark.parametrize("kind", MISFITS)
def test_columns_that_do_not_fit_are_refused(saved, as_train, kind):
    content, message, columns = MISFITS[kind]
    for drop_invalid in False, True:
        with pytest.raises(UserError, match=message):
            read(saved(content), drop_invalid=drop_invalid)
    if columns:
        assert rows(saved(content), columns=columns) == [[8, 40, 5], [9, 41, 3]]


@pytest.mark.parametrize(
    ("content", "options", "width"),
    [
        ("0,400,5\n1,410,3\n2,400,4\n", {}, 3),
        ("8,40,5,1700000000,web\n", {}, 4),
        ("8,40,5,05Mar2022\n", {}, 4),
        ("8,40,5,1\n", {"time_format": "s"}, 4),
        ("8,40,5,1\n", {"columns": {"time": 3}}, 4),
        ("8,40,5,1\n", {"columns": {"user": 0, "item": 1, "rating": 2}}, 3),
        ("user,title,paid\n8,Up,3\n", {}, 2),
    ],
)
def test_columns_that_fit_are_read(saved, content, options, width):
    assert len(rows(saved(content), **options)[0]) == width


def test_a_hint_names_the_unused_columns_that_could_be_the_missing_one(saved, as_train):
    path = saved("who,item,order_id,Liking,bought,note\n8,40,1,5,2024-01-02,fine\n")
    data = read(path, columns={"user": "who"})
    assert data.hint("rating").endswith(
        "'Liking' could be the rating: set data.columns='{user: who, rating: Liking}'."
    )
    assert "'bought' could be the time" in data.hint("time")
    assert read(path, columns={"user": "who", "rating": "Liking"}).hint("rating") == ""
    assert read(saved("user,item,note\n8,40,fine\n")).hint("time") == ""


def test_advice_in_python_is_python(saved):
    path = saved("user,track_id,artist_id\n8,40,50\n")
    with pytest.raises(UserError, match=re.escape("read(..., columns={'item': 'track_id'})")):
        read(path)
    with pytest.raises(UserError, match=re.escape("set columns={'item': 'track_id'}")):
        read_pairs(path)
