"""Who and what a trained model knows, and how other tables are matched against that."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows, Scale
from recmodels.data.interactions import Interactions
from recmodels.data.splits import latest_per_pair
from recmodels.errors import require
from recmodels.ops.sparse import SparseRows


@dataclass(frozen=True)
class Catalogue:
    """Users with no training row come last in `users`: they have no factors, but what they saw is remembered.
    Users and items that are known by their attributes alone have factors, and no entry in `histories`.
    """

    users: Ids
    items: Ids
    scale: Scale
    histories: Histories  # the training rows
    held_out: SparseRows  # the table's other rows: never recommended, but ranked when evaluating
    has_values: bool  # whether the rows had ratings or counts
    titles: list[str] | None = None
    user_attributes: pd.DataFrame | None = None  # as in `Interactions`
    item_attributes: pd.DataFrame | None = None
    item_tags: pd.DataFrame | None = None  # likewise: the column `tags` has each item's commonest
    features: dict[str, list[str]] = field(default_factory=dict)  # the labels of `Features`, by side

    @cached_property
    def item_counts(self) -> Tensor:
        return torch.bincount(self.seen.columns, minlength=len(self.items))

    @cached_property
    def new_items(self) -> Tensor:
        """Those with no row."""
        return (self.item_counts == 0).nonzero()[:, 0]

    @cached_property
    def _are_blank(self) -> tuple[np.ndarray, np.ndarray]:
        return (self.seen.degrees() == 0).cpu().numpy(), (self.item_counts == 0).cpu().numpy()

    def has_no_row(self, users: Tensor, items: Tensor | None = None) -> np.ndarray:
        """Whether each user has none, or else the item beside them."""
        is_blank = self._are_blank[0][users.cpu().numpy()]
        return is_blank if items is None else is_blank | self._are_blank[1][items.cpu().numpy()]

    @cached_property
    def title_column(self) -> Any:
        return None if self.titles is None else pd.Series(self.titles).array

    @property
    def seen(self) -> SparseRows:
        return self.histories.matrix

    def to(self, device: torch.device) -> "Catalogue":
        return replace(self, histories=self.histories.to(device), held_out=self.held_out.to(device))


def unseen_part(
    test: Interactions, catalogue: Catalogue, may_be_empty: bool = False
) -> tuple[Interactions, int]:
    """The latest test row of each pair that the model has not seen, and the count of rows that it has."""
    is_seen = seen_mask(test, catalogue)
    require(
        may_be_empty or not is_seen.all(),
        f"All {len(is_seen):,} test rows are also training rows, so nothing is left to measure. "
        "Test on rows that the model has not learned from. "
        "A run's saved model learns from all of data.path, unless refit=false.",
    )
    return latest_only(replace(test, rows=test.rows[~is_seen])), int(is_seen.sum())


def seen_mask(data: Interactions, catalogue: Catalogue) -> Tensor:
    rows, seen = indexed_as(data, catalogue.users, catalogue.items), catalogue.seen
    return seen.has(rows.users.to(seen.device), rows.items.to(seen.device)).cpu()


def indexed_as(data: Interactions, users: Ids, items: Ids) -> Rows:
    """The rows of `data` in the numbering of other vocabularies, with `UNKNOWN` for ids that they lack."""
    rows = data.rows
    return replace(
        rows, users=users.find(data.users.texts)[rows.users], items=items.find(data.items.texts)[rows.items]
    )


def latest_only(data: Interactions) -> Interactions:
    """Without the earlier rows of any repeated pair."""
    return replace(data, rows=latest_per_pair(data.rows, len(data.items))[0])
