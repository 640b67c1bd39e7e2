"""Rows that are brought to a trained model, as histories or as an update."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.data.histories import Histories
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows, Scale
from recmodels.data.interactions import Interactions
from recmodels.data.io.writing import printable
from recmodels.data.kinds import renumber_kinds
from recmodels.data.log import EventLog
from recmodels.errors import UserError

log = logging.getLogger(__name__)


def joined_histories(data: Interactions, catalogue: Catalogue) -> tuple[Tensor, Histories]:
    """The index of each user of `data`, and their history: the union of their events and their rows.

    Items that were not in training are dropped.
    """
    data = _in_known_kinds(data, catalogue)
    rows = replace(data.rows, items=catalogue.items.find(data.items)[data.rows.items])
    if not (known := rows.items != UNKNOWN).all():
        log.warning("Ignored %d history rows whose items were not in training.", (~known).sum())
    users = torch.tensor([UNKNOWN]) if data.is_anonymous else catalogue.users.find(data.users)
    return users, _log_of(users, catalogue).union(rows[known])[0].histories(keeps_events=True)


def _in_known_kinds(data: Interactions, catalogue: Catalogue) -> Interactions:
    """A kind that training did not have is a target if every kind is, and is otherwise dropped."""
    known = catalogue.log.kinds
    data = renumber_kinds(known, data)
    rows = data.rows
    if rows.kinds is None or data.kinds == known:
        return data
    is_known, is_target = rows.kinds < len(known.names), data.kinds.is_target(rows.kinds)
    new_kinds = ", ".join(data.kinds.names[len(known.names) :])
    fate = "count as " + known.targets[0] if is_target[~is_known].all() else "were ignored"
    log.warning("Training had no events of the kinds %s, so those rows %s.", printable(new_kinds), fate)
    rows = replace(rows, kinds=rows.kinds.where(is_known, known.names.index(known.targets[0])))
    return replace(data, rows=rows[is_known | is_target], kinds=known)


def trained_histories(users: Tensor, catalogue: Catalogue) -> Histories:
    """Those of `users`, on their device. That of an `UNKNOWN` one is empty."""
    return _log_of(users.cpu(), catalogue).histories(keeps_events=True).to(users.device)


def _log_of(users: Tensor, catalogue: Catalogue) -> EventLog:
    returning = (users != UNKNOWN).nonzero()[:, 0]
    return catalogue.log.of_users(users[returning], returning, (len(users), len(catalogue.items))).learned()


def require_on_scale(rows: Rows, scale: Scale) -> None:
    """A rating model has no meaning for a rating outside the scale that it was trained on."""
    if rows.ratings is None:
        return
    is_outside = (rows.ratings < scale.low) | (rows.ratings > scale.high)
    if not is_outside.any():
        return
    strays = ", ".join(f"{rating:g}" for rating in rows.ratings[is_outside].unique()[:5].tolist())
    raise UserError(
        f"{int(is_outside.sum()):,} of the ratings are outside the model's scale of {scale.low:g} to "
        f"{scale.high:g}, such as {strays}. Put them on its scale. If one stands for no rating, name it with "
        "--missing, or missing= in Python. If the scale is wider, train again with data.scale."
    )
