"""New rows, users and items into a trained model, which itself stays as it is."""

import copy
from dataclasses import replace
from typing import Any

from torch.nn.functional import pad

from recmodels.data.catalogue import Catalogue, indexed_as
from recmodels.data.events import latest_per_pair
from recmodels.data.histories import Histories
from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.errors import UserError, require
from recmodels.models.base import Model
from recmodels.models.capabilities import TAKE_UPDATES, TakesUpdates, item_vectors
from recmodels.models.change import Change
from recmodels.ops import random
from recmodels.serving.attribute_updates import updated_titles, widened
from recmodels.serving.histories import require_on_scale
from recmodels.serving.scorer import Scorer


def updated(scorer: Scorer, old: Catalogue, data: Interactions) -> tuple[Scorer, Catalogue]:
    """`data` may have no rows, and only attributes."""
    model, device = scorer.model, scorer.device
    parts = {role: part for role, part in scorer.parts().items() if isinstance(part, TakesUpdates)}
    for role in sorted(scorer.parts().keys() - parts.keys(), reverse=True):
        raise UserError(
            f"This {role if role == 'model' else f'{role} model'} cannot take in new rows; "
            f"{TAKE_UPDATES} can. Train it again on all the rows, starting from this one with init=."
        )
    _require_ratings(model, data.rows, old)
    user_counts = old.seen.degrees()[: model.sizes.users].cpu()
    item_counts = old.item_counts.cpu()
    # Attributes place a user only by their taste in ratings, and an item only among other items' vectors.
    places_items = item_vectors(model) is not None
    places_users = places_items and model.scores_ratings
    modelled = Ids(old.users.texts[: model.sizes.users])
    modelled, user_table, user_features = widened(
        modelled, data.users, user_counts, old.user_attributes, data.user_attributes, "user", places_users
    )
    items, item_table, item_features = widened(
        old.items, data.items, item_counts, old.item_attributes, data.item_attributes, "item", places_items
    )
    users = Ids(modelled.texts.append(old.users.texts).unique())  # those with no factors stay last

    new_indices, old_indices = users.find(old.users).sort()
    before = old.log.of_users(old_indices, new_indices, (len(users), len(items)))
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
    sizes = model.sizes.grown(len(modelled), len(items))
    if not len(added) and sizes == model.sizes and user_features is None and item_features is None:
        return copy.deepcopy(scorer), catalogue

    histories = catalogue.histories[: sizes.users]
    earlier = before.learned().histories()[: sizes.users].to(device)
    change = Change(
        sizes=sizes,
        histories=histories,
        earlier=earlier,
        rows=_changed_rows(added.to(device), histories, earlier),
        user_counts=pad(user_counts, (0, sizes.users - len(user_counts))).to(device),
        item_counts=pad(item_counts, (0, sizes.items - len(item_counts))).to(device),
        user_attributes=user_features and user_features.to(device),
        item_attributes=item_features and item_features.to(device),
    )
    with random.seeded("update", device=device):
        newer: dict[str, Any] = {
            role: part.updated(_as_taken_by(part, change, scorer)) for role, part in parts.items()
        }
    return Scorer(scorer.scale, **newer).eval(), catalogue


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
    return replace(rows, ratings=now)[now != then]


def _as_taken_by(part: Model, change: Change, scorer: Scorer) -> Change:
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
