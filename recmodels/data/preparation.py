"""From a table and a split to what a model trains on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue, indexed_as, latest_only, seen_mask, unseen_part
from recmodels.data.features import commonest_tags
from recmodels.data.histories import Histories, places_in_time
from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.indexed import Cut, Rows, Scale, TrainingData
from recmodels.data.interactions import Interactions
from recmodels.data.side_data import with_side_data
from recmodels.data.splits import Split, cut_like, held_out_masks, horizons, latest_per_pair, validation_mask
from recmodels.errors import require
from recmodels.ops.sparse import SparseRows

ALL_ROWS = Split(kind="none", validation=0)


@dataclass(frozen=True)
class Fold:
    catalogue: Catalogue
    training: TrainingData
    test: Interactions | None
    notes: tuple[str, ...]
    overlap_rows: int  # left out of `test`, because their pairs are trained on
    is_whole: bool  # whether `training` has every row of the data
    totals: Tensor  # for each entry of `catalogue.seen`, the sum over its pair's rows
    titles: pd.DataFrame | None  # as they were given, with those of items that have no row
    validation: Rows | None = None  # scored after each epoch; like `training.rows`
    # Cuts the training rows again, as the test rows were cut. That fold's test rows are the validation rows.
    inner: Callable[[], Fold | None] = lambda: None

    def click_catalogue(self) -> Catalogue:
        """Repeats add up for a click model, where a rating model takes the latest."""
        histories = self.catalogue.histories
        return replace(
            self.catalogue, histories=replace(histories, matrix=histories.matrix.with_values(self.totals))
        )

    def summary(self, held_out: str = "test") -> str:
        return f"{len(self.training.rows):,} training rows" + (
            f", {len(self.test):,} {held_out} rows" if self.test else ""
        )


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
    seed = seed if split.seed is None else split.seed
    if known and test:
        test = unseen_part(test, known)[0]
    is_fresh = ~seen_mask(data, known) if known else torch.ones(len(data.rows), dtype=torch.bool)

    def inner(is_test: Tensor, cut: Cut) -> Fold | None:
        is_held = torch.zeros_like(is_test)
        is_held[~is_test] = validation_mask(data.rows[~is_test], len(data.items), cut, split.validation, seed)
        if not (is_held := is_held & is_fresh).any():
            return None
        fold = _prepare(data, ~(is_test | is_held), _part(data, is_held), cut, test or _part(data, is_test))
        return replace(fold, validation=_scorable(fold, fold.test), notes=()) if fold.test else None

    def outer(is_test: Tensor) -> Fold:
        is_test &= is_fresh
        cut = None if test or split.kind == "none" else "random" if split.kind == "kfold" else split.kind
        fold = _prepare(data, ~is_test, test or _part(data, is_test), cut, is_given=bool(test))
        is_tested = test or split.kind != "none"
        return replace(fold, inner=partial(inner, is_test, fold.training.cut)) if is_tested else fold

    # A generator's frame would keep each fold alive until the next is asked for.
    return map(outer, held_out_masks(data, ALL_ROWS if test else split, seed))


def _part(data: Interactions, chosen: Tensor) -> Interactions:
    return Interactions(data.users, data.items, data.rows[chosen])


def _prepare(
    data: Interactions,
    is_past: Tensor,
    tested: Interactions,
    cut: Cut | None,
    later: Interactions | None = None,
    is_given: bool = False,
) -> Fold:
    """`later` rows are not tested on, but must not leak through the side tables either."""
    past = data.rows if is_past.all() else data.rows[is_past]
    pairs, pair_of_row = latest_per_pair(past, len(data.items))
    user_order, new_user, n_users = _trained_first(pairs.users, len(data.users))
    item_order, new_item, n_items = _trained_first(pairs.items, len(data.items))
    users, items, scale = (
        data.users[user_order],
        data.items[item_order[:n_items]],
        _scale_of(pairs.ratings, data.scale),
    )

    def renumbered(rows: Rows) -> Rows:
        return replace(rows, users=new_user[rows.users], items=new_item[rows.items])

    rows = renumbered(pairs)
    by_key = rows.pair_keys(n_items).argsort(stable=True)
    rows, places, has_repeats = rows[by_key], places_in_time(pairs)[by_key], pairs is not past
    standardized = rows if rows.ratings is None else replace(rows, ratings=scale.standardize(rows.ratings))
    events = renumbered(past) if has_repeats else rows
    training = TrainingData(
        n_users, n_items, standardized, events, scale, places=None if has_repeats else places
    )

    totals = rows.ratings
    if has_repeats or totals is None or totals.min() < 0:
        amounts = torch.ones(len(past)) if past.ratings is None else past.ratings.clamp(min=0)
        totals = torch.zeros(len(pairs)).index_add_(0, pair_of_row, amounts)[by_key]
    del by_key, pair_of_row
    offsets = torch.searchsorted(rows.users, torch.arange(len(users) + 1)).int()
    seen = SparseRows(offsets, rows.items.int(), totals if rows.ratings is None else rows.ratings, n_items)
    rest = renumbered(latest_only(_part(data, ~is_past)).rows)
    rest = rest[rest.items < n_items]
    held_out = SparseRows.from_pairs(rest.users, rest.items, None, seen.shape)
    catalogue = Catalogue(
        users,
        items,
        scale,
        Histories(seen, places),
        held_out,
        pairs.ratings is not None,
        _titles(data, items),
    )

    test, overlap_rows = unseen_part(tested, catalogue, may_be_empty=not is_given)
    ahead = indexed_as(tested, users, items)
    hidden = [indexed_as(part, users, items) for part in (test, later) if part]
    future = horizons(rows, ahead, len(users))
    if future is not None and later and (beyond := horizons(rows, hidden[-1], len(users))) is not None:
        future = future.minimum(beyond)
    training, notes = with_side_data(training, data, users, items, hidden, future)
    training = replace(training, cut=cut or cut_like(rows, ahead, len(users)))
    sides = {"user": training.user_features, "item": training.item_features}
    catalogue = replace(
        catalogue,
        user_attributes=data.user_attributes,
        item_attributes=data.item_attributes,
        item_tags=commonest_tags(training.tags, items),
        features={side: list(features.labels) for side, features in sides.items() if features},
    )
    if overlap_rows:
        left = f"{len(test):,} are left to test on" if test else "none is left to test on"
        notes += (f"Test rows whose user and item are also in training: {overlap_rows:,}; {left}",)
    return Fold(
        catalogue, training, test or None, notes, overlap_rows, past is data.rows, totals, data.titles
    )


def with_validation(fold: Fold, validation: Interactions) -> Fold:
    """What the model holds out of the training rows is then cut as `validation` was."""
    catalogue, training = fold.catalogue, fold.training
    rows = _scorable(fold, unseen_part(validation, catalogue)[0])
    require(rows, "No validation row has both a user and an item that are in training.")
    cut = cut_like(
        training.rows, indexed_as(validation, catalogue.users, catalogue.items), len(catalogue.users)
    )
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
