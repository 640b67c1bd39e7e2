"""`recmodels.split`: the command's test split, as two tables."""

from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch

from recmodels.arguments import checked
from recmodels.data import side_data
from recmodels.data.events import canonical_order, has_usable_times, with_usable_times
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read
from recmodels.data.splits import Split, held_out_masks, horizons, is_before


@checked
def split(
    data: Source | Interactions,
    kind: Literal["auto", "random", "temporal", "user_temporal", "last"] = "auto",
    *,
    test: float = 0.2,
    seed: int = 0,
    repeats: bool = False,
) -> tuple[Any, Any]:
    """The training rows and the test rows, as `recmodels train split=KIND` cuts them.

    A DataFrame gives two DataFrames, and anything else two tables like those of `read`. The first keeps the
    side tables, less whatever would give the test rows away. Only rows of the target kinds are test rows.

    >>> train, test = recmodels.split(data, "temporal")
    """
    table = data if isinstance(data, Interactions) else read(data)
    order = canonical_order(table.rows, len(table.items))
    usable = with_usable_times(table.rows)
    is_other = torch.zeros(len(order), dtype=torch.bool)
    if usable.kinds is not None:
        is_other = ~table.kinds.is_target(usable.kinds)
    order = order[~is_other[order]]
    split = Split(kind=kind, test=test, seed=seed)
    is_test = torch.zeros_like(is_other)
    is_test[order] = next(held_out_masks(replace(table, rows=usable[order]), split, seed, repeats))
    is_past = ~is_test & ~is_other
    starts = horizons(usable[is_past], usable[is_test], len(table.users))
    is_past[is_other] = is_before(usable[is_other], usable[is_test], starts, len(table.items))
    if isinstance(data, pd.DataFrame) and len(data) == len(table):
        return data[is_past.numpy()], data[is_test.numpy()]
    past, future = table.rows[is_past], table.rows[is_test]
    starts = starts if has_usable_times(table.rows) else None
    n_items = len(table.items)
    secret = future.pair_keys(n_items)
    secret = secret[~torch.isin(secret, table.kinds.targets_of(past).pair_keys(n_items))]

    def allowed(side: pd.DataFrame) -> pd.DataFrame:
        users = table.users.find(side["user"])
        kept = side_data.is_past(side, users, starts)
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
        table.users, table.items, future, table.scale, kinds=table.kinds
    )
