"""Parses cells as numbers, for ratings, weights, Unix times, attributes and the values in item filters.

For speed, only a column's distinct cells are parsed. `column.expand(values, missing)` turns the results into
one for each row, with `missing` for a null. A column's `reject_` methods raise at the first flagged cell.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.io.advice import setting_name
from recmodels.data.io.table import RawColumn

DECIMAL_MARKS = {"decimal_point": ".", "decimal_comma": ","}
BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), 1.0)
BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), 0.0)
_SPACES = " \u00a0\u202f"
_CURRENCY = r"(?:US|CA|AU|NZ|HK|[ACR])?\$|[£¥￥元円" + "\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|INR|zł|Kč|kr"
_UNIT = f"[{_SPACES}]?(?:{_CURRENCY}|%)[{_SPACES}]?"
_PLAIN_NUMBER = r"^-?\d+(\.\d+)?(e[-+]?\d+)?$"  # Most cells are like this, and Arrow casts them directly.


def _number_pattern(decimal_mark: str) -> str:
    """Return a regex for numbers with this mark. Digits may be grouped in threes, or as in India."""
    grouping = f"[{'.,'.replace(decimal_mark, '')}'{_SPACES}]"
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:,[0-9]{{2}})*(?:{grouping}[0-9]{{3}})+"
    digits = rf"(?:(?:{whole})(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return f"(?:[-+\u2212]?(?:{_UNIT})?|{_UNIT}[-\u2212]){digits}(?:{_UNIT})?"


_NUMBER = re.compile(f"{_number_pattern('.')}|{_number_pattern(',')}")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def parse_numbers(
    column: RawColumn,
    scale: tuple[float, float] | None = None,
    convention: str | None = None,
    dtype: type = np.float32,
) -> tuple[np.ndarray, str | None]:
    """Parse a column with the decimal mark that gives the most numbers within `scale`.

    If both marks do equally well, `convention`, which is a key of `DECIMAL_MARKS`, settles it.

    Returns:
        A number for each row, which is NaN if the cell is not a finite number; and the convention that
        the cells show, if any.
    """
    cell_type = column.cells.type
    if pa.types.is_integer(cell_type) or pa.types.is_floating(cell_type) or pa.types.is_boolean(cell_type):
        return _nan_unless_finite(column.to_numpy(pa.from_numpy_dtype(dtype)), dtype), None
    texts = column.distinct_texts
    if all(text.lower() in BOOLEANS for text in texts if text):
        return column.expand(np.array([BOOLEANS.get(text.lower()) for text in texts], dtype), np.nan), None

    cells = pa.array(texts, pa.large_string())
    are_plain = pc.all(pc.match_substring_regex(cells, _PLAIN_NUMBER)).as_py()
    numbers = cells.cast(pa.float64()).to_numpy() if are_plain else _parse_with_mark(cells, ".")
    has_point = pc.match_substring(cells, ".").to_numpy(zero_copy_only=False) & ~np.isnan(numbers)
    # In a file that is split at semicolons, "1.234" beside "56" is as likely a thousand as a fraction.
    point_may_group = column.table.separator == ";" and not has_point.all()
    if convention or point_may_group or pc.any(pc.match_substring(cells, ",")).as_py():
        with_comma = _parse_with_mark(cells, ",")
        convention = _choose_convention(column, numbers, with_comma, scale, convention)
        if convention == "decimal_comma":
            numbers = with_comma
    elif has_point.any():
        convention = "decimal_point"
    if not are_plain:
        _require_one_currency(column, cells.filter(~np.isnan(numbers)))
    return column.expand(_nan_unless_finite(numbers, dtype), np.nan), convention


def _choose_convention(
    column: RawColumn,
    with_point: np.ndarray,
    with_comma: np.ndarray,
    scale: tuple[float, float] | None,
    default: str | None,
) -> str | None:
    """Choose between two readings of the distinct cells. A tie with no default is an error if they differ."""
    low, high = scale or (-np.inf, np.inf)
    n_with_point = ((low <= with_point) & (with_point <= high)).sum()
    n_with_comma = ((low <= with_comma) & (with_comma <= high)).sum()
    if n_with_point != n_with_comma:
        return "decimal_comma" if n_with_comma > n_with_point else "decimal_point"
    if default is None:
        if column.type_setting:  # For an attribute, the user can declare the convention as its type.
            advice = column.format_advice(*DECIMAL_MARKS)
        else:
            advice = f"Save plain numbers, or declare the range of ratings in {setting_name('scale')}."
        differs = (with_point > with_comma) | (with_point < with_comma)  # Unlike !=, this ignores NaN.
        column.reject_distinct(differs, f"may hold a decimal mark or a thousands separator. {advice}")
    return default


def is_unrated(column: RawColumn, numbers: np.ndarray, markers: Sequence[str]) -> np.ndarray:
    """Return whether each row's cell equals one of `markers`, as a number or as text."""
    words = {marker.strip().lower() for marker in markers}
    if "nan" in words:
        words.add("")
    is_marker_text = np.array([text.lower() in words for text in column.distinct_texts], dtype=bool)
    marker_values = pd.to_numeric(np.array(markers, dtype=object), errors="coerce").astype(np.float32)
    return column.expand(is_marker_text, "" in words) | np.isin(numbers, marker_values)


def _require_one_currency(column: RawColumn, number_cells: pa.Array) -> None:
    signs = pc.extract_regex(number_cells, f"(?P<sign>{_CURRENCY})").drop_null().field("sign")
    currencies = sorted(signs.unique().to_pylist())
    if len(currencies) > 1:
        column.reject_rows(
            column.rows_where(lambda text: is_number(text) and currencies[0] in text),
            f"is in one of several currencies ({', '.join(currencies)}). Convert them to one.",
        )


def _nan_unless_finite(numbers: np.ndarray, dtype: type) -> np.ndarray:
    return np.where(np.abs(numbers) <= np.finfo(dtype).max, numbers, np.nan).astype(dtype, copy=False)


def _parse_with_mark(cells: pa.Array, decimal_mark: str) -> np.ndarray:
    """Parse cells that may have grouped digits, a currency or a percent sign. Others become NaN."""
    cells = pc.replace_substring(cells, "\u2212", "-")
    is_valid = pc.match_substring_regex(cells, f"^{_number_pattern(decimal_mark)}$")
    bare = pc.replace_substring_regex(cells, f"{_CURRENCY}|[^-+0-9eE{decimal_mark}]", "")
    bare = pc.replace_substring(bare, decimal_mark, ".")
    numbers = pc.if_else(is_valid, bare, "nan").cast(pa.float64())
    divisors = pc.if_else(pc.match_substring(cells, "%"), 100, 1)
    return pc.divide(numbers, divisors).to_numpy()
