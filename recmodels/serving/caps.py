"""`max_per=`: how many items of a list may share a value of an attribute."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from recmodels.data.attribute_types import find_column, types_of, values_of
from recmodels.data.catalogue import Catalogue
from recmodels.errors import require, unknown_name
from recmodels.ranking.variety import Caps
from recmodels.serving.conditions import item_table

_NO_LIMIT = 2**62


def parsed_caps(max_per: Any) -> tuple[tuple[str, int], ...]:
    """From a dict such as `{"genres": 3}`, or one or several texts such as `genres=3`."""
    if isinstance(max_per, Mapping):
        pairs = [(str(name), str(limit)) for name, limit in max_per.items()]
    else:
        texts = max_per if isinstance(max_per, list | tuple) else [max_per]
        pairs = [str(text).rpartition("=")[::2] for text in texts]
    for name, limit in pairs:
        require(
            name.strip() and limit.strip().isdecimal() and len(limit) < 10 and int(limit) > 0,
            f"A cap is an attribute and a whole number from 1, as in genres=3, not {name}={limit}.",
        )
    return tuple((name.strip(), int(limit)) for name, limit in pairs)


def caps_of(catalogue: Catalogue, wanted: tuple[tuple[str, int], ...]) -> Caps:
    """An item counts for each value of a list, and for none if its cell is blank."""
    table = item_table(catalogue)
    require(table.shape[1], "max_per needs attributes of items. Give them in data.items_path, or to update.")
    types, cells = types_of(table), []
    limits: list[int] = []
    for asked, limit in wanted:
        if (name := find_column(asked, table.columns)) is None:
            raise unknown_name("attribute", asked, table.columns[:50])
        column = table[name].reset_index(drop=True).dropna()
        if types[name].is_text:
            column = values_of(table[name], types[name].kind).astype(str).str.casefold()
        codes, distinct = pd.factorize(column)
        cells.append(pd.DataFrame({"item": column.index, "value": len(limits) + codes}))
        limits += [limit] * len(distinct)
    pairs = pd.concat(cells).drop_duplicates()
    slots = pairs.groupby("item").cumcount().to_numpy()
    values = np.full((len(table), slots.max(initial=0) + 1), len(limits))
    values[pairs["item"], slots] = pairs["value"]
    return Caps(
        torch.tensor(values, device=catalogue.device),
        torch.tensor([*limits, _NO_LIMIT], device=catalogue.device),
    )
