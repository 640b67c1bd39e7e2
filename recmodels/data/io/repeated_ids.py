"""Merges the rows that one id has in a table of attributes.

In each column, either every row adds a value to a list, or the last row corrects the earlier ones. A list is
stored as one string, as in `a|b`.
"""

from collections.abc import Container, Mapping
from dataclasses import replace

import pandas as pd

from recmodels.data.attribute_types import types_of, with_types
from recmodels.data.io.lists import join_values
from recmodels.data.io.numbers import BOOLEANS
from recmodels.data.io.table import pluralized

_ROW_PER_VALUE = "rows"  # This is the format of a list that came as one row for each value.
# A column of text becomes a list if at least one id in this many has several values in it. These are rules
# of thumb.
_IDS_PER_LIST = 50
_IDS_PER_LIST_IF_NUMBERS_VARY = 2


def merge_repeated_ids(
    frame: pd.DataFrame, known_columns: Container[str], list_settings: Mapping[str, str]
) -> tuple[pd.DataFrame, list[str]]:
    """Return one row for each id, sorted by id, and a note if any id was repeated.

    Args:
        frame: The typed attributes, indexed by id.
        known_columns: The columns that a trained model already has.
        list_settings: For each column, the setting that would declare it a list.
    """
    merged = frame[~frame.index.duplicated(keep="last")].sort_index()
    if len(merged) == len(frame):
        return merged, []
    types = types_of(frame)
    repeated = frame[frame.index.duplicated(keep=False)]
    n_varying = (repeated.groupby(level=0).nunique() > 1).sum()  # By column, it counts ids whose rows differ.
    n_varying_numbers = max((n_varying[name] for name in frame if not types[name].holds_strings), default=0)

    def has_a_row_per_value(name: str) -> bool:
        attribute = types[name]
        # A type that the user declared stands, as does that of numbers and dates.
        if attribute.is_declared or not attribute.holds_strings:
            return attribute.kind == "list"
        cells = frame[name].dropna()
        if cells.str.contains("|", regex=False).any() or cells.str.lower().isin(BOOLEANS).all():
            return False
        # If the numbers beside the text vary too, the rows look like corrections. It then takes more ids to
        # make a list, as in a table with a row for each of an item's tags and that tag's count.
        are_corrections = 2 * n_varying_numbers > n_varying[name]
        if attribute.kind == "list":
            return attribute.format == _ROW_PER_VALUE or not are_corrections
        if name in known_columns:
            return False
        min_varying = len(merged) / (_IDS_PER_LIST_IF_NUMBERS_VARY if are_corrections else _IDS_PER_LIST)
        return n_varying[name] >= max(2, min_varying)

    list_columns = [name for name in frame if has_a_row_per_value(name)]
    for name in list_columns:
        cells_by_id = repeated[name].dropna().groupby(level=0)
        lists = cells_by_id.agg(lambda cells: join_values("|".join(cells).split("|")))
        merged.loc[lists.index, name] = lists
        types[name] = replace(types[name], kind="list", format=types[name].format or _ROW_PER_VALUE)

    corrected_columns = [name for name in frame if n_varying[name] and name not in list_columns]
    rules = []
    if list_columns:
        rules.append(f"each adds a value to {', '.join(list_columns)}")
    if corrected_columns or not list_columns:
        rules.append("the last one stands")
    note = (
        f"{pluralized(len(frame) - len(merged), 'row')} with a repeated id: {', and otherwise '.join(rules)}"
    )
    could_be_lists = [name for name in corrected_columns if types[name].holds_strings]
    if could_be_lists:
        note += f". If each adds a value to {could_be_lists[0]}, set {list_settings[could_be_lists[0]]}"
    return with_types(merged, types), [note]
