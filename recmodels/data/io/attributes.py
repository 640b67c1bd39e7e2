"""The further columns of a table of users or of items, as a typed table with one row for each id."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from recmodels.data.attribute_types import (
    FROM_TITLE,
    KINDS,
    UNTYPED,
    AttributeType,
    find_column,
    grouped,
    stem_of,
    types_of,
    values_of,
    with_types,
)
from recmodels.data.io.advice import named, set_to
from recmodels.data.io.attribute_cells import blanks_note, parse_attribute
from recmodels.data.io.columns import plain
from recmodels.data.io.numbers import DECIMAL_MARKS
from recmodels.data.io.repeated_ids import one_row_each
from recmodels.data.io.roles import Places, as_setting, is_id, is_index
from recmodels.data.io.table import Table, counted
from recmodels.data.io.texts import parse_ids
from recmodels.data.io.times import UNITS
from recmodels.errors import require, unknown_name

Types = Mapping[str | int, str]


@dataclass(frozen=True)
class AttributeOptions:
    side: str  # user or item
    chosen: Sequence[str] | None = None
    types: Types | None = None
    time_format: str | None = None  # that of the ratings
    known: pd.DataFrame = field(default_factory=pd.DataFrame)  # what the model has, in an update

    def declaring(self, column: str | int, kind: str) -> str:
        return set_to(f"{self.side}_types", {**(self.types or {}), column: kind})


def read_attributes(
    table: Table, places: Places, options: AttributeOptions
) -> tuple[pd.DataFrame | None, list[str]]:
    """Indexed by id, in sorted order, or None if there is no such column; and what was understood.

    A column of vectors `e` becomes `e0`, `e1`, ...
    """
    known = types_of(options.known)
    names = _names(table, places, known)
    declared = _declared(names, options)
    left_out = _left_out(table, names, options)
    wanted = [at for at in names if at not in left_out]
    columns: dict[str, pd.Series] = {}
    types: dict[str, AttributeType] = {}
    notes = []
    for at, column in zip(wanted, table.columns(wanted), strict=True):
        name = names[at]
        if pa.types.is_struct(column.cells.type) or pa.types.is_map(column.cells.type):
            left_out[at] = "holds objects; give each field a column"
            continue
        column = replace(column, declaring=partial(options.declaring, as_setting(table, at)))
        given = declared.get(name) or known.get(name) or _by_header(table, at)
        known_values = set()
        if name in known and known[name].is_text:
            known_values = set(values_of(options.known[name], known[name].kind).cat.categories)
        values, found = parse_attribute(column, given, known_values, options.time_format)
        notes += blanks_note(column, values, found.kind)
        if pd.isna(values).all() and name not in known:
            left_out[at] = "blank in every row"
            continue
        for axis, part in enumerate(np.atleast_2d(values.T)):
            label = f"{name}{axis}" if values.ndim > 1 else name
            columns[label] = pd.Series(part, dtype=part.dtype)
            types[label] = found

    ids = pd.Index(parse_ids(table.columns([places[options.side]])[0], is_key=True), dtype=object)
    frame = pd.DataFrame(columns, pd.RangeIndex(len(ids))).set_axis(ids)
    if "title" in places and (years := _years(table, places["title"], frame, options)) is not None:
        frame = frame.assign(year=years)
        types["year"] = AttributeType("number", FROM_TITLE)
    for name in map(str, options.chosen or ()):
        if not (_picked(name, names) or name in frame):
            raise unknown_name(f"column in {named(f'{options.side}_attributes')}", name, names.values())
    if n_nameless := frame[ids.isna()].notna().any(axis=1).sum():
        notes.append(f"Skipped {counted(n_nameless, 'row')} with no id")
    as_list = {name: options.declaring(as_setting(table, at), "list") for at, name in names.items()}
    frame, on_repeats = one_row_each(with_types(frame[ids.notna()], types), known, as_list)
    frame = _with_text_marked(frame, known)
    frame.attrs["id_header"] = table.label(places[options.side]) if table.header else ""
    notes = [*_types_note(frame), *notes, *on_repeats]
    if left_out:
        notes.append(
            f"Left out: {', '.join(f'{names[at]} ({left_out[at]})' for at in sorted(left_out))[:1000]}"
        )
    return frame if frame.shape[1] else None, notes


def _names(table: Table, places: Places, known: Mapping[str, AttributeType]) -> dict[int, str]:
    """Of the further columns, by position. One that the model has goes by the model's name for it."""
    names: dict[int, str] = {}
    for at in table.unused(places):
        name = " ".join(table.label(at).split()) if table.header else f"column {at}"
        name = find_column(name, known) or re.sub(r"(?i):(token|float)(_seq)?$", "", name)
        while name in names.values():
            name += "'"
        names[at] = name
    return names


def _picked(choice: str | int, names: Mapping[int, str]) -> list[int]:
    """The column with this name or position, or those of the vector with this stem."""
    name = find_column(str(choice), names.values())
    by_name = [at for at in names if names[at] == name]
    return by_name or [at for at in names if str(choice) in (str(at), stem_of(names[at]))]


def _left_out(table: Table, names: Mapping[int, str], options: AttributeOptions) -> dict[int, str]:
    setting = named(f"{options.side}_attributes")
    require(not isinstance(options.chosen, str), f"{setting} takes a list of columns.")
    if options.chosen is None:
        return {at: "row numbers" for at in names if is_index(table, at)}
    picked = {at for choice in options.chosen for at in _picked(choice, names)}
    return {at: f"not in {setting}" for at in names if at not in picked}


def _declared(names: Mapping[int, str], options: AttributeOptions) -> dict[str, AttributeType]:
    setting, example = named(f"{options.side}_types"), set_to(f"{options.side}_types", {"dept": "category"})
    require(isinstance(options.types, Mapping | None), f"{setting} maps columns to types, as in {example}.")
    declared: dict[str, AttributeType] = {}
    for column, word in (options.types or {}).items():
        if not (places := _picked(column, names)):
            raise unknown_name(f"column in {setting}", str(column), names.values())
        word = str(word)
        if word in KINDS:
            chosen = AttributeType(word, is_declared=True)
        elif word in DECIMAL_MARKS or word in UNITS or "%" in word:
            chosen = AttributeType("number" if word in DECIMAL_MARKS else "date", word, is_declared=True)
        else:
            raise unknown_name(f"type in {setting}", word, KINDS)
        declared |= {names[at]: chosen for at in places}
    return declared


def _by_header(table: Table, place: int) -> AttributeType | None:
    label = table.label(place)
    if label.lower().endswith(":token_seq"):
        return AttributeType("list", " ")
    return AttributeType("category") if is_id(table, place) or re.search(r"(\b|_)ids$|Ids$", label) else None


def _years(table: Table, place: int, others: pd.DataFrame, options: AttributeOptions) -> pd.Series | None:
    """From titles such as `Heat (1995)`, beside other attributes. An update gives them if training did."""
    known = types_of(options.known)
    if known:
        has_features = any(known[name].is_feature for name in others if name in known)
        is_wanted = has_features and "year" in known and known["year"].format in (FROM_TITLE, UNTYPED)
    else:
        is_wanted = len(others.columns) > 0 if options.chosen is None else "year" in options.chosen
    if not is_wanted or any(re.search("year|date|release", plain(name)) for name in others):
        return None
    titles = pd.Series(parse_ids(table.columns([place])[0], is_key=False), others.index).astype(object)
    years = titles.str.extract(r"\((\d{4})\)\s*$")[0].astype(float)
    if years.notna().mean() <= 0.5:
        return None
    return years.mask(years.isna(), options.known["year"].reindex(years.index).to_numpy()) if known else years


def _with_text_marked(frame: pd.DataFrame, known: Mapping[str, AttributeType]) -> pd.DataFrame:
    """Categories that few rows share, such as addresses, are text."""
    types = types_of(frame)
    for name, found in types.items():
        if found == AttributeType("category") and name not in known:
            is_shared = frame[name].dropna().duplicated(keep=False)
            types[name] = found if is_shared.mean() > 0.5 else AttributeType("text")
    return with_types(frame, types)


def _types_note(frame: pd.DataFrame) -> list[str]:
    types = types_of(frame)
    words = [
        f"{name} (vector of {len(columns):,})" if len(columns) > 1 else f"{name} ({types[name].kind})"
        for name, columns in grouped(frame).items()
    ]
    return [f"Types: {', '.join(words)}"] if words else []
