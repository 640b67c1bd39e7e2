"""Prepares what a model trains and is tested on, from a table of interactions and a split.

`partitions` decides which rows are test rows. Each `Partition` then builds its `Fold`s on demand.

A row is an event of a *pair*, which is a user and an item. A *repeat* is a further event of the same pair.
Events may have *kinds*, such as view and buy: *target* kinds are predicted, and the others only learned from.
A row's *step* is its position in its file, if that order was declared chronological. *Side tables* hold tags,
trust links and browsed items. A *cut* is a way to hold rows out: "random", "temporal" (the latest of all),
"user_temporal" (each user's latest) or "last" (those at each user's last time).
"""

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
    with_steps_as_times,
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
    automatic_cut,
    held_out_masks,
    horizons,
    inferred_cut,
    leak_free_mask,
    resolved_split,
    validation_mask,
)
from recmodels.errors import require
from recmodels.ops.top_k import kth_largest
from recmodels.timing import phase

ALL_ROWS = Split(kind="none", validation=0)
_PHASE = "preparing the folds"
# If this fraction of the rows are repeats, a note says that metrics omit them.
_NOTABLE_REPEAT_FRACTION = 0.1


@dataclass(frozen=True)
class Fold:
    """The data of one fit, and of its evaluation.

    Attributes:
        catalogue: The ids, the scale and the event log that the trained model will carry.
        training: What the model may learn from. Its `rows` hold each pair once, and its `events` hold the
            repeats too.
        test: The rows to test on, or None if there are none.
        overlap_rows: The number of held-out rows that are not in `test`, because training has their pairs.
        n_held_out_rows: The number of held-out rows before those, and any repeats, were removed.
        titles: The titles as they were given, including those of items that have no row.
        notes: Remarks on the split, for the user.
        side_notes: Under each side table's name, remarks on how much of it training may use.
        validation: Rows that are scored after each epoch. Their ratings are standardized.
    """

    catalogue: Catalogue
    training: TrainingData
    test: Interactions | None
    overlap_rows: int
    n_held_out_rows: int
    titles: pd.DataFrame | None
    notes: tuple[str, ...]
    side_notes: dict[str, list[str]]
    validation: Rows | None = None

    def summary(self, held_out: str = "test") -> str:
        """Describe the numbers of rows. `held_out` is the word for the test rows."""
        text = f"{len(self.training.rows):,} training rows"
        if self.test:
            text += f", {len(self.test):,} {held_out} rows"
        return text


@dataclass(frozen=True)
class _SortedTable:
    """A table in canonical order: by user, item and time. It is sorted once, and serves all of its folds.

    Attributes:
        data: The table with only its target rows, whose times are as they were given.
        rows: The same rows, with the times that a model may use.
        non_targets: The events of the other kinds, whose times are as those in `data`.
        has_clock: Whether the given times order anything. If not, `rows` has the steps as times, or none.
        ancestor: The catalogue of the model that a warm start begins from.
        repeats: Whether a row is tested on even if its user already has its item.
        every_kind: Whether users and items that have only `non_targets` are trained too.
    """

    data: Interactions
    rows: Rows
    non_targets: Rows
    has_clock: bool
    ancestor: Catalogue | None
    repeats: bool
    every_kind: bool

    @classmethod
    def of(
        cls, data: Interactions, ancestor: Catalogue | None, repeats: bool, every_kind: bool
    ) -> _SortedTable:
        has_clock = has_usable_times(data.rows)
        data = with_browsed_rows(data)  # The browsed items become events of kinds that are not targets.
        rows = canonical(data.rows, len(data.items))
        targets = data.kinds.targets_of(rows)
        non_targets = rows[:0] if rows.kinds is None else rows[~data.kinds.is_target(rows.kinds)]
        if non_targets.times is not None and not has_clock:
            # All the rows have one time, so a side table's times must not put its events in an order either.
            assert targets.times is not None
            non_targets = replace(non_targets, times=targets.times[:1].repeat(len(non_targets)))
        usable = targets if has_clock else with_steps_as_times(targets)
        return cls(replace(data, rows=targets), usable, non_targets, has_clock, ancestor, repeats, every_kind)

    @cached_property
    def has_repeated_pairs(self) -> bool:
        return not run_starts(self.rows.users, self.rows.items).all()

    def subset(self, mask: Tensor) -> Interactions:
        """Return the target rows in the `mask`, without the side tables."""
        return Interactions(self.data.users, self.data.items, self.rows[mask], kinds=self.data.kinds)

    def leak_free_non_targets(self, past: Rows, hidden: list[Interactions]) -> Rows:
        """Return the `non_targets` that give away none of the `hidden` rows. `past` has the training rows."""
        data = self.data
        events = self.non_targets
        if not len(events):
            return events
        if not self.has_clock:
            steps = events.steps
            events = with_steps_as_times(events)
            if steps is not None and events.times is not None:  # A side table's rows have negative steps.
                events = replace(events, times=events.times.masked_fill(steps < 0, UNDATED))
        is_kept = torch.ones(len(events), dtype=torch.bool)
        for part in hidden:
            rows = indexed_as(part, data.users, data.items)
            if part.users is not data.users:  # Another file's steps count from its own start.
                rows = replace(rows, steps=None)
            starts = horizons(past, rows, len(data.users))  # When each user's test period begins, or None.
            is_kept &= leak_free_mask(events, rows, starts, len(data.items))
        return self.non_targets[is_kept]


@dataclass(frozen=True)
class Partition:
    """One division of a table into training and test rows.

    It holds only masks and prepares each fold on demand, so a run needs memory for one fold at a time.

    Attributes:
        source: The table.
        split: The split as it was asked for.
        resolved_kind: The split's kind, with `auto` replaced. It is `none` if there is a separate `test`.
        seed: The seed of random cuts.
        is_test: (n_rows,), a mask of the test rows.
        is_unlearned: (n_rows,), a mask of the rows that a warm start's earlier model has not learned.
        test: A separate table of test rows.
    """

    source: _SortedTable
    split: Split
    resolved_kind: SplitKind
    seed: int
    is_test: Tensor
    is_unlearned: Tensor
    test: Interactions | None

    @phase(_PHASE)
    def outer(self) -> Fold:
        """Prepare the fold that is tested on the test rows, and trains on all others."""
        fold = _prepare(
            self.source, ~self.is_test, self._test_rows(), self._declared_cut, is_separate=bool(self.test)
        )
        notes = fold.notes + _notes_on_repeats(fold)
        if self.split.kind == "auto" and not self.test:
            notes = (f"split=auto is split={self.resolved_kind} here", *notes)
        return replace(fold, notes=notes)

    @phase(_PHASE)
    def inner(self) -> Fold | None:
        """Prepare the fold for validation, by cutting the training rows in the same way as the table was.

        Its test rows are the validation rows. If there are none, the result is None.
        """
        is_tested = bool(self.test) or self.split.kind != "none"
        if not self.split.validation or not is_tested:
            return None
        is_validation = self._validation_mask()
        if not is_validation.any():
            return None
        is_past = ~(self.is_test | is_validation)
        validation = self.source.subset(is_validation)
        fold = _prepare(self.source, is_past, validation, self.cut, also_hidden=self._test_rows())
        if not fold.test:
            return None
        return replace(fold, validation=_scorable_rows(fold, fold.test), notes=(), side_notes={})

    def whole(self) -> Fold:
        """Prepare the fold that trains on every row of the table. It has the same `cut` as the others."""
        nothing = torch.zeros_like(self.is_test)
        return _prepare(self.source, ~nothing, self.source.subset(nothing), self.cut)

    @property
    def holds_rows_out(self) -> bool:
        """Whether any row of the table itself is a test row."""
        return bool(self.is_test.any())

    @cached_property
    def cut(self) -> Cut:
        """How the test rows were cut, and so how validation rows must be."""
        return self._declared_cut or self.outer().training.cut

    @property
    def _declared_cut(self) -> Cut | None:
        """The cut that the split's kind implies, or None if it must be inferred from the rows."""
        kind = self.resolved_kind
        if kind in ("none", "auto"):
            return None
        return "random" if kind == "kfold" else kind

    def _test_rows(self) -> Interactions:
        return self.test or self.source.subset(self.is_test)

    def _validation_mask(self) -> Tensor:
        is_past = ~self.is_test
        past = replace(self.source.rows, ratings=None)[is_past]
        among_past = validation_mask(past, self.cut, self.split.validation, self.seed, self.source.repeats)
        return torch.zeros_like(is_past).masked_scatter_(is_past, among_past) & self.is_unlearned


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
    """Divide the rows of the target kinds into training and test rows.

    Args:
        data: The table.
        split: How to divide it. By default, every row is trained on.
        seed: The seed of random cuts, unless the split has its own.
        test: A separate table, which replaces the split's test rows.
        ancestor: The catalogue of the model that a warm start begins from. What that model has learned is
            never tested or validated on.
        repeats: Whether a row is tested on even if its user already has its item.
        every_kind: Whether to train the users and items that have no row of a target kind.

    Returns:
        One partition for each fold of a kfold split. Any other split has just one.
    """
    require(len(data.rows), "The data has no rows.")
    source = _SortedTable.of(data, ancestor, repeats, every_kind)
    data = source.data
    if test:
        test = target_rows(test, data.kinds)
        require(test, f"No test row is of a kind that is predicted: {', '.join(data.kinds.targets)}.")
    if split.seed is not None:
        seed = split.seed
    is_unlearned = torch.ones(len(data.rows), dtype=torch.bool)
    if ancestor:
        is_unlearned = ~learned_mask(data, ancestor, by_event=repeats)
    if ancestor and test:
        unseen_part(test, replace(ancestor, repeats=repeats))  # This raises an error if no test row is left.
    resolved = ALL_ROWS if test else resolved_split(split, source.rows)
    masks = held_out_masks(replace(data, rows=source.rows), resolved, seed, repeats)
    return [
        Partition(source, split, resolved.kind, seed, mask & is_unlearned, is_unlearned, test)
        for mask in masks
    ]


def folds(data: Interactions, *arguments: Any, **options: Any) -> Iterator[Fold]:
    """Call `partitions` with these arguments, and prepare each one's `outer` fold when it is reached."""
    return map(Partition.outer, partitions(data, *arguments, **options))


def _notes_on_repeats(fold: Fold) -> tuple[str, ...]:
    """Return a note if the metrics leave out many repeats."""
    training = fold.training
    if training.repeats or not (fold.test or fold.overlap_rows):
        return ()
    test_fraction = fold.overlap_rows / fold.n_held_out_rows
    if test_fraction >= _NOTABLE_REPEAT_FRACTION:
        left_out = f"{test_fraction:.0%} of the test rows, whose users have those items already"
    else:
        training_fraction = 1 - len(training.rows) / len(training.events)
        if training_fraction < _NOTABLE_REPEAT_FRACTION:
            return ()
        left_out = f"repeats, which are {training_fraction:.0%} of the training rows"
    return (f"The metrics leave out {left_out}. To learn, test and list repeats, set repeats=true.",)


@phase(_PHASE)
def _prepare(
    source: _SortedTable,
    is_past: Tensor,
    held_out: Interactions,
    cut: Cut | None,
    also_hidden: Interactions | None = None,
    is_separate: bool = False,
) -> Fold:
    """Build a fold.

    Args:
        source: The table.
        is_past: (n_rows,), a mask of the rows to train on.
        held_out: The rows to test on.
        cut: How those were cut, or None to infer it.
        also_hidden: Rows that are not tested on, but must not leak through side tables or other events.
        is_separate: Whether `held_out` is a table of its own. It is then an error if none of it is unseen.
    """
    data = source.data
    past = source.rows if is_past.all() else source.rows[is_past]
    non_targets = source.leak_free_non_targets(past, [part for part in (held_out, also_hidden) if part])

    # Trained users and items get the first indices. Other users follow them, and other items are dropped.
    trained = past
    if source.every_kind and len(non_targets):
        trained = Rows(past.users, past.items).then(non_targets)  # `then` concatenates.
    user_order, new_user_indices, n_users = _trained_first(trained.users, len(data.users))
    item_order, new_item_indices, n_items = _trained_first(trained.items, len(data.items))
    users = data.users[user_order]
    items = data.items[item_order[:n_items]]

    def renumbered(rows: Rows) -> Rows:
        """Apply the new indices. Trained users and items keep their order, so their events stay sorted."""
        is_unchanged = n_users == len(data.users) and n_items == len(data.items)
        return rows if is_unchanged else rows.renumbered(new_user_indices, new_item_indices)

    events = renumbered(past)
    non_targets = renumbered(non_targets)
    non_targets = non_targets[(non_targets.users < n_users) & (non_targets.items < n_items)]
    training = _training_data(source, events, non_targets, n_users, n_items)
    log = _event_log(renumbered(data.rows), is_past, non_targets, n_users, (len(users), n_items), data.kinds)
    catalogue = Catalogue(users, items, training.scale, log, _titles(data, items), repeats=source.repeats)
    if source.ancestor:  # Record the pairs that only the ancestor has learned, so that none is tested on.
        catalogue = replace(catalogue, inherited_pairs=inherited_pairs(source.ancestor, catalogue))

    test = held_out
    overlap_rows = 0
    may_overlap = is_separate or source.ancestor or source.has_repeated_pairs
    if held_out and may_overlap:
        test, overlap_rows = unseen_part(held_out, catalogue, may_be_empty=not is_separate)

    # The side tables lose their rows on hidden pairs and, under a split by time, those from the future:
    # from the user's horizon on, which is the time at which their test period `starts`.
    held_out_rows = indexed_as(held_out, users, items)
    hidden = [indexed_as(part, users, items) for part in (test, also_hidden) if part]
    starts = horizons(events, held_out_rows, len(users)) if source.has_clock else None
    if starts is not None and also_hidden:
        other_starts = horizons(events, hidden[-1], len(users))
        if other_starts is not None:
            starts = starts.minimum(other_starts)
    training, side_notes = with_side_data(training, data, users, items, hidden, starts)
    training = replace(training, cut=cut or _cut_of(catalogue, training, held_out_rows))
    features_by_side = {"user": training.user_features, "item": training.item_features}
    catalogue = replace(
        catalogue,
        user_attributes=data.user_attributes,
        item_attributes=data.item_attributes,
        item_tags=commonest_tags(training.tags, items),
        features={side: list(features.labels) for side, features in features_by_side.items() if features},
    )

    notes: tuple[str, ...] = ()
    if overlap_rows:
        left = f"{len(test):,} are left to test on" if test else "none is left to test on"
        notes = (f"Test rows whose user and item are also in training: {overlap_rows:,}; {left}",)
    return Fold(
        catalogue,
        training,
        test=test or None,
        overlap_rows=overlap_rows,
        n_held_out_rows=len(held_out),
        titles=data.titles,
        notes=notes,
        side_notes=side_notes,
    )


def _training_data(
    source: _SortedTable, events: Rows, non_targets: Rows, n_users: int, n_items: int
) -> TrainingData:
    """Build the training data, without side tables, from events that have their final indices."""
    pairs = latest_per_pair(events)
    scale = _scale_of(pairs.ratings, source.data.scale)
    standardized = None if pairs.ratings is None else scale.standardize(pairs.ratings)
    all_events = None
    if len(non_targets):
        usable = non_targets if source.has_clock else with_steps_as_times(non_targets)
        all_events = canonical(events.then(usable), n_items)
    return TrainingData(
        n_users,
        n_items,
        replace(pairs, ratings=standardized),
        events,
        scale,
        kinds=source.data.kinds,
        events_of_every_kind=all_events,
        has_clock=source.has_clock,
        repeats=source.repeats,
    )


def _event_log(
    targets: Rows,
    is_past: Tensor,
    non_targets: Rows,
    n_trained_users: int,
    shape: tuple[int, int],
    kinds: Kinds,
) -> EventLog:
    """Build the log. It omits held-out events of items with no training row, which are never recommended."""
    _, n_items = shape
    events = targets
    status = is_past.to(torch.int8).mul_(Status.FITTED)  # The others get 0, which is HELD_OUT.
    if len(events) and (events.items.max() >= n_items or events.users.max() >= n_trained_users):
        # Untrained users have moved to the last indices, so their events must move to the end.
        is_kept = events.items < n_items
        is_trained = events.users < n_trained_users
        order = torch.cat([(is_kept & is_trained).nonzero(), (is_kept & ~is_trained).nonzero()])[:, 0]
        events = events[order]
        status = status[order]
    if len(non_targets):
        events = events.then(non_targets)
        order = canonical_order(events, n_items)
        events = events[order]
        status = pad(status, (0, len(non_targets)), value=Status.FITTED)[order]
    return EventLog.of(events, status, shape, kinds)


def _cut_of(catalogue: Catalogue, training: TrainingData, test: Rows) -> Cut:
    """Infer how a separate table of `test` rows was cut. If it is empty, choose as split=auto would."""
    if not len(test):
        return automatic_cut(training.events)
    if catalogue.log.is_ordered and not has_usable_times(catalogue.log.events):
        # The orders of two files cannot be compared. The test rows are taken to continue each user's history.
        known_users = test.users[test.users != UNKNOWN]
        has_one_row_each = len(known_users.unique()) == len(known_users)
        return "last" if has_one_row_each else "user_temporal"
    return inferred_cut(training.events, test, len(catalogue.users))


def with_validation(fold: Fold, validation: Interactions) -> Fold:
    """Give a fold a separate table of validation rows. Its `training.cut` becomes the cut of that table."""
    catalogue = fold.catalogue
    unseen, _ = unseen_part(validation, catalogue)
    rows = _scorable_rows(fold, unseen)
    require(rows, "No validation row has both a user and an item that are in training.")
    targets = target_rows(validation, catalogue.log.kinds)
    cut = _cut_of(catalogue, fold.training, indexed_as(targets, catalogue.users, catalogue.items))
    return replace(fold, training=replace(fold.training, cut=cut), validation=rows)


def _scorable_rows(fold: Fold, validation: Interactions) -> Rows | None:
    """Return the rows whose user and item are both trained, with standardized ratings; or None if none is."""
    rows = indexed_as(validation, fold.catalogue.users, fold.catalogue.items)
    rows = rows[(rows.users != UNKNOWN) & (rows.users < fold.training.n_users) & (rows.items != UNKNOWN)]
    if not len(rows):
        return None
    ratings = None if rows.ratings is None else fold.catalogue.scale.standardize(rows.ratings)
    return replace(rows, ratings=ratings)


def _trained_first(trained: Tensor, count: int) -> tuple[Tensor, Tensor, int]:
    """Renumber `count` users or items, so that those that occur in `trained` come first.

    Returns:
        The (count,) old index of each new one, the (count,) new index of each old one, and how many occur.
    """
    is_untrained = torch.bincount(trained, minlength=count) == 0
    order = is_untrained.argsort(stable=True)
    return order, order.argsort(), count - int(is_untrained.sum())


def _scale_of(ratings: Tensor | None, declared: tuple[float, float] | None) -> Scale:
    if ratings is None:
        return Scale()
    lowest, highest = map(float, ratings.aminmax())
    precise = ratings.double()
    std = float(precise.std(correction=0)) if lowest < highest else 1.0
    median = float(kth_largest(ratings, len(ratings) // 2 + 1))  # Of two middle values, this is the lower.
    low, high = declared or (lowest, highest)
    return Scale(float(precise.mean()), std, low, high, median)


def _titles(data: Interactions, items: Ids) -> list[str] | None:
    """Return the title of each of the `items`, with "" where there is none."""
    if data.titles is None:
        return None
    indices = items.find(data.titles["item"]).tolist()
    titles = dict(zip(indices, data.titles["title"].fillna(""), strict=True))
    titles.pop(UNKNOWN, None)
    require(titles, "No item in the titles table (data.items_path) is in the ratings.")
    return [str(titles.get(item, "")) for item in range(len(items))]
