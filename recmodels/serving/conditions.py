"""Evaluates `where=`, which filters items by conditions on their attributes."""

import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from recmodels.data.attribute_types import (
    UNTYPED,
    AttributeType,
    explode_values,
    find_column,
    types_of,
    with_types,
)
from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import clean_id
from recmodels.data.io.attribute_cells import parse_dates
from recmodels.data.io.numbers import BOOLEANS, parse_numbers
from recmodels.data.io.table import RawColumn, RawTable
from recmodels.errors import UserError, require, unknown_name

_CONDITION = re.compile(r"\s*(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.+?)\s*", re.DOTALL)
_INEQUALITIES = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# An error about an unknown attribute or value offers at most this many to choose from.
_MAX_OFFERED_ATTRIBUTES = 50
_MAX_OFFERED_VALUES = 30


def item_table(catalogue: Catalogue) -> pd.DataFrame:
    """Return the attributes and the commonest tags of the catalogue's items, in its order.

    If an attribute is called `tags` too, the attribute wins.
    """
    ids = catalogue.items.strings
    parts = [part for part in (catalogue.item_attributes, catalogue.item_tags) if part is not None]
    table = pd.concat([pd.DataFrame(index=ids), *(part.reindex(ids) for part in parts)], axis=1)
    types = {name: attribute for part in reversed(parts) for name, attribute in types_of(part).items()}
    return with_types(table.loc[:, ~table.columns.duplicated()], types)


def resolve_attribute(name: str, table: pd.DataFrame) -> str:
    """Return the column that the user means by `name`, or raise an error that lists the columns."""
    column = find_column(name, table.columns)
    if column is None:
        raise unknown_name("attribute", name, table.columns[:_MAX_OFFERED_ATTRIBUTES])
    return column


def items_matching(catalogue: Catalogue, where: Any) -> np.ndarray:
    """Return an (items,) mask of the items for which all conditions hold.

    `where` is one or several texts such as `genres=Comedy|Drama` or `year>=1990`, or a dict that maps
    columns to their allowed values.
    """
    table = item_table(catalogue)
    require(
        table.shape[1],
        "where needs attributes of items. Give them in data.items_path, or add them with update --items.",
    )
    types = types_of(table)
    meets_all = np.ones(len(table), dtype=bool)
    for asked, sign, values in _parse_conditions(where):
        name = resolve_attribute(str(asked), table)
        attribute = types[name]
        if attribute.holds_strings:
            masks = _match_texts(table[name], attribute, sign, values)
        elif attribute.kind == "date":
            masks = _match_dates(table[name], attribute, sign, values)
        else:
            masks = _match_numbers(table[name], attribute, sign, values)
        matches_any = np.zeros(len(table), dtype=bool)
        for mask in masks:
            matches_any |= mask
        meets_all &= ~matches_any if sign == "!=" else matches_any
    return meets_all


def _parse_conditions(where: Any) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each condition's attribute, its comparison sign and its alternative values.

    The values are normalized as ids are: to trimmed text, in which the float 7.0 is `7`.
    """
    if isinstance(where, Mapping):
        for name, allowed in where.items():
            if isinstance(allowed, list | tuple | set | range):
                yield name, "=", [clean_id(value) for value in allowed]
            else:
                yield name, "=", clean_id(allowed).split("|")
        return
    conditions = where if isinstance(where, list | tuple) else [where]
    for condition in conditions:
        match = _CONDITION.fullmatch(condition) if isinstance(condition, str) else None
        if not match:
            raise UserError(f"A condition is like genres=Comedy or year>=1990, not {condition!r}.")
        name, sign, values = match.groups()
        yield name, sign, [clean_id(value) for value in values.split("|")]


def _as_column(value: str) -> RawColumn:
    """Wrap a value in a column of one cell, so that it is parsed as a file's cell would be."""
    return RawTable.from_columns(["value"], [[value]], str).column(0)


def _match_numbers(
    column: pd.Series, attribute: AttributeType, sign: str, values: list[str]
) -> Iterator[np.ndarray]:
    """Yield a mask of the matching items for each value. For `!=`, the caller negates them."""
    compare = _INEQUALITIES.get(sign, operator.eq)
    # A column whose type was not recorded may have been read in single precision, so compare it in that.
    dtype = np.float32 if attribute.format == UNTYPED else column.dtype.type
    for value in values:
        # 1.234 is a fraction however the file was written, and 1,234 is read as the file's cells were.
        has_decimal_comma = "," in value and attribute.format == "decimal_comma"
        convention = "decimal_comma" if has_decimal_comma else "decimal_point"
        (number,), _ = parse_numbers(_as_column(value), convention=convention, dtype=dtype)
        require(not np.isnan(number), f"The attribute {column.name} holds numbers, and {value!r} is none.")
        yield compare(column.to_numpy(dtype), number)


def _match_dates(
    column: pd.Series, attribute: AttributeType, sign: str, values: list[str]
) -> Iterator[np.ndarray]:
    """Yield a mask for each value. A year, a month or a day stands for every moment in it."""
    compare = _INEQUALITIES.get(sign, operator.eq)
    for value in values:
        problem = f"The attribute {column.name} holds dates, and {value!r} is unclear. Write 2024-03-14."
        try:
            (moment,), time_format = parse_dates(_as_column(value), attribute)
        except UserError as error:
            raise UserError(problem) from error
        require(not np.isnat(moment), problem)
        dtype = f"datetime64[{_date_resolution(value, time_format)}]"
        yield compare(column.to_numpy().astype(dtype), moment.astype(dtype))


def _date_resolution(value: str, time_format: str) -> str:
    """Return NumPy's code for the finest unit that a date spells out."""
    if re.fullmatch(r"\d{4}", value):
        return "Y"
    if re.fullmatch(r"\d{4}-\d\d", value) or ("%" in time_format and "%d" not in time_format):
        return "M"
    is_unix_time = re.match(r"\d{9}", value)
    return "s" if ":" in value or is_unix_time else "D"


def _match_texts(
    column: pd.Series, attribute: AttributeType, sign: str, values: list[str]
) -> Iterator[np.ndarray]:
    """Yield a mask for each value, whatever its letter case. A list matches if it holds the value."""
    require(sign not in _INEQUALITIES, f"The attribute {column.name} holds text, so it takes only = and !=.")
    entries = explode_values(column, attribute.kind)
    categories = pd.Index([category.casefold() for category in entries.cat.categories], dtype=object)
    are_booleans = categories.isin(BOOLEANS).all()

    def items_with(is_wanted_category: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(len(column)), entries.index[is_wanted_category[entries.cat.codes]])

    for value in values:
        folded = value.casefold()
        if are_booleans and folded in BOOLEANS:  # Any spelling will do, even if no item has it today.
            yield items_with(
                np.array([BOOLEANS[flag] == BOOLEANS[folded] for flag in categories], dtype=bool)
            )
            continue
        # A value such as `Portland, OR` may have been read as a list. An item then needs all its parts.
        # A list's `format` is the separator that its file used.
        is_whole = folded in categories or attribute.format not in (",", ";")
        parts = [part.strip() for part in ([folded] if is_whole else folded.split(attribute.format))]
        if not all(part in categories for part in parts):
            commonest = entries.value_counts().index[:_MAX_OFFERED_VALUES]
            raise unknown_name(f"value of {column.name}", value, commonest)
        yield np.logical_and.reduce([items_with(categories == part) for part in parts])
