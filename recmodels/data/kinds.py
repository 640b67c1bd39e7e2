"""Kinds of event, such as view, cart and buy: bringing tables that name them to one vocabulary."""

from dataclasses import replace

import pandas as pd
import torch

from recmodels.data.events import UNDATED
from recmodels.data.ids import Ids
from recmodels.data.indexed import Kinds, Rows
from recmodels.data.interactions import Interactions

BROWSED = "browsed"  # the kind of a row in a side table of events that names none
UNNAMED = "unnamed"  # the kind of any other row that names none


def target_rows(data: Interactions, known: Kinds) -> Interactions:
    """The rows of `data` that count as targets for a model of the `known` kinds."""
    data = in_kinds_of(known, data)
    return replace(data, rows=data.kinds.targets_of(data.rows))


def in_kinds_of(known: Kinds, data: Interactions) -> Interactions:
    """`data` with its kinds numbered as in `known`, which gains any that it lacks.

    A row that names no kind has the first target kind. A model that has no kinds takes only target rows.
    """
    rows = data.rows
    if not known:
        return replace(data, rows=replace(data.kinds.targets_of(rows), kinds=None), kinds=known)
    if rows.kinds is None:
        first_target = known.names.index(known.targets[0])
        kinds = torch.full((len(rows),), first_target, dtype=torch.int8)
        return replace(data, rows=replace(rows, kinds=kinds), kinds=known)
    joined = known.extended(data.kinds.names, () if known.is_declared else data.kinds.targets)
    numbers = torch.tensor([joined.names.index(name) for name in data.kinds.names], dtype=torch.int8)
    kinds = numbers[rows.kinds.long()]
    rows = replace(rows, kinds=kinds)
    if rows.ratings is not None:
        rows = replace(rows, ratings=rows.ratings.masked_fill(~joined.is_target(kinds), torch.nan))
    return replace(data, rows=rows, kinds=joined)


def with_browsed_rows(data: Interactions) -> Interactions:
    """The side table of events joins the rows, as kinds that are no target. It is kept beside them too.

    Where the rows have an order that the side table lacks, its rows stand before them all.
    """
    if (table := data.browsed) is None:
        return data
    if not data.kinds:
        data = in_kinds_of(Kinds((UNNAMED,), (UNNAMED,)), data)
    named = table["event"] if "event" in table else pd.Series(BROWSED, table.index, dtype="category")
    names = [f"{BROWSED} {name}" if name in data.kinds.targets else name for name in named.cat.categories]
    kinds = data.kinds.extended(names, targets=())
    numbers = torch.tensor([kinds.names.index(name) for name in names], dtype=torch.int8)

    users = _extended(data.users, table["user"])
    items = _extended(data.items, table["item"])
    rows = data.rows
    times = torch.full((len(table),), UNDATED)
    if "time" in table:
        times = torch.tensor(table["time"].to_numpy("datetime64[us]").view("int64"))
    browsed = Rows(
        users.find(table["user"]),
        items.find(table["item"]),
        ratings=torch.full((len(table),), torch.nan),
        times=times,
        steps=torch.full((len(table),), -1),
        kinds=numbers[torch.tensor(named.cat.codes.to_numpy("int64"))],
    )
    return replace(data, users=users, items=items, rows=rows.then(browsed), kinds=kinds)


def _extended(ids: Ids, column: pd.Series) -> Ids:
    return Ids(ids.texts.append(pd.Index(sorted(column.unique()), dtype=object)).unique())
