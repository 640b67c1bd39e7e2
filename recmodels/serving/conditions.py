"""`where=`: conditions on items' attributes."""

import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from recmodels.data.attributes import levels_of
from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import clean_id
from recmodels.errors import UserError, require, unknown_name

_CONDITION = re.compile(r"\s*(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.+?)\s*", re.DOTALL)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def item_table(catalogue: Catalogue) -> pd.DataFrame:
    """The attributes and tags of the catalogue's items, in its order."""
    tables = [table for table in (catalogue.item_attributes, catalogue.item_tags) if table is not None]
    table = pd.concat(
        [pd.DataFrame(index=catalogue.items.texts), *(one.reindex(catalogue.items.texts) for one in tables)],
        axis=1,
    )
    return table.loc[:, ~table.columns.duplicated()]


def meets(catalogue: Catalogue, where: Any) -> np.ndarray:
    """For each item, whether all conditions hold.

    They are texts such as `genres=Comedy|Drama` or `year>=1990`, or a dict from columns to allowed values.
    """
    table, kept = item_table(catalogue), np.ones(len(catalogue.items), dtype=bool)
    require(table.shape[1], "where needs attributes of items. Train with data.items_path, or read(items=).")
    for name, sign, values in _parsed(where):
        if name not in table:
            raise unknown_name("attribute", name, table.columns[:50])
        holds = (_number_test if table[name].dtype.kind == "f" else _text_test)(table[name], sign, values)
        kept &= ~holds if sign == "!=" else holds
    return kept


def _parsed(where: Any) -> Iterator[tuple[str, str, list[str]]]:
    if isinstance(where, Mapping):
        for name, values in where.items():
            yield (
                name,
                "=",
                [*map(clean_id, values)]
                if isinstance(values, list | tuple | set | range)
                else clean_id(values).split("|"),
            )
        return
    for condition in where if isinstance(where, list | tuple) else [where]:
        if not (isinstance(condition, str) and (parts := _CONDITION.fullmatch(condition))):
            raise UserError(f"A condition is like genres=Comedy or year>=1990, not {condition!r}.")
        yield parts[1], parts[2], [clean_id(value) for value in parts[3].split("|")]


def _number_test(column: pd.Series, sign: str, values: list[str]) -> np.ndarray:
    numbers = pd.to_numeric(pd.Series(values), errors="coerce")
    require(
        numbers.notna().all(), f"The attribute {column.name} holds numbers, and {'|'.join(values)!r} is none."
    )
    compare = _COMPARISONS.get(sign, operator.eq)
    # Some were read in single precision.
    return compare(column.to_numpy(np.float32)[:, None], numbers.to_numpy(np.float32)).any(axis=1)


def _text_test(column: pd.Series, sign: str, values: list[str]) -> np.ndarray:
    require(sign not in _COMPARISONS, f"The attribute {column.name} holds text, so it takes only = and !=.")
    parts = levels_of(column)
    folded = parts.str.casefold()
    for value in values:
        if not (folded == value.casefold()).any():
            raise unknown_name(f"value of {column.name}", value, parts.value_counts().index[:30])
    return np.isin(np.arange(len(column)), parts.index[folded.isin([value.casefold() for value in values])])
