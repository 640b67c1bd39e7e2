"""Histories, in a trained model's numbering."""

import logging
from typing import Any

import torch
from torch import Tensor

from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read_history
from recmodels.data.preparation import Catalogue, latest_only
from recmodels.data.splits import latest_per_pair
from recmodels.errors import require
from recmodels.ops.sparse import SparseRows

log = logging.getLogger(__name__)


def read_histories(
    source: Source | Interactions, catalogue: Catalogue, needs_ratings: bool, **reader_options: Any
) -> tuple[list[str], Tensor, SparseRows]:
    """Whose histories they are, by id and by index, and a row for each, valued as in `Catalogue.seen`.

    A known user's row also has what they had in training. Items that were not in training are dropped.
    """
    data = source if isinstance(source, Interactions) else read_history(source, **reader_options)
    rows = latest_only(data).rows
    require(
        rows.ratings is not None or not needs_ratings or not len(rows),
        "This model needs a rating column in the history.",
    )
    items = catalogue.items.find(data.items.texts)[rows.items]
    known = items != UNKNOWN
    if not known.all():
        log.warning("Ignored %d history rows whose items were not in training.", (~known).sum())
    ratings = (
        torch.full((len(rows),), max(1.0, catalogue.scale.median)) if rows.ratings is None else rows.ratings
    )
    given = Rows(rows.users, items, catalogue.scale.standardize(ratings))[known]

    users = torch.tensor([UNKNOWN]) if data.is_anonymous else catalogue.users.find(data.users.texts)
    returning = (users != UNKNOWN).nonzero()[:, 0]
    earlier = catalogue.seen[users[returning].to(catalogue.seen.device)].to("cpu")
    joined = Rows(returning[earlier.entry_rows()], earlier.columns.long(), earlier.values).then(given)
    joined = latest_per_pair(joined, len(catalogue.items))[0]
    shape = len(data.users), len(catalogue.items)
    return (
        list(data.users.texts),
        users,
        SparseRows.from_pairs(joined.users, joined.items, joined.ratings, shape),
    )
