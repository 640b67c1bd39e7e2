"""Histories and lists of items, which may have one column or no rows."""

import pandas as pd
import pytest

from recmodels.data.io.reading import read_history, read_item_filter, read_pairs
from recmodels.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        "Old Mill\nSun, Moon\n007\n",
        'Item\r\nOld Mill\r\n"Sun, Moon"\r\n007',
        "price;movieId\n1;Old Mill\n2;Sun, Moon\n3;007\n",
    ],
)
def test_a_list_of_items_keeps_each_id_whole(saved, text):
    assert list(read_item_filter(saved(text))["item"]) == ["Old Mill", "Sun, Moon", "007"]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("rating,item\n4,Old Mill\n", [["new", "Old Mill", 4]]),
        ("item\nOld Mill\nNew Mill\n", [["new", "Old Mill"], ["new", "New Mill"]]),
        ("12\n15\n", [["new", 12], ["new", 15]]),
        ("al,12,4\nbo,15,2\n", [["al", 12, 4], ["bo", 15, 2]]),
    ],
)
def test_a_history_may_leave_out_the_user(saved, text, rows):
    assert read_history(saved(text)).to_frame().to_numpy().tolist() == rows


@pytest.mark.parametrize("text", ["", "user,item,rating\n"])
def test_empty_tables_are_empty(saved, text):
    assert (
        len(read_history(saved(text)).rows)
        == len(read_pairs(saved(text)))
        == len(read_item_filter(saved(text)))
        == 0
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Old Mill\nOld Town\n", [["Old Mill"], ["Old Town"]]),
        ('"Sun, Moon"\n"Salt, Sea"\n', [["Sun, Moon"], ["Salt, Sea"]]),
        ("item\nSun, Moon\n", [["Sun, Moon"]]),
        ("# sold out\n#1 Hits\n7\n", [["#1 Hits"], ["7"]]),
        ("item,user,score\n7,mia,2\n", [["mia", "7"]]),
        ("1,7\n2,7\n", [["1", "7"], ["2", "7"]]),
        ("Heat (1995)\nToy Story 2\n", [["Heat (1995)"], ["Toy Story 2"]]),
        ("mia\tSun, Moon\nmia\tUp\n", [["mia", "Sun, Moon"], ["mia", "Up"]]),
    ],
)
def test_a_filter_has_users_only_where_the_table_plainly_does(saved, text, expected):
    table = read_item_filter(saved(text))
    assert table.to_numpy().tolist() == expected
    assert list(table) == ["user", "item"][-len(expected[0]) :]


@pytest.mark.parametrize(
    "text", ["Sun, Moon\nSalt, Sea\n", "Apollo 13\nRoom 237\n", "1,7,4\n2,7,5\n", "1,7\n2,7\n9\n", "u1 i7\n"]
)
def test_a_filter_that_could_be_a_list_or_a_table_is_refused(saved, text):
    with pytest.raises(UserError, match=r"one item or several cells.*header item"):
        read_item_filter(saved(text))


def test_a_filter_may_be_a_frame_with_no_names():
    assert read_item_filter(pd.DataFrame([7, 8])).to_dict("list") == {"item": ["7", "8"]}
    assert read_item_filter(pd.DataFrame([[1, 7]])).to_dict("list") == {"user": ["1"], "item": ["7"]}


def test_pairs_with_no_header_may_have_a_time_in_third_place(saved):
    assert read_pairs(saved("1,7,2024-03-14\n"))["time"].tolist() == [pd.Timestamp("2024-03-14")]
    assert list(read_pairs(saved("1,7,4\n"))) == ["user", "item"]
