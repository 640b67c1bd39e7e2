"""Any table, written in any supported form, reads back equal."""

import csv
import gzip
import io
import unicodedata
from datetime import datetime

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recmodels.data.io.reading import read
from recmodels.data.io.writing import write_table
from recmodels.errors import UserError


def ids(alphabet):
    text = st.text(alphabet, min_size=1, max_size=6).map(
        lambda text: unicodedata.normalize("NFC", text.strip())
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
    users, items = data.users.texts[data.rows.users.numpy()], data.items.texts[data.rows.items.numpy()]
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
