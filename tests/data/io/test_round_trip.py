"""Any table, written in any supported form, reads back equal."""

import csv
import gzip
import io
import re
import unicodedata
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from recmodels.data.io.reading import read
from recmodels.data.io.writing import write_table
from recmodels.errors import UserError


def ids(alphabet):
    text = st.text(alphabet, min_size=1, max_size=6).map(
        lambda text: unicodedata.normalize("NFC", re.sub("[\xa0\u2007\u202f]", " ", text).strip())
    )
    return text.filter(bool) | st.integers(0, 20).map(str) | st.sampled_from(["007", "NA", "9" * 25])


def tables(alphabet):
    times = st.datetimes(datetime(1980, 1, 1), datetime(2100, 1, 1)).map(
        lambda time: time.replace(microsecond=0)
    )
    row = st.tuples(ids(alphabet), ids(alphabet), st.integers(-40, 40).map(lambda half: half / 2), times)
    return st.lists(row, min_size=1, max_size=8)


def read_back(source):
    data = read(source)
    users, items = data.users.strings[data.rows.users.numpy()], data.items.strings[data.rows.items.numpy()]
    return list(zip(users, items, data.rows.ratings.tolist(), data.to_frame()["time"], strict=True))


@settings(max_examples=150)
@given(
    table=tables('ab01é€ ,;:|\t\n"#\\'),
    separator=st.sampled_from(",;\t |"),
    order=st.permutations(range(4)),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    decimal=st.sampled_from(".,"),
    spelling=st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%d %b %Y %H:%M:%S", "%Y%m%d%H%M%S"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_delimited_text(
    tmp_path_factory, table, separator, order, quoting, line_end, encoding, decimal, spelling, pack
):
    # Unquoted, an id that starts like a comment is refused.
    assume(
        quoting == csv.QUOTE_ALL or not any(re.match("#+( |$)", cell) for row in table for cell in row[:2])
    )
    lines = [("User ID", "movieId", "RATING", "time")]
    lines += [(u, i, str(r).replace(".", decimal), t.strftime(spelling)) for u, i, r, t in table]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=line_end)
    writer.writerows([line[place] for place in order] for line in lines)
    path = tmp_path_factory.getbasetemp() / "table.txt"
    path.write_bytes(pack(text.getvalue().encode(encoding)))
    assert read_back(path) == table


@settings(max_examples=100)
@given(table=tables("ab01 ,;|'"), separator=st.sampled_from([",", ";", "\t", "::"]))
def test_text_with_no_header_is_right_or_refused(tmp_path_factory, table, separator):
    def cell(text):
        return f'"{text}"' if separator in text else text

    lines = [separator.join([cell(u), cell(i), str(r), t.isoformat()]) + "\n" for u, i, r, t in table]
    path = tmp_path_factory.getbasetemp() / "table.txt"
    path.write_text("".join(lines))
    try:
        assert read_back(path) == table
    except UserError:
        assert any(set(user + item) & set(",;|") for user, item, *_ in table)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", None])
@given(table=tables(st.sampled_from("='+-@,\"\t\n1a") | st.characters(exclude_categories=["C"])))
def test_what_we_write(tmp_path_factory, suffix, table):
    source = pd.DataFrame(table, columns=["user", "item", "rating", "time"])
    if suffix:
        frame, source = source, tmp_path_factory.getbasetemp() / f"table{suffix}"
        write_table(frame, source)
    assert read_back(source) == table


NAMES = ["user", "item", "rating", "time"]
PLAIN = "ab01é"


@settings(max_examples=60)
@given(
    table=tables('ab0 ,;"\\'),
    separator=st.sampled_from(",;\t"),
    trailing=st.booleans(),
    comment_at=st.integers(0, 9),
    space=st.sampled_from(" \xa0"),
)
def test_escaped_quotes_comments_and_trailing_separators(
    tmp_path_factory, table, separator, trailing, comment_at, space
):
    def cell(value):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", str(value)).replace(" ", space) + '"'

    table = [*table, ('a"b', "a", 1, datetime(2000, 1, 1))]  # shows that backslashes escape
    lines = [separator.join(map(cell, row)) + separator * trailing for row in [NAMES, *table]]
    lines.insert(comment_at, "# a note")
    path = tmp_path_factory.getbasetemp() / "table.txt"
    path.write_bytes("\n".join(lines).encode())
    assert read_back(path) == table


@given(table=tables(PLAIN), cut=st.integers(0, 8), suffix=st.sampled_from([".csv", ".parquet"]))
def test_shards_and_tables_in_memory(tmp_path_factory, table, cut, suffix):
    frame, folder = pd.DataFrame(table, columns=NAMES), tmp_path_factory.mktemp("shards")
    write_table(frame[:cut], folder / f"part-2{suffix}")
    write_table(frame[cut:], folder / f"part-10{suffix}")
    for source in folder, folder / "part-*", pa.table(frame), pl.from_pandas(frame):
        assert read_back(source) == table


@given(table=tables(PLAIN + " ,"))
def test_workbooks(tmp_path_factory, table):
    path = tmp_path_factory.getbasetemp() / "table.xlsx"
    pd.DataFrame(table, columns=NAMES).to_excel(path, index=False, startrow=2)
    assert read_back(path) == table


@given(
    lists=st.dictionaries(
        st.integers(0, 30), st.lists(st.integers(0, 30), min_size=1, max_size=5), min_size=1
    ),
    separator=st.sampled_from(",;\t |"),
)
def test_adjacency_lists(tmp_path_factory, lists, separator):
    path = tmp_path_factory.getbasetemp() / "lists.txt"
    path.write_text("".join(separator.join(map(str, [user, *items])) + "\n" for user, items in lists.items()))
    pairs = [[user, item] for user, items in lists.items() for item in items]
    assert read(path, layout="lists").to_frame().to_numpy().tolist() == pairs


@given(
    ratings=st.dictionaries(st.tuples(st.integers(0, 5), st.integers(0, 5)), st.integers(1, 5), min_size=1),
    marker=st.sampled_from([None, 0, 99]),
)
def test_matrices(tmp_path_factory, ratings, marker):
    expected = sorted([*pair, rating] for pair, rating in ratings.items())
    wide = pd.DataFrame(expected, columns=NAMES[:3]).pivot(index="user", columns="item", values="rating")
    wide = wide if marker is None else wide.fillna(marker)
    wide.to_csv(path := tmp_path_factory.getbasetemp() / "matrix.csv")
    for source in path, wide:
        assert read(source, layout="matrix", missing=marker).to_frame().to_numpy().tolist() == expected
    users, items, values = np.array(expected).T
    assert read(scipy.sparse.csr_array((values, (users, items)))).to_frame().to_numpy().tolist() == expected
