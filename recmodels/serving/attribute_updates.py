"""Merges the attributes and titles that an update brings into those that a model has.

An update is new data for a trained model: rows of interactions, and attributes of users or items.

Each attribute column has an `AttributeType`. Its `format` is how the file wrote the values, such as a list's
separator. Without `is_feature`, the model does not learn from the column, which serves only in filters.
"""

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
    columns_by_attribute,
    stem_of,
    types_of,
    with_types,
)
from recmodels.data.attributes import align_to_ids, concatenate_blocks, encode
from recmodels.data.catalogue import Catalogue
from recmodels.data.content import item_texts
from recmodels.data.ids import Ids
from recmodels.data.interactions import Interactions
from recmodels.errors import require
from recmodels.ops.sparse import SparseRows

log = logging.getLogger(__name__)


def extend_ids_and_attributes(
    ids: Ids,
    ids_in_rows: Ids,
    counts: Tensor,
    known: pd.DataFrame | None,
    given: pd.DataFrame | None,
    side: str,
    can_cold_start: bool,
) -> tuple[Ids, pd.DataFrame | None, SparseRows | None]:
    """Extend a model's users or items, and their attributes, with those in an update.

    Args:
        ids: The model's ids.
        ids_in_rows: The ids in the update's rows.
        counts: (ids,) the number of rows that the model has for each of its ids.
        known: The model's attributes, indexed by id.
        given: The update's attributes, indexed by id.
        side: Either `user` or `item`, for messages.
        can_cold_start: Whether the model can score an id from its attributes alone. If it cannot, ids that
            have no rows are not added.

    Returns:
        The ids: first the model's, then new ones that have rows, then new ones that have only attributes.
        The merged attributes. And the ids' features, which are None unless `given` tells the model something
        new, so that repeating an update moves no score.
    """
    ids_with_rows = ids.strings.append(ids_in_rows.strings).unique()
    if given is None:
        return Ids(ids_with_rows), known, None
    if known is None:
        known = given.iloc[:0, :0]
    table = _merge_attributes(known, given)
    new_columns = given.columns.difference(known.columns, sort=False)
    new_attributes = ", ".join(columns_by_attribute(given[new_columns]))
    if len(new_columns):
        log.info("New attributes of %ss, which only filter until retraining: %s", side, new_attributes)

    types = types_of(table)
    feature_columns = [name for name in given if types[name].is_feature and types[name].kind != "text"]
    all_ids = ids_with_rows.append(given.index).unique()
    features = None
    if can_cold_start and feature_columns:
        is_trained = pad(counts, (0, len(all_ids) - len(counts))) > 0
        # Each attribute gives a block of feature columns, by an encoding that is fitted to the trained ids.
        blocks, _ = encode(table.reindex(all_ids), is_trained.numpy())
        features = concatenate_blocks(blocks) if blocks else None
    is_kept = torch.arange(len(all_ids)) < len(ids_with_rows)
    if features is not None:
        is_kept |= features.degrees() > 0  # the ids that have any feature
    if can_cold_start and not is_kept.all():
        n_dropped = (~is_kept).sum()  # They get no vector, so they fall back on biases and popularity.
        log.info("%d new %ss have no attribute that training knew, and keep the fallback.", n_dropped, side)

    kept_ids = all_ids[is_kept.numpy()]
    described_ids = given.index.intersection(kept_ids)
    has_new_ids = not described_ids.isin(ids.strings).all()
    if features is None or not (has_new_ids or _cells_differ(known, table, described_ids, feature_columns)):
        return Ids(ids_with_rows), table, None
    return Ids(kept_ids), table, features[is_kept.nonzero()[:, 0]]


def _merge_attributes(known: pd.DataFrame, given: pd.DataFrame) -> pd.DataFrame:
    """Overwrite the cells of `known` that `given` has, and add its new rows and columns."""
    _require_whole_vectors(known, given)
    types = types_of(known)
    columns = dict(known.reindex(given.index).items())
    for name, given_type in types_of(given).items():
        if name not in known:
            columns[name] = given[name]
            types[name] = replace(given_type, is_feature=False)
        elif given_type.kind == "date" and types[name].format == UNTYPED:
            # The model has numbers of no recorded type here, which may be dates that are held as years.
            columns[name] = as_years(given[name]).astype(known[name].dtype)
        else:
            types[name] = _reconcile_types(name, types[name], given_type)
            columns[name] = given[name].astype(known[name].dtype)
    updated = pd.DataFrame({name: pd.Series(cells, dtype=cells.dtype) for name, cells in columns.items()})
    untouched = known[~known.index.isin(given.index)]
    table = pd.concat([untouched, updated]) if len(untouched) else updated
    table.attrs = given.attrs | known.attrs
    return with_types(table, types)


def _reconcile_types(name: str, known: AttributeType, given: AttributeType) -> AttributeType:
    """Keep the model's type, unless training saw only single values of what turns out to be lists."""
    # A type is declared if the user gave it.
    if known.holds_strings and given.holds_strings and not known.is_declared:
        if given.kind == "list":
            return replace(known, kind="list", format=known.format or given.format)
        return known
    require(
        given.kind == known.kind,
        f"The model's attribute {name} has the type {known.kind}, not {given.kind}. "
        "To change it, train again.",
    )
    return known


def _require_whole_vectors(known: pd.DataFrame, given: pd.DataFrame) -> None:
    """Refuse a vector of another width. Its columns, such as e0, e1, ..., share a stem, such as e."""
    for name, columns in columns_by_attribute(known).items():
        if len(columns) > 1 and given.columns.isin(columns).any():
            stem = stem_of(columns[0])
            known_width = sum(stem_of(column) == stem for column in known)
            given_width = sum(stem_of(column) == stem for column in given)
            require(
                known_width == given_width,
                f"The vectors of {name} have {given_width} numbers, and the model's have {known_width}.",
            )


def _cells_differ(before: pd.DataFrame, after: pd.DataFrame, ids: pd.Index, columns: list[str]) -> bool:
    old = before[columns].reindex(ids)
    new = after[columns].reindex(ids)
    return not ((old == new) | (old.isna() & new.isna())).all(axis=None)


def with_items_that_have_text(items: Ids, data: Interactions, attributes: pd.DataFrame | None) -> Ids:
    """Return `items`, followed by the new ones to which the update `data` gives a title or other text.

    `attributes` is the merged table, whose types say which columns are text.
    """
    with_text = []
    if data.titles is not None:
        with_text.append(pd.Index(data.titles["item"], dtype=object))
    if attributes is not None and data.item_attributes is not None:
        updated = attributes.loc[data.item_attributes.index]
        texts = item_texts(updated, None)
        if texts:
            with_text.append(updated.index[[bool(text.strip()) for text in texts]])
    return Ids(items.strings.append([ids.sort_values() for ids in with_text]).unique())


def texts_differ(old: Catalogue, new: Catalogue) -> bool:
    """Return whether the items' titles or text attributes have changed."""
    old_texts = item_texts(align_to_ids(old.item_attributes, old.items), old.titles)
    new_texts = item_texts(align_to_ids(new.item_attributes, new.items), new.titles)
    return old_texts != new_texts


def updated_titles(old: Catalogue, data: Interactions, items: Ids) -> list[str] | None:
    """Return a title for each of `items`: that in the update `data`, or else the old one, or else a blank."""
    if old.titles is None and data.titles is None:
        return None
    old_titles = old.titles or []
    blanks = [""] * (len(items) - len(old_titles))
    titles = np.array([*old_titles, *blanks], dtype=object)
    if data.titles is not None:
        indices = items.find(data.titles["item"]).numpy()
        is_known = indices >= 0
        titles[indices[is_known]] = data.titles["title"].fillna("").to_numpy()[is_known]
    return titles.tolist()
