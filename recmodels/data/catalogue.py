"""The users, items and events that a trained model knows, and how other tables are matched against them.

An event has a kind, such as view or buy, and a target kind is one that the model predicts. A pair is a (user,
item) pair. The model has learned every event in its log that was not held out for a test.
"""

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
    """Everything that a trained model knows about its data, apart from its parameters.

    Users whose rows were all held out come last. They have no parameters, but their events are remembered.
    Users and items that are known only by their attributes have parameters, but no events.

    Attributes:
        users: The id of each user index.
        items: The id of each item index.
        scale: The scale of the ratings.
        log: The events.
        titles: The title of each item.
        user_attributes: The users' attributes, indexed by id.
        item_attributes: The items' attributes, indexed by id.
        item_tags: Each item's commonest tags, in a column `tags` that is indexed by id.
        features: The names of the side features made from the attributes, under the keys `user` and `item`.
        inherited_pairs: The `pair_digests` of pairs that the log lacks, but that were learned by an ancestor:
            a model that this one was warm-started from, directly or not. They must not be tested on.
        repeats: Whether items that a user already has are learned, tested and recommended.
        device: Where the tensors that are computed from the log are kept.
    """

    users: Ids
    items: Ids
    scale: Scale
    log: EventLog
    titles: list[str] | None = None
    user_attributes: pd.DataFrame | None = None
    item_attributes: pd.DataFrame | None = None
    item_tags: pd.DataFrame | None = None
    features: dict[str, list[str]] = field(default_factory=dict)
    inherited_pairs: Tensor | None = None
    repeats: bool = False
    device: torch.device = CPU

    @cached_property
    def histories(self) -> Histories:
        """The (n_users, n_items) histories of the target events that the model has learned from."""
        return self.log.learned().histories().to(self.device)

    @cached_property
    def seen(self) -> SparseRows:
        """The `histories` as a plain matrix without times, which is quicker to slice."""
        return self.histories.with_values(self.histories.values)

    @cached_property
    def held_out(self) -> SparseRows:
        """(n_users, n_items), with 1 at each held-out pair. Recommendations treat these items as seen."""
        return self.log.having(Status.HELD_OUT).histories().binarized().to(self.device)

    @property
    def has_values(self) -> bool:
        """Whether the rows came with ratings or counts."""
        return self.log.has_values

    @cached_property
    def item_counts(self) -> Tensor:
        """The (n_items,) number of users who have seen each item."""
        return torch.bincount(self.seen.columns, minlength=len(self.items))

    @cached_property
    def event_counts(self) -> tuple[Tensor, Tensor]:
        """The (n_users,) and the (n_items,) numbers of learned events, of any kind."""
        pairs = Rows(self.log.events.users, self.log.events.items)
        learned = pairs[self.log.status != Status.HELD_OUT]
        of_users = torch.bincount(learned.users, minlength=len(self.users))
        of_items = torch.bincount(learned.items, minlength=len(self.items))
        return of_users.to(self.device), of_items.to(self.device)

    @cached_property
    def new_items(self) -> Tensor:
        """The indices of the items that have no learned event."""
        _, of_items = self.event_counts
        return (of_items == 0).nonzero()[:, 0]

    @cached_property
    def _is_new_user(self) -> np.ndarray:
        of_users, _ = self.event_counts
        return (of_users == 0).cpu().numpy()

    @cached_property
    def is_new_item(self) -> np.ndarray:
        """An (n_items,) mask of the items that have no learned event."""
        _, of_items = self.event_counts
        return (of_items == 0).cpu().numpy()

    def has_no_events(self, users: Tensor, items: Tensor | None = None) -> np.ndarray:
        """Return an (n,) mask of the `users`, or of the pairs' users or `items`, with no learned event."""
        is_new = self._is_new_user[host_copy(users).numpy()]
        if items is None:
            return is_new
        return is_new | self.is_new_item[items.cpu().numpy()]

    @cached_property
    def title_column(self) -> Any:
        """The titles as a pandas array, from which a result's column can be taken quickly; or None."""
        return None if self.titles is None else pd.Series(self.titles).array

    def to(self, device: torch.device) -> "Catalogue":
        """Return a catalogue that keeps its computed tensors on `device`. The log stays on the CPU."""
        return self if device == self.device else replace(self, device=device)

    def for_clicks(self) -> "Catalogue":
        """Return the catalogue for a model of implicit feedback, in which a pair's values add up."""
        return replace(self, log=replace(self.log, adds_repeats=True))


def unseen_part(
    test: Interactions, catalogue: Catalogue, may_be_empty: bool = False
) -> tuple[Interactions, int]:
    """Remove from a test table what the model has learned, and the rows that are not of a target kind.

    A row counts as learned if its pair is. With `catalogue.repeats`, its time must match too.

    Args:
        test: The test rows.
        catalogue: The model's catalogue.
        may_be_empty: Whether it is acceptable that no row is left. Otherwise that is an error.

    Returns:
        The latest remaining row of each pair, and the number of rows that were removed as learned.
    """
    had_rows = len(test) > 0
    kinds = catalogue.log.kinds
    test = target_rows(test, kinds)
    require(
        may_be_empty or len(test) or not had_rows,
        f"No test row is of a kind that the model predicts: {', '.join(kinds.targets)}.",
    )
    is_learned = learned_mask(test, catalogue, by_event=catalogue.repeats)
    if catalogue.repeats and not _both_have_times(test, catalogue):
        is_learned[:] = False  # Without times, a repeat cannot be told from the event that it repeats.
    remedy = "A run's saved model learns from all of data.path, unless refit=false."
    if catalogue.inherited_pairs is not None:
        remedy = "What a model that it was started from with init= has learned counts too."
    require(
        may_be_empty or not is_learned.all(),
        f"All {len(is_learned):,} test rows are also training rows, so nothing is left to measure. "
        f"Test on rows that the model has not learned from. {remedy}",
    )
    unseen = replace(test, rows=test.rows[~is_learned])
    return latest_rows(unseen), int(is_learned.sum())


def _both_have_times(data: Interactions, catalogue: Catalogue) -> bool:
    return data.rows.times is not None and has_usable_times(catalogue.log.events)


def learned_mask(data: Interactions, catalogue: Catalogue, by_event: bool = False) -> Tensor:
    """Return an (n_rows,) mask of the rows whose pairs the model, or one of its ancestors, has learned.

    With `by_event`, the model's own event must also have the row's time, provided that both have times.
    """
    rows = indexed_as(data, catalogue.users, catalogue.items)
    seen = catalogue.seen
    is_learned = seen.has(rows.users.to(seen.device), rows.items.to(seen.device)).cpu()
    if by_event and _both_have_times(data, catalogue):
        is_learned &= catalogue.log.learned().has_event_at_time(rows)
    if catalogue.inherited_pairs is not None:
        is_learned |= torch.isin(pair_digests(data), catalogue.inherited_pairs)
    return is_learned


def inherited_pairs(ancestor: Catalogue, descendant: Catalogue) -> Tensor | None:
    """Return `Catalogue.inherited_pairs` for a `descendant` that is warm-started from the `ancestor`."""
    events = ancestor.log.kinds.targets_of(ancestor.log.learned().events)
    learned = Interactions(ancestor.users, ancestor.items, events)
    is_left_out = ~learned_mask(learned, descendant)
    digests = [] if ancestor.inherited_pairs is None else [ancestor.inherited_pairs]
    if is_left_out.any():
        digests.append(pair_digests(replace(learned, rows=learned.rows[is_left_out])))
    return torch.cat(digests).unique() if digests else None


def pair_digests(data: Interactions) -> Tensor:
    """Return an int64 hash of each row's pair of ids. It is the same in any table, and holds no id's text."""
    users = data.users.digests(b"user")[data.rows.users]
    return users.bitwise_xor_(data.items.digests(b"item")[data.rows.items])


def indexed_as(data: Interactions, users: Ids, items: Ids) -> Rows:
    """Return the rows with indices into other vocabularies. An id that those lack gets the index -1."""
    return data.rows.renumbered(users.find(data.users), items.find(data.items))


def latest_rows(data: Interactions) -> Interactions:
    """Keep only the latest row of each pair, and sort the rows by user and item."""
    by_pair_and_time = canonical(data.rows, len(data.items))
    return replace(data, rows=latest_per_pair(by_pair_and_time))
