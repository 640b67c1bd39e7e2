"""One column of attributes: the type that its cells show, and their values as that type."""

import re
from collections.abc import Set
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.attribute_types import UNTYPED, AttributeType
from recmodels.data.io.lists import parse_lists
from recmodels.data.io.numbers import DECIMAL_MARKS, is_number, parse_numbers
from recmodels.data.io.table import Column, as_text, counted, mostly
from recmodels.data.io.texts import clean_texts
from recmodels.data.io.times import ISO_8601, UNITS, is_time, parse_times
from recmodels.errors import UserError

# NA may be Namibia, and `unknown` a genre. Among numbers and dates they are blanks too.
_NO_TEXT = re.compile(r"#?n/a|nan|null|<na>|\\n|[-\u2013\u2014?]?", re.IGNORECASE)
_NO_VALUE = re.compile(
    r"\W*(n\W?[ad]|na[nt]|n|null|none|unknown|missing|tb[acd]|inf|0000[-0: ]*)?\W*", re.IGNORECASE
)
_VECTOR = re.compile(r"\[[-+\d\s.,eE]*\d\.\d[-+\d\s.,eE]*\]")
_DATE_HEADER = re.compile(r"(?i)date|stamp|releas|creat|publish|added|launch|birth|since|(_|\b)(at|on|time)$")
_YEAR_FIRST = re.compile(r"[12]\d{3}(-\d\d){0,2}")  # a year, a month or a day
_DAY_NUMBER = re.compile(r"(2[6-9]|[345]\d)\d{3}([.,]\d+)?|\d{3,4}(19|20)\d\d")  # Excel's, or 14032024
_NUMBER = AttributeType("number")


def parse_attribute(
    column: Column, given: AttributeType | None, known: Set[str], time_format: str | None
) -> tuple[np.ndarray, AttributeType]:
    """The values by row, of which vectors have several. A `given` type is declared, or the model's."""
    kind = column.cells.type
    may_be_numbers = given is None or given.kind == "number"
    if may_be_numbers and pa.types.is_floating(kind) and not _DATE_HEADER.search(column.label):
        # With no look at single cells, since an embedding has millions.
        dtype = np.float32 if kind == pa.float32() else np.float64
        return parse_numbers(column, dtype=dtype)[0], given or _NUMBER
    if pa.types.is_nested(kind):
        if may_be_numbers and pa.types.is_floating(kind.value_type):
            return _vectors(column, column.cells.combine_chunks()), _NUMBER
        lists = [f"[{', '.join(map(_literal, cell or ()))}]" for cell in column.cells.to_pylist()]
        column = replace(column, cells=pa.chunked_array([lists]))
    if given and given.is_text:
        return _texts(column, given, known)
    counts = _row_counts(column)
    if mostly(_VECTOR.fullmatch, counts.index) or column.label.lower().endswith(":float_seq"):
        return _vectors(column, _numbers_within(column)), _NUMBER
    if given and not (given.format == UNTYPED and mostly(_is_spelled_date, counts.index)):
        return _measures(column, given, time_format)
    evident = AttributeType(_evident_kind(column.label, counts))
    if evident.is_text:
        return _texts(column, evident, known)
    try:
        return _measures(column, evident, time_format)
    except UserError as error:
        are_numbers = mostly(is_number, counts.index)
        if not are_numbers and not mostly(is_time, counts.index):  # such as seasons, 2019-20
            return _texts(column, AttributeType("category"), known)
        others = ["category", "number"] if are_numbers and evident.kind == "date" else ["category"]
        raise UserError(f"{error} Or are these no {evident.kind}s? {column.either(*others)}") from error


def blanks_note(column: Column, values: np.ndarray, kind: str) -> list[str]:
    """On the cells that hold something, but no number or date."""
    if values.ndim > 1 or values.dtype == object or not pd.isna(values).any():
        return []
    lost = pd.isna(values) & column.rows_where(bool)
    note = f"Blank, as they hold no {kind}: {counted(lost.sum(), 'cell')}, the first at"
    return [f"{note} {column.point_at(int(lost.argmax()))}"] if lost.any() else []


def _literal(value: object) -> str:
    text = as_text(value)
    return text if is_number(text) or isinstance(value, dict) else repr(text)


def _has_value(cell: str) -> bool:
    return _NO_VALUE.fullmatch(cell) is None


def _row_counts(column: Column) -> pd.Series:
    """Of each distinct cell that has a value."""
    texts = column.texts
    counts = np.bincount(column.by_row(np.arange(len(texts)), len(texts)), minlength=len(texts) + 1)[:-1]
    return pd.Series(counts, pd.Index(texts, dtype=object))[np.fromiter(map(_has_value, texts), bool)]


def _is_spelled_date(cell: str) -> bool:
    """It may be one: whether it is, only parsing tells."""
    has_year = len(cell) < 40 and re.search(r"(19|20)\d\d", cell) is not None
    return (has_year or is_time(cell)) and not is_number(cell)


def _evident_kind(header: str, counts: pd.Series) -> str:
    cells = counts.index
    is_numeric = np.fromiter(map(is_number, cells), bool)
    numbers = counts[is_numeric]
    strays = counts[~is_numeric]
    if len(strays) >= len(numbers):
        return "date" if mostly(_is_spelled_date, cells) else "category"
    # Dates, of some of which only the year is known.
    if mostly(is_time, strays.index) and mostly(_YEAR_FIRST.fullmatch, cells):
        return "date"
    # A few words do not make numbers text. Sizes such as S, M and 38 do, and so do lists of numbers.
    are_few = numbers.sum() >= 4 * strays.sum() or (len(strays) == 1 and numbers.sum() > strays.sum())
    n_lists = strays[strays.index.str.fullmatch(r"\d+([,;|] ?\d+)+")].sum()
    if not are_few or len(numbers) < 2 * len(strays) or n_lists > max(1, counts.sum() / 50):
        return "category"
    if all(len(cell) == 8 and is_time(cell) for cell in numbers.index):  # as 20240314 is
        return "date"
    if _DATE_HEADER.search(header) and mostly(
        lambda cell: is_time(cell) or _DAY_NUMBER.fullmatch(cell), cells
    ):
        return "date"
    has_leading_zeros = numbers.index.str.fullmatch(r"0\d+").mean() > 0.01  # as postcodes have
    return "category" if has_leading_zeros else "number"


def _measures(
    column: Column, own: AttributeType, time_format: str | None
) -> tuple[np.ndarray, AttributeType]:
    """Numbers or dates. A few cells may be neither, and are blanks."""
    if own.kind == "number":
        values, found = parse_numbers(
            column, None, own.format if own.format in DECIMAL_MARKS else None, np.float64
        )
    else:
        values, found = parse_dates(column, own, time_format)
    if pd.isna(values).any():
        has_value = column.rows_where(_has_value)
        unread = has_value & pd.isna(values)
        misspelled = unread & column.rows_where(is_number if own.kind == "number" else is_time)
        if misspelled.sum() > has_value.sum() / 100:
            column.refuse(misspelled, f"is no valid {own.kind} in the spelling of the others. Mend it.")
        if 2 * unread.sum() >= has_value.sum():
            count = counted(unread.sum(), "row")
            column.refuse(unread, f"is no {own.kind}, though that is the column's type; {count} in all.")
    return values, replace(own, format=own.format or found)


def parse_dates(column: Column, own: AttributeType, time_format: str | None = None) -> tuple[np.ndarray, str]:
    """As `parse_times`, but 1995 is a year. The type's format, or else `time_format`, settles a doubt."""
    cells = list(filter(_has_value, column.texts))
    if mostly(_YEAR_FIRST.fullmatch, cells):
        return parse_times(column, ISO_8601)
    if own.is_declared and own.format and "%" in own.format:
        times, found = parse_times(column, own.format)
        if not np.isnat(times).all():  # an update or a condition may be spelled otherwise
            return times, found
    try:
        times, found = parse_times(column, None)
    except UserError:
        if not (own.format or time_format):
            raise
        return parse_times(column, own.format or time_format)
    if found == "s" and not mostly(is_time, cells):  # small numbers may be steps in a log, but are no dates
        return parse_times(column, own.format if own.format in UNITS else ISO_8601)
    return times, found


def _texts(column: Column, chosen: AttributeType, known: Set[str]) -> tuple[np.ndarray, AttributeType]:
    cells = pa.array(clean_texts(column, is_key=False), pa.large_string()).fill_null("").to_pylist()
    cells = ["" if _NO_TEXT.fullmatch(cell) else cell for cell in cells]
    if chosen.kind == "list" or not chosen.is_declared:
        cells, separator = parse_lists(cells, chosen, known)
        if separator:
            chosen = replace(chosen, kind="list", format=chosen.format or separator)
    return column.by_row(np.array([cell or None for cell in cells], dtype=object), None), chosen


def _numbers_within(column: Column) -> pa.Array:
    """A list for each row, from text as pandas, NumPy or RecBole write a vector."""
    numbers = [re.findall(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", text) for text in column.texts]
    lists = pa.array([*numbers, []], pa.list_(pa.string())).cast(pa.list_(pa.float32()))
    return lists.take(column.by_row(np.arange(len(numbers)), len(numbers)))


def _vectors(column: Column, lists: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    problem = f"is not as long as the longest vector, of {lengths.max()}."
    remedy = f"If it is no vector: {column.either('list')}"
    column.refuse((lengths > 0) & (lengths != lengths.max()), f"{problem} {remedy}")
    vectors = np.full((len(lists), lengths.max()), np.nan, dtype=np.float32)
    vectors[lengths > 0] = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, max(1, lengths.max()))
    return np.where(np.isfinite(vectors), vectors, np.nan)
