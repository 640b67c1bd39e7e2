"""Histories and lists of items, which may have one column or no rows."""

import pytest

from recmodels.data.io.reading import read_history, read_items, read_pairs


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return tmp_path / "table.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        "Old Mill\nSun, Moon\n007\n",
        'Item\r\nOld Mill\r\n"Sun, Moon"\r\n007',
        "price;movieId\n1;Old Mill\n2;Sun, Moon\n3;007\n",
    ],
)
def test_a_list_of_items_keeps_each_id_whole(saved, text):
    assert read_items(saved(text)) == ["Old Mill", "Sun, Moon", "007"]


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
        == len(read_items(saved(text)))
        == 0
    )
