import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recmodels.data.io.writing import escape_formula, printable, unescape_formula, write_csv, write_table
from recmodels.errors import UserError


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_formulas_are_escaped_and_numbers_are_not(dtype):
    items = pd.Series(["=1+1", "@a", "+1", "-a", "'=a", "'tis", "-5", "a\r=b", None], dtype=dtype)
    frame, stream = pd.DataFrame({"item": items, "score": -1.5}), io.StringIO()
    write_csv(frame, stream)
    cells = ["'=1+1", "'@a", "'+1", "'-a", "''=a", "'tis", "-5", '"a\n=b"', ""]
    assert stream.getvalue() == "item,score\n" + "".join(f"{cell},-1.5\n" for cell in cells)
    assert frame["item"][0] == "=1+1"


@given(st.text("'=-+@1.e"))
def test_the_escape_is_reversible(text):
    assert unescape_formula(escape_formula(text)) == text


def test_json_lines_are_exact(tmp_path):
    frame = pd.DataFrame({"user": [2**53 + 1], "item": ["=é"], "score": [1 / 3e7], "std": [float("nan")]})
    write_table(frame, tmp_path / "out.JSONL")
    record = json.loads((tmp_path / "out.JSONL").read_bytes())
    assert record == {"user": 2**53 + 1, "item": "=é", "score": 1 / 3e7, "std": None}


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    class Unwritable:
        def __str__(self):
            raise OSError("disk full")

    path = tmp_path / "out.csv"
    path.write_text("earlier")
    with pytest.raises(OSError, match="disk full"):
        write_table(pd.DataFrame({"item": [Unwritable()]}), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"\.csv, \.jsonl or \.parquet"):
        write_table(pd.DataFrame(), tmp_path / "out.xlsx")


def test_printable_spells_out_control_characters():
    assert printable("é\x1b[2J\t\n\x9b\u202e 电影") == r"é\x1b[2J\t\n\x9b\u202e 电影"
