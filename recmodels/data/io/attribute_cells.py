"""One column of attributes: the type that its cells show, and their values as that type."""

import re
from collections.abc import Set
from contextlib import suppress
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
from recmodels.data.io.times import ISO_8601, is_time, parse_times
from recmodels.errors import UserError

# NA may be Namibia, and `unknown` a genre. Among numbers and dates they are blanks too.
_NO_TEXT = re.compile(r"#?n/a|nan|null|<na>|\\n|[-\u2013\u2014?]?", re.IGNORECASE)
_NO_VALUE = re.compile(
    r"\W*(n\W?[ad]|na[nt]|n|null|none|unknown|missing|tb[acd]|inf|0000[-0: ]*)?\W*", re.IGNORECASE
)
_VECTOR = re.compile(r"\[[-+\d\s.,eE]*\d\.\d[-+\d\s.,eE]*\]")
_DATE_HEADER = re.compile(
    r"(?i)date|timestamp|releas|creat|publish|added|launch|birth|since|(_|\b)(at|on|time)$"
)
_PARTIAL_ISO = re.compile(r"[12]\d{3}(-\d\d){0,2}")


def parse_attribute(
    column: Column, given: AttributeType | None, known: Set[str], time_format: str | None
) -> tuple[np.ndarray, AttributeType]:
    """The values by row, of which vectors have several. A `given` type is declared, or the model's."""
    is_listed = given is not None and given.is_text
    if pa.types.is_nested(column.cells.type):
        if pa.types.is_floating(column.cells.type.value_type) and not is_listed:
            return _vectors(column, column.cells.combine_chunks()), AttributeType("number")
        lists = [f"[{', '.join(map(_literal, cell or ()))}]" for cell in column.cells.to_pylist()]
        column = replace(column, cells=pa.chunked_array([lists]))
    is_native = pa.types.is_floating(column.cells.type) and not _DATE_HEADER.search(column.label)
    if is_native and (given is None or given.kind == "number"):  # as each column of a large embedding is
        dtype = np.float32 if column.cells.type == pa.float32() else np.float64
        return parse_numbers(column, dtype=dtype)[0], given or AttributeType("number")
    cells = _filled(column)
    if not is_listed and (mostly(_VECTOR.fullmatch, cells.index) or column.label.endswith(":float_seq")):
        numbers = [re.findall(r"[-+]?\.?\d[\d.]*(?:[eE][-+]?\d+)?", text) for text in column.texts]
        lists = pa.array([*numbers, []], pa.list_(pa.string())).cast(pa.list_(pa.float32()))
        return _vectors(
            column, lists.take(column.by_row(np.arange(len(numbers)), len(numbers)))
        ), AttributeType("number")
    if given and given.format == UNTYPED and mostly(_is_spelled_date, cells.index):
        given = None
    chosen = given or AttributeType(_evident_kind(column, cells))
    if chosen.is_text:
        return _texts(column, chosen, known)
    try:
        return _measures(column, chosen, time_format)
    except UserError as error:
        if given:
            raise
        if mostly(is_time, cells.index) or mostly(is_number, cells.index):
            others = (
                ["category", "number"]
                if chosen.kind == "date" and mostly(is_number, cells.index)
                else ["category"]
            )
            raise UserError(f"{error} Or are these no {chosen.kind}s? {column.either(*others)}") from error
        return _texts(column, AttributeType("category"), known)  # such as seasons, 2019-20


def blanks_note(column: Column, values: np.ndarray, kind: str) -> list[str]:
    """On the cells that hold something, but no number or date."""
    if values.ndim > 1 or values.dtype == object or not pd.isna(values).any():
        return []
    lost = pd.isna(values) & column.by_row(np.array(column.texts) != "", False)
    note = f"Blank, as they hold no {kind}: {counted(lost.sum(), 'cell')}, the first at"
    return [f"{note} {column.point_at(int(lost.argmax()))}"] if lost.any() else []


def _literal(value: object) -> str:
    text = as_text(value)
    return text if is_number(text) or isinstance(value, dict) else repr(text)


def _filled(column: Column) -> pd.Series:
    """The number of rows of each distinct cell that is no blank."""
    counts = np.bincount(column.by_row(np.arange(len(column.texts)), len(column.texts)))[: len(column.texts)]
    cells = pd.Series(counts, pd.Index(column.texts[: len(counts)], dtype=object))
    return cells[np.array([not _NO_VALUE.fullmatch(text) for text in cells.index], dtype=bool) & (counts > 0)]


def _is_spelled_date(cell: str) -> bool:
    return not is_number(cell) and (is_time(cell) or bool(len(cell) < 40 and re.search(r"(19|20)\d\d", cell)))


def _evident_kind(column: Column, cells: pd.Series) -> str:
    texts = cells.index
    is_numeric = np.array(list(map(is_number, texts)), dtype=bool)
    numbers, strays = cells[is_numeric], cells[~is_numeric]
    if mostly(_is_spelled_date, texts) or (
        mostly(_PARTIAL_ISO.fullmatch, texts) and mostly(is_time, strays.index)
    ):
        return "date"
    # A few words do not make numbers text. Sizes such as S, M and 38 do, and so do lists of numbers.
    are_few = numbers.sum() >= 4 * strays.sum() or (len(strays) == 1 and numbers.sum() > strays.sum())
    are_lists = strays[strays.index.str.fullmatch(r"\d+([,;|] ?\d+)+")].sum() > max(1, cells.sum() / 50)
    if not len(numbers) or not are_few or are_lists or len(numbers) < 2 * len(strays):
        return "category"
    # 20240314 is a date. Under a date's header, so are epochs, Excel's days and 14032024.
    is_dated = _DATE_HEADER.search(column.label) and mostly(
        lambda text: (
            is_time(text) or re.fullmatch(r"(2[6-9]|[345]\d)\d{3}([.,]\d+)?|\d{3,4}(19|20)\d\d", text)
        ),
        texts,
    )
    if is_dated or all(len(text) == 8 and is_time(text) for text in numbers.index):
        return "date"
    has_leading_zeros = numbers.index.str.fullmatch(r"0\d+").mean() > 0.01  # as postcodes have
    return "category" if has_leading_zeros else "number"


def _measures(
    column: Column, chosen: AttributeType, time_format: str | None
) -> tuple[np.ndarray, AttributeType]:
    """Numbers or dates. A few cells may be neither, and are blanks."""
    if chosen.kind == "number":
        convention = chosen.format if chosen.format in DECIMAL_MARKS else None
        values, found = parse_numbers(column, None, convention, np.float64)
    else:
        values, found = parse_dates(column, chosen, time_format)
    is_filled = column.by_row(np.array([not _NO_VALUE.fullmatch(text) for text in column.texts], bool), False)
    if (unread := is_filled & pd.isna(values)).any():
        looks_right = is_number if chosen.kind == "number" else is_time
        misspelled = unread & column.by_row(np.array(list(map(looks_right, column.texts))), False)
        if misspelled.sum() > is_filled.sum() / 100:
            column.refuse(misspelled, f"is no valid {chosen.kind} in the spelling of the others. Mend it.")
        if 2 * unread.sum() >= is_filled.sum():
            count = counted(unread.sum(), "row")
            column.refuse(unread, f"is no {chosen.kind}, though that is the column's type; {count} in all.")
    return values, replace(chosen, format=chosen.format or found)


def parse_dates(
    column: Column, usual: AttributeType, time_format: str | None = None
) -> tuple[np.ndarray, str]:
    """As `parse_times`, but 1995 is a year. The `usual` format, or else `time_format`, settles a doubt."""
    cells = _filled(column).index
    if mostly(_PARTIAL_ISO.fullmatch, cells) and usual.format not in ("excel", "s"):
        return parse_times(column, ISO_8601)
    if usual.is_declared and usual.format and not mostly(re.compile(r"\d{4}-\d\d-\d\d|\d{9}").match, cells):
        with suppress(UserError):
            if not np.isnat((reading := parse_times(column, usual.format))[0]).all():
                return reading
    try:
        times, found = parse_times(column, None)
    except UserError:
        if not (usual.format or time_format):
            raise
        return parse_times(column, usual.format or time_format)
    if found == "s":  # small numbers may be steps in a log, but are no dates
        times[np.abs(times.view(np.int64)) < 10**11] = np.datetime64("NaT")
    return times, found


def _texts(column: Column, chosen: AttributeType, known: Set[str]) -> tuple[np.ndarray, AttributeType]:
    cells = pa.array(clean_texts(column, is_key=False), pa.large_string()).fill_null("").to_pylist()
    cells = ["" if _NO_TEXT.fullmatch(cell) else cell for cell in cells]
    if chosen.kind == "list" or not chosen.is_declared:
        cells, separator = parse_lists(cells, chosen, known)
        if separator:
            chosen = replace(chosen, kind="list", format=chosen.format or separator)
    return column.by_row(np.array([cell or None for cell in cells], dtype=object), None), chosen


def _vectors(column: Column, lists: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    problem = f"is not as long as the longest vector, of {lengths.max()}."
    remedy = f"If it is no vector: {column.either('list')}"
    column.refuse((lengths > 0) & (lengths != lengths.max()), f"{problem} {remedy}")
    vectors = np.full((len(lists), lengths.max()), np.nan, dtype=np.float32)
    vectors[lengths > 0] = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, max(1, lengths.max()))
    return np.where(np.isfinite(vectors), vectors, np.nan)
