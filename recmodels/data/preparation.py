"""From a table and a split to what a model trains on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.catalogue import Catalogue, indexed_as, inherited_pairs, learned_mask, unseen_part
from recmodels.data.events import (
    UNDATED,
    canonical,
    canonical_order,
    has_usable_times,
    latest_per_pair,
    run_starts,
    without_clock,
)
from recmodels.data.features import commonest_tags
from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.indexed import Cut, Kinds, Rows, Scale, TrainingData
from recmodels.data.interactions import Interactions
from recmodels.data.kinds import target_rows, with_browsed_rows
from recmodels.data.log import EventLog, Status
from recmodels.data.side_data import with_side_data
from recmodels.data.splits import (
    Split,
    SplitKind,
    cut_like,
    held_out_masks,
    horizons,
    is_before,
    natural_cut,
    resolved,
    validation_mask,
)
from recmodels.errors import require
from recmodels.ops.top_k import kth_largest
from recmodels.timing import phase

ALL_ROWS = Split(kind="none", validation=0)
_PHASE = "preparing the folds"
_MANY_REPEATS = 0.1  # of the rows; from here on a run says what its metrics leave out


@dataclass(frozen=True)
class Fold:
    catalogue: Catalogue
    training: TrainingData
    test: Interactions | None
    overlap_rows: int  # left out of `test`, because their pairs are trained on
    cut_rows: int  # that were held out, with those and any repeats
    titles: pd.DataFrame | None  # as they were given, with those of items that have no row
    notes: tuple[str, ...]
    side_notes: dict[str, list[str]]  # how much training may use of each side table, by its name
    validation: Rows | None = None  # scored after each epoch; like `training.rows`

    def summary(self, held_out: str = "test") -> str:
        return f"{len(self.training.rows):,} training rows" + (
            f", {len(self.test):,} {held_out} rows" if self.test else ""
        )


@dataclass(frozen=True)
class _Source:
    """What all the folds of one table share."""

    data: Interactions  # the target rows, in canonical order and with their times as given
    rows: Rows  # the same rows, with the times that a model may use
    others: Rows  # the events of no target kind, as `data` has its rows
    has_clock: bool  # whether the times as given are of use
    ancestor: Catalogue | None  # of the model that training starts from
    repeats: bool
    every_kind: bool

    @classmethod
    def of(cls, data: Interactions, ancestor: Catalogue | None, repeats: bool, every_kind: bool) -> _Source:
        has_clock = has_usable_times(data.rows)
        data = with_browsed_rows(data)
        rows = canonical(data.rows, len(data.items))
        targets = data.kinds.targets_of(rows)
        others = rows[:0] if rows.kinds is None else rows[~data.kinds.is_target(rows.kinds)]
        if others.times is not None and not has_clock:
            others = replace(others, times=targets.times[:1].repeat(len(others)))  # type: ignore[index]
        usable = targets if has_clock else without_clock(targets)
        return cls(replace(data, rows=targets), usable, others, has_clock, ancestor, repeats, every_kind)

    @cached_property
    def has_repeated_pairs(self) -> bool:
        return not run_starts(self.rows.users, self.rows.items).all()

    def part(self, chosen: Tensor) -> Interactions:
        return Interactions(self.data.users, self.data.items, self.rows[chosen], kinds=self.data.kinds)

    def others_before(self, past: Rows, hidden: list[Interactions]) -> Rows:
        """The other events that give away none of the `hidden` rows, which were cut from `past`."""
        data, others = self.data, self.others
        usable = others if self.has_clock else without_clock(others)
        if others.steps is not None and not self.has_clock:
            usable = replace(usable, times=usable.times.masked_fill(others.steps < 0, UNDATED))  # type: ignore[union-attr]
        is_kept = torch.ones(len(others), dtype=torch.bool)
        for part in hidden if len(others) else ():
            rows = indexed_as(part, data.users, data.items)
            if part.users is not data.users:  # another file's steps count from its own start
                rows = replace(rows, steps=None)
            is_kept &= is_before(usable, rows, horizons(past, rows, len(data.users)), len(data.items))
        return others[is_kept]


@dataclass(frozen=True)
class Partition:
    """One division of a table into training and test rows.

    It holds only a mask and prepares each fold on demand, so a run needs memory for one fold at a time.
    """

    source: _Source
    split: Split  # as it was asked for
    resolved_kind: SplitKind  # what `auto` came to; `none` beside a separate test table
    seed: int
    is_test: Tensor  # of each row of the source
    is_fresh: Tensor  # whether each row is new to the model that training starts from
    test: Interactions | None  # a separate table

    @phase(_PHASE)
    def outer(self) -> Fold:
        """The fold that is tested on the test rows."""
        tested = self.test or self.source.part(self.is_test)
        fold = _prepare(self.source, ~self.is_test, tested, self._declared_cut, is_given=bool(self.test))
        is_automatic = self.split.kind == "auto" and not self.test
        notes = (f"split=auto is split={self.resolved_kind} here",) if is_automatic else ()
        return replace(fold, notes=notes + fold.notes + _on_repeats(fold))

    @phase(_PHASE)
    def inner(self) -> Fold | None:
        """The training rows, cut again as the test rows were. Its test rows are the validation rows."""
        if not self.split.validation or not (self.test or self.split.kind != "none"):
            return None
        is_validated = self._validation_mask()
        if not is_validated.any():
            return None
        source = self.source
        later = self.test or source.part(self.is_test)
        fold = _prepare(source, ~(self.is_test | is_validated), source.part(is_validated), self.cut, later)
        if not fold.test:
            return None
        return replace(fold, validation=_scorable(fold, fold.test), notes=(), side_notes={})

    def whole(self) -> Fold:
        """The fold that trains on every row of the table, for the same kind of cut."""
        nothing = torch.zeros_like(self.is_test)
        return _prepare(self.source, ~nothing, self.source.part(nothing), self.cut)

    @property
    def holds_rows_out(self) -> bool:
        return bool(self.is_test.any())

    @cached_property
    def cut(self) -> Cut:
        return self._declared_cut or self.outer().training.cut

    @property
    def _declared_cut(self) -> Cut | None:
        """None where the rows themselves must tell."""
        kind = self.resolved_kind
        return None if kind in ("none", "auto") else "random" if kind == "kfold" else kind

    def _validation_mask(self) -> Tensor:
        is_past = ~self.is_test
        past = replace(self.source.rows, ratings=None)[is_past]
        of_past = validation_mask(past, self.cut, self.split.validation, self.seed, self.source.repeats)
        return torch.zeros_like(is_past).masked_scatter_(is_past, of_past) & self.is_fresh


@phase(_PHASE)
def partitions(
    data: Interactions,
    split: Split = ALL_ROWS,
    seed: int = 0,
    test: Interactions | None = None,
    ancestor: Catalogue | None = None,
    repeats: bool = False,
    every_kind: bool = False,
) -> list[Partition]:
    """One for each fold of `split`; all but kfold have one. Splits cut the rows of the target kinds.

    Args:
        test: A separate table, which replaces the split's test rows.
        ancestor: Of the model that training starts from. What it has learned is never tested or validated on.
        repeats: Whether a row is tested on although its user already has its item.
        every_kind: Whether to train on the users and items that have no row of a target kind.
    """
    require(len(data.rows), "The data has no rows.")
    source = _Source.of(data, ancestor, repeats, every_kind)
    data = source.data
    test = test and _test_rows(test, data)
    seed = seed if split.seed is None else split.seed
    is_fresh = torch.ones(len(data.rows), dtype=torch.bool)
    if ancestor:
        is_fresh = ~learned_mask(data, ancestor, by_event=repeats)
    if ancestor and test:
        unseen_part(test, replace(ancestor, repeats=repeats))  # for its error, if nothing is left
    chosen = ALL_ROWS if test else resolved(split, source.rows)
    masks = held_out_masks(replace(data, rows=source.rows), chosen, seed, repeats)
    return [Partition(source, split, chosen.kind, seed, mask & is_fresh, is_fresh, test) for mask in masks]


def folds(data: Interactions, *arguments: Any, **options: Any) -> Iterator[Fold]:
    """The `outer` fold of each of the `partitions` that these arguments give."""
    return map(Partition.outer, partitions(data, *arguments, **options))


def _test_rows(test: Interactions, data: Interactions) -> Interactions:
    targets = target_rows(test, data.kinds)
    require(targets, f"No test row is of a kind that is predicted: {', '.join(data.kinds.targets)}.")
    return targets


def _on_repeats(fold: Fold) -> tuple[str, ...]:
    """What the metrics leave out, if that is much."""
    training = fold.training
    if training.repeats or not (fold.test or fold.overlap_rows):
        return ()
    if (fraction := fold.overlap_rows / fold.cut_rows) >= _MANY_REPEATS:
        left_out = f"{fraction:.0%} of the test rows, whose users have those items already"
    elif (fraction := 1 - len(training.rows) / len(training.events)) >= _MANY_REPEATS:
        left_out = f"repeats, which are {fraction:.0%} of the training rows"
    else:
        return ()
    return (f"The metrics leave out {left_out}. To learn, test and list repeats, set repeats=true.",)


@phase(_PHASE)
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
    others = source.others_before(past, [part for part in (tested, later) if part])
    trained = Rows(past.users, past.items).then(others) if source.every_kind and len(others) else past
    user_order, new_user, n_users = _trained_first(trained.users, len(data.users))
    item_order, new_item, n_items = _trained_first(trained.items, len(data.items))
    users = data.users[user_order]
    items = data.items[item_order[:n_items]]

    def renumbered(rows: Rows) -> Rows:
        """Trained users and items keep their order, so their events stay in canonical order."""
        is_unchanged = n_users == len(data.users) and n_items == len(data.items)
        return rows if is_unchanged else rows.renumbered(new_user, new_item)

    events = renumbered(past)
    pairs = latest_per_pair(events)
    scale = _scale_of(pairs.ratings, data.scale)
    standardized = None if pairs.ratings is None else scale.standardize(pairs.ratings)
    training = TrainingData(
        n_users,
        n_items,
        replace(pairs, ratings=standardized),
        events,
        scale,
        kinds=data.kinds,
        has_clock=source.has_clock,
        repeats=source.repeats,
    )

    others = renumbered(others)
    others = others[(others.users < n_users) & (others.items < n_items)]
    if len(others):
        usable = others if source.has_clock else without_clock(others)
        training = replace(training, with_other_events=canonical(events.then(usable), n_items))
    log = _log_of(renumbered(data.rows), is_past, others, n_users, (len(users), n_items), data.kinds)
    catalogue = Catalogue(users, items, scale, log, _titles(data, items), repeats=source.repeats)
    if source.ancestor:
        catalogue = replace(catalogue, inherited_pairs=inherited_pairs(source.ancestor, catalogue))

    test, overlap_rows = tested, 0
    may_overlap = is_given or source.ancestor or source.has_repeated_pairs
    if tested and may_overlap:
        test, overlap_rows = unseen_part(tested, catalogue, may_be_empty=not is_given)
    ahead = indexed_as(tested, users, items)
    hidden = [indexed_as(part, users, items) for part in (test, later) if part]
    future = horizons(events, ahead, len(users)) if source.has_clock else None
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
    return Fold(catalogue, training, test or None, overlap_rows, len(tested), data.titles, notes, side_notes)


def _log_of(
    targets: Rows, is_past: Tensor, others: Rows, n_trained_users: int, shape: tuple[int, int], kinds: Kinds
) -> EventLog:
    """Held-out events of items with no training row are dropped, since no list can hold those."""
    events, status = targets, is_past.to(torch.int8).mul_(Status.FITTED)
    if len(events) and (events.items.max() >= shape[1] or events.users.max() >= n_trained_users):
        is_kept = events.items < shape[1]
        is_trained = events.users < n_trained_users
        order = torch.cat([(is_kept & is_trained).nonzero(), (is_kept & ~is_trained).nonzero()])[:, 0]
        events, status = events[order], status[order]
    if len(others):
        events = events.then(others)
        order = canonical_order(events, shape[1])
        events, status = events[order], pad(status, (0, len(others)), value=Status.FITTED)[order]
    return EventLog.of(events, status, shape, kinds)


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
    targets = target_rows(validation, catalogue.log.kinds)
    cut = _cut_of(catalogue, training, indexed_as(targets, catalogue.users, catalogue.items))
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
    lowest, highest = map(float, ratings.aminmax())
    precise = ratings.double()
    std = float(precise.std(correction=0)) if lowest < highest else 1.0
    median = float(kth_largest(ratings, len(ratings) // 2 + 1))  # the lower of two
    return Scale(float(precise.mean()), std, *(declared or (lowest, highest)), median)


def _titles(data: Interactions, items: Ids) -> list[str] | None:
    if data.titles is None:
        return None
    titles = dict(zip(items.find(data.titles["item"]).tolist(), data.titles["title"].fillna(""), strict=True))
    titles.pop(UNKNOWN, None)
    require(titles, "No item in the titles table (data.items_path) is in the ratings.")
    return [str(titles.get(item, "")) for item in range(len(items))]
