"""The attributes and titles that an update brings, joined to those that a model has."""

import logging

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.attributes import encode, side_by_side
from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import Ids
from recmodels.data.interactions import Interactions
from recmodels.errors import UserError, require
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
    """
    texts = ids.texts.append(with_rows.texts).unique()
    if given is None:
        return Ids(texts), known, None
    if known is None:
        raise UserError(
            f"This model was trained without attributes of {side}s. Train again with data.{side}s_path."
        )
    require(
        given.columns.isin(known.columns).any(),
        f"The {side}s table has none of the model's attributes: {', '.join(known.columns[:12])}.",
    )
    given = given.reindex(columns=known.columns)
    for name in known.columns[known.dtypes.to_numpy() != given.dtypes.to_numpy()]:
        if known[name].dtype.kind != "f":
            given[name] = given[name].map(
                lambda cell: cell if isinstance(cell, str) else f"{cell:.15g}", na_action="ignore"
            )
            continue
        numbers = pd.to_numeric(given[name], errors="coerce")
        require(
            numbers.isna().equals(given[name].isna()),
            f"The attribute {name} must hold numbers, as in training.",
        )
        given[name] = numbers.astype(known[name].dtype)
    table = pd.concat([known.drop(given.index, errors="ignore"), given])
    if not can_place:
        return Ids(texts), table, None
    everyone = texts.append(given.index).unique()
    blocks = encode(table.reindex(everyone), (pad(counts, (0, len(everyone) - len(counts))) > 0).numpy())[0]
    if not blocks:
        return Ids(texts), table, None
    features = side_by_side(blocks)
    kept = (features.degrees() > 0) | (torch.arange(len(everyone)) < len(texts))
    if not kept.all():
        log.info(
            "%d new %ss have no attribute that training knew, and keep the fallback.", (~kept).sum(), side
        )
    return Ids(everyone[kept.numpy()]), table, features[kept.nonzero()[:, 0]]


def updated_titles(old: Catalogue, data: Interactions, items: Ids) -> list[str] | None:
    if old.titles is None and data.titles is None:
        return None
    titles = np.array([*(old.titles or ()), *[""] * (len(items) - len(old.titles or ()))], dtype=object)
    if data.titles is not None:
        places = items.find(data.titles["item"]).numpy()
        titles[places[places >= 0]] = data.titles["title"].fillna("").to_numpy()[places >= 0]
    return titles.tolist()
