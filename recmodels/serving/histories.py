"""Turns the interactions that come with a request into histories that a trained model can score.

The catalogue holds the model's user ids, item ids and event log. An event has a kind, such as view or buy,
and a target kind is one that the model predicts.
"""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.data.histories import Histories
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows, Scale
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read_history
from recmodels.data.io.writing import printable
from recmodels.data.kinds import renumber_kinds
from recmodels.data.log import EventLog
from recmodels.errors import UserError
from recmodels.ranking.query import Query
from recmodels.serving.scorer import Scorer

log = logging.getLogger(__name__)

_MAX_QUOTED_RATINGS = 5


def history_query(
    history: Source | Interactions, reader_options: dict[str, Any], scorer: Scorer, catalogue: Catalogue
) -> tuple[list[str], Query]:
    """Read a table of interactions, and return the ids of its users and a query with a row for each."""
    reader_options.setdefault("ordered", catalogue.log.is_ordered)  # whether rows are in order of time
    if isinstance(history, Interactions):
        data = history
    else:
        data = read_history(history, catalogue.items, target=catalogue.log.kinds, **reader_options)
    if scorer.model.scores_ratings:
        require_on_scale(data.rows, catalogue.scale)
    users, histories = _join_with_trained_events(data, catalogue)
    device = scorer.device
    return list(data.users.strings), scorer.query(users.to(device), histories.to(device))


def _join_with_trained_events(data: Interactions, catalogue: Catalogue) -> tuple[Tensor, Histories]:
    """Return the index of each user of `data`, and the union of their trained events and their new rows.

    Rows whose items were not in training are dropped.
    """
    data = _in_trained_kinds(data, catalogue)
    rows = replace(data.rows, items=catalogue.items.find(data.items)[data.rows.items])
    has_known_item = rows.items != UNKNOWN
    if not has_known_item.all():
        log.warning("Ignored %d history rows whose items were not in training.", (~has_known_item).sum())
    # An anonymous table had no user column, and is the history of a single unknown user.
    users = torch.tensor([UNKNOWN]) if data.is_anonymous else catalogue.users.find(data.users)
    joined, _ = _trained_events(users, catalogue).union(rows[has_known_item])
    # A history has one entry for each item. `keeps_events` also keeps the separate events behind those.
    return users, joined.histories(keeps_events=True)


def _in_trained_kinds(data: Interactions, catalogue: Catalogue) -> Interactions:
    """Number the kinds of event as the model does.

    Rows of a kind that training did not have are dropped, unless every kind is a target. They then get the
    first target kind.
    """
    trained = catalogue.log.kinds
    data = renumber_kinds(trained, data)
    rows = data.rows
    if rows.kinds is None or data.kinds == trained:
        return data
    has_trained_kind = rows.kinds < len(trained.names)
    is_target = data.kinds.is_target(rows.kinds)
    first_target = trained.targets[0]
    new_kinds = ", ".join(data.kinds.names[len(trained.names) :])
    outcome = f"count as {first_target}" if is_target[~has_trained_kind].all() else "were ignored"
    log.warning("Training had no events of the kinds %s, so those rows %s.", printable(new_kinds), outcome)
    rows = replace(rows, kinds=rows.kinds.where(has_trained_kind, trained.names.index(first_target)))
    return replace(data, rows=rows[has_trained_kind | is_target], kinds=trained)


def trained_histories(users: Tensor, catalogue: Catalogue) -> Histories:
    """Return the training histories of `users` (n,), on their device. `UNKNOWN` gets an empty row."""
    return _trained_events(users.cpu(), catalogue).histories(keeps_events=True).to(users.device)


def _trained_events(users: Tensor, catalogue: Catalogue) -> EventLog:
    """Return a log of the events of `users` that were not held out, with users numbered by position."""
    known_positions = (users != UNKNOWN).nonzero()[:, 0]
    shape = len(users), len(catalogue.items)
    return catalogue.log.of_users(users[known_positions], known_positions, shape).learned()


def require_on_scale(rows: Rows, scale: Scale) -> None:
    """Raise a `UserError` for ratings outside the trained scale, which mean nothing to a rating model."""
    if rows.ratings is None:
        return
    is_outside = (rows.ratings < scale.low) | (rows.ratings > scale.high)
    if not is_outside.any():
        return
    outside_values = rows.ratings[is_outside].unique()
    examples = ", ".join(f"{rating:g}" for rating in outside_values[:_MAX_QUOTED_RATINGS].tolist())
    raise UserError(
        f"{int(is_outside.sum()):,} of the ratings are outside the model's scale of {scale.low:g} to "
        f"{scale.high:g}, such as {examples}. Put them on its scale. If one stands for no rating, name it "
        "with --missing, or missing= in Python. If the scale is wider, train again with data.scale."
    )
