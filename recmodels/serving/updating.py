"""New rows, users and items into a trained model, which itself stays as it is."""

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.catalogue import Catalogue, indexed_as
from recmodels.data.content import item_content
from recmodels.data.events import latest_per_pair
from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.kinds import renumber_kinds, with_browsed_rows
from recmodels.errors import UserError, require
from recmodels.models.base import Model
from recmodels.models.capabilities import MODELS_WITH_UPDATES, TakesUpdates, item_vectors
from recmodels.models.change import Change
from recmodels.ops import random
from recmodels.serving.attribute_updates import (
    extend_ids_and_attributes,
    texts_differ,
    updated_titles,
    with_items_that_have_text,
)
from recmodels.serving.histories import require_on_scale
from recmodels.serving.scorer import Scorer


def updated(scorer: Scorer, old: Catalogue, data: Interactions) -> tuple[Scorer, Catalogue]:
    """`data` may have no rows, and only attributes."""
    model, device = scorer.model, scorer.device
    parts = {role: part for role, part in scorer.parts().items() if isinstance(part, TakesUpdates)}
    for role in sorted(scorer.parts().keys() - parts.keys(), reverse=True):
        raise UserError(
            f"This {role if role == 'model' else f'{role} model'} cannot take in new rows; "
            f"{MODELS_WITH_UPDATES} can. Train it again on all the rows, starting from this one with init=."
        )
    data = _taken_rows(model, old, data)
    _require_ratings(model, data.kinds.targets_of(data.rows), old)
    user_counts, item_counts = (counts.cpu() for counts in _counts(model, old))
    # Attributes place a user only by their taste in ratings, and an item only among other items' vectors.
    places_users = model.scores_ratings and item_vectors(model) is not None
    places_items = places_users or "text" in model.settings.side_tables or item_vectors(model) is not None
    modelled = Ids(old.users.texts[: model.sizes.users])
    modelled, user_table, user_features = extend_ids_and_attributes(
        modelled, data.users, user_counts, old.user_attributes, data.user_attributes, "user", places_users
    )
    items, item_table, item_features = extend_ids_and_attributes(
        old.items, data.items, item_counts, old.item_attributes, data.item_attributes, "item", places_items
    )
    content = {
        name for part in parts.values() if "text" in part.settings.side_tables for name in part.sizes.content
    }
    if "text" in content:
        items = with_items_that_have_text(items, data, item_table)
        item_features = item_features and item_features.with_blank_rows(len(items))
    users = Ids(modelled.texts.append(old.users.texts).unique())  # those with no factors stay last

    new_indices, old_indices = users.find(old.users).sort()
    before = old.log.of_users(old_indices, new_indices, (len(users), len(items)))
    before = replace(before, kinds=data.kinds)
    log, added = before.union(indexed_as(data, users, items))
    catalogue = replace(
        old,
        users=users,
        items=items,
        log=log,
        titles=updated_titles(old, data, items),
        user_attributes=user_table,
        item_attributes=item_table,
    )
    sizes = model.sizes.grown(len(modelled), len(items)).with_kinds(data.kinds)
    has_new_text = "text" in content and texts_differ(old, catalogue)
    is_described = item_features is not None or has_new_text
    if not len(added) and sizes == model.sizes and user_features is None and not is_described:
        return copy.deepcopy(scorer), catalogue

    keeps_events = sizes.repeats or bool(sizes.kinds) or any(_holds_events(part) for part in parts.values())
    histories, earlier = (
        own.learned().histories(keeps_events)[: sizes.users].to(device) for own in (log, before)
    )
    change = Change(
        sizes=sizes,
        histories=histories,
        earlier=earlier,
        rows=_changed_rows(data.kinds.targets_of(added).to(device), histories, earlier),
        users=added.users.long().unique().to(device),
        user_counts=pad(user_counts, (0, sizes.users - len(user_counts))).to(device),
        item_counts=pad(item_counts, (0, sizes.items - len(item_counts))).to(device),
        user_attributes=user_features and user_features.to(device),
        item_attributes=item_features and item_features.to(device),
    )
    if content and (is_described or sizes.items > model.sizes.items):
        change = replace(change, content=item_content(catalogue, sizes.as_trained().items).to(device))
    with random.seeded("update", device=device):
        newer: dict[str, Any] = {
            role: part.updated(_as_taken_by(part, change, scorer)) for role, part in parts.items()
        }
    return Scorer(scorer.scale, **newer).eval(), catalogue


def _holds_events(model: Model) -> bool:
    return any(isinstance(part, HistoryBuffer) and part.holds_events for part in model.children())


def _counts(model: Model, catalogue: Catalogue) -> tuple[Tensor, Tensor]:
    """Of each modelled user and each item, the rows that the model has learned from."""
    of_users, of_items = catalogue.seen.degrees(), catalogue.item_counts
    if model.takes_every_kind and catalogue.log.kinds.others:
        of_users, of_items = catalogue.event_counts
    return of_users[: model.sizes.users], of_items


def _taken_rows(model: Model, catalogue: Catalogue, data: Interactions) -> Interactions:
    """In the model's kinds. Unless it takes every kind, only a target event brings a new user or item."""
    known = catalogue.log.kinds
    data = renumber_kinds(known, with_browsed_rows(renumber_kinds(known, data)) if known else data)
    if model.takes_every_kind or not (data.kinds.others or not known):
        return data
    rows, targets = data.rows, data.kinds.targets_of(data.rows)
    modelled = catalogue.users.find(data.users)
    has_user = ((modelled != UNKNOWN) & (modelled < model.sizes.users)).index_fill_(0, targets.users, True)
    has_item = (catalogue.items.find(data.items) != UNKNOWN).index_fill_(0, targets.items, True)
    rows = rows[has_user[rows.users] & has_item[rows.items]]
    rows = replace(rows, users=has_user.cumsum(0)[rows.users] - 1, items=has_item.cumsum(0)[rows.items] - 1)
    return replace(data, users=data.users[has_user], items=data.items[has_item], rows=rows)


def _require_ratings(model: Model, rows: Rows, catalogue: Catalogue) -> None:
    if model.scores_ratings and len(rows):
        require(
            rows.ratings is not None,
            "This model needs a rating column in new rows. recommend --history takes bare clicks.",
        )
        require_on_scale(rows, catalogue.scale)


def _changed_rows(added: Rows, histories: Histories, earlier: Histories) -> Rows:
    """A row for each pair whose value the `added` events change. A rating that is overtaken changes none."""
    rows = latest_per_pair(added)
    rows = replace(rows, users=rows.users.long(), items=rows.items.long(), steps=None)
    now = histories.values_at(rows.users, rows.items)
    then = earlier.values_at(rows.users, rows.items)
    return replace(rows, ratings=now, kinds=None)[now != then]


def _as_taken_by(part: Model, change: Change, scorer: Scorer) -> Change:
    sizes = change.sizes
    change = replace(change, sizes=part.sizes.grown(sizes.users, sizes.items).with_kinds(sizes.kinds))
    if not part.scores_ratings:
        return replace(
            change, histories=scorer.clicks(change.histories), earlier=scorer.clicks(change.earlier)
        )
    histories, earlier = (
        own.mapped(lambda entries: scorer.scale.standardize(entries.values))
        for own in (change.histories, change.earlier)
    )
    assert change.rows.ratings is not None
    rows = replace(change.rows, ratings=scorer.scale.standardize(change.rows.ratings))
    return replace(change, histories=histories, earlier=earlier, rows=rows)
