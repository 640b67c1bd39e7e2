"""Parses a table's cells as ids and other text.

Each distinct cell is looked at once, and `column.expand` spreads the results over the rows. Given a flag for
each distinct cell, `column.reject_distinct` raises an error if any is set.
"""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.ids import clean_id
from recmodels.data.io.table import RawColumn, as_text
from recmodels.data.io.writing import unescape_formula

MAX_ID_LENGTH = 4096  # This is in characters.
_FLOAT32_EXACT_BELOW = 2**24
# Almost any bytes pass for Windows-1252. UTF-8 then shows as "Ã©", and other alphabets as runs of accents.
_GARBLED = re.compile(r"[ÂÃ][\xa0-\xbf]|â€|[^\x00-\x7f]{4}")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+)[eE]\+?|[eE]\+)(\d\d+)")  # It captures decimals and exponent.


def parse_categorical(column: RawColumn, is_id: bool) -> pd.Categorical:
    """Return the cleaned cells with sorted categories. A blank cell is missing.

    Ids are checked more strictly than text such as tags and titles.
    """
    texts = pa.array(clean_texts(column, is_id), pa.large_string())
    is_too_long = pc.utf8_length(texts).fill_null(0).to_numpy() > MAX_ID_LENGTH
    column.reject_distinct(is_too_long, f"is over the limit of {MAX_ID_LENGTH:,} characters.")
    categories = texts.filter(pc.not_equal(texts, "")).unique().sort()
    codes = pc.index_in(texts, categories).fill_null(-1).to_numpy()
    # pandas narrows the codes to the smallest integer type, before they are expanded to all rows.
    distinct = pd.Categorical.from_codes(codes, pd.Index(categories.to_pylist(), dtype=object))
    return pd.Categorical.from_codes(column.expand(distinct.codes, -1), dtype=distinct.dtype, validate=False)


def clean_texts(column: RawColumn, is_id: bool) -> list[str] | pa.Array:
    """Return each distinct cell as normalized text, undoing what spreadsheets and exports do to it."""
    distinct = column.distinct
    is_text = distinct.type in (pa.string(), pa.large_string())
    # The bound of 99 characters rejects nothing: a longer cell only takes the slower path below.
    are_plain_words = is_text and pc.all(pc.match_substring_regex(distinct, r"^[\w-]{1,99}$")).as_py()
    if are_plain_words or pa.types.is_integer(distinct.type):
        return distinct.cast(pa.large_string())  # There is nothing to clean, as in most large files.
    texts = list(map(clean_id, column.distinct_texts))
    if is_id:
        _reject_damaged_ids(column, texts)
    if not column.table.separator:  # Only delimited text, such as CSV, needs the repairs below.
        return texts
    are_integers_saved_as_floats = all(re.fullmatch(r"((0|-?[1-9][0-9]*)\.0)?", text) for text in texts)
    if are_integers_saved_as_floats:
        return [text.removesuffix(".0") for text in texts]
    # `unescape_formula` drops the apostrophe that keeps a spreadsheet from running a cell such as '=1+1.
    return [_restore_id(text) if is_id else unescape_formula(text) for text in texts]


def _reject_damaged_ids(column: RawColumn, texts: list[str]) -> None:
    rounded = "is a long number that has lost its last digits. Export the column again, as text."
    column.reject_distinct(list(map(_has_lost_digits, texts)), rounded)
    if column.distinct.type == pa.float32():
        column.reject_distinct(np.abs(column.distinct.to_numpy()) >= _FLOAT32_EXACT_BELOW, rounded)
    if column.table.encoding == "Windows-1252":
        column.reject_distinct(
            [bool(_GARBLED.search(text)) for text in column.distinct.to_pylist()],
            "looks garbled: the file is neither all UTF-8 nor Windows-1252. Save it in UTF-8.",
        )


def _restore_id(cell: str) -> str:
    """Undo two habits of exports: R writes the id 100000 as 1e+05, and others write 007 as ="007"."""
    if _SCIENTIFIC.fullmatch(cell):
        return as_text(float(cell.replace(",", ".")))
    return unescape_formula(re.sub(r'^="([^"]*)"$', r"\1", cell))


def _has_lost_digits(text: str) -> bool:
    """Return whether an id was rounded, as 9.78032E+12 or a very long float was. R's 1e+05 is exact."""
    match = _SCIENTIFIC.fullmatch(text)
    if not match:  # A float64 cannot hold every integer of 17 digits.
        return re.fullmatch(r"-?\d{17,}\.0", text) is not None
    n_decimals = len(match[1] or "")
    exponent = int(match[2])
    exceeds_float64 = exponent > 15
    # If digits are left out, only a single digit times at most 1e+09 is trusted to be a round number.
    return exceeds_float64 or (n_decimals < exponent and (n_decimals > 0 or exponent > 9))
