"""Turns tensors of indices and scores into DataFrames in the caller's own ids.

The column `source` says what a score is based on: the model, a new item's attributes (it has no
interactions), or the fallback, such as popularity, that stands in when the model cannot score.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import INTEGER, Ids, clean_id, cleaned
from recmodels.models.base import Table
from recmodels.ops.devices import fetch_to_cpu
from recmodels.ops.host_copies import host_copy
from recmodels.ops.top_k import NONE
from recmodels.serving.requests import ListOptions

# These are the values of the column `source`. A source code is an index into them.
_SOURCE_NAMES = pd.Series(["fallback", "model", "attributes"]).array
_MODEL_CODE = 1
_ATTRIBUTES_CODE = 2
_MAX_CACHED_ROWS = 100  # Short `source` columns are cached, because most requests have the same few.


def frame_from_columns(columns: dict[str, Any], index: pd.Index | None = None) -> pd.DataFrame:
    """Return `pd.DataFrame(columns, index)`, faster.

    For a short list, pandas would spend half its time on the index of column names, so that is cached.
    """
    frame = pd.DataFrame(dict(enumerate(columns.values())), index, copy=False)
    frame.columns = _column_index(tuple(columns)).view()
    return frame


@cache
def _column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def list_frame(
    items: Tensor,
    scores: Tensor,
    catalogue: Catalogue,
    labels: dict[str, np.ndarray] | None = None,
    sources: np.ndarray | None = None,
) -> pd.DataFrame:
    """Return a row for each listed item, with its id, score and rank, and its title if there are titles.

    Args:
        items: (n_lists, k) the items' indices, padded with `NONE`.
        scores: (n_lists, k) their scores.
        catalogue: The model's ids and titles.
        labels: The columns that come first, such as `user`. Each is (n_lists,).
        sources: (n_lists,) the `source_codes` of the lists' users, if there is to be a column `source`.
    """
    items, scores = fetch_to_cpu(items, scores)
    padded_items = items.numpy()
    rows, positions = (padded_items != NONE).nonzero()
    listed_items = padded_items[rows, positions]
    columns: dict[str, Any] = {name: values[rows] for name, values in labels.items()} if labels else {}
    columns["item"] = catalogue.items.take(listed_items)
    columns["score"] = scores.numpy()[rows, positions]
    columns["rank"] = positions + 1
    if sources is not None:
        codes = sources[rows]
        # A new item is scored from its attributes even for a trained user, as it is in `predict`.
        is_from_attributes = catalogue.is_new_item[listed_items] & (codes == _MODEL_CODE)
        columns["source"] = source_column(np.where(is_from_attributes, _ATTRIBUTES_CODE, codes))
    if catalogue.titles is not None:
        columns["title"] = catalogue.title_column.take(listed_items)
    return frame_from_columns(columns)


def audience_frame(items: Tensor, users: Tensor, scores: Tensor, catalogue: Catalogue) -> pd.DataFrame:
    """Return a row for each of the `users` (n, k) of each of the `items` (n,), skipping any `NONE`."""
    users = users.cpu()
    rows, positions = (users != NONE).nonzero().T
    columns = {
        "item": catalogue.items.take(items[rows]),
        "user": catalogue.users.take(users[rows, positions]),
        "score": scores.cpu()[rows, positions].numpy(),
        "rank": positions.numpy() + 1,
    }
    return frame_from_columns(columns)


def table_columns(table: Table, catalogue: Catalogue) -> dict[str, np.ndarray]:
    """Convert named tensors that a model exports. Indices become ids, and a matrix `f` becomes `f0`, ..."""
    columns = {}
    for name, values in table.items():
        vocabulary = vocabulary_of(name, catalogue)
        values = values.detach()
        if vocabulary is not None:
            columns[name] = vocabulary.take(values)
        elif values.ndim == 1:
            columns[name] = values.cpu().numpy()
        else:
            by_column = values.T.contiguous().cpu().numpy()
            columns |= {f"{name}{index}": column for index, column in enumerate(by_column)}
    return columns


def table_frame(table: Table, catalogue: Catalogue) -> pd.DataFrame:
    """Return the `table_columns` as a DataFrame."""
    return pd.DataFrame(table_columns(table, catalogue))


def vocabulary_of(column: str, catalogue: Catalogue) -> Ids | None:
    """Return the ids that a column of a model's table indexes, or None if it holds plain numbers.

    The last word of the column's name decides: it is `user`, `item` or `feature` for a column of indices.
    The columns `user_feature` and `item_feature` index the names of the side features.
    """
    if column.endswith("_feature"):
        return Ids(catalogue.features[column.removesuffix("_feature")])
    last_word = column.rpartition("_")[2]
    return {"user": catalogue.users, "item": catalogue.items}.get(last_word)


def id_column(ids: Iterable[Any], vocabulary: Ids) -> np.ndarray:
    """Return the caller's `ids` for output: as integers if they and the `vocabulary` all are, else text."""
    codes, texts = cleaned(ids)  # `texts[codes]` are the ids as trimmed, normalized text.
    are_integers = vocabulary.are_integers and all(map(INTEGER.fullmatch, texts))
    return np.array(texts, dtype=object).astype(np.int64 if are_integers else object)[codes]


def with_unknown_candidates(
    frame: pd.DataFrame, items: Tensor, options: ListOptions, users: np.ndarray | None, catalogue: Catalogue
) -> pd.DataFrame:
    """Add the candidates that the model does not know to the end of each list, at that list's lowest score.

    This is for the option `keep_all`, which returns every candidate.

    Args:
        frame: The lists, from `list_frame`.
        items: (n_lists, k) the indices from which `frame` was made.
        options: The request's options, which hold the candidates.
        users: (n_lists,) the id of each list's user, or None for the single list of a group.
        catalogue: The model's ids.
    """
    list_of_row = (items != NONE).nonzero()[:, 0].cpu().numpy()
    unknown = options.unknown_candidates(catalogue.items)
    lists = pd.DataFrame({"list": [0]} if users is None else {"list": range(len(users)), "user": users})
    if "user" in unknown and users is not None:  # Each user has their own candidates.
        lists = lists.assign(user_text=[clean_id(user) for user in users])
        added = lists.merge(unknown.rename(columns={"user": "user_text"}))
    else:
        added = lists.merge(unknown[["item"]].drop_duplicates(), how="cross")
    if not len(added):
        return frame

    lowest_scores = frame["score"].groupby(list_of_row).min()
    added["item"] = id_column(added["item"], catalogue.items)
    added["score"] = added["list"].map(lowest_scores).fillna(0).astype(frame["score"].dtype)
    added = added.assign(source="fallback", title="")
    combined = pd.concat([frame.assign(list=list_of_row), added], ignore_index=True)
    combined = combined.sort_values("list", kind="stable")
    combined["rank"] = combined.groupby("list").cumcount() + 1
    return combined[frame.columns].reset_index(drop=True)


def source_codes(is_modelled: Tensor, is_new: np.ndarray | bool = False) -> np.ndarray:
    """Return (n,) codes for what each score is based on: 0 is the fallback, 1 the model and 2 attributes.

    `is_modelled` says whether the model gave the score, and `is_new` whether it had only attributes for that.
    """
    from_model = host_copy(is_modelled).numpy()
    return from_model + (from_model & is_new).astype(np.int64)


def source_column(codes: np.ndarray) -> Any:
    """Return the names of these `source_codes`, as a pandas array."""
    if len(codes) > _MAX_CACHED_ROWS:
        return _SOURCE_NAMES.take(codes)
    return _cached_source_column(tuple(codes.tolist())).copy()


@lru_cache
def _cached_source_column(codes: tuple[int, ...]) -> Any:
    return _SOURCE_NAMES.take(np.array(codes, dtype=np.int64))
