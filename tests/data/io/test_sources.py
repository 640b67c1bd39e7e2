"""Shards, workbooks, and tables in memory."""

import sys
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from recmodels.data.io.reading import is_source, read
from recmodels.errors import UserError
from tests.data.io.support import rows

FRAME = pd.DataFrame({"user": ["mia", "leo"], "item": [7, 8], "rating": [4.0, 2.0]})
ROWS = [["mia", 7, 4], ["leo", 8, 2]]


def test_a_folder_skips_markers_and_empty_shards(saved):
    for name, content in {
        "_SUCCESS": "x",
        ".a.crc": "x",
        "a.csv": "1,7,4\n",
        "b.csv": "",
        "c.csv": "2,8,3",
    }.items():
        folder = saved(content, f"out [1]/{name}").parent
    assert rows(folder) == rows(folder / "*.csv") == [[1, 7, 4], [2, 8, 3]]


def test_partition_folders_are_columns(tmp_path):
    FRAME.assign(date=["2024-03-14", "2024-03-15"]).to_parquet(tmp_path, partition_cols=["date", "user"])
    assert rows(tmp_path) == [[*ROWS[0], pd.Timestamp("2024-03-14")], [*ROWS[1], pd.Timestamp("2024-03-15")]]


def test_shards_may_differ_in_types(tmp_path):
    for name, item in {"a": 12345678901, "b": 12345678901.0, "c": "07"}.items():
        pd.DataFrame({"user": [name], "item": [item]}).to_parquet(tmp_path / name)
    assert list(read(tmp_path).items.texts) == ["07", "12345678901"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("item,user,rating\n7,1,4\n", "b.csv does not have the columns and format of a.csv"),
        ("user,item,rating\n1,8,4\n1,9,x\n", "b.csv, line 3, column rating"),
        ("user,item,rating\n" + "1,8,4\n" * 60 + "1,9\n", "in b.csv, line 62 "),
    ],
)
def test_an_error_names_the_shard(saved, second, message):
    saved("user,item,rating\n1,7,4\n", "a.csv")
    with pytest.raises(UserError, match=message):
        read(saved(second, "b.csv").parent)


def test_polars_and_arrow():
    coded = pl.from_pandas(FRAME).with_columns(pl.col("user").cast(pl.Enum(["zed", "leo", "mia"])))
    for source in coded, pa.table(FRAME), pa.record_batch(FRAME):
        assert is_source(source)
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
    assert not is_source(value)
    with pytest.raises(UserError, match=f"expected a path.* not {type(value).__name__}"):
        read(value)


def test_a_path_is_a_source_but_a_string_may_be_an_id():
    assert (is_source(Path("a")), is_source("a")) == (True, False)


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
