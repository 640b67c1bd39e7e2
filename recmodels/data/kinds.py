"""Brings tables that name kinds of event, such as view, cart and buy, to one vocabulary.

A model predicts the target kinds, and uses the other kinds only as input. Beside its main rows, the data
may have a side table of events, `browsed`, with the items that users browsed or saved.
"""

from dataclasses import replace

import pandas as pd
import torch

from recmodels.data.events import UNDATED
from recmodels.data.ids import Ids
from recmodels.data.indexed import Kinds, Rows
from recmodels.data.interactions import Interactions

BROWSED = "browsed"  # A row in the side table of events has this kind if it names none.
UNNAMED = "unnamed"  # Any other row has this kind if it names none.


def target_rows(data: Interactions, known: Kinds) -> Interactions:
    """Keep the rows of `data` that are targets for a model of the `known` kinds."""
    data = renumber_kinds(known, data)
    return replace(data, rows=data.kinds.targets_of(data.rows))


def renumber_kinds(known: Kinds, data: Interactions) -> Interactions:
    """Renumber the kinds in `data` as in `known`. Kinds that `known` lacks are numbered after its own.

    If `data` names no kinds, its rows get the first target kind. If `known` has none, only target rows stay.
    """
    rows = data.rows
    if not known:
        targets = replace(data.kinds.targets_of(rows), kinds=None)
        return replace(data, rows=targets, kinds=known)
    if rows.kinds is None:
        first_target = known.names.index(known.targets[0])
        row_kinds = torch.full((len(rows),), first_target, dtype=torch.int8)
        return replace(data, rows=replace(rows, kinds=row_kinds), kinds=known)
    # If the user declared the targets, no kind that appears later is one.
    new_targets = () if known.is_declared else data.kinds.targets
    merged = known.extended(data.kinds.names, new_targets)
    new_codes = torch.tensor([merged.names.index(name) for name in data.kinds.names], dtype=torch.int8)
    row_kinds = new_codes[rows.kinds.long()]
    rows = replace(rows, kinds=row_kinds)
    if rows.ratings is not None:
        rows = replace(rows, ratings=rows.ratings.masked_fill(~merged.is_target(row_kinds), torch.nan))
    return replace(data, rows=rows, kinds=merged)


def with_browsed_rows(data: Interactions) -> Interactions:
    """Append the side table of events to the rows, as kinds that are not targets. The table is kept too.

    If the rows have an order that the side table lacks, its rows count as earlier than all of them.
    """
    table = data.browsed
    if table is None:
        return data
    if not data.kinds:
        data = renumber_kinds(Kinds(names=(UNNAMED,), targets=(UNNAMED,)), data)
    events = table["event"] if "event" in table else pd.Series(BROWSED, table.index, dtype="category")
    # A kind that has the name of a target is renamed, so that it is not taken for one.
    names = [f"{BROWSED} {name}" if name in data.kinds.targets else name for name in events.cat.categories]
    kinds = data.kinds.extended(names, targets=())
    new_codes = torch.tensor([kinds.names.index(name) for name in names], dtype=torch.int8)

    users = _with_new_ids(data.users, table["user"])
    items = _with_new_ids(data.items, table["item"])
    times = torch.full((len(table),), UNDATED)
    if "time" in table:
        times = torch.tensor(table["time"].to_numpy("datetime64[us]").view("int64"))
    browsed = Rows(
        users.find(table["user"]),
        items.find(table["item"]),
        ratings=torch.full((len(table),), torch.nan),
        times=times,
        steps=torch.full((len(table),), -1),  # Steps are positions in a chronological file.
        kinds=new_codes[torch.tensor(events.cat.codes.to_numpy("int64"))],
    )
    return replace(data, users=users, items=items, rows=data.rows.then(browsed), kinds=kinds)


def _with_new_ids(ids: Ids, column: pd.Series) -> Ids:
    """Return `ids`, followed by the other ids in `column` in sorted order."""
    in_column = pd.Index(sorted(column.unique()), dtype=object)
    return Ids(ids.strings.append(in_column).unique())
