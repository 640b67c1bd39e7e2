"""`where=`: conditions on items' attributes."""

import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from recmodels.data.attribute_types import (
    UNTYPED,
    AttributeType,
    find_column,
    types_of,
    values_of,
    with_types,
)
from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import clean_id
from recmodels.data.io.attribute_cells import parse_dates
from recmodels.data.io.numbers import TRUTHS, parse_numbers
from recmodels.data.io.table import Column, Table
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
    types = {name: attribute for one in reversed(tables) for name, attribute in types_of(one).items()}
    return with_types(table.loc[:, ~table.columns.duplicated()], types)


def meets(catalogue: Catalogue, where: Any) -> np.ndarray:
    """For each item, whether all conditions hold.

    They are texts such as `genres=Comedy|Drama` or `year>=1990`, or a dict from columns to allowed values.
    """
    table, kept = item_table(catalogue), np.ones(len(catalogue.items), dtype=bool)
    require(table.shape[1], "where needs attributes of items. Give them in data.items_path, or to update.")
    types = types_of(table)
    for asked, sign, values in _parsed(where):
        if (name := find_column(str(asked), table.columns)) is None:
            raise unknown_name("attribute", str(asked), table.columns[:50])
        test = (
            _text_test if types[name].is_text else _date_test if types[name].kind == "date" else _number_test
        )
        holds = np.zeros(len(table), dtype=bool)
        for part in test(table[name], types[name], sign, values):
            holds |= part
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


def _as_column(value: str) -> Column:
    """So that a value is read as a file's cell would be."""
    return Table.of(["value"], [[value]], str).columns([0])[0]


def _number_test(
    column: pd.Series, attribute: AttributeType, sign: str, values: list[str]
) -> Iterator[np.ndarray]:
    # Some numbers with no type were read in single precision.
    dtype = np.float32 if attribute.format == UNTYPED else column.dtype.type
    for value in values:
        # 1.234 is a fraction however the file was written, and 1,234 is read as the file's cells were.
        convention = (
            "decimal_comma" if "," in value and attribute.format == "decimal_comma" else "decimal_point"
        )
        (number,), _ = parse_numbers(_as_column(value), None, convention, dtype)
        require(not np.isnan(number), f"The attribute {column.name} holds numbers, and {value!r} is none.")
        yield _COMPARISONS.get(sign, operator.eq)(column.to_numpy(dtype), number)


def _date_test(
    column: pd.Series, attribute: AttributeType, sign: str, values: list[str]
) -> Iterator[np.ndarray]:
    """A year, a month or a day stands for all of its moments."""
    for value in values:
        problem = f"The attribute {column.name} holds dates, and {value!r} is unclear. Write 2024-03-14."
        try:
            (moment,), found = parse_dates(_as_column(value), attribute)
        except UserError as error:
            raise UserError(problem) from error
        require(not np.isnat(moment), problem)
        if re.fullmatch(r"\d{4}", value):
            unit = "Y"
        elif re.fullmatch(r"\d{4}-\d\d", value) or ("%" in found and "%d" not in found):
            unit = "M"
        else:
            unit = "s" if ":" in value or re.match(r"\d{9}", value) else "D"
        period = f"datetime64[{unit}]"
        yield _COMPARISONS.get(sign, operator.eq)(column.to_numpy().astype(period), moment.astype(period))


def _text_test(
    column: pd.Series, attribute: AttributeType, sign: str, values: list[str]
) -> Iterator[np.ndarray]:
    require(sign not in _COMPARISONS, f"The attribute {column.name} holds text, so it takes only = and !=.")
    cells = values_of(column, attribute.kind)
    folded = pd.Index([value.casefold() for value in cells.cat.categories], dtype=object)
    are_flags = folded.isin(TRUTHS).all()
    for value in values:
        if are_flags and value.casefold() in TRUTHS:  # in any spelling, and even if no item has it today
            agrees = np.array([TRUTHS[flag] == TRUTHS[value.casefold()] for flag in folded], dtype=bool)
            yield np.isin(np.arange(len(column)), cells.index[agrees[cells.cat.codes]])
            continue
        # A value such as `Portland, OR` may have been read as a list. An item then needs all its parts.
        is_whole = value.casefold() in folded or attribute.format not in (",", ";")
        parts = [part.strip().casefold() for part in ([value] if is_whole else value.split(attribute.format))]
        if not all(part in folded for part in parts):
            raise unknown_name(f"value of {column.name}", value, cells.value_counts().index[:30])
        holders = [cells.index[(folded == part)[cells.cat.codes]] for part in parts]
        yield np.logical_and.reduce([np.isin(np.arange(len(column)), rows) for rows in holders])
