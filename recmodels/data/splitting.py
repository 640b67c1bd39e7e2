"""`recmodels.split`: the command's test split, as two tables."""

from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch

from recmodels.arguments import checked
from recmodels.data.events import canonical_order, has_usable_times, with_usable_times
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read
from recmodels.data.side_data import is_past
from recmodels.data.splits import Split, held_out_masks, horizons


@checked
def split(
    data: Source | Interactions,
    kind: Literal["auto", "random", "temporal", "user_temporal", "last"] = "auto",
    *,
    test: float = 0.2,
    seed: int = 0,
) -> tuple[Any, Any]:
    """The training rows and the test rows, as `recmodels train split=KIND` cuts them.

    A DataFrame gives two DataFrames, and anything else two tables like those of `read`. The first keeps the
    side tables, less whatever would give the test rows away.

    >>> train, test = recmodels.split(data, "temporal")
    """
    table = data if isinstance(data, Interactions) else read(data)
    order = canonical_order(table.rows, len(table.items))
    in_order = replace(table, rows=with_usable_times(table.rows[order]))
    masks = held_out_masks(in_order, Split(kind=kind, test=test, seed=seed), seed)
    is_test = torch.empty(len(order), dtype=torch.bool).scatter_(0, order, next(masks))
    if isinstance(data, pd.DataFrame) and len(data) == len(table):
        return data[~is_test.numpy()], data[is_test.numpy()]
    past, future = table.rows[~is_test], table.rows[is_test]
    starts = horizons(past, future, len(table.users)) if has_usable_times(table.rows) else None
    n_items = len(table.items)
    secret = future.pair_keys(n_items)
    secret = secret[~torch.isin(secret, past.pair_keys(n_items))]

    def allowed(side: pd.DataFrame) -> pd.DataFrame:
        users = table.users.find(side["user"])
        kept = is_past(side, users, starts)
        if "item" in side:
            pairs = Rows(users, table.items.find(side["item"]))
            kept &= (pairs.items == UNKNOWN) | ~torch.isin(pairs.pair_keys(n_items), secret)
        return side[kept.numpy()]

    sides: dict[str, Any] = {
        name: allowed(side)
        for name in ("tags", "browsed", "trust")
        if (side := getattr(table, name)) is not None
    }
    return replace(table, rows=past, notes=(), **sides), Interactions(
        table.users, table.items, future, table.scale
    )
