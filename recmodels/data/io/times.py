"""From cells to times. One reading must fit every row; where two do, the user chooses."""

import re
import warnings
from contextlib import suppress
from statistics import mode

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from recmodels.data.indexed import SECOND
from recmodels.data.io.advice import named
from recmodels.data.io.numbers import is_number, parse_numbers
from recmodels.data.io.table import Column, mostly
from recmodels.errors import UserError

# Microseconds in each unit, once nanoseconds are divided and Excel's days are rounded to seconds.
UNITS = {"s": SECOND, "ms": 1000, "us": 1, "ns": 1, "excel": SECOND}
ISO_8601 = "ISO8601"  # as pandas calls it
_EXCEL_1970 = 25_569  # Excel counts days from 1900
_YEAR_1, _YEAR_10000 = -62_135_596_800 * SECOND, 253_402_300_800 * SECOND
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # dates that look like numbers, by length
_NO_TIME = np.datetime64("NaT", "us")
_ISO = r"\d{4}-\d\d-\d\d([T ][\d:.]+)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = re.compile(
    r"(\d{9}|[1-3]\d{9})(\d{3}){0,3}([.,]\d+)?$"  # an epoch from 1973 to 2096, in any unit
    r"|(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?(\.0)?$"
    r"|\d{4}([-/.])\d\d?\7\d\d?(T|\b)|\d\d?([-/.])\d\d?\9(\d\d){1,2}\b"
    rf"|(\w+,? )?(\d\d?[-/ ]{_MONTH}[-/ ]\d\d|{_MONTH} \d\d?,? \d\d)",
    re.IGNORECASE,
)
# Large files hold these, and Arrow converts them with no Python object for each cell.
_CASTS = {
    r"\d+": pa.int64(),
    r"\d+\.\d+": pa.float64(),
    _ISO: pa.timestamp("us"),
    _ISO + r"(Z|[-+][\d:]+)": pa.timestamp("us", "UTC"),
}


def is_time(cell: str) -> bool:
    return _TIME.match(cell) is not None


def in_words(time_format: str) -> str:
    names = {unit: f"epoch {unit}" for unit in UNITS} | {"excel": "Excel days", ISO_8601: "ISO 8601"}
    return names.get(time_format, time_format)


def parse_times(column: Column, time_format: str | None) -> tuple[np.ndarray, str]:
    """datetime64[us] in UTC, NaT where the cell is no time, and the unit or pattern that was used."""
    by_pattern, kind = time_format is not None and time_format not in UNITS, column.cells.type
    if isinstance(first := column.cells[0].as_py(), str) and not by_pattern:
        kind = next((cast for form, cast in _CASTS.items() if re.fullmatch(form, first)), kind)
    with suppress(pa.ArrowInvalid):  # a cell is not like the first, so each is looked at below
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            times = column.as_array(pa.timestamp("us", getattr(kind, "tz", None)))
            return times, ISO_8601
        if (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not by_pattern:
            kind = pa.int64() if pa.types.is_integer(kind) and not column.cells.null_count else pa.float64()
            return _from_numbers(column, column.as_array(kind), time_format)

    if by_pattern or not (time_format or mostly(is_number, column.texts)):
        return _from_texts(column, time_format)
    is_rounded = _texts(column).str.fullmatch(r"\d[.,]\d{1,5}[eE]\+\d\d", na=False)
    column.refuse_distinct(is_rounded, "has been rounded by a spreadsheet. Export the column again, as text.")
    return _from_numbers(column, parse_numbers(column, None, "decimal_point", np.float64)[0], time_format)


def _texts(column: Column) -> pd.Series:
    texts = pd.Series([" ".join(text.split()).removesuffix(".0") for text in column.texts], dtype=object)
    return texts.where(texts.str.contains(r"\d"))  # pandas would take "now" for a time


def _from_numbers(column: Column, numbers: np.ndarray, time_format: str | None) -> tuple[np.ndarray, str]:
    unit = time_format or _reading_of_numbers(column, numbers)
    if unit not in UNITS:
        return _from_texts(column, unit)
    if unit == "excel":
        numbers = np.rint((numbers - _EXCEL_1970) * 86_400)
    elif unit == "ns":
        numbers //= 1000
    is_valid = (_YEAR_1 // UNITS[unit] <= numbers) & (numbers < _YEAR_10000 // UNITS[unit])
    numbers[~is_valid] = 0
    numbers *= UNITS[unit]
    times = numbers.round(out=numbers).astype(np.int64, copy=False).view("datetime64[us]")
    times[~is_valid] = _NO_TIME
    return times, unit


def _reading_of_numbers(column: Column, numbers: np.ndarray) -> str:
    """A unit, told by size: from 1973 to 5138 no two overlap. Or the pattern of dates such as 20240314."""
    known = numbers[np.isfinite(numbers)] if numbers.dtype.kind == "f" else numbers
    low, high = (int(known.min()), int(known.max())) if len(known) else (0, 0)
    digits = len(str(max(high, -low)))
    if digits in _COMPACT and digits == len(str(low)) and "19" <= str(low) <= str(high) < "21":
        return _COMPACT[digits]
    if low > _EXCEL_1970 and high < 60_000:
        column.refuse(
            np.isfinite(numbers), f"may count Excel's days or seconds. {column.either('excel', 's')}"
        )
    if low > 1e6 and high < 32e6 and (np.abs(known % 10_000 - 2000) < 100).all():
        column.refuse(
            np.isfinite(numbers), f"may be a date or seconds. {column.either('%d%m%Y', '%m%d%Y', 's')}"
        )
    if digits <= 11:
        return "s"
    mixed = f"is far below {high}, as if units were mixed. Use one, and name it in {named('time_format')}."
    column.refuse((numbers > 1e8) & (numbers < high / 300), mixed)
    return "ms" if digits <= 14 else "us" if digits <= 17 else "ns"


def _from_texts(column: Column, pattern: str | None) -> tuple[np.ndarray, str]:
    texts, readings = _texts(column), {}
    for candidate in [pattern] if pattern else _patterns(texts.dropna()):
        try:
            times = pd.to_datetime(texts, format=candidate, errors="coerce", utc=True)
        except (ValueError, re.error) as error:
            raise UserError(
                f"{candidate} is no valid pattern ({error}). {column.either('%d/%m/%Y')}"
            ) from error
        readings[candidate] = times.dt.tz_localize(None).to_numpy(dtype="datetime64[us]")
    best = min(readings, key=lambda name: np.isnat(readings[name]).sum())
    for rival, other in readings.items():
        if np.isnat(other).sum() == np.isnat(readings[best]).sum():
            differs = other.view(np.int64) != readings[best].view(np.int64)
            column.refuse_distinct(differs, f"can be read in two ways. {column.either(best, rival)}")
    return column.by_row(readings[best], _NO_TIME), best


def _patterns(texts: pd.Series) -> list[str]:
    """What pandas makes of one cell, in each order of day, month and year that the cell's form allows."""
    # The cell has the commonest form, so that a stray one that comes first does not decide.
    forms = [re.sub(r"\w+", "0", text) for text in texts[:1000]]
    usual = mode(sorted(forms)) if forms else ""
    alike = [text for text, form in zip(texts, forms, strict=False) if form == usual]
    # pandas needs a four-digit year and a morning hour, and May does not show whether months are shortened.
    text = min(alike, key=lambda text: (not is_time(text), "may" in text.lower()), default="")
    sample, has_short_year = re.subn(r"^(\d\d?([-/. ])\w+\2)(\d\d)\b", r"\g<1>20\3", text)
    with warnings.catch_warnings(action="ignore"):
        pattern = guess_datetime_format(re.sub(r"(?i)\d\d?(:[\d:.]+ ?)[ap]m\b", r"11\1AM", sample))
    if not pattern or "%Y" not in pattern or re.fullmatch(_ISO + r" ?(Z|[-+][\d:]+)?", text):
        return [ISO_8601]
    patterns = [pattern, re.sub(r"(%[dm])(.)(%[dm])(?=.*%Y)", r"\3\2\1", pattern)]
    if has_short_year and re.match(r"\d\d[-/]\d\d[-/]", text):
        patterns.append(re.sub(r"%.(.)%..%Y", r"%Y\1%m\1%d", pattern))
    return [pattern.replace("%Y", "%y") if has_short_year else pattern for pattern in dict.fromkeys(patterns)]
