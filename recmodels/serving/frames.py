"""From tensors of indices to DataFrames of the user's own ids."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch

from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import INTEGER, Ids, clean_id, cleaned
from recmodels.models.base import Table
from recmodels.ops.host_copies import host_copy

_FEW_ROWS = 100
_SOURCES = pd.Series(["fallback", "model", "attributes"]).array
_MODEL, _ATTRIBUTES = 1, 2  # their codes, which index `_SOURCES`


def frame_of(columns: dict[str, Any], index: pd.Index | None = None) -> pd.DataFrame:
    """`pd.DataFrame(columns)`, which would spend half its time on the same few names at every request."""
    frame = pd.DataFrame(dict(enumerate(columns.values())), index, copy=False)
    frame.columns = _names(tuple(columns)).view()
    return frame


@cache
def _names(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def table_frame(table: Table, catalogue: Catalogue) -> pd.DataFrame:
    """Turn index columns into ids, and spread each matrix over numbered columns."""
    columns: dict[str, Any] = {}
    for name, values in table.items():
        ids, values = vocabulary_of(name, catalogue), values.detach()
        if ids is not None:
            columns[name] = ids.take(values)
        elif values.ndim == 1:
            columns[name] = values.cpu().numpy()
        else:
            columns |= {f"{name}{place}": column for place, column in enumerate(values.cpu().numpy().T)}
    return pd.DataFrame(columns)


def vocabulary_of(column: str, catalogue: Catalogue) -> Ids | None:
    if column.endswith("_feature"):
        return Ids(catalogue.features[column.removesuffix("_feature")])
    return {"user": catalogue.users, "item": catalogue.items}.get(column.rpartition("_")[2])


def echoed(values: Iterable[Any], like: Ids) -> np.ndarray:
    """Ids that the caller gave, cleaned: integers where they and the vocabulary `like` all are, else text."""
    codes, texts = cleaned(values)
    are_integers = like.are_integers and all(map(INTEGER.fullmatch, texts))
    return np.array(texts, dtype=object).astype(np.int64 if are_integers else object)[codes]


def with_unknown_items(
    lists: pd.DataFrame,
    rows: np.ndarray,
    unknown: pd.DataFrame,
    users: np.ndarray | None,
    catalogue: Catalogue,
) -> pd.DataFrame:
    """Each list, followed by its `unknown` items, at the score of its last known one.

    `rows` has the number of each row's list, and `users` each list's user, or is None for a group's one list.
    """
    owners = pd.DataFrame({"list": [0]} if users is None else {"list": range(len(users)), "user": users})
    if "user" in unknown and users is not None:
        added = owners.assign(name=[*map(clean_id, users)]).merge(unknown.rename(columns={"user": "name"}))
    else:
        added = owners.merge(unknown[["item"]].drop_duplicates(), how="cross")
    if not len(added):
        return lists
    added["item"] = echoed(added["item"], catalogue.items)
    added["score"] = (
        added["list"].map(lists["score"].groupby(rows).min()).fillna(0).astype(lists["score"].dtype)
    )
    added = added.assign(source="fallback", title="")
    whole = pd.concat([lists.assign(list=rows), added], ignore_index=True).sort_values("list", kind="stable")
    whole["rank"] = whole.groupby("list").cumcount() + 1
    return whole[lists.columns].reset_index(drop=True)


def sources(modelled: torch.Tensor, is_new: np.ndarray | bool = False) -> np.ndarray:
    """What a score rests on, for `source_column`. One who `is_new` has no row, only attributes."""
    is_modelled = host_copy(modelled).numpy()
    return is_modelled + (is_modelled & is_new).astype(np.int64)


def with_new_items(codes: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """The `sources` of lists' rows, where an item that `is_new` rests on its attributes, as in `predict`."""
    return np.where(is_new & (codes == _MODEL), _ATTRIBUTES, codes)


def source_column(codes: np.ndarray) -> Any:
    """`sources` in words. Most requests have the same few."""
    return _few_sources(tuple(codes.tolist())).copy() if len(codes) <= _FEW_ROWS else _SOURCES.take(codes)


@lru_cache
def _few_sources(codes: tuple[int, ...]) -> Any:
    return _SOURCES.take(np.array(codes, dtype=np.int64))
