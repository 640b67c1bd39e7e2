"""New rows, users and items into a trained model, which itself stays as it is."""

from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue, indexed_as
from recmodels.data.histories import Histories
from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.splits import latest_per_pair
from recmodels.errors import UserError, require
from recmodels.models.base import Model
from recmodels.models.change import Change
from recmodels.ops.sparse import SparseRows
from recmodels.serving.attribute_updates import updated_titles, widened
from recmodels.serving.histories import extended
from recmodels.serving.scorer import Scorer


def updated(scorer: Scorer, catalogue: Catalogue, data: Interactions) -> tuple[Scorer, Catalogue]:
    """`data` may have no rows, and only attributes."""
    if not scorer.model.takes_updates:
        raise UserError(
            "This model cannot take in new rows; svdpp, hybrid, ease and ials can. "
            "Train it again on all the rows, starting from this one with init=."
        )
    device, old, sizes = scorer.device, catalogue.to(torch.device("cpu")), scorer.model.sizes
    require(
        not len(data.rows) or data.rows.ratings is not None or not scorer.model.scores_ratings,
        "This model needs a rating column in new rows. recommend --history takes bare clicks.",
    )
    _require_on_scale(data.rows, old, scorer.model.scores_ratings)
    user_counts, item_counts = old.seen.degrees()[: sizes.users], old.item_counts
    # Attributes place a user only by their taste in ratings, and an item only among other items' vectors.
    places_users = scorer.model.scores_ratings
    places_items = scorer.model.item_vectors() is not None
    modelled = Ids(old.users.texts[: sizes.users])
    modelled, user_table, user_features = widened(
        modelled, data.users, user_counts, old.user_attributes, data.user_attributes, "user", places_users
    )
    items, item_table, item_features = widened(
        old.items, data.items, item_counts, old.item_attributes, data.item_attributes, "item", places_items
    )
    users = Ids(modelled.texts.append(old.users.texts).unique())  # those with no factors stay last
    rows, shape = indexed_as(data, users, items), (len(users), len(items))

    places = users.find(old.users.texts)
    histories = extended(
        _with_columns(old.histories, len(items)),
        places,
        rows,
        len(users),
        not scorer.model.scores_ratings,
        old.has_values,
    )
    hidden = old.held_out
    held_out = SparseRows.from_pairs(places[hidden.entry_rows()], hidden.columns, hidden.values, shape)
    change = Change(
        replace(sizes, users=len(modelled), items=len(items)),
        histories[: len(modelled)].to(device),
        latest_per_pair(rows, len(items))[0].to(device),
        old.histories.next_place(),
        _padded(user_counts, len(modelled)).to(device),
        _padded(item_counts, len(items)).to(device),
        user_features and user_features.to(device),
        item_features and item_features.to(device),
    )
    parts = {role: part.updated(_as_taken_by(part, change, scorer)) for role, part in scorer.parts().items()}
    return Scorer(scorer.scale, **parts).eval(), replace(
        old,
        users=users,
        items=items,
        histories=histories,
        held_out=held_out,
        titles=updated_titles(old, data, items),
        user_attributes=user_table,
        item_attributes=item_table,
    )


def _require_on_scale(rows: Rows, catalogue: Catalogue, is_rated: bool) -> None:
    scale = catalogue.scale
    if is_rated and rows.ratings is not None and len(rows):
        low, high, span = *map(float, rows.ratings.aminmax()), (scale.high - scale.low) / 2
        require(
            scale.low - span <= low and high <= scale.high + span,
            f"The new ratings run from {low:g} to {high:g}, and the model's from "
            f"{scale.low:g} to {scale.high:g}. Put them on its scale, or train again.",
        )


def _as_taken_by(part: Model, change: Change, scorer: Scorer) -> Change:
    if not part.scores_ratings:
        return replace(change, histories=scorer.clicks(change.histories))
    histories, rows = change.histories, change.rows
    ratings = histories.matrix.with_values(scorer.scale.standardize(histories.matrix.values))
    rows = rows if rows.ratings is None else replace(rows, ratings=scorer.scale.standardize(rows.ratings))
    return replace(change, histories=replace(histories, matrix=ratings), rows=rows)


def _with_columns(histories: Histories, n_items: int) -> Histories:
    matrix = histories.matrix
    return Histories(SparseRows(matrix.offsets, matrix.columns, matrix.values, n_items), histories.places)


def _padded(counts: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(counts, (0, length - len(counts)))
