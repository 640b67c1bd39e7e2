"""Provides `recmodels.split`, which returns the split of the command `recmodels train` as two tables."""

from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from recmodels.arguments import checked
from recmodels.data.events import canonical_order, has_usable_times, with_usable_times
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.io.reading import Source, read
from recmodels.data.side_data import is_before_horizon
from recmodels.data.splits import Split, held_out_masks, horizons, leak_free_mask


@checked
def split(
    data: Source | Interactions,
    kind: Literal["auto", "random", "temporal", "user_temporal", "last"] = "auto",
    *,
    test: float = 0.2,
    seed: int = 0,
    repeats: bool = False,
) -> tuple[Any, Any]:
    """Split data into training rows and test rows, as `recmodels train split=KIND` does.

    If events have kinds, such as view and buy, only those of the kinds that are predicted (the targets)
    become test rows. Other events go to training, unless they would give a test row away.

    Args:
        data: The result of `recmodels.read`, or anything that it reads.
        kind: Which rows to test on. `random` draws them, `temporal` takes the latest of all, `user_temporal`
            takes each user's latest, and `last` takes those at each user's last time. `auto` goes by time
            if the rows have times and that leaves enough to test on, and is otherwise `random`.
        test: The fraction of the rows to test on, above 0 and below 1. The kind `last` ignores it.
        seed: The seed of a random split.
        repeats: Whether a random split may separate the events of one user and item, as a model that is
            trained with `repeats=True` needs. By default they stay together.

    Returns:
        The training part and the test part. A DataFrame gives two DataFrames, unless reading it dropped
        rows. Anything else gives two results like that of `read`. The first keeps the side tables (tags,
        trust links and browsed items), without the rows that would give test rows away.

    Example:
        >>> import pandas as pd
        >>> import recmodels
        >>> log = pd.DataFrame({"user": [1, 1, 2, 2], "item": list("abac"), "time": [10, 20, 30, 40]})
        >>> train, test = recmodels.split(log, "last")
        >>> train["item"].tolist(), test["item"].tolist()
        (['a', 'a'], ['b', 'c'])
    """
    table = data if isinstance(data, Interactions) else read(data)
    n_items = len(table.items)
    order = canonical_order(table.rows, n_items)  # By user, item and time.
    rows = with_usable_times(table.rows)  # Times that order nothing, being all equal, are not usable.
    is_non_target = torch.zeros(len(order), dtype=torch.bool)
    if rows.kinds is not None:
        is_non_target = ~table.kinds.is_target(rows.kinds)
    order = order[~is_non_target[order]]

    settings = Split(kind=kind, test=test, seed=seed)
    is_test = torch.zeros_like(is_non_target)
    is_test[order] = next(held_out_masks(replace(table, rows=rows[order]), settings, seed, repeats))
    is_train = ~is_test & ~is_non_target
    # A user's horizon is the time at which their test period begins. Only a split by time has horizons.
    test_starts = horizons(rows[is_train], rows[is_test], len(table.users))
    is_train[is_non_target] = leak_free_mask(rows[is_non_target], rows[is_test], test_starts, n_items)
    if isinstance(data, pd.DataFrame) and len(data) == len(table):
        return data[is_train.numpy()], data[is_test.numpy()]

    train_rows = table.rows[is_train]
    test_rows = table.rows[is_test]
    if not has_usable_times(table.rows):
        test_starts = None
    # The secret pairs are the (user, item) pairs of the test rows that training does not have too.
    test_pairs = test_rows.pair_keys(n_items)
    is_trained = torch.isin(test_pairs, table.kinds.targets_of(train_rows).pair_keys(n_items))
    secret_pairs = test_pairs[~is_trained]
    side_tables: dict[str, Any] = {}
    for name in "tags", "browsed", "trust":
        side_table = getattr(table, name)
        if side_table is not None:
            side_tables[name] = _without_leaks(side_table, table, secret_pairs, test_starts)
    # The `notes` are messages about reading the whole table, so they do not describe this part.
    train_data = replace(table, rows=train_rows, notes=(), **side_tables)
    test_data = Interactions(table.users, table.items, test_rows, table.scale, kinds=table.kinds)
    return train_data, test_data


def _without_leaks(
    side_table: pd.DataFrame, data: Interactions, secret_pairs: Tensor, test_starts: Tensor | None
) -> pd.DataFrame:
    """Drop the rows that are on a secret pair, or are dated from the start of their user's test rows on."""
    users = data.users.find(side_table["user"])
    is_kept = is_before_horizon(side_table, users, test_starts)
    if "item" in side_table:
        pairs = Rows(users, data.items.find(side_table["item"]))
        is_kept &= (pairs.items == UNKNOWN) | ~torch.isin(pairs.pair_keys(len(data.items)), secret_pairs)
    return side_table[is_kept.numpy()]
