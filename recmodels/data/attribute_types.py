"""What each column of a table of attributes holds.

The types travel in the DataFrame's `attrs`, which Parquet keeps, so a saved model has them too.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

KINDS = ("category", "number", "date", "list", "text")
FROM_TITLE = "title"  # the format of a year that was taken from titles such as `Heat (1995)`
UNTYPED = "untyped"  # the format of numbers that came with no type. They may be dates, as fractional years


@dataclass(frozen=True)
class AttributeType:
    """Numbers are held as floats, dates as datetime64[us] in UTC, and the rest as text. A list is `a|b`."""

    kind: str
    format: str | None = None  # as the file had it: a decimal mark, a time format or a list's separator
    is_declared: bool = False
    is_feature: bool = True  # False for a column that came after training, and so only filters

    @property
    def is_text(self) -> bool:
        return self.kind not in ("number", "date")


def types_of(table: pd.DataFrame) -> dict[str, AttributeType]:
    """A column with no recorded type holds numbers, or text in which `|` separates a list's values."""
    recorded = json.loads(table.attrs.get("types", "{}"))

    def evident(column: pd.Series) -> AttributeType:
        if column.dtype.kind == "f":
            return AttributeType("number", UNTYPED)
        has_lists = any("|" in cell for cell in column.dropna().unique())
        return AttributeType("list", "|") if has_lists else AttributeType("category")

    return {
        name: AttributeType(**recorded[name]) if name in recorded else evident(table[name]) for name in table
    }


def with_types(table: pd.DataFrame, types: Mapping[str, AttributeType]) -> pd.DataFrame:
    typed = table.copy(deep=False)
    # One string, since pandas copies `attrs` deeply at every step, and vectors make tables wide.
    typed.attrs["types"] = json.dumps({name: asdict(types[name]) for name in table})
    return typed


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The one that is called `name`, or else differs only in case, punctuation or a RecBole suffix."""
    columns = list(columns)
    if name in columns:
        return name
    alike = [column for column in columns if _letters(column) == _letters(name)]
    return alike[0] if len(alike) == 1 else None


def _letters(name: str) -> str:
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.casefold())


def stem_of(name: str) -> str:
    """`e` of `e_12`."""
    return re.sub(r"[\W_]*\d+$", "", name)


def grouped(table: pd.DataFrame) -> dict[str, list[str]]:
    """Each attribute's columns. Fractions under one stem, as in e0, e1, ..., are one vector."""
    stems = defaultdict(list)
    for name, column in table.items():
        if column.dtype.kind == "f" and (column % 1 > 0).any():
            stems[stem_of(name)].append(name)
    vectors = {stem or "vector": names for stem, names in stems.items() if len(names) >= 4}
    taken = {name for names in vectors.values() for name in names}
    return vectors | {name: [name] for name in table if name not in taken}


def values_of(column: pd.Series, kind: str) -> pd.Series:
    """A categorical with a row for each value of each cell of text, indexed by the cell's position."""
    codes, cells = pd.factorize(column)
    parts = pd.Series(cells, dtype=object)
    if kind == "list":
        parts = parts.str.split("|").explode().str.strip()
    parts = parts[parts != ""].astype("category")
    # Each distinct cell was split once. Its parts now go to every row that has it.
    lengths = np.bincount(parts.index.to_numpy(int), minlength=len(cells) + 1)  # the last is a blank's
    rows = np.repeat(np.arange(len(codes)), lengths[codes])
    shifts = lengths.cumsum()[codes] - lengths[codes].cumsum()
    return pd.Series(parts.array.take(np.arange(len(rows)) + shifts[rows]), rows)


def as_years(dates: pd.Series) -> pd.Series:
    """With a fraction, as in 1995.95."""
    return 1970 + (dates - np.datetime64(0, "us")).dt.days / 365.2425
