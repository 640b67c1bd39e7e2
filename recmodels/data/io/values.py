"""From cells to ids and numbers. Each distinct cell is looked at once."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.ids import clean_id
from recmodels.data.io.table import Table
from recmodels.data.io.writing import unescape_formula
from recmodels.errors import UserError

LONGEST_ID = 4096  # characters
ROUNDED = re.compile(r"\d\.\d{1,5}E\+\d\d")  # what Excel makes of a long number
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON and Python allow these, but no file can hold them
# Almost any bytes pass for Windows-1252. UTF-8 then shows as "Ã©", and other alphabets as runs of accents.
_GARBLED = re.compile(r"[ÂÃ][\xa0-\xbf]|â€|[^\x00-\x7f]{4}")


def distinct_cells(table: Table, role: str) -> tuple[np.ndarray, pd.Index]:
    """A code for each row, -1 where the cell is missing, and the cells that the codes stand for."""
    column = table.cells[role]
    if table.separator and isinstance(column.dtype, pd.CategoricalDtype):
        return column.array.codes, column.array.categories
    try:
        return pd.factorize(column)
    except (TypeError, pa.ArrowException) as error:
        raise UserError(f"column {table.label(role)} holds lists or objects, not single values.") from error


def by_row(values: np.ndarray, codes: np.ndarray, missing: object) -> np.ndarray:
    """Spread one value per distinct cell over the rows."""
    return np.append(values, np.array([missing], dtype=values.dtype))[codes]


def parse_ids(table: Table, role: str) -> pd.Categorical:
    """Clean text, with sorted categories, and missing where the cell is blank."""
    column = table.cells[role]
    if column.dtype.kind in "iu" and not column.hasnans:
        numbers = pa.table([pa.array(column)], [role])[role]
        low, high = pc.min_max(numbers).as_py().values()
        if low >= 0 and high < len(numbers):
            return _small_integer_ids([chunk.to_numpy() for chunk in numbers.chunks], high)
    codes, cells = distinct_cells(table, role)
    texts = (
        list(map(str, cells.tolist())) if cells.dtype.kind in "iu" else _clean_ids(table, role, codes, cells)
    )
    categories = pd.Index(sorted(set(texts) - {""}), dtype=object)
    places = pd.Categorical.from_codes(categories.get_indexer(pd.Index(texts, dtype=object)), categories)
    return pd.Categorical.from_codes(by_row(places.codes, codes, -1), dtype=places.dtype, validate=False)


def _small_integer_ids(chunks: list[np.ndarray], largest: int) -> pd.Categorical:
    """The usual case in large files, where a lookup table beats hashing. Each chunk stays in the cache."""
    present = np.zeros(largest + 1, dtype=bool)
    for chunk in chunks:
        present[chunk.astype(np.intp)] = True
    places = pd.Categorical(pd.Index(list(map(str, np.flatnonzero(present).tolist())), dtype=object))
    lookup = np.zeros(len(present), dtype=places.codes.dtype)
    lookup[present] = places.codes
    codes = np.concatenate([lookup[chunk.astype(np.intp)] for chunk in chunks])
    return pd.Categorical.from_codes(codes, dtype=places.dtype, validate=False)


def _clean_ids(table: Table, role: str, codes: np.ndarray, distinct: pd.Index) -> list[str]:
    def refuse(is_wrong: list[bool], problem: str) -> None:
        if any(is_wrong):
            table.refuse(role, by_row(np.array(is_wrong), codes, False), problem)

    cells = distinct.tolist()
    texts = [
        clean_id(cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell)
        for cell in cells
    ]
    refuse(
        [len(text) > LONGEST_ID for text in texts], f"is longer than the limit of {LONGEST_ID:,} characters."
    )
    refuse(
        [not text.isascii() and bool(_SURROGATE.search(text)) for text in texts], "holds half a character."
    )
    if role not in ("title", "tag"):
        exact_below = 2 ** (24 if str(distinct.dtype).lower() in ("float32", "float[pyarrow]") else 53)
        rounded = "is a long number that has lost its last digits. Export the column again, as text."
        refuse([isinstance(cell, float) and abs(cell) >= exact_below for cell in cells], rounded)
        if table.separator:
            refuse([bool(ROUNDED.fullmatch(text)) for text in texts], rounded)
        if table.encoding == "Windows-1252":
            garbled = "looks garbled: the file is neither all UTF-8 nor Windows-1252. Save it in UTF-8."
            refuse([bool(_GARBLED.search(text)) for text in texts], garbled)
    if not table.separator:
        return texts
    if all(re.fullmatch(r"((0|-?[1-9][0-9]{0,14})\.0)?", text) for text in texts):  # integers saved as floats
        return [text.removesuffix(".0") for text in texts]
    return [unescape_formula(text) for text in texts]


def parse_numbers(table: Table, role: str, scale: tuple[float, float] | None = None) -> np.ndarray:
    """float32, and NaN where the cell is not a finite number."""
    column = table.cells[role]
    if column.dtype.kind in "biuf":
        return _finite_float32(column.to_numpy(dtype=np.float64, na_value=np.nan))
    codes, cells = distinct_cells(table, role)
    texts = pd.Series([str(cell) for cell in cells.tolist()], dtype=pd.ArrowDtype(pa.string()))
    numbers, doubtful = _read_numbers(texts.str.strip().str.replace("\u2212", "-"), table, scale)
    if doubtful.any():
        settle = ", or declare the range with data.scale" if role == "rating" else ""
        problem = f"may hold a decimal mark or a thousands separator. Save plain numbers{settle}."
        table.refuse(role, by_row(doubtful, codes, False), problem)
    return by_row(_finite_float32(numbers), codes, np.nan)


def _finite_float32(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.abs(numbers) <= np.finfo(np.float32).max, numbers, np.nan).astype(np.float32)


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
