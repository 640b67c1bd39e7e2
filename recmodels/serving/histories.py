"""New users' histories, in a trained model's numbering."""

import logging

from recmodels.data.ids import UNKNOWN
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read_history
from recmodels.data.preparation import Catalogue, latest_only
from recmodels.errors import require
from recmodels.ops.sparse import SparseRows

log = logging.getLogger(__name__)


def read_histories(
    source: Source | Interactions, catalogue: Catalogue, needs_ratings: bool
) -> tuple[list[str], SparseRows]:
    """Whose histories they are, and a row for each. Items that were not in training are dropped."""
    data = source if isinstance(source, Interactions) else read_history(source)
    rows = latest_only(data).rows
    require(
        rows.ratings is not None or not needs_ratings or not len(rows),
        "This model needs a rating column in the history.",
    )
    items = catalogue.items.find(data.items.texts)[rows.items]
    known = items != UNKNOWN
    if not known.all():
        log.warning("Ignored %d history rows whose items were not in training.", (~known).sum())
    values = None
    if needs_ratings and rows.ratings is not None:
        values = catalogue.scale.standardize(rows.ratings[known])
    shape = len(data.users), len(catalogue.items)
    return list(data.users.texts), SparseRows.from_pairs(rows.users[known], items[known], values, shape)
