"""From a table and a split to what a model trains on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.indexed import Rows, Scale, TrainingData
from recmodels.data.interactions import Interactions
from recmodels.data.side_data import with_side_data
from recmodels.data.splits import Split, held_out_masks, latest_per_pair, validation_mask
from recmodels.errors import require
from recmodels.ops.sparse import SparseRows

ALL_ROWS = Split(kind="none", validation=0)


@dataclass(frozen=True)
class Catalogue:
    """Who and what a trained model knows.

    Users with no training row come last in `users`: they have no factors, but what they saw is remembered.
    """

    users: Ids
    items: Ids
    scale: Scale
    seen: SparseRows  # the training and validation rows, valued as in `TrainingData.matrix`
    held_out: SparseRows  # the table's other rows: never recommended, but ranked when evaluating
    titles: list[str] | None = None


@dataclass(frozen=True)
class Fold:
    catalogue: Catalogue
    training: TrainingData
    validation: Rows | None
    test: Interactions | None
    notes: tuple[str, ...]

    def summary(self) -> str:
        sizes = {
            "training": self.training.rows,
            "validation": self.validation,
            "test": self.test and self.test.rows,
        }
        return ", ".join(f"{len(rows):,} {part} rows" for part, rows in sizes.items() if rows)


def folds(
    data: Interactions, split: Split = ALL_ROWS, seed: int = 0, test: Interactions | None = None
) -> Iterator[Fold]:
    """Prepare each fold of `split`; all but kfold have one. A separate `test` table replaces the split's."""
    require(len(data.rows), "The data has no rows.")
    latest, pair_of_row = latest_per_pair(data.rows, len(data.items))
    pairs = data.rows if len(latest) == len(data.rows) else data.rows[latest]
    for is_test in held_out_masks(pairs, ALL_ROWS if test else split, seed):
        is_validation = torch.zeros_like(is_test)
        if split.validation and split.kind != "none" and pairs.ratings is not None:
            is_validation[~is_test] = validation_mask(pairs[~is_test], split.validation, seed)
        own_test = Interactions(data.users, data.items, pairs[is_test]) if is_test.any() else None
        yield _prepare(data, pairs, pair_of_row, is_test, is_validation, test or own_test)


def _prepare(
    data: Interactions,
    pairs: Rows,
    pair_of_row: Tensor,
    is_test: Tensor,
    is_validation: Tensor,
    test: Interactions | None,
) -> Fold:
    is_training = ~(is_test | is_validation)
    user_order, new_user, n_users = _trained_first(pairs.users[is_training], len(data.users))
    item_order, new_item, n_items = _trained_first(pairs.items[is_training], len(data.items))
    users, items = data.users[user_order], data.items[item_order[:n_items]]
    scale = _scale_of(pairs.ratings, is_training, data.scale)

    def renumbered(rows: Rows) -> Rows:
        return replace(rows, users=new_user[rows.users], items=new_item[rows.items])

    def standardized(rows: Rows) -> Rows:
        return rows if rows.ratings is None else replace(rows, ratings=scale.standardize(rows.ratings))

    def matrix(rows: Rows) -> SparseRows:
        rows = standardized(renumbered(replace(rows, times=None)))
        rows = rows[rows.items < n_items]
        return SparseRows.from_pairs(rows.users, rows.items, rows.ratings, (len(users), n_items))

    seen, held_out = matrix(pairs[~is_test]), matrix(pairs[is_test])
    rows = renumbered(pairs[is_training])
    rows = rows[rows.pair_keys(n_items).argsort(stable=True)]
    events = rows if pairs is data.rows else renumbered(data.rows[is_training[pair_of_row]])
    training = TrainingData(n_users, n_items, standardized(rows), events, scale)
    validation = standardized(renumbered(pairs[is_validation])) if is_validation.any() else None

    hidden = [part for part in (validation, test and indexed_as(test, users, items)) if part]
    training, notes = with_side_data(training, data, users, items, hidden)
    catalogue = Catalogue(users, items, scale, seen, held_out, _titles(data, items))
    return Fold(catalogue, training, validation, test, notes)


def indexed_as(data: Interactions, users: Ids, items: Ids) -> Rows:
    """The rows of `data` in the numbering of other vocabularies, with `UNKNOWN` for ids that they lack."""
    rows = data.rows
    return replace(
        rows, users=users.find(data.users.texts)[rows.users], items=items.find(data.items.texts)[rows.items]
    )


def latest_only(data: Interactions) -> Interactions:
    """Without the earlier rows of any repeated pair."""
    return replace(data, rows=data.rows[latest_per_pair(data.rows, len(data.items))[0]])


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
