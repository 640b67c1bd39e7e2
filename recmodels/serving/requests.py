"""Checks the arguments of a request for recommendation lists, and turns them into filters on the items.

The catalogue is what a model knows about its data. Its `seen` and `held_out` are the (user, item) pairs that
were trained on and those kept out of training. Its `repeats` says whether seen items are listed by default.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.data.ids import UNKNOWN, Ids, clean_id
from recmodels.data.io.reading import is_table_or_path, read_item_filter
from recmodels.errors import UserError, require
from recmodels.models.capabilities import MODELS_FOR_NEW_ITEMS
from recmodels.ops.sparse import SparseRows
from recmodels.ranking.rules import ItemFilter, Rules
from recmodels.serving.conditions import items_matching

log = logging.getLogger(__name__)

_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".xlsx", ".gz", ".zip")


def as_ids(name: str, given: Any) -> list[Any]:
    """Return one id, or a flat collection of ids, as a list. Errors call the argument `name`."""
    require(
        not (is_table_or_path(given) or isinstance(given, Mapping)),
        f"{name} takes an id or a list of ids, not a {type(given).__name__}. Of a table, pass one column.",
    )
    if hasattr(given, "tolist"):
        given = given.tolist()
    is_collection = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    ids = list(given) if is_collection else [given]
    for id_type in set(map(type, ids)):
        if id_type in (bool, np.bool_) or not issubclass(id_type, str | Number | UUID):
            raise UserError(
                f"{name} takes ids, which are text or numbers, but it holds a {id_type.__name__}."
            )
    return ids


@dataclass(frozen=True)
class _ReadCandidates:
    """Marks a table of candidates that has been read already, so that it is not read again."""

    frame: pd.DataFrame


@dataclass(frozen=True)
class ListOptions:
    """The options of `Recommender.recommend` that decide which items a list may hold."""

    candidates: Any = None
    exclude: Any = None
    where: Any = None  # conditions that an item's attributes must meet
    include_seen: bool | None = None
    only_seen: bool = False
    new_items: bool = False  # list only the items that have no interactions
    include_new: bool = False  # let those items compete with the others
    keep_all: bool = False  # order all the candidates, and drop none
    max_per: Any = None  # how many items of a list may share a value of an attribute
    diversity: float = 0.0  # from 0 to 1, how much to prefer items unlike those higher up the list

    def __post_init__(self) -> None:
        if self.keep_all:
            require(self.candidates is not None, "keep_all orders the candidates, so it needs some.")
            drops_items = (
                self.exclude is not None
                or self.where is not None
                or self.include_seen is False
                or self.only_seen
                or self.new_items
                or self.max_per
            )
            require(
                not drops_items,
                "keep_all returns every candidate, so it takes nothing that leaves items out.",
            )

    @property
    def diversifies(self) -> bool:
        """Whether a list is anything other than the top k of the allowed items."""
        return bool(self.max_per or self.diversity)

    def list_length(self, k: int, rules: Rules) -> int:
        """Return `k`, or under `keep_all` the highest number of known candidates that any list has."""
        if not self.keep_all:
            return k
        candidates = rules.filters[0].items
        return max([1, *candidates.degrees().tolist()])  # A degree is the number of entries in a sparse row.

    def with_candidates_read(self, items: Ids) -> "ListOptions":
        """Read the candidates now if `keep_all` is set, because they are then needed twice."""
        if not self.keep_all:
            return self
        table = _item_table("candidates", self.candidates, items)
        return replace(self, candidates=_ReadCandidates(table))

    def unknown_candidates(self, items: Ids) -> pd.DataFrame:
        """Return the distinct candidates that `items` lacks. Call `with_candidates_read` first."""
        table = self.candidates.frame
        is_unknown = (items.find(table["item"]) == UNKNOWN).numpy()
        return table[is_unknown].astype(object).map(clean_id).drop_duplicates()

    def allows_seen(self, catalogue: Catalogue) -> bool:
        """Return whether a list may hold items that its user already has."""
        require(
            not (self.only_seen and self.include_seen is False),
            "A list cannot both keep to seen items and leave them out.",
        )
        if self.only_seen or self.keep_all:
            return True
        return catalogue.repeats if self.include_seen is None else self.include_seen

    def rules(self, user_ids: Sequence[Any], catalogue: Catalogue) -> Rules:
        """Return the rules for a query that has a row for each of `user_ids`."""
        ignores_seen = self.allows_seen(catalogue) and not self.only_seen
        seen = () if ignores_seen else (catalogue.seen, catalogue.held_out)
        return Rules(seen, self.filters(user_ids, catalogue), keeps_seen=self.only_seen)

    def filters(self, user_ids: Sequence[Any], catalogue: Catalogue) -> list[ItemFilter]:
        """Return the filters for all options but those on seen items. That of any candidates comes first."""
        device = catalogue.seen.device
        filters = []
        if self.candidates is not None:
            filters.append(_id_filter("candidates", self.candidates, user_ids, catalogue.items, device))
        if self.exclude is not None:
            filters.append(_id_filter("exclude", self.exclude, user_ids, catalogue.items, device))
        if self.new_items or (self.candidates is None and not self.include_new):
            filters += new_item_filters(catalogue, only_new=self.new_items)
        if self.where is not None:
            is_match = torch.tensor(items_matching(catalogue, self.where), device=device)
            filters.append(_filter_for_everyone(is_match.nonzero()[:, 0], catalogue, keeps=True))
        return filters


def member_weights(members: list[Any], weights: Any, strategy: str) -> Tensor:
    """Return the (n_members,) weights, with a mean of 1, of the users in a group that gets one list.

    `weights` has a number for each member, or is a dict in which members who are left out count 1.
    """
    require(
        strategy != "least_misery", "least_misery goes by the least happy member, so it takes no weights."
    )
    if isinstance(weights, Mapping):
        weight_by_id = {clean_id(member): weight for member, weight in weights.items()}
        non_members = weight_by_id.keys() - map(clean_id, members)
        require(not non_members, f"weights names {', '.join(sorted(non_members))}, which is no member.")
        weights = [weight_by_id.get(clean_id(member), 1) for member in members]
    cells = pd.Series(as_ids("weights", weights), dtype=object)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    require(
        len(numbers) == len(members) and np.isfinite(numbers).all() and (numbers > 0).all(),
        f"weights takes a number above 0 for each of the {len(members)} distinct members.",
    )
    return torch.tensor(numbers / numbers.mean(), dtype=torch.float32)


def _id_filter(
    name: str, given: Any, user_ids: Sequence[Any], items: Ids, device: torch.device
) -> ItemFilter:
    """Build the filter for the argument `name`, which is `candidates` or `exclude`.

    The filter has a row for each of `user_ids` if `given` names users, and otherwise one row for everyone.
    """
    table = _item_table(name, given, items)
    columns = items.find(table["item"])
    if len(columns) and (columns == UNKNOWN).all():
        log.warning("None of the %d items in %s was in training.", len(columns), name)
    is_per_user = "user" in table
    if is_per_user:
        distinct_users = Ids(dict.fromkeys(map(clean_id, user_ids)))
        rows = distinct_users.find(table["user"])
        row_of_list = distinct_users.find(user_ids)
    else:
        rows = torch.zeros_like(columns)
        row_of_list = torch.zeros(1, dtype=torch.int64)

    n_items = len(items)
    is_known = (rows != UNKNOWN) & (columns != UNKNOWN)
    cells = (rows[is_known] * n_items + columns[is_known]).unique()
    matrix = SparseRows.from_pairs(cells // n_items, cells % n_items, None, (len(row_of_list), n_items))
    matrix = matrix[row_of_list]
    keeps = name == "candidates"
    if keeps and is_per_user and not matrix.degrees().all():
        n_empty = (matrix.degrees() == 0).sum()
        log.warning("No candidates for %d of %d users: their lists are empty.", n_empty, len(user_ids))
    return ItemFilter(matrix.to(device), not is_per_user, keeps=keeps)


def new_item_filters(catalogue: Catalogue, only_new: bool = False) -> list[ItemFilter]:
    """Return a filter that drops the items with no interactions, or that keeps only those.

    The list is empty if the catalogue has no such items.
    """
    new_items = catalogue.new_items
    require(
        len(new_items) or not only_new,
        f"The model knows no item without rows. Train {MODELS_FOR_NEW_ITEMS} with attributes in "
        "data.items_path, or add such items with update.",
    )
    return [_filter_for_everyone(new_items, catalogue, keeps=only_new)] if len(new_items) else []


def _filter_for_everyone(items: Tensor, catalogue: Catalogue, keeps: bool) -> ItemFilter:
    offsets = items.new_tensor([0, len(items)]).int()
    single_row = SparseRows(offsets, items.int(), torch.ones_like(items), len(catalogue.items))
    return ItemFilter(single_row, is_shared=True, keeps=keeps)


def _item_table(name: str, given: Any, items: Ids) -> pd.DataFrame:
    """Return a table with a column `item`, and a column `user` if `given` names users.

    `given` is ids, a table, its path, or a mapping from users to ids.
    """
    if isinstance(given, Mapping):
        users = as_ids(name, list(given))
        pairs = [(user, item) for user in users for item in as_ids(f"{name}[{user!r}]", given[user])]
        return pd.DataFrame(pairs, columns=["user", "item"], dtype=object)
    if isinstance(given, _ReadCandidates):
        return given.frame
    if is_table_or_path(given) or (isinstance(given, str) and _is_file_name(given, items)):
        return read_item_filter(given, items)
    return pd.DataFrame({"item": as_ids(name, given)}, dtype=object)


def _is_file_name(text: str, items: Ids) -> bool:
    """Return whether `text` is a path. It is not if an item has that id.

    A suffix such as `.csv` is enough, so that a missing file is an error and not an unknown item.
    """
    if items.find([text]) != UNKNOWN:
        return False
    exists = os.path.exists(text)  # noqa: PTH110 (Path.exists raises an error on long text.)
    return exists or text.lower().endswith(_FILE_SUFFIXES)
