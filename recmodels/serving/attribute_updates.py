"""The attributes and titles that an update brings, joined to those that a model has."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.attribute_types import (
    UNTYPED,
    AttributeType,
    as_years,
    grouped,
    stem_of,
    types_of,
    with_types,
)
from recmodels.data.attributes import aligned, encode, joined_blocks
from recmodels.data.catalogue import Catalogue
from recmodels.data.content import item_texts
from recmodels.data.ids import Ids
from recmodels.data.interactions import Interactions
from recmodels.errors import require
from recmodels.ops.sparse import SparseRows

log = logging.getLogger(__name__)


def widened(
    ids: Ids,
    with_rows: Ids,
    counts: Tensor,
    known: pd.DataFrame | None,
    given: pd.DataFrame | None,
    side: str,
    can_place: bool,
) -> tuple[Ids, pd.DataFrame | None, SparseRows | None]:
    """`ids`, then those with new rows, then those that `given` describes; all attributes; their features.

    Unless the model `can_place` an id by its attributes alone, those with no row are not added.
    There are no features unless `given` tells the model something new, so that a replay moves no score.
    """
    texts = ids.texts.append(with_rows.texts).unique()
    if given is None:
        return Ids(texts), known, None
    known = given.iloc[:0, :0] if known is None else known
    table = _merged(known, given)
    if new_columns := list(grouped(given[given.columns.difference(known.columns, sort=False)])):
        log.info(
            "New attributes of %ss, which only filter until retraining: %s", side, ", ".join(new_columns)
        )
    types = types_of(table)
    told = [name for name in given if types[name].is_feature and types[name].kind != "text"]
    everyone = texts.append(given.index).unique()
    blocks = []
    if can_place and told:
        has_rows = pad(counts, (0, len(everyone) - len(counts))) > 0
        blocks = encode(table.reindex(everyone), has_rows.numpy())[0]
    features = joined_blocks(blocks) if blocks else None
    kept = torch.arange(len(everyone)) < len(texts)
    if features is not None:
        kept |= features.degrees() > 0
    if can_place and not kept.all():
        log.info(
            "%d new %ss have no attribute that training knew, and keep the fallback.", (~kept).sum(), side
        )
    placed = everyone[kept.numpy()]
    described = given.index.intersection(placed)
    has_newcomers = not described.isin(ids.texts).all()
    if features is None or not (has_newcomers or _differ(known, table, described, told)):
        return Ids(texts), table, None
    return Ids(placed), table, features[kept.nonzero()[:, 0]]


def _merged(known: pd.DataFrame, given: pd.DataFrame) -> pd.DataFrame:
    """The cells of `given` replace those of `known`, whose other cells stay."""
    _require_whole_vectors(known, given)
    types = types_of(known)
    changed = dict(known.reindex(given.index).items())
    for name, found in types_of(given).items():
        if name not in known:
            changed[name] = given[name]
            types[name] = replace(found, is_feature=False)
        elif found.kind == "date" and types[name].format == UNTYPED:
            changed[name] = as_years(given[name]).astype(known[name].dtype)
        else:
            types[name] = _agreed(name, types[name], found)
            changed[name] = given[name].astype(known[name].dtype)
    rows = pd.DataFrame({name: pd.Series(cells, dtype=cells.dtype) for name, cells in changed.items()})
    others = known[~known.index.isin(given.index)]
    table = pd.concat([others, rows]) if len(others) else rows
    table.attrs = given.attrs | known.attrs
    return with_types(table, types)


def _agreed(name: str, own: AttributeType, found: AttributeType) -> AttributeType:
    """The model's type, unless training showed only single values of what turns out to be lists."""
    if own.is_text and found.is_text and not own.is_declared:
        return replace(own, kind="list", format=own.format or found.format) if found.kind == "list" else own
    require(
        found.kind == own.kind,
        f"The model's attribute {name} has the type {own.kind}, not {found.kind}. To change it, train again.",
    )
    return own


def _require_whole_vectors(known: pd.DataFrame, given: pd.DataFrame) -> None:
    for name, columns in grouped(known).items():
        if len(columns) > 1 and given.columns.isin(columns).any():
            own, theirs = (
                sum(stem_of(axis) == stem_of(columns[0]) for axis in table) for table in (known, given)
            )
            require(
                own == theirs, f"The vectors of {name} have {theirs} numbers, and the model's have {own}."
            )


def _differ(before: pd.DataFrame, after: pd.DataFrame, ids: pd.Index, names: list[str]) -> bool:
    old = before[names].reindex(ids)
    new = after[names].reindex(ids)
    return not ((old == new) | (old.isna() & new.isna())).all(axis=None)


def with_described(items: Ids, data: Interactions, table: pd.DataFrame | None) -> Ids:
    """`items`, and then those that `data` gives a title or other text."""
    named = [] if data.titles is None else [pd.Index(data.titles["item"], dtype=object)]
    if table is not None and data.item_attributes is not None:
        given = table.loc[data.item_attributes.index]
        if texts := item_texts(given, None):
            named.append(given.index[[bool(text.strip()) for text in texts]])
    return Ids(items.texts.append([own.sort_values() for own in named]).unique())


def texts_differ(old: Catalogue, new: Catalogue) -> bool:
    before, after = (item_texts(aligned(own.item_attributes, own.items), own.titles) for own in (old, new))
    return before != after


def updated_titles(old: Catalogue, data: Interactions, items: Ids) -> list[str] | None:
    if old.titles is None and data.titles is None:
        return None
    titles = np.array([*(old.titles or ()), *[""] * (len(items) - len(old.titles or ()))], dtype=object)
    if data.titles is not None:
        places = items.find(data.titles["item"]).numpy()
        titles[places[places >= 0]] = data.titles["title"].fillna("").to_numpy()[places >= 0]
    return titles.tolist()
