"""Histories, in a trained model's numbering."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.data.histories import Histories, places_in_time
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.splits import latest_per_pair

log = logging.getLogger(__name__)


def joined_histories(data: Interactions, catalogue: Catalogue, sums: bool) -> tuple[Tensor, Histories]:
    """The index of each user of `data`, and their history: what they had in training, and then their rows.

    Items that were not in training are dropped. If `sums`, a repeated pair's values add up.
    """
    rows = replace(data.rows, items=catalogue.items.find(data.items.texts)[data.rows.items])
    if not (known := rows.items != UNKNOWN).all():
        log.warning("Ignored %d history rows whose items were not in training.", (~known).sum())
    users = torch.tensor([UNKNOWN]) if data.is_anonymous else catalogue.users.find(data.users.texts)
    returning = (users != UNKNOWN).nonzero()[:, 0]
    earlier = catalogue.histories[users[returning].to(catalogue.seen.device)].to("cpu")
    return users, extended(earlier, returning, rows[known], len(users), sums, catalogue.has_values)


def extended(
    earlier: Histories, owners: Tensor, later: Rows, n_users: int, sums: bool, has_values: bool
) -> Histories:
    """`earlier`, whose rows are those of `owners`, followed by the `later` rows.

    Where training had no values, each row is one click. Where it had, a row without one keeps what its
    pair had.
    """
    matrix, n_items = earlier.matrix, earlier.matrix.n_columns
    values = torch.full((len(later),), torch.nan if has_values else 1.0)
    if later.ratings is not None:
        values = later.ratings if has_values else (later.ratings > 0).float()
    # Places stand in for times from here on.
    rows = Rows(owners[matrix.entry_rows()], matrix.columns.long(), matrix.values, earlier.places).then(
        Rows(later.users, later.items, values, earlier.next_place() + places_in_time(later))
    )
    pairs, pair_of_row = latest_per_pair(rows, n_items)
    assert rows.ratings is not None and pairs.times is not None
    valued, merged = ~rows.ratings.isnan(), torch.full((len(pairs),), torch.nan)
    if sums:
        merged.scatter_reduce_(
            0, pair_of_row[valued], rows.ratings[valued].clamp(min=0), "sum", include_self=False
        )
    else:
        latest = latest_per_pair(replace(rows, users=pair_of_row, items=0 * pair_of_row)[valued], 1)[0]
        merged[latest.users] = latest.ratings  # type: ignore[assignment]
    return Histories.of(replace(pairs, ratings=merged), pairs.times, (n_users, n_items))
