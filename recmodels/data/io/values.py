"""From cells to ids and numbers. Each distinct cell is looked at once."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.ids import clean_id
from recmodels.data.io.advice import named
from recmodels.data.io.table import Codes, Column, as_text, by_row
from recmodels.data.io.writing import unescape_formula

LONGEST_ID = 4096  # characters
# Almost any bytes pass for Windows-1252. UTF-8 then shows as "Ã©", and other alphabets as runs of accents.
_GARBLED = re.compile(r"[ÂÃ][\xa0-\xbf]|â€|[^\x00-\x7f]{4}")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+)[eE]\+?|[eE]\+)(\d\d+)")


def parse_ids(column: Column, is_key: bool) -> pd.Categorical:
    """Clean text, with sorted categories, and missing where the cell is blank. A tag or a title is no key."""
    codes, distinct = column.distinct()
    texts = pa.array(_clean_texts(column, codes, distinct, is_key), pa.large_string())
    categories = texts.filter(pc.not_equal(texts, "")).unique().sort()
    found = pc.index_in(texts, categories).fill_null(-1).to_numpy()
    places = pd.Categorical.from_codes(found, pd.Index(categories.to_pylist(), dtype=object))
    return pd.Categorical.from_codes(by_row(places.codes, codes, -1), dtype=places.dtype, validate=False)


def _clean_texts(column: Column, codes: Codes, distinct: pa.Array, is_key: bool) -> list[str] | pa.Array:
    def refuse(is_wrong: list[bool], problem: str) -> None:
        if any(is_wrong):
            column.refuse(by_row(np.array(is_wrong), codes, False), problem)

    is_text = distinct.type == pa.string()
    are_words = is_text and pc.all(pc.match_substring_regex(distinct, r"^\w{1,99}$")).as_py()
    if are_words or pa.types.is_integer(distinct.type):
        return distinct.cast(pa.large_string())  # nothing to clean, as in most large files
    cells = distinct.to_pylist()
    raw = list(map(as_text, cells))
    texts = list(map(clean_id, raw))
    refuse(
        [len(text) > LONGEST_ID for text in texts], f"is longer than the limit of {LONGEST_ID:,} characters."
    )
    if is_key:
        is_short = distinct.type == pa.float32()
        lost = [
            _has_lost_digits(text) or (is_short and abs(cell or 0) >= 2**24)
            for cell, text in zip(cells, texts, strict=True)
        ]
        refuse(lost, "is a long number that has lost its last digits. Export the column again, as text.")
        if column.table.encoding == "Windows-1252":
            garbled = "looks garbled: the file is neither all UTF-8 nor Windows-1252. Save it in UTF-8."
            refuse([bool(_GARBLED.search(text)) for text in raw], garbled)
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


def parse_numbers(column: Column, scale: tuple[float, float] | None = None) -> np.ndarray:
    """float32, and NaN where the cell is not a finite number."""
    kind = column.cells.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return _finite_float32(column.as_array(pa.float32()))
    codes, cells = column.distinct()
    texts = pd.Series(
        [as_text(cell).strip().replace("\u2212", "-") for cell in cells.to_pylist()],
        dtype=pd.ArrowDtype(pa.string()),
    )
    numbers = _under_convention(texts, decimal=".", thousands=",")
    # Among semicolons, "1.234" beside "56" is as likely to be a thousand as a fraction.
    continental = column.table.separator == ";" and not texts.str.contains(".", regex=False).all()
    if continental or texts.str.contains(",", regex=False).any():
        comma = _under_convention(texts, decimal=",", thousands=".")
        low, high = scale or (-np.inf, np.inf)
        point_fits, comma_fits = (((low <= values) & (values <= high)).sum() for values in (numbers, comma))
        if point_fits == comma_fits:
            column.refuse(
                by_row(np.abs(numbers - comma) > 0, codes, False),
                "may hold a decimal mark or a thousands separator. Save plain numbers, "
                f"or declare the range of ratings in {named('scale')}.",
            )
        numbers = comma if comma_fits > point_fits else numbers
    return by_row(_finite_float32(numbers), codes, np.nan)


def is_unrated(column: Column, numbers: np.ndarray, markers: Sequence[str]) -> np.ndarray:
    """The rows whose cell is one of `markers`, as a number or as text."""
    words = {marker.strip().lower() for marker in markers}
    words |= {""} if "nan" in words else set()
    codes, cells = column.distinct()
    by_text = np.array([as_text(cell).strip().lower() in words for cell in cells.to_pylist()], dtype=bool)
    by_value = pd.to_numeric(np.array(markers, dtype=object), errors="coerce").astype(np.float32)
    return by_row(by_text, codes, "" in words) | np.isin(numbers, by_value)


def _finite_float32(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.abs(numbers) <= np.finfo(np.float32).max, numbers, np.nan).astype(
        np.float32, copy=False
    )


def _under_convention(texts: pd.Series, decimal: str, thousands: str) -> np.ndarray:
    grouping = f"[{thousands} '\u00a0\u202f]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{grouping}[0-9]{{3}})+)"
    fits = texts.str.fullmatch(
        rf"[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )
    plain = texts.where(fits).str.replace(grouping, "", regex=True).str.replace(decimal, ".", regex=False)
    return pa.array(plain).cast(pa.float64()).to_numpy(zero_copy_only=False)
