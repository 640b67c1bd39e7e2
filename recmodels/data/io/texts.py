"""From cells to ids and other text. Each distinct cell is looked at once."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.ids import clean_id
from recmodels.data.io.table import Column, as_text
from recmodels.data.io.writing import unescape_formula

LONGEST_ID = 4096  # characters
# Almost any bytes pass for Windows-1252. UTF-8 then shows as "Ã©", and other alphabets as runs of accents.
_GARBLED = re.compile(r"[ÂÃ][\xa0-\xbf]|â€|[^\x00-\x7f]{4}")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+)[eE]\+?|[eE]\+)(\d\d+)")


def parse_ids(column: Column, is_key: bool) -> pd.Categorical:
    """Clean text, with sorted categories, and missing where the cell is blank. A tag or a title is no key."""
    texts = pa.array(clean_texts(column, is_key), pa.large_string())
    is_long = pc.utf8_length(texts).fill_null(0).to_numpy() > LONGEST_ID
    column.refuse_distinct(is_long, f"is over the limit of {LONGEST_ID:,} characters.")
    categories = texts.filter(pc.not_equal(texts, "")).unique().sort()
    found = pc.index_in(texts, categories).fill_null(-1).to_numpy()
    ids = pd.Categorical.from_codes(found, pd.Index(categories.to_pylist(), dtype=object))
    return pd.Categorical.from_codes(column.by_row(ids.codes, -1), dtype=ids.dtype, validate=False)


def clean_texts(column: Column, is_key: bool) -> list[str] | pa.Array:
    """Each distinct cell."""
    distinct = column.distinct
    is_text = distinct.type in (pa.string(), pa.large_string())
    are_words = is_text and pc.all(pc.match_substring_regex(distinct, r"^[\w-]{1,99}$")).as_py()
    if are_words or pa.types.is_integer(distinct.type):
        return distinct.cast(pa.large_string())  # nothing to clean, as in most large files
    texts, refuse = list(map(clean_id, column.texts)), column.refuse_distinct
    if is_key:
        rounded = "is a long number that has lost its last digits. Export the column again, as text."
        refuse(list(map(_has_lost_digits, texts)), rounded)
        refuse(np.abs(distinct.to_numpy()) >= 2**24 if distinct.type == pa.float32() else [], rounded)
    if is_key and column.table.encoding == "Windows-1252":
        garbled = "looks garbled: the file is neither all UTF-8 nor Windows-1252. Save it in UTF-8."
        refuse([bool(_GARBLED.search(text)) for text in distinct.to_pylist()], garbled)
    if not column.table.separator:
        return texts
    if all(re.fullmatch(r"((0|-?[1-9][0-9]*)\.0)?", text) for text in texts):  # integers saved as floats
        return [text.removesuffix(".0") for text in texts]
    return [_as_meant(text) if is_key else unescape_formula(text) for text in texts]


def _as_meant(cell: str) -> str:
    """R writes the id 100000 as 1e+05, and some exports write 007 as ="007" to keep its zeros."""
    if _SCIENTIFIC.fullmatch(cell):
        return as_text(float(cell.replace(",", ".")))
    return unescape_formula(re.sub(r'^="([^"]*)"$', r"\1", cell))


def _has_lost_digits(text: str) -> bool:
    """As 9.78032E+12 has, or a float too long to be exact. R's 1e+05 has not."""
    if match := _SCIENTIFIC.fullmatch(text):
        decimals, exponent = len(match[1] or ""), int(match[2])
        return exponent > 15 or (decimals < exponent and (decimals > 0 or exponent > 9))
    return re.fullmatch(r"-?\d{17,}\.0", text) is not None
