"""The rows of one id in a table of attributes: each adds a value to a list, or else the last one stands."""

from collections.abc import Container, Mapping
from dataclasses import replace

import pandas as pd

from recmodels.data.attribute_types import types_of, with_types
from recmodels.data.io.lists import joined
from recmodels.data.io.numbers import TRUTHS
from recmodels.data.io.table import counted

_BY_ROWS = "rows"  # the format of a list that came as one row for each value


def one_row_each(
    frame: pd.DataFrame, known: Container[str], as_list: Mapping[str, str]
) -> tuple[pd.DataFrame, list[str]]:
    """In the order of the ids, with a note if any repeat.

    A model already has the `known` columns. `as_list` has the setting that declares each column a list.
    """
    last = frame[~frame.index.duplicated(keep="last")].sort_index()
    if len(last) == len(frame):
        return last, []
    types = types_of(frame)
    repeated = frame[frame.index.duplicated(keep=False)]
    n_varying = (repeated.groupby(level=0).nunique() > 1).sum()
    n_corrected = max((n_varying[name] for name in frame if not types[name].is_text), default=0)

    def has_a_row_per_value(name: str) -> bool:
        cells, found = frame[name].dropna(), types[name]
        if found.is_declared or not found.is_text:
            return found.kind == "list"
        if cells.str.contains("|", regex=False).any() or cells.str.lower().isin(TRUTHS).all():
            return False
        is_corrected = 2 * n_corrected > n_varying[name]
        if name in known or found.kind == "list":
            return found.kind == "list" and (found.format == _BY_ROWS or not is_corrected)
        # Rows whose numbers change too are corrections, unless most ids have them, as with tags' counts.
        return n_varying[name] >= max(2, len(last) / (2 if is_corrected else 50))

    gathered = [name for name in frame if has_a_row_per_value(name)]
    for name in gathered:
        lists = repeated[name].dropna().groupby(level=0).agg(lambda cells: joined("|".join(cells).split("|")))
        last.loc[lists.index, name] = lists
        types[name] = replace(types[name], kind="list", format=types[name].format or _BY_ROWS)
    note = f"{counted(len(frame) - len(last), 'row')} with a repeated id: "
    rules = [f"each adds a value to {', '.join(gathered)}"] if gathered else []
    varying = [name for name in frame if n_varying[name] and name not in gathered]
    rules += ["the last one stands"] if varying or not gathered else []
    note += ", and otherwise ".join(rules)
    if texts := [name for name in varying if types[name].is_text]:
        note += f". If each adds a value to {texts[0]}, set {as_list[texts[0]]}"
    return with_types(last, types), [note]
