"""Shards, workbooks, and tables in memory."""

import sys
import uuid
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from recmodels.data.io.reading import is_table_or_path, read
from recmodels.errors import UserError
from tests.data.io.support import rows

FRAME = pd.DataFrame({"user": ["mia", "leo"], "item": [7, 8], "rating": [4.0, 2.0]})
ROWS = [["mia", 7, 4], ["leo", 8, 2]]


def test_a_folder_skips_markers_and_empty_shards(saved):
    for name, content in {
        "_SUCCESS": "x",
        ".a.crc": "x",
        "1.csv": "1,7,4\n",
        "2.csv": "",
        "3.csv": "2,8,3",
    }.items():
        folder = saved(content, f"out [1]/{name}").parent
    assert rows(folder) == rows(folder / "*.csv") == [[1, 7, 4], [2, 8, 3]]


@pytest.mark.parametrize(
    "names", [("train.csv", "test.csv"), ("u1.base", "u1.test"), ("split=train/0.csv", "split=test/0.csv")]
)
def test_a_folder_of_different_tables_is_refused(saved, tmp_path, names):
    for name in names:
        saved("user,item\n1,7\n", name)
    with pytest.raises(UserError, match=r"differ in more than their numbers.*glob"):
        read(tmp_path)
    assert len(read(tmp_path / "**").rows) == 2


@pytest.mark.parametrize(
    "name", ["part-{}-{}-c000.snappy.parquet", "day=a{}/{}-0.parquet", "train-{}-of-3-{}.parquet"]
)
def test_the_names_of_shards_may_hold_a_uuid(saved, tmp_path, name):
    for number in range(3):
        saved(FRAME.to_parquet(), name.format(number, uuid.uuid4()))
    assert rows(tmp_path) == ROWS * 3


def test_partition_folders_are_columns(tmp_path):
    FRAME.assign(date=["2024-03-14", "2024-03-15"]).to_parquet(tmp_path, partition_cols=["date", "user"])
    assert rows(tmp_path) == [[*ROWS[0], pd.Timestamp("2024-03-14")], [*ROWS[1], pd.Timestamp("2024-03-15")]]


def test_shards_may_differ_in_types(tmp_path):
    for name, item in {"1": 12345678901, "2": 12345678901.0, "3": "07"}.items():
        pd.DataFrame({"user": [name], "item": [item]}).to_parquet(tmp_path / name)
    assert list(read(tmp_path).items.strings) == ["07", "12345678901"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("item,user,rating\n7,1,4\n", "2.csv does not have the columns and format of 1.csv"),
        ("user,item,rating\n1,8,4\n1,9,x\n", "2.csv, line 3, column rating"),
        ("user,item,rating\n" + "1,8,4\n" * 60 + "1,9\n", "in 2.csv, line 62 "),
    ],
)
def test_an_error_names_the_shard(saved, second, message):
    saved("user,item,rating\n1,7,4\n", "1.csv")
    with pytest.raises(UserError, match=message):
        read(saved(second, "2.csv").parent)


def test_polars_and_arrow():
    coded = pl.from_pandas(FRAME).with_columns(pl.col("user").cast(pl.Enum(["zed", "leo", "mia"])))
    for source in coded, pa.table(FRAME), pa.record_batch(FRAME):
        assert is_table_or_path(source)
        assert rows(source) == ROWS
        assert len(read(source).users) == 2


def test_a_sparse_matrix_means_what_it_means_to_scipy():
    matrix = scipy.sparse.coo_matrix(([1, 2, 0, 5], ([0, 0, 1, 3], [2, 2, 1, 0])))
    assert rows(matrix) == [[0, 2, 3], [3, 0, 5]]
    assert rows(matrix.tocsc() > 0) == [[0, 2], [3, 0]]
    assert read(matrix, trust=matrix).trust.to_numpy().tolist() == [["0", "2", 3], ["3", "0", 5]]
    assert matrix.nnz == 4


@pytest.mark.parametrize(
    "value",
    [[1], {"user": [1]}, None, 7, np.ones((2, 3)), FRAME["item"], pl.Series([1]), pa.chunked_array([[1]])],
)
def test_anything_else_is_no_source(value):
    assert not is_table_or_path(value)
    with pytest.raises(UserError, match=f"expected a path.* not {type(value).__name__}"):
        read(value)


def test_a_path_is_a_source_but_a_string_may_be_an_id():
    assert (is_table_or_path(Path("a")), is_table_or_path("a")) == (True, False)


@pytest.fixture
def workbook(tmp_path):
    def save(*sheets):
        book = openpyxl.Workbook()
        for lines in sheets:
            sheet = book.create_sheet()
            for line in lines:
                sheet.append(line)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


def test_a_workbook(workbook):
    lines = [[], ["Our shop"], ["Customer", "SKU", "Stars", "Date"], [7, "007", 4.5, date(2024, 3, 4)]]
    assert rows(workbook(lines)) == [[7, "007", 4.5, pd.Timestamp("2024-03-04")]]
    with pytest.raises(UserError, match="line 5, column Stars"):
        read(workbook([*lines, [8, "a", None, date(2024, 3, 4)]]))
    with pytest.raises(UserError, match="lost its last digits"):
        read(workbook([*lines, [1.23456789012345e18, "a", 1, date(2024, 3, 4)]]))
    with pytest.raises(UserError, match="several sheets"):
        read(workbook(lines, lines))


def test_a_workbook_names_the_library_that_it_needs(workbook, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UserError, match="pip install python-calamine"):
        read(workbook([["user", "item"], [1, 2]]))
