"""From cells to numbers: ratings, weights, epochs, attributes, and the values in conditions."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.io.advice import named
from recmodels.data.io.table import Column

DECIMAL_MARKS = {"decimal_point": ".", "decimal_comma": ","}
TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), 1.0)
TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), 0.0)
_SPACE = " \u00a0\u202f"
_CURRENCY = r"(?:US|CA|AU|NZ|HK|[ACR])?\$|[£¥￥元円" + "\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|INR|zł|Kč|kr"
_UNIT = f"[{_SPACE}]?(?:{_CURRENCY}|%)[{_SPACE}]?"


def _spelling(decimal: str) -> str:
    """A number with this decimal mark. Digits may be grouped in threes, or as in India."""
    grouping = f"[{'.,'.replace(decimal, '')}'{_SPACE}]"
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:,[0-9]{{2}})*(?:{grouping}[0-9]{{3}})+"
    digits = rf"(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return f"(?:[-+\u2212]?(?:{_UNIT})?|{_UNIT}[-\u2212]){digits}(?:{_UNIT})?"


_NUMBER = re.compile(f"{_spelling('.')}|{_spelling(',')}")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def parse_numbers(
    column: Column,
    scale: tuple[float, float] | None = None,
    convention: str | None = None,
    dtype: type = np.float32,
) -> tuple[np.ndarray, str | None]:
    """NaN where the cell is not a finite number; and the key of `DECIMAL_MARKS` that the cells show, if any.

    `scale` or `convention` settles a column that both marks fit.
    """
    kind = column.cells.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return _finite(column.as_array(pa.from_numpy_dtype(dtype)), dtype), None
    texts = column.texts
    if all(text.lower() in TRUTHS for text in texts if text):
        return column.by_row(np.array([TRUTHS.get(text.lower()) for text in texts], dtype), np.nan), None
    cells = pa.array(texts, pa.large_string())
    is_plain = pc.all(pc.match_substring_regex(cells, r"^-?\d+(\.\d+)?(e[-+]?\d+)?$")).as_py()  # as most are
    numbers = cells.cast(pa.float64()).to_numpy() if is_plain else _with_mark(cells, ".")
    has_point = pc.match_substring(cells, ".").to_numpy(zero_copy_only=False) & ~np.isnan(numbers)
    # Among semicolons, "1.234" beside "56" is as likely to be a thousand as a fraction.
    is_in_doubt = column.table.separator == ";" and not has_point.all()
    if convention or is_in_doubt or pc.any(pc.match_substring(cells, ",")).as_py():
        comma = _with_mark(cells, ",")
        low, high = scale or (-np.inf, np.inf)
        point_fits, comma_fits = (((low <= values) & (values <= high)).sum() for values in (numbers, comma))
        if point_fits != comma_fits:
            convention = "decimal_comma" if comma_fits > point_fits else "decimal_point"
        elif convention is None:
            by_scale = f"Save plain numbers, or declare the range of ratings in {named('scale')}."
            remedy = column.either(*DECIMAL_MARKS) if column.declaring else by_scale
            problem = f"may hold a decimal mark or a thousands separator. {remedy}"
            column.refuse_distinct((numbers > comma) | (numbers < comma), problem)
        numbers = comma if convention == "decimal_comma" else numbers
    elif has_point.any():
        convention = "decimal_point"
    if not is_plain:
        _require_one_currency(column, cells.filter(~np.isnan(numbers)))
    return column.by_row(_finite(numbers, dtype), np.nan), convention


def is_unrated(column: Column, numbers: np.ndarray, markers: Sequence[str]) -> np.ndarray:
    """The rows whose cell is one of `markers`, as a number or as text."""
    words = {marker.strip().lower() for marker in markers}
    words |= {""} if "nan" in words else set()
    by_text = np.array([text.lower() in words for text in column.texts], dtype=bool)
    by_value = pd.to_numeric(np.array(markers, dtype=object), errors="coerce").astype(np.float32)
    return column.by_row(by_text, "" in words) | np.isin(numbers, by_value)


def _require_one_currency(column: Column, numbers: pa.Array) -> None:
    signs = pc.extract_regex(numbers, f"(?P<sign>{_CURRENCY})").drop_null().field("sign")
    if len(currencies := sorted(signs.unique().to_pylist())) > 1:
        problem = f"is in one of several currencies ({', '.join(currencies)}). Convert them to one."
        column.refuse(column.rows_where(lambda text: is_number(text) and currencies[0] in text), problem)


def _finite(numbers: np.ndarray, dtype: type) -> np.ndarray:
    return np.where(np.abs(numbers) <= np.finfo(dtype).max, numbers, np.nan).astype(dtype, copy=False)


def _with_mark(cells: pa.Array, decimal: str) -> np.ndarray:
    cells = pc.replace_substring(cells, "\u2212", "-")
    bare = pc.replace_substring_regex(cells, f"{_CURRENCY}|[^-+0-9eE{decimal}]", "")
    is_sound = pc.match_substring_regex(cells, f"^{_spelling(decimal)}$")
    numbers = pc.if_else(is_sound, pc.replace_substring(bare, decimal, "."), "nan").cast(pa.float64())
    return pc.divide(numbers, pc.if_else(pc.match_substring(cells, "%"), 100, 1)).to_numpy()
