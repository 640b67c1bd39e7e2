"""Makes a copy of a trained model that has taken in new interactions, users and items.

A scorer holds the main model and its auxiliary ones, which are its parts. A catalogue holds the ids, the
attributes, and the event log, whose `learned` events are those not held out.

Events may be of several kinds, such as view and buy. The `targets` are the kinds to predict, and the `others`
are only learned from.
"""

import copy
from collections.abc import Iterable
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
    """Return the scorer and the catalogue after taking in `data`, which may have attributes and no rows.

    `scorer` and its catalogue `old` do not change.
    """
    model = scorer.model
    device = scorer.device
    parts = _updatable_parts(scorer)
    data = _usable_rows(model, old, data)
    _require_ratings(model, data.kinds.targets_of(data.rows), old)
    user_counts, item_counts = _learned_row_counts(model, old)

    # Add the new ids and attributes. To score an item with no rows, a model needs item vectors or must read
    # text, as one of the `side_tables` that it uses besides the rows. To score a user with no rows, it needs
    # item vectors and must predict ratings. The features are the attributes encoded as a sparse matrix, or
    # None if `data` adds nothing to them.
    can_cold_start_users = model.scores_ratings and item_vectors(model) is not None
    can_cold_start_items = (
        can_cold_start_users or "text" in model.settings.side_tables or item_vectors(model) is not None
    )
    modelled_users, user_attributes, user_features = extend_ids_and_attributes(
        Ids(old.users.strings[: model.sizes.users]),
        data.users,
        user_counts,
        old.user_attributes,
        data.user_attributes,
        side="user",
        can_cold_start=can_cold_start_users,
    )
    items, item_attributes, item_features = extend_ids_and_attributes(
        old.items,
        data.items,
        item_counts,
        old.item_attributes,
        data.item_attributes,
        side="item",
        can_cold_start=can_cold_start_items,
    )
    content_types = _content_types(parts.values())
    if "text" in content_types:
        items = with_items_that_have_text(items, data, item_attributes)
        if item_features is not None:
            item_features = item_features.with_empty_rows(len(items))
    users = Ids(modelled_users.strings.append(old.users.strings).unique())  # Users with no factors stay last.

    # Join the new rows to the event log, whose users must first be numbered anew.
    new_indices, old_indices = users.find(old.users).sort()
    old_log = old.log.of_users(old_indices, new_indices, (len(users), len(items)))
    old_log = replace(old_log, kinds=data.kinds)
    log, added = old_log.union(indexed_as(data, users, items))
    catalogue = replace(
        old,
        users=users,
        items=items,
        log=log,
        titles=updated_titles(old, data, items),
        user_attributes=user_attributes,
        item_attributes=item_attributes,
    )
    sizes = model.sizes.grown(len(modelled_users), len(items)).with_kinds(data.kinds)
    has_new_text = "text" in content_types and texts_differ(old, catalogue)
    has_new_content = item_features is not None or has_new_text
    if not len(added) and sizes == model.sizes and user_features is None and not has_new_content:
        return copy.deepcopy(scorer), catalogue

    # Describe what has changed, and let each model take it in.
    # Histories merge each pair's events. The single events are kept too if they have kinds, if a model stores
    # them, or if items that a user already has are predicted again (`repeats`).
    keeps_events = sizes.repeats or bool(sizes.kinds) or any(_holds_events(part) for part in parts.values())
    histories = log.learned().histories(keeps_events)[: sizes.users].to(device)
    old_histories = old_log.learned().histories(keeps_events)[: sizes.users].to(device)
    change = Change(
        sizes=sizes,
        histories=histories,
        earlier=old_histories,
        rows=_changed_rows(data.kinds.targets_of(added).to(device), histories, old_histories),
        users=added.users.long().unique().to(device),
        user_counts=pad(user_counts, (0, sizes.users - len(user_counts))).to(device),
        item_counts=pad(item_counts, (0, sizes.items - len(item_counts))).to(device),
        user_attributes=None if user_features is None else user_features.to(device),
        item_attributes=None if item_features is None else item_features.to(device),
    )
    if content_types and (has_new_content or sizes.items > model.sizes.items):
        n_items_at_training = sizes.as_trained().items
        change = replace(change, content=item_content(catalogue, n_items_at_training).to(device))
    with random.seeded("update", device=device):
        new_parts = {role: part.updated(_change_for(part, change, scorer)) for role, part in parts.items()}
    return Scorer(scorer.scale, **new_parts).eval(), catalogue


def _updatable_parts(scorer: Scorer) -> dict[str, Any]:
    """Return the scorer's models by role, or raise an error if one of them cannot be updated."""
    parts = scorer.parts()
    refusing_roles = [role for role, part in parts.items() if not isinstance(part, TakesUpdates)]
    if refusing_roles:
        subject = "model" if "model" in refusing_roles else f"{refusing_roles[0]} model"
        raise UserError(
            f"This {subject} cannot take in new rows; {MODELS_WITH_UPDATES} can. "
            "Train it again on all the rows, starting from this one with init=."
        )
    return parts


def _content_types(models: Iterable[Model]) -> set[str]:
    """Return the types of item content, such as `text`, that any of the models uses."""
    # A model that lists "text" among its inputs reads every type of content, and no other model reads any.
    return {name for model in models if "text" in model.settings.side_tables for name in model.sizes.content}


def _holds_events(model: Model) -> bool:
    return any(isinstance(child, HistoryBuffer) and child.holds_events for child in model.children())


def _learned_row_counts(model: Model, catalogue: Catalogue) -> tuple[Tensor, Tensor]:
    """Return how many rows the model has learned from for each of its users and items, on the CPU."""
    user_counts = catalogue.seen.degrees()  # The number of distinct items in each user's history.
    item_counts = catalogue.item_counts
    if model.takes_every_kind and catalogue.log.kinds.others:
        user_counts, item_counts = catalogue.event_counts
    return user_counts[: model.sizes.users].cpu(), item_counts.cpu()


def _usable_rows(model: Model, catalogue: Catalogue, data: Interactions) -> Interactions:
    """Number the kinds of event as the model does, and drop the rows that it could not use.

    Unless the model learns from every kind of event, only a target event can bring a new user or item. The
    other events are kept only if their user and item are known, or have such an event.
    """
    trained_kinds = catalogue.log.kinds
    if trained_kinds:  # Any separate table of browsing events joins the rows, as kinds that are not targets.
        data = with_browsed_rows(renumber_kinds(trained_kinds, data))
    data = renumber_kinds(trained_kinds, data)
    has_only_targets = bool(trained_kinds) and not data.kinds.others
    if model.takes_every_kind or has_only_targets:
        return data

    targets = data.kinds.targets_of(data.rows)
    user_indices = catalogue.users.find(data.users)
    keeps_user = (user_indices != UNKNOWN) & (user_indices < model.sizes.users)
    keeps_user.index_fill_(0, targets.users, True)
    keeps_item = catalogue.items.find(data.items) != UNKNOWN
    keeps_item.index_fill_(0, targets.items, True)
    rows = data.rows[keeps_user[data.rows.users] & keeps_item[data.rows.items]]
    rows = replace(rows, users=keeps_user.cumsum(0)[rows.users] - 1)
    rows = replace(rows, items=keeps_item.cumsum(0)[rows.items] - 1)
    return replace(data, users=data.users[keeps_user], items=data.items[keeps_item], rows=rows)


def _require_ratings(model: Model, rows: Rows, catalogue: Catalogue) -> None:
    if model.scores_ratings and len(rows):
        require(
            rows.ratings is not None,
            "This model needs a rating column in new rows. recommend --history takes bare clicks.",
        )
        require_on_scale(rows, catalogue.scale)


def _changed_rows(added: Rows, histories: Histories, old_histories: Histories) -> Rows:
    """Return a row, with the new value, for each pair whose value the `added` events change.

    A rating changes nothing if the pair already has a later one.
    """
    rows = latest_per_pair(added)
    # `steps` are positions in the file, which only break ties in time.
    rows = replace(rows, users=rows.users.long(), items=rows.items.long(), steps=None)
    new_values = histories.values_at(rows.users, rows.items)
    old_values = old_histories.values_at(rows.users, rows.items)
    return replace(rows, ratings=new_values, kinds=None)[new_values != old_values]


def _change_for(part: Model, change: Change, scorer: Scorer) -> Change:
    """Adapt `change` to one model.

    A rating model gets standardized ratings. Any other gets clicks, which omit entries of value 0 or less.
    """
    sizes = part.sizes.grown(change.sizes.users, change.sizes.items).with_kinds(change.sizes.kinds)
    if not part.scores_ratings:
        histories = scorer.clicks(change.histories)
        earlier = scorer.clicks(change.earlier)
        return replace(change, sizes=sizes, histories=histories, earlier=earlier)

    def standardized(entries: Histories) -> Tensor:
        return scorer.scale.standardize(entries.values)

    histories = change.histories.mapped(standardized)
    earlier = change.earlier.mapped(standardized)
    assert change.rows.ratings is not None
    rows = replace(change.rows, ratings=scorer.scale.standardize(change.rows.ratings))
    return replace(change, sizes=sizes, histories=histories, earlier=earlier, rows=rows)
