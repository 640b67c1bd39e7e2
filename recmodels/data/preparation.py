"""From a table and a split to what a model trains on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue, indexed_as, inherited_pairs, learned_mask, unseen_part
from recmodels.data.events import canonical, has_usable_times, latest_per_pair, with_usable_times
from recmodels.data.features import commonest_tags
from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.indexed import Cut, Rows, Scale, TrainingData
from recmodels.data.interactions import Interactions
from recmodels.data.log import EventLog, Status
from recmodels.data.side_data import with_side_data
from recmodels.data.splits import (
    Split,
    cut_like,
    held_out_masks,
    horizons,
    natural_cut,
    resolved,
    validation_mask,
)
from recmodels.errors import require

ALL_ROWS = Split(kind="none", validation=0)


@dataclass(frozen=True)
class Fold:
    catalogue: Catalogue
    training: TrainingData
    test: Interactions | None
    overlap_rows: int  # left out of `test`, because their pairs are trained on
    titles: pd.DataFrame | None  # as they were given, with those of items that have no row
    notes: tuple[str, ...]
    side_notes: dict[str, list[str]]  # how much training may use of each side table, by its name
    validation: Rows | None = None  # scored after each epoch; like `training.rows`
    # Cuts the training rows again, as the test rows were cut. That fold's test rows are the validation rows.
    inner: Callable[[], Fold | None] = lambda: None
    # The fold that trains on every row, for the same kind of cut. None if this one does.
    whole: Callable[[], Fold] | None = None

    def summary(self, held_out: str = "test") -> str:
        return f"{len(self.training.rows):,} training rows" + (
            f", {len(self.test):,} {held_out} rows" if self.test else ""
        )


@dataclass(frozen=True)
class _Source:
    """What all the folds of one table share."""

    data: Interactions  # in canonical order, with its times as given
    rows: Rows  # the same rows, with the times that a model may use
    ancestor: Catalogue | None  # of the model that training starts from

    def part(self, chosen: Tensor) -> Interactions:
        return Interactions(self.data.users, self.data.items, self.rows[chosen])


def folds(
    data: Interactions,
    split: Split = ALL_ROWS,
    seed: int = 0,
    test: Interactions | None = None,
    ancestor: Catalogue | None = None,
) -> Iterator[Fold]:
    """Prepare each fold of `split`; all but kfold have one. A separate `test` table replaces the split's.

    `ancestor` is of the model that training starts from. What it has learned is never tested or validated on.
    """
    require(len(data.rows), "The data has no rows.")
    data = replace(data, rows=canonical(data.rows, len(data.items)))
    source = _Source(data, with_usable_times(data.rows), ancestor)
    seed = seed if split.seed is None else split.seed
    is_fresh = ~learned_mask(data, ancestor) if ancestor else torch.ones(len(data.rows), dtype=torch.bool)
    if ancestor and test:
        unseen_part(test, ancestor)  # for its error, if nothing is left
    chosen = ALL_ROWS if test else resolved(split, source.rows)
    notes = (f"split=auto is split={chosen.kind} here",) if split.kind == "auto" and not test else ()

    def inner(is_test: Tensor, cut: Cut) -> Fold | None:
        is_held = torch.zeros_like(is_test)
        is_held[~is_test] = validation_mask(source.rows[~is_test], cut, split.validation, seed)
        if not (is_held := is_held & is_fresh).any():
            return None
        later = test or source.part(is_test)
        fold = _prepare(source, ~(is_test | is_held), source.part(is_held), cut, later)
        if not fold.test:
            return None
        return replace(fold, validation=_scorable(fold, fold.test), notes=(), side_notes={})

    def whole(cut: Cut) -> Fold:
        everything = torch.ones(len(data.rows), dtype=torch.bool)
        return _prepare(source, everything, source.part(~everything), cut)

    def outer(is_test: Tensor) -> Fold:
        is_test &= is_fresh
        cut = None if chosen.kind in ("none", "auto") else "random" if chosen.kind == "kfold" else chosen.kind
        fold = _prepare(source, ~is_test, test or source.part(is_test), cut, is_given=bool(test))
        fold = replace(fold, notes=notes + fold.notes)
        if test or split.kind != "none":
            fold = replace(fold, inner=partial(inner, is_test, fold.training.cut))
        return replace(fold, whole=partial(whole, fold.training.cut)) if is_test.any() else fold

    # A generator's frame would keep each fold alive until the next is asked for.
    return map(outer, held_out_masks(replace(data, rows=source.rows), chosen, seed))


def _prepare(
    source: _Source,
    is_past: Tensor,
    tested: Interactions,
    cut: Cut | None,
    later: Interactions | None = None,
    is_given: bool = False,
) -> Fold:
    """`later` rows are not tested on, but must not leak through the side tables either."""
    data = source.data
    past = source.rows if is_past.all() else source.rows[is_past]
    user_order, new_user, n_users = _trained_first(past.users, len(data.users))
    item_order, new_item, n_items = _trained_first(past.items, len(data.items))
    users = data.users[user_order]
    items = data.items[item_order[:n_items]]

    def renumbered(rows: Rows) -> Rows:
        """Trained users and items keep their order, so their events stay in canonical order."""
        return replace(rows, users=new_user[rows.users], items=new_item[rows.items])

    events = renumbered(past)
    pairs = latest_per_pair(events)
    scale = _scale_of(pairs.ratings, data.scale)
    standardized = None if pairs.ratings is None else scale.standardize(pairs.ratings)
    training = TrainingData(n_users, n_items, replace(pairs, ratings=standardized), events, scale)

    log = _log_of(renumbered(data.rows), is_past, n_users, (len(users), n_items))
    catalogue = Catalogue(users, items, scale, log, _titles(data, items))
    if source.ancestor:
        catalogue = replace(catalogue, inherited_pairs=inherited_pairs(source.ancestor, catalogue))

    test, overlap_rows = unseen_part(tested, catalogue, may_be_empty=not is_given) if tested else (tested, 0)
    ahead = indexed_as(tested, users, items)
    hidden = [indexed_as(part, users, items) for part in (test, later) if part]
    future = horizons(events, ahead, len(users)) if has_usable_times(data.rows) else None
    if future is not None and later and (beyond := horizons(events, hidden[-1], len(users))) is not None:
        future = future.minimum(beyond)
    training, side_notes = with_side_data(training, data, users, items, hidden, future)
    training = replace(training, cut=cut or _cut_of(catalogue, training, ahead))
    sides = {"user": training.user_features, "item": training.item_features}
    catalogue = replace(
        catalogue,
        user_attributes=data.user_attributes,
        item_attributes=data.item_attributes,
        item_tags=commonest_tags(training.tags, items),
        features={side: list(features.labels) for side, features in sides.items() if features},
    )
    notes: tuple[str, ...] = ()
    if overlap_rows:
        left = f"{len(test):,} are left to test on" if test else "none is left to test on"
        notes = (f"Test rows whose user and item are also in training: {overlap_rows:,}; {left}",)
    return Fold(catalogue, training, test or None, overlap_rows, data.titles, notes, side_notes)


def _log_of(events: Rows, is_past: Tensor, n_trained_users: int, shape: tuple[int, int]) -> EventLog:
    """Held-out events of items with no training row are dropped, since no list can hold those."""
    status = is_past.to(torch.int8).mul_(Status.FITTED)
    if is_past.all():
        return EventLog.of(events, status, shape)
    is_kept = events.items < shape[1]
    is_trained = events.users < n_trained_users
    order = torch.cat([(is_kept & is_trained).nonzero(), (is_kept & ~is_trained).nonzero()])[:, 0]
    return EventLog.of(events[order], status[order], shape)


def _cut_of(catalogue: Catalogue, training: TrainingData, test: Rows) -> Cut:
    """How a separate table of `test` rows, which may be empty, seems to have been cut."""
    if not len(test):
        return natural_cut(training.events)
    if catalogue.log.is_ordered and not has_usable_times(catalogue.log.events):
        # Two files have no clock in common. The test rows are taken to continue each user's sequence.
        known = test.users[test.users != UNKNOWN]
        return "last" if len(known.unique()) == len(known) else "user_temporal"
    return cut_like(training.events, test, len(catalogue.users))


def with_validation(fold: Fold, validation: Interactions) -> Fold:
    """What the model holds out of the training rows is then cut as `validation` was."""
    catalogue, training = fold.catalogue, fold.training
    rows = _scorable(fold, unseen_part(validation, catalogue)[0])
    require(rows, "No validation row has both a user and an item that are in training.")
    cut = _cut_of(catalogue, training, indexed_as(validation, catalogue.users, catalogue.items))
    return replace(fold, training=replace(training, cut=cut), validation=rows)


def _scorable(fold: Fold, validation: Interactions) -> Rows | None:
    """The rows whose user and item are trained."""
    rows = indexed_as(validation, fold.catalogue.users, fold.catalogue.items)
    rows = rows[(rows.users != UNKNOWN) & (rows.users < fold.training.n_users) & (rows.items != UNKNOWN)]
    ratings = None if rows.ratings is None else fold.catalogue.scale.standardize(rows.ratings)
    return replace(rows, ratings=ratings) or None


def _trained_first(trained: Tensor, count: int) -> tuple[Tensor, Tensor, int]:
    """The old index at each new place, the new place of each old index, and how many are trained."""
    is_untrained = torch.bincount(trained, minlength=count) == 0
    order = is_untrained.argsort(stable=True)
    return order, order.argsort(), count - int(is_untrained.sum())


def _scale_of(ratings: Tensor | None, declared: tuple[float, float] | None) -> Scale:
    if ratings is None:
        return Scale()
    trained = ratings.double()
    low, high = declared or (float(ratings.min()), float(ratings.max()))
    std = float(trained.std(correction=0)) if trained.min() < trained.max() else 1.0
    return Scale(float(trained.mean()), std, low, high, float(trained.median()))


def _titles(data: Interactions, items: Ids) -> list[str] | None:
    if data.titles is None:
        return None
    titles = dict(zip(items.find(data.titles["item"]).tolist(), data.titles["title"].fillna(""), strict=True))
    titles.pop(UNKNOWN, None)
    require(titles, "No item in the titles table (data.items_path) is in the ratings.")
    return [str(titles.get(item, "")) for item in range(len(items))]
