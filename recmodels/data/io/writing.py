"""Writes tables and messages so that neither a spreadsheet nor a terminal runs the text in them."""

import json
import re
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from recmodels.atomic import replacing
from recmodels.errors import require

# This matches what a spreadsheet would run as a formula, after any apostrophes, but no negative number.
_FORMULA = re.compile(r"(?!-(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\Z)'*[=+\-@\t\r]", re.ASCII)
# These are control characters, line separators, and the marks that reorder text on screen.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON_BATCH_ROWS = 100_000  # This many rows are held as Python objects at a time.


def escape_formula(text: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(cell: str) -> str:
    """Undo `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def printable(text: object) -> str:
    r"""Return `text` on one line, with each control character spelled out, as in `\x1b` and `\t`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def write_csv(frame: pd.DataFrame, stream: TextIO, *, header: bool = True) -> None:
    """Write CSV that a spreadsheet will not run, and whose ids `recmodels.read` reads back unchanged."""
    escaped = frame.copy(deep=False)
    for name, column in frame.items():
        if column.dtype.kind in "OU":
            codes, distinct = pd.factorize(column)
            cells = [escape_formula(_replace_lone_carriage_returns(str(value))) for value in distinct]
            escaped[name] = np.array([*cells, ""], dtype=object)[codes]  # A missing cell has the code -1.
    escaped.to_csv(stream, index=False, header=header, lineterminator="\n")


def write_table(frame: pd.DataFrame, path: str | Path) -> None:
    """Write CSV, JSON Lines or Parquet, by the suffix of `path`, whole or not at all."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    require(
        suffix in (".csv", ".jsonl", ".parquet"),
        f"Cannot tell how to write {printable(path)}: end its name with .csv, .jsonl or .parquet.",
    )
    require(not path.is_dir(), f"Cannot write {printable(path)}: it is a folder.")
    with replacing(path) as draft:
        if suffix == ".parquet":
            frame.to_parquet(draft, index=False)
            return
        with draft.open("w", encoding="utf-8", newline="") as stream:
            if suffix == ".csv":
                write_csv(frame, stream)
            else:
                _write_json_lines(frame, stream)


def _replace_lone_carriage_returns(text: str) -> str:
    # Before Python 3.13 the csv module leaves a lone carriage return unquoted, which would start a new row.
    return re.sub(r"\r(?!\n)", "\n", text) if "\r" in text else text


def _write_json_lines(frame: pd.DataFrame, stream: TextIO) -> None:
    # `DataFrame.to_json` is not used, because it rounds floats to 15 decimal places.
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    for start in range(0, len(frame), _JSON_BATCH_ROWS):
        batch = frame.iloc[start : start + _JSON_BATCH_ROWS]
        records = batch.astype(object).where(batch.notna(), None).to_dict("records")
        stream.writelines(encode(record) + "\n" for record in records)
