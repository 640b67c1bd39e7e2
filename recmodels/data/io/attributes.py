"""Reads the attributes in a table of users or of items, which are its columns besides the id and title.

Those two columns are said to have a role. An `AttributeType` is a kind, such as number or list, and a format:
the decimal mark, time format or separator that the file uses. An update adds data to a trained model.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from recmodels.data.attribute_types import (
    ATTRIBUTE_KINDS,
    FROM_TITLE,
    UNTYPED,
    AttributeType,
    columns_by_attribute,
    explode_values,
    find_column,
    stem_of,
    types_of,
    with_types,
)
from recmodels.data.io.advice import format_setting, setting_name
from recmodels.data.io.attribute_cells import parse_attribute, unparsed_cells_notes
from recmodels.data.io.columns import normalize_header
from recmodels.data.io.numbers import DECIMAL_MARKS
from recmodels.data.io.repeated_ids import merge_repeated_ids
from recmodels.data.io.roles import RolePositions, column_key, has_id_header, is_index
from recmodels.data.io.table import RawTable, pluralized
from recmodels.data.io.texts import parse_categorical
from recmodels.data.io.times import TIME_UNITS
from recmodels.errors import require, unknown_name

DeclaredTypes = Mapping[str | int, str]  # This maps a column's header or position to a type or a format.

_MAX_NOTE_CHARACTERS = 1000


@dataclass(frozen=True)
class AttributeOptions:
    """How to read the attributes of one table.

    Attributes:
        side: Either `user` or `item`.
        chosen: The columns to read, or None for all.
        types: The types that the user declared.
        time_format: The format of the ratings' times, which settles ambiguous dates such as 01/02/2020.
        known: In an update, the attributes that the model already has.
    """

    side: str
    chosen: Sequence[str] | None = None
    types: DeclaredTypes | None = None
    time_format: str | None = None
    known: pd.DataFrame = field(default_factory=pd.DataFrame)

    def type_setting(self, column: str | int, kind: str) -> str:
        """Return the setting that would also declare this column's type, as text for a message."""
        return format_setting(f"{self.side}_types", {**(self.types or {}), column: kind})


def read_attributes(
    table: RawTable, role_positions: RolePositions, options: AttributeOptions
) -> tuple[pd.DataFrame | None, list[str]]:
    """Parse the columns that have no role. A column of vectors `e` becomes the columns `e0`, `e1`, ...

    Returns:
        A typed table that is indexed by sorted, distinct ids, or None if there are no attributes; and notes
        that tell the user what was understood.
    """
    known_types = types_of(options.known)
    names = _attribute_names(table, role_positions, known_types)
    declared = _declared_types(names, options)
    left_out = _unwanted_columns(table, names, options)
    wanted = [position for position in names if position not in left_out]
    columns: dict[str, pd.Series] = {}
    types: dict[str, AttributeType] = {}
    notes = []
    for position, column in zip(wanted, table.columns(wanted), strict=True):
        name = names[position]
        if pa.types.is_struct(column.cells.type) or pa.types.is_map(column.cells.type):
            left_out[position] = "holds objects; give each field a column"
            continue
        column = replace(column, type_setting=partial(options.type_setting, column_key(table, position)))
        given_type = declared.get(name) or known_types.get(name) or _type_from_header(table, position)
        known_values = set()
        if name in known_types and known_types[name].holds_strings:
            known_values = set(explode_values(options.known[name], known_types[name].kind).cat.categories)
        values, attribute_type = parse_attribute(column, given_type, known_values, options.time_format)
        notes += unparsed_cells_notes(column, values, attribute_type.kind)
        if pd.isna(values).all() and name not in known_types:
            left_out[position] = "blank in every row"
            continue
        for axis, component in enumerate(np.atleast_2d(values.T)):
            label = f"{name}{axis}" if values.ndim > 1 else name
            columns[label] = pd.Series(component, dtype=component.dtype)
            types[label] = attribute_type

    id_position = role_positions[options.side]
    ids = pd.Index(parse_categorical(table.column(id_position), is_id=True), dtype=object)
    frame = pd.DataFrame(columns, pd.RangeIndex(len(ids))).set_axis(ids)
    if "title" in role_positions:
        years = _years_in_titles(table, role_positions["title"], frame, options)
        if years is not None:
            frame = frame.assign(year=years)
            types["year"] = AttributeType("number", FROM_TITLE)
    for name in map(str, options.chosen or ()):
        if not (_find_positions(name, names) or name in frame):
            setting = setting_name(f"{options.side}_attributes")
            raise unknown_name(f"column in {setting}", name, names.values())
    n_without_id = frame[ids.isna()].notna().any(axis=1).sum()
    if n_without_id:
        notes.append(f"Skipped {pluralized(n_without_id, 'row')} with no id")

    # These are for the note on repeated ids, which may advise declaring a column as a list.
    list_settings = {
        name: options.type_setting(column_key(table, position), "list") for position, name in names.items()
    }
    frame = with_types(frame[ids.notna()], types)
    frame, repeat_notes = merge_repeated_ids(frame, known_types, list_settings)
    frame = _mark_free_text(frame, known_types)
    frame.attrs["id_header"] = table.label(id_position) if table.header else ""
    notes = [*_type_notes(frame), *notes, *repeat_notes]
    if left_out:
        reasons = ", ".join(f"{names[position]} ({left_out[position]})" for position in sorted(left_out))
        notes.append(f"Left out: {reasons[:_MAX_NOTE_CHARACTERS]}")
    return (frame if frame.shape[1] else None), notes


def _attribute_names(
    table: RawTable, role_positions: RolePositions, known_types: Mapping[str, AttributeType]
) -> dict[int, str]:
    """Give each column with no role a unique name. One that the model has gets the model's name for it.

    The type suffixes of RecBole's headers, such as `:token`, are dropped.
    """
    names: dict[int, str] = {}
    for position in table.unused(role_positions):
        name = " ".join(table.label(position).split()) if table.header else f"column {position}"
        name = find_column(name, known_types) or re.sub(r"(?i):(token|float)(_seq)?$", "", name)
        while name in names.values():
            name += "'"
        names[position] = name
    return names


def _find_positions(choice: str | int, names: Mapping[int, str]) -> list[int]:
    """Return the column with this name or position, or a vector's columns, as `e0`, `e1` for `e`."""
    match = find_column(str(choice), names.values())
    by_name = [position for position, name in names.items() if name == match]
    if by_name:
        return by_name
    return [position for position, name in names.items() if str(choice) in (str(position), stem_of(name))]


def _unwanted_columns(table: RawTable, names: Mapping[int, str], options: AttributeOptions) -> dict[int, str]:
    """Return the positions of the columns that are not to be read, each with the reason."""
    setting = setting_name(f"{options.side}_attributes")
    require(not isinstance(options.chosen, str), f"{setting} takes a list of columns.")
    if options.chosen is None:
        return {position: "row numbers" for position in names if is_index(table, position)}
    chosen = {position for choice in options.chosen for position in _find_positions(choice, names)}
    return {position: f"not in {setting}" for position in names if position not in chosen}


def _declared_types(names: Mapping[int, str], options: AttributeOptions) -> dict[str, AttributeType]:
    setting = setting_name(f"{options.side}_types")
    example = format_setting(f"{options.side}_types", {"dept": "category"})
    require(isinstance(options.types, Mapping | None), f"{setting} maps columns to types, as in {example}.")
    declared: dict[str, AttributeType] = {}
    for column, type_or_format in (options.types or {}).items():
        positions = _find_positions(column, names)
        if not positions:
            raise unknown_name(f"column in {setting}", str(column), names.values())
        type_or_format = str(type_or_format)
        if type_or_format in ATTRIBUTE_KINDS:
            attribute_type = AttributeType(type_or_format, is_declared=True)
        elif type_or_format in DECIMAL_MARKS:
            attribute_type = AttributeType("number", type_or_format, is_declared=True)
        elif type_or_format in TIME_UNITS or "%" in type_or_format:
            attribute_type = AttributeType("date", type_or_format, is_declared=True)
        else:
            raise unknown_name(f"type in {setting}", type_or_format, ATTRIBUTE_KINDS)
        declared |= {names[position]: attribute_type for position in positions}
    return declared


def _type_from_header(table: RawTable, position: int) -> AttributeType | None:
    label = table.label(position)
    if label.lower().endswith(":token_seq"):  # This is RecBole's suffix for lists that are split at spaces.
        return AttributeType("list", " ")
    if has_id_header(table, position) or re.search(r"(\b|_)ids$|Ids$", label):
        return AttributeType("category")
    return None


def _years_in_titles(
    table: RawTable, title_position: int, attributes: pd.DataFrame, options: AttributeOptions
) -> pd.Series | None:
    """Return the years in titles such as `Heat (1995)`, or None if they are not to be an attribute.

    They are one if most titles have a year, and there are other attributes, none of which is a date.
    An update takes them only if training did.
    """
    known_types = types_of(options.known)
    if known_types:
        # Models learn only from features. An attribute that came after training is not one.
        has_features = any(known_types[name].is_feature for name in attributes if name in known_types)
        # UNTYPED marks numbers whose type was not recorded, so they too may have come from titles.
        has_year = "year" in known_types and known_types["year"].format in (FROM_TITLE, UNTYPED)
        is_wanted = has_features and has_year
    elif options.chosen is None:
        is_wanted = len(attributes.columns) > 0
    else:
        is_wanted = "year" in options.chosen
    if not is_wanted or any(re.search("year|date|release", normalize_header(name)) for name in attributes):
        return None
    titles = pd.Series(parse_categorical(table.column(title_position), is_id=False), attributes.index)
    years = titles.astype(object).str.extract(r"\((\d{4})\)\s*$")[0].astype(float)
    if years.notna().mean() <= 0.5:
        return None
    if known_types:  # An item whose new title has no year keeps its old one.
        return years.mask(years.isna(), options.known["year"].reindex(years.index).to_numpy())
    return years


def _mark_free_text(frame: pd.DataFrame, known_types: Mapping[str, AttributeType]) -> pd.DataFrame:
    """Change an inferred category to the type `text` unless most of its rows have a value that repeats."""
    types = types_of(frame)
    for name, attribute_type in types.items():
        if attribute_type == AttributeType("category") and name not in known_types:
            repeats = frame[name].dropna().duplicated(keep=False)
            types[name] = attribute_type if repeats.mean() > 0.5 else AttributeType("text")
    return with_types(frame, types)


def _type_notes(frame: pd.DataFrame) -> list[str]:
    types = types_of(frame)
    descriptions = [
        f"{name} (vector of {len(columns):,})" if len(columns) > 1 else f"{name} ({types[name].kind})"
        for name, columns in columns_by_attribute(frame).items()
    ]
    return [f"Types: {', '.join(descriptions)}"] if descriptions else []
