"""The types of the columns in a table of users' or items' attributes.

The types are stored in the DataFrame's `attrs`, which Parquet keeps, so a saved model has them too.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

ATTRIBUTE_KINDS = ("category", "number", "date", "list", "text")
FROM_TITLE = "title"  # This is the format of a year that was taken from titles such as `Heat (1995)`.
UNTYPED = "untyped"  # This is the format of numbers with no recorded type. They may be dates, held as years.
_MIN_VECTOR_WIDTH = 4  # Fewer numbered columns than this are taken for separate attributes.
_DAYS_PER_YEAR = 365.2425


@dataclass(frozen=True)
class AttributeType:
    """The type of one column. Numbers are held as floats, dates as datetime64[us] in UTC, the rest as text.

    Attributes:
        kind: One of `ATTRIBUTE_KINDS`. A list is held as `a|b`.
        format: How the file wrote the values: a decimal mark, a time format or a list's separator.
        is_declared: Whether the user gave the type, as opposed to the reader inferring it.
        is_feature: Whether models learn from the column. One added after training serves only in filters.
    """

    kind: str
    format: str | None = None
    is_declared: bool = False
    is_feature: bool = True

    @property
    def holds_strings(self) -> bool:
        """Whether the values are held as strings, as those of categories, lists and text are."""
        return self.kind not in ("number", "date")


def types_of(table: pd.DataFrame) -> dict[str, AttributeType]:
    """Return the type of each column. One with no recorded type holds numbers, categories or `a|b` lists."""
    recorded = json.loads(table.attrs.get("types", "{}"))

    def infer(column: pd.Series) -> AttributeType:
        if column.dtype.kind == "f":
            return AttributeType("number", UNTYPED)
        has_lists = any("|" in cell for cell in column.dropna().unique())
        return AttributeType("list", "|") if has_lists else AttributeType("category")

    return {
        name: AttributeType(**recorded[name]) if name in recorded else infer(table[name]) for name in table
    }


def with_types(table: pd.DataFrame, types: Mapping[str, AttributeType]) -> pd.DataFrame:
    """Return a shallow copy of `table` that records the types of its columns."""
    typed = table.copy(deep=False)
    # They are one string, because pandas copies `attrs` deeply at every step, and vectors make tables wide.
    typed.attrs["types"] = json.dumps({name: asdict(types[name]) for name in table})
    return typed


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the column called `name`, or the only one that differs just in case, punctuation or suffix.

    The suffixes that do not count are RecBole's, such as `:token`.
    """
    columns = list(columns)
    if name in columns:
        return name
    alike = [column for column in columns if _normalize(column) == _normalize(name)]
    return alike[0] if len(alike) == 1 else None


def _normalize(name: str) -> str:
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.casefold())


def stem_of(name: str) -> str:
    """Return a name without its final number, so that `e_12` gives `e`."""
    return re.sub(r"[\W_]*\d+$", "", name)


def columns_by_attribute(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return each attribute's columns. Numbered columns of fractions, such as e0, e1, ..., are a vector."""
    by_stem = defaultdict(list)
    for name, column in table.items():
        if column.dtype.kind == "f" and (column % 1 > 0).any():
            by_stem[stem_of(name)].append(name)
    vectors = {stem or "vector": names for stem, names in by_stem.items() if len(names) >= _MIN_VECTOR_WIDTH}
    in_vectors = {name for names in vectors.values() for name in names}
    return vectors | {name: [name] for name in table if name not in in_vectors}


def explode_values(column: pd.Series, kind: str) -> pd.Series:
    """Return a categorical with an entry for each value in a string column, indexed by its row's position.

    A cell of the `kind` list gives several entries, and a blank cell gives none.
    """
    codes, distinct = pd.factorize(column)
    values = pd.Series(distinct, dtype=object)
    if kind == "list":
        values = values.str.split("|").explode().str.strip()
    values = values[values != ""].astype("category")
    # Each distinct cell was split only once. Its values are now copied to every row that has that cell.
    # The spare last length is 0, and serves the code -1 of a blank.
    lengths = np.bincount(values.index.to_numpy(int), minlength=len(distinct) + 1)
    rows = np.repeat(np.arange(len(codes)), lengths[codes])
    # A row's shift leads from its entries' positions in the result to their positions in `values`.
    shifts = lengths.cumsum()[codes] - lengths[codes].cumsum()
    return pd.Series(values.array.take(np.arange(len(rows)) + shifts[rows]), rows)


def as_years(dates: pd.Series) -> pd.Series:
    """Convert dates to fractional years, such as 1995.95."""
    return 1970 + (dates - np.datetime64(0, "us")).dt.days / _DAYS_PER_YEAR
