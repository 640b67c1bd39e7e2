"""What a caller passes to say for whom a list is, and which items it may hold."""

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
from recmodels.data.io.reading import is_source, read_item_filter
from recmodels.errors import UserError, require
from recmodels.models.capabilities import MODELS_FOR_NEW_ITEMS
from recmodels.ops.sparse import SparseRows
from recmodels.ranking.rules import ItemFilter, Rules
from recmodels.serving.conditions import items_matching

log = logging.getLogger(__name__)

_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".xlsx", ".gz", ".zip")


def as_ids(name: str, given: Any) -> list[Any]:
    """One id, or a flat collection of them."""
    require(
        not (is_source(given) or isinstance(given, Mapping)),
        f"{name} takes an id or a list of ids, not a {type(given).__name__}. Of a table, pass one column.",
    )
    given = given.tolist() if hasattr(given, "tolist") else given
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    for kind in set(map(type, ids)):
        if kind in (bool, np.bool_) or not issubclass(kind, str | Number | UUID):
            raise UserError(f"{name} takes ids, which are text or numbers, but it holds a {kind.__name__}.")
    return ids


@dataclass(frozen=True)
class _Table:
    """Of `[user,] item`, which has been read already."""

    frame: pd.DataFrame


@dataclass(frozen=True)
class Limits:
    """Which items a list may hold. `Recommender` says what each means."""

    candidates: Any = None
    exclude: Any = None
    where: Any = None
    include_seen: bool | None = None
    new_items: bool = False
    only_seen: bool = False
    include_new: bool = False
    keep_all: bool = False
    max_per: Any = None
    diversity: float = 0.0

    def __post_init__(self) -> None:
        if self.keep_all:
            require(self.candidates is not None, "keep_all orders the candidates, so it needs some.")
            drops = self.exclude is not None or self.where is not None or self.include_seen is False
            require(
                not (drops or self.only_seen or self.new_items or self.max_per),
                "keep_all returns every candidate, so it takes nothing that leaves items out.",
            )

    @property
    def varies(self) -> bool:
        return bool(self.max_per or self.diversity)

    def length(self, k: int, rules: Rules) -> int:
        """Of the lists, under the `rules` that these limits gave."""
        return max([1, *rules.filters[0].items.degrees().tolist()]) if self.keep_all else k

    def with_tables(self, items: Ids) -> "Limits":
        """With any candidates that are all to be kept as a table, so that their file is read once."""
        return (
            replace(self, candidates=_Table(_table("candidates", self.candidates, items)))
            if self.keep_all
            else self
        )

    def unknown_candidates(self, items: Ids) -> pd.DataFrame:
        """After `with_tables`: the distinct rows of those that are to be kept, and that `items` lacks."""
        table = self.candidates.frame
        return (
            table[(items.find(table["item"]) == UNKNOWN).numpy()]
            .astype(object)
            .map(clean_id)
            .drop_duplicates()
        )

    def lists_seen(self, catalogue: Catalogue) -> bool:
        require(
            not (self.only_seen and self.include_seen is False),
            "A list cannot both keep to seen items and leave them out.",
        )
        return (
            self.only_seen
            or self.keep_all
            or (catalogue.repeats if self.include_seen is None else self.include_seen)
        )

    def rules(self, users: Sequence[Any], catalogue: Catalogue) -> Rules:
        is_free = self.lists_seen(catalogue) and not self.only_seen
        seen = () if is_free else (catalogue.seen, catalogue.held_out)
        return Rules(seen, self.filters(users, catalogue), keeps_seen=self.only_seen)

    def filters(self, users: Sequence[Any], catalogue: Catalogue) -> list[ItemFilter]:
        device = catalogue.seen.device
        filters = item_filters(
            users, catalogue.items, device, candidates=self.candidates, exclude=self.exclude
        )
        if self.new_items or (self.candidates is None and not self.include_new):
            filters += by_novelty(catalogue, self.new_items)
        if self.where is not None:
            filters.append(
                _shared(
                    torch.tensor(items_matching(catalogue, self.where), device=device).nonzero()[:, 0],
                    catalogue,
                    True,
                )
            )
        return filters


def member_weights(members: list[Any], weights: Any, strategy: str) -> Tensor:
    """From a number for each member, or a dict by member in which those left out count 1."""
    require(
        strategy != "least_misery", "least_misery goes by the least happy member, so it takes no weights."
    )
    if isinstance(weights, Mapping):
        by_name = {clean_id(name): weight for name, weight in weights.items()}
        strangers = by_name.keys() - map(clean_id, members)
        require(not strangers, f"weights names {', '.join(sorted(strangers))}, which is no member.")
        weights = [by_name.get(clean_id(member), 1) for member in members]
    numbers = pd.to_numeric(pd.Series(as_ids("weights", weights), dtype=object), errors="coerce").to_numpy(
        float
    )
    require(
        len(numbers) == len(members) and np.isfinite(numbers).all() and (numbers > 0).all(),
        f"weights takes a number above 0 for each of the {len(members)} distinct members.",
    )
    return torch.tensor(numbers / numbers.mean(), dtype=torch.float32)


def item_filters(users: Sequence[Any], items: Ids, device: torch.device, **given: Any) -> list[ItemFilter]:
    """From `candidates=` and `exclude=`: ids, a table or its path, or a mapping from users to ids."""
    filters = []
    for name, table in (
        (name, _table(name, value, items)) for name, value in given.items() if value is not None
    ):
        columns = items.find(table["item"])
        if len(columns) and (columns == UNKNOWN).all():
            log.warning("None of the %d items in %s was in training.", len(columns), name)
        rows, places = torch.zeros_like(columns), torch.zeros(1, dtype=torch.int64)
        if "user" in table:
            asked = Ids(dict.fromkeys(map(clean_id, users)))
            rows, places = asked.find(table["user"]), asked.find(users)
        known = (rows != UNKNOWN) & (columns != UNKNOWN)
        keys = (rows[known] * len(items) + columns[known]).unique()
        matrix = SparseRows.from_pairs(
            keys // len(items), keys % len(items), None, (len(places), len(items))
        )[places]
        if name == "candidates" and "user" in table and not matrix.degrees().all():
            log.warning(
                "No candidates for %d of %d users: their lists are empty.",
                (matrix.degrees() == 0).sum(),
                len(users),
            )
        filters.append(ItemFilter(matrix.to(device), "user" not in table, keeps=name == "candidates"))
    return filters


def by_novelty(catalogue: Catalogue, only_new: bool = False) -> list[ItemFilter]:
    """Items that have no row are listed only on request."""
    new = catalogue.new_items
    require(
        len(new) or not only_new,
        f"The model knows no item without rows. Train {MODELS_FOR_NEW_ITEMS} with attributes in "
        "data.items_path, or add such items with update.",
    )
    return [_shared(new, catalogue, only_new)] if len(new) else []


def _shared(items: Tensor, catalogue: Catalogue, keeps: bool) -> ItemFilter:
    row = SparseRows(
        items.new_tensor([0, len(items)]).int(), items.int(), torch.ones_like(items), len(catalogue.items)
    )
    return ItemFilter(row, True, keeps)


def _table(name: str, given: Any, items: Ids) -> pd.DataFrame:
    if isinstance(given, Mapping):
        lists = {user: as_ids(f"{name}[{user!r}]", given[user]) for user in as_ids(name, list(given))}
        pairs = [(user, item) for user, listed in lists.items() for item in listed]
        return pd.DataFrame(pairs, columns=["user", "item"], dtype=object)
    if isinstance(given, _Table):
        return given.frame
    if is_source(given) or (isinstance(given, str) and _names_a_file(given, items)):
        return read_item_filter(given, items)
    return pd.DataFrame({"item": as_ids(name, given)}, dtype=object)


def _names_a_file(text: str, items: Ids) -> bool:
    """An item's id wins. A file that is missing must not pass for an unknown item."""
    exists = os.path.exists(text)  # noqa: PTH110 (Path.exists raises on long text)
    return bool(items.find([text]) == UNKNOWN) and (exists or text.lower().endswith(_FILE_SUFFIXES))
