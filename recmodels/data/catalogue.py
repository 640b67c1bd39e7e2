"""Who and what a trained model knows, and how other tables are matched against that."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.events import canonical, has_usable_times, latest_per_pair
from recmodels.data.histories import Histories
from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows, Scale
from recmodels.data.interactions import Interactions
from recmodels.data.kinds import target_rows
from recmodels.data.log import EventLog, Status
from recmodels.errors import require
from recmodels.ops.host_copies import host_copy
from recmodels.ops.memory import CPU
from recmodels.ops.sparse import SparseRows


@dataclass(frozen=True)
class Catalogue:
    """Users with no training row come last in `users`: they have no factors, but what they saw is remembered.
    Users and items that are known by their attributes alone have factors, and no event in the `log`.
    """

    users: Ids
    items: Ids
    scale: Scale
    log: EventLog
    titles: list[str] | None = None
    user_attributes: pd.DataFrame | None = None  # as in `Interactions`
    item_attributes: pd.DataFrame | None = None
    item_tags: pd.DataFrame | None = None  # likewise: the column `tags` has each item's commonest
    features: dict[str, list[str]] = field(default_factory=dict)  # the labels of `Features`, by side
    # The `pair_digests` of what the model's ancestors learned from, through warm starts, and the log lacks.
    inherited_pairs: Tensor | None = None
    repeats: bool = False  # whether items that a user already has are learned, tested and listed
    device: torch.device = CPU  # of the log's views

    @cached_property
    def histories(self) -> Histories:
        """Of the target events that the model has learned from."""
        return self.log.learned().histories().to(self.device)

    @cached_property
    def seen(self) -> SparseRows:
        """The same without times, which is quicker to slice."""
        return self.histories.with_values(self.histories.values)

    @cached_property
    def held_out(self) -> SparseRows:
        """The pairs of the other events: never recommended, but ranked when evaluating."""
        return self.log.having(Status.HELD_OUT).histories().flags().to(self.device)

    @property
    def has_values(self) -> bool:
        return self.log.has_values

    @cached_property
    def item_counts(self) -> Tensor:
        return torch.bincount(self.seen.columns, minlength=len(self.items))

    @cached_property
    def event_counts(self) -> tuple[Tensor, Tensor]:
        """How many learned events, of any kind, each user has and each item."""
        events = Rows(self.log.events.users, self.log.events.items)[self.log.status != Status.HELD_OUT]
        of_users = torch.bincount(events.users, minlength=len(self.users))
        of_items = torch.bincount(events.items, minlength=len(self.items))
        return of_users.to(self.device), of_items.to(self.device)

    @cached_property
    def new_items(self) -> Tensor:
        """Those with no row."""
        return (self.event_counts[1] == 0).nonzero()[:, 0]

    @cached_property
    def _are_blank(self) -> list[np.ndarray]:
        return [(counts == 0).cpu().numpy() for counts in self.event_counts]

    def has_no_row(self, users: Tensor, items: Tensor | None = None) -> np.ndarray:
        """Whether each user has none, or else the item beside them."""
        is_blank = self._are_blank[0][host_copy(users).numpy()]
        return is_blank if items is None else is_blank | self.is_new_item[items.cpu().numpy()]

    @property
    def is_new_item(self) -> np.ndarray:
        return self._are_blank[1]

    @cached_property
    def title_column(self) -> Any:
        return None if self.titles is None else pd.Series(self.titles).array

    def to(self, device: torch.device) -> "Catalogue":
        return self if device == self.device else replace(self, device=device)

    def for_clicks(self) -> "Catalogue":
        """Repeats add up for a click model, where a rating model takes the latest."""
        return replace(self, log=replace(self.log, adds_repeats=True))


def unseen_part(
    test: Interactions, catalogue: Catalogue, may_be_empty: bool = False
) -> tuple[Interactions, int]:
    """The latest test row of each pair that the model has not learned from, and the count of other rows.

    Rows of no target kind are in neither. With `repeats`, only the very event counts as learned.
    """
    n_rows, targets = len(test), catalogue.log.kinds.targets
    test = target_rows(test, catalogue.log.kinds)
    require(
        may_be_empty or len(test) or not n_rows,
        f"No test row is of a kind that the model predicts: {', '.join(targets)}.",
    )
    is_seen = learned_mask(test, catalogue, catalogue.repeats)
    if catalogue.repeats and not _are_dated(test, catalogue):
        is_seen[:] = False  # with no times, a repeat cannot be told from the event that it repeats
    remedy = "A run's saved model learns from all of data.path, unless refit=false."
    if catalogue.inherited_pairs is not None:
        remedy = "What a model that it was started from with init= has learned counts too."
    require(
        may_be_empty or not is_seen.all(),
        f"All {len(is_seen):,} test rows are also training rows, so nothing is left to measure. "
        f"Test on rows that the model has not learned from. {remedy}",
    )
    return latest_only(replace(test, rows=test.rows[~is_seen])), int(is_seen.sum())


def _are_dated(data: Interactions, catalogue: Catalogue) -> bool:
    return data.rows.times is not None and has_usable_times(catalogue.log.events)


def learned_mask(data: Interactions, catalogue: Catalogue, by_event: bool = False) -> Tensor:
    """Whether the model, or one of its ancestors, has learned from the pair of each row.

    `by_event` asks for the same time as well, if both have times.
    """
    rows, seen = indexed_as(data, catalogue.users, catalogue.items), catalogue.seen
    is_learned = seen.has(rows.users.to(seen.device), rows.items.to(seen.device)).cpu()
    if by_event and _are_dated(data, catalogue):
        is_learned &= catalogue.log.learned().has_moments(rows)
    if catalogue.inherited_pairs is not None:
        is_learned |= torch.isin(pair_digests(data), catalogue.inherited_pairs)
    return is_learned


def inherited_pairs(ancestor: Catalogue, heir: Catalogue) -> Tensor | None:
    """What a model of `heir` must record, if it starts from the model of `ancestor`."""
    events = ancestor.log.kinds.targets_of(ancestor.log.learned().events)
    learned = Interactions(ancestor.users, ancestor.items, events)
    is_left_out = ~learned_mask(learned, heir)
    parts = [] if ancestor.inherited_pairs is None else [ancestor.inherited_pairs]
    if is_left_out.any():
        parts.append(pair_digests(replace(learned, rows=learned.rows[is_left_out])))
    return torch.cat(parts).unique() if parts else None


def pair_digests(data: Interactions) -> Tensor:
    """An int64 for each row's pair of ids. It is the same in any table, and does not spell out the ids."""
    users = data.users.digests(b"user")[data.rows.users]
    return users.bitwise_xor_(data.items.digests(b"item")[data.rows.items])


def indexed_as(data: Interactions, users: Ids, items: Ids) -> Rows:
    """The rows of `data` in the numbering of other vocabularies, with `UNKNOWN` for ids that they lack."""
    return data.rows.renumbered(users.find(data.users), items.find(data.items))


def latest_only(data: Interactions) -> Interactions:
    """In canonical order, without the earlier rows of any repeated pair."""
    return replace(data, rows=latest_per_pair(canonical(data.rows, len(data.items))))
