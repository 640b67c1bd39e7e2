"""Parses one column of attributes: infers its type from its cells, and converts them to that type.

An `AttributeType` has a `kind`, such as number, date or list, and a `format`: a decimal mark, a time format
or a list's separator. It `is_declared` if the user gave it. To save work, only a column's `distinct_texts`
are parsed, and its `expand` turns the results into one value for each row.
"""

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
from recmodels.data.io.table import RawColumn, as_text, mostly, pluralized
from recmodels.data.io.texts import clean_texts
from recmodels.data.io.times import ISO_8601, TIME_UNITS, is_time, parse_times
from recmodels.errors import UserError

# In text, NA may be Namibia and `unknown` may be a genre. Among numbers and dates they are blanks.
# \N is how database dumps write a null.
_BLANK_TEXT = re.compile(r"#?n/a|nan|null|<na>|\\n|[-\u2013\u2014?]?", re.IGNORECASE)
_BLANK_NUMBER_OR_DATE = re.compile(
    r"\W*(n\W?[ad]|na[nt]|n|null|none|unknown|missing|tb[acd]|inf|0000[-0: ]*)?\W*", re.IGNORECASE
)
_VECTOR = re.compile(r"\[[-+\d\s.,eE]*\d\.\d[-+\d\s.,eE]*\]")
_DATE_HEADER = re.compile(r"(?i)date|stamp|releas|creat|publish|added|launch|birth|since|(_|\b)(at|on|time)$")
_YEAR_FIRST = re.compile(r"[12]\d{3}(-\d\d){0,2}")  # It matches 2024, 2024-03 and 2024-03-14.
_DAY_NUMBER = re.compile(r"(2[6-9]|[345]\d)\d{3}([.,]\d+)?|\d{3,4}(19|20)\d\d")  # Excel's 45365, or 14032024
_NUMBER_TYPE = AttributeType("number")


def parse_attribute(
    column: RawColumn, given: AttributeType | None, known_values: Set[str], time_format: str | None
) -> tuple[np.ndarray, AttributeType]:
    """Parse a column as the `given` type, or as the type that its cells show.

    Args:
        column: The raw cells.
        given: The type that the user declared, that a trained model has, or that the header implies.
        known_values: The values that a trained model has in this column. They are never split as lists.
        time_format: The format of the ratings' times, which settles dates that have two readings.

    Returns:
        The values, of shape (rows,), or (rows, width) for vectors; and their type.
    """
    cell_type = column.cells.type
    may_be_numbers = given is None or given.kind == "number"
    if may_be_numbers and pa.types.is_floating(cell_type) and not _DATE_HEADER.search(column.label):
        # This path looks at no single cell, because an embedding has millions.
        dtype = np.float32 if cell_type == pa.float32() else np.float64
        return parse_numbers(column, dtype=dtype)[0], given or _NUMBER_TYPE
    if pa.types.is_nested(cell_type):
        if may_be_numbers and pa.types.is_floating(cell_type.value_type):
            return _stack_vectors(column, column.cells.combine_chunks()), _NUMBER_TYPE
        # Other lists are written out as text, so that one parser serves both.
        lists = [f"[{', '.join(map(_as_literal, cell or ()))}]" for cell in column.cells.to_pylist()]
        column = replace(column, cells=pa.chunked_array([lists]))
    if given and given.holds_strings:
        return _parse_texts(column, given, known_values)

    counts = _value_counts(column)
    cells = counts.index
    # RecBole marks the header of a column of vectors with `:float_seq`.
    if mostly(_VECTOR.fullmatch, cells) or column.label.lower().endswith(":float_seq"):
        return _stack_vectors(column, _extract_numbers(column)), _NUMBER_TYPE
    # `UNTYPED` marks a model's numbers that have no recorded type. They may be dates, held as years.
    if given and not (given.format == UNTYPED and mostly(_may_be_date_text, cells)):
        return _parse_numbers_or_dates(column, given, time_format)
    inferred = AttributeType(_infer_kind(column.label, counts))
    if inferred.holds_strings:
        return _parse_texts(column, inferred, known_values)
    try:
        return _parse_numbers_or_dates(column, inferred, time_format)
    except UserError as error:
        are_numbers = mostly(is_number, cells)
        if not are_numbers and not mostly(is_time, cells):  # They may be seasons, such as 2019-20.
            return _parse_texts(column, AttributeType("category"), known_values)
        other_kinds = ["category", "number"] if are_numbers and inferred.kind == "date" else ["category"]
        advice = column.format_advice(*other_kinds)  # It names the settings that declare those types.
        raise UserError(f"{error} Or are these no {inferred.kind}s? {advice}") from error


def unparsed_cells_notes(column: RawColumn, values: np.ndarray, kind: str) -> list[str]:
    """Return a note on the cells that became blanks because they hold no number or date, if there are any."""
    if values.ndim > 1 or values.dtype == object or not pd.isna(values).any():
        return []
    is_lost = pd.isna(values) & column.rows_where(bool)
    if not is_lost.any():
        return []
    first = column.describe_cell(int(is_lost.argmax()))
    return [f"Blank, as they hold no {kind}: {pluralized(is_lost.sum(), 'cell')}, the first at {first}"]


def _as_literal(value: object) -> str:
    text = as_text(value)
    return text if is_number(text) or isinstance(value, dict) else repr(text)


def _has_value(cell: str) -> bool:
    return _BLANK_NUMBER_OR_DATE.fullmatch(cell) is None


def _value_counts(column: RawColumn) -> pd.Series:
    """Count the rows of each distinct cell that is not blank."""
    texts = column.distinct_texts
    codes = column.expand(np.arange(len(texts)), missing=len(texts))
    counts = np.bincount(codes, minlength=len(texts) + 1)[:-1]
    return pd.Series(counts, pd.Index(texts, dtype=object))[np.fromiter(map(_has_value, texts), bool)]


def _may_be_date_text(cell: str) -> bool:
    """Return whether a cell that is not a number could be a date. Only parsing tells whether it is."""
    has_year = len(cell) < 40 and re.search(r"(19|20)\d\d", cell) is not None
    return (has_year or is_time(cell)) and not is_number(cell)


def _infer_kind(header: str, counts: pd.Series) -> str:
    """Return `number`, `date` or `category`, from the row count of each distinct cell.

    The thresholds are rules of thumb. The user can overrule them by declaring the type.
    """
    cells = counts.index
    is_numeric = np.fromiter(map(is_number, cells), bool)
    numbers = counts[is_numeric]
    words = counts[~is_numeric]
    if len(words) >= len(numbers):
        return "date" if mostly(_may_be_date_text, cells) else "category"
    if mostly(is_time, words.index) and mostly(_YEAR_FIRST.fullmatch, cells):
        return "date"  # Of some of these dates only the year is known.

    # A few words do not turn numbers into categories. Sizes such as S, M and 38 do, as do lists of numbers.
    has_few_word_rows = numbers.sum() >= 4 * words.sum() or (len(words) == 1 and numbers.sum() > words.sum())
    has_few_distinct_words = len(numbers) >= 2 * len(words)
    n_list_rows = words[words.index.str.fullmatch(r"\d+([,;|] ?\d+)+")].sum()
    has_few_lists = n_list_rows <= max(1, counts.sum() / 50)
    if not (has_few_word_rows and has_few_distinct_words and has_few_lists):
        return "category"

    if all(len(cell) == len("20240314") and is_time(cell) for cell in numbers.index):
        return "date"
    if _DATE_HEADER.search(header) and mostly(_may_be_numeric_date, cells):
        return "date"
    has_leading_zeros = numbers.index.str.fullmatch(r"0\d+").mean() > 0.01  # Postcodes have them.
    return "category" if has_leading_zeros else "number"


def _may_be_numeric_date(cell: str) -> bool:
    return is_time(cell) or _DAY_NUMBER.fullmatch(cell) is not None


def _parse_numbers_or_dates(
    column: RawColumn, attribute: AttributeType, time_format: str | None
) -> tuple[np.ndarray, AttributeType]:
    """Parse a column of the type number or date. A few cells may be unreadable, and become blanks."""
    kind = attribute.kind
    if kind == "number":
        convention = attribute.format if attribute.format in DECIMAL_MARKS else None
        values, used_format = parse_numbers(column, None, convention, np.float64)
    else:
        values, used_format = parse_dates(column, attribute, time_format)
    if pd.isna(values).any():
        has_value = column.rows_where(_has_value)
        is_unread = has_value & pd.isna(values)
        in_other_format = is_unread & column.rows_where(is_number if kind == "number" else is_time)
        if in_other_format.sum() > has_value.sum() / 100:
            column.reject_rows(in_other_format, f"is no valid {kind} in the spelling of the others. Mend it.")
        if 2 * is_unread.sum() >= has_value.sum():
            count = pluralized(is_unread.sum(), "row")
            column.reject_rows(is_unread, f"is no {kind}, though that is the column's type; {count} in all.")
    return values, replace(attribute, format=attribute.format or used_format)


def parse_dates(
    column: RawColumn, attribute: AttributeType, time_format: str | None = None
) -> tuple[np.ndarray, str]:
    """Return each row's date, or NaT, and the format used. A number such as 1995 is taken for a year.

    If the cells have two readings, the attribute's format settles it, or else `time_format`.
    """
    cells = list(filter(_has_value, column.distinct_texts))
    if mostly(_YEAR_FIRST.fullmatch, cells):
        return parse_times(column, ISO_8601)
    if attribute.is_declared and attribute.format and "%" in attribute.format:
        times, used_format = parse_times(column, attribute.format)
        if not np.isnat(times).all():  # Dates that come after training may have another format.
            return times, used_format
    try:
        times, used_format = parse_times(column, None)
    except UserError:
        if not (attribute.format or time_format):
            raise
        return parse_times(column, attribute.format or time_format)
    if used_format == "s" and not mostly(is_time, cells):
        # Small numbers were read as seconds. That suits the order of ratings, but they are not dates.
        return parse_times(column, attribute.format if attribute.format in TIME_UNITS else ISO_8601)
    return times, used_format


def _parse_texts(
    column: RawColumn, attribute: AttributeType, known_values: Set[str]
) -> tuple[np.ndarray, AttributeType]:
    cells = pa.array(clean_texts(column, is_id=False), pa.large_string()).fill_null("").to_pylist()
    cells = ["" if _BLANK_TEXT.fullmatch(cell) else cell for cell in cells]
    if attribute.kind == "list" or not attribute.is_declared:
        cells, separator = parse_lists(cells, attribute, known_values)
        if separator:
            attribute = replace(attribute, kind="list", format=attribute.format or separator)
    return column.expand(np.array([cell or None for cell in cells], dtype=object), None), attribute


def _extract_numbers(column: RawColumn) -> pa.Array:
    """Return a list of numbers for each row, from vectors as pandas, NumPy or RecBole write them."""
    number = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
    numbers = [re.findall(number, text) for text in column.distinct_texts]
    lists = pa.array([*numbers, []], pa.list_(pa.string())).cast(pa.list_(pa.float32()))
    return lists.take(column.expand(np.arange(len(numbers)), missing=len(numbers)))


def _stack_vectors(column: RawColumn, lists: pa.Array) -> np.ndarray:
    """Return a (rows, width) array. A row with no vector is all NaN."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    width = lengths.max()
    advice = f"If it is no vector: {column.format_advice('list')}"
    column.reject_rows(
        (lengths > 0) & (lengths != width), f"is not as long as the longest vector, of {width}. {advice}"
    )
    vectors = np.full((len(lists), width), np.nan, dtype=np.float32)
    vectors[lengths > 0] = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, max(1, width))
    return np.where(np.isfinite(vectors), vectors, np.nan)
