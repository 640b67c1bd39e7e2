"""From cells to times. One reading must fit every row; where two do, the user chooses."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from recmodels.data.indexed import SECOND
from recmodels.data.io.table import Table
from recmodels.data.io.values import ROUNDED, by_row, distinct_cells
from recmodels.errors import UserError, require

# Microseconds in each unit, once nanoseconds are divided and Excel's days are rounded to seconds.
_UNITS = {"s": SECOND, "ms": 1000, "us": 1, "ns": 1, "excel": SECOND}
_EXCEL_1970 = 25_569  # Excel counts days from 1900
_YEAR_1, _YEAR_10000 = -62_135_596_800 * SECOND, 253_402_300_800 * SECOND
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # dates that look like numbers, by length
_NO_TIME = np.datetime64("NaT", "us")


def parse_times(table: Table, time_format: str | None) -> tuple[np.ndarray, str]:
    """datetime64[us] in UTC, NaT where the cell is no time, and the reading that was used."""
    require(
        time_format is None or str(time_format) in _UNITS or "%" in str(time_format),
        f"data.time_format is {time_format!r}. Give {', '.join(_UNITS)} or a pattern such as '%d/%m/%Y'.",
    )
    column = table.cells["time"]
    by_pattern = time_format is not None and time_format not in _UNITS
    if table.separator and column.dtype.kind == "U" and not by_pattern:
        column = _cast_if_plain(column)
    if column.dtype.kind == "M":
        times = _in_utc(pd.to_datetime(column, utc=True, cache=False)).copy()
        return times, "ISO 8601" if table.separator else "dates"
    if column.dtype.kind in "iuf" and not by_pattern:
        exact = column.dtype.kind == "i" and not column.hasnans
        numbers = column.to_numpy(np.int64) if exact else column.to_numpy(np.float64, na_value=np.nan)
        return _from_numbers(table, numbers, time_format)

    codes, cells = distinct_cells(table, "time")
    texts = pd.Series([str(cell).removesuffix(".0") for cell in cells.tolist()], dtype=object).str.strip()
    texts = texts.where(texts.str.contains(r"\d"))  # pandas would take "now" for a time
    numbers = pd.to_numeric(texts.str.replace(r"^(\d{5,}),(\d+)$", r"\1.\2", regex=True), errors="coerce")
    if not by_pattern and (time_format or 2 * numbers.count() > texts.count()):
        rounded = texts.str.fullmatch(ROUNDED, na=False).to_numpy(dtype=bool)
        problem = "has been rounded by a spreadsheet. Export the column again, as text."
        table.refuse("time", by_row(rounded, codes, False), problem)
        return _from_numbers(table, by_row(numbers.to_numpy(dtype=float), codes, np.nan), time_format)
    return _from_texts(table, texts, codes, time_format)


def _cast_if_plain(texts: pd.Series) -> pd.Series:
    """Integers and ISO times, the usual cases, need no Python object for each cell."""
    cells = pa.array(texts)
    for kind in pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC"):
        with suppress(pa.ArrowInvalid):
            cells[:100].cast(kind)  # to fail early
            return cells.cast(kind).to_pandas()
    return texts


def _in_utc(times: pd.Series) -> np.ndarray:
    return times.dt.tz_localize(None).to_numpy(dtype="datetime64[us]")


def _from_numbers(table: Table, numbers: np.ndarray, time_format: str | None) -> tuple[np.ndarray, str]:
    unit = time_format or _reading_of_numbers(table, numbers)
    if unit not in _UNITS:
        codes, distinct = pd.factorize(numbers)
        return _from_texts(
            table, pd.Series([f"{number:.0f}" for number in distinct], dtype=object), codes, unit
        )
    step = _UNITS[unit]
    if unit == "excel":
        numbers = np.rint((numbers - _EXCEL_1970) * 86_400)
    elif unit == "ns":
        numbers = numbers // 1000 if numbers.dtype.kind == "i" else numbers / 1000
    first, last = _YEAR_1 // step, _YEAR_10000 // step
    if numbers.dtype.kind == "i" and first <= numbers.min() and numbers.max() < last:
        is_ours = table.separator and numbers.flags.writeable  # not a view of the user's DataFrame
        times = np.multiply(numbers, step, out=numbers if is_ours else None).view("datetime64[us]")
    else:
        valid = (first <= numbers) & (numbers < last)
        times = (np.where(valid, numbers, 0) * step).round().astype(np.int64).view("datetime64[us]")
        times[~valid] = _NO_TIME
    return times, "Excel days" if unit == "excel" else f"epoch {unit}"


def _reading_of_numbers(table: Table, numbers: np.ndarray) -> str:
    """A unit, told by size: from 1973 to 5138 no two overlap. Or the pattern of dates such as 20240314."""
    known = numbers[np.isfinite(numbers)] if numbers.dtype.kind == "f" else numbers
    low, high = (int(known.min()), int(known.max())) if len(known) else (0, 0)
    digits = len(str(max(high, -low)))
    if digits in _COMPACT and digits == len(str(low)) and "19" <= str(low) <= str(high) < "21":
        return _COMPACT[digits]
    if low > _EXCEL_1970 and high < 60_000:
        problem = "may count Excel's days or seconds. Set data.time_format to excel or s."
        table.refuse("time", np.isfinite(numbers), problem)
    if low > 1e6 and high < 32e6 and (np.abs(known % 10_000 - 2000) < 100).all():
        problem = "may be a date or count seconds. Set data.time_format to '%d%m%Y', '%m%d%Y' or s."
        table.refuse("time", np.isfinite(numbers), problem)
    if digits <= 11:
        return "s"
    problem = f"is far smaller than {high}, as if units were mixed. Use one, and name it in data.time_format."
    table.refuse("time", (numbers > 1e8) & (numbers < high / 300), problem)
    return "ms" if digits <= 14 else "us" if digits <= 17 else "ns"


def _from_texts(
    table: Table, texts: pd.Series, codes: np.ndarray, pattern: str | None
) -> tuple[np.ndarray, str]:
    readings = {}
    for candidate in [pattern] if pattern else _patterns(texts.dropna()):
        try:
            readings[candidate] = _in_utc(pd.to_datetime(texts, format=candidate, errors="coerce", utc=True))
        except (ValueError, re.error) as error:
            raise UserError(f"data.time_format {candidate!r} is not a valid pattern ({error}).") from error
    best = min(readings, key=lambda name: np.isnat(readings[name]).sum())
    times = readings[best]
    for rival, other in readings.items():
        if np.isnat(other).sum() == np.isnat(times).sum():
            table.refuse(
                "time",
                by_row(other.view(np.int64) != times.view(np.int64), codes, False),
                f"can be read in two ways. Set data.time_format to '{best}' or '{rival}'.",
            )
    return by_row(times, codes, _NO_TIME), best.replace("ISO8601", "ISO 8601")


def _patterns(texts: pd.Series) -> list[str]:
    """ISO, and what pandas makes of a few cells with the day or the month first."""
    patterns = ["ISO8601"]
    for text in texts.iloc[:: len(texts) // 8 + 1]:
        if re.match(r"\d{4}-\d\d-\d\d($|[T ][\d:.]+ ?(Z|[-+][\d:]+)?$)", text):
            continue
        # pandas guesses only from four-digit years and morning hours.
        sample, short_year = re.subn(r"^(\d\d?([-/. ])\w+\2)(\d\d)\b", r"\g<1>20\3", text)
        sample = re.sub(r"(?i)\d\d?(:[\d:.]+ ?)[ap]m\b", r"11\1AM", sample)
        for day_first in (False, True)[: 1 if re.match(r"\d{4}", text) else 2]:
            with warnings.catch_warnings(action="ignore"):
                pattern = guess_datetime_format(sample, dayfirst=day_first)
            if pattern and re.search("%Y", pattern):
                patterns.append(pattern.replace("%Y", "%y") if short_year else pattern)
                if short_year and re.match(r"\d\d[-/]\d\d[-/]", text):
                    patterns.append(re.sub(r"%.(.)%..%Y", r"%y\1%m\1%d", pattern))
    return list(dict.fromkeys(patterns))
