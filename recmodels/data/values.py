"""From cells to ids and numbers. Each distinct cell is looked at once."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from recmodels.data.ids import clean_id
from recmodels.data.table import Table
from recmodels.data.writing import unescape_formula
from recmodels.errors import UserError

LONGEST_ID = 4096  # characters
_ROUNDED = re.compile(r"\d\.\d{1,5}E\+\d\d")  # what Excel makes of a long number


def distinct_cells(table: Table, role: str) -> tuple[np.ndarray, pd.Index]:
    """A code for each row, -1 where the cell is missing, and the cells that the codes stand for."""
    column = table.cells[role]
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.codes.to_numpy(), column.cat.categories
    try:
        return pd.factorize(column)
    except (TypeError, pa.ArrowException) as error:
        raise UserError(f"column {table.label(role)} holds lists or objects, not single values.") from error


def refuse(table: Table, role: str, wrong_rows: np.ndarray, problem: str) -> None:
    if wrong_rows.any():
        raise UserError(f"{table.point_at(role, int(wrong_rows.argmax()))} {problem}")


def by_row(values: np.ndarray, codes: np.ndarray, missing: object) -> np.ndarray:
    return np.append(values, np.array([missing], dtype=values.dtype))[codes]


def parse_ids(table: Table, role: str) -> pd.Categorical:
    """Clean text, with sorted categories, and missing where the cell is blank."""
    codes, cells = distinct_cells(table, role)
    exact_below = 2 ** (24 if cells.dtype.name.lower() == "float32" else 53)
    texts = []
    for code, cell in enumerate(cells.tolist()):
        text = clean_id(cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell)
        if len(text) > LONGEST_ID:
            refuse(table, role, codes == code, f"is longer than the limit of {LONGEST_ID:,} characters.")
        if (isinstance(cell, float) and abs(cell) >= exact_below) or _ROUNDED.fullmatch(text):
            problem = "is a long number that has lost its last digits. Export the column again, as text."
            refuse(table, role, codes == code, problem)
        texts.append(unescape_formula(text) if table.separator else text)
    categories = pd.Index(sorted(set(texts) - {""}), dtype=object)
    places = categories.get_indexer(pd.Index(texts, dtype=object)).astype(np.int32)
    return pd.Categorical.from_codes(by_row(places, codes, -1), categories, validate=False)


def parse_numbers(table: Table, role: str, scale: tuple[float, float] | None = None) -> np.ndarray:
    """float32, and NaN where the cell is not a finite number."""
    column = table.cells[role]
    with np.errstate(over="ignore"):
        if column.dtype.kind in "biuf":
            numbers = column.to_numpy(dtype=np.float32, na_value=np.nan)
        else:
            codes, cells = distinct_cells(table, role)
            texts = pd.Series([str(cell) for cell in cells.tolist()], dtype=pd.ArrowDtype(pa.string()))
            distinct, doubtful = _read_numbers(texts.str.strip().str.replace("\u2212", "-"), table, scale)
            if doubtful.any():
                settle = ", or declare the range with data.scale" * (role == "rating")
                problem = f"may hold a decimal mark or a thousands separator. Save plain numbers{settle}."
                refuse(table, role, by_row(doubtful, codes, False), problem)
            numbers = by_row(distinct.astype(np.float32), codes, np.nan)
    return np.where(np.isfinite(numbers), numbers, np.float32(np.nan))


def _read_numbers(
    texts: pd.Series, table: Table, scale: tuple[float, float] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers under the convention that suits the most cells, and where the other suits as well."""
    point = _under_convention(texts, decimal=".", thousands=",")
    # Among semicolons, "1.234" beside "56" is as likely to be a thousand as a fraction.
    continental = table.separator == ";" and not texts.str.contains(".", regex=False).all()
    if not continental and not texts.str.contains(",", regex=False).any():
        return point, np.zeros(len(texts), dtype=bool)
    comma = _under_convention(texts, decimal=",", thousands=".")
    low, high = scale or (-np.inf, np.inf)
    point_fits, comma_fits = (((low <= values) & (values <= high)).sum() for values in (point, comma))
    doubtful = (np.abs(point - comma) > 0) & (point_fits == comma_fits)
    return (comma if comma_fits > point_fits else point), doubtful


def _under_convention(texts: pd.Series, decimal: str, thousands: str) -> np.ndarray:
    grouping = f"[{thousands} '\u00a0\u202f]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{grouping}[0-9]{{3}})+)"
    fits = texts.str.fullmatch(
        rf"[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )
    plain = texts.where(fits).str.replace(grouping, "", regex=True).str.replace(decimal, ".", regex=False)
    return pa.array(plain).cast(pa.float64()).to_numpy(zero_copy_only=False)
