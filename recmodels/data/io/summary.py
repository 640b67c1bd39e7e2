"""Writes the notes that tell the user what a table turned out to hold."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch

from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.io.advice import format_setting, setting_name
from recmodels.data.io.table import pluralized
from recmodels.data.io.writing import printable


def summary_notes(data: Interactions) -> list[str]:
    """Describe the size, scale and dates of the data, its kinds of event and its repeated pairs."""
    rows = data.rows
    targets = data.kinds.targets_of(rows)  # the rows whose kind of event is predicted, such as purchases
    id_counts = f"{pluralized(len(data.users), 'user')}, {pluralized(len(data.items), 'item')}"
    if targets.ratings is not None and len(targets):
        low, high = data.scale or map(float, targets.ratings.aminmax())
        overview = f"  {pluralized(len(targets), 'rating')}, {id_counts}, scale {low:g} to {high:g}"
    else:
        overview = f"  {pluralized(len(rows), 'event')} (no rating column), {id_counts}"
    if rows.times is not None:
        first, last = torch.stack(rows.times.aminmax()).numpy().view("datetime64[us]").astype("datetime64[D]")
        overview += f", from {first} to {last}"
    notes = [overview, *_event_kind_notes(data)]

    n_repeats = _count_repeated_pairs(targets, len(data.users), len(data.items))
    if n_repeats:
        rule = "the latest rating of a repeated pair wins, and count models keep every event"
        if rows.ratings is None:
            rule = "each repeat of a pair counts as one more click"
        elif rows.steps is None:  # `steps` is the file's order, if that was chosen to break ties in time.
            rule += (
                f". Of equally late ones the highest wins, unless you set {format_setting('ordered', True)}"
            )
        notes.append(f"  {pluralized(n_repeats, 'row')} merged: {rule}")
    return notes


def overlap_note(name: str, side_table: pd.DataFrame, known_ids: Mapping[str, Ids]) -> str:
    """Say how many rows of a side table, such as the tags, are about known users and items.

    The keys of `known_ids` name columns of ids, such as "user" and "item".
    """
    is_known = np.logical_and.reduce(
        [side_table[column].isin(ids.strings) for column, ids in known_ids.items() if column in side_table]
    )
    return f"  {name.capitalize()}: {pluralized(len(side_table), 'row')}, {is_known.sum():,} with known ids"


def _count_repeated_pairs(rows: Rows, n_users: int, n_items: int) -> int:
    fits_int32 = n_users * n_items < 2**31  # Such keys sort twice as fast.
    keys: np.ndarray = rows.users.numpy().astype(np.int32 if fits_int32 else np.int64)
    keys *= n_items
    keys += rows.items.numpy()
    keys.sort()
    return int(np.count_nonzero(keys[1:] == keys[:-1]))


def _event_kind_notes(data: Interactions) -> list[str]:
    if data.rows.kinds is None:
        return []
    kinds = data.kinds
    counts = torch.bincount(data.rows.kinds).tolist()
    listing = ", ".join(f"{name} ({count:,})" for name, count in zip(kinds.names, counts, strict=True))
    if kinds.is_declared:  # The user named the kinds to predict.
        rule = f"Predicted: {', '.join(kinds.targets)}"
    else:
        rule = f"Every kind counts. To predict only some, name them in {setting_name('target')}"
    return [printable(f"  Kinds of event: {listing}. {rule}")]
