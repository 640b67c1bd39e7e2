"""The further columns of a table of users or of items, each as numbers or as text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.ids import clean_id
from recmodels.data.io.advice import named
from recmodels.data.io.columns import plain
from recmodels.data.io.roles import Places, is_id
from recmodels.data.io.table import Column, Table, as_text, is_number, mostly
from recmodels.data.io.times import is_time, parse_times
from recmodels.data.io.values import parse_ids, parse_numbers
from recmodels.errors import UserError, require, unknown_name

_BLANKS = {"", "na", "n/a", "nan", "null", "none", "-", "?", "\\n"}
_VECTOR = re.compile(r"\[[-+\d\s.,eE]*\d\.\d[-+\d\s.,eE]*\]")
_YEAR = r"\((\d{4})\)\s*$"


def read_attributes(
    table: Table, places: Places, side: str, chosen: Sequence[str] | None, types: Mapping[str, str]
) -> pd.DataFrame | None:
    """Indexed by id; of a repeated id, the last row stands. None if there is no such column.

    A column of vectors `e` becomes `e0`, `e1`, ...; a date becomes its year, with a fraction. The year in a
    title such as `Heat (1995)` is one more column.
    """
    labels = {at: table.label(at) for at in table.unused(places)}
    require(not isinstance(chosen, str), f"{named(f'{side}_attributes')} takes a list of columns.")
    if chosen is None:  # other ids and row numbers say nothing, unless they repeat
        wanted = [
            at for at, label in labels.items() if not (table.header and plain(label) in ("0", "unnamed0"))
        ]
    else:
        wanted = [
            at
            for at, label in labels.items()
            if any(re.fullmatch(rf"{re.escape(str(name))}([\W_]*\d+)?", label) for name in chosen)
        ]
    columns: dict[str, np.ndarray] = {}
    for at, column in zip(wanted, table.columns(wanted) if wanted else [], strict=True):
        name = column.label if table.header or chosen else f"column {at}"
        columns |= dict(
            _typed(column, name + "'" * (name in columns), is_id(table, at) or types.get(name) == "category")
        )
    has_year = any(re.search("year|date|release", plain(name)) or name == "year" for name in columns)
    if "title" in places and not has_year and (columns if chosen is None else "year" in chosen):
        titles = pd.Series(parse_ids(table.columns([places["title"]])[0], is_key=False)).astype(object)
        if (years := titles.str.extract(_YEAR)[0].astype(float)).notna().mean() > 0.5:
            columns["year"] = years.to_numpy()
    for name in map(str, chosen or ()):
        if not any(label.startswith(name) for label in columns):
            raise unknown_name(f"column in {named(f'{side}_attributes')}", name, labels.values())
    if not columns:
        return None
    ids = pd.Index(parse_ids(table.columns([places[side]])[0], is_key=True), dtype=object)
    frame = pd.DataFrame(
        {name: pd.Series(values, dtype=values.dtype) for name, values in columns.items()}
    ).set_axis(ids)
    return frame[ids.notna() & ~ids.duplicated(keep="last")]


def _typed(column: Column, name: str, is_code: bool) -> Iterator[tuple[str, np.ndarray]]:
    kind = column.cells.type
    if pa.types.is_nested(kind):
        if not pa.types.is_struct(kind) and not pa.types.is_map(kind):
            yield from _lists(column, name)
        return
    if not is_code and (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        yield name, _finite(column.as_array(pa.float64()))
        return
    filled = [text for text in column.texts if text.lower() not in _BLANKS]
    is_zip = any(re.fullmatch(r"0\d+", text) for text in filled[:1000])
    if mostly(_VECTOR.fullmatch, filled[:50]):  # as pandas writes a list or an array to CSV
        cells = [[*map(float, re.findall(r"[-+\d.][-+\d.eE]*", text))] or None for text in column.texts]
        listed = pa.chunked_array([pa.array(cells).take(pa.array(column.by_row(np.arange(len(cells)), 0)))])
        yield from _lists(Column(pc.if_else(column.cells.is_valid(), listed, None), name, column.table), name)
    elif filled and not (is_code or is_zip) and sum(map(is_number, filled)) >= 0.99 * len(filled):
        yield name, parse_numbers(column).astype(np.float64)
    else:
        if not is_code and mostly(lambda text: is_time(text) and not is_number(text), filled[:50]):
            with suppress(UserError):
                yield (
                    name,
                    1970
                    + (pd.Series(parse_times(column, None)[0]) - pd.Timestamp(0)).dt.days.to_numpy(float)
                    / 365.2425,
                )
                return
        texts = [
            None if text.lower() in _BLANKS - {"none", "na"} else _listed(clean_id(text))
            for text in column.texts
        ]
        yield name, column.by_row(np.array(texts, dtype=object), None)


def _listed(text: str) -> str:
    """`['a', 'b']` is `a|b`."""
    return (
        "|".join(a or b for a, b in re.findall(r"'([^']*)'|\"([^\"]*)\"", text))
        if re.fullmatch(r"\[(['\"].*)?\]", text)
        else text
    )


def _lists(column: Column, name: str) -> Iterator[tuple[str, np.ndarray]]:
    cells = column.cells.combine_chunks()
    if not pa.types.is_floating(cells.type.value_type):
        yield (
            name,
            np.array(
                ["|".join(map(as_text, cell or ())) or None for cell in cells.to_pylist()], dtype=object
            ),
        )
        return
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    column.refuse(
        (lengths > 0) & (lengths != lengths.max()),
        f"is not as long as the longest vector, of {lengths.max()}.",
    )
    vectors = np.full((len(cells), lengths.max()), np.nan, dtype=np.float32)
    vectors[lengths > 0] = cells.flatten().to_numpy(zero_copy_only=False).reshape(-1, max(1, lengths.max()))
    yield from ((f"{name}{place}", values) for place, values in enumerate(_finite(vectors).T))


def _finite(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(numbers), numbers, np.nan)
