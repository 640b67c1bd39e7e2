"""From a table and a split to what a model trains on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from recmodels.data.histories import Histories, places_in_time
from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.indexed import Rows, Scale, TrainingData
from recmodels.data.interactions import Interactions
from recmodels.data.side_data import with_side_data
from recmodels.data.splits import Split, cut_like, held_out_masks, horizons, latest_per_pair, validation_mask
from recmodels.errors import require
from recmodels.ops.sparse import SparseRows

ALL_ROWS = Split(kind="none", validation=0)


@dataclass(frozen=True)
class Catalogue:
    """Who and what a trained model knows.

    Users with no training row come last in `users`: they have no factors, but what they saw is remembered.
    Users and items that are known by their attributes alone have factors, and no entry in `histories`.
    """

    users: Ids
    items: Ids
    scale: Scale
    histories: Histories  # the training and validation rows
    held_out: SparseRows  # the table's other rows: never recommended, but ranked when evaluating
    has_values: bool  # whether the rows had ratings or counts
    titles: list[str] | None = None
    user_attributes: pd.DataFrame | None = None  # as in `Interactions`
    item_attributes: pd.DataFrame | None = None
    features: dict[str, list[str]] = field(default_factory=dict)  # the labels of `Features`, by side

    @cached_property
    def item_counts(self) -> Tensor:
        return torch.bincount(self.seen.columns, minlength=len(self.items))

    @cached_property
    def new_items(self) -> Tensor:
        """Those with no row."""
        return (self.item_counts == 0).nonzero()[:, 0]

    @property
    def seen(self) -> SparseRows:
        return self.histories.matrix

    def to(self, device: torch.device) -> "Catalogue":
        return replace(self, histories=self.histories.to(device), held_out=self.held_out.to(device))


@dataclass(frozen=True)
class Fold:
    catalogue: Catalogue
    training: TrainingData
    validation: Rows | None
    test: Interactions | None
    notes: tuple[str, ...]
    overlap_rows: int  # left out of `test`, because their pairs are trained on
    is_whole: bool  # whether `training` has every row of the data
    totals: Tensor  # for each entry of `catalogue.seen`, the sum over its pair's rows
    titles: pd.DataFrame | None  # as they were given, with those of items that have no row

    def click_catalogue(self) -> Catalogue:
        """Repeats add up for a click model, where a rating model takes the latest."""
        histories = self.catalogue.histories
        return replace(
            self.catalogue, histories=replace(histories, matrix=histories.matrix.with_values(self.totals))
        )

    def summary(self) -> str:
        sizes = {
            "training": self.training.rows,
            "validation": self.validation,
            "test": self.test and self.test.rows,
        }
        return ", ".join(f"{len(rows):,} {part} rows" for part, rows in sizes.items() if rows)


def folds(
    data: Interactions,
    split: Split = ALL_ROWS,
    seed: int = 0,
    test: Interactions | None = None,
    known: Catalogue | None = None,
) -> Iterator[Fold]:
    """Prepare each fold of `split`; all but kfold have one. A separate `test` table replaces the split's.

    Rows that are `known`, to a model that training starts from, are never tested or validated on.
    """
    require(len(data.rows), "The data has no rows.")
    require(
        data.rows.times is not None or split.kind not in ("temporal", "last"),
        f"split={split.kind} needs a time column. {data.hint('time') or 'Use split=random.'}",
    )
    if known and test:
        test = unseen_part(test, known)[0]
    is_fresh = ~seen_mask(data, known) if known else torch.ones(len(data.rows), dtype=torch.bool)
    for is_test in held_out_masks(data.rows, len(data.items), ALL_ROWS if test else split, seed):
        yield _prepare(data, is_test & is_fresh, test, split, seed, known)


def _prepare(
    data: Interactions,
    is_test: Tensor,
    given_test: Interactions | None,
    split: Split,
    seed: int,
    known: Catalogue | None,
) -> Fold:
    past = data.rows[~is_test] if is_test.any() else data.rows
    pairs, pair_of_row = latest_per_pair(past, len(data.items))
    is_validation = validation_mask(
        pairs, 0 if pairs.ratings is None or split.kind == "none" else split.validation, seed
    )
    if known:
        is_validation &= ~seen_mask(replace(data, rows=pairs), known)
    is_training = ~is_validation
    user_order, new_user, n_users = _trained_first(pairs.users[is_training], len(data.users))
    item_order, new_item, n_items = _trained_first(pairs.items[is_training], len(data.items))
    users, items = data.users[user_order], data.items[item_order[:n_items]]
    scale = _scale_of(pairs.ratings, is_training, data.scale)

    def renumbered(rows: Rows) -> Rows:
        return replace(rows, users=new_user[rows.users], items=new_item[rows.items])

    def standardized(rows: Rows) -> Rows:
        return rows if rows.ratings is None else replace(rows, ratings=scale.standardize(rows.ratings))

    def histories(rows: Rows, values: Tensor) -> Histories:
        rows, places = renumbered(Rows(rows.users, rows.items, values)), places_in_time(rows)
        known = rows.items < n_items
        return Histories.of(rows[known], places[known], (len(users), n_items))

    rows = renumbered(pairs[is_training])
    rows = rows[rows.pair_keys(n_items).argsort(stable=True)]
    events = rows if pairs is past and past.times is None else renumbered(past[is_training[pair_of_row]])
    training = TrainingData(n_users, n_items, standardized(rows), events, scale)
    validation = standardized(renumbered(pairs[is_validation])) if is_validation.any() else None

    own_test = Interactions(data.users, data.items, data.rows[is_test])
    amounts = torch.ones(len(past)) if past.ratings is None else past.ratings.clamp(min=0)
    totals = torch.zeros(len(pairs)).index_add_(0, pair_of_row, amounts)
    seen, later = (
        histories(pairs, totals if pairs.ratings is None else pairs.ratings),
        latest_only(own_test).rows,
    )
    held_out = histories(later, torch.ones(len(later))).matrix
    catalogue = Catalogue(
        users, items, scale, seen, held_out, pairs.ratings is not None, _titles(data, items)
    )
    totals = (seen if pairs is past or pairs.ratings is None else histories(pairs, totals)).matrix.values
    test, overlap_rows = unseen_part(given_test or own_test, catalogue, may_be_empty=not given_test)

    tested = indexed_as(given_test or own_test, users, items)
    future = horizons(rows, tested, len(users))
    training = replace(training, cut=cut_like(rows, tested, len(users), None if given_test else split))
    hidden = [part for part in (validation, indexed_as(test, users, items)) if part]
    training, notes = with_side_data(training, data, users, items, hidden, future)
    sides = {"user": training.user_features, "item": training.item_features}
    labels = {side: list(features.labels) for side, features in sides.items() if features}
    catalogue = replace(
        catalogue, user_attributes=data.user_attributes, item_attributes=data.item_attributes, features=labels
    )
    if overlap_rows:
        left = f"{len(test.rows):,} are left to test on" if len(test.rows) else "none is left to test on"
        notes += (f"Test rows whose user and item are also in training: {overlap_rows:,}; {left}",)
    is_whole = past is data.rows and not validation
    return Fold(
        catalogue,
        training,
        validation,
        test if len(test.rows) else None,
        notes,
        overlap_rows,
        is_whole,
        totals,
        data.titles,
    )


def with_validation(fold: Fold, validation: Interactions) -> Fold:
    """Validate on those of the given ratings whose user and item are trained, and whose pair is not."""
    catalogue, training = fold.catalogue, fold.training
    require(
        validation.rows.ratings is not None and training.rows.ratings is not None,
        "Validation measures the error of ratings, so both tables need a rating column.",
    )
    rows = indexed_as(unseen_part(validation, catalogue)[0], catalogue.users, catalogue.items)
    rows = rows[(rows.users != UNKNOWN) & (rows.users < training.n_users) & (rows.items != UNKNOWN)]
    require(len(rows), "No validation row has both a user and an item that are in training.")
    assert rows.ratings is not None
    training = replace(training, cut=cut_like(training.rows, rows, training.n_users))
    return replace(
        fold, training=training, validation=replace(rows, ratings=catalogue.scale.standardize(rows.ratings))
    )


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


def _trained_first(trained: Tensor, count: int) -> tuple[Tensor, Tensor, int]:
    """The old index at each new place, the new place of each old index, and how many are trained."""
    is_untrained = torch.bincount(trained, minlength=count) == 0
    order = is_untrained.argsort(stable=True)
    return order, order.argsort(), count - int(is_untrained.sum())


def _scale_of(ratings: Tensor | None, is_training: Tensor, declared: tuple[float, float] | None) -> Scale:
    if ratings is None:
        return Scale()
    trained = ratings[is_training].double()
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
