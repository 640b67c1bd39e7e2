"""Parses cells as times. One format must fit every row, and where two do, the user must choose.

An epoch is a Unix timestamp. For speed, text is parsed once for each distinct cell of a column, and
`column.expand` maps the results to the rows. `column.reject_rows` and `column.reject_distinct` take a flag
for each row or each distinct cell, and raise a `UserError` about the first flagged one, if there is one.
"""

import re
import warnings
from contextlib import suppress
from statistics import mode

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from recmodels.data.indexed import SECOND  # in microseconds
from recmodels.data.io.advice import setting_name
from recmodels.data.io.numbers import is_number, parse_numbers
from recmodels.data.io.table import RawColumn, mostly
from recmodels.errors import UserError

# These are the microseconds in each unit, once nanoseconds are divided by 1000 and Excel's days are seconds.
TIME_UNITS = {"s": SECOND, "ms": 1000, "us": 1, "ns": 1, "excel": SECOND}
ISO_8601 = "ISO8601"  # This is pandas' name for the format.
_EXCEL_DAY_OF_1970 = 25_569  # Excel counts days from 1900.
_EXCEL_DAY_OF_2064 = 60_000  # A larger number is not suspected of being an Excel date.
_SECONDS_PER_DAY = 86_400
_START_OF_YEAR_1 = -62_135_596_800 * SECOND
_START_OF_YEAR_10000 = 253_402_300_800 * SECOND
# Dates in these patterns look like numbers. The keys are their lengths.
_COMPACT_PATTERNS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_PATTERN_SAMPLE_SIZE = 1000  # A pattern is guessed from this many distinct cells.
_NO_TIME = np.datetime64("NaT", "us")
_ISO = r"\d{4}-\d\d-\d\d([T ][\d:.]+)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = re.compile(
    r"(\d{9}|[1-3]\d{9})(\d{3}){0,3}([.,]\d+)?$"  # an epoch from 1973 to 2096, in any unit
    r"|(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?(\.0)?$"  # 20240314
    r"|\d{4}([-/.])\d\d?\7\d\d?(T|\b)|\d\d?([-/.])\d\d?\9(\d\d){1,2}\b"  # 2024-03-14 or 14.03.2024
    rf"|(\w+,? )?(\d\d?[-/ ]{_MONTH}[-/ ]\d\d|{_MONTH} \d\d?,? \d\d)",  # 14 Mar 2024 or March 14, 2024
    re.IGNORECASE,
)
# Large files hold these forms, and Arrow casts them without making a Python object for each cell.
_ARROW_TYPE_BY_FORM = {
    r"\d+": pa.int64(),
    r"\d+\.\d+": pa.float64(),
    _ISO: pa.timestamp("us"),
    _ISO + r"(Z|[-+][\d:]+)": pa.timestamp("us", "UTC"),
}


def is_time(cell: str) -> bool:
    return _TIME.match(cell) is not None


def describe_time_format(time_format: str) -> str:
    names = {unit: f"epoch {unit}" for unit in TIME_UNITS} | {"excel": "Excel days", ISO_8601: "ISO 8601"}
    return names.get(time_format, time_format)


def parse_times(column: RawColumn, time_format: str | None) -> tuple[np.ndarray, str]:
    """Parse a column by a unit or a `strptime` pattern, which is inferred if `time_format` is None.

    Returns:
        A datetime64[us] in UTC for each row, which is NaT if the cell is not a time; and the format used.
    """
    has_pattern = time_format is not None and time_format not in TIME_UNITS
    arrow_type = column.cells.type
    first = column.cells[0].as_py()
    if isinstance(first, str) and not has_pattern:
        fitting = (fast_type for form, fast_type in _ARROW_TYPE_BY_FORM.items() if re.fullmatch(form, first))
        arrow_type = next(fitting, arrow_type)
    with suppress(pa.ArrowInvalid):  # If a cell is not like the first, the slower paths below take over.
        if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
            return column.to_numpy(pa.timestamp("us", getattr(arrow_type, "tz", None))), ISO_8601
        if (pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)) and not has_pattern:
            are_integers = pa.types.is_integer(arrow_type) and not column.cells.null_count
            number_type = pa.int64() if are_integers else pa.float64()
            return _from_numbers(column, column.to_numpy(number_type), time_format)

    if has_pattern or not (time_format or mostly(is_number, column.distinct_texts)):
        return _from_texts(column, time_format)
    is_rounded = _tidy_texts(column).str.fullmatch(r"\d[.,]\d{1,5}[eE]\+\d\d", na=False)
    column.reject_distinct(is_rounded, "has been rounded by a spreadsheet. Export the column again, as text.")
    numbers, _ = parse_numbers(column, convention="decimal_point", dtype=np.float64)
    return _from_numbers(column, numbers, time_format)


def _tidy_texts(column: RawColumn) -> pd.Series:
    """Return the distinct cells with single spaces. Those that have no digit are missing."""
    texts = [" ".join(text.split()).removesuffix(".0") for text in column.distinct_texts]
    series = pd.Series(texts, dtype=object)
    return series.where(series.str.contains(r"\d"))  # Otherwise pandas would take "now" for a time.


def _from_numbers(column: RawColumn, numbers: np.ndarray, time_format: str | None) -> tuple[np.ndarray, str]:
    """Convert a number for each row. To save memory, this overwrites `numbers`."""
    time_format = time_format or _infer_numeric_format(column, numbers)
    if time_format not in TIME_UNITS:
        return _from_texts(column, time_format)
    if time_format == "excel":
        numbers = np.rint((numbers - _EXCEL_DAY_OF_1970) * _SECONDS_PER_DAY)
    elif time_format == "ns":
        numbers //= 1000
    unit = TIME_UNITS[time_format]
    is_valid = (_START_OF_YEAR_1 // unit <= numbers) & (numbers < _START_OF_YEAR_10000 // unit)
    numbers[~is_valid] = 0
    numbers *= unit
    times = numbers.round(out=numbers).astype(np.int64, copy=False).view("datetime64[us]")
    times[~is_valid] = _NO_TIME
    return times, time_format


def _infer_numeric_format(column: RawColumn, numbers: np.ndarray) -> str:
    """Return the pattern of dates such as 20240314, or else the unit of epochs.

    The number of digits tells the unit, because no two units overlap for times from 1973 to 5138.
    """
    finite = numbers[np.isfinite(numbers)] if numbers.dtype.kind == "f" else numbers
    low, high = (int(finite.min()), int(finite.max())) if len(finite) else (0, 0)
    n_digits = len(str(max(high, -low)))
    if n_digits in _COMPACT_PATTERNS and n_digits == len(str(low)) and "19" <= str(low) <= str(high) < "21":
        return _COMPACT_PATTERNS[n_digits]
    if low > _EXCEL_DAY_OF_1970 and high < _EXCEL_DAY_OF_2064:
        advice = column.format_advice("excel", "s")
        column.reject_rows(np.isfinite(numbers), f"may count Excel's days or seconds. {advice}")
    # Dates such as 14032024 start with a day or a month, and end in a year near 2000.
    if low > 1e6 and high < 32e6 and (np.abs(finite % 10_000 - 2000) < 100).all():
        advice = column.format_advice("%d%m%Y", "%m%d%Y", "s")
        column.reject_rows(np.isfinite(numbers), f"may be a date or seconds. {advice}")
    if n_digits <= 11:
        return "s"
    # Units differ by a factor of 1000, so an epoch 300 times below the highest is in a coarser one.
    # A number up to 1e8 is no epoch after 1973 in any unit, and is let through.
    column.reject_rows(
        (numbers > 1e8) & (numbers < high / 300),
        f"is far below {high}, as if units were mixed. "
        f"Use one, and name it in {setting_name('time_format')}.",
    )
    if n_digits <= 14:
        return "ms"
    return "us" if n_digits <= 17 else "ns"


def _from_texts(column: RawColumn, pattern: str | None) -> tuple[np.ndarray, str]:
    """Parse by `pattern`, or by the guessed one that reads the most cells. A tie that matters is an error."""
    texts = _tidy_texts(column)
    candidates = [pattern] if pattern else _guess_patterns(texts.dropna())
    readings = {}
    for candidate in candidates:
        try:
            times = pd.to_datetime(texts, format=candidate, errors="coerce", utc=True)
        except (ValueError, re.error) as error:
            advice = column.format_advice("%d/%m/%Y")
            raise UserError(f"{candidate} is no valid pattern ({error}). {advice}") from error
        readings[candidate] = times.dt.tz_localize(None).to_numpy(dtype="datetime64[us]")
    n_unread = {candidate: np.isnat(times).sum() for candidate, times in readings.items()}
    best = min(readings, key=lambda candidate: n_unread[candidate])
    for candidate, times in readings.items():
        if n_unread[candidate] == n_unread[best]:
            differs = times.view(np.int64) != readings[best].view(np.int64)
            advice = column.format_advice(best, candidate)
            column.reject_distinct(differs, f"can be read in two ways. {advice}")
    return column.expand(readings[best], _NO_TIME), best


def _guess_patterns(texts: pd.Series) -> list[str]:
    """Return pandas' guess for a typical cell, in each order of day, month and year that its form allows."""
    text = _typical_cell(texts)
    # pandas can only guess from a four-digit year and a morning hour.
    example, has_short_year = re.subn(r"^(\d\d?([-/. ])\w+\2)(\d\d)\b", r"\g<1>20\3", text)
    example = re.sub(r"(?i)\d\d?(:[\d:.]+ ?)[ap]m\b", r"11\1AM", example)
    with warnings.catch_warnings(action="ignore"):
        pattern = guess_datetime_format(example)
    if not pattern or "%Y" not in pattern or re.fullmatch(_ISO + r" ?(Z|[-+][\d:]+)?", text):
        return [ISO_8601]
    day_and_month_swapped = re.sub(r"(%[dm])(.)(%[dm])(?=.*%Y)", r"\3\2\1", pattern)
    patterns = [pattern, day_and_month_swapped]
    if has_short_year and re.match(r"\d\d[-/]\d\d[-/]", text):
        year_first = re.sub(r"%.(.)%..%Y", r"%Y\1%m\1%d", pattern)
        patterns.append(year_first)
    return [pattern.replace("%Y", "%y") if has_short_year else pattern for pattern in dict.fromkeys(patterns)]


def _typical_cell(texts: pd.Series) -> str:
    """Return a cell of the commonest form, so that a stray one that comes first does not decide."""
    forms = [re.sub(r"\w+", "0", text) for text in texts[:_PATTERN_SAMPLE_SIZE]]
    commonest = mode(sorted(forms)) if forms else ""
    alike = [text for text, form in zip(texts, forms, strict=False) if form == commonest]
    # May is avoided, because it does not show whether the names of months are shortened.
    return min(alike, key=lambda text: (not is_time(text), "may" in text.lower()), default="")
